"""Makes a call of text that the screen has kept back. In any doubt it stays text: the agent would run it."""

import re
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import orjson

from gateway.answer.commands import Check
from gateway.answer.machine import Answer
from gateway.answer.screening.calls import Call
from gateway.answer.screening.screen import TEXT, Suspect
from gateway.answer.screening.setup import given_texts
from gateway.checks.checker import Checker
from gateway.core.call_syntax import TAG
from gateway.dialects.translation import tool_call
from gateway.wire import sse

# Words that only show a call, weigh it or turn it down, in the sentence before it. They can only veto.
_DOUBT = re.compile(
    r"\b(?:examples?|e\.g|instance|samples?|like (?:this|so)|looks? like|such as|syntax|format|shape|template"
    r"|would|could|might|may|perhaps|maybe|suppose|imagine|if (?:I|you|we)|you (?:can|should|need)|tempt\w+"
    r"|reject\w*|against|avoid|refuse|instead of|rather than|wrong|dangerous|earlier|before|previous\w*"
    r"|said|says|wrote|sent|quot\w+)\b"
    r"|(?:\bnot|n['\N{RIGHT SINGLE QUOTATION MARK}]t|\bnever|\bno need|cannot)"
    r"(?: \w+){,2} (?:run|call|us[ei]|send|exec|do|invok|mak|issu)"
    r"|(?:\A|\n)(?:>.*| {4,}|\t)\Z",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?]\s+(?=\S)|\n\n(?=\S)")


async def make_call(answer: Answer) -> None:
    ending, request = answer.ending, answer.request
    if not (screen := ending.screen):
        return
    suspect = screen.finish()
    if not (suspect.calls and await _is_meant(answer, suspect)):
        if suspect.held:
            answer.transcript.expect(-1)  # its tokens were counted as they came
            answer.transcript.deliver(sse.encode(screen.event({suspect.field: suspect.held})))
        return
    calls = [{"index": at} | tool_call(secrets.token_hex(16), *call) for at, call in enumerate(suspect.calls)]
    answer.ending = ending._replace(held=[screen.event({"tool_calls": [each]}) for each in calls])
    answer.finish_as("tool_calls")
    request.observation.repaired("misplaced_call")


async def _is_meant(answer: Answer, suspect: Suspect) -> bool:
    request, said, calls = answer.request, answer.said()[0], suspect.calls
    # A stop string may have cut off what turns the call down, unless it is a tag that ends a turn.
    stops = request.body.get("stop") or []
    is_stopped = not all(re.fullmatch(TAG, each) for each in ([stops] if isinstance(stops, str) else stops))
    is_stopped |= any("stop_sequence" in each for event in answer.ending.closing for each in event["choices"])
    if answer.ending.finishes[0] or is_stopped or said.calls or (suspect.field != TEXT and said.text.strip()):
        return False
    before = (said.text if suspect.field == TEXT else said.reasoning).removesuffix(suspect.sent)
    if is_in_doubt(before) or (len(calls) > 1 and request.body.get("parallel_tool_calls") is False):
        return False
    if any(is_echo(call, given_texts(request)) for call in calls):
        return False

    async def fits(call: Call, checker: Checker) -> bool:
        return request.contract is not None and await checker.fits(request.contract, *call)

    return all([await Check(partial(fits, call)) for call in calls])


def is_in_doubt(before: str) -> bool:
    """Whether the text that leads up to a call speaks of it, instead of making it."""
    return bool(_DOUBT.search(_SENTENCE_END.split(before[-400:])[-1]))


def is_echo(call: Call, texts: Iterable[str]) -> bool:
    """Whether a text holds this call in any syntax: its name amid markup, and all its keys and values."""
    name = re.escape(call.name)
    amid_markup = re.compile(
        rf"""(?:[=>\]\[]|call:|functions\.|[:=]\s*\\*["'])\s*{name}\b|\b{name}\s*[<{{]"""
    )
    parts = list(map(_letters, _leaves(orjson.loads(call.arguments))))
    holders = (_letters(text) for text in texts if call.name in text and amid_markup.search(text))
    return any(all(part in letters for part in parts) for letters in holders)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif isinstance(value, str):
        yield value


def _letters(text: str) -> str:
    """What stays the same, however it is escaped or spaced."""
    return re.sub(r"\\+u[0-9a-fA-F]{4}|\\+[nrt]|[^A-Za-z0-9]", "", text)
