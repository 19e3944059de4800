"""Finds out what a chat template can render, by giving it small histories and looking for their texts.

A template may refuse a history, but it may also drop a message with a 200.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

import orjson

from gateway.core import call_syntax
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json
from gateway.dialects import thinking
from gateway.dialects.chat import Chat
from gateway.dialects.history_edits import HISTORY_EDITS, edited
from gateway.dialects.history_edits.base import History, Probe
from gateway.dialects.translation import tool_call

Render = Callable[[Json], Awaitable[str]]  # a chat request's prompt; empty if it is refused


# A template that renders these is spared the probes up to that order.
_ALL_AT_ONCE = Probe(18, "DSAUUAASUSXTUPTTAULTATUS SCT S", in_place=True)
_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}
_CALLS = {"C": 1, "X": 1, "L": 1, "P": 2}  # X has text beside its call, L a long id, and T is a result
_HELLO: Json = {"messages": [{"role": "user", "content": "Hello"}]}


async def probe_template(render: Render, template: str) -> TemplateTraits:
    takes_tools = _word(0) in await render(_HELLO | _tools({"type": "string"}))
    both = {"type": ["string", "null"]}
    plain, with_tools, with_lists, reasoning = await asyncio.gather(
        _learn_edits(render, {}),
        _learn_edits(render, _tools({"type": "string"}) if takes_tools else None),
        render(_HELLO | _tools(both, {"type": "array", "items": both})),
        _learn_reasoning(render),
    )
    reasoning["calls"] = await _learn_calls(render) if takes_tools else None
    return TemplateTraits(
        template, plain, with_tools if takes_tools else plain, takes_tools, bool(with_lists), **reasoning
    )


async def _learn_edits(render: Render, fields: Json | None) -> frozenset[str]:
    async def is_whole(probe: Probe, edits: frozenset[str]) -> bool:
        for letters in probe.histories.split():
            history, words = _history(letters)
            prompt = await render({"messages": edited(history, edits)[0]} | (fields or {}))
            places = [prompt.find(word) for word in words]
            # Some templates keep the opening system message next to the last turn.
            if -1 in places or (probe.in_place and places[1:] != sorted(places[1:])):
                return False
        return True

    chosen = frozenset[str]()
    if fields is None:
        return chosen
    passed = _ALL_AT_ONCE.order if await is_whole(_ALL_AT_ONCE, chosen) else 0
    for probe, name in sorted((probe, edit.name) for edit in HISTORY_EDITS for probe in edit.probes):
        if probe.order > passed and not await is_whole(probe, chosen):
            chosen |= {name} if await is_whole(probe, chosen | {name}) else set()
    return chosen


async def _learn_calls(render: Render) -> call_syntax.CallSyntax | None:
    (asking, calling, result), words = _history("UCT")
    sample = tool_call(result["tool_call_id"], call_syntax.NAME, orjson.dumps(call_syntax.ARGUMENTS).decode())
    histories = [asking], [asking, calling | {"tool_calls": [sample]}, result]
    prompts = [await render({"messages": each} | _tools({"type": "string"})) for each in histories]
    return call_syntax.learn(*(each.partition(words[0])[2].partition(words[2])[0] for each in prompts))


async def _learn_reasoning(render: Render) -> Json:
    async def with_argument(name: str, value: object) -> str:
        return await render(_HELLO | {"chat_template_kwargs": {name: value}})

    thought, text = _word(1), _word(2)
    prompt = await render(Chat().continued(_HELLO, text, thought) or {})
    thinks = thought in prompt and prompt.endswith(text)
    thought_end = prompt.removesuffix(text).partition(thought)[2].strip() if thinks else ""
    asking, calling, result = _history("UCT")[0]
    called = await render({"messages": [asking, calling | {"reasoning_content": _word(9)}, result]})
    switch = None
    for name in (thinking.SWITCH, "thinking"):
        if not switch and await with_argument(name, True) != await with_argument(name, False):
            switch = name
    other = (await with_argument("reasoning_effort", _word(8))).lower()
    efforts = []
    for each in thinking.EFFORTS:
        rendered = (await with_argument("reasoning_effort", each)).lower()
        # A template that treats any word alike says nothing about its model, which knows only the usual ones.
        alike = rendered == other.replace(_word(8), each)
        efforts += [each] if rendered and (each in TemplateTraits().efforts or not alike) else []
    tags = re.findall(call_syntax.TAG, prompt.partition(thought)[0])
    return {
        "continues_text": prompt.endswith(text),
        "continues_reasoning": thinks,
        "calls_after_text": _word(9) not in called or thought_end in called.partition(_word(9))[2],
        "thought_start": tags[-1] if thinks and tags else "",
        "thought_end": thought_end,
        "switch": switch,
        "efforts": tuple(efforts),
    }


def _history(letters: str) -> tuple[History, list[str]]:
    """The messages, and the words that the prompt must hold."""
    history: History = []
    words, unanswered = list[str](), list[str]()

    def word() -> str:
        words.append(_word(len(words) + 1))
        return words[-1]

    for letter in letters:
        if letter in _ROLES:
            history.append({"role": _ROLES[letter], "content": word()})
        elif letter == "N":  # a user who has a name
            history.append({"role": "user", "name": word(), "content": word()})
        elif letter == "T":
            call_id = unanswered.pop(0) if unanswered else "call99999"
            history.append({"role": "tool", "tool_call_id": call_id, "content": word()})
        else:
            text = word() if letter == "X" else ""
            prefix = "toolu_01-of_any_length" if letter == "L" else "call"
            unanswered = [f"{prefix}{len(history):04}{at}" for at in range(_CALLS[letter])]
            calls = [tool_call(each, _word(0), f'{{"a0": "{word()}"}}') for each in unanswered]
            history.append({"role": "assistant", "content": text, "tool_calls": calls})
    return history, words


def _tools(*schemas: Json) -> Json:
    properties = {f"a{at}": schema | {"description": "A value."} for at, schema in enumerate(schemas)}
    parameters = {"type": "object", "properties": properties, "required": ["a0"]}
    function = {"name": _word(0), "description": "Does a thing.", "parameters": parameters}
    return {"tools": [{"type": "function", "function": function}]}


def _word(number: int) -> str:
    """A text that no template holds."""
    return f"vicuna{number:02}x"
