"""/api/embed and the older /api/embeddings."""

from functools import partial

from aiohttp import web

from gateway.api.ollama.call import OllamaCall
from gateway.core.errors import invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.fields import optional
from gateway.dialects.ollama import vectors
from gateway.dialects.vectors import Embeddings, shortened_vector
from gateway.request.truncation import cut_to_fit


async def embed(ollama: OllamaCall) -> web.Response:
    request = ollama.request
    texts, truncate = vectors.inputs(request), optional(request, "truncate", bool) is not False
    if (dimensions := optional(request, "dimensions", int) or 0) < 0:
        raise invalid("`dimensions` must not be negative", "dimensions")
    whole = await _vectors(ollama, texts, truncate, {} if truncate else {"truncate": False}, {})
    # Ollama ignores `dimensions` beyond the model's.
    found = [shortened_vector(each, min(dimensions or len(each), len(each))) for each in whole]
    counts = {"prompt_eval_count": (ollama.record.usage or Usage()).prompt} | ollama.durations()
    return ollama.call.json({"model": ollama.answered_by, "embeddings": found} | counts)


async def embed_one(ollama: OllamaCall) -> web.Response:
    """As in Ollama, this route neither cuts its input nor normalizes its vector."""
    prompt = optional(ollama.request, "prompt", str)
    texts = [prompt] if prompt else []
    found = await _vectors(ollama, texts, False, {"embd_normalize": -1}, {"input[0]": "prompt"})
    return ollama.call.json({"embedding": found[0] if found else []})


async def _vectors(
    ollama: OllamaCall, texts: list[str], truncate: bool, extra: Json, names: dict[str, str]
) -> list[vectors.Vector]:
    """Most inputs fit, so none is cut until the pipeline has refused one and named the limit."""
    if not texts:
        await ollama.resolve(Kind.EMBEDDING)
        await ollama.load_or_unload()
        return []
    run, body = partial(ollama.run, Embeddings(), names=names), {"input": texts} | extra
    return vectors.read(await (cut_to_fit(run, body) if truncate else run(body)))
