"""Calls spoiled in every way that models do, and answers that only speak of one, through real templates."""

import json
import random
import re
from itertools import product
from os.path import commonprefix

import pytest

from tests.answer.repairs.spoiled import FAMILIES, TOOLS, mentions, some_call
from tests.support.apis import ask, call, tool
from tests.support.models.puppet import repertoire
from tests.support.served import Served
from tests.support.templates import REAL, model_with, template

STAND_INS = ("xml-thinking", "json-thinking", "key-value-calls", "quoted-calls", "bare-calls", "channels")
# Two of the real ones take no tools.
NAMES = [name for name in REAL if not re.search("gemma-2|DeepSeek", name)] or STAND_INS
ON_9222 = NAMES if REAL else ("xml-thinking", "bare-calls")
ASKING = {"messages": [{"role": "user", "content": "Go ahead."}], "tools": TOOLS}
TURN_ENDS = r"<\|(?:im_end|observation|eot_id|call|tool_response)|<turn\||<.end.of.sentence"


class Spelling:
    """How a template writes a turn, found without the gateway's own learning."""

    def __init__(self, backend):
        self._backend, self._prompt = backend, None
        self._prompt = self._after([])
        both = [{"role": "assistant", "reasoning_content": "THOUGHT", "content": "TEXT"}]
        self._both = self._after(both, continue_final_message="content", add_generation_prompt=False)
        self.thinks = "THOUGHT" in self._both

    def _after(self, messages, **fields):
        body = ASKING | {"messages": ASKING["messages"] + messages} | fields
        prompt = self._backend.post("/apply-template", json=body).json()["prompt"].partition("Go ahead.")[2]
        tags = [re.split("(?=<)", each) for each in (self._prompt or "", prompt)]
        shared = "".join(commonprefix(tags))  # noqa: RUF071
        return prompt.removeprefix(self._prompt if prompt.startswith(self._prompt or "\0") else shared)

    def call(self, name, arguments):
        calling = {"role": "assistant", "content": "", "tool_calls": [call("call00001", name, **arguments)]}
        turn = self._after([calling, {"role": "tool", "tool_call_id": "call00001", "content": "Done."}])
        return re.split(TURN_ENDS, turn.rpartition("</think>")[2])[0].strip()

    def text(self, text):
        return self._both.replace("THOUGHT", "Let me see.").replace("TEXT", text)

    def thought(self, text, closed):
        before, after = self._both.removesuffix("TEXT").split("THOUGHT")
        return before + text + (after if closed else "")


def spoiled(spelling, chance):
    """Each is a way, the model's output, and the call that it meant."""
    for _ in range(4):
        meant = some_call(chance)
        own, plain = spelling.call(*meant), json.dumps({"name": meant[0], "arguments": meant[1]})
        if spelling.thinks:
            yield "in a thought", spelling.thought(f"This will tell me.\n\n{own}", closed=False), meant
            yield "JSON in a thought", spelling.thought(f"This will tell me.\n{plain}", closed=True), meant
        if (opener := re.match(r"<[^<>]+>|\[[A-Z_]+\]", own)) is not None:
            lead = chance.choice(["", "First I will have a look.\n\n"]) if own[0] == "<" else ""
            yield "no opening tag", spelling.text(lead + own[opener.end() :].lstrip()), meant
        yield "plain JSON", spelling.text(plain), meant
        yield "fenced JSON", spelling.text(f"```json\n{json.dumps(json.loads(plain), indent=2)}\n```"), meant
        for family, spell in chance.sample(sorted(FAMILIES.items()), 3):
            if (foreign := spell(*meant))[:11] != own[:11]:  # there, the backend's grammar takes over
                yield family, spelling.text(foreign), meant


@pytest.fixture(scope="module")
def served(fetched):
    with Served({"models": {"none": model_with(template("xml-calls", None))}}) as served:
        yield served


def saying(served, name, write, build=None):
    """Serves the texts that `write` makes from the template's spelling. Gives each with its answer."""
    served.reconfigure({"llama_build": build, "models": {name: model_with(template(name, None))}})
    rows = list({row[1]: row for row in write(Spelling(served.backend(name)))}.values())
    path, asks = repertoire([row[1] for row in rows])
    served.reconfigure(
        {"llama_build": build, "models": {"says": model_with(template(name, None), source=str(path))}}
    )
    for at, (row, fields) in enumerate(zip(rows, asks, strict=True)):
        yield row, ask(served, "chat", ASKING | fields | {"stream": at % 2 == 0, "max_tokens": 2000})


@pytest.mark.parametrize(("name", "build"), [*product(NAMES, [None]), *product(ON_9222, [9222])])
def test_spoiled_calls_come_back_and_mentions_do_not(served, name, build):
    def write(spelling):
        chance = random.Random(name)
        yield from spoiled(spelling, chance)
        own = spelling.call("clock", {})
        openers = [own[:8], *re.findall("<function=", own)]  # after which the backend itself makes a call
        for text in mentions(chance, 150 if REAL else 15, lambda text: not any(map(text.count, openers))):
            yield "mention", spelling.text(text), None

    answers = list(saying(served, name, write, build))
    calls = [(row, said) for row, said in answers if row[2]]
    missed = [(row, said) for row, said in calls if [(n, json.loads(a)) for n, a in said.calls] != [row[2]]]
    print(name, len(calls) - len(missed), "of", len(calls), "calls;", len(answers) - len(calls), "mentions")
    assert len(missed) <= len(calls) // 20, [(row[:2], said.error, said.calls) for row, said in missed]
    for (_, text, meant), said in answers:
        assert meant or (not said.calls and said.text.strip() and said.text.strip() in text), (text, said)


def test_a_call_that_breaks_its_schema_or_is_not_on_offer_stays_text(served):
    texts = [
        '{"name": "read", "arguments": {"path": 7}}',
        '{"name": "read", "arguments": {}}',
        '{"name": "read", "arguments": {"path": "a", "force": true}}',
        '{"name": "erase", "arguments": {"path": "a"}}',
        json.dumps(tool("clock")["function"]),
    ]
    for (_, text), said in saying(served, "xml-calls", lambda spelling: enumerate(texts)):
        assert (said.text, said.calls, said.cut) == (text, [], False)
