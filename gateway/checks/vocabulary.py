"""What a backend's vocabulary holds. No route lists it, so it is pieced together from those there are."""

import re

from gateway.dialects.base import AskBackend

_MARK = "~Qz~"
_CONTROL = re.compile(r"<.+>|\[.+\]")


async def read_pieces(ask: AskBackend, size: int) -> str:
    """The text of every token, each behind a mark. One string takes a tenth of a list's memory."""
    mark = (await ask("/tokenize", {"content": _MARK}))["tokens"]
    tokens = [each for token in range(size) for each in (*mark, token)]
    return str((await ask("/detokenize", {"tokens": tokens}))["content"])


def split_pieces(marked: str) -> list[str]:
    mark = "".join(marked.partition(_MARK)[:2])  # some tokenizers put a space before it
    return marked.split(mark)[1:] if marked else []


async def read_hidden(ask: AskBackend, marked: str) -> dict[int, str]:
    """Control tokens that do not end generation: a grammar reads them as text, but no answer shows it."""
    candidates = {
        token: piece for token, piece in enumerate(split_pieces(marked)) if _CONTROL.fullmatch(piece)
    }
    content = list(candidates.values())
    special = (await ask("/tokenize", {"content": content}))["tokens"]
    plain = (await ask("/tokenize", {"content": content, "parse_special": False}))["tokens"]
    hidden = candidates.keys() & set(special) - set(plain)
    if not hidden:
        return {}
    # The tokens that end generation show up as those that `ignore_eos` bans.
    answer = await ask("/completion", {"prompt": "Hi", "n_predict": 1, "ignore_eos": True})
    ending = {bias["token"] for bias in answer["generation_settings"]["logit_bias"]}
    return {token: candidates[token] for token in sorted(hidden - ending)} if ending else {}
