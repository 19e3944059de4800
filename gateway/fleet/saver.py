"""Saves one backend's conversations: when they lose their slots, when it is idle, and before it stops."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from gateway.core.errors import Code, GatewayError
from gateway.fleet.archive import Archive, outdates
from gateway.policy.residents import Resident, Residents
from gateway.policy.trail import Trail
from gateway.policy.worth import MAX_SECONDS, Costs
from gateway.store.states import Label
from gateway.upstream import slot_files
from gateway.upstream.http import Endpoint, TransportError

# How long requests are held for a save to begin. A busy backend answers only between batches.
HOLD_IDLE, HOLD_BUSY = 2, 0.25
SLACK_BYTES = 2**16


class Saver:
    def __init__(
        self, model: str, endpoint: Endpoint, residents: Residents, costs: Costs, archive: Archive
    ) -> None:
        self._model, self._endpoint, self._residents = model, endpoint, residents
        self._costs, self._archive = costs, archive
        self.tasks: dict[asyncio.Task[None], list[Resident]] = {}
        self.closed = False
        self._turn = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._hold_until = 0.0
        self._passed = 0  # requests that have gone on to the backend

    async def make_way(self, displaced: Iterable[Resident], trail: Trail) -> None:
        """Returns when a request with this prompt may go to the backend."""
        if self._timer:
            self._timer.cancel()
        costs = self._costs
        stakes = {each: self._at_stake(each, trail) for each in displaced if each.unsaved}
        chosen = []
        for each, at_stake in sorted(stakes.items(), key=lambda item: -item[1]):
            if costs.worth_saving(each.content.tokens, at_stake) and costs.affords(
                each.content.tokens, at_stake
            ):
                chosen.append(each)
                costs.budget -= costs.to_save(each.content.tokens)
        if chosen:
            expected, began = self._start(chosen, len(self._residents.running) > 1), time.monotonic()
            await self._hold()
            costs.budget -= time.monotonic() - began - expected
        elif self.tasks:  # it would wait in the backend just as long, and might take the slot first
            await self._hold()
        self._passed += 1

    async def hand_over(self, guest: Resident, found: int) -> None:
        """Saves what a request on another replica needs, where that is more than it has `found`."""
        held = {
            each: each.content.reusable(guest.content.trail)
            for each in self._unsaved()
            if each.shelf == guest.shelf
        }
        best = max(held, key=held.__getitem__, default=None)
        if best and self._costs.worth_saving(best.content.tokens, (held[best] - found) // 2):  # two copies
            self._start([best], bool(self._residents.running))
            await self._hold()

    def rest(self) -> None:
        """The backend has fallen idle."""
        if self._timer:
            self._timer.cancel()
        if tokens := max((each.content.tokens for each in self._unsaved()), default=0):
            self._timer = asyncio.get_running_loop().call_later(self._costs.lull(tokens), self._use_lull)

    async def finish(self, seconds: float) -> None:
        """Saves what can be saved in this time, the most valuable first."""
        if not self.closed:
            deadline = time.monotonic() + seconds
            if due := self._due(idle=False):
                self._start(
                    due,
                    False,
                    lambda each: time.monotonic() + self._costs.to_save(each.content.tokens) < deadline,
                )
            if self.tasks:
                await asyncio.wait(self.tasks, timeout=seconds)
        self.close()

    def close(self) -> None:
        self.closed = True
        if self._timer:
            self._timer.cancel()
        for task in self.tasks:
            task.cancel()

    def _use_lull(self) -> None:
        if not self._residents.running and (due := self._due(idle=True)):
            self._start(due, False, lambda _: not self._residents.running)

    def _unsaved(self) -> list[Resident]:
        return [each for each in self._residents.maybe_seated if each.unsaved]

    def _due(self, idle: bool) -> list[Resident]:
        stakes = {each: self._at_stake(each, Trail()) for each in self._unsaved()}
        due = [each for each in stakes if self._costs.worth_saving(each.content.tokens, stakes[each], idle)]
        return sorted(due, key=lambda each: -stakes[each])

    def _at_stake(self, resident: Resident, successor: Trail) -> int:
        """Its tokens that are neither on disk nor carried on by the next request."""
        content = resident.content
        if (kept := content.reusable(successor)) < content.tokens:
            on_disk = (
                label.content.reusable(content.trail) for _, label in self._archive.on_shelf(resident.shelf)
            )
            kept = max([kept, *on_disk])
        return content.tokens - kept

    def _start(
        self, residents: list[Resident], busy: bool, go_on: Callable[[Resident], bool] = bool
    ) -> float:
        """Returns how long it should take."""
        expected = sum(self._costs.to_save(each.content.tokens) for each in residents)
        self._hold_until = time.monotonic() + (HOLD_BUSY if busy else HOLD_IDLE)
        task = asyncio.create_task(self._save_all(residents, go_on))
        self.tasks[task] = residents
        task.add_done_callback(self.tasks.pop)
        return expected

    async def _hold(self) -> None:
        while self.tasks and (left := self._hold_until - time.monotonic()) > 0:
            await asyncio.wait(self.tasks, timeout=left)

    async def _save_all(self, residents: list[Resident], go_on: Callable[[Resident], bool]) -> None:
        async with self._turn:
            passed = self._passed
            try:
                found = {} if self.closed else await slot_files.by_tag(self._endpoint, MAX_SECONDS)
                for each in filter(go_on, residents):
                    slot = found.get(each.tag)
                    if slot is None or slot.tokens == 0:
                        each.unsaved = False  # it has left its slot
                    elif each.unsaved and not slot.busy and passed == self._passed:
                        try:
                            await self._save(each, slot, passed)
                        except OSError as error:  # a smaller one may still fit
                            each.unsaved = False
                            self._archive.failed(self._model, "save", error)
            except (TransportError, GatewayError) as error:
                self._archive.failed(self._model, "save", error)
                if isinstance(error, GatewayError) and error.code is Code.UNSUPPORTED_BY_BACKEND:
                    self.closed = True  # as some builds say of a model with a projector

    async def _save(self, resident: Resident, slot: slot_files.Slot, passed: int) -> None:
        archive, costs, tokens = self._archive, self._costs, slot.tokens or resident.content.tokens
        content = resident.content._replace(prompt=min(resident.content.prompt, tokens), tokens=tokens)
        room = int(tokens * costs.bytes_per_token) + SLACK_BYTES
        label = Label(
            resident.shelf,
            self._model,
            resident.key,
            resident.conversation,
            content,
            costs.reading(1),
            room,
            time.time(),
        )
        part = await archive.run(partial(archive.folder.reserve, room, partial(outdates, label)), MAX_SECONDS)
        kept = False
        try:
            if passed != self._passed or not resident.unsaved:  # its slot may be taken, or it was cleared
                return
            resident.unsaved = False
            self._hold_until = max(self._hold_until, time.monotonic() + 2 * costs.to_save(tokens))
            saved = await slot_files.save(self._endpoint, slot.id, part.name, 2 * MAX_SECONDS)
            if not saved.size:
                raise OSError("the backend could not write it; is the disk full?")
            if not saved.tokens:  # the server had emptied the slot, which /slots does not show
                return
            if abs(saved.tokens - tokens) > 1:  # the answer never reported its count, or this is another's
                if resident.tag not in await slot_files.by_tag(self._endpoint, MAX_SECONDS):
                    return
                prompt = max(content.prompt + saved.tokens - tokens, 1)
                content = content._replace(prompt=prompt, tokens=saved.tokens)
            costs.copied(saved.seconds, saved.size, saved.tokens)
            archive.commit(part, replace(label, content=content, size=saved.size))
            kept = True
        finally:
            if not kept:
                with contextlib.suppress(RuntimeError):  # the gateway is closing; a later one removes it
                    archive.threads.submit(part.unlink, True)
