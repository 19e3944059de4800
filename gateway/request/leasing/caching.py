"""What the prompt cache is told of a request, and what its record is told of the cache."""

import zlib
from array import array
from collections.abc import Sequence
from itertools import takewhile

import orjson

from gateway.core.usage import Usage
from gateway.dialects.base import Generative
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import conversation_of
from gateway.promptcache.hashes import PrefixHashes, TextPrefixHashes, prefix_hashes
from gateway.promptcache.manager import SlotUse
from gateway.promptcache.misses import DECLINED, NEW, Miss, MissExplainer, RequestOutline
from gateway.promptcache.slots import Prompt
from gateway.request.stages import Admitted, Prepared
from gateway.telemetry.observer import Cache


def prompt_of(request: Admitted, demand: Demand) -> Prompt:
    """For any work that takes a slot, since it may take a conversation's."""
    if not (demand.marks and isinstance(request, Prepared) and isinstance(request.dialect, Generative)):
        return Prompt(request.owner, slots=demand.slots)
    sender, wanted, several = request.sender, request.body.get("id_slot"), len(request.reading.prompts) > 1
    wanted = wanted if isinstance(wanted, int) and wanted >= 0 else None
    return Prompt(
        request.owner,
        sender.key if sender.relayed else sender.identity,
        sender.conversation or conversation_of(demand.marks, request.offer.name),
        PrefixHashes() if several or request.body.get("cache_prompt") is False else _trail(request),
        demand.slots,
        several and wanted is None,
        wanted,
    )


def explain(sketches: MissExplainer, request: Prepared, turn: SlotUse | None) -> None:
    """Tells the record what was reused, or why not. It follows the answer, so no token waits for it."""
    if (usage := request.observation.record.usage) and usage.prompt:
        miss = _miss(request, turn, usage, sketches)
        tier = turn.restored.tier if turn and turn.restored else "memory"
        cache = Cache(tier if usage.cached else "none", usage.cached, miss and miss.reason)
        request.observation.cached(cache, miss.kind if miss else "")


def _miss(request: Prepared, turn: SlotUse | None, usage: Usage, sketches: MissExplainer) -> Miss | None:
    body = request.reading.body
    if body.get("cache_prompt") is False:
        return DECLINED
    sums = array("I", map(zlib.crc32, _parts(request)))
    if request.dialect.templated:
        system = len([*takewhile(lambda message: message.get("role") in SYSTEM_ROLES, body["messages"])])
        options = zlib.crc32(orjson.dumps([body.get("chat_template_kwargs"), body.get("reasoning_effort")]))
        sketch = RequestOutline(sums.pop(0), options, system, sums, usage.prompt)
    else:
        sketch = RequestOutline(None, 0, 0, sums, usage.prompt)
    miss = sketches.explain((request.model.name, request.sender.identity), sketch, usage.cached)
    if miss is NEW and turn and turn.restored:
        return None  # it may be from before this process began
    return turn.miss if turn and turn.miss and miss and miss.kind in ("new", "evicted") else miss


def _trail(request: Prepared) -> PrefixHashes:
    if request.dialect.templated or "input_prefix" in request.reading.body:
        return prefix_hashes(_parts(request))
    text = orjson.dumps(request.reading.body.get("prompt"))
    return TextPrefixHashes.of(text[:-1])  # open-ended, as its next turn is


def _parts(request: Prepared) -> Sequence[bytes]:
    """A chat's tools and each of its messages, or the blocks of a raw prompt."""
    if not request.dialect.templated:
        return request.reading.parts
    body = request.reading.body
    return [orjson.dumps(body.get("tools")), *map(orjson.dumps, body["messages"])]
