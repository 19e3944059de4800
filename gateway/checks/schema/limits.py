"""The stated limits on a schema, and the errors that point into one."""

from gateway.core.errors import Code, GatewayError

MAX_JSON_DEPTH = 200
MAX_DEPTH = 128  # Schemas within schemas, references followed.
MAX_STEPS = 500_000  # Combining allOf with anyOf can be exponential in the size of the schema.
MAX_REPEAT = 1900  # llama.cpp drops a whole grammar in which one repetition makes 2,000 rules.
MAX_OPTIONAL = 400  # The converter's work is quadratic in the optional properties of one object.


def invalid(reason: str, pointer: str) -> GatewayError:
    return _error(Code.INVALID_SCHEMA, "Invalid JSON Schema", reason, pointer)


def unsupported(reason: str, pointer: str = "") -> GatewayError:
    return _error(Code.UNSUPPORTED_SCHEMA, "Unsupported JSON Schema", reason, pointer)


def unsatisfiable(reason: str, pointer: str) -> GatewayError:
    return _error(Code.UNSATISFIABLE_SCHEMA, "No value satisfies the JSON Schema", reason, pointer)


def violation(reason: str, pointer: str) -> GatewayError:
    return _error(Code.OUTPUT_VIOLATES_SCHEMA, "The text violates the schema", reason, pointer)


def too_deep(pointer: str = "") -> GatewayError:
    return unsupported(f"it nests more than {MAX_DEPTH} schemas deep, references included", pointer)


def _error(code: Code, heading: str, reason: str, pointer: str) -> GatewayError:
    place = f" at {excerpt(pointer, 200)}" if pointer else ""
    return GatewayError(code, f"{heading}{place}: {reason}.", pointer=pointer)


def excerpt(text: str, length: int = 80) -> str:
    """A short piece of a user's text that is safe to encode."""
    piece = text if len(text) <= length else text[:length] + "..."
    return piece.encode(errors="backslashreplace").decode()
