"""What every family's conversion is made of: the checkpoint's settings in, a recipe out."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from numpy.typing import NDArray

from gateway.core.types import Json

Floats = NDArray[np.float32]
MAX_LAYERS = 512  # llama.cpp's own limit

# Settings and tokenizer: all that is needed to decide, so all that is downloaded before the weights.
SETTINGS_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
)


class Unconvertible(Exception):
    """A checkpoint that would not behave the same as a GGUF. The message completes "because ..."."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unconvertible(otherwise)


def require_layers(config: Json) -> int:
    layers: int = config["num_hidden_layers"]
    require(layers <= MAX_LAYERS, f"it has more than {MAX_LAYERS} layers")
    return layers


@dataclass(frozen=True, slots=True)
class CheckpointSettings:
    """The JSON files and the chat template beside a checkpoint's weights. An absent one reads as empty."""

    config: Json
    tokenizer: Json
    tokenizer_config: Json
    chat_template: str
    modules: list[Json]
    pooling: Json
    preprocessor: Json

    @classmethod
    def read(cls, folder: Path) -> Self:
        def text(name: str) -> str:
            return (folder / name).read_text("utf-8-sig") if (folder / name).exists() else ""

        def document(name: str, shape: type) -> Any:
            try:
                value = json.loads(text(name)) if text(name) else shape()
            except ValueError as error:
                raise Unconvertible(f"its {name} is not valid JSON ({error})") from error
            require(isinstance(value, shape), f"its {name} has an unknown layout")
            return value

        return cls(
            config=document("config.json", dict),
            tokenizer=document("tokenizer.json", dict),
            tokenizer_config=document("tokenizer_config.json", dict),
            chat_template=text("chat_template.jinja")
            or document("chat_template.json", dict).get("chat_template", ""),
            modules=document("modules.json", list),
            pooling=document("1_Pooling/config.json", dict),
            preprocessor=document("preprocessor_config.json", dict),
        )

    def expect(self, **values: object) -> None:
        """Refuse a config that sets any of these keys to another value."""
        for key, value in values.items():
            found = self.config.get(key, value)
            require(found == value, f"its config sets {key} to {json.dumps(found)}")

    def special_token(self, role: str) -> str | None:
        token = self.tokenizer_config.get(f"{role}_token")
        return token["content"] if isinstance(token, dict) else token

    def vocabulary(self) -> tuple[list[str], list[gguf.TokenType]]:
        """Tokens and their types by id, padded to the rows of the embedding matrix."""
        known = {i: (text, gguf.TokenType.NORMAL) for text, i in self.tokenizer["model"]["vocab"].items()}
        for added in self.tokenizer.get("added_tokens", []):
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            known[added["id"]] = added["content"], kind
        size = self.config["vocab_size"]
        require(max(known) < size <= 2 * len(known), "its tokenizer does not match its vocab_size")
        rows = [known.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]
        return [text for text, _ in rows], [kind for _, kind in rows]


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to write one checkpoint as a GGUF."""

    metadata: gguf.GGUFWriter  # holds the keys, and has no file yet
    rename: Callable[[str], str | None]  # None drops the tensor
    required: list[str]  # weights, by GGUF name without the suffix
    rearrange: Callable[[str, Floats], Floats] = lambda name, tensor: tensor
    projector: "Recipe | None" = None  # a second file from the same weights, for a model that sees


def standard_name(names: gguf.TensorNameMap, name: str) -> str:
    renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
    if renamed is None:
        raise Unconvertible(f"llama.cpp has no place for its tensor {name}")
    return renamed


def transformer(architecture: str, config: Json) -> gguf.GGUFWriter:
    """A writer with the sizes that every text model has."""
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_block_count(require_layers(config))
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    return writer
