"""Whether saving or restoring a state pays, by what reading and copying have been seen to take."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.promptcache.folder import StateLabel

MIN_TOKENS = 256  # of a state on disk, and of one that is kept in memory whatever that takes
LEAST_TOKENS = 32  # of any state
NOTICED = 1 / 16  # the share of a conversation that is not worth a copy
MAX_SECONDS = 15  # for which one save may hold a backend's main loop
ROUND_TRIPS = 0.01  # seconds that a restore takes beside the copying
IDLE_SHARE = 0.03  # an idle backend saves a state that has grown by this much, whatever that takes
TRIAL = 4  # a backend's first idle save is tried even if it is thought this many times slower than reading
# Saves that requests wait for may take this share of the time that the backend works, and half of the time
# that restores have spared it.
BUDGET_SHARE, FIRST_BUDGET, MAX_BUDGET = 0.015, 0.25, 30


@dataclass(slots=True)
class Rate:
    """The measured time that a token or a byte takes. Large samples count for more, and old ones fade."""

    seconds: float
    units: float

    def __call__(self, units: float) -> float:
        return units * self.seconds / self.units

    def note(self, seconds: float, units: float) -> None:
        if seconds > 0 and units > 0:
            self.seconds, self.units = self.seconds * 0.8 + seconds, self.units * 0.8 + units


def guess_copying() -> Rate:
    """By bytes."""
    return Rate(0.02, 10_000_000)


class CostModel:
    def __init__(self, bytes_per_token: float, copying: Mapping[str, Rate]) -> None:
        """`copying` has the rate of each tier."""
        self.bytes_per_token = max(bytes_per_token, 1)
        self.reading = Rate(0.001, 1)  # by tokens
        self._copying, self._has_copied = copying, False
        self.budget = FIRST_BUDGET

    def copied(self, tier: str, seconds: float, size: int, tokens: int) -> None:
        self._copying[tier].note(seconds, size)
        self.bytes_per_token = size / tokens
        self._has_copied |= tier == "disk"

    def to_save(self, tokens: int, tier: str = "disk") -> float:
        return self._copying[tier](tokens * self.bytes_per_token)

    def worth_saving(self, tokens: int, at_stake: int, idle: bool = False) -> bool:
        """To the disk. `at_stake` is how many of the tokens would otherwise be read again."""
        seconds, doubt = self.to_save(tokens), TRIAL if idle and not self._has_copied else 1
        if tokens < MIN_TOKENS or seconds > min(MAX_SECONDS, doubt * self.reading(tokens)):
            return False
        return self.reading(at_stake) > seconds or (idle and at_stake > IDLE_SHARE * tokens)

    def pays_to_displace(self, tier: str, tokens: int, at_stake: int, went_on: bool = False) -> bool:
        """Whether a request should wait for a state to be saved, whose slot it takes.

        If it `went_on` from an earlier turn, it is a conversation, not one question after a long opening.
        """
        mostly_lost, seconds = 2 * at_stake > tokens, self.to_save(tokens, tier)
        # One that would mostly be lost may overdraw the budget. Others leave some for such a one.
        affordable = self.budget > (0 if mostly_lost else 2 * seconds)
        if tier == "disk":
            return affordable and self.worth_saving(tokens, at_stake)
        if not mostly_lost:
            if went_on and self.reading(at_stake) > 2 * seconds:
                return True
            return (affordable or went_on) and at_stake >= max(LEAST_TOKENS, NOTICED * tokens)
        return tokens >= MIN_TOKENS or (tokens >= LEAST_TOKENS and self.reading(at_stake) > 4 * ROUND_TRIPS)

    def displaced(self, tier: str, tokens: int, at_stake: int) -> None:
        """The server itself would have copied to memory a state that was mostly lost, so that is free."""
        if tier == "disk" or 2 * at_stake <= tokens:
            self.budget -= self.to_save(tokens, tier)

    def pays_to_restore(self, tier: str, label: StateLabel, tokens: int) -> bool:
        """If so many more tokens are then reused. A copy from memory is quick, whatever was guessed."""
        if tier == "memory" and tokens > NOTICED * label.content.tokens:
            return True
        return tokens * label.token_seconds > self._copying[tier](label.size) + ROUND_TRIPS

    def worked(self, seconds: float) -> None:
        self.budget = min(self.budget + BUDGET_SHARE * seconds, MAX_BUDGET)

    def spared(self, seconds: float) -> None:
        self.budget = min(self.budget + seconds / 2, MAX_BUDGET)

    def lull(self, tokens: int) -> float:
        """How long a backend must be idle before it saves. A request that comes meanwhile has to wait."""
        return min(max(4 * self.to_save(tokens), 0.5), 20)
