"""The backend takes a call's opening tag for a call even in backticks, and then forces the model to make one.

Such a call is dropped, and the model goes on from its text with the parser of calls turned off.
"""

from gateway.answer.machine import Answer
from gateway.answer.repairs.intent import opens_quotation
from gateway.answer.screening.setup import is_free
from gateway.request.stages import Prepared


async def unmake_call(answer: Answer) -> Prepared | None:
    request, ending = answer.request, answer.ending
    if not (ending.screen and ending.held and is_free(request)) or request.body.get("tool_choice") == "none":
        return None
    said = answer.said()[0]
    if request.capabilities.traits.continues(not said.text) and opens_quotation(said.text or said.reasoning):
        return answer.go_on("quoted_call", tool_choice="none")
    return None
