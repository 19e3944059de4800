"""How each API frames a stream, and how it words an error before a stream and inside one."""

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.wire import sse

# Anthropic's, where they differ from OpenAI's.
_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}


class Framing:
    """The format of an API's streams and errors. This base is OpenAI's, which is also the gateway's own."""

    content_type = "text/event-stream"
    ping: bytes | None = sse.PING

    def body(self, error: GatewayError) -> Json:
        return {"error": self._fields(error)}

    def event(self, error: GatewayError) -> bytes:
        return sse.encode({"error": self._fields(error) | {"status": error.status}})

    def _fields(self, error: GatewayError) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"message": error.message, "type": kind, "code": error.code, "param": None} | error.details


class LlamaFraming(Framing):
    """The errors of llama.cpp's own routes, where `code` is the HTTP status."""

    def _fields(self, error: GatewayError) -> Json:
        fields = super()._fields(error) | {"code": error.status, "reason": error.code}
        if error.code is Code.CONTEXT_LENGTH_EXCEEDED:
            fields["type"] = "exceed_context_size_error"
        return fields


class ResponsesFraming(Framing):
    def event(self, error: GatewayError) -> bytes:
        """Codex reads `response.error`; the Python SDK raises only for a top-level `error`."""
        fields = self._fields(error) | {"status": error.status}
        response = {"object": "response", "status": "failed", "error": fields, "output": []}
        event: Json = {"type": "response.failed", "response": response, "error": fields}
        return sse.encode(event, event["type"])


class AnthropicFraming(Framing):
    def body(self, error: GatewayError) -> Json:
        return {"type": "error", "error": self._fields(error)}

    def event(self, error: GatewayError) -> bytes:
        return sse.encode({"type": "error", "error": self._fields(error) | {"status": error.status}}, "error")

    def _fields(self, error: GatewayError) -> Json:
        fields = super()._fields(error)
        kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else fields["type"])
        return fields | {"type": kind}


class OllamaFraming(Framing):
    content_type = "application/x-ndjson"
    ping = None  # a blank line breaks Ollama's clients

    def body(self, error: GatewayError) -> Json:
        return {"error": error.message, "code": error.code} | error.details

    def event(self, error: GatewayError) -> bytes:
        return orjson.dumps(self.body(error) | {"status": error.status}, option=orjson.OPT_APPEND_NEWLINE)


OPENAI, LLAMA, RESPONSES = Framing(), LlamaFraming(), ResponsesFraming()
ANTHROPIC, OLLAMA = AnthropicFraming(), OllamaFraming()
