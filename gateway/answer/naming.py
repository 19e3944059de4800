"""Makes an answer name the variant or the fallback that wrote it. A backend knows only its own name."""

import re
from collections.abc import Awaitable
from functools import partial

import orjson

from gateway.request.job import Job
from gateway.pipeline.pipeline import Phase

ANSWERED_BY = "X-Gateway-Model"
_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')  # in a string, its quotes would be escaped


def naming(answer: Phase) -> Phase:
    async def renamed(job: Job) -> None:
        field, send = b'"model":' + orjson.dumps(job.offer.name), job.send
        rename = partial(_MODEL.sub, lambda found: field)
        job.send = (lambda events: send(rename(events))) if send else None
        try:
            if waiting := answer(job):
                await waiting
        finally:
            job.send = send
        job.response = rename(job.response or b"")

    def run(job: Job) -> Awaitable[None] | None:
        return renamed(job) if job.offer.base or ANSWERED_BY in job.headers else answer(job)

    return run
