"""Turns a hub repository of safetensors into stored GGUF files, refusing as early as it can."""

import re
from pathlib import Path

from gateway.core.model import OnProgress, Progress
from gateway.library.disk import check_space, publish
from gateway.library.failure import unavailable
from gateway.library.models.convert.recipe import SETTINGS_FILES, Recipe, Unconvertible, require
from gateway.library.models.convert.write import choose_recipe, write_gguf
from gateway.library.models.hub import Revision
from gateway.library.models.huggingface import HubModel

MAX_CHECKPOINT_BYTES = 4 << 30
MAX_SETTINGS_BYTES = 64 << 20
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def convert(
    stored: HubModel, revision: Revision, scratch: Path, report: OnProgress
) -> tuple[Path, Path | None]:
    """The model, and its projector if it has one."""
    try:
        return _convert(stored, revision, scratch, report)
    except Unconvertible as reason:
        raise unavailable(
            f"{stored.source} holds no GGUF, and cannot be converted because {reason}. "
            "Bring a GGUF: name a GGUF repository or file, or make one with llama.cpp's "
            "convert_hf_to_gguf.py."
        ) from reason


def weights_of(revision: Revision) -> list[str]:
    weights = sorted(filter(_WEIGHTS.fullmatch, revision.sizes))
    # Some repositories keep a sharded copy as well.
    return ["model.safetensors"] if "model.safetensors" in weights else weights


def _convert(
    stored: HubModel, revision: Revision, scratch: Path, report: OnProgress
) -> tuple[Path, Path | None]:
    weights = weights_of(revision)
    size = sum(revision.sizes[name] for name in weights)
    require(weights and "config.json" in revision.sizes, "it lacks config.json or model.safetensors")
    require(size <= MAX_CHECKPOINT_BYTES, f"its weights take {size / 2**30:.1f} GiB, and the limit is 4 GiB")
    require(stored.source.selector.upper() in ("", "Q8_0"), "the converter writes only Q8_0")
    for name in SETTINGS_FILES:
        if name in revision.sizes:
            require(revision.sizes[name] <= MAX_SETTINGS_BYTES, f"its {name} is larger than 64 MiB")
            revision.download(name, scratch)
    recipe = choose_recipe(scratch)
    require(recipe.projector or not stored.projector, "it has no vision encoder to make a projector of")

    check_space(stored.source, scratch, size + size * 6 // 10)  # Q8_0 is a little over half of BF16
    files = [revision.download(name, scratch, report) for name in weights]

    def write(part: Recipe, prefix: str, label: str) -> Path:
        draft = scratch / "converting"
        write_gguf(part, files, draft, lambda done, total: report(Progress(label, done, total)))
        name = revision.repository.partition("/")[2]
        target = stored.folder / revision.commit / f"{prefix}{name}-Q8_0.gguf"
        publish(draft, target)
        return target

    model = write(recipe, "", f"{revision.repository} to GGUF")
    if recipe.projector is None:
        return model, None
    return model, write(recipe.projector, "mmproj-", f"{revision.repository} to a projector")
