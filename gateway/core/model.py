"""What is known about a model and about the program that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Kind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANK = "rerank"


@dataclass(frozen=True, slots=True)
class Card:
    """The facts in a GGUF header."""

    architecture: str
    kind: Kind
    trained_context: int
    n_vocab: int
    embedding_length: int
    parameters: int
    quantization: str
    file_bytes: int  # of all shards
    kv_bytes_per_token: int  # at F16; 0 for a model without a KV cache
    chat_template: str = ""  # followed by the one for requests with tools, if it has two
    infill: bool = False  # has fill-in-the-middle tokens


@dataclass(frozen=True, slots=True)
class Layer:
    weights: int  # bytes, with its experts
    experts: int
    key_width: int  # numbers that it caches for each token
    value_width: int
    windowed: bool


@dataclass(frozen=True, slots=True)
class Shape:
    """The sizes of a model's parts, from which its memory is estimated."""

    layers: tuple[Layer, ...]
    input: int  # which llama.cpp always keeps in system memory
    output: int
    heads: int
    window: int  # of sliding-window attention, or 0
    mtp_layers: int = 0  # of a head that drafts the next tokens, if the file has its weights
    recurrent: bool = False  # some layers keep a state that cannot be rolled back token by token
    short_context: int = 0  # above which the model scales positions by other factors, if it has two sets


@dataclass(frozen=True, slots=True)
class ModelFile:
    path: Path
    identity: str  # changes when the file is replaced
    card: Card
    shape: Shape


@dataclass(frozen=True, slots=True)
class Engine:
    """A build of llama.cpp on this machine."""

    server: Path
    library: Path | None  # libllama; None for a statically linked server
    identity: str  # changes whenever the build does
    name: str = ""  # as `engine list` shows it, or the path of the user's own server


# What a config asks for: the user's own llama-server, conda-forge's build of a number, a tag of llama.cpp
# or `latest`. None stands for the default engine.
EngineChoice = Path | int | str | None


@dataclass(frozen=True, slots=True)
class Progress:
    """A step of a download, a conversion or a build."""

    label: str
    done: int
    total: int
    unit: str = "B"


OnProgress = Callable[[Progress], None]


def name_key(name: str) -> str:
    """Model names ignore case, and `:latest` is implied."""
    return name.lower().removesuffix(":latest")
