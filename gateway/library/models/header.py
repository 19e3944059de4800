"""Reads a model's card and shape out of its GGUF header."""

import re
from collections import Counter
from operator import attrgetter
from pathlib import Path

from gateway.core.model import Card, Kind, Layer, ModelFile, Shape
from gateway.library.failure import unavailable
from gateway.library.models.container import Container, Strings, Value, read_container
from gateway.library.models.ggml import FILE_TYPES
from gateway.library.models.source import shards_of

_POOLING_NONE, _POOLING_RANK = 0, 4
_TEMPLATES = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
_MAX_LAYERS = 1024
_BLOCK = re.compile(r"blk\.(\d{1,4})\.", re.ASCII)
# Every so many layers, one sees the whole context. These headers do not say so, because llama.cpp knows.
# Only an engine without an estimator goes by this, so it need not follow new models.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2}
# The keys that size or place a layer's running state.
_STATE_KEYS = (
    *("ssm.", "wkv.", "kda.", "shortconv."),
    *("full_attention_interval", "attention.recurrent_layers", "attention.compress_ratios"),
)

# llama.cpp takes each fill-in-the-middle token from a key or, failing that, finds it by its spelling.
_INFILL_ROLES = (
    ("pre", "prefix", "<｜fim▁begin｜>"),
    ("suf", "suffix", "<｜fim▁hole｜>"),
    ("mid", "middle", "<｜fim▁end｜>"),
)
_INFILL_SPELLINGS = ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")


def identify(path: Path) -> str:
    """A text that changes when the file, or one of its shards, is replaced, rewritten or removed."""
    try:
        stats = [shard.stat() for shard in map(path.with_name, shards_of(path.name)) if shard.exists()]
    except (OSError, ValueError):
        stats = []
    # Unlike the time of writing, the time of change cannot be copied along with a file. But a new link
    # moves it too, and a blob of Ollama's is named by its content.
    stamp = attrgetter(
        "st_ino", "st_size", "st_mtime_ns" if path.name.startswith("sha256-") else "st_ctime_ns"
    )
    return f"{path}:{[*map(stamp, stats)]}"


def read_card(path: Path) -> Card:
    return read_model(path).card


def read_model(path: Path) -> ModelFile:
    """Blocks. Refuses a model unless every tensor of every shard is there."""
    identity = identify(path)
    first, *others = (path.with_name(name) for name in shards_of(path.name)) if path.name else [path]
    if first != path:
        raise unavailable(f"{path} is a later part of a split model. Name its first part, {first.name}.")
    head = read_container(first)
    parts = _number(head.keys.get("split.count"))
    if parts > 1 + len(others):
        raise unavailable(
            f"{path} is one of {parts} parts. Keep them together, named NAME-00001-of-{parts:05}.gguf and on."
        )
    tensors, sizes, file_bytes = dict(head.tensors), dict(head.sizes), head.file_bytes
    # A merged file can keep the name of a shard; like llama.cpp, believe the header.
    for other in others if parts > 1 else ():
        if not other.exists():
            raise unavailable(f"{path} is split, and {other.name} is missing. Put all parts in one folder.")
        shard = read_container(other)
        tensors |= shard.tensors
        sizes |= shard.sizes
        file_bytes += shard.file_bytes
    return ModelFile(path, identity, *_describe(path, Container(head.keys, tensors, file_bytes, sizes)))


def _describe(path: Path, model: Container) -> tuple[Card, Shape]:
    architecture = _text(model.keys.get("general.architecture"))
    if architecture == "clip":
        raise unavailable(f"{path} is a projector. Name it under `mmproj:`, and its model under `source:`.")
    if not architecture or not model.tensors or model.keys.get("general.type") in ("adapter", "imatrix"):
        raise unavailable(f"{path} is a GGUF file, but holds no whole model. Name the model's own file.")
    prefix = f"{architecture}."
    shape = {key.removeprefix(prefix): value for key, value in model.keys.items() if key.startswith(prefix)}
    if not _number(shape.get("context_length")):
        raise unavailable(f"{path} has no valid {prefix[:64]}context_length. Convert the model again.")

    tokens = model.keys.get("tokenizer.ggml.tokens")
    vocabulary = tokens if isinstance(tokens, Strings) else Strings(0, bytearray())
    file_type = model.keys.get("general.file_type")
    widths = _cache_widths(shape) if _causal(architecture, shape) else []
    card = Card(
        architecture=architecture,
        kind=_kind(architecture, shape, model.tensors),
        trained_context=_number(shape["context_length"]),
        n_vocab=vocabulary.count or _number(shape.get("vocab_size")),
        embedding_length=_number(shape.get("embedding_length")),
        parameters=sum(model.tensors.values()),
        quantization=FILE_TYPES.get(file_type, "unknown") if isinstance(file_type, int) else "unknown",
        file_bytes=model.file_bytes,
        kv_bytes_per_token=2 * sum(map(sum, widths)),
        chat_template="".join(_text(model.keys.get(key)) for key in _TEMPLATES),
        infill=_has_infill_tokens(model.keys, vocabulary),
    )
    return card, _shape(architecture, shape, model.sizes, widths)


def _kind(architecture: str, shape: dict[str, Value], tensors: dict[str, int]) -> Kind:
    pooling = _number(shape.get("pooling_type"))
    # Published BERT rerankers often set no pooling type, so their scoring head has to tell.
    if pooling == _POOLING_RANK or "cls.output.weight" in tensors:
        return Kind.RERANK
    if pooling != _POOLING_NONE:
        return Kind.EMBEDDING
    if "cls.weight" in tensors:
        return Kind.RERANK
    return Kind.CHAT if _causal(architecture, shape) else Kind.EMBEDDING


def _causal(architecture: str, shape: dict[str, Value]) -> bool:
    encoder = "bert" in architecture or architecture in ("t5encoder", "gemma-embedding")
    return bool(shape.get("attention.causal", True)) and not encoder


def _cache_widths(shape: dict[str, Value]) -> list[tuple[int, int]]:
    """For each layer, how many numbers of a token it caches as keys and as values."""
    heads = _number(shape.get("attention.head_count"))
    if not heads:  # a recurrent model
        return []
    head_size = _number(shape.get("embedding_length")) // heads
    key, value = (_number(shape.get(f"attention.{part}_length")) or head_size for part in ("key", "value"))
    kv_heads = shape.get("attention.head_count_kv", heads)
    if not isinstance(kv_heads, tuple):
        layers = min(_number(shape.get("block_count")), _MAX_LAYERS)
        interval = _number(shape.get("full_attention_interval")) or 1
        kv_heads = tuple(0 if at % interval else _number(kv_heads) for at in range(1, layers + 1))
    return [(_number(count) * key, _number(count) * value) for count in kv_heads]


def _shape(
    architecture: str, shape: dict[str, Value], sizes: dict[str, int], widths: list[tuple[int, int]]
) -> Shape:
    weights: Counter[int] = Counter()
    experts: Counter[int] = Counter()
    for name, size in sizes.items():
        if block := _BLOCK.match(name):
            weights[int(block[1])] += size
            experts[int(block[1])] += size if "_exps" in name else 0
    window = _number(shape.get("attention.sliding_window"))
    pattern = shape.get("attention.sliding_window_pattern")
    period = _number(pattern) or _WINDOW_PERIODS.get(architecture, 1)

    def layer(at: int) -> Layer:
        windowed = any(pattern[at : at + 1]) if isinstance(pattern, tuple) else (at + 1) % period > 0
        key, value = widths[at] if at < len(widths) else (0, 0)
        return Layer(weights[at], experts[at], key, value, windowed and window > 0)

    layers = tuple(map(layer, range(min(_number(shape.get("block_count")), _MAX_LAYERS))))
    embeddings = sum(size for name, size in sizes.items() if name.endswith("token_embd.weight"))
    rest = sum(sizes.values()) - embeddings - weights.total()
    # Without an output matrix of its own, a causal model gets a copy of the embeddings for one.
    tied = sizes.get("token_embd.weight", 0) if widths and "output.weight" not in sizes else 0
    short = shape.get("rope.scaling.original_context_length") if "rope_factors_long.weight" in sizes else 0
    # Conversions often keep the key and drop the head, whose layers are the last of the file.
    mtp = _number(shape.get("nextn_predict_layers"))
    has_head = mtp < len(layers) and f"blk.{len(layers) - mtp}.nextn.eh_proj.weight" in sizes
    return Shape(
        layers,
        embeddings,
        rest + tied,
        _number(shape.get("attention.head_count")),
        window,
        mtp_layers=mtp if has_head else 0,
        recurrent=any(key.startswith(_STATE_KEYS) for key in shape),
        short_context=_number(short),
    )


def _has_infill_tokens(keys: dict[str, Value], vocabulary: Strings) -> bool:
    def has(short: str, word: str, deepseek: str) -> bool:
        if f"tokenizer.ggml.fim_{short}_token_id" in keys or f"tokenizer.ggml.{word}_token_id" in keys:
            return True
        spellings = [form.format(word) for form in _INFILL_SPELLINGS]
        spellings += [deepseek, f"<{short.upper()}>", f"▁<{short.upper()}>"]
        return any(spelling in vocabulary for spelling in spellings)

    return all(has(*role) for role in _INFILL_ROLES)


def _number(value: Value) -> int:
    """A count, the largest if there is one per layer, or 0 for anything else."""
    if isinstance(value, tuple):
        return max(map(_number, value), default=0)
    return max(int(value), 0) if isinstance(value, int) else 0


def _text(value: Value) -> str:
    return value if isinstance(value, str) else ""
