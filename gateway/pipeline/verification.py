"""Holds a finished answer to its request's constraints, before the client is told that it has ended."""

from collections.abc import Awaitable

from gateway.pipeline.attempt import Ending
from gateway.pipeline.generation import Generation
from gateway.pipeline.transcript import choices
from gateway.preflight.checker import Checker
from gateway.preflight.contract import Contract


def verify(checker: Checker, generation: Generation) -> Awaitable[None] | None:
    job = generation.job
    if job.contract and job.reading.constraints and generation.ending:
        return _verify(checker, job.contract, generation, generation.ending)
    return None


async def _verify(checker: Checker, contract: Contract, generation: Generation, ending: Ending) -> None:
    job, dialect = generation.job, generation.dialect
    said = choices(dialect, [*generation.transcript.events(), *ending.closing])
    stops = bool(job.body.get(dialect.stop_key))
    for index, cut in ending.finishes.items():
        if await checker.verify(contract, said[index], cut, job.reading.prefill, stops):
            generation.cut.add(index)
