"""/api/embed and the older /api/embeddings."""

from aiohttp import web

from gateway.api.ollama.call import OllamaCall
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.base import SPECIAL_TOKENS
from gateway.dialects.fields import optional
from gateway.dialects.ollama import vectors
from gateway.dialects.vectors import Embeddings, shortened_vector

CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a text fills the context
MAX_CHARACTERS = 2**20  # of a text that is to be cut, no more is read


async def embed(ollama: OllamaCall) -> web.Response:
    request = ollama.request
    texts, truncate = vectors.inputs(request), optional(request, "truncate", bool) is not False
    if (dimensions := optional(request, "dimensions", int) or 0) < 0:
        raise invalid("`dimensions` must not be negative", "dimensions")
    whole = await _vectors(ollama, texts, truncate, {}, {})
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
    inputs: list[str | list[int]] = list(texts)
    most = None
    while True:
        try:
            return vectors.read(await ollama.run(Embeddings(), {"input": inputs} | extra, names))
        except GatewayError as error:
            # A remote server may reveal a lower limit, its physical batch, only on the second try.
            limit = error.details.get("n_ctx") if error.code is Code.CONTEXT_LENGTH_EXCEEDED else None
            if not truncate or not limit or (most and limit >= most):
                raise
            most = limit
        bare, framed = await ollama.tokenize("a"), await ollama.tokenize("a", special=True)
        frame = vectors.SpecialTokens.around(bare, framed)
        inputs = [await _fitted(ollama, text, frame, most) for text in texts]


async def _fitted(ollama: OllamaCall, text: str, frame: vectors.SpecialTokens, most: int) -> str | list[int]:
    """Tokens, since text that is cut and tokenized again need not give the same ones."""
    if len(text.encode()) + SPECIAL_TOKENS <= most:
        return text
    window = min(most * CHARACTERS_PER_TOKEN, MAX_CHARACTERS)
    while True:
        tokens = await ollama.tokenize(text[:window])
        # The window may end within a word, so its last tokens are not to be kept.
        if len(tokens) > most + SPECIAL_TOKENS or window >= min(len(text), MAX_CHARACTERS):
            return frame.fit(tokens, most)
        window = min(window * 4, MAX_CHARACTERS)
