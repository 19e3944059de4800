"""History edits for system and developer messages."""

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
    """One that stands between a call and its results waits until after them."""
    start = leading_system(history)
    edited, waiting = history[:start], []
    for message in history[start:]:
        if message["role"] in SYSTEM_ROLES:
            waiting.append(wrapped(message, "<system>\n", "\n</system>"))
        elif message["role"] == "tool":
            edited.append(message)
        else:
            edited += [*waiting, message]
            waiting = []
    return edited + waiting


@history_edit(Probe(3, "SU"), Probe(9, "SUCT"))
def system_as_user(history: History) -> History:
    return [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in history]
