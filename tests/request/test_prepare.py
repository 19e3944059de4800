"""Each edit is a body in and a body out, and no step changes the body that it is given."""

import copy
import json
from pathlib import Path

import pytest

from gateway.api.door import call
from gateway.config.models import ModelSettings
from gateway.core.capabilities import Capabilities
from gateway.core.sender import Sender
from gateway.core.template_traits import TemplateTraits
from gateway.dialects.chat import Chat
from gateway.dialects.completions import Completions
from gateway.request import edits
from tests.e2e.test_cases import expand
from tests.support.answers import TOOLS, chat
from tests.support.scripted import CUT, Scripted, text, whole

DRAWN = 1234
CASES = (Path(__file__).parents[1] / "cases/requests.jsonl").read_text().splitlines()
PARTS = [{"type": "text", "text": "a"}]
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{"}}]}
USED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": "{"}]}
EDITED = [
    ("/v1/chat/completions", chat(PARTS, stop="x", temperature=1e-9, grammar="", max_tokens=9, stream=True)),
    (
        "/v1/chat/completions",
        chat(messages=[CALLED], tools=TOOLS, tool_choice=TOOLS[0], logit_bias={"1": False}),
    ),
    ("/v1/chat/completions", chat(json_schema=UNIQUE, temperature=1)),
    ("/v1/chat/completions", chat(messages=[{"role": "user", "content": "word " * 3000}] * 3)),
    (
        "/v1/messages",
        {"messages": [USED, {"role": "user", "content": PARTS}], "tools": [{"name": "f"}], "n": None},
    ),
    ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_object"}}, "user": None}),
    ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "output_text", "text": "a"}]}]}),
    ("/api/chat", {"model": "chat", "messages": [{"role": "user", "content": "a"}], "grammar": ""}),
    ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 5}),
    ("/grammar", {"json_schema": UNIQUE, "samples": [[1]]}),
]


def edited(edit, body, dialect=Chat, args=(), **capabilities):
    settings = ModelSettings(source="a.gguf", args=args)
    given = edits.Given(
        dialect(), Sender("", DRAWN), dialect().read(body), settings, Capabilities(99, 1, **capabilities)
    )
    return {key: value for key, value in edit(body, given).items() if body.get(key) != value}


@pytest.mark.parametrize(
    ("fields", "options", "changed"),
    [
        ({}, {}, {}),
        ({"max_completion_tokens": 2, "max_tokens": 9}, {}, {"max_tokens": 2}),
        ({}, {"args": ["-n", "5"]}, {"max_tokens": 5}),
        ({"n_predict": -1}, {"args": ["-n", "5"]}, {"n_predict": 5, "max_tokens": 5}),
        ({"max_tokens": 9}, {"args": ["-n", "5"]}, {}),
    ],
)
def test_the_limit_that_holds_is_stated(fields, options, changed):
    assert edited(edits.limit, chat(**fields), **options) == changed


@pytest.mark.parametrize(
    ("asked", "own", "used"),
    [(None, None, DRAWN), (None, 7, 7), (0, 7, 0), (-1, 7, DRAWN), (2**32 - 1, None, DRAWN)],
)
def test_the_seed_is_the_requests_or_the_backends_or_drawn(asked, own, used):
    assert edited(edits.seed, chat(seed=asked), seed=own).get("seed", asked) == used


def test_copies_of_a_prompt_do_not_share_a_seed():
    assert edited(edits.seed, {"prompt": ["a", "a"]}, Completions) == {}
    assert edited(edits.seed, {"prompt": ["a", "b"]}, Completions) == {"seed": DRAWN}


SWITCHED, GRADED = TemplateTraits(switch="thinking"), TemplateTraits(switch=None)


@pytest.mark.parametrize(
    ("fields", "traits", "arguments"),
    [
        ({}, SWITCHED, None),
        ({"reasoning_effort": "none"}, SWITCHED, {"enable_thinking": False, "thinking": False}),
        ({"reasoning_effort": "none"}, GRADED, {"enable_thinking": False, "reasoning_effort": "low"}),
        ({"reasoning_effort": "xhigh"}, GRADED, {"enable_thinking": True, "reasoning_effort": "high"}),
        ({"reasoning_effort": "low"}, TemplateTraits(efforts=()), {"enable_thinking": True}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "own"}},
            GRADED,
            {"enable_thinking": True, "reasoning_effort": "own"},
        ),
    ],
)
def test_an_effort_becomes_the_arguments_that_the_template_reads(fields, traits, arguments):
    assert edited(edits.reasoning, chat(**fields), traits=traits).get("chat_template_kwargs") == arguments


@pytest.mark.parametrize(("grammar", "skipped"), [('root ::= "a"', True), ('root ::= "</think>a"', False)])
def test_a_grammar_starts_after_the_thought_unless_it_ends_the_thought_itself(grammar, skipped):
    traits = TemplateTraits(continues_reasoning=True, thought_end="</think>")
    changed = edited(edits.reasoning, chat(grammar=grammar), traits=traits)
    assert (changed.get("continue_final_message") == "content") == skipped


async def test_no_body_is_changed_in_place(fronted, monkeypatch):
    """Over every case of the suite, with resumes, retries and truncation on the way."""
    decode, bodies = call.decode_body, []

    async def remembering(raw):
        bodies.append((body := await decode(raw), copy.deepcopy(body)))
        return body

    monkeypatch.setattr(call, "decode_body", remembering)
    cases = [(each["path"], expand(each["body"]) | {"model": "chat"}) for each in map(json.loads, CASES)]
    backend = Scripted([*text("a"), CUT], whole("b"))
    async with fronted(backend, {"overflow": "truncate"}) as client:
        for path, body in EDITED + cases:
            await (await client.post(path, json=body)).read()
    assert len(bodies) == len(EDITED + cases) and len(backend.bodies) > len(EDITED)
    assert all(json.dumps(after) == json.dumps(before) for after, before in bodies)
