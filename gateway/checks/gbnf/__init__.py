"""GBNF, llama.cpp's grammar language: a parser, a hazard analysis and a matcher. All of it is pure."""

from gateway.checks.gbnf.matcher import matches

__all__ = ["matches"]
