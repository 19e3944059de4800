"""History edits for system and developer messages."""

from gateway.core.types import Json
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.dialects.history_edits.base import History, Probe, history_edit, joined, leading_system, wrapped


@history_edit(Probe(5, "DU"))
def developer_as_system(history: History) -> History:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in history]


@history_edit(Probe(6, "SSU"))
def system_merged(history: History) -> History:
    count = leading_system(history)
    return [joined(history[:count]), *history[count:]] if count > 1 else history


@history_edit(Probe(7, "SUSASUAUS", in_place=True))
def late_system_as_user(history: History) -> History:
    """One that follows a call joins its last result: at a user's turn, templates drop earlier thoughts."""
    start = leading_system(history)
    edited, waiting = history[:start], list[Json]()

    def flush() -> None:
        after_result = edited and edited[-1]["role"] == "tool"
        edited.extend([joined([edited.pop(), *waiting])] if after_result else waiting)
        waiting.clear()

    for message in history[start:]:
        if message["role"] in SYSTEM_ROLES:
            waiting.append(wrapped(message, "<system>\n", "\n</system>"))
            continue
        if message["role"] != "tool":
            flush()
        edited.append(message)
    flush()
    return edited


@history_edit(Probe(3, "SU"), Probe(9, "SUCT"))
def system_as_user(history: History) -> History:
    return [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in history]
