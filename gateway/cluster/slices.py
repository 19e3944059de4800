"""Reads the nodes out of a Service's EndpointSlices."""

from collections.abc import Iterable, Iterator

from gateway.core.status import State
from gateway.core.types import Json

# While an endpoint moves it is in two slices, and the one that says less may be the stale one.
_PRECEDENCE = (State.STARTING, State.READY, State.DRAINING)


def nodes_in(slices: Iterable[Json], port: str, scheme: str = "http") -> dict[str, State]:
    """The state of each node, by URL. `port` is the name or the number of a port in the slices."""
    nodes: dict[str, State] = {}
    families: dict[str, str] = {}  # by pod
    # A dual-stack Service lists each pod twice; IPv4 sorts first, so every front takes the same one.
    for each in sorted(slices, key=lambda each: each["addressType"]):
        for pod, address, state in _endpoints(each, port):
            url = f"{scheme}://{address}"
            if families.setdefault(pod, each["addressType"]) == each["addressType"]:
                nodes[url] = max(state, nodes.get(url, state), key=_PRECEDENCE.index)
    return nodes


def _endpoints(slice_: Json, port: str) -> Iterator[tuple[str, str, State]]:
    ports = (each for each in slice_.get("ports") or () if port in (each.get("name"), str(each.get("port"))))
    number = next((each.get("port") for each in ports), None)
    for endpoint in (slice_.get("endpoints") or ()) if number else ():
        address = endpoint["addresses"][0]  # the API gives the others no meaning
        address = f"[{address}]:{number}" if ":" in address else f"{address}:{number}"
        pod = (endpoint.get("targetRef") or {}).get("uid") or address
        yield pod, address, _state(endpoint.get("conditions") or {})


def _state(conditions: Json) -> State:
    """An absent condition counts as true. `publishNotReadyAddresses` forces `ready`, but not `serving`."""
    if conditions.get("terminating"):
        return State.DRAINING
    unready = conditions.get("ready") is False or conditions.get("serving") is False
    return State.STARTING if unready else State.READY
