"""JSON Schemas: rewritten for the backend before generation, and held against the output after it.

llama.cpp compiles only part of JSON Schema, and some of that wrongly. `prepare` reads a `document`,
multiplies out its unions (`branches`), reduces it to `shapes` that the backend can compile, and writes those
out (`emit`). A keyword that no shape can express is "relaxed": only `verify` holds it.
"""

from gateway.checks.schema.output import verify
from gateway.checks.schema.rewrite import Rewrite, prepare

__all__ = ["Rewrite", "prepare", "verify"]
