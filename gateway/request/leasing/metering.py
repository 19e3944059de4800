"""Finds the tokens of work that ended without a report of them. Failover calls it for whatever took a slot.

A llama-server is asked to count the prompts. A node says what it has counted: in a header, in a stream's last
event, or, if the front has hung up, when it is asked.
"""

import contextlib

import orjson

from gateway.backend.backend import Backend
from gateway.backend.http import TransportError
from gateway.core.errors import GatewayError
from gateway.core.usage import Usage
from gateway.request.leasing.channel import Channel, decode_answer
from gateway.request.openai.events import estimated_prompt
from gateway.request.stages import Prepared

HEADER, FIELD = "x-gateway-usage", "tokens_used"


def tell_front(request: Prepared) -> None:
    """What the answer reports, and all that was counted. They differ if it was generated twice."""
    record = request.observation.record
    if not request.reply.began:
        counts = [record.usage and record.usage[:3], record.total[:3]]
        request.reply.headers[HEADER] = orjson.dumps(counts).decode()


def hear_node(request: Prepared) -> bool:
    """Whether a response's header has said what it used."""
    if said := request.reply.headers.pop(HEADER, None):
        reported, total = orjson.loads(said)
        if reported:
            request.observation.used(Usage(*reported))
        request.observation.count(Usage(*total))
    return bool(said)


async def count_unreported(request: Prepared, backend: Backend) -> None:
    observation, channel = request.observation, Channel(request, backend)
    with contextlib.suppress(GatewayError, TransportError):
        if request.settings.is_front:
            answer = await channel.send("GET", "/usage?relayed", b"")
            observation.count(Usage(*decode_answer(answer).get(FIELD, ())))
        elif not (observation.counted.prompt or backend.capabilities.llama_cpp):
            observation.count(Usage(estimated_prompt(request)))
        elif not observation.counted.prompt:
            dialect, prompts = request.dialect, request.reading.prompts
            observation.count(Usage(await dialect.count_all(request.body, prompts, channel.ask)))
