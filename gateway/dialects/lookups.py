"""llama.cpp's routes that generate nothing, and so need a backend but no slot."""

from urllib.parse import urlencode

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.dialects.base import Dialect, Reading
from gateway.dialects.chat import Chat
from gateway.dialects.constraints import read_raw_constraints
from gateway.dialects.conversation import check_count, without_media
from gateway.dialects.fields import check_most, optional, required
from gateway.dialects.framing import LLAMA, OPENAI, Framing

MAX_TEXT_BYTES = 8 * 2**20  # the backend shows no progress while it tokenizes
MAX_SAMPLES = 256


def check_size(value: object, param: str) -> None:
    if len(orjson.dumps(value)) > MAX_TEXT_BYTES:
        message = f"`{param}` is larger than {MAX_TEXT_BYTES >> 20} MiB; send it in pieces"
        raise GatewayError(Code.REQUEST_TOO_LARGE, message, param=param)


class Tokenize(Dialect):
    api = "tokenize"
    path = "/tokenize"
    framing = LLAMA

    def read(self, body: Json) -> Reading:
        content = body.get("content", "")
        if not isinstance(content, str | list):
            raise invalid("`content` must be a string", "content")
        check_size(content, "content")
        return Reading(body, token_ids={"content": content} if isinstance(content, list) else {})


class Detokenize(Dialect):
    api = "detokenize"
    path = "/detokenize"
    framing = LLAMA

    def read(self, body: Json) -> Reading:
        tokens = required(body, "tokens", list)
        if not all(type(token) is int for token in tokens):
            raise invalid("`tokens` must be a list of integers", "tokens")
        return Reading(body, token_ids={"tokens": tokens})


class ApplyTemplate(Dialect):
    """Renders a chat as its prompt. The backend compiles schemas meanwhile, so they are checked too."""

    api = "apply_template"
    path = "/apply-template"
    kind = Kind.CHAT
    framing: Framing = LLAMA
    templated = True

    def read(self, body: Json) -> Reading:
        reading = Chat().read(body)
        check_count(reading.body["messages"])
        check_size(without_media(reading.body["messages"]), "messages")
        return reading._replace(prompts=(), parts=(), slots=0)


class InputTokens(ApplyTemplate):
    """The gateway's own count of a chat's prompt, under the name that newer builds give that route."""

    api = "count_tokens"
    path = "/v1/chat/completions/input_tokens"
    framing = OPENAI


class GrammarCheck(Dialect):
    """POST /grammar: checks a grammar or a schema, and tests samples. A front passes it to a node."""

    api = "grammar"
    path = "/grammar"
    kind = Kind.CHAT

    def read(self, body: Json) -> Reading:
        given = optional(body, "samples", list) or []
        check_most(len(given), MAX_SAMPLES, "samples", "samples")
        samples = [each if isinstance(each, str) else orjson.dumps(each).decode() for each in given]
        body, found = read_raw_constraints(body | {"samples": samples})
        if not found:
            raise invalid("send a `grammar` or a `json_schema`", "grammar")
        return Reading(body, found)


class Passthrough(Dialect):
    """A route whose body is the backend's business, such as /props."""

    framing = LLAMA

    def __init__(self, api: str, method: str, path: str, query: dict[str, str]) -> None:
        self.api, self.method, self.path, self._query = api, method, path, query

    def target(self, model: str) -> str:
        return f"{self.path}?{urlencode(self._query | {'model': model})}"
