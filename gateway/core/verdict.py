"""What the checks in a child process hand back to the gateway."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rewrite:
    """A user's JSON Schema, restated in the subset that llama-server compiles faithfully."""

    schema: bytes
    """JSON for the backend, with the order of properties kept."""

    relaxed: tuple[str, ...]
    """JSON pointers to the user's keywords that decoding leaves out, so that only verification holds them."""

    narrowed: bytes | None = None
    """A schema for a retry, which meets more of those keywords at the price of shutting out valid values."""
