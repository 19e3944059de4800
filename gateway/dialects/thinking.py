"""Reasoning control: from what a chat request asks to what its template reads."""

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json

OFF = "none"
SWITCH = "enable_thinking"
ARGUMENTS = (SWITCH, "thinking", "reasoning_effort")  # of a template, which an effort stands for
# Each effort that an API knows, and the ones to give a template for it, the best first.
_EFFORTS = {
    OFF: ("low",),  # for a template that has no switch
    "minimal": ("low", "medium"),
    "low": ("low", "medium"),
    "medium": ("medium", "high", "low"),
    "high": ("high", "medium"),
    "xhigh": ("high", "medium"),
    "max": ("high", "medium"),
}


def check_effort(body: Json) -> None:
    if (effort := body.get("reasoning_effort")) is not None and effort not in list(_EFFORTS):
        raise invalid(f"`reasoning_effort` must be one of {', '.join(_EFFORTS)}", "reasoning_effort")


def with_arguments(body: Json, traits: TemplateTraits) -> Json:
    """What the request says under `chat_template_kwargs` itself wins."""
    effort, given = body.get("reasoning_effort"), body.get("chat_template_kwargs") or {}
    on = given.get(SWITCH, None if effort is None else effort != OFF)
    if on is None:
        return body
    arguments: Json = {SWITCH: on, traits.switch or SWITCH: on}
    nearest = [each for each in _EFFORTS.get(effort or "" if on else OFF, ()) if each in traits.efforts]
    if nearest and (on or not traits.switch):
        arguments["reasoning_effort"] = nearest[0]
    return without(body, "reasoning_effort") | {"chat_template_kwargs": arguments | given}


def is_off(body: Json) -> bool:
    return (body.get("chat_template_kwargs") or {}).get(SWITCH) is False


def skipped(body: Json) -> Json:
    """A request whose answer begins after an empty thought, so that all that the model writes is content."""
    if body["messages"][-1]["role"] == "assistant":
        how = {"continue_final_message": "content", "add_generation_prompt": False}
        return body | how
    thought = {"role": "assistant", "content": "", "reasoning_content": "\n"}  # an empty one is left out
    return skipped(body | {"messages": [*body["messages"], thought]})


def is_in_grammar(grammar: str, traits: TemplateTraits) -> bool:
    """Whether a grammar closes the thought itself, and so is meant for the reasoning as well."""
    return bool(traits.thought_end) and traits.thought_end in grammar
