"""Restates a Messages request as a chat request."""

from gateway.core.edits import without, without_nulls
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import built_in_tools, constraints
from gateway.dialects.anthropic import history
from gateway.dialects.anthropic.reply import MessageReply
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.translation import ChatTools, Translation, described

DEFAULT_LIMIT = 4096  # as llama-server has it; Anthropic demands one
# Any other field is passed on, so llama-server's samplers and `grammar` work here too.
_TRANSLATED = ("system", "tools", "tool_choice", "thinking", "output_config", "output_format")
_NOT_IN_A_MESSAGE = ("n", "n_cmpl", "logprobs", "top_logprobs")
# What Anthropic's own servers would do with the conversation.
_NOT_DONE = frozenset({"context_management", "mcp_servers", "container"})
# A template may know efforts and no budget. These are the least budgets that stand for each.
_BUDGETS = ((16_384, "high"), (4096, "medium"), (0, "low"))


def translate(request: Json) -> Translation:
    request = without_nulls(request)
    if "compaction" in request:
        raise invalid("`compaction` is not offered; ask the model for a summary instead", "compaction")
    config, left_out = _output_config(request), {key for key in _NOT_DONE if request.get(key)}
    offer, choice = _offer(request), _tool_choice(request)
    body = without(request, *_TRANSLATED, *_NOT_IN_A_MESSAGE, *_NOT_DONE)
    body = body | {"messages": history.messages(request, left_out)}
    body = {"max_tokens": DEFAULT_LIMIT} | body
    body |= {"tools": offer.functions} if offer.functions else {}
    body |= choice | _reasoning(request, config)
    # `message_start` gives the prompt's tokens, which chat gives that early only among the timings.
    body |= {"stream_options": {"include_usage": True}, "timings_per_token": request.get("stream") is True}
    formats = {"output_config.format": config.get("format"), "output_format": request.get("output_format")}
    body, names = constraints.with_format(body, formats)
    reply = MessageReply(one_call=choice.get("parallel_tool_calls") is False)
    names = offer.names | names | {"reasoning_effort": "output_config.effort"}
    return Translation(body, names, offer.dropped, left_out, reply)


def _output_config(request: Json) -> Json:
    """A system message may change the effort."""
    changes = (
        optional(each, "output_config", dict, "messages[].output_config")
        for each in objects(request, "messages")
    )
    efforts = [each["effort"] for each in changes if each and each.get("effort")]
    return (optional(request, "output_config", dict) or {}) | ({"effort": efforts[-1]} if efforts else {})


def _offer(request: Json) -> ChatTools:
    """A tool with `defer_loading` is offered at once, since adding it later would change the prefix."""
    offer = ChatTools()
    for at, tool in enumerate(objects(request, "tools")):
        _add(offer, tool, f"tools[{at}]")
    for param, block in history.tool_changes(request):
        tool = required(block, "tool", dict, f"{param}.tool")
        if tool.get("type") == "tool_definition":
            param += ".tool.definition"
            _add(offer, required(tool, "definition", dict, param), param)
        elif tool.get("type") != "tool_reference":
            offer.drop(tool)
        elif block["type"] == "tool_removal":
            offer.withdrawn.add(str(tool.get("name")))
        else:
            offer.withdrawn.discard(str(tool.get("name")))
    return offer


def _add(offer: ChatTools, tool: Json, param: str) -> None:
    if tool.get("type") in (None, "custom"):
        about, schema = tool.get("description"), tool.get("input_schema")
    elif known := built_in_tools.ANTHROPIC.get(str(tool["type"]).rpartition("_")[0]):
        about, schema = known["description"], known["parameters"]
    else:
        return offer.drop(tool)
    name = required(tool, "name", str, f"{param}.name")
    about = described(about, "Examples of its input", tool.get("input_examples"))
    return offer.add(name, about, schema, f"{param}.input_schema", tool.get("strict") is True)


def _tool_choice(request: Json) -> Json:
    if not (choice := optional(request, "tool_choice", dict)):
        return {}
    fields: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    match choice.get("type"):
        case "auto" | "none" as mode:
            return fields | {"tool_choice": mode}
        case "any":
            return fields | {"tool_choice": "required"}
        case "tool":
            function = {"name": required(choice, "name", str, "tool_choice.name")}
            return fields | {"tool_choice": {"type": "function", "function": function}}
    raise invalid("`tool_choice.type` must be auto, any, tool or none", "tool_choice.type")


def _reasoning(request: Json, config: Json) -> Json:
    thinking = optional(request, "thinking", dict) or {}
    budget = optional(thinking, "budget_tokens", int, "thinking.budget_tokens")
    if thinking.get("type") == "disabled":
        return {"reasoning_effort": "none"}
    fields: Json = {}
    if thinking.get("type"):
        given = optional(request, "chat_template_kwargs", dict) or {}
        fields["chat_template_kwargs"] = {"enable_thinking": True} | given
    if budget is not None and budget >= 0:
        fields["thinking_budget_tokens"] = budget
        fields["reasoning_effort"] = next(effort for least, effort in _BUDGETS if budget >= least)
    return fields | ({"reasoning_effort": config["effort"]} if config.get("effort") else {})
