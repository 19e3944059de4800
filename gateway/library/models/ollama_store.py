"""Reads a store of Ollama's: its names, manifests and blobs. Only the gateway's own is written to."""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from gateway.config.fields import DIGEST, OLLAMA_NAME
from gateway.core.errors import GatewayError, invalid
from gateway.core.types import Json
from gateway.library.disk import publish
from gateway.library.failure import unavailable

HOST = "registry.ollama.ai"
MAX_TEXT = 2**22  # of a manifest, or of a layer that is not a GGUF
_LAYER = "application/vnd.ollama.image."
_OF_THE_SERVICE = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")


class OllamaName(NamedTuple):
    """`[[HOST/]NAMESPACE/]MODEL[:TAG]`. As text, it is what `ollama list` shows."""

    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, name: str) -> Self:
        if not (match := re.fullmatch(OLLAMA_NAME, name)):
            raise invalid(f"{name[:200]!r} is not a name of Ollama's, such as qwen3:8b", "model")
        return cls(match[1] or HOST, match[2] or "library", match[3], match[4] or "latest")

    def __str__(self) -> str:
        whole = f"{self.host}/{self.namespace}/{self.model}:{self.tag}"
        return whole.removeprefix(f"{HOST}/library/").removeprefix(f"{HOST}/")


class Blob(NamedTuple):
    """A layer of a manifest."""

    role: str  # `model`, `projector`, `adapter`, `system`, `template`, `params`, `messages`, `config`...
    digest: str
    size: int


@dataclass(frozen=True, slots=True)
class Modelfile:
    """What a model of Ollama's is made of."""

    weights: Path | None  # None for a model of Ollama's cloud, or of its MLX engine
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    system: str = ""
    messages: list[Json] = field(default_factory=list)
    parameters: Json = field(default_factory=dict)  # under Ollama's names
    template: str = ""  # in Go's syntax
    renderer: str = ""  # the name of a template that is built into Ollama


def blobs_of(manifest: bytes) -> list[Blob]:
    """Raises ValueError unless it is a manifest whose digests can be file names."""
    try:
        parsed = json.loads(manifest)
        layers = [parsed["config"] | {"mediaType": "config"}, *(parsed["layers"] or ())]
        blobs = [
            Blob(each["mediaType"].removeprefix(_LAYER), each["digest"], each["size"]) for each in layers
        ]
        if all(
            re.fullmatch(DIGEST, each.digest) and type(each.size) is int and each.size >= 0 for each in blobs
        ):
            return blobs
    except (LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError("it is not a manifest")


@dataclass(frozen=True, slots=True)
class OllamaStore:
    """A folder with `manifests` and `blobs`: Ollama's own, or the gateway's in the same layout."""

    folder: Path

    @classmethod
    def usual(cls) -> Self:
        """Ollama's on this machine: at OLLAMA_MODELS, or else the user's, or else the Linux service's."""
        if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
            return cls(Path(chosen).absolute())
        stores = [cls(Path(each)) for each in (os.path.expanduser("~/.ollama/models"), *_OF_THE_SERVICE)]  # noqa: PTH111
        return next((each for each in stores if each.names()), stores[0])

    def names(self) -> list[OllamaName]:
        found = []
        for path in sorted(self.folder.glob("manifests/*/*/*/*")):
            with suppress(GatewayError):  # as .DS_Store
                found.append(OllamaName.parse("{}/{}/{}:{}".format(*path.parts[-4:])))
        return found

    def manifest(self, name: OllamaName) -> Path:
        """Where it is, or would be. Names ignore case."""
        path = self.folder.joinpath("manifests", *name)
        others = () if os.path.exists(path) else self.names()  # noqa: PTH110  # pathlib's raises if forbidden
        same = next((each for each in others if str(each).lower() == str(name).lower()), name)
        return self.folder.joinpath("manifests", *same)

    def blob(self, digest: str) -> Path:
        if not re.fullmatch(DIGEST, digest):
            raise invalid("a digest is `sha256:` and 64 hex digits in lower case", "digest")
        return self.folder / "blobs" / digest.replace(":", "-")

    def partial(self, digest: str) -> Path:
        """Where the gateway keeps a blob until all of it has come."""
        return self.blob(digest).with_suffix(".partial")

    def lock(self, digest: str) -> Path:
        """What the writer of that file holds."""
        return self.blob(digest).with_name(f".{digest[7:]}.lock")

    def blobs(self, name: OllamaName) -> list[Blob]:
        """Those that its manifest lists; none if that is missing or damaged."""
        with suppress(OSError, ValueError):
            return blobs_of(_start_of(self.manifest(name)))
        return []

    def holds(self, blob: Blob) -> bool:
        with suppress(OSError):
            return self.blob(blob.digest).stat().st_size == blob.size
        return False

    def has(self, name: OllamaName) -> bool:
        """Whether all of it is here."""
        blobs = self.blobs(name)
        return bool(blobs) and all(map(self.holds, blobs))

    def changed_at(self, name: OllamaName) -> float:
        with suppress(OSError):
            return self.manifest(name).stat().st_mtime
        return 0

    def borrow(self, blob: Blob, lender: "OllamaStore") -> None:
        """Links to another store's blob. A hard link, where one is allowed, outlasts its removal there."""
        if self.holds(blob):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as scratch:
            original, draft = lender.blob(blob.digest).resolve(), Path(scratch, "draft")
            try:
                draft.hardlink_to(original)
            except OSError:
                (os.symlink if blob.size > MAX_TEXT else shutil.copyfile)(original, draft)
            publish(draft, self.blob(blob.digest))

    def read(self, name: OllamaName) -> Modelfile | None:
        """None unless all of it is here. Raises GatewayError if a layer cannot be read."""
        if not self.has(name):
            return None
        blobs = self.blobs(name)
        paths = {each.role: self.blob(each.digest) for each in blobs}

        def text(role: str) -> str:
            return _start_of(paths[role]).decode(errors="replace") if role in paths else ""

        try:
            return Modelfile(
                paths.get("model"),
                paths.get("projector"),
                tuple(self.blob(each.digest) for each in blobs if each.role == "adapter"),
                text("system"),
                [dict(each) for each in json.loads(text("messages") or "[]")],
                dict(json.loads(text("params") or "{}")),
                text("template") or text("prompt"),
                str(dict(json.loads(text("config"))).get("renderer") or ""),
            )
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise unavailable(f"Cannot read {name} in {self.folder}: {error}") from None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TEXT)
