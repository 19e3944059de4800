"""Gives each request of one backend a slot with the best state that its owner has, and nobody else's."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gateway.backend.backend import Backend
from gateway.backend.http import AlreadyHung, Stalled, TransportError, Unreachable
from gateway.backend.tasks import Tasks
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.promptcache.costs import MAX_SECONDS, CostModel
from gateway.promptcache.folder import StateLabel
from gateway.promptcache.hashes import BYTES_PER_TOKEN, SlotContent
from gateway.promptcache.misses import NO_REWIND, UNUSABLE, Miss
from gateway.promptcache.slot_api import SlotApi
from gateway.promptcache.slots import Prompt, Slot, choose, in_the_way, must_clear
from gateway.promptcache.spec import StateSpec
from gateway.promptcache.tiers import SavedState, Tier, Tiers

TIMED_TOKENS = 16  # reading fewer says little about its speed
REWIND_SECONDS = 600  # for which a failure to go back in a state is remembered
HAND_OVER_SECONDS = 2
SLACK_BYTES = 2**16
_CLEARED = "nobody"  # the owner of what an admin has cleared
READ_ANEW: Json = {"cache_prompt": False}


@dataclass(eq=False, slots=True)
class SlotUse:
    """One request's use of a backend's slots, from its lease to its release."""

    prompt: Prompt
    fields: Json = field(default_factory=dict)  # that the backend must be sent with it
    slot: Slot | None = None  # None where the server picks
    in_slot: int = 0  # tokens of its prompt that were there already
    restored: SavedState | None = None
    waited: float = 0  # for that
    miss: Miss | None = None
    ended: bool = False


class SlotManager:
    def __init__(
        self,
        model: str,
        backend: Backend,
        api: SlotApi,
        spec: StateSpec,
        tiers: Tiers,
        peers: Iterable["SlotManager"],
    ) -> None:
        """`peers` is a live view of the node's managers, this one among them."""
        self.model, self.spec, self.obstacle = model, spec, spec.obstacle
        self._limits, self._api, self._tiers, self._peers = backend.capabilities, api, tiers, peers
        self.slots = [Slot(index) for index in range(backend.capabilities.slots)]
        self._costs = CostModel(spec.bytes_per_token, tiers.copying)
        self._turns: set[SlotUse] = set()
        self._moving = asyncio.Lock()  # held from a look at the slots until the moves have ended
        self._tasks = Tasks(TransportError)  # the pool sees to a backend that fails
        self._lull: asyncio.TimerHandle | None = None
        self._clocked = 0.0
        self._no_rewind = (math.inf, 0.0)  # by how many tokens, and until when

    async def begin(self, turn: SlotUse) -> None:
        """Returns when the request may be sent. `end` must follow, even if this fails or is cancelled."""
        if self._lull:
            self._lull.cancel()
        try:
            # A move that is cancelled halfway would leave a slot's owner unknown.
            await asyncio.shield(self._tasks.spawn(self._begin(turn)))
        except TransportError as failure:  # the request has not been sent, so it is not to blame
            raise (AlreadyHung if isinstance(failure, Stalled) else Unreachable)(str(failure)) from None

    def end(self, turn: SlotUse, usage: Usage | None) -> None:
        """Once the backend has let go of the request. Without `usage`, its answer did not end."""
        turn.ended, slot = True, turn.slot
        if turn not in self._turns:
            return
        self._clock()
        self._turns.remove(turn)
        if slot is None:
            for each in self.slots:
                each.owners.add(turn.prompt.owner)
        else:
            slot.busy, slot.used = False, self._clocked
            if usage and usage.prompt and slot.prompt:  # it was read anew if there was another's
                slot.owners = {turn.prompt.owner}
            if usage and usage.prompt and slot.prompt and turn.prompt.slots == 1:
                tokens = usage.prompt + usage.generated - 1
                slot.content = SlotContent(turn.prompt.hashes, usage.prompt, tokens)
                self._learn(turn, usage)
        if self._tiers.disk and not self._turns and not self.obstacle:
            wait = self._costs.lull(max(each.content.tokens for each in self.slots))
            loop = asyncio.get_running_loop()
            self._lull = loop.call_later(wait, lambda: self._tasks.spawn(self._back_up(None)))

    async def finish(self, seconds: float) -> None:
        """Before the backend stops: puts on disk what can be saved in this time, the longest first."""
        if self._tiers.disk and not self.obstacle:
            saving = self._tasks.spawn(self._back_up(time.monotonic() + seconds))
            await asyncio.wait([saving], timeout=seconds)
        self.close()

    def close(self) -> None:
        self.obstacle = self.obstacle or "it has stopped"
        if self._lull:
            self._lull.cancel()

    async def forget(self, key: str | None) -> int:
        """Erases that key's conversations from the slots, or all for None. Returns how many that is."""
        found = [slot for slot in self.slots if slot.prompt and key in (None, slot.prompt.key)]
        for slot in found if key else self.slots:
            slot.forget()
            slot.owners.add(_CLEARED)  # so one that cannot be erased now is by its next request
        self._tasks.spawn(self._erase_cleared())
        await asyncio.wait(self._tasks, timeout=MAX_SECONDS)
        return len(found)

    async def _erase_cleared(self) -> None:
        async with self._moving:
            for slot in self.slots:
                if _CLEARED in slot.owners and not slot.busy:
                    await self._erase(slot)

    async def _begin(self, turn: SlotUse) -> None:
        prompt, owner = turn.prompt, turn.prompt.owner
        tokens = min(prompt.hashes.size // BYTES_PER_TOKEN, self._limits.n_ctx)
        restorable = bool(prompt.hashes.size) and not self.obstacle
        if restorable:
            await self._gather(prompt, tokens)
        # A list that began while there was one owner may land in any slot, and would reuse what it finds.
        while any(each.slot is None and each.prompt.owner != owner for each in self._turns):
            await asyncio.sleep(0.05)
        async with self._moving:
            idle = await self._idle()
            if turn.ended:
                return
            clearing = must_clear(self.slots, tokens, self._limits.kv_tokens)
            slot = turn.slot = None if prompt.spreads else choose(idle, prompt, tokens, clearing)
            self._clock()
            self._turns.add(turn)
            if slot:
                slot.busy, turn.in_slot = True, slot.reusable(prompt)
            for each in in_the_way(idle, slot, prompt, clearing):
                await self._make_way(each, 0)
                await self._erase(each)
                each.forget()
            if slot is None:
                return
            await self._make_way(slot, turn.in_slot)
            if restorable and (found := self._best(turn)):
                await self._restore(turn, slot, found)
            if slot.is_foreign_to(owner):
                await self._erase(slot)
            turn.fields = {"id_slot": slot.id} | (READ_ANEW if slot.is_foreign_to(owner) else {})
            before = turn.restored.label.content if turn.restored else slot.content
            slot.went_on = prompt.hashes.extends(before.hashes)
            slot.owners.add(owner)
            slot.prompt = prompt if prompt.hashes.size else None
            slot.content = SlotContent(prompt.hashes, tokens, tokens)

    async def _idle(self) -> list[Slot]:
        """The scheduler grants no more slots than there are, so there is one."""
        taken = await self._api.processing() if any(each.prompt.slots > 1 for each in self._turns) else set()
        idle = [slot for slot in self.slots if not slot.busy]
        return [slot for slot in idle if slot.id not in taken] or idle

    async def _gather(self, prompt: Prompt, tokens: int) -> None:
        """Brings into view the states that other replicas and other gateways have."""
        shelf, found = self.spec.namespace(prompt.owner), max(slot.reusable(prompt) for slot in self.slots)
        for peer in [each for each in self._peers if each.spec.identity == self.spec.identity]:
            best = max(peer.slots, key=lambda slot: 0 if slot.busy else slot.reusable(prompt))
            gain = best.reusable(prompt) - max(found, self._tiers.kept(shelf, prompt.hashes))
            pays = peer._costs.worth_saving(best.content.tokens, gain // 2)
            if pays and peer is not self and not best.busy:
                await asyncio.wait([peer._tasks.spawn(peer._hand_over(best))], timeout=HAND_OVER_SECONDS)
        if self._tiers.disk and found < 0.8 * tokens:
            await self._tiers.refresh(
                lambda label: label.shelf == shelf and label.content.reusable(prompt.hashes) > found
            )

    async def _hand_over(self, slot: Slot) -> None:
        async with self._moving:
            if not slot.busy and not await self._save(slot, "memory"):
                await self._save(slot, "disk")

    async def _make_way(self, slot: Slot, carried_on: int) -> None:
        """Saves a conversation that is about to lose all but so many of its tokens, if that pays."""
        costs, tokens = self._costs, slot.content.tokens
        if carried_on >= tokens:
            return
        tier: Tier
        for tier in ("memory", "disk"):
            at_stake = self._at_stake(slot, carried_on, "memory" if tier == "memory" else None)
            if tier == "memory" and at_stake > 0:  # an older turn is no excuse, or the later ones are lost
                at_stake = tokens - carried_on
            if costs.pays_to_displace(tier, tokens, at_stake, slot.went_on) and await self._save(slot, tier):
                costs.displaced(tier, tokens, at_stake)
                return

    async def _back_up(self, deadline: float | None) -> None:
        """Saves to the disk: until the deadline, or without one for as long as the backend is idle."""
        self._tiers.write_back(lambda label: label.model == self.model)
        for slot in sorted(self.slots, key=lambda each: -each.content.tokens):
            async with self._moving:
                tokens, at_stake = slot.content.tokens, self._at_stake(slot, 0, "disk")
                ends = time.monotonic() + self._costs.to_save(tokens)
                in_time = ends < deadline if deadline else not self._turns
                if in_time and not slot.busy and self._costs.worth_saving(tokens, at_stake, not deadline):
                    await self._save(slot, "disk")

    def _at_stake(self, slot: Slot, carried_on: int, tier: Tier | None) -> int:
        """Its tokens that are neither carried on nor in that tier, or for None in any."""
        if not slot.prompt:
            return 0
        kept = self._tiers.kept(self.spec.namespace(slot.prompt.owner), slot.content.hashes, tier)
        return slot.content.tokens - max(carried_on, kept)

    async def _save(self, slot: Slot, tier: Tier) -> bool:
        prompt, content, costs = slot.prompt, slot.content, self._costs
        size = int(content.tokens * costs.bytes_per_token) + SLACK_BYTES
        memory = min(self.spec.memory, self._tiers.memory.limit())
        room = size <= memory if tier == "memory" else self._tiers.disk
        if self.obstacle or not room or not prompt or slot.is_foreign_to(prompt.owner):
            return False
        shelf, seconds, now = self.spec.namespace(prompt.owner), costs.reading(1), time.time()
        label = StateLabel(shelf, self.model, prompt.key, prompt.conversation, content, seconds, size, now)

        async def write(file: Path) -> StateLabel:
            saved = await self._api.save(slot.id, file)
            if not saved.size:
                raise OSError("the backend could not write it; is the disk full?")
            if not saved.tokens or not slot.prompt:  # the server had emptied the slot, or it was cleared
                raise LookupError
            costs.copied(tier, saved.seconds, saved.size, saved.tokens)
            # The counts were guessed if the answer did not end.
            read = min(content.prompt, saved.tokens) if content.tokens > content.prompt else saved.tokens
            slot.content = SlotContent(content.hashes, read, saved.tokens)
            return replace(label, content=slot.content, size=saved.size)

        try:
            await self._tiers.save(tier, label, write)
        except LookupError:
            slot.forget()
        except (OSError, GatewayError) as error:
            self._tiers.count(self.model, "save", tier, error)
            self._note_refusal(error)
        else:
            return True
        return False

    async def _erase(self, slot: Slot) -> None:
        try:
            await self._api.erase(slot.id)
        except GatewayError as error:
            self._note_refusal(error)
        else:
            slot.owners = set()

    def _note_refusal(self, error: Exception) -> None:
        if isinstance(error, GatewayError) and error.code is Code.UNSUPPORTED_BY_BACKEND:
            self.obstacle = self.obstacle or "this engine cannot save it"

    def _best(self, turn: SlotUse) -> SavedState | None:
        """The state with the most of its prompt, among those that pay."""
        (rewind, until), found = self._no_rewind, dict[tuple[int, int], SavedState]()
        for saved in self._tiers.under(self.spec.namespace(turn.prompt.owner)):
            content = saved.label.content
            tokens = content.reusable(turn.prompt.hashes)
            pays = self._costs.pays_to_restore(saved.tier, saved.label, tokens - turn.in_slot)
            if not pays or content.tokens > self._limits.n_ctx:
                continue
            if content.tokens - tokens >= rewind and time.monotonic() < until:
                turn.miss = NO_REWIND
            else:
                found.setdefault((tokens, -content.tokens), saved)
        return found[max(found)] if found else None

    async def _restore(self, turn: SlotUse, slot: Slot, saved: SavedState) -> None:
        began, label = time.monotonic(), saved.label
        slot.owners.add(turn.prompt.owner)
        try:
            async with self._tiers.reading(saved) as file:
                # A restore leaves the slot's old checkpoints on some builds, and no adapters on others.
                if self.spec.has_checkpoints or self.spec.adapters:
                    await self._api.overwrite(slot.id)
                copied = await self._api.restore(slot.id, file)
        except (OSError, GatewayError, TransportError) as error:
            self._tiers.count(self.model, "restore", saved.tier, error)
            turn.miss = UNUSABLE
            if isinstance(error, TransportError):
                if not isinstance(error, Stalled | Unreachable):
                    await self._tiers.discard(saved)  # it may be what the backend died of
                raise
        else:
            slot.owners = {turn.prompt.owner}
            self._costs.copied(saved.tier, copied.seconds, label.size, label.content.tokens)
            self._costs.reading.note(label.content.prompt * label.token_seconds, label.content.prompt)
            self._tiers.count(self.model, "restore", saved.tier)
            turn.restored, turn.waited, turn.miss = saved, time.monotonic() - began, None

    def _learn(self, turn: SlotUse, usage: Usage) -> None:
        if (read := usage.prompt - usage.cached) >= TIMED_TOKENS:
            self._costs.reading.note(usage.prompt_seconds, read)
        if not turn.restored:
            return
        tier, _, label = turn.restored
        expected = min(label.content.reusable(turn.prompt.hashes), usage.prompt)
        if 2 * usage.cached < expected:
            turn.restored, turn.miss = None, NO_REWIND
            if (rewind := label.content.tokens - expected) > 0 and self.spec.has_checkpoints:
                self._no_rewind = rewind, time.monotonic() + REWIND_SECONDS
            return
        gained = max(usage.cached - turn.in_slot, 0)
        spared = max(gained * label.token_seconds - turn.waited, 0)
        self._costs.spared(spared)
        if tier == "disk":
            self._tiers.metrics.cache_restored.labels(self.model).inc(gained)
            self._tiers.metrics.cache_spared.labels(self.model).inc(spared)

    def _clock(self) -> None:
        before, self._clocked = self._clocked, time.monotonic()
        if self._turns:
            self._costs.worked(self._clocked - before)
