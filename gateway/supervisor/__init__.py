"""llama-server processes."""
