"""Restates a Messages request as a chat request."""

from gateway.core.edits import without, without_nulls
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import built_in_tools, constraints
from gateway.dialects.anthropic import history
from gateway.dialects.anthropic.reply import MessageReply
from gateway.dialects.fields import objects, one_of, optional, placed, required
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
    tools, names = offer.offered()
    body = {"max_tokens": DEFAULT_LIMIT} | without(request, *_TRANSLATED, *_NOT_IN_A_MESSAGE, *_NOT_DONE)
    body |= {"messages": history.messages(request, left_out)} | tools | choice | _reasoning(request, config)
    # `message_start` gives the prompt's tokens, which chat gives that early only among the timings.
    body |= {"stream_options": {"include_usage": True}, "timings_per_token": request.get("stream") is True}
    formats = {"output_config.format": config.get("format"), "output_format": request.get("output_format")}
    body, of_format = constraints.with_format(body, formats)
    reply = MessageReply(one_call=choice.get("parallel_tool_calls") is False)
    names |= of_format | {"reasoning_effort": "output_config.effort"}
    return Translation(body, names, offer.dropped, left_out, reply)


def _output_config(request: Json) -> Json:
    """A system message may change the effort."""
    changes = (optional(each, "output_config", dict, "messages[]") for each in objects(request, "messages"))
    efforts = [each["effort"] for each in changes if each and each.get("effort")]
    return (optional(request, "output_config", dict) or {}) | ({"effort": efforts[-1]} if efforts else {})


def _offer(request: Json) -> ChatTools:
    """A tool with `defer_loading` is offered at once, since adding it later would change the prefix."""
    offer = ChatTools()
    for param, tool in placed(request, "tools"):
        _add(offer, tool, param)
    for param, block in history.tool_changes(request):
        tool = required(block, "tool", dict, param)
        if tool.get("type") == "tool_definition":
            _add(offer, required(tool, "definition", dict, f"{param}.tool"), f"{param}.tool.definition")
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
    name = required(tool, "name", str, param)
    about = described(about, "Examples of its input", tool.get("input_examples"))
    return offer.add(name, about, schema, f"{param}.input_schema", tool.get("strict") is True)


def _tool_choice(request: Json) -> Json:
    if not (choice := optional(request, "tool_choice", dict)):
        return {}
    fields: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if (mode := one_of(choice, "type", ("auto", "any", "tool", "none"), "tool_choice")) != "tool":
        return fields | {"tool_choice": "required" if mode == "any" else mode}
    function = {"name": required(choice, "name", str, "tool_choice")}
    return fields | {"tool_choice": {"type": "function", "function": function}}


def _reasoning(request: Json, config: Json) -> Json:
    thinking = optional(request, "thinking", dict) or {}
    budget = optional(thinking, "budget_tokens", int, "thinking")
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
