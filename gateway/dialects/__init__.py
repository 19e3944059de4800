"""The shape of each API: where it keeps prompts and constraints, and how its streams end. Pure."""
