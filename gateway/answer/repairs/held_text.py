"""Recovers text that a backend held back as the possible start of a stop string, and lost by being cut there.

A replay without the stop strings says what it was.
"""

import contextlib
from dataclasses import replace

from gateway.answer.attempt import Attempt
from gateway.answer.commands import OnBackend
from gateway.answer.machine import Answer
from gateway.answer.splice import Diverged, Splice
from gateway.answer.transcript import Transcript, choices
from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.fleet.base import Lease
from gateway.request.leasing.retry import Setback, Tries
from gateway.request.stages import Reply
from gateway.wire import sse


async def recover_held_text(answer: Answer) -> None:
    request, dialect, ending = answer.request, answer.dialect, answer.ending
    if not ending.unflushed or ending.held or request.reading.constraints.must_call:
        return
    sent = answer.transcript.events()
    said, counts = choices(dialect, sent), dialect.generated(ending.closing)
    generated = {index: counts.get(index, 0) + ending.carried.generated for index in ending.unflushed}
    doubtful = [at for at in generated if said[at].is_plain and generated[at] > len(said[at].fragments)]

    async def replay(lease: Lease) -> bytes:
        aside = Transcript(replace(request, reply=Reply(), observation=request.observation.aside()))
        aside.hand_to(lease)
        attempt = Attempt(request, dialect, lease, aside)
        if not (short := [at for at in doubtful if generated[at] > await attempt.count(said[at].text)]):
            return b""
        limit = max(generated[index] for index in short)
        unstopped = without(request.body, "stop") | dict.fromkeys(dialect.limit_keys, limit)
        request.observation.count_anew()
        request.observation.count((await attempt.stream(unstopped)).usage)
        return b"".join(_missing(dialect, at, sent, aside.events(), request.body["stop"]) for at in short)

    tries = Tries(request.demand, ahead=True)
    while doubtful:
        try:
            if events := await OnBackend(request, tries, replay, metered=False):
                answer.transcript.deliver(events)
            return
        except Setback as setback:
            tries.after(setback, answer.policy, request.reply.began)


def _missing(
    dialect: Generative, index: int, sent: list[Json], replayed: list[Json], stops: list[str]
) -> bytes:
    """The events of one choice that the client lacks; none if the replay says something else."""

    def of_choice(events: list[Json]) -> list[Json]:
        return [event for event in events if any(piece.choice == index for piece in dialect.pieces(event))]

    splice, tail = Splice(dialect, of_choice(sent), replay=True), []
    with contextlib.suppress(Diverged):
        splice.learn_ids(replayed[:1], sent[:1])
        tail = list(filter(splice.admit, of_choice(replayed)))
    text = choices(dialect, [*sent, *tail])[index].text
    if any(stop in text for stop in stops):
        return b""
    return splice.rename(b"".join(map(sse.encode, tail)))
