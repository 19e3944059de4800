"""What the prompt cache is told of a request, and what its record is told of the cache."""

import zlib
from array import array
from collections.abc import Sequence

import orjson

from gateway.config import flags
from gateway.core.errors import Code, GatewayError
from gateway.core.usage import Usage
from gateway.dialects.base import Generative
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.request.job import Job
from gateway.node.scheduling.entities import Demand
from gateway.fleet.prefix import conversation_of
from gateway.promptcache.manager import Turn
from gateway.promptcache.misses import DECLINED, NEW, Miss, Sketch, Sketches
from gateway.promptcache.slots import Prompt
from gateway.promptcache.terms import SAVE_PATH
from gateway.promptcache.trail import TextTrail, Trail, trail_of
from gateway.telemetry.observer import Cache


def prompt_of(job: Job, demand: Demand) -> Prompt:
    """For any work that takes a slot, since it may take a conversation's."""
    if not (demand.marks and isinstance(job.request.dialect, Generative)):
        return Prompt(job.owner, slots=demand.slots)
    sender, wanted = job.request.sender, job.body.get("id_slot")
    several, wanted = (
        len(job.reading.prompts) > 1,
        wanted if isinstance(wanted, int) and wanted >= 0 else None,
    )
    return Prompt(
        job.owner,
        sender.key if sender.relayed else sender.identity,
        sender.conversation or conversation_of(demand.marks, job.offer.name),
        Trail() if several or job.body.get("cache_prompt") is False else _trail(job),
        demand.slots,
        several and wanted is None,
        wanted,
    )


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


def explain(sketches: Sketches, job: Job, turn: Turn | None) -> None:
    """Tells the record what was reused, or why not. It follows the answer, so no token waits for it."""
    if (usage := job.observation.record.usage) and usage.prompt:
        miss = _miss(job, turn, usage, sketches)
        tier = turn.restored.tier if turn and turn.restored else "memory"
        cache = Cache(tier if usage.cached else "none", usage.cached, miss and miss.reason)
        job.observation.cached(cache, miss.kind if miss else "")


def _miss(job: Job, turn: Turn | None, usage: Usage, sketches: Sketches) -> Miss | None:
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
    if miss is NEW and turn and turn.restored:
        return None  # it may be from before this process began
    return turn.miss if turn and turn.miss and miss and miss.kind in ("new", "evicted") else miss


def _trail(job: Job) -> Trail:
    if job.request.dialect.templated or "input_prefix" in job.reading.body:
        return trail_of(_parts(job))
    return TextTrail.of(orjson.dumps(job.reading.body.get("prompt"))[:-1])  # open-ended, as its next turn is


def _parts(job: Job) -> Sequence[bytes]:
    """A chat's tools and each of its messages, or the blocks of a raw prompt."""
    if not job.request.dialect.templated:
        return job.reading.parts
    body = job.reading.body
    return [orjson.dumps(body.get("tools")), *map(orjson.dumps, body["messages"])]
