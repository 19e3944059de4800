"""Makes a call of text that the screen has kept back. In any doubt it stays text: the agent would run it."""

import re
import secrets
from functools import partial

from gateway.answer.commands import Check
from gateway.answer.machine import Answer
from gateway.answer.repairs.intent import is_echo, is_meant
from gateway.answer.screening.calls import Call
from gateway.answer.screening.screen import TEXT, Suspect
from gateway.answer.screening.setup import given_texts
from gateway.checks.checker import Checker
from gateway.core.call_syntax import TAG
from gateway.dialects.conversation import text_of
from gateway.dialects.translation import tool_call
from gateway.wire import sse


async def make_call(answer: Answer) -> None:
    ending, request = answer.ending, answer.request
    if not (screen := ending.screen):
        return
    suspect = screen.finish()
    if not (suspect.calls and await _may_run(answer, suspect)):
        if suspect.held:
            answer.transcript.expect(-1)  # its tokens were counted as they came
            answer.transcript.deliver(sse.encode(screen.event({suspect.field: suspect.held})))
        return
    calls = [{"index": at} | tool_call(secrets.token_hex(16), *call) for at, call in enumerate(suspect.calls)]
    answer.ending = ending._replace(held=[screen.event({"tool_calls": [each]}) for each in calls])
    answer.finish_as("tool_calls")
    request.observation.repaired("misplaced_call")


async def _may_run(answer: Answer, suspect: Suspect) -> bool:
    request, said, calls = answer.request, answer.said()[0], suspect.calls
    # A stop string may have cut off what turns the call down, unless it is a tag that ends a turn.
    stops = request.body.get("stop") or []
    is_stopped = not all(re.fullmatch(TAG, each) for each in ([stops] if isinstance(stops, str) else stops))
    is_stopped |= answer.ending.at_stop_sequence
    if answer.ending.finishes[0] or is_stopped or said.calls or (suspect.field != TEXT and said.text.strip()):
        return False
    before = (said.text if suspect.field == TEXT else said.reasoning).removesuffix(suspect.sent)
    asked = next((text_of(each) for each in reversed(request.body["messages"]) if each["role"] == "user"), "")
    earlier = asked[-2000:], said.reasoning[-200:] if suspect.field == TEXT else ""
    if not is_meant(before, suspect.is_closed, *earlier):
        return False
    if len(calls) > 1 and request.body.get("parallel_tool_calls") is False:
        return False
    if any(is_echo(call, given_texts(request)) for call in calls):
        return False

    async def fits(call: Call, checker: Checker) -> bool:
        return request.contract is not None and await checker.fits(request.contract, *call)

    return all([await Check(partial(fits, call)) for call in calls])
