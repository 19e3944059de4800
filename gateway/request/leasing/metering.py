"""Finds the tokens of work that ended without a report of them. Failover calls it for whatever took a slot.

A llama-server is asked to count the prompts. A node says what it has counted: in a header, in a stream's last
event, or, if the front has hung up, when it is asked.
"""

import contextlib
from copy import copy
from functools import partial

import orjson

from gateway.core.errors import GatewayError
from gateway.core.usage import Usage
from gateway.request.leasing.channel import ask
from gateway.request.leasing.channel import decode_answer
from gateway.request.leasing.channel import exchange
from gateway.request.job import Job
from gateway.backend.backend import Backend
from gateway.backend.http import TransportError

HEADER, FIELD = "x-gateway-usage", "tokens_used"


def tell_front(job: Job) -> None:
    """What the answer reports, and all that was counted. They differ if it was generated twice."""
    record = job.observation.record
    if not (job.send and (job.output_began or job.response is not None)):
        job.headers[HEADER] = orjson.dumps([record.usage and record.usage[:3], record.total[:3]]).decode()


def hear_node(job: Job) -> bool:
    """Whether a response's header has said what it used."""
    if said := job.headers.pop(HEADER, None):
        reported, total = orjson.loads(said)
        if reported:
            job.observation.used(Usage(*reported))
        job.observation.count(Usage(*total))
    return bool(said)


async def count_unreported(job: Job, backend: Backend) -> None:
    observation, job = job.observation, copy(job)  # a paused job has its next exchange by now
    with contextlib.suppress(GatewayError, TransportError):
        if job.settings.is_front:
            answer = await exchange(job, backend, "GET", "/usage?relayed", b"")
            observation.count(Usage(*decode_answer(answer.body).get(FIELD, ())))
        elif not observation.counted.prompt:
            dialect, prompts = job.request.dialect, job.reading.prompts
            observation.count(Usage(await dialect.count_all(job.body, prompts, partial(ask, job, backend))))
