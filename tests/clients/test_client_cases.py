"""What clients send that other servers lose or refuse. tests/cases/README.md explains the format."""

import json
import re
from pathlib import Path

import anthropic
import openai
import pytest

from tests.e2e.test_cases import expand
from tests.support.served import Served
from tests.support.templates import OWN, REAL, SHOW_PROMPTS, last_prompt, model_with

FOLDER = Path(__file__).parents[1] / "cases"
CASES = [json.loads(line) for line in (FOLDER / "clients.jsonl").read_text().splitlines()]
TEMPLATES = {
    "efforts": FOLDER / "efforts.jinja",
    "Qwen3-Coder": OWN / "xml-calls.jinja",
    "Qwen3.5-4B": OWN / "xml-thinking.jinja",
    "openai-gpt-oss-120b": OWN / "channels.jinja",
} | REAL
QUERY = 'select "é" \\ 1'
QUERIES = (
    f"<tool_call>\n<function=run_query>\n<parameter=input>\n{QUERY}\n</parameter>\n</function>\n</tool_call>"
)
HELLO = [{"role": "user", "content": "Hello"}]


def recipe(case):
    return case.get("template", "Qwen3-Coder"), case.get("says", "Fine, that is noted.")


GRADED, CALLER = recipe({"template": "openai-gpt-oss-120b"}), recipe({"says": QUERIES})
MODELS = {each: f"model-{at}" for at, each in enumerate(dict.fromkeys([*map(recipe, CASES), GRADED, CALLER]))}
PLAIN = MODELS[recipe({})]


@pytest.fixture(scope="module", params=[None, 9222], ids=["newest", "9222"])
def served(request, fetched):
    models = {name: model_with(TEMPLATES[template], says) for (template, says), name in MODELS.items()}
    with Served({"llama_build": request.param, "models": models, "open": ["slots"]}, env=SHOW_PROMPTS) as it:
        yield it


def whole(response):
    """A plain answer; or a stream's events, and its blocks as a client would put them together."""
    if response.headers["content-type"] == "application/json":
        return response.json()
    events = [json.loads(each) for each in re.findall(r"^(?:data: )?(\{.*)$", response.text, re.M)]
    assert events and not any("error" in each for each in events), response.text
    blocks = [each["content_block"] for each in events if "content_block" in each]
    for at, block in enumerate(blocks):
        pieces = [each.get("delta", {}).get("partial_json", "") for each in events if each.get("index") == at]
        block |= {"input": json.loads("".join(pieces))} if any(pieces) else {}
    return events


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("case", CASES, ids=[each["name"] for each in CASES])
def test_a_case_gets_its_answer(served, case, stream):
    model = MODELS[recipe(case)]
    served.post("/v1/chat/completions", {"model": model, "messages": HELLO, "max_tokens": 1})  # a new prompt
    response = served.post(case["path"], expand(case["body"]) | {"model": model, "stream": stream})
    assert response.status_code == 200, response.text
    answer = json.dumps(whole(response), sort_keys=True, separators=(",", ":"))
    for pattern in case.get("answer", ()):
        assert re.search(pattern, answer), answer
    for pattern in case.get("prompt", ()):
        assert re.search(pattern, prompt := last_prompt(served, model), re.S), prompt


@pytest.mark.parametrize(
    ("template", "asked", "given"),
    [
        ("efforts", "minimal", "Effort: low"),
        ("efforts", "medium", "Effort: medium"),
        ("efforts", "max", "Effort: xhigh"),
        ("openai-gpt-oss-120b", "xhigh", "Reasoning: high"),  # it would print any word
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(served, template, asked, given):
    body = {"model": MODELS[recipe({"template": template})], "messages": HELLO, "reasoning_effort": asked}
    assert given in served.post("/apply-template", body).json()["prompt"]


@pytest.mark.parametrize(
    ("about", "change"),
    [(None, None), ("in cents", "schema-shown"), ("x" * 5000, "schema-not-shown")],
    ids=range(3),
)
def test_a_schema_is_shown_if_it_has_descriptions_and_room(served, about, change):
    form = {"type": "json_schema", "name": "sum", "description": about, "schema": {"type": "integer"}}
    body = {"model": PLAIN, "instructions": "Be exact.", "input": "Add up.", "text": {"format": form}}
    response = served.post("/v1/responses", body | {"max_output_tokens": 1})
    assert (response.status_code, response.headers.get("X-Gateway-Adapted")) == (200, change)
    shown = re.search(r'Be exact.\n\nin cents.*"integer".*Add up', last_prompt(served, PLAIN), re.S)
    assert bool(shown) == (change == "schema-shown")


def test_a_chats_custom_tool_is_called_as_one_and_its_call_can_be_sent_back(served):
    create = openai.OpenAI(base_url=f"{served.url}/v1", api_key="-").chat.completions.create
    tool = {"type": "custom", "custom": {"name": "run_query"}}
    asked = {"model": MODELS[CALLER], "tools": [tool], "tool_choice": tool}
    message = create(**asked, messages=HELLO).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run_query", QUERY)

    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "One row."}]
    chunks = [chunk.to_dict(warnings=False) for chunk in create(**asked, messages=history, stream=True)]
    deltas = [each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert deltas[0]["custom"]["name"] == "run_query"
    assert "".join(each["custom"]["input"] for each in deltas) == QUERY
    assert QUERY in last_prompt(served, MODELS[CALLER])


def test_anthropics_sdk_and_ollama_find_their_own_fields(served):
    models = anthropic.Anthropic(base_url=served.url, api_key="-").models
    listed = [anthropic.types.ModelInfo.model_validate(each.to_dict()) for each in models.list()]
    assert {each.display_name for each in listed} == set(MODELS.values())
    assert models.retrieve(PLAIN).max_input_tokens == 4096
    assert served.http.get("/api/status").json()["cloud"]["disabled"] is True
