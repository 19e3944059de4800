"""An answer that was broken off in a loop ends as cut. If only its thought looped, it goes on after that."""

from gateway.answer.machine import Answer
from gateway.answer.repairs.empty_turn import after_thought
from gateway.answer.screening.cycles import Looping
from gateway.request.stages import Prepared

KIND = "loop"


async def leave_loop(answer: Answer) -> Prepared | None:
    if not isinstance(looping := answer.ending.flaw, Looping):
        return None
    answer.request.observation.repaired(KIND)
    said = answer.said()[0]
    if said.text.strip() or said.calls or KIND in answer.repairs:
        return None
    answer.transcript.repeats = looping.tokens
    return after_thought(answer, KIND)
