"""Looks at a chat's answer while it is written, for what a repair will have to mend. All of it is pure.

`screen` keeps back text that may be a misplaced tool call, which `calls` reads, and drops a stray end of
thought. `retyping` gives back its type to an argument that the backend made a string. `cycles` notices an
endless loop. None of them parses or delays an ordinary token.
"""
