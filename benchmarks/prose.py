"""Seeded filler text, which a tokenizer treats about as it treats English."""

import random

_WORDS = (
    "the herd crossed a high plain before winter while traders counted wool and salt near an old stone "
    "bridge where every river meets another road that leads through valleys towards distant markets"
)


def prose(words: int, seed: int | str) -> str:
    """About one token a word."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words)) + "."
