"""Which of a model's layouts a new replica takes."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set

HOST = "CPU"

Shares = dict[str, int]  # bytes, by device


def on_gpus(shares: Mapping[str, int]) -> Shares:
    return {name: size for name, size in shares.items() if name != HOST}


def charged(shares: Mapping[str, int], unified: Set[str]) -> Counter[str]:
    """What `shares` take from each device's budget: a GPU with unified memory takes from the host's too."""
    total = Counter(shares)
    for name in unified & shares.keys():
        total[HOST] += shares[name]
    return total


def fits(shares: Mapping[str, int], free: Mapping[str, int], unified: Set[str]) -> bool:
    return all(size <= free.get(name, 0) for name, size in charged(shares, unified).items() if size)


def choose(
    fitting: Sequence[Shares], free: Mapping[str, int], siblings: Mapping[str, int], home: Sequence[str]
) -> Shares | None:
    """Away from the model's other replicas, then where it was meant to be, then where the most is free."""

    def rank(layout: Shares) -> tuple[int, bool, int]:
        gpus = on_gpus(layout)
        crowd = sum(siblings.get(name, 0) for name in gpus)
        return crowd, gpus.keys().isdisjoint(home), -sum(free[name] for name in gpus)

    return min(fitting, key=rank, default=None)
