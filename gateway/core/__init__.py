"""Errors and the small types that every layer shares."""
