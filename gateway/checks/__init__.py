"""Whether a grammar, a schema or a parameter may be served. Pure."""
