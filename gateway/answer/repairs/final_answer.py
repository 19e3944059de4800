"""With tools and a schema together, the model first writes without the schema, so that it can call a tool.

If it calls none, and its text does not happen to obey the schema, it writes that text again under the schema.
"""

from collections.abc import Awaitable

from gateway.core.errors import Code, GatewayError
from gateway.request.admission import prepare_body
from gateway.answer.generation import Generation
from gateway.answer.holding import Holding
from gateway.answer.holding import holding_for
from gateway.checks.checker import Checker


def answer_in_schema(checker: Checker, generation: Generation) -> Awaitable[None] | None:
    job = generation.job
    return (
        _answer(checker, generation) if holding_for(job.reading, job.body) is Holding.TEXT_AND_CALLS else None
    )


async def _answer(checker: Checker, generation: Generation) -> None:
    job, ending, said = generation.job, generation.ending, generation.said()[0]
    assert ending is not None
    cut = ending.finishes[0]
    if said.calls or (cut and not said.text):
        return
    if job.contract and not cut:
        try:
            await checker.verify(job.contract, said, cut, prefill="", stops=False)
            return
        except GatewayError as error:
            if error.code is not Code.OUTPUT_VIOLATES_SCHEMA:
                raise
    job.reading = generation.dialect.read(job.reading.body | {"tool_choice": "none"})
    prepare_body(job)
    if said.thoughts and job.capabilities.habits.continues_reasoning:
        job.body = job.body | {"continue_final_message": "content"}  # the thought is over
    await generation.run(ahead=True)
