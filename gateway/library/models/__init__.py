"""Model files: fetching them from a source such as `huggingface`, and reading their GGUF `header`.

A header is untrusted input, so `container` parses it in bounded time and memory, and without native code.
"""
