"""History edits for the order of user and assistant turns."""

from itertools import groupby

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.history_edits.base import GO_ON, History, Probe, history_edit, joined, leading_system
from gateway.dialects.translation import text_part

OPENING = {"role": "user", "content": "(The conversation starts here.)"}
_SAYING = ("content", "tool_calls", "reasoning_content")


@history_edit()
def one_prefill(history: History) -> History:
    """llama-server refuses two assistant turns at the end, and opens an answer oddly after an empty one."""
    start = len(history)
    while start and history[start - 1]["role"] == "assistant":
        start -= 1
    said = [each for each in history[start:] if any(map(each.get, _SAYING))]
    return [*history[:start], joined(said)] if said else history[:start] or history


@history_edit()
def turn_after_calls(history: History) -> History:
    """llama-server would take a last turn with calls for a prefill, and drop the calls."""
    return [*history, GO_ON] if history[-1].get("tool_calls") else history


@history_edit(Probe(19, "N"))
def names_as_text(history: History) -> History:
    """Not an assistant's name: the model would learn to open its answers with it."""

    def named(message: Json) -> Json:
        if message["role"] in ("assistant", "tool") or not message["name"]:
            return message
        label, said = f"{message['name']}: ", message.get("content") or ""
        content = label + said if isinstance(said, str) else [text_part(label), *said]
        return without(message, "name") | {"content": content}

    return [named(each) if "name" in each else each for each in history]


@history_edit(Probe(2, "UAAU"))
def assistants_merged(history: History) -> History:
    return _merged(history, "assistant")


@history_edit(Probe(1, "UUAU"))
def users_merged(history: History) -> History:
    return _merged(history, "user")


@history_edit(Probe(4, "SAU AU"), Probe(17, "SCT S"))
def opening_user_turn(history: History) -> History:
    start = leading_system(history)
    if start < len(history) and history[start]["role"] == "user":
        return history
    return [*history[:start], OPENING, *history[start:]]


@history_edit(Probe(16, "SCT S"))
def missing_user_turn(history: History) -> History:
    """Also once a user has spoken, if a tool's result before that shows that an earlier turn had none."""
    first = next((each["role"] for each in history if each["role"] in ("user", "tool")), None)
    return history if first == "user" else opening_user_turn.apply(history)


def _merged(history: History, role: str) -> History:
    runs = groupby(history, lambda message: message["role"] == role)
    return [each for alike, run in runs for each in ([joined(list(run))] if alike else run)]
