"""The one table from a failure to its status. Each API only renders it."""

from enum import StrEnum
from typing import Any, Self


class Code(StrEnum):
    """An error code, with the HTTP status that it is sent under. Its comment is its entry in the manual."""

    status: int

    def __new__(cls, value: str, status: int = 500) -> Self:
        code = str.__new__(cls, value)
        code._value_ = value
        code.status = status
        return code

    INVALID_REQUEST = "invalid_request", 400  # A malformed body or parameter, or a model of the wrong kind.
    INVALID_GRAMMAR = "invalid_grammar", 400  # The grammar does not parse. Has `line` and `column`.
    INVALID_SCHEMA = "invalid_schema", 400  # The schema breaks its draft, or a reference leads nowhere.
    CONFLICTING_CONSTRAINTS = "conflicting_constraints", 400  # Two constraints cannot both hold.
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", 400  # Has `n_prompt_tokens` and `n_ctx`.
    PREVIOUS_RESPONSE_NOT_FOUND = "previous_response_not_found", 400  # It is gone; send the whole history.
    INVALID_API_KEY = "invalid_api_key", 401  # No key, a wrong one, or one that has expired.
    FORBIDDEN = "forbidden", 403  # Not this key's model, an admin's action, a closed route or another site.
    MODEL_NOT_FOUND = "model_not_found", 404  # The message names the nearest model.
    ROUTE_NOT_FOUND = "route_not_found", 404  # An unknown path.
    REQUEST_NOT_FOUND = "request_not_found", 404  # `/requests/{id}` has no such record, or no longer.
    KEY_NOT_FOUND = "key_not_found", 404  # No key has this name.
    RESPONSE_NOT_FOUND = "response_not_found", 404  # This key has no such stored response, item or thread.
    METHOD_NOT_ALLOWED = "method_not_allowed", 405  # A wrong HTTP method.
    REQUEST_TOO_LARGE = "request_too_large", 413  # Past a configured or fixed limit.
    UNSAFE_GRAMMAR = "unsafe_grammar", 422  # The grammar parses, but would hang or kill the backend.
    UNSATISFIABLE_SCHEMA = "unsatisfiable_schema", 422  # No value fits the schema.
    UNSUPPORTED_SCHEMA = "unsupported_schema", 422  # The schema is too large, or refers to another file.
    OUTPUT_VIOLATES_SCHEMA = "output_violates_schema", 422  # The answer broke its constraint.
    GENERATION_FAILED = "generation_failed", 422  # The backend could not finish, as after invalid UTF-8.
    REQUEST_QUARANTINED = "request_quarantined", 422  # This request took backends down before.
    RATE_LIMITED = "rate_limited", 429  # Past a key's limit, or the rest of its budget is reserved.
    BUDGET_EXCEEDED = "budget_exceeded", 429  # The key has used its tokens.
    QUEUE_FULL = "queue_full", 429  # Too many requests wait, or there is no room for a body or an answer.
    INTERNAL_ERROR = "internal_error", 500  # A bug. The log has the cause under the request's id.
    UNSUPPORTED_BY_BACKEND = "unsupported_by_backend", 501  # The engine or model lacks the feature.
    BACKEND_FAILED = "backend_failed", 502  # Backends failed, and retries are spent. Try again.
    MODEL_UNAVAILABLE = "model_unavailable", 503  # It does not load, no slot came in time, or a shutdown.
    USAGE_UNAVAILABLE = "usage_unavailable", 503  # Only from `/usage`: the `state` is down or off.
    KEYS_UNAVAILABLE = "keys_unavailable", 503  # The keys under `state` cannot be read or written.
    STORE_UNAVAILABLE = "store_unavailable", 503  # Stored responses are in a `state` that is down.
    BACKEND_STALLED = "backend_stalled", 504  # As `backend_failed`, after a stall.


class GatewayError(Exception):
    """A failure that the client is told about.

    `details` become fields of the error object: `param`, `line`, `column`, `pointer`, `n_ctx` and so on.
    """

    def __init__(self, code: Code, message: str, **details: Any) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details = details

    @property
    def status(self) -> int:
        return self.code.status

    def with_details(self, **details: Any) -> "GatewayError":
        """A copy that says more. Verdicts are cached, so an error is never edited in place."""
        return GatewayError(self.code, self.message, **(self.details | details))

    def __str__(self) -> str:
        return self.message


class Unexplained(GatewayError):
    """A backend's 500. It is how llama-server refuses most bad requests, but it may be a passing fault."""


class Crowded(GatewayError):
    """A backend's shared cache was full. It then fails every answer that it has."""


def invalid(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(Code.INVALID_REQUEST, message, param=param)


def answer_too_large() -> GatewayError:
    return GatewayError(Code.GENERATION_FAILED, "the answer is larger than `limits.answer`")
