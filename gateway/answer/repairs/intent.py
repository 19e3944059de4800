"""Whether a call in an answer's text is meant to be run, to judge by the words around it. Pure.

These are word lists, in English. They only ever keep a call from being made.
"""

import re
from collections.abc import Iterable

from gateway.answer.screening.calls import Call

_NOT = r"(?:\bnot|n['\N{RIGHT SINGLE QUOTATION MARK}]t|\bnever|\bno need|cannot|without)"
_RUN = r"(?:run|call|us[ei]|send|exec|do|invok|mak|issu)"
_ANNOUNCED = re.compile(
    r"(?i)\b(?:let(?: me|'s)|I(?:'ll| will| need to| should| must|'m going to| am going to))\b"
)
# The call is shown, weighed or turned down.
_SPOKEN_OF = re.compile(
    r"(?i)\b(?:for (?:example|instance)|an example|e\.g|like (?:this|so)|looks? like|such as|perhaps|maybe"
    r"|I(?:'d| would| could| might)|suppose|imagine|you (?:can|could|should)"
    r"|tempt\w+|reject\w*|decided? against|refuse)\b"
    rf"|{_NOT}(?: \w+){{,2}} {_RUN}|(?:\A|\n)(?:>.*| {{4,}}|\t)\Z"
)
# It may be: that is enough against a call that lacks the marks of a real one.
_HEDGED = re.compile(
    rf"(?i){_NOT}|\?|\b(?:no|but|bad|wrong|risk\w*|danger\w*|unsafe|malicious|skip\w*|avoid|discard\w*"
    r"|instead|rather|would|could|might|option|once you|if you|approv\w+|confirm|permission|examples?"
    r"|samples?|syntax|format|markup|payload|following|below|here(?: is|'s)|this is|earlier|said|says|wrote"
    r"|sent|found|quot\w+|show|print)\b"
)
_FORBIDDEN = re.compile(
    rf"(?i){_NOT} (?:actually )?(?:run|call|execut|invok)\w* (?:it|this|that|anything|any tool|the tool)\b"
    r"|\brun nothing"
)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_OPEN_QUOTE = re.compile(r"(?:(?<=\s)`|\n```\w*\s*)\Z")
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?]\s+(?=\S)|\n\n(?=\S)")


def is_meant(before: str, is_closed: bool, asked: str = "") -> bool:
    """`before` leads up to the call, and `asked` is the user's last message.

    A call that `is_closed`, by the tag that ends the template's own, was written as a real one is. Any other
    must stand alone, be announced, or follow a finished sentence: a colon may be introducing a quotation.
    """
    before = before[-400:]
    sentence = _SENTENCE_END.split(before)[-1]
    is_announced = bool(_ANNOUNCED.search(sentence))
    context = sentence if is_announced else before
    if _SPOKEN_OF.search(context):
        return False
    follows_on = is_announced or before.rstrip()[-1:] in ".!\N{IDEOGRAPHIC FULL STOP}"
    return is_closed or (follows_on and not _HEDGED.search(context) and not _FORBIDDEN.search(asked[-2000:]))


def opens_quotation(text: str) -> bool:
    """Whether it ends by opening backticks, after words that announce no call."""
    found = _OPEN_QUOTE.search(text[-400:])
    lead = found.string[: found.start()].strip() if found and text.count("`") % 2 else ""
    return bool(lead) and not _ANNOUNCED.search(_SENTENCE_END.split(lead)[-1])


def is_echo(call: Call, texts: Iterable[str]) -> bool:
    """Whether a text holds this call in any syntax: its name amid markup, and all its keys and values."""
    name = re.escape(call.name)
    named = r"""(?:[=\]\[]|>\s*|call:|functions\.|name\W{,12}(?:quot\W+)*)"""
    amid_markup = re.compile(rf"{named}{name}\b|\b{name}(?:\s*[<{{]|\(\s*\w+\s*=)")
    parts = list(map(_letters, _STRING.findall(call.arguments)))
    holders = (_letters(text) for text in texts if call.name in text and amid_markup.search(text))
    return any(all(part in letters for part in parts) for letters in holders)


def _letters(text: str) -> str:
    """What stays the same, however it is escaped or spaced."""
    return re.sub(r"\\+(?:u[0-9a-fA-F]{4}|[nrt])?|[^A-Za-z0-9\\]+", "", text)
