"""Runs checks in child processes, under caps on time and memory.

A check may spin on hostile input, and libllama may crash on it. Either then costs one `worker`, and never the
gateway or a backend.
"""
