"""Recovers an answer that the backend's parser has refused, such as one with a garbled header.

Where the error quotes the text, that is used. Otherwise the model goes on from what the client has, with the
parser of calls turned off, and the screen reads any call.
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
    request, ending = answer.request, answer.ending
    if not isinstance(error := ending.flaw, Unparsed) or not ending.screen:
        return None
    said, may_call = answer.said()[0], request.reading.constraints.may_call
    if (tries := answer.repairs.count(KIND)) > 1 or answer.transcript.flowing or not is_free(request):
        raise error
    if not (said.text or said.calls) and (text := _text(request, error.rest)) and _had_room(answer):
        ending.screen.awaits_text = False
        for event in ending.screen.take(ending.screen.event({"content": text})):
            answer.transcript.deliver(sse.encode(event))
        answer.finish_as("stop")
        request.observation.repaired(KIND)
        return None
    if may_call and not tries and (said.text or request.capabilities.traits.calls_after_text):
        return answer.go_on(KIND, tool_choice="none")
    # Some formats want a header before the text, which closing the thought supplies.
    if said.text or answer.transcript.thought_is_over or not (going_on := after_thought(answer, KIND)):
        raise error
    return going_on


def _text(request: Prepared, rest: str) -> str:
    """Without the header that should have closed the thought. If that names a tool, the text is its call."""
    tags = re.findall(TAG, request.capabilities.traits.thought_end)
    header, _, text = rest.rpartition(tags[-1]) if tags else ("", "", rest)
    if named := [each for each in re.findall(r"[\w-]+", header) if each in request.reading.constraints.tools]:
        return f'{{"name": "{named[0]}", "arguments": {text}}}'
    return "" if "\N{REPLACEMENT CHARACTER}" in text else text


def _had_room(answer: Answer) -> bool:
    """The error does not say whether a limit had cut the text, so it must be clear that none had."""
    request, ending = answer.request, answer.ending
    room = request.capabilities.n_ctx - ending.usage.prompt
    limit = answer.dialect.max_tokens(request.body) or room
    return ending.usage.generated + _MARGIN < min(limit, room)
