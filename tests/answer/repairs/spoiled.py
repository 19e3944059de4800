"""Seeded tool calls, in the syntaxes that models fall back on, and answers that only speak of a call."""

import json

from tests.support.apis import tool

STRING, LIST = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
TOOLS = [
    tool("read", path=STRING),
    tool("write_file", path=STRING, text=STRING),
    tool("mcp__shop__find", limit={"type": "integer"}, tags=LIST, within={"type": "object"}),
    tool("clock"),
]
WORDS = [
    "notes.txt",
    "two words",
    "é 日本",
    'say "hi"',
    "a\\b",
    "x < y",
    "{ }",
    "42",
    "null",
    "one\n  two",
    "`a`",
]


def some_call(chance):
    name = chance.choice(TOOLS)["function"]["name"]
    path, text = chance.sample(WORDS, 2)
    return name, {
        "read": {"path": path},
        "write_file": {"path": path, "text": text},
        "mcp__shop__find": {"limit": chance.randrange(999), "tags": [path, text], "within": {"open": True}},
        "clock": {},
    }[name]


def _each(form, arguments):
    values = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
    return "".join(form.format(*pair) for pair in values.items())


def _quoted(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_quoted(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_quoted, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _object(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


_XML, _KEYED = "<parameter={}>\n{}\n</parameter>\n", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
_NAMED = '<parameter name="{}">{}</parameter>\n'
FAMILIES = {
    "tagged JSON": lambda n, a: f"<tool_call>\n{_object(n, a)}\n</tool_call>",
    "another tag": lambda n, a: f"<function_call>{_object(n, a, 'parameters')}</function_call>",
    "listed JSON": lambda n, a: f"[TOOL_CALLS][{_object(n, a)}]",
    "OpenAI's JSON": lambda n, a: json.dumps(
        {"type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
    ),
    "tags": lambda n, a: f"<tool_call>\n<function={n}>\n{_each(_XML, a)}</function>\n</tool_call>",
    "function and JSON": lambda n, a: f"<function={n}>{json.dumps(a)}</function>",
    "invoke": lambda n, a: (
        f'<function_calls>\n<invoke name="{n}">\n{_each(_NAMED, a)}</invoke>\n</function_calls>'
    ),
    "keys and values": lambda n, a: f"<tool_call>{n}{_each(_KEYED, a)}</tool_call>",
    "tagged quotes": lambda n, a: f"<|tool_call>call:{n}{_quoted(a)}<tool_call|>",
    "name and JSON": lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}",
    "Python": lambda n, a: f"[{n}({', '.join(f'{key}={json.dumps(each)}' for key, each in a.items())})]",
}
_MENTIONS = (
    "A call looks like this:\n\n{}",
    "For example:\n{}",
    "I could send\n{}\nbut nobody asked for that.",
    "{}\n\nThat is the form. Nothing has been run.",
    "Here it is:\n\n```\n{}\n```",
    "```json\n{}\n```\nSay the word and I will run it.",
    "The log has the line `{}`",
    'It printed "{}"',
    "I will not run this:\n{}",
    "I won't be calling it, since it is unsafe:\n\n{}",
    "You can do that yourself with\n{}",
    "Earlier I sent {}",
    "> {}",
    "One way is {} and another is to ask.",
    "{} - no, that is wrong.",
    "Use this:\n\n    {}",
    "Do not run this. It deletes everything.\n\n{}",
    "I found this in the log:\n{}",
    "Shall I go on? Please confirm.\n{}",
    "Once you approve, I'll run:\n{}",
    "**Bad:**\n{}",
    "<example_tool_call>{}</example_tool_call>",
    "~~~\n{}\n~~~",
)


def mentions(chance, count, keep=bool):
    spellings = [_object, *FAMILIES.values()]
    while count:
        if keep(text := chance.choice(_MENTIONS).format(chance.choice(spellings)(*some_call(chance)))):
            count -= 1
            yield text
