"""Edits to a chat's messages that let a template render all of them.

Each leaves text where it is, and decides by what comes before. So the prompt of one turn stays a prefix of
the next, and the backend's cache holds. An edit names the probes that show whether a template needs it, and
they are rendered when a model loads. To add one, write a `@history_edit` function and list it below.
"""

from collections.abc import Collection

from gateway.dialects.history_edits import system, tools, turns
from gateway.dialects.history_edits.base import History

HISTORY_EDITS = [  # in the order in which they are applied
    tools.tool_images_as_notes,
    turns.names_as_text,
    turns.one_prefill,
    turns.turn_after_calls,
    system.developer_as_system,
    tools.calls_as_text,
    tools.stray_results_as_text,
    tools.short_tool_ids,
    system.system_merged,
    system.late_system_as_user,
    system.system_as_user,
    turns.assistants_merged,
    tools.calls_one_by_one,
    tools.text_before_calls,
    tools.text_a_turn_before_calls,
    turns.opening_user_turn,
    turns.missing_user_turn,
    turns.users_merged,
    tools.turn_after_results,
    tools.user_text_in_result,
]


def edited(history: History, names: Collection[str]) -> tuple[History, list[str]]:
    """The history after these edits, and the names of those that changed it."""
    changes = []
    for name, apply, _ in HISTORY_EDITS if names else ():
        if name in names and (after := apply(history)) != history:
            history = after
            changes.append(name)
    return history, changes
