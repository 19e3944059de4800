"""Engines and models on disk."""
