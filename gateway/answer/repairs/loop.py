"""An answer that was broken off in a loop ends as cut. If only its thought looped, it goes on after that."""

from gateway.answer.holding import Repeats
from gateway.answer.machine import Answer
from gateway.answer.repairs.empty_turn import after_thought
from gateway.answer.screening.cycles import Looping
from gateway.answer.screening.setup import is_repairable
from gateway.dialects.answer import Channel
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


async def drop_repeated_calls(answer: Answer) -> None:
    """An answer that was cut while it repeated its calls is cut earlier, at the name of the first copy."""
    ending, repeats, first = answer.ending, Repeats(), 0
    if not (ending.held and ending.finishes[0] and is_repairable(answer.request)):
        return
    sent = answer.transcript.events()
    for at, event in enumerate([*sent, *ending.held], -len(sent)):
        for piece in answer.dialect.pieces(event):
            repeats.see(piece)
            first = at if piece.channel is Channel.CALL and not repeats.copies else first
    if repeats.copies and repeats.is_repeating and first >= 0:
        for call in ending.held[first]["choices"][0]["delta"].get("tool_calls", ()):
            call["function"]["arguments"] = ""
        answer.ending = ending._replace(held=ending.held[: first + 1])
        answer.request.observation.repaired(KIND)
