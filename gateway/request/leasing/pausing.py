"""Lets an answer be paused, so that it need not reserve all that it might use, and can give way."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from gateway.core.sender import Priority
from gateway.dialects.base import Generative
from gateway.fleet.base import Lease
from gateway.request.job import Job

T = TypeVar("T")


class Paused(Exception):
    """The backend has been hung up on, as if the client had left."""


def reserve(job: Job) -> None:
    """Claims room for the answer: as it grows if it can be continued from any point, and else all at once."""
    dialect = job.request.dialect
    assert isinstance(dialect, Generative)
    most = dialect.max_tokens(job.body) or job.capabilities.n_ctx
    if (job.capabilities.shared_kv or job.priority is Priority.LOW) and _can_continue(job, dialect):
        job.growth = most
        drawn = job.body.get("seed") in (None, job.request.sender.seed)
        job.seeded = not drawn and job.body.get("temperature") != 0
    else:
        job.tokens = (job.tokens + most) * job.reading.slots


async def pausable(job: Job, lease: Lease, work: Awaitable[T]) -> T:
    """Raises Paused."""
    job.lease = lease
    lease.allow_pause(True)
    try:
        return await work
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if lease.paused_for and task and not task.uncancel():  # and the client has not left as well
            raise Paused from None
        raise
    finally:
        job.lease = None
        lease.allow_pause(False)


def _can_continue(job: Job, dialect: Generative) -> bool:
    """Without a replay, which may differ."""
    body, found, habits = job.body, job.reading.constraints, job.capabilities.habits
    if job.reading.slots > 1 or body.get("grammar_lazy") or "<" in (found.grammar or ""):
        return False
    if dialect.needs_plain(body):
        return False
    if dialect.templated and not habits.continues(reasoning=bool(habits.template and habits.switch)):
        return False
    return dialect.continued(body, "a") is not None
