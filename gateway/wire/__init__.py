"""Bytes on the wire: JSON, server-sent events and their buffers."""
