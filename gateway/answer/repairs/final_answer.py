"""With tools and a schema together, the model first writes without the schema, so that it can call a tool.

If it calls none, and its text does not happen to obey the schema, it writes that text again under the schema.
"""

from dataclasses import replace

from gateway.answer.commands import Check
from gateway.answer.holding import Holding, holding_for
from gateway.answer.machine import Answer
from gateway.core.errors import Code, GatewayError
from gateway.request.edits import prepared_body
from gateway.request.stages import Prepared


async def answer_in_schema(answer: Answer) -> Prepared | None:
    request = answer.request
    if holding_for(request.reading, request.body) is not Holding.TEXT_AND_CALLS:
        return None
    said, cut = answer.said()[0], answer.ending.finishes[0]
    if said.calls or (cut and not said.text):
        return None
    if (contract := request.contract) and not cut:
        try:
            await Check(lambda checker: checker.verify(contract, said, cut, prefill="", stops=False))
            return None
        except GatewayError as error:
            if error.code is not Code.OUTPUT_VIOLATES_SCHEMA:
                raise
    reading = answer.dialect.read(request.reading.body | {"tool_choice": "none"})
    body = prepared_body(request, reading, request.capabilities)
    answer.transcript.thought_is_over = bool(said.thoughts)
    return replace(request, reading=reading, body=body)
