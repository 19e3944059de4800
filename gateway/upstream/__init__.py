"""HTTP to backends."""
