"""Verifies a model's output against the schema as the user wrote it."""

from functools import lru_cache

import jsonschema_rs

from gateway.checks.schema.document import load, parse_json
from gateway.checks.schema.limits import MAX_JSON_DEPTH, excerpt, violation
from gateway.checks.schema.references import pointer_to


def verify(schema: bytes, output: str) -> None:
    """Raises `output_violates_schema`, with a pointer into the output, unless it is JSON that obeys."""
    validator = _validator(schema)
    try:
        value = parse_json(output)
    except RecursionError:
        raise violation(f"it nests more than {MAX_JSON_DEPTH} levels deep", "") from None
    except ValueError as error:
        raise violation(f"it is not JSON ({excerpt(str(error))})", "") from None
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        # The library's message opens with the whole value and ends with the reason.
        text = error.message
        reason = text if len(text) <= 200 else f"{text[:80]} ... {text[-100:]}"
        raise violation(reason, pointer_to(*error.instance_path)) from None


@lru_cache(maxsize=16)
def _validator(schema: bytes) -> jsonschema_rs.Validator:
    # Leniency changes nothing for a valid schema, and any other got this far only as a tool's.
    return load(schema, lenient=True).validator
