"""Models as /api/tags, /api/ps and /api/show describe them, and the steps of /api/pull."""

import hashlib
from datetime import datetime, timedelta

import orjson

from gateway.core.model import Kind, Progress
from gateway.core.status import ModelStatus, State
from gateway.core.types import Json
from gateway.dialects.ollama.requests import OPTIONS

FOR_EVER = 200 * 365 * 86400  # the `ollama` command shows anything past 20 years as "Forever"
# Clients older than `capabilities`, LiteLLM among them, look in the template for the word "tools".
_TEMPLATE = "{{/* llama-server renders %s with the model's own template */}}"


def tag(model: ModelStatus, modified: datetime) -> Json:
    size = model.card.file_bytes if model.card else 0
    return _identity(model) | {"modified_at": modified, "size": size, "capabilities": capabilities(model)}


def process(model: ModelStatus, now: datetime, host: str) -> Json:
    """`host` is the device that stands for main memory.

    `ollama ps` shows the share of `size` outside `size_vram` as work of the CPU. A model that computes only
    on GPUs still keeps its embeddings in main memory, so those are left out.
    """
    shares = [
        (device, size)
        for replica in model.replicas
        for device, size in replica.memory.items()
        if replica.state is State.READY and not (device == host and replica.all_on_gpu)
    ]
    left = FOR_EVER if model.expires_in is None else min(model.expires_in, FOR_EVER)
    return _identity(model) | {
        "size": sum(size for _, size in shares),
        "size_vram": sum(size for device, size in shares if device != host),
        "expires_at": now + timedelta(seconds=left),
        "context_length": model.context or 0,
    }


def show(model: ModelStatus, modified: datetime, presets: Json) -> Json:
    """`presets` are the parameters that its requests are given."""
    card, family = model.card, _family(model)
    info: Json = {"general.architecture": family}
    # Clients size their prompts by this, so it is what a request may use, not the trained context.
    if context := model.context or (card and card.trained_context):
        info[f"{family}.context_length"] = context
    if card:
        info["general.parameter_count"] = card.parameters
        info[f"{family}.embedding_length"] = card.embedding_length
        info[f"{family}.vocab_size"] = card.n_vocab
    rendered = ".Messages and .Tools" if model.tools else ".Messages"
    system, messages = presets.get("system", ""), presets.get("messages", [])
    values = {"n_predict": presets.get("max_tokens")} | presets
    options = {"num_ctx": presets.get("num_ctx") or model.context} | {
        theirs: values.get(ours) for ours, theirs in OPTIONS.items()
    }
    parameters = [
        (name, each)
        for name, value in options.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    ]
    lines = [f"FROM {model.name}", *([f"SYSTEM {_quoted(system)}"] if system else [])]
    # A context that is only what fits today is left to FROM.
    chosen = [(name, each) for name, each in parameters if name != "num_ctx" or presets.get(name)]
    lines += [f"PARAMETER {name} {_quoted(str(each))}" for name, each in chosen]
    lines += [f"MESSAGE {each['role']} {_quoted(each['content'])}" for each in messages]
    return {
        "modelfile": "".join(f"{each}\n" for each in lines),
        "system": system,
        "messages": messages,
        "parameters": "\n".join(f"{name:30} {orjson.dumps(each).decode()}" for name, each in parameters),
        "template": _TEMPLATE % rendered if model.kind in (Kind.CHAT, None) else "",
        "details": _details(model),
        "model_info": info,
        "capabilities": capabilities(model),
        "modified_at": modified,
    }


def step(progress: Progress) -> Json:
    """The command draws one bar for each digest."""
    digest = hashlib.sha256(progress.label.encode()).hexdigest()
    counts = {"digest": f"sha256:{digest}", "total": progress.total, "completed": progress.done}
    status = f"pulling {progress.label}" if progress.unit else progress.label  # with no unit, it is a remark
    return {"status": status} | (counts if progress.total else {})


def _quoted(text: str) -> str:
    """As a Modelfile has it."""
    if text and text == text.strip() and not {"\n", "\r", '"'} & {*text}:
        return text
    return f'"""{text}"""'


def _identity(model: ModelStatus) -> Json:
    """The digest is of the name and the header: hashing gigabytes for a listing would serve no one."""
    name = model.name if ":" in model.name else f"{model.name}:latest"
    digest = hashlib.sha256(orjson.dumps([model.name, model.card])).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(model)}


def _details(model: ModelStatus) -> Json:
    card = model.card
    return {
        "parent_model": "",
        "format": "gguf",
        "family": _family(model),
        "families": [_family(model)],
        "parameter_size": _rounded(card.parameters) if card else "",
        "quantization_level": card.quantization if card else "",
    }


def _family(model: ModelStatus) -> str:
    return model.card.architecture if model.card else "unknown"


def _rounded(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 10**9 else f"{parameters / 1e6:.2f}M"


def capabilities(model: ModelStatus) -> list[str]:
    if model.kind is Kind.EMBEDDING:
        return ["embedding"]
    if model.kind is Kind.RERANK:
        return ["rerank"]
    extras = {
        "tools": model.tools,
        "insert": model.card and model.card.infill,
        "vision": model.vision,
        "thinking": model.thinking,
    }
    return ["completion", *(name for name, present in extras.items() if present)]
