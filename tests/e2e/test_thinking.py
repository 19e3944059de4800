"""On a template that opens a thought, constraints hold for the content, and reasoning can be steered."""

import json

import pytest

from tests.support.answers import chat
from tests.support.apis import APIS, ask, tool
from tests.support.served import Served
from tests.support.templates import REAL, SHOW_PROMPTS, last_prompt, model_with, template

THOUGHT, TEXT = "Let me think this over", "Water is wet, as all can tell."
CITY = "<parameter=city>\nOslo by the fjord\n</parameter>"
CALL = f"<tool_call>\n<function=weather>\n{CITY}\n</function>\n</tool_call>"
FINAL = "<|start|>assistant<|channel|>final<|message|>"
SAYS = {
    "xml-thinking": [THOUGHT, "\n</think>\n\n", TEXT],
    "channels": ["<|channel|>analysis<|message|>", THOUGHT, f"<|end|>{FINAL}", TEXT],
}
LIKE = {"Qwen3.5-4B": "xml-thinking", "openai-gpt-oss-120b": "channels"}
THINKERS = [*SAYS, *sorted(LIKE.keys() & REAL.keys())]
WET = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
TOOLS = [tool("weather", city={"type": "string"})]
every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def served(fetched, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    models = {name: model_with(template(name, folder), SAYS[LIKE.get(name, name)]) for name in THINKERS}
    models |= {name: model_with(file) for name, file in REAL.items() if name not in models}
    models["caller"] = model_with(template("xml-thinking", folder), f"{THOUGHT}\n</think>\n\n{CALL}")
    with Served({"models": models, "open": ["slots"]}, env=SHOW_PROMPTS) as served:
        yield served


@every_api
@both_ways
@pytest.mark.parametrize("model", THINKERS)
def test_reasoning_comes_apart_from_the_text(served, model, stream, api):
    said = ask(served, api, chat(model=model, stream=stream))
    assert (said.reasoning.strip(), said.text, said.cut) == (THOUGHT, TEXT, False), said.error


@every_api
@both_ways
@pytest.mark.parametrize("model", sorted({*THINKERS, *REAL}))
def test_a_grammar_holds_for_the_content(served, model, stream, api):
    said = ask(served, api, chat(model=model, stream=stream, grammar='root ::= "yes" | "no"', max_tokens=9))
    assert (said.text in ("yes", "no"), said.reasoning.strip(), said.cut) == (True, "", False), said


@pytest.mark.parametrize(("api", "stream"), [("chat", False), *((api, True) for api in APIS)])
@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=["alone", "with tools"])
@pytest.mark.parametrize("model", THINKERS)
def test_a_schema_holds_for_the_content(served, model, tools, stream, api):
    said = ask(served, api, chat(model=model, stream=stream, schema=WET, max_tokens=30, **tools))
    assert (said.error, said.cut, said.calls) == (None, False, [])
    assert json.loads(said.text) in ({"wet": True}, {"wet": False})
    assert said.reasoning.count(THOUGHT) == 1


@pytest.mark.parametrize("model", THINKERS)
def test_a_schema_keeps_the_thought_out_of_the_content_in_any_reasoning_format(served, model):
    said = ask(served, "chat", chat(model=model, schema=WET, max_tokens=30, reasoning_format="none"))
    assert said.error is None
    assert json.loads(said.text) in ({"wet": True}, {"wet": False})


@every_api
@both_ways
def test_a_schema_lets_a_tool_be_called(served, stream, api):
    said = ask(served, api, chat(model="caller", stream=stream, schema=WET, tools=TOOLS))
    ((name, arguments),) = said.calls
    assert (name, json.loads(arguments), said.cut) == ("weather", {"city": "Oslo by the fjord"}, False)


@every_api
@pytest.mark.parametrize(
    ("model", "effort", "in_prompt"),
    [
        ("channels", "low", "Reasoning: low"),
        ("channels", "high", "Reasoning: high"),
        ("channels", "none", "<|channel|>final<|message|>"),
        ("xml-thinking", "none", "</think>"),
    ],
)
def test_an_effort_reaches_the_template(served, model, effort, in_prompt, api):
    for fields, expected in (({}, False), ({"reasoning_effort": effort}, True)):
        assert ask(served, api, chat(model=model, max_tokens=1, **fields)).error is None
        assert (in_prompt in last_prompt(served, model)) == expected
