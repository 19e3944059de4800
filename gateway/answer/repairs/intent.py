"""Whether a call in an answer's text is meant to be run, to judge by the words around it. Pure.

These are word lists, in English. They only ever keep a call from being made.
"""

import re
from collections.abc import Iterable

from gateway.answer.screening.calls import Call

_NOT = r"(?:\bnot|n['\N{RIGHT SINGLE QUOTATION MARK}]t|\bnever|\bno need|cannot|without)"
_RUN = r"(?: \w+){0,2} (?:run|call|us[ei]|send|exec|do|invok|mak|issu)\w*"
_ANNOUNCED = re.compile(
    r"(?i)\b(?:let(?: me|'s)|I(?:'ll| will| need to| should| must|'m going to| am going to))\b"
    r"(?! (?:\w+ )?(?:show|illustrate|demonstrate|explain|leave|hold|wait|skip|refrain|know)\b)"
)
# The call is turned down. "The tests don't run" turns down nothing.
_REFUSED = re.compile(
    rf"(?i)(?:\b(?:I|we)\b(?:\W\w+){{0,3}}\s?|(?:\A|[.!,:*\n])\s*(?:please )?(?:do ?)?){_NOT}{_RUN}"
    r"|\b(?:tempt\w+|decided? against|never mind|hold off|too (?:risky|dangerous)"
    r"|(?:I|we) (?:\w+ )?(?:reject|refuse|decline)\w*)\b"
)
# The sentence that leads to the call shows it, weighs it, or asks for leave.
_SHOWN = re.compile(
    r"(?i)\b(?:for (?:example|instance)|an example|e\.g|like (?:this|so)|perhaps|maybe|suppose|imagine"
    r"|I(?:'d| would| could| might)|you (?:can|could|should)"
    r"|your (?:review|approval|permission)|please confirm|shall I|want me to|once you)\b"
    r"|such as:?\s*\Z|(?:\A|\n)(?:>.*| {4,}|\t)\Z"
)
# A sentence such as "Reading the file:", whose colon introduces no quotation.
_DOING = re.compile(r"(?i)\s*(?:now|next|first|then|[a-z]{3,}ing)\b")
# Common words, by which a sentence is one that these lists can read.
_ENGLISH = re.compile(r"(?i)\b(?:the|to|of|an?|and|is|it|I|me|we|this|that|with|for|now|first|ok|\w+ing)\b")
# The call may be shown or turned down: that is enough against a call that lacks the marks of a real one.
_HEDGED = re.compile(
    rf"(?i){_NOT}|\?|\b(?:no|but|bad|wrong|risk\w*|danger\w*|unsafe|malicious|skip\w*|avoid|discard\w*"
    r"|instead|rather|would|could|might|option|once you|if you|approv\w+|confirm|permission|examples?"
    r"|samples?|syntax|format|markup|payload|following|below|here(?: is|'s)|this is|earlier|said|says|wrote"
    r"|sent|found|quot\w+|show|print)\b"
)
_FORBIDDEN = re.compile(
    rf"(?i){_NOT} (?:actually )?(?:run|call|execut|invok)\w* "
    r"(?:it|this|that|anything|any tool|the (?:tool|command|call))\b"
    r"|(?:\A|[.,;\n]|but)\s*do(?: not|n.t) (?:run|execute)\s*(?:[.!]|\Z)"
    r"|\brun nothing|\bexample\b[^.\n]{0,60}\b(?:tool|function) call"
)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_OPEN_QUOTE = re.compile(r"(?<=\s)`\Z|\n```(?P<fenced>\w*(?:\n(?!```).+){0,2})\s*\Z")
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?]\s+(?=\S)|\n\n(?=\S)")


def is_meant(before: str, is_closed: bool, *earlier: str) -> bool:
    """`before` leads up to the call. The `earlier` words, of the user or a thought, may forbid it.

    A call must stand alone, be announced, or follow a finished sentence: a colon may introduce a quotation.
    One that `is_closed`, by the tag that ends the template's own, was written as a real one is, so only its
    last sentence can put it in doubt. Any other needs words that these lists can read.
    """
    before = before[-400:]
    sentence = _SENTENCE_END.split(before)[-1]
    is_announced = bool(_ANNOUNCED.search(sentence))
    context = sentence if is_announced else before
    if _REFUSED.search(context) or _SHOWN.search(sentence if is_closed else context):
        return False
    last = before.rstrip()[-1:]
    if is_closed:
        follows_on = last not in (":", "\N{FULLWIDTH COLON}") or bool(_DOING.match(sentence))
        return is_announced or (follows_on and not _HEDGED.search(sentence))
    follows_on = not last or (last in ".!" and bool(_ENGLISH.search(sentence)))
    return (is_announced or follows_on) and not (
        _HEDGED.search(context) or any(map(_FORBIDDEN.search, earlier))
    )


def opens_quotation(text: str) -> bool:
    """Whether it ends after a backtick, or atop a fence, that opened after words that announce no call."""
    found = _OPEN_QUOTE.search(text[-400:])
    if not found or not text.count("```" if found["fenced"] is not None else "`") % 2:
        return False
    lead = _SENTENCE_END.split(found.string[: found.start()].strip())[-1]
    return bool(lead) and not _ANNOUNCED.search(lead + found[0])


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
