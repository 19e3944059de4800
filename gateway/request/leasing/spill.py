"""`spill_after`: takes a request out of its model's queue once a fallback has room for it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlencode
from weakref import WeakValueDictionary

import orjson

from gateway.backend.http import TransportError
from gateway.fleet.base import Fleet, Lease, fallbacks
from gateway.request.leasing.channel import Channel
from gateway.request.stages import Admitted
from gateway.telemetry.observer import Observation

T = TypeVar("T")
LOOK_SECONDS, ASK_SECONDS = 0.05, 3


class Spilled(Exception):
    """The request has left its queue, for the fallback that `Spills.heading` names."""


class Spills:
    """Watches queued requests, and gives each free slot of a fallback to the one that has waited longest."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.heading: dict[Observation, str] = {}  # until it has its slot there, which no other may count on
        self.tried: defaultdict[Observation, set[str]] = defaultdict(set)
        self._turns: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    def forget(self, observation: Observation) -> None:
        self.heading.pop(observation, None)
        self.tried.pop(observation, None)

    async def from_queue(self, request: Admitted, leasing: Awaitable[Lease]) -> Lease:
        """On a node, where the wait for a lease is the queue."""
        watch = asyncio.create_task(self._watch(request, lambda: wait.reschedule(0), None))
        try:
            async with asyncio.timeout(None) as wait:
                return await leasing
        except TimeoutError:
            raise Spilled from None
        finally:
            watch.cancel()

    async def from_node(self, channel: Channel, working: Awaitable[T]) -> T:
        """On a front, whose request has been sent, and queues on the node."""

        def hang_up() -> None:
            if channel.latest:
                channel.latest.close(Spilled())

        watch = asyncio.create_task(self._watch(channel.request, hang_up, channel))
        try:
            return await working
        finally:
            watch.cancel()

    async def _watch(self, request: Admitted, leave: Callable[[], None], channel: Channel | None) -> None:
        await asyncio.sleep(request.offer.settings.spill_after or 0)
        fleet, observation, name = self._fleet, request.observation, request.offer.name
        tried = self.tried.get(observation, ())
        names = [each for each in fallbacks(fleet, name) if request.allowed(each) and each not in tried]
        async with self._turns.setdefault((name, str(request.sender.relayed), *names), asyncio.Lock()):
            while names and not request.reply.began:
                # A load is no queue. A front's request only has the fallbacks loaded, for the front to use.
                roomy = None if fleet.spare_slots(name) is None else next(filter(self._has_room, names), None)
                if roomy and not request.sender.relayed:
                    if not channel or (await _is_queued(channel) and not request.reply.began):
                        self.heading[observation] = roomy
                        self.tried[observation].add(roomy)
                        leave()
                    return
                await asyncio.sleep(LOOK_SECONDS)

    def _has_room(self, name: str) -> bool:
        return (self._fleet.spare_slots(name) or 0) > [*self.heading.values()].count(name)


async def _is_queued(channel: Channel) -> bool:
    """By the node's own record. From outside, a queue looks like a long prompt."""
    request = channel.request
    key = request.sender.as_headers()["X-Gateway-Key"]
    query = urlencode({"id": request.observation.record.id, "key": key})
    with contextlib.suppress(TransportError, ValueError, LookupError):
        answer = await channel.backend.endpoint.fetch("GET", f"/requests?{query}", seconds=ASK_SECONDS)
        return not orjson.loads(answer.body)["requests"][0]["attempts"]
    return False
