"""One backend's part in the prompt cache: it finds each request the best state, and has others saved."""

import asyncio
import hashlib
import math
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from gateway.core.errors import GatewayError
from gateway.core.usage import Usage
from gateway.fleet.archive import Archive
from gateway.fleet.saver import Saver
from gateway.fleet.state_terms import Terms
from gateway.policy.misses import NO_REWIND, UNUSABLE, Miss
from gateway.policy.residents import SIMILAR, Resident, Residents
from gateway.policy.trail import BYTES_PER_TOKEN, Content, Trail
from gateway.policy.worth import MAX_SECONDS, MIN_TOKENS, Costs
from gateway.store.states import Label
from gateway.upstream import slot_files
from gateway.upstream.backend import Backend
from gateway.upstream.http import Stalled, TransportError, Unreachable

TIMED_TOKENS = 16  # reading fewer says little about its speed
REWIND_SECONDS = 600  # for which a failure to go back in a state is remembered


@dataclass(slots=True)
class Stay:
    """One attempt of a request on the backend."""

    guest: Resident
    slots: int
    in_memory: int = 0  # tokens of its prompt that the backend had
    restored: Label | None = None
    waited: float = 0  # for that
    miss: Miss | None = None


class Keeper:
    def __init__(
        self,
        model: str,
        backend: Backend,
        terms: Terms,
        archive: Archive,
        peers: Callable[[], Iterable["Keeper"]],
    ) -> None:
        self.model, self.terms = model, terms
        self._backend, self._archive, self._peers = backend, archive, peers
        self._residents = Residents(backend.capabilities.slots, backend.capabilities.shared_kv)
        self._costs = Costs(terms.bytes_per_token, archive.copying)
        self.saver = Saver(model, backend.endpoint, self._residents, self._costs, archive)
        self._restoring = asyncio.Lock()
        self._clocked = 0.0
        self._no_rewind = (math.inf, 0.0)  # by how many tokens, and until when

    def guest(self, trail: Trail, owner: str, key: str, conversation: int) -> Resident:
        shelf = hashlib.sha256(f"{self.terms.identity}:{owner}".encode(errors="replace")).hexdigest()[:32]
        tokens = trail.size // BYTES_PER_TOKEN
        return Resident(Content(trail, tokens, tokens), _new_tag(), shelf, key, conversation, unsaved=True)

    async def enter(self, stay: Stay, restore: bool) -> None:
        """Returns when the request may be sent. `leave` must follow, even if this is cancelled."""
        trail = stay.guest.content.trail
        stay.in_memory = self._residents.reusable(trail)
        found = await self._find(stay) if restore and trail.size >= MIN_TOKENS else None
        self._clock()
        ram_tokens = self.terms.ram / self._costs.bytes_per_token
        seeking = Trail() if found else trail  # a restore takes the slot of a new conversation
        await self.saver.make_way(self._residents.admit(stay.guest, stay.slots, seeking, ram_tokens), trail)
        if found:
            await self._restore(stay, *found)

    def leave(self, stay: Stay, usage: Usage | None, generated: int | None) -> None:
        """Without `usage` the answer did not end. With no `generated` either, its slot is of no use."""
        guest = stay.guest
        if guest not in self._residents.running:
            return
        if usage:
            guest.content = Content(guest.content.trail, usage.prompt, usage.prompt + usage.generated - 1)
            self._learn(stay, usage)
        elif generated is None:
            guest.content, guest.unsaved = Content(), False
        else:
            guest.content = guest.content._replace(tokens=guest.content.prompt + generated)
        self._clock()
        self._residents.leave(guest)
        if not self._residents.running:
            self.saver.rest()

    def forget(self, key: str | None) -> None:
        """What is in the backend's memory now is never saved."""
        residents = self._residents
        waiting = (each for group in self.saver.tasks.values() for each in group)
        for each in (*residents.running, *residents.seated, *residents.parked, *waiting):
            each.unsaved = each.unsaved and key not in (None, each.key)

    def _clock(self) -> None:
        before, self._clocked = self._clocked, time.monotonic()
        if self._residents.running:
            self._costs.worked(self._clocked - before)

    async def _find(self, stay: Stay) -> tuple[str, Label] | None:
        guest, archive = stay.guest, self._archive
        if stay.in_memory < 0.8 * guest.content.tokens:
            await archive.refresh()
        labels, best = archive.folder.labels, self._best(stay)
        tokens = best[1].content.reusable(guest.content.trail) if best else stay.in_memory
        for peer in self._peers():
            if peer is not self and peer.terms.identity == self.terms.identity:
                await peer.saver.hand_over(guest, tokens)
        await archive.catch_up(guest.shelf, guest.content.trail, tokens, MAX_SECONDS)
        return best if labels is archive.folder.labels else self._best(stay)

    def _best(self, stay: Stay) -> tuple[str, Label] | None:
        """The state that spares the most time, if any does."""
        trail, costs, best, most = stay.guest.content.trail, self._costs, None, 0.0
        rewind, until = self._no_rewind
        for name, label in self._archive.on_shelf(stay.guest.shelf):
            content = label.content
            if (
                trail.shared(content.trail) <= SIMILAR * trail.size
                or content.tokens > self._backend.capabilities.n_ctx
            ):
                continue  # the server would not pick it, or cannot hold it
            tokens = content.reusable(trail)
            reading = (tokens - stay.in_memory) * label.token_seconds
            if not costs.worth_restoring(label.size, reading):
                continue
            if content.tokens - tokens >= rewind and time.monotonic() < until:
                stay.miss = NO_REWIND
            elif (spared := reading - costs.copying(label.size)) > most:
                best, most = (name, label), spared
        return best

    async def _restore(self, stay: Stay, name: str, label: Label) -> None:
        archive, costs, began = self._archive, self._costs, time.monotonic()
        patience = min(max(label.content.tokens * label.token_seconds, MAX_SECONDS), 4 * MAX_SECONDS)
        token = (self._backend.capabilities.n_vocab or 256) // 2  # any that no prompt begins with
        try:
            file = await archive.run(partial(archive.folder.check_out, name, label), patience)
            async with self._restoring:
                copied = await slot_files.restore(
                    self._backend.endpoint, file.name, _new_tag(), token, patience
                )
        except (OSError, TransportError, GatewayError) as error:
            archive.failed(self.model, "restore", error)
            stay.miss = UNUSABLE
            if isinstance(error, TransportError) and not isinstance(error, Stalled | Unreachable):
                archive.threads.submit(archive.folder.remove, name)  # it may be what the backend died of
            return
        if copied:
            costs.copied(copied.seconds, label.size, label.content.tokens)
            costs.reading.note(label.content.prompt * label.token_seconds, label.content.prompt)
            archive.metrics.cache_operations.labels(self.model, "restore", "ok").inc()
            stay.restored, stay.waited, stay.miss = label, time.monotonic() - began, None

    def _learn(self, stay: Stay, usage: Usage) -> None:
        if (read := usage.prompt - usage.cached) >= TIMED_TOKENS:
            self._costs.reading.note(usage.prompt_seconds, read)
        if not (label := stay.restored):
            return
        expected = min(label.content.reusable(stay.guest.content.trail), usage.prompt)
        if 2 * usage.cached < expected:
            stay.restored, stay.miss = None, NO_REWIND
            if (rewind := label.content.tokens - expected) > 0 and len(self._residents.running) == 1:
                self._no_rewind = rewind, time.monotonic() + REWIND_SECONDS
            return
        gained = max(usage.cached - stay.in_memory, 0)
        spared = max(gained * label.token_seconds - stay.waited, 0)
        self._costs.spared(spared)
        self._archive.metrics.cache_restored.labels(self.model).inc(gained)
        self._archive.metrics.cache_spared.labels(self.model).inc(spared)


def _new_tag() -> int:
    return random.randrange(1, 2**31)
