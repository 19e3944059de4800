"""JSON Schemas: rewritten for the backend before generation, and held against the output after it."""

from gateway.checks.schema.output import verify
from gateway.checks.schema.rewrite import Rewrite, prepare

__all__ = ["Rewrite", "prepare", "verify"]
