"""Turns a backend's error into ours. llama-server reports many faults of the request as 500."""

import re
from typing import Any

import orjson

from gateway.backend.http import Exchange, TransportError
from gateway.core.edits import without
from gateway.core.errors import Code, Crowded, GatewayError, Unexplained

_OURS = {code.value for code in Code}
_TOO_LARGE = re.compile(r"\((\d+) tokens\) is too large to process.*batch size: (\d+)")
_OVERFLOW = re.compile(r"exceeds the available context|too large to process|larger than the max context")
_WHILE_GENERATING = re.compile(
    r"Failed to parse input|does not match the expected|grammar stack|Invalid diff|[Cc]ontext s(ize|hift)"
)
_UNPARSED = re.compile(
    r"Failed to parse input at pos \d+: (.*)|.{,99}(?:does not match the expected|grammar stack)", re.S
)
_CROWDED = re.compile(r"Context size has been exceeded|is not inside the current sub-batch")  # with drafts
_NOT_THE_REQUEST = re.compile(r"Compute error|bad_alloc|out of memory")


class Unparsed(GatewayError):
    """The model's output did not fit its template's format. Older builds quote the `rest` that was left."""

    rest = ""


def checked(response: Exchange) -> bytes:
    """The body of a 200. Raises what any other status stands for."""
    if response.status != 200:
        raise from_response(response.status, response.body)
    return response.body


def from_response(status: int, body: bytes) -> Exception:
    try:
        decoded = orjson.loads(body.decode(errors="replace"))
    except orjson.JSONDecodeError:
        decoded = None
    error = decoded.get("error") if isinstance(decoded, dict) else None
    return translate(error or f"the backend answered with status {status}", status, generating=False)


def translate(error: Any, status: int = 500, generating: bool = True) -> Exception:
    """A GatewayError, or a TransportError when the answer only says that no server is there yet."""
    fields = error if isinstance(error, dict) else {"message": error}
    message = str(fields.get("message") or "the backend gave no reason")[:2000]
    code = fields.get("code")
    if isinstance(code, str) and code in _OURS:  # a node has judged it already
        return GatewayError(Code(code), message, **without(fields, "message", "type", "code", "status"))
    status = code if isinstance(code, int) else status
    if sizes := _TOO_LARGE.search(message):
        fields = {"n_prompt_tokens": int(sizes[1]), "n_ctx": int(sizes[2])}
    if fields.get("type") == "exceed_context_size_error" or _OVERFLOW.search(message):
        counts = {key: fields.get(key) for key in ("n_prompt_tokens", "n_ctx")}
        return GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, message, untranslated=True, **counts)
    if status in (502, 503, 504):
        return TransportError(message)
    if status in (404, 405, 501):
        return GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"the backend does not offer this: {message}")
    if status in (401, 403):
        return GatewayError(Code.BACKEND_FAILED, "the backend refused the gateway's key; check its `api_key`")
    if status == 429:
        return GatewayError(Code.QUEUE_FULL, message, retry_after=1)
    if status == 413:
        return GatewayError(Code.REQUEST_TOO_LARGE, message)
    if "logits computation" in message:
        return GatewayError(Code.INVALID_REQUEST, "this model does not generate; it embeds or reranks")
    if _NOT_THE_REQUEST.search(message) or status < 400:
        return GatewayError(Code.BACKEND_FAILED, message)
    if _CROWDED.search(message):
        return Crowded(Code.GENERATION_FAILED, "the backend's cache is full of other requests")
    if generating and (unparsed := _UNPARSED.match(str(fields.get("message")))):
        failure = Unparsed(Code.GENERATION_FAILED, f"the backend could not finish this answer: {message}")
        failure.rest = unparsed[1] or ""
        return failure
    if status >= 500 and (generating or _WHILE_GENERATING.search(message)):
        return GatewayError(Code.GENERATION_FAILED, f"the backend could not finish this answer: {message}")
    return (Unexplained if status >= 500 else GatewayError)(Code.INVALID_REQUEST, message)
