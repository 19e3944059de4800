"""Ollama's API, the only one that llama-server does not speak, in terms of the dialects that it does."""
