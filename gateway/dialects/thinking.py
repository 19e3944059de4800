"""Reasoning control: from what a chat request asks to what its template reads."""

from gateway.core.edits import without
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json
from gateway.dialects.fields import one_of

OFF = "none"
SWITCH = "enable_thinking"
ARGUMENTS = (SWITCH, "thinking", "reasoning_effort")  # of a template, which an effort stands for
EFFORTS = (OFF, "minimal", "low", "medium", "high", "xhigh", "max")  # all that an API knows, in order


def check_effort(body: Json) -> None:
    one_of(body, "reasoning_effort", EFFORTS, default=OFF)


def with_arguments(body: Json, traits: TemplateTraits) -> Json:
    """What the request says under `chat_template_kwargs` itself wins."""
    effort, given = body.get("reasoning_effort"), body.get("chat_template_kwargs") or {}
    on = given.get(SWITCH, None if effort is None else effort != OFF)
    if on is None:
        return body
    arguments: Json = {SWITCH: on, traits.switch or SWITCH: on}
    known = [each for each in traits.efforts if each != OFF or not on]
    if known and (effort not in (None, OFF) if on else not traits.switch):
        arguments["reasoning_effort"] = _nearest(str(effort) if on else OFF, known)
    return without(body, "reasoning_effort") | {"chat_template_kwargs": arguments | given}


def _nearest(effort: str, known: list[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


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
