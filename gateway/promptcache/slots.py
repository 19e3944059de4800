"""Whose conversation is in each slot of a backend, and the moves that make way for a request. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.promptcache.hashes import PrefixHashes, SlotContent

SIMILAR = 0.1  # the share of a prompt that a slot must hold to be preferred to an empty one
CROWDED = 0.75  # of a shared KV cache. Beyond it the server may soon empty idle slots, unsaved
ANSWER_TOKENS = 1024  # that an answer is expected to add
SMALL = 256  # tokens of an idle slot that are in nobody's way


class Prompt(NamedTuple):
    """What the prompt cache is told of a request."""

    owner: str
    key: str = ""  # under which its states can be cleared
    conversation: int = 0  # as fronts know it
    hashes: PrefixHashes = PrefixHashes()  # empty if its state is of no later use
    slots: int = 1
    spreads: bool = False  # a list of prompts, which the server is to deal out to any slots
    wanted_slot: int | None = None  # the client's own `id_slot`


@dataclass(eq=False, slots=True)
class Slot:
    """What the gateway knows of one slot of a llama-server."""

    id: int
    owners: set[str] = field(default_factory=set)  # whose tokens it may hold
    prompt: Prompt | None = None  # that it last read, if that is known
    content: SlotContent = field(default_factory=SlotContent)
    went_on: bool = False  # its prompt extended an earlier one
    busy: bool = False
    used: float = 0

    def is_foreign_to(self, owner: str) -> bool:
        return bool(self.owners) and self.owners != {owner}

    def reusable(self, prompt: Prompt) -> int:
        return 0 if self.is_foreign_to(prompt.owner) else self.content.reusable(prompt.hashes)

    def forget(self) -> None:
        """What it holds is no longer known, or is not to be saved. Whose it may be is not forgotten."""
        self.prompt, self.content = None, SlotContent()


def choose(idle: Sequence[Slot], prompt: Prompt, tokens: int, clearing: bool) -> Slot:
    """The slot for a prompt of about so many tokens. `clearing` says that the others will be emptied."""
    for slot in idle:
        if slot.id == prompt.wanted_slot:
            return slot
    best = max(idle, key=lambda slot: (slot.reusable(prompt), slot.owners == {prompt.owner}, slot.used))
    # Checksums miss a short common opening, which the server finds if it is given the owner's last slot.
    if prompt.hashes.size and (clearing or best.reusable(prompt) > SIMILAR * tokens):
        return best
    return min(idle, key=lambda slot: (slot.content.tokens > 0, slot.is_foreign_to(prompt.owner), slot.used))


def must_clear(slots: Sequence[Slot], tokens: int, shared_tokens: int | None) -> bool:
    """Whether idle slots are to be saved and emptied before a prompt of so many tokens.

    In a shared KV cache they slow down every token of the others. But each move waits for the backend's
    present batch, so a busy one is spared that until room is short.
    """
    if not shared_tokens:
        return False
    busy = sum(slot.busy for slot in slots)
    held = sum(slot.content.tokens for slot in slots) + tokens + ANSWER_TOKENS * (busy + 1)
    return not busy or held > CROWDED * shared_tokens


def in_the_way(idle: Sequence[Slot], chosen: Slot | None, prompt: Prompt, clearing: bool) -> list[Slot]:
    """The idle slots, other than the chosen one, that lose their conversations to a request."""
    others = [slot for slot in idle if slot is not chosen]
    if prompt.slots > 1:  # the server picks its further slots
        return [slot for slot in others if slot.content.tokens]
    return [slot for slot in others if clearing and slot.content.tokens >= SMALL]
