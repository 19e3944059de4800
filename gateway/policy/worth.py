"""Whether saving or restoring a state pays, by what reading and copying have been seen to take."""

from dataclasses import dataclass

MIN_TOKENS = 256  # of a state
MAX_SECONDS = 15  # for which one save may hold a backend's main loop
ROUND_TRIPS = 0.01  # seconds that a restore takes beside the copying
IDLE_SHARE = 0.03  # an idle backend saves a state that has grown by this much, whatever that takes
TRIAL = 4  # a backend's first idle save is tried even if it is thought this many times slower than reading
# Saves that requests wait for may take this share of the time that the backend works, and half of the time
# that restores have spared it.
BUDGET_SHARE, FIRST_BUDGET, MAX_BUDGET = 0.015, 0.25, 30


@dataclass(slots=True)
class Rate:
    """Seconds for each unit. Large samples count for more, and old ones fade."""

    seconds: float
    units: float

    def __call__(self, units: float) -> float:
        return units * self.seconds / self.units

    def note(self, seconds: float, units: float) -> None:
        if seconds > 0 and units > 0:
            self.seconds, self.units = self.seconds * 0.8 + seconds, self.units * 0.8 + units


def guess_copying() -> Rate:
    """By bytes, to or from the disk."""
    return Rate(0.02, 10_000_000)


class Costs:
    def __init__(self, bytes_per_token: float, copying: Rate) -> None:
        """`copying` outlives the backend, since the next one decides on a restore before it has copied."""
        self.bytes_per_token = max(bytes_per_token, 1)
        self.reading = Rate(0.001, 1)  # by tokens
        self.copying, self._has_copied = copying, False
        self.budget = FIRST_BUDGET

    def copied(self, seconds: float, size: int, tokens: int) -> None:
        self.copying.note(seconds, size)
        self.bytes_per_token, self._has_copied = size / tokens, True

    def to_save(self, tokens: int) -> float:
        return self.copying(tokens * self.bytes_per_token)

    def worth_saving(self, tokens: int, at_stake: int, idle: bool = False) -> bool:
        """`at_stake` is how many of the tokens would otherwise be read again."""
        seconds, doubt = self.to_save(tokens), TRIAL if idle and not self._has_copied else 1
        if tokens < MIN_TOKENS or seconds > min(MAX_SECONDS, doubt * self.reading(tokens)):
            return False
        return self.reading(at_stake) > seconds or (idle and at_stake > IDLE_SHARE * tokens)

    def worth_restoring(self, size: int, reading: float) -> bool:
        return reading > self.copying(size) + ROUND_TRIPS

    def affords(self, tokens: int, at_stake: int) -> bool:
        """A state that would mostly be lost may overdraw the budget. Others leave some for such a one."""
        return self.budget > (0 if 2 * at_stake > tokens else 2 * self.to_save(tokens))

    def worked(self, seconds: float) -> None:
        self.budget = min(self.budget + BUDGET_SHARE * seconds, MAX_BUDGET)

    def spared(self, seconds: float) -> None:
        self.budget = min(self.budget + seconds / 2, MAX_BUDGET)

    def lull(self, tokens: int) -> float:
        """How long a backend must be idle before it saves. A request that comes meanwhile has to wait."""
        return min(max(4 * self.to_save(tokens), 0.5), 20)
