"""Decides whether a replica can start, and which models must go first."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gateway.core.status import State
from gateway.policy.entities import Deployment, Replica, reserved
from gateway.policy.place import Shares, place


def find_room(
    target: Deployment, staying: Sequence[Replica], usable: Mapping[str, int], max_loaded: int | None
) -> Shares | None:
    """Where a replica of `target` goes if `staying` hold their memory, or None."""
    if not target.plan.devices:
        return {}
    others = {replica.deployment for replica in staying if replica.shares} - {target}
    if max_loaded is not None and len(others) >= max_loaded:
        return None
    taken = reserved(list(staying))
    devices = target.plan.devices
    siblings = Counter(name for replica in target.replicas for name in replica.shares)
    # Splitting is slower than one device, so it is only for a model that fits none.
    split = target.need > max(usable.get(name, 0) for name in devices)
    return place(target.need, {name: usable.get(name, 0) - taken[name] for name in devices}, siblings, split)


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

    def fits(without: Sequence[Deployment]) -> bool:
        staying = [replica for replica in alive if replica.deployment not in without]
        return find_room(target, staying, usable, max_loaded) is not None

    victims = sorted(evictable, key=lambda deployment: (not deployment.idle, deployment.used_at))
    if not fits(victims):
        return []
    for spared in reversed(victims.copy()):
        if fits(rest := [victim for victim in victims if victim is not spared]):
            victims = rest
    return victims
