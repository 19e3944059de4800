"""Divides memory between models, so that all that could be resident together at their smallest are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

MAX_CLAIMS = 10  # every subset is tried


@dataclass(frozen=True, slots=True)
class Claim:
    """The memory that a model needs at its shortest context, and could use at its longest."""

    name: str
    least: int  # bytes of one replica
    most: int
    devices: tuple[str, ...]  # that it may use
    replicas: int = 1
    pinned: bool = False


@dataclass(frozen=True, slots=True)
class Portion:
    """The memory that a model is allotted."""

    size: int  # bytes for one replica
    home: tuple[str, ...]  # where its replicas lie in the largest company


_Seat = tuple[Claim, dict[str, float]]  # a replica, and the part of it that each device holds


def allot(
    claims: Sequence[Claim], room: Mapping[str, int], overhead: Mapping[str, int], max_loaded: int | None
) -> dict[str, Portion]:
    """Leaves out a model that never has company. Each process also costs its device's `overhead`."""
    pinned = [claim for claim in claims if claim.pinned]
    others = [claim for claim in claims if not claim.pinned]
    portions: dict[str, Portion] = {}
    crowded = False
    for count in range(min(len(others), (max_loaded or len(claims)) - len(pinned)) + 1):
        for company in combinations(others, count):
            free = dict(room)
            seats = _seat([*pinned, *company], free, overhead)
            crowded |= seats is None and count == 1
            for name, portion in _divide(seats, free).items() if seats and len(seats) > 1 else ():
                portions[name] = Portion(min(portion.size, portions.get(name, portion).size), portion.home)
    for claim in pinned if crowded else ():  # all that it takes, some other model must do without
        portions[claim.name] = Portion(claim.least, portions.get(claim.name, Portion(0, ())).home)
    return portions


def _seat(company: list[Claim], free: dict[str, int], overhead: Mapping[str, int]) -> list[_Seat] | None:
    """Takes from `free`, for the largest first. None unless each model gets at least one replica."""
    seats: list[_Seat] = []
    ordered = sorted(company, key=lambda claim: (not claim.pinned, -claim.least))
    for index in range(max((claim.replicas for claim in company), default=0)):
        for claim in (each for each in ordered if index < each.replicas):
            left = {name: max(free[name] - overhead[name], 0) for name in claim.devices}
            ranked = sorted(left, key=lambda name: -left[name])
            enough = (ranked[:n] for n in range(1, len(ranked) + 1))
            chosen = next((names for names in enough if sum(map(left.__getitem__, names)) > claim.least), [])
            if not chosen and not index:
                return None
            parts = {name: left[name] / sum(map(left.__getitem__, chosen)) for name in chosen}
            for name, part in parts.items():
                free[name] -= int(claim.least * part) + overhead[name]
            seats += [(claim, parts)] if parts else []
    return seats


def _divide(seats: list[_Seat], free: Mapping[str, int]) -> dict[str, Portion]:
    """On each device, every replica gets the same fraction of what more it could use."""
    wanted: Counter[str] = Counter()
    for claim, parts in seats:
        wanted.update({name: int((claim.most - claim.least) * part) + 1 for name, part in parts.items()})
    portions: dict[str, Portion] = {}
    for claim, parts in seats:
        fraction = min(free[name] / wanted[name] for name in parts)
        size = claim.least + int(fraction * (claim.most - claim.least))
        before = portions.get(claim.name, Portion(size, ()))
        portions[claim.name] = Portion(min(size, before.size), tuple(dict.fromkeys([*before.home, *parts])))
    return portions
