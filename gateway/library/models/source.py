"""What `hf:owner/repo[:quant]` means: its parts, and which files of a repository it picks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from gateway.core.model import Engine
from gateway.library.failure import unavailable

_NAME = r"\w[\w.-]{0,95}"
_SOURCE = re.compile(rf"hf:({_NAME}/{_NAME})(?::([\w.+/ -]{{1,200}}))?", re.ASCII | re.IGNORECASE)
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf\Z", re.ASCII)
_QUANT = re.compile(r"(?<![^-_./])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4)(?![^-_./])")
_DRAFT = re.compile(r"(?:^|/)(?:mtp|eagle3|dflash|dspark)-[^/]*\Z", re.IGNORECASE)
# llama.cpp passes over these too, but some models have such a word within their names.
_LIKELY_SIDECAR = re.compile(r"(?:(?:mtp|eagle3|dflash|dspark)-|imatrix)[^/]*\Z")
_DEFAULT_QUANTS = (
    *("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q4_K_XL"),
    *("Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32"),
)
_DEFAULT_PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")


class Wanted(NamedTuple):
    """What a fetch from any source is to bring, and to hold the model to before its weights come."""

    with_projector: bool = False
    engine: Engine | None = None  # which must know its architecture
    templated: bool = False  # the config gives it a chat template
    newest: bool = False  # a model from Ollama's registry is brought up to date


@dataclass(frozen=True, slots=True)
class HubSource:
    repository: str
    selector: str  # a quantization, a file name, or empty

    @classmethod
    def parse(cls, source: str) -> Self:
        match = _SOURCE.fullmatch(source.strip())
        if not match:
            raise unavailable(
                f"{source[:300]!r} is not a model source. "
                "Write hf:owner/repo, hf:owner/repo:Q4_K_M or hf:owner/repo:file.gguf."
            )
        return cls(match[1], match[2] or "")

    def __str__(self) -> str:
        return f"hf:{self.repository}:{self.selector}".removesuffix(":")


def on_hub(source: str) -> bool:
    return source.strip()[:3].lower() == "hf:"


def shards_of(name: str) -> list[str]:
    """Every file of the model that `name` is part of, the first shard first."""
    match = _SHARD.search(name)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{i:05}-of-{match[2]}.gguf" for i in range(1, int(match[2]) + 1)]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def pick_files(source: HubSource, files: Iterable[str], *, projector: bool = False) -> list[str]:
    """The shards of the one model, or projector, that `source` names among a repository's files."""
    ggufs = {name for name in files if is_gguf(name)}
    if is_gguf(source.selector):
        offered = sorted(ggufs)
        matches = _named(source.selector, offered)
    else:
        heads = {_SHARD.sub(r"-00001-of-\2.gguf", name) for name in ggufs}
        offered = sorted(name for name in heads if ("mmproj" in name.lower()) == projector)
        if not offered:
            role = "projector (mmproj) file" if projector else "model in GGUF, only a projector"
            raise unavailable(f"{source.repository} holds no {role}. Name a repository that does.")
        # A draft lies beside its model, under the same quantization. It is picked only by its file name.
        models = [name for name in offered if not _DRAFT.search(name)]
        models = [name for name in models if not _LIKELY_SIDECAR.search(name)] or models
        matches = _quantized(source.selector.upper(), models, projector)
        if projector and not matches:  # the quantization is the model's, and projectors come in few
            matches = _quantized("", offered, projector)
        matches = _one_of_each(matches, ggufs)

    if len(matches) != 1:
        problem = "matches several files" if matches else "matches no file"
        choices = matches or offered
        raise unavailable(
            f"{source} {problem}. Write hf:{source.repository}:FILE with one of: {', '.join(choices[:40])}."
        )
    shards = shards_of(matches[0])
    if missing := [name for name in shards if name not in ggufs]:
        raise unavailable(f"{source} is split, and its part {missing[0]} is missing. Choose another file.")
    return shards


def projector_for(model: str, files: Iterable[str]) -> str | None:
    """As in llama.cpp, the nearest in the model's folder or above. Then the one most like it in name."""

    def words(name: str) -> set[str]:
        return set(re.split(r"[-_./]", _QUANT.sub("", name.upper())))

    nearness = {
        name: (name.count("/"), len(words(name) & words(model)))
        for name in sorted(files)
        if is_gguf(name) and "mmproj" in name.lower() and model.startswith(name[: name.rfind("/") + 1])
    }
    nearest = [name for name in nearness if nearness[name] == max(nearness.values())]
    return next(iter(_quantized("", nearest, projector=True)), None)


def _one_of_each(matches: list[str], ggufs: set[str]) -> list[str]:
    """Of a model that is there both split and merged, the split one: a broken download keeps its shards."""

    def model(name: str) -> str:
        return _SHARD.sub(".gguf", name.rpartition("/")[2]).lower()

    split = [name for name in matches if _SHARD.search(name) and ggufs.issuperset(shards_of(name))]
    merged = [name for name in matches if not _SHARD.search(name)]
    if len({*map(model, matches)}) != 1:
        return matches
    return split[:1] or merged or matches


def _named(selector: str, offered: list[str]) -> list[str]:
    if selector in offered:
        return [selector]
    return [name for name in offered if f"/{name}".lower().endswith(f"/{selector}".lower())]


def _quantized(wanted: str, offered: list[str], projector: bool) -> list[str]:
    def with_quant(quant: str) -> list[str]:
        plain, dynamic = (
            [name for name in offered if _QUANT.findall(name.upper())[-1:] == [spelling]]
            for spelling in (quant, f"UD-{quant}")
        )
        return plain or dynamic

    if not wanted:
        defaults = _DEFAULT_PROJECTOR_QUANTS if projector else _DEFAULT_QUANTS
        return next(filter(None, map(with_quant, defaults)), offered)
    # Q6_K must not pick Q6_K_L, so a whole quantization is tried before any other word of the name.
    word = re.compile(rf"(?<![^-./]){re.escape(wanted)}(?![^-./])")
    return with_quant(wanted) or [name for name in offered if word.search(name.upper())]
