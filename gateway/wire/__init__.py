"""Bytes on the wire: JSON, server-sent events and their buffers.

One event loop serves every stream, so a body is weighed before it is parsed (`structure`), and refused if it
would hold up the loop or llama-server (`outline`). Events pass as bytes wherever they can.
"""
