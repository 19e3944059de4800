"""Changes to a history that let a chat template render all of it. Each takes messages and gives messages.

Each leaves text where it is, and decides by what comes before. So the prompt of one turn stays a prefix of
the next, and the backend's cache holds.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from itertools import groupby, pairwise

import orjson

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.conversation import PARAGRAPH, SYSTEM_ROLES, media_of, text_of
from gateway.dialects.translation import text_part

History = list[Json]
OPENING = {"role": "user", "content": "(The conversation starts here.)"}
GO_ON = {"role": "user", "content": "(Go on.)"}
SILENCE = {"role": "assistant", "content": ""}
UNSEEN_IMAGE = "[An image was returned here, but this model cannot see images.]"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def tool_images_as_notes(history: History) -> History:
    """A refusal would end an agent's conversation for good, since every later turn holds the image."""

    def noted(message: Json) -> Json:
        texts = (part["text"] if part.get("type") == "text" else UNSEEN_IMAGE for part in message["content"])
        return message | {"content": "\n".join(texts)}

    return [noted(each) if each["role"] == "tool" and media_of(each) else each for each in history]


def one_prefill(history: History) -> History:
    """llama-server refuses two assistant turns at the end, and opens an answer oddly after an empty one."""
    start = len(history)
    while start and history[start - 1]["role"] == "assistant":
        start -= 1
    said = [
        each for each in history[start:] if any(map(each.get, ("content", "tool_calls", "reasoning_content")))
    ]
    return [*history[:start], _joined(said)] if said else history[:start] or history


def turn_after_calls(history: History) -> History:
    """llama-server would take a last turn with calls for a prefill, and drop the calls."""
    return [*history, GO_ON] if history[-1].get("tool_calls") else history


def developer_as_system(history: History) -> History:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in history]


def calls_as_text(history: History) -> History:
    def as_text(message: Json) -> Json:
        if message["role"] == "tool":
            return _result_as_user(message)
        if not (calls := message.get("tool_calls")):
            return message
        spelt = [
            {"content": f"[Called {each['function'].get('name')} with {_arguments(each)}]"} for each in calls
        ]
        return _joined([without(message, "tool_calls"), *spelt])

    return list(map(as_text, history))


def stray_results_as_text(history: History) -> History:
    """A result whose call is gone, as after a compaction."""
    repaired, answering = [], False
    for message in history:
        if message["role"] == "tool":
            message = message if answering else _result_as_user(message)
        elif message["role"] not in SYSTEM_ROLES:
            answering = bool(message.get("tool_calls"))
        repaired.append(message)
    return repaired


def short_tool_ids(history: History) -> History:
    def short(given: object) -> str:
        text = str(given)
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    def shortened(message: Json) -> Json:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id"))}
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [each | {"id": short(each.get("id"))} for each in calls]}
        return message

    return list(map(shortened, history))


def system_merged(history: History) -> History:
    count = _leading_system(history)
    return [_joined(history[:count]), *history[count:]] if count > 1 else history


def late_system_as_user(history: History) -> History:
    """One that stands between a call and its results waits until after them."""
    start = _leading_system(history)
    repaired, waiting = history[:start], []
    for message in history[start:]:
        if message["role"] in SYSTEM_ROLES:
            waiting.append(_wrapped(message, "<system>\n", "\n</system>"))
        elif message["role"] == "tool":
            repaired.append(message)
        else:
            repaired += [*waiting, message]
            waiting = []
    return repaired + waiting


def system_as_user(history: History) -> History:
    return [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in history]


def assistants_merged(history: History) -> History:
    return _merged(history, "assistant")


def calls_one_by_one(history: History) -> History:
    repaired, at = list[Json](), 0
    while at < len(history):
        message, at = history[at], at + 1
        if len(message.get("tool_calls") or ()) < 2:
            repaired.append(message)
            continue
        start = at
        while at < len(history) and history[at]["role"] == "tool":
            at += 1
        repaired += _in_turn(message, history[start:at])
    return repaired


def text_before_calls(history: History) -> History:
    return _split(history, [])


def text_a_turn_before_calls(history: History) -> History:
    return _split(history, [GO_ON])


def opening_user_turn(history: History) -> History:
    start = _leading_system(history)
    if start < len(history) and history[start]["role"] == "user":
        return history
    return [*history[:start], OPENING, *history[start:]]


def missing_user_turn(history: History) -> History:
    """Also once a user has spoken, if a tool's result before that shows that an earlier turn had none."""
    first = next((each["role"] for each in history if each["role"] in ("user", "tool")), None)
    return history if first == "user" else opening_user_turn(history)


def turn_after_results(history: History) -> History:
    """For a template that counts neither calls nor results as turns."""
    repaired = history[:1]
    for before, message in pairwise(history):
        unanswered = before["role"] == "tool" or before.get("tool_calls")
        repaired += [SILENCE, message] if unanswered and message["role"] == "user" else [message]
    return repaired


def user_text_in_result(history: History) -> History:
    repaired: History = []
    for message in history:
        if message["role"] == "user" and repaired and repaired[-1]["role"] == "tool":
            message = _joined([repaired.pop(), _wrapped(message, "<user>\n", "\n</user>")])
        repaired.append(message)
    return repaired


def users_merged(history: History) -> History:
    return _merged(history, "user")


# In the order in which they are applied. The names are those of the header X-Gateway-Adapted.
REPAIRS: dict[str, Callable[[History], History]] = {
    repair.__name__.replace("_", "-"): repair
    for repair in (
        tool_images_as_notes,
        one_prefill,
        turn_after_calls,
        developer_as_system,
        calls_as_text,
        stray_results_as_text,
        short_tool_ids,
        system_merged,
        late_system_as_user,
        system_as_user,
        assistants_merged,
        calls_one_by_one,
        text_before_calls,
        text_a_turn_before_calls,
        opening_user_turn,
        missing_user_turn,
        users_merged,
        turn_after_results,
        user_text_in_result,
    )
}


def repaired(history: History, names: Collection[str]) -> tuple[History, list[str]]:
    """The history after these repairs, and the names of those that changed it."""
    changes = []
    for name in filter(names.__contains__, REPAIRS):
        if (after := REPAIRS[name](history)) != history:
            history = after
            changes.append(name)
    return history, changes


def _leading_system(history: History) -> int:
    return next((at for at, each in enumerate(history) if each["role"] not in SYSTEM_ROLES), len(history))


def _merged(history: History, role: str) -> History:
    runs = groupby(history, lambda message: message["role"] == role)
    return [each for alike, run in runs for each in ([_joined(list(run))] if alike else run)]


def _joined(messages: History) -> Json:
    """One message, in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    joined = messages[0] | {"content": PARAGRAPH.join(filter(None, map(text_of, messages)))}
    if any(map(media_of, messages)):
        joined["content"] = [part for each in messages for part in _parts(each)]
    if calls := [call for each in messages for call in each.get("tool_calls") or ()]:
        joined["tool_calls"] = calls
    if thoughts := [str(each["reasoning_content"]) for each in messages if each.get("reasoning_content")]:
        joined["reasoning_content"] = PARAGRAPH.join(thoughts)
    return joined


def _parts(message: Json) -> list[Json]:
    return message["content"] if media_of(message) else [text_part(text_of(message))]


def _wrapped(message: Json, before: str, after: str) -> Json:
    """As the user's words, marked with whose they are."""
    if media_of(message):
        return {"role": "user", "content": [text_part(before), *message["content"], text_part(after)]}
    return {"role": "user", "content": before + text_of(message) + after}


def _result_as_user(message: Json) -> Json:
    return _wrapped(message, "<result>\n", "\n</result>")


def _arguments(call: Json) -> str:
    arguments = call["function"].get("arguments")
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


def _in_turn(message: Json, results: History) -> Iterator[Json]:
    """Each call with its result: by id where all ids match, and else in the order given."""
    calls = message["tool_calls"]
    by_id = {str(each.get("tool_call_id")): each for each in results}
    ids = [str(call.get("id")) for call in calls]
    if len(by_id) == len(results) and len(set(ids)) == len(ids) and by_id.keys() <= set(ids):
        answers = [[by_id[each]] if each in by_id else [] for each in ids]
    else:
        answers = [results[at : at + 1 if at + 1 < len(calls) else None] for at in range(len(calls))]
    for at, (call, answer) in enumerate(zip(calls, answers, strict=True)):
        yield (SILENCE if at else message) | {"tool_calls": [call]}
        yield from answer


def _split(history: History, between: History) -> History:
    def split(message: Json) -> History:
        if not (message.get("tool_calls") and text_of(message).strip()):
            return [message]
        return [without(message, "tool_calls", "reasoning_content"), *between, message | {"content": ""}]

    return [each for message in history for each in split(message)]
