"""Errors, and the small types that every layer shares. Nothing here imports from another package."""
