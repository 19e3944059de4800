"""The models that a caller may see. Looking one up here downloads and loads nothing."""

from gateway.api.call import Call
from gateway.core.model import name_key
from gateway.core.status import ModelStatus
from gateway.fleet.base import Fleet


def offered(fleet: Fleet, call: Call) -> list[ModelStatus]:
    return [model for model in fleet.status().models if call.caller.may_use(model.name)]


def named(models: list[ModelStatus], name: str) -> ModelStatus | None:
    """On a front, one node's alias may be another's name, and then the name wins."""
    by_alias = {name_key(alias): model for model in models for alias in model.aliases}
    return (by_alias | {name_key(model.name): model for model in models}).get(name_key(name))


async def look_up(fleet: Fleet, call: Call, name: str) -> ModelStatus:
    if model := named(offered(fleet, call), name):
        return model
    # This says why not, unless it finds a model that was pulled before a restart, or waits for a node.
    found = await fleet.resolve(name, None, call.caller.may_use)
    return named(offered(fleet, call), found.name) or ModelStatus(found.name, kind=found.kind)
