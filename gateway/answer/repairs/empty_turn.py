"""A model that stops after its thought, with no text and no call, has the thought closed and goes on once."""

from gateway.answer.machine import Answer
from gateway.answer.screening.setup import is_free, is_repairable
from gateway.answer.transcript import choices
from gateway.core.errors import Code, GatewayError
from gateway.dialects import thinking
from gateway.request.stages import Prepared

KIND = "empty_turn"


async def go_on_after_thought(answer: Answer) -> Prepared | None:
    request, ending = answer.request, answer.ending
    if not is_repairable(request) or ending.finishes[0] or ending.held or answer.transcript.has_text():
        return None
    said, body = answer.said()[0], request.body
    reasons = said.thoughts or (request.capabilities.traits.thought_end and not thinking.is_off(body))
    if not reasons or said.text.strip() or said.calls or request.reading.prefill or not is_free(request):
        return None
    if ending.at_stop_sequence:
        return None
    if not answer.repairs and (going_on := after_thought(answer, KIND)):
        return going_on
    if body.get("stop"):
        return None  # the text may have begun with one of them
    request.observation.repaired(KIND)
    raise GatewayError(Code.GENERATION_FAILED, "the model ended its turn with no text and no tool call")


def after_thought(answer: Answer, kind: str) -> Prepared | None:
    """The request for what follows the thought, if the backend can close one."""
    request = answer.request
    if not request.capabilities.traits.continues_reasoning or answer.ending.plain is not None:
        return None
    answer.transcript.thought_is_over = True
    sent = choices(answer.dialect, answer.transcript.events())[0]  # before a forced call, a thought is held
    return answer.go_on(kind, **({} if sent.thoughts else thinking.skipped(request.body)))
