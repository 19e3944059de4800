"""Tools that a client runs but does not describe, since the vendor's own models are trained on them."""

from gateway.core.types import Json

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _tool(description: str, needed: Json, **others: Json) -> Json:
    parameters = {"type": "object", "properties": needed | others, "required": list(needed)}
    return {"description": description, "parameters": parameters}


def _one_of(names: str) -> Json:
    return _TEXT | {"enum": names.split()}


_FILES = (
    "`view` shows the file or folder at `path`, or a file's lines from and to `view_range`. `create` writes "
    "`file_text`. `str_replace` puts `new_str` in place of `old_str`, which must occur exactly once. "
    "`insert` puts `insert_text` after the line `insert_line`."
)
_EDITS: Json = dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), _TEXT)
_LINES: Json = {"insert_line": _NUMBER, "view_range": {"type": "array", "items": _NUMBER}}

# By a tool's type, less its date.
ANTHROPIC = {
    "bash": _tool(
        "Runs `command` in a bash session that keeps its state. `restart` begins a new session instead.",
        {},
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    "text_editor": _tool(
        f"Reads and edits text files. {_FILES}",
        {"command": _one_of("view create str_replace insert"), "path": _TEXT},
        **_EDITS | _LINES,
    ),
    "memory": _tool(
        "Keeps notes between conversations, as files under /memories. View that folder before you begin. "
        f"{_FILES} `delete` removes `path`. `rename` moves `old_path` to `new_path`.",
        {"command": _one_of("view create str_replace insert delete rename")},
        **dict.fromkeys(("path", "old_path", "new_path"), _TEXT) | _EDITS | _LINES,
    ),
}
OPENAI = {
    "shell": _tool(
        "Runs shell commands in order.", {"commands": _TEXTS}, timeout_ms=_NUMBER, max_output_length=_NUMBER
    ),
    "local_shell": _tool(
        'Runs a program with its arguments, such as ["bash", "-lc", "ls"].',
        {"command": _TEXTS},
        working_directory=_TEXT,
        timeout_ms=_NUMBER,
    ),
    "apply_patch": _tool(
        "Creates, changes or deletes one file. To create it, `diff` has all its lines, each after a +. To "
        "change it, `diff` has hunks: a line @@, then lines that begin with a space (kept), - (removed) or + "
        "(added), with three kept lines around each change. To delete it, `diff` is empty.",
        {"type": _one_of("create_file update_file delete_file"), "path": _TEXT, "diff": _TEXT},
    ),
}
