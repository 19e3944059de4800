"""Hooks a request into the prompt cache: around each stay on a backend, and after its answer."""

import asyncio
import zlib
from array import array
from collections.abc import Sequence
from typing import Literal, TypeVar

import orjson

from gateway.config import flags
from gateway.core.errors import Code, GatewayError
from gateway.core.usage import Usage
from gateway.dialects.base import Generative
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.fleet.keeper import Stay
from gateway.fleet.prompt_cache import PromptCache
from gateway.fleet.state_terms import SAVE_PATH
from gateway.pipeline.failover import Work
from gateway.pipeline.generation import Generation
from gateway.pipeline.job import Job
from gateway.policy.entities import Demand
from gateway.policy.misses import DECLINED, NEW, Miss, Sketch, Sketches
from gateway.policy.prefix import conversation_of
from gateway.policy.residents import Resident
from gateway.policy.retry import Action
from gateway.policy.trail import trail_of
from gateway.telemetry.observer import Cache
from gateway.upstream.backend import Backend
from gateway.upstream.slot_files import TAG

T = TypeVar("T")
Source = Literal["memory", "disk", "none"]


def with_saved_state(cache: PromptCache, job: Job, demand: Demand, work: Work[T]) -> Work[T]:
    """For any work that takes a slot, since it may take a conversation's."""

    async def run(backend: Backend, action: Action) -> T:
        keeper = cache.keepers.get(backend)
        if keeper is None or keeper.saver.closed:
            return await work(backend, action)
        answers = bool(demand.marks) and isinstance(job.request.dialect, Generative)
        guest, body, sender = Resident(), job.body if answers else {}, job.request.sender
        if answers and demand.slots == 1 and not job.reading.media and body.get("cache_prompt") is not False:
            conversation = sender.conversation or conversation_of(demand.marks, job.offer.name)
            owner = "" if cache.given.share else f"of {sender.identity}"
            guest = keeper.guest(trail_of(_parts(job)), owner, sender.key, conversation)
        if answers:
            job.body = body | {TAG: guest.tag}
        stay = Stay(guest, min(demand.slots, backend.capabilities.slots))
        usage, generated = None, None
        try:
            await keeper.enter(stay, restore=body.get("id_slot") in (None, -1))
            try:
                result = await work(backend, action)
            except asyncio.CancelledError:  # it was paused, or its client has left
                generated = job.generated if guest.tag else None
                raise
            usage = job.observation.record.usage if guest.tag else None
            return result
        finally:
            keeper.leave(stay, usage, generated)
            job.restored, job.cache_miss = stay.restored is not None, stay.miss

    return run


def name_conversation(job: Job) -> None:
    """On a front, so that a node can report under that name what it has saved."""
    if job.prefix:
        sender = job.request.sender._replace(conversation=conversation_of(job.prefix, job.model.name))
        job.request = job.request._replace(sender=sender)


def refuse_slot_actions(job: Job) -> None:
    """Without a folder of the model's own, they would reach into the prompt cache's."""
    dialect, model = job.request.dialect, job.model.settings
    if (
        dialect.api == "slots"
        and dialect.method == "POST"
        and not (model.urls or flags.has(model.args, [SAVE_PATH]))
    ):
        raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"this needs {SAVE_PATH} in the model's `args`")


def explain(sketches: Sketches, generation: Generation) -> None:
    """Tells the record what was reused, or why not. It follows the answer, so no token waits for it."""
    job = generation.job
    if (usage := job.observation.record.usage) and usage.prompt:
        miss = _miss(job, usage, sketches)
        source: Source = "none" if not usage.cached else "disk" if job.restored else "memory"
        job.observation.cached(Cache(source, usage.cached, miss and miss.reason), miss.kind if miss else "")


def _miss(job: Job, usage: Usage, sketches: Sketches) -> Miss | None:
    body = job.reading.body
    if body.get("cache_prompt") is False:
        return DECLINED
    sums = array("I", map(zlib.crc32, _parts(job)))
    if job.request.dialect.templated:
        system = 0
        for message in body["messages"]:
            if message.get("role") not in SYSTEM_ROLES:
                break
            system += 1
        options = zlib.crc32(orjson.dumps([body.get("chat_template_kwargs"), body.get("reasoning_effort")]))
        sketch = Sketch(sums.pop(0), options, system, sums, usage.prompt)
    else:
        sketch = Sketch(None, 0, 0, sums, usage.prompt)
    miss = sketches.explain((job.model.name, job.request.sender.identity), sketch, usage.cached)
    if miss is NEW and job.restored:
        return None  # it may be from before this process began
    return job.cache_miss if job.cache_miss and miss and miss.kind in ("new", "evicted") else miss


def _parts(job: Job) -> Sequence[bytes]:
    """A chat's tools and each of its messages, or the blocks of a raw prompt."""
    if not job.request.dialect.templated:
        return job.reading.parts
    body = job.reading.body
    return [orjson.dumps(body.get("tools")), *map(orjson.dumps, body["messages"])]
