"""A token bucket, behind the retry budget and the rate limits."""

from dataclasses import dataclass


@dataclass(slots=True)
class Bucket:
    size: float
    per_second: float
    spent: float = 0
    at: float = 0

    def take(self, now: float) -> float:
        """Takes one token and returns 0, or returns the seconds until there is one."""
        self.spent = max(self.spent - (now - self.at) * self.per_second, 0)
        self.at = now
        if self.spent + 1 > self.size:
            return (self.spent + 1 - self.size) / self.per_second
        self.spent += 1
        return 0

    def refund(self, tokens: float) -> None:
        self.spent = max(self.spent - tokens, 0)
