"""The one table from a failure to its status. Each API only renders it."""

from enum import StrEnum
from typing import Any, Self


class Code(StrEnum):
    """An error code, with the HTTP status that it is sent under."""

    status: int

    def __new__(cls, value: str, status: int = 500) -> Self:
        code = str.__new__(cls, value)
        code._value_ = value
        code.status = status
        return code

    INVALID_REQUEST = "invalid_request", 400
    INVALID_GRAMMAR = "invalid_grammar", 400
    INVALID_SCHEMA = "invalid_schema", 400
    CONFLICTING_CONSTRAINTS = "conflicting_constraints", 400
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", 400
    INVALID_API_KEY = "invalid_api_key", 401
    FORBIDDEN = "forbidden", 403
    MODEL_NOT_FOUND = "model_not_found", 404
    ROUTE_NOT_FOUND = "route_not_found", 404
    REQUEST_NOT_FOUND = "request_not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    REQUEST_TOO_LARGE = "request_too_large", 413
    UNSAFE_GRAMMAR = "unsafe_grammar", 422
    UNSATISFIABLE_SCHEMA = "unsatisfiable_schema", 422
    UNSUPPORTED_SCHEMA = "unsupported_schema", 422
    OUTPUT_VIOLATES_SCHEMA = "output_violates_schema", 422
    GENERATION_FAILED = "generation_failed", 422
    REQUEST_QUARANTINED = "request_quarantined", 422
    RATE_LIMITED = "rate_limited", 429
    BUDGET_EXCEEDED = "budget_exceeded", 429
    QUEUE_FULL = "queue_full", 429
    INTERNAL_ERROR = "internal_error", 500
    UNSUPPORTED_BY_BACKEND = "unsupported_by_backend", 501
    BACKEND_FAILED = "backend_failed", 502
    MODEL_UNAVAILABLE = "model_unavailable", 503
    USAGE_UNAVAILABLE = "usage_unavailable", 503
    BACKEND_STALLED = "backend_stalled", 504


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
