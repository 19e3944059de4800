"""History edits for tool calls and their results."""

import hashlib
import re
from collections.abc import Iterator

import orjson

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.conversation import SYSTEM_ROLES, media_of, text_of
from gateway.dialects.history_edits.base import GO_ON, History, Probe, history_edit, joined, wrapped

SILENCE = {"role": "assistant", "content": ""}
UNSEEN_IMAGE = "[An image was returned here, but this model cannot see images.]"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@history_edit()
def tool_images_as_notes(history: History) -> History:
    """A refusal would end an agent's conversation for good, since every later turn holds the image."""

    def noted(message: Json) -> Json:
        texts = (part["text"] if part.get("type") == "text" else UNSEEN_IMAGE for part in message["content"])
        return message | {"content": "\n".join(texts)}

    return [noted(each) if each["role"] == "tool" and media_of(each) else each for each in history]


@history_edit(Probe(8, "UCTAUCT"))
def calls_as_text(history: History) -> History:
    def as_text(message: Json) -> Json:
        if message["role"] == "tool":
            return _result_as_user(message)
        if not (calls := message.get("tool_calls")):
            return message
        spelt = [{"content": _spelt(each["function"])} for each in calls]
        return joined([without(message, "tool_calls"), *spelt])

    return list(map(as_text, history))


@history_edit(Probe(18, "STUATU"))
def stray_results_as_text(history: History) -> History:
    """A result whose call is gone, as after a compaction."""
    edited, answering = [], False
    for message in history:
        if message["role"] == "tool":
            message = message if answering else _result_as_user(message)
        elif message["role"] not in SYSTEM_ROLES:
            answering = bool(message.get("tool_calls"))
        edited.append(message)
    return edited


@history_edit(Probe(10, "ULT"))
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


@history_edit(Probe(11, "UPTT"))
def calls_one_by_one(history: History) -> History:
    edited, at = list[Json](), 0
    while at < len(history):
        message, at = history[at], at + 1
        if len(message.get("tool_calls") or ()) < 2:
            edited.append(message)
            continue
        start = at
        while at < len(history) and history[at]["role"] == "tool":
            at += 1
        edited += _in_turn(message, history[start:at])
    return edited


@history_edit(Probe(12, "UXTAUXT"))
def text_before_calls(history: History) -> History:
    return _split(history, [])


@history_edit(Probe(13, "UXTAUXT"))
def text_a_turn_before_calls(history: History) -> History:
    return _split(history, [GO_ON])


@history_edit(Probe(14, "UCTUAU"))
def turn_after_results(history: History) -> History:
    """For a template that counts neither calls nor results as turns."""
    edited, unanswered = [], False
    for message in history:
        edited += [SILENCE, message] if unanswered and message["role"] == "user" else [message]
        if message["role"] not in SYSTEM_ROLES:
            unanswered = message["role"] == "tool" or bool(message.get("tool_calls"))
    return edited


@history_edit(Probe(15, "UCTUAU"))
def user_text_in_result(history: History) -> History:
    edited: History = []
    for message in history:
        if message["role"] == "user" and edited and edited[-1]["role"] == "tool":
            message = joined([edited.pop(), wrapped(message, "<user>\n", "\n</user>")])
        edited.append(message)
    return edited


def _result_as_user(message: Json) -> Json:
    return wrapped(message, "<result>\n", "\n</result>")


def _spelt(function: Json) -> str:
    arguments = function.get("arguments")
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return f"[Called {function.get('name')} with {text}]"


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
    edited = []
    for message in history:
        if message.get("tool_calls") and text_of(message).strip():
            edited += [without(message, "tool_calls", "reasoning_content"), *between]
            message = message | {"content": ""}
        edited.append(message)
    return edited
