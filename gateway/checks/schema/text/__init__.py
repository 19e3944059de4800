"""Strings under a schema: patterns, formats and lengths, as one pattern that llama.cpp can run."""
