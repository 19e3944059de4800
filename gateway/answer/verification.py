"""Holds a finished answer to its request's constraints, before the client is told that it has ended."""

from collections.abc import Awaitable
from dataclasses import replace

from gateway.dialects import thinking
from gateway.dialects.constraints import Constraints
from gateway.answer.generation import Generation
from gateway.checks.checker import Checker
from gateway.checks.contract import Contract
from gateway.checks.grammars import NO_BACKEND


def verify(checker: Checker, generation: Generation) -> Awaitable[None] | None:
    job = generation.job
    contract, found = job.contract, job.reading.constraints
    if not (contract and found):
        return None
    if found.grammar and thinking.is_in_grammar(found.grammar, job.capabilities.habits):
        contract = replace(contract, grammar=None)  # part of its text was taken out as reasoning
    return _verify(checker, contract, generation)


async def verify_joined(checker: Checker, generation: Generation) -> None:
    """For an answer that its backends verify themselves. None has seen all of one that was resumed."""
    job, ending = generation.job, generation.ending
    if (output := job.reading.constraints.output) and ending and ending.carried.text and not ending.held:
        contract = await checker.admit(
            {},
            Constraints(output=output),
            replace(NO_BACKEND, owner=job.owner),
            job.settings.limits.constraint,
        )
        await _verify(checker, contract, generation)


async def _verify(checker: Checker, contract: Contract, generation: Generation) -> None:
    job, ending, said = generation.job, generation.ending, generation.said()
    assert ending is not None
    stops = bool(job.body.get("stop") or job.body.get("stop_sequences"))
    for index, cut in ending.finishes.items():
        if await checker.verify(contract, said[index], cut, job.reading.prefill, stops):
            generation.cut.add(index)
