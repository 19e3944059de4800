"""Restates a Responses request as a chat request."""

from gateway.core.edits import without, without_nulls
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import constraints
from gateway.dialects.fields import optional
from gateway.dialects.responses import history
from gateway.dialects.responses.reply import ResponseReply
from gateway.dialects.responses.tools import RequestTools
from gateway.dialects.translation import Translation

_REFUSED = {
    "conversation": "use `previous_response_id`, or send the whole conversation in `input`",
    "prompt": "the gateway stores no prompts; send `instructions`",
    "background": "wait for the response, or stream it",
}
# Any other field is passed on, so llama-server's samplers and `grammar` work here too.
_TRANSLATED = ("input", "instructions", "tools", "tool_choice", "text", "reasoning", "max_output_tokens")
_OF_THE_RESPONSE = ("store", "previous_response_id", "context_management")
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}


def translate(request: Json) -> Translation:
    request = _updated(without_nulls(request))
    for param, reason in _REFUSED.items():
        if request.get(param):
            raise invalid(f"`{param}` cannot be used: {reason}", param)
    if request.get("n", 1) != 1 or request.get("n_cmpl", 1) != 1:
        raise invalid("a response has one answer; for `n`, use /v1/chat/completions", "n")
    toolbox, left_out = RequestTools(request), {key for key in ["context_management"] if request.get(key)}
    tools, names = toolbox.offer.offered()
    body = without(request, *_TRANSLATED, "logprobs", "top_logprobs", *_OF_THE_RESPONSE) | tools
    body |= {"messages": history.messages(request, left_out), "stream_options": {"include_usage": True}}
    body |= {"tool_choice": toolbox.choice(request["tool_choice"])} if request.get("tool_choice") else {}
    body |= {"max_tokens": request["max_output_tokens"]} if "max_output_tokens" in request else {}
    if effort := (optional(request, "reasoning", dict) or {}).get("effort"):
        body |= {"reasoning_effort": effort}
    text = optional(request, "text", dict) or {}
    body, of_format = constraints.with_format(body, {"text.format": text.get("format")})
    reply = ResponseReply(toolbox.by_function, _echo(request, body, toolbox))
    return Translation(body, _NAMES | names | of_format, toolbox.offer.dropped, left_out, reply)


def _updated(request: Json) -> Json:
    """With the settings that its `configuration_update` items leave in force."""
    updates = [item for item in history.items(request) if item.get("type") == "configuration_update"]
    for key, name in (("reasoning", "effort"), ("text", "format")):
        values = [(optional(item, key, dict, "input[]") or {}).get(name) for item in updates]
        request = request | ({key: {name: last}} if (last := next(filter(None, values[::-1]), None)) else {})
    return request


def _echo(request: Json, body: Json, toolbox: RequestTools) -> Json:
    """What a response repeats of its request. Its tools are those that the model may call."""
    choice, tools = body.get("tool_choice", "auto"), toolbox.by_function
    tools = {name: tool for name, tool in tools.items() if name not in toolbox.offer.withdrawn}
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
        names = {each["function"]["name"] for each in allowed["tools"]}
        choice, tools = allowed["mode"], {name: tool for name, tool in tools.items() if name in names}
    return {
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "previous_response_id": request.get("previous_response_id"),
        "store": request.get("store") is not False,
        "metadata": request.get("metadata"),
        "tool_choice": choice,
        "tools": [tool.given for tool in tools.values()],
    }
