"""Holds a finished answer to its request's constraints, before the client is told that it has ended."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gateway.answer.attempt import Ending
from gateway.answer.commands import Check
from gateway.checks.checker import Checker
from gateway.checks.contract import Contract
from gateway.checks.grammars import NO_BACKEND
from gateway.dialects import thinking
from gateway.dialects.answer import Choice
from gateway.dialects.constraints import Constraints
from gateway.request.stages import Prepared


async def verify(request: Prepared, ending: Ending, said: Callable[[], dict[int, Choice]]) -> set[int]:
    """The choices that are cut although the backend calls them finished. Raises `output_violates_schema`."""
    if not (contract := await _contract(request, ending, said)):
        return set()
    stops, choices = bool(request.body.get("stop") or request.body.get("stop_sequences")), said()

    async def is_cut(index: int, checker: Checker) -> bool:
        cut, prefill = ending.finishes[index], request.reading.prefill
        return await checker.verify(contract, choices[index], cut, prefill, stops)

    return {index for index in ending.finishes if await Check(partial(is_cut, index))}


async def _contract(
    request: Prepared, ending: Ending, said: Callable[[], dict[int, Choice]]
) -> Contract | None:
    contract, found = request.contract, request.reading.constraints
    # A front's nodes verify for themselves, but none has seen all of an answer that was resumed.
    if request.settings.is_front and found.output and ending.carried.text and not said()[0].calls:
        output, limit = Constraints(output=found.output), request.settings.limits.constraint
        target = replace(NO_BACKEND, owner=request.owner)
        return await Check[Contract](lambda checker: checker.admit({}, output, target, limit))
    if contract and found.grammar and thinking.is_in_grammar(found.grammar, request.capabilities.traits):
        return replace(contract, grammar=None)  # part of its text was taken out as reasoning
    return contract if found else None
