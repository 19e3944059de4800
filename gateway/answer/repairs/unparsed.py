"""Recovers an answer that the backend's parser has refused, such as one with a garbled header.

Where the error quotes a header and its text, that text is used. Otherwise the model goes on from what the
client has, with the parser of calls turned off, and the screen reads any call.
"""

import re

from gateway.answer.machine import Answer
from gateway.answer.repairs.empty_turn import after_thought
from gateway.answer.screening.setup import is_free
from gateway.backend.errors import Unparsed
from gateway.core.call_syntax import TAG
from gateway.request.stages import Prepared
from gateway.wire import sse

KIND = "unparsed_output"
_MARGIN = 16  # tokens of markup, which are not counted


async def recover_unparsed(answer: Answer) -> Prepared | None:
    request, screen, transcript = answer.request, answer.ending.screen, answer.transcript
    if not isinstance(error := answer.ending.flaw, Unparsed) or not screen:
        return None
    said, tries = answer.said()[0], answer.repairs.count(KIND)
    if tries > 1 or transcript.flowing or not is_free(request):
        raise error
    if not (said.text or said.calls) and (text := _after_header(request, error.rest)) and _had_room(answer):
        for event in screen.take(screen.event({"content": text})):
            transcript.deliver(sse.encode(event))
        answer.finish_as("stop")
        request.observation.repaired(KIND)
        return None
    may_call = request.reading.constraints.may_call
    if may_call and not tries and (said.text or request.capabilities.traits.calls_after_text):
        return answer.go_on(KIND, tool_choice="none")
    # Some formats want a header before the text, which closing the thought supplies.
    if said.text or transcript.thought_is_over or not (going_on := after_thought(answer, KIND)):
        raise error
    return going_on


def _after_header(request: Prepared, rest: str) -> str:
    """The text, or the call if the header names a tool. Without a header, `rest` may lack a start."""
    tags = re.findall(TAG, request.capabilities.traits.thought_end)
    if len(tags) < 2 or tags[-1] not in rest or "\N{REPLACEMENT CHARACTER}" in rest:
        return ""
    header, _, text = rest.rpartition(tags[-1])
    named = [each for each in re.findall(r"[\w-]+", header) if each in request.reading.constraints.tools]
    return f'{{"name": "{named[0]}", "arguments": {text}}}' if named else text


def _had_room(answer: Answer) -> bool:
    """The error does not say whether a limit had cut the text, so it must be clear that none had."""
    request, usage = answer.request, answer.ending.usage
    room = request.capabilities.n_ctx - usage.prompt
    return usage.generated + _MARGIN < min(answer.dialect.max_tokens(request.body) or room, room)
