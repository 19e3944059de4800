"""How Responses and Messages refer to stored turns."""

from collections.abc import Awaitable, Callable
from functools import partial

from gateway.api.stored.turns import OwnTurns
from gateway.core.edits import without
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.fields import objects, one_of, optional, required
from gateway.dialects.responses import history

Keep = Callable[[Json], Awaitable[bool]]  # stores the response to a request
_OF_A_THREAD = ("system", "tools")  # they hold until a later turn has others


async def whole_input(turns: OwnTurns, request: Json) -> tuple[Json, Keep | None]:
    """A Responses request with its whole conversation in `input`."""
    previous = optional(request, "previous_response_id", str) or None
    if (chain := await turns.chain(previous, "resp_")) is None:
        message = f"Previous response with id '{previous!s:.80}' not found."
        if await turns.response(str(previous)):
            message += " An earlier turn of its conversation has been deleted, or has expired."
        raise GatewayError(Code.PREVIOUS_RESPONSE_NOT_FOUND, message, param="previous_response_id")
    new = [await _item(turns, each) if _is_reference(each) else each for each in history.items(request)]
    earlier = [item for given, response in chain for item in (*given["input"], *response["output"])]
    keep = partial(turns.keep, previous, {"input": new})
    return request | {"input": earlier + new}, None if optional(request, "store", bool) is False else keep


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (len(item) == 1 and "id" in item)


async def _item(turns: OwnTurns, reference: Json) -> Json:
    """An item's id holds that of its response."""
    name = required(reference, "id", str, "input[]")
    response = await turns.response(f"resp_{name.partition('_')[2][:32]}") or {"output": []}
    if found := next((item for item in response["output"] if item["id"] == name), None):
        return dict(found)
    raise GatewayError(Code.RESPONSE_NOT_FOUND, f"Item with id '{name:.80}' not found.", param="input")


async def whole_messages(turns: OwnTurns, request: Json) -> tuple[Json, Keep | None]:
    """A Messages request with its whole thread in `messages`."""
    if (thread := optional(request, "thread", dict)) is None:
        return request, None
    continues = one_of(thread, "type", ("create", "continue"), "thread") == "continue"
    previous = required(thread, "previous_message_id", str, "thread") if continues else None
    if previous == "" or (chain := await turns.chain(previous, "msg_")) is None:
        gone = "`thread.previous_message_id` was not found; create the thread anew"
        raise GatewayError(Code.RESPONSE_NOT_FOUND, gone, param="thread.previous_message_id")
    held, earlier = dict[str, object](), []
    for given, message in chain:
        held |= given["settings"]
        earlier += [*given["messages"], {"role": "assistant", "content": message["content"]}]
    changed = {key: request[key] for key in _OF_A_THREAD if request.get(key) not in (None, held.get(key))}
    new = objects(request, "messages")
    whole = without(request, "thread") | held | changed | {"messages": earlier + new}
    return whole, partial(turns.keep, previous, {"messages": new, "settings": changed})
