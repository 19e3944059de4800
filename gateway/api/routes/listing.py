"""The models that a caller may see. Looking one up here downloads and loads nothing."""

from gateway.api.door.call import Call
from gateway.core.status import ModelStatus
from gateway.fleet.base import Fleet


def offered(fleet: Fleet, call: Call) -> list[ModelStatus]:
    return [model for model in fleet.status().models if call.caller.may_use(model.name)]


def named(fleet: Fleet, call: Call, name: str) -> ModelStatus | None:
    """The model that a request for this name would reach, if the caller may use it."""
    models, found = offered(fleet, call), fleet.names().find(name)
    return next((model for model in models if model.name == found), None)


async def look_up(fleet: Fleet, call: Call, name: str) -> ModelStatus:
    if model := named(fleet, call, name):
        return model
    # This says why not, unless it waits for a node that has it.
    found = await fleet.resolve(name, None, call.caller.may_use)
    return named(fleet, call, found.name) or ModelStatus(found.name, kind=found.kind)
