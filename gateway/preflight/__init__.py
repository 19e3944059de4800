"""Whether a request may be served."""
