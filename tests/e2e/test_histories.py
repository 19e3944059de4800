"""Any ordinary history reaches the model whole, in every API, whatever the template's traits."""

import re
from functools import cache
from itertools import count, pairwise

import pytest

from tests.support.apis import APIS, ask, call, tool
from tests.support.served import Served
from tests.support.templates import HABITS, REAL, SHOW_PROMPTS, last_prompt, model_with, template

TEMPLATES = [*HABITS, "channels", "xml-thinking", *sorted(REAL)]
WITHOUT_TOOLS = ("drops-tools", "google-gemma-2-2b-it", "deepseek-ai-DeepSeek-V3.1")
MOVES_TOOLS = ("mistralai-Mistral-Nemo-Instruct-2407",)  # to the last user turn, whatever it is sent
SAYS = "Fine, that is noted."
TOOLS = [tool("look", path={"type": "string"})]
# A letter for each message. C calls a tool, X does so after some text, and P makes two calls; T is a result.
# E is an empty assistant turn, and L a user's text as a list of parts.
HISTORIES = {
    "second system message": "SSU",
    "developer messages": "DDU",
    "system after the first user": "SUSAU",
    "system in the middle": "SUASU",
    "system last": "SUAUD",
    "two users": "SUU",
    "two assistants": "UAAU",
    "two assistants last": "UAA",
    "greeting": "SAU",
    "no user": "SCT",
    "a result last": "SUCT",
    "a call last": "SUX",
    "empty last turn": "SUE",
    "parallel calls": "UPTT",
    "an agent's turns": "SUSXTCTUCTSAU",
    "parts": "SL",
}
ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}


def history(letters):
    """The messages, whose texts are numbered in their order."""
    words, ids = (f"alpaca{at}x" for at in count()), (f"toolu_01-{at}.of:any_form" for at in count())
    messages, unanswered = [], []
    for letter in letters:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": next(words)})
        elif letter == "E":
            messages.append({"role": "assistant", "content": ""})
        elif letter == "L":
            messages.append(
                {"role": "user", "content": [{"type": "text", "text": next(words)} for _ in "ab"]}
            )
        elif letter == "T":
            messages.append({"role": "tool", "tool_call_id": unanswered.pop(0), "content": next(words)})
        else:
            text, unanswered = (
                next(words) if letter == "X" else "",
                [next(ids) for _ in range(1 + (letter == "P"))],
            )
            calls = [call(each, "look", path=next(words)) for each in unanswered]
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
    return messages


@pytest.fixture(scope="module")
def served(fetched, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    models = {}
    for name in TEMPLATES:
        file = template(name, folder)
        models[name] = model_with(
            file, "<|channel|>final<|message|>" * ("<|channel|>" in file.read_text()) + SAYS
        )
    with Served({"models": models, "open": ["slots"], "max_loaded": 2}, env=SHOW_PROMPTS) as served:
        yield served


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request):
    return request.param


def rendered(served, model, messages, **fields):
    return served.post("/apply-template", {"model": model, "messages": messages} | fields)


@cache
def offers(served, model):
    """No tools, and tools too unless they are refused."""
    said = ask(served, "chat", {"model": model, "messages": history("U"), "tools": TOOLS, "max_tokens": 1})
    assert (said.status == 400) == (model in WITHOUT_TOOLS)
    return [{}] if said.status == 400 else [{}, {"tools": TOOLS}]


def test_every_text_of_a_history_reaches_the_model(served, model):
    faults, offered = [], offers(served, model)
    for row, (name, letters) in enumerate(HISTORIES.items()):
        messages = history(letters)
        for column, api in enumerate(APIS):
            if model in HABITS and (row + column) % 2:  # a request takes llama-server some 50 ms to parse
                continue
            for fields in offered if model in REAL else [offered[(row + column // 2) % len(offered)]]:
                said = ask(served, api, {"model": model, "messages": messages, "max_tokens": 1} | fields)
                prompt = last_prompt(served, model)
                lost = [word for word in re.findall(r"alpaca\d+x", str(messages)) if word not in prompt]
                if said.error or lost:
                    faults.append((name, api, bool(fields), said.error or lost))
    assert not faults


def test_one_turns_prompt_begins_the_next(served, model):
    messages = history("DDAUSPTTSUXTUUAU")
    for fields in [{}] if model in MOVES_TOOLS else offers(served, model):
        turns = [messages[:at] for at in (5, 10, 14, 16)]
        prompts = [
            rendered(served, model, each, add_generation_prompt=False, **fields).json()["prompt"]
            for each in turns
        ]
        for before, after in pairwise(prompts):
            assert after.startswith(before)


def test_a_history_as_a_loose_client_keeps_it_is_rendered_whole(served):
    loose = {"id": 1, "function": {"name": "look", "arguments": '["alpaca1x"]'}}
    messages = [
        *history("U"),
        {"role": "assistant", "tool_calls": [loose]},
        {"role": "tool", "tool_call_id": 1, "content": "alpaca2x"},
        {"role": "assistant"},
        {"role": "user", "content": "alpaca3x"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "alpaca4x"}]},
        {"role": "user", "content": "alpaca5x"},
    ]
    answer = rendered(served, "xml-thinking", messages, tools=TOOLS).text
    assert re.findall(r"alpaca(\d)x", answer) == list("012345"), answer


def test_a_tools_schema_suits_the_template_if_the_original_does(served, model):
    schemas = [{"type": "array", "items": {}}, {"anyOf": [{"type": "string"}, {"type": "null"}]}, {}]
    for schema in schemas if len(offers(served, model)) > 1 else ():
        body = {
            "model": model,
            "messages": history("U"),
            "tools": [tool("store", values=schema)],
            "max_tokens": 1,
        }
        assert ask(served, "chat", body).error is None
        assert "store" in last_prompt(served, model)


@pytest.mark.parametrize(
    ("name", "letters", "changes"),
    [
        ("none", "DDAUSPTTSXTUUAU", None),
        ("no-type-lists", "SUE", "one-prefill"),
        ("system-first", "SUAU", None),
        ("system-first", "SSUASU", "system-merged, late-system-as-user"),
    ],
)
def test_only_what_the_template_needs_is_changed_and_the_header_says_so(served, name, letters, changes):
    assert rendered(served, name, history(letters)).headers.get("X-Gateway-Adapted") == changes
