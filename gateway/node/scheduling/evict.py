"""Decides whether a replica can start, and which models must go first."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gateway.config.units import format_size
from gateway.core.status import State
from gateway.node.scheduling.entities import Deployment, Replica, reserved
from gateway.placement.place import Shares, charged, choose, fits, on_gpus


def find_room(
    target: Deployment, staying: Sequence[Replica], usable: Mapping[str, int], max_loaded: int | None
) -> Shares | None:
    """Where a replica of `target` goes if `staying` hold their memory, or None."""
    if not target.layouts:
        return {}
    others = {replica.deployment for replica in staying if replica.shares} - {target}
    if max_loaded is not None and len(others) >= max_loaded:
        return None
    free, lacked = free_beside(staying, usable), target.lacked
    rivals = [each for each in staying if each.deployment in others and not each.deployment.plan.pinned]
    for name in {name for each in rivals for name in each.shares} & free.keys():
        free[name] -= target.plan.headroom.get(name, 0)
    fitting = [
        layout
        for layout in target.layouts
        if fits(layout, free, target.plan.unified)
        and (not lacked or any(free[name] > lacked.get(name, 0) for name in on_gpus(layout)))
    ]
    siblings = Counter(name for replica in target.replicas for name in replica.shares)
    return choose(fitting, free, siblings, target.plan.home)


def free_beside(staying: Sequence[Replica], usable: Mapping[str, int]) -> Shares:
    taken = reserved(list(staying))
    return {name: size - taken[name] for name, size in usable.items()}


def choose_victims(
    target: Deployment,
    replicas: Sequence[Replica],
    evictable: Sequence[Deployment],
    usable: Mapping[str, int],
    max_loaded: int | None,
) -> list[Deployment]:
    """The models to unload for `target`: idle before busy, least recently used first, and no more than help.

    Empty if those already leaving make enough room, or if evicting all of `evictable` would not.
    """
    alive = [replica for replica in replicas if replica.state in (State.STARTING, State.READY)]

    def has_room(without: Sequence[Deployment]) -> bool:
        staying = [replica for replica in alive if replica.deployment not in without]
        return find_room(target, staying, usable, max_loaded) is not None

    victims = sorted(evictable, key=lambda deployment: (not deployment.idle, deployment.used_at))
    if not has_room(victims):
        return []
    for spared in reversed(victims.copy()):
        if has_room(rest := [victim for victim in victims if victim is not spared]):
            victims = rest
    return victims


def why_no_room(target: Deployment, pinned: Sequence[Replica], usable: Mapping[str, int]) -> str:
    """Completes "the model ...", for one that no eviction would help."""
    holders = ", ".join(sorted({replica.deployment.plan.name for replica in pinned if replica.shares}))
    if holders and find_room(target, pinned, usable, None) is not None:
        return f"cannot load while pinned models ({holders}) fill `max_loaded`. Raise that, or pin fewer"
    free, need = free_beside(pinned, usable), charged(target.layouts[0], target.plan.unified)
    short = [name for name in need if need[name] > free.get(name, 0)] or list(need)
    room = " and ".join(f"{format_size(max(free.get(name, 0), 0))} on {name}" for name in short)
    company = f"beside the pinned models ({holders})" if holders else "with nothing else loaded"
    needed = format_size(sum(need[name] for name in short))
    return f"needs about {needed}, but {company} there is only {room}. {target.plan.advice}"
