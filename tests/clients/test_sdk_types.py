"""Each block, item and tool of the installed SDKs reaches the prompt, is named as left out or is refused."""

import collections.abc
import itertools
import json
import re
import typing

import ollama
import pytest
from anthropic import types as claude
from anthropic.types import beta as claude_beta
from openai.types import beta as openai_beta
from openai.types import chat, responses
from typing_extensions import is_typeddict

from gateway.core.edits import without
from gateway.core.errors import GatewayError
from gateway.dialects.anthropic.request import translate as from_messages
from gateway.dialects.chat import Chat
from gateway.dialects.responses.request import translate as from_responses
from tests.support.served import Served
from tests.support.templates import OWN, SHOW_PROMPTS, last_prompt, model_with

# Text fields that are ids, settings or signatures. Any other, a new one too, is for the model to read.
NOT_WORDS = re.compile(
    r"(.*_)?(id|ids|url|signature|fingerprint|namespace|toolset_name|server_name)|file_data"
)
ALWAYS = {"type", "image_url", "content", "output", "description"}  # optional, but pointless without
HELLO, MORE = {"role": "user", "content": "Hello"}, {"role": "user", "content": "Go on."}
USED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]}
CALLED = {"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TRANSLATE = {"responses": from_responses, "messages": from_messages}
_numbers = itertools.count()


def members(hint):
    """The typed dictionaries in a union or a list, in order."""
    if is_typeddict(hint):
        return [hint]
    return [each for inner in typing.get_args(hint) for each in members(inner)]


def field(kind, name):
    return typing.get_type_hints(kind)[name]


def sample(hint, key="", also=ALWAYS):
    """A value with what is required and `also`, and a word of its own wherever the model should read one."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if is_typeddict(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        return {
            name: sample(each, name, also)
            for name, each in hints.items()
            if typing.get_origin(each) is typing.Required or name in also
        }
    if origin is typing.Literal:
        return inner[0]
    if origin is dict or hint is object:
        return {"title": sample(str)} if key in ("input_examples", "output_schema") else {}
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "Sequence" in str(origin):
        return [sample(inner[0], key, also)]
    if inner:
        return sample(inner[0], key, also)
    if hint is str:
        return "{}" if key == "arguments" else "1" if NOT_WORDS.fullmatch(key) else f"word{next(_numbers)}x"
    return {bool: True, int: 1, float: 1.0}.get(hint, "1")


def optional_fields(hint, depth=3):
    hints = [each for kind in members(hint) for each in typing.get_type_hints(kind).items()] if depth else []
    return {name for key, inner in hints for name in (key, *optional_fields(inner, depth - 1))}


def samples(union):
    """Of each type the least, and that with each optional field that has words: a header may hide a loss."""
    for kind in members(union):
        yield (least := sample(kind))
        for name in sorted(optional_fields(kind)):
            if str(value := sample(kind, also=ALWAYS | {name})).count("word") > str(least).count("word"):
                yield value


def turn(role, *blocks):
    return {"messages": [HELLO, {"role": role, "content": list(blocks)}, MORE]}


def block(each):
    if each["type"] in ("tool_addition", "tool_removal"):
        return turn("system", each) | {"tools": [{"name": each["tool"]["name"]}]}
    mine = each["type"] in ("text", "image", "document", "search_result", "tool_result")
    return turn("user", each) if mine else {"messages": [HELLO, {"role": "assistant", "content": [each]}]}


def result(each):
    results = [{"type": "tool_result", "tool_use_id": "1", "content": [each]}]
    return {"messages": [HELLO, USED, {"role": "user", "content": results}]}


def item(each):
    return {"input": [HELLO, each, CALLED, {"type": "function_call_output", "call_id": "1", "output": ""}]}


# Where the types of each union can stand in a request.
SITES = {
    "chat": [
        (chat.ChatCompletionMessageParam, lambda each: {"messages": [HELLO, each, MORE]}),
        (chat.ChatCompletionContentPartParam, lambda each: turn("user", each)),
        (field(chat.ChatCompletionAssistantMessageParam, "content"), lambda each: turn("assistant", each)),
        (chat.ChatCompletionToolUnionParam, lambda each: {"messages": [HELLO], "tools": [each]}),
        (
            chat.ChatCompletionMessageToolCallUnionParam,
            lambda each: {"messages": [HELLO, {"role": "assistant", "tool_calls": [each]}, MORE]},
        ),
    ],
    "responses": [
        (responses.ResponseInputItemParam | openai_beta.BetaResponseInputItemParam, item),
        (responses.ResponseInputContentParam, lambda each: item({"role": "user", "content": [each]})),
        (
            responses.ResponseFunctionCallOutputItemParam,
            lambda each: item({"type": "function_call_output", "call_id": "1", "output": [each]}),
        ),
        (responses.ToolParam, lambda each: {"input": "Hello", "tools": [each]}),
    ],
    "messages": [
        (claude.ContentBlockParam | claude_beta.BetaContentBlockParam, block),
        (field(claude_beta.BetaToolResultBlockParam, "content"), result),
        (
            field(claude_beta.BetaRequestDocumentBlockParam, "source"),
            lambda each: turn("user", {"type": "document", "source": each}),
        ),
        (
            field(claude_beta.BetaRequestToolAdditionBlockParam, "tool"),
            lambda each: (
                turn("system", {"type": "tool_addition", "tool": each})
                | {"tools": [{"name": each["name"]}] if each["type"] == "tool_reference" else []}
            ),
        ),
        (
            claude.ToolUnionParam | claude_beta.BetaToolUnionParam,
            lambda each: {"messages": [HELLO], "tools": [each]},
        ),
    ],
}
# So that refusing or leaving out everything does not pass.
MUST_REACH = {
    "chat": "text refusal function custom",
    "responses": "message input_text function custom namespace local_shell apply_patch shell reasoning "
    "additional_tools agent_message function_call custom_tool_call custom_tool_call_output shell_call "
    "shell_call_output local_shell_call local_shell_call_output apply_patch_call apply_patch_call_output",
    "messages": "text content search_result thinking tool_use tool_result tool_reference compaction custom "
    "tool_addition tool_definition bash_20250124 text_editor_20250728 memory_20250818",
}


@pytest.fixture(scope="module")
def served(fetched):
    model = model_with(OWN / "xml-thinking.jinja")
    with Served({"models": {"chat": model}, "open": ["slots"]}, env=SHOW_PROMPTS) as served:
        yield served


def fate(served, api, value, request):
    response = served.post(PATHS[api], request | {"model": "chat", "max_tokens": 1})
    if response.status_code != 200:
        error = response.json()["error"]
        is_clear = response.status_code in (400, 404) and (error["param"] or "support" in error["message"])
        return "refused" if is_clear else f"failed: {response.text}"
    if {"x-gateway-dropped-tools", "x-gateway-dropped-input"} & response.headers.keys():
        return "left out"
    prompt, kind = last_prompt(served, "chat"), value.get("type", "")
    if kind in ("tool_removal", "configuration_update"):  # settings, which tests/dialects follows
        return "applied"
    if "cannot see images" in prompt:
        return "left out" if "tool-images-as-notes" in response.headers["X-Gateway-Adapted"] else "lost"
    words = re.findall(r"word\d+x", str(value)) or [value.get("name") or kind.removesuffix("_call")]
    return "reached" if all(word in prompt for word in words) else f"lost: {value}"


@pytest.mark.parametrize("api", SITES)
def test_nothing_is_lost_in_silence(served, api):
    fates, seen = collections.defaultdict(set), set()
    for at, (union, place) in enumerate(SITES[api]):
        assert members(union)
        for value in samples(union):
            if value.get("type") == "reasoning":
                value["summary"] = []  # it only repeats the content
            if value.get("content") and value.get("type") in ("reasoning", "compaction"):
                value = without(value, "encrypted_content", "tool_changes")  # the same again, and settings
            if value.get("role") == "function" or value.get("type") == "function_call_output":
                value["name"] = "a"  # which pairs it with its call
            if (shape := (at, re.sub(r"word\d+x", "", str(value)))) not in seen:
                seen.add(shape)
                fates[fate(served, api, value, place(value))].add(value.get("type") or value["role"])
    assert {key: kinds for key, kinds in fates.items() if key.startswith(("lost", "failed"))} == {}
    assert set(MUST_REACH[api].split()) - fates["reached"] == set()


@pytest.mark.parametrize(
    ("fields", "dropped"),
    [
        ({"reasoning_details": [{"type": "reasoning.text", "text": "word1x"}]}, None),
        ({"reasoning_details": [{"type": "reasoning.summary", "summary": "word1x"}]}, None),
        ({"thinking_blocks": [{"type": "thinking", "thinking": "word1x"}]}, None),
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "word1x"}]}, "reasoning_details"),
        ({"thinking": "word1x"}, None),
        ({"audio": {"id": "word1x"}}, "audio"),
        ({"name": "word1x"}, "name"),
    ],
)
def test_what_routers_add_to_an_assistants_message_is_read_or_named(served, fields, dropped):
    said = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "a"}}]} | fields
    messages = [HELLO | {"name": "Ada"}, said, {"role": "tool", "tool_call_id": "1", "content": "ok"}]
    response = served.post(PATHS["chat"], {"model": "chat", "messages": messages, "max_tokens": 1})
    prompt = last_prompt(served, "chat")
    assert (response.headers.get("X-Gateway-Dropped-Input"), "word1x" in prompt) == (dropped, not dropped)
    assert "Ada: Hello" in prompt and response.headers["X-Gateway-Adapted"] == "names-as-text"


def test_a_chats_web_search_is_named_as_left_out(served):
    body = {"model": "chat", "messages": [HELLO], "max_tokens": 1, "web_search_options": {}}
    assert served.post(PATHS["chat"], body).headers["X-Gateway-Dropped-Input"] == "web_search_options"


def test_every_field_of_an_ollama_message_is_read(served):
    call = {"function": {"name": "word1x", "arguments": {"a": "word2x"}}}
    said = {"role": "assistant", "content": "word3x", "thinking": "word4x", "tool_calls": [call]}
    answered = {"role": "tool", "tool_name": "word1x", "content": "word5x"}
    assert ollama.Message.model_fields.keys() == {*said, *answered, "images"}
    body = {"model": "chat", "messages": [HELLO, said, answered], "options": {"num_predict": 1}}
    assert served.post("/api/chat", body).status_code == 200
    assert len(set(re.findall(r"word\dx", last_prompt(served, "chat")))) == 5
    seeing = served.post("/api/chat", body | {"messages": [HELLO | {"images": ["AAAA"]}]})
    assert seeing.status_code == 400 and "image" in seeing.json()["error"]


def spoilt(value):
    """Copies of a value, each with one part of a wrong type."""
    yield from (None, 1, "x", [1], [{}], {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in spoilt(value[key]))
    elif isinstance(value, list) and value:
        yield from ([each, *value[1:]] for each in spoilt(value[0]))


@pytest.mark.parametrize("api", SITES)
def test_a_field_of_the_wrong_type_is_an_error_of_the_request(api):
    refused, mark = 0, {"type": "mark"}
    for union, place in SITES[api]:
        request = json.dumps(place(mark))
        for value in itertools.chain(*map(spoilt, samples(union))):
            body = json.loads(request.replace(json.dumps(mark), json.dumps(value)))
            try:
                Chat().read(body if api == "chat" else TRANSLATE[api](body).body)
            except GatewayError as error:
                refused += error.status == 400
    assert refused > 100
