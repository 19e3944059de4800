"""The refusals of a server of OpenAI's API, as errors of ours. Pure."""

import contextlib
import math
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import orjson

from gateway.checks.context import overflow
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Code, GatewayError, invalid
from gateway.request.stages import Admitted

MAX_MESSAGE, LONGEST_PAUSE = 2000, 3600
_OVERFLOW = re.compile(
    r"context.(length|window|size)|maximum (model length|number of tokens)|(prompt|input) is too long", re.I
)
_MODERATED = re.compile(r"moderat|flagged|content.(filter|policy|management)|guardrail", re.I)
_CONTEXT = re.compile(r"(?:length (?:is only|is|of)|length \(|size \(|allowed \(|tokens >) ?(\d{1,9})")
_PROMPT = re.compile(r"(\d{1,9}) (?:input tokens|in the messages|tokens >)|resulted in (\d{1,9})")


def error_in(body: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return orjson.loads(body)
    return "no reason was given"  # a proxy's page


def failed(request: Admitted, how: str, code: Code = Code.BACKEND_FAILED) -> GatewayError:
    return GatewayError(code, f"the server of '{request.offer.name}' {how}")


def translated(said: Any, status: int, request: Admitted) -> GatewayError:
    """`said` is the body of a response, or an event."""
    said = said[0] if isinstance(said, list) and said else said
    said = said.get("error") or said if isinstance(said, dict) else said
    fields = said if isinstance(said, dict) else {"message": said}
    status = fields["code"] if status == 200 and isinstance(fields.get("code"), int) else status
    message, name = _without_key(str(fields.get("message") or said), request), request.offer.name
    if status in (200, 403) and _MODERATED.search(f"{fields.get('code')} {message}"):
        status = 400  # it is about this request, and no other server is to be asked
    if status in (401, 403):  # these quote parts of the key
        return failed(request, f"refused its `api_key` ({status})")
    if status in (200, 400, 413, 422) and _OVERFLOW.search(f"{fields.get('code')} {message}"):
        context, prompt = _CONTEXT.search(message), _PROMPT.search(message)
        if not context:
            phrases = "prompt is too long, and exceeds the available context size"
            return GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, f"{phrases} of model '{name}': {message}")
        n_ctx, tokens = int(context[1]), int(prompt[1] or prompt[2]) if prompt else None
        return overflow(name, request.reading.prompts[0].param, tokens, Capabilities(n_ctx, 0), n_ctx)
    if status in (400, 422):
        return invalid(f"the server of '{name}' refused the request: {message}")
    codes = {413: Code.REQUEST_TOO_LARGE, 429: Code.QUEUE_FULL, 501: Code.UNSUPPORTED_BY_BACKEND}
    codes |= dict.fromkeys((503, 529), Code.MODEL_UNAVAILABLE)
    advice = "; check its `urls` and `remote_model`" if 300 <= status < 400 or status in (404, 405) else ""
    return failed(request, f"said: {message}{advice}", codes.get(status, Code.BACKEND_FAILED))


def pause_asked(status: int, headers: Mapping[bytes, bytes], now: float) -> int:
    """The seconds for which the server wants no requests. `now` is by the wall clock."""
    given, seconds = headers.get(b"retry-after", b"").decode("latin-1"), float(status == 429)
    with contextlib.suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"\d+(\.\d+)?", given)
        seconds = max(float(given) if is_number else parsedate_to_datetime(given).timestamp() - now, 1)
    return math.ceil(min(seconds, LONGEST_PAUSE)) if status in (429, 503, 529) else 0


def _without_key(message: str, request: Admitted) -> str:
    """Leaves out each word that holds the start or the end of the key, since some servers mask its middle."""
    secret, words = request.model.settings.api_key, message[:MAX_MESSAGE].split()
    ends = (secret.get_secret_value()[:8], secret.get_secret_value()[-8:]) if secret else ()
    return " ".join("[key]" if any(end in word for end in ends) else word for word in words)
