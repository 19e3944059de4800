"""What a caller who is no admin may see of the status, the metrics and errors.

That is its own models, slots, tokens and refusals. It is never another key's name, a node's address, a path,
or a backend's output.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gateway.accounts.access import Caller
from gateway.core.status import FleetStatus, ModelStatus
from gateway.core.types import Json
from gateway.telemetry.journal import OF_BACKENDS
from gateway.telemetry.metrics import Snapshot

FOR_ADMINS = "an admin can see why"
_OF_A_LOAD = re.compile(r"(model '.*?' (?:failed to load|is unavailable)): .*", re.DOTALL)
_URL = re.compile(r"https?://[^\s,;]*[^\s,;:.]")


def visible_message(caller: Caller, message: str) -> str:
    """Of an error of the gateway's or a backend's."""
    if caller.admin:
        return message
    return _URL.sub("[address]", _OF_A_LOAD.sub(rf"\1; {FOR_ADMINS}", message))


def visible_status(caller: Caller, status: FleetStatus) -> FleetStatus:
    if caller.admin:
        return status
    models = tuple(_model(caller, each) for each in status.models if caller.may_use(each.name))
    nodes = tuple(replace(each, url=f"node {number}") for number, each in enumerate(status.nodes, 1))
    return FleetStatus(status.role, status.ready, models, status.devices, nodes)


def visible_events(caller: Caller, events: Iterable[Json]) -> Iterator[Json]:
    for event in map(dict, events):
        if event.pop("identity") == caller.identity or caller.admin:
            yield event | {"message": visible_message(caller, event["message"])}
        elif event["topic"] in OF_BACKENDS and caller.may_use(event["model"]):
            yield event | {"message": FOR_ADMINS, "node": None}


def visible_metrics(caller: Caller, snapshot: Snapshot) -> Snapshot:
    """A key that may use no model is for Prometheus, and sees all. This changes the snapshot."""

    def shows(labels: dict[str, str]) -> bool:
        model = labels.get("model")
        return labels.get("key", caller.name) == caller.name and (not model or caller.may_use(model))

    for family in () if caller.admin or caller.models == frozenset() else snapshot.families:
        family.samples = [each for each in family.samples if shows(each.labels)]
    return snapshot


def _model(caller: Caller, model: ModelStatus) -> ModelStatus:
    own = (caller.name, caller.identity)  # a node knows a front's keys by the second
    replicas = tuple(
        replace(
            each,
            id=f"{model.name}/{number}",
            holders={key: slots for key, slots in each.holders.items() if key in own},
        )
        for number, each in enumerate(model.replicas)
    )
    return replace(
        model,
        replicas=replicas,
        error=model.error and f"model '{model.name}' failed to load; {FOR_ADMINS}",
        change_error=model.change_error and FOR_ADMINS,
        progress=model.progress and replace(model.progress, label=""),
        fallback=tuple(filter(caller.may_use, model.fallback)),
        engine=None,
    )
