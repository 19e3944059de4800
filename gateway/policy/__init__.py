"""Decisions on snapshots: pick, place, evict, retry, blame. Pure."""
