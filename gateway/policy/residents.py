"""Which conversations a backend has in its slots and in its own cache in RAM.

llama-server shows neither, so this follows the rules by which it picks a slot. Where it errs, a state is
restored in vain, or a prompt is read.
"""

from dataclasses import dataclass, field

from gateway.policy.trail import Content, Trail

SIMILAR = 0.1  # the share of a prompt that a slot must hold to be preferred
KEPT_IN_PLACE = 0.5  # a slot that would lose more is copied to RAM first, and RAM is searched
KEPT_FROM_RAM = 0.25  # a state in RAM that would lose more is left alone
MAX_PARKED = 256


@dataclass(eq=False, slots=True)
class Resident:
    """One request's stay in a slot. The default stands for one whose state is of no use."""

    content: Content = field(default_factory=Content)
    tag: int = 0  # by which /slots shows where it is
    shelf: str = ""  # states are found only under the shelf that they were saved under
    key: str = ""
    conversation: int = 0  # as fronts know it
    unsaved: bool = False


class Residents:
    def __init__(self, slots: int, shared_kv: bool) -> None:
        self._slots, self._shared_kv = slots, shared_kv
        self.running: dict[Resident, int] = {}  # and how many slots each takes
        self.seated: list[Resident] = []  # in idle slots, the least recently used first
        self.parked: list[Resident] = []  # in RAM, likewise

    @property
    def maybe_seated(self) -> list[Resident]:
        """/slots shows when one has lost its slot to another, but not when a shared cache has emptied it."""
        return self.seated if self._shared_kv else self.seated + self.parked

    def reusable(self, trail: Trail) -> int:
        """The tokens of a prompt that the backend would find by itself."""
        similar, tokens = self._similar(trail)
        if similar and tokens >= KEPT_IN_PLACE * similar.content.tokens:
            return tokens
        found = ((each.content.reusable(trail), each.content.tokens) for each in self.parked)
        return max([tokens, *(kept for kept, held in found if kept >= KEPT_FROM_RAM * held)])

    def admit(self, guest: Resident, slots: int, trail: Trail, ram_tokens: float) -> list[Resident]:
        """Returns those who lose their slots to a request with this prompt."""
        similar, tokens = self._similar(trail)
        others = [each for each in self.seated if each is not similar]
        self.running[guest] = slots
        crowded = max(len(others) + sum(self.running.values()) - self._slots, 0)
        leaving = others if self._shared_kv and ram_tokens else others[:crowded]
        self.seated = others[len(leaving) :]
        self.parked = [each for each in self.parked if not trail.extends(each.content.trail)] + leaving
        if similar and tokens < KEPT_IN_PLACE * similar.content.tokens:
            self.parked.append(similar)
        self.parked = [each for each in self.parked if each.content.tokens][-MAX_PARKED:]
        held = sum(each.content.tokens for each in self.parked)
        while held > ram_tokens:
            held -= self.parked.pop(0).content.tokens
        return [similar, *leaving] if similar else leaving

    def leave(self, guest: Resident) -> None:
        self.seated += [guest] * self.running.pop(guest)

    def _similar(self, trail: Trail) -> tuple[Resident | None, int]:
        best = max(self.seated, key=lambda each: trail.shared(each.content.trail), default=None)
        if best is None or trail.shared(best.content.trail) <= SIMILAR * trail.size:
            return None, 0
        return best, best.content.reusable(trail)
