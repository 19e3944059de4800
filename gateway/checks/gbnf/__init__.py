"""GBNF, llama.cpp's grammar language: a parser, an analysis of hazards, and a matcher. All pure.

`review` is the way in. It parses, refuses what would abort llama.cpp (`hazards`), and looks for ambiguity
that would multiply its parse stacks (`width`, `ambiguity`, `growth`). An ambiguous grammar is rewritten
(`factoring`) where it can be, and refused only otherwise. The `matcher` verifies answers, and `remainder`
lets an answer go on under its grammar.
"""

from gateway.checks.gbnf.matcher import matches

__all__ = ["matches"]
