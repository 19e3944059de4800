"""Recovers text that a backend held back as the possible start of a stop string, and lost by being cut there.

A replay without the stop strings says what it was.
"""

import contextlib
from collections.abc import Awaitable

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.fleet.base import Lease
from gateway.answer.attempt import Attempt
from gateway.answer.attempt import Ending
from gateway.answer.generation import Generation
from gateway.answer.splice import Diverged
from gateway.answer.splice import Splice
from gateway.answer.transcript import Transcript
from gateway.answer.transcript import choices
from gateway.request.leasing.retry import Action
from gateway.wire import sse


def recover_held_text(generation: Generation) -> Awaitable[None] | None:
    ending = generation.ending
    if ending and ending.unflushed and not ending.held and not generation.job.reading.constraints.must_call:
        return _recover(generation, ending)
    return None


async def _recover(generation: Generation, ending: Ending) -> None:
    job, dialect, sent = generation.job, generation.dialect, generation.transcript.events()
    said, counts = choices(dialect, sent), dialect.generated(ending.closing)
    generated = {index: counts.get(index, 0) + ending.carried.generated for index in ending.unflushed}
    doubtful = [at for at in generated if said[at].is_plain and generated[at] > len(said[at].fragments)]

    async def replay(lease: Lease, action: Action) -> list[bytes]:
        attempt = Attempt(job, dialect, lease.backend, Transcript.apart(job), lease.fields)
        if not (short := [at for at in doubtful if generated[at] > await attempt.count(said[at].text)]):
            return []
        limit = max(generated[index] for index in short)
        unstopped = without(job.body, "stop") | dict.fromkeys(dialect.limit_keys, limit)
        job.observation.count_anew()
        job.observation.count((await attempt.stream(unstopped)).usage)
        events = attempt.transcript.events()
        return [_missing(dialect, index, sent, events, job.body["stop"]) for index in short]

    run = generation.failover.run
    if doubtful and (events := b"".join(await run(job, job.demand, replay, ahead=True, metered=False))):
        generation.transcript.deliver(events)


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
