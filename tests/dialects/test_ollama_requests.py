"""Ollama's requests, restated for llama-server."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import GatewayError
from gateway.dialects.ollama import history, requests
from gateway.dialects.ollama.vectors import SpecialTokens

HI = [{"role": "user", "content": "Hi"}]


def call(name, **fields):
    return {"function": {"name": name, "arguments": {"city": "Oslo"}}} | fields


def test_sampling_options_are_kept_and_those_that_size_a_model_are_not():
    options = {"num_predict": 5, "top_k": 3, "stop": ["x"], "seed": None, "num_ctx": 9, "grammar": "x"}
    body = requests.chat({"model": "m", "messages": HI, "options": options}).body
    assert body == {"model": "m", "messages": HI, "stream": True, "n_predict": 5, "top_k": 3, "stop": ["x"]}


@pytest.mark.parametrize("limit", [0, -1, -2])
def test_a_limit_below_one_is_no_limit(limit):
    assert "n_predict" not in requests.generate({"prompt": "a", "options": {"num_predict": limit}}).body


@pytest.mark.parametrize("empty", ["", None])
def test_an_empty_field_is_absent(empty):
    fields = dict.fromkeys(("format", "grammar", "think", "system", "template", "suffix"), empty)
    assert requests.generate({"prompt": "Hi"} | fields).body == {
        "model": None,
        "messages": HI,
        "stream": True,
    }


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"context": []}, "/v1/chat/completions"),
        ({"raw": True}, "/v1/completions"),
        ({"template": "{{ .Prompt }}"}, "/v1/completions"),
        ({"suffix": "b"}, "/infill"),
    ],
)
def test_generate_goes_to_the_route_that_fits(fields, path):
    assert requests.generate({"prompt": "a"} | fields).dialect.path == path


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"context": [1, 2]}, "context"),
        ({"template": "[INST] {{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "s"}, "system"),
        ({"raw": True, "suffix": "s"}, "suffix"),
        ({"suffix": "s", "images": ["aGk="]}, "images"),
        ({"images": ["file:///photo.png"]}, "images"),
        ({"format": "yaml"}, "format"),
        ({"think": "hard"}, "think"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"stream": "no"}, "stream"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, param):
    with pytest.raises(GatewayError) as raised:
        requests.generate({"prompt": "a"} | fields)
    assert (raised.value.status, raised.value.details["param"]) == (400, param)


def test_a_level_of_thinking_reaches_the_template():
    assert requests.chat({"messages": HI, "think": "xhigh"}).body["reasoning_effort"] == "xhigh"


def test_an_image_that_was_wrapped_into_lines_is_joined():
    image, text = history.content("What?", {"images": ["aGVs\r\nbG8=\n"]}, "images")
    assert image["image_url"]["url"].endswith(";base64,aGVsbG8=") and text["text"] == "What?"


def test_results_find_their_calls_by_id_by_name_or_by_order():
    turns = [
        {"role": "Assistant", "thinking": "hm", "tool_calls": [call("a"), call("b"), call("c", id="mine")]},
        {"role": "tool", "tool_name": "b"},
        {"role": "tool", "tool_call_id": "mine"},
        {"role": "assistant", "tool_calls": [call("a"), call("a")]},
        {"role": "tool"},
        {"role": "tool"},
    ]
    found = history.messages({"messages": turns})
    made = [each for message in found for each in message.get("tool_calls", ())]
    assert len({each["id"] for each in made}) == 5
    assert [each["tool_call_id"] for each in found if each["role"] == "tool"] == [
        each["id"] for each in made[1:]
    ]
    assert (found[0]["role"], found[0]["reasoning_content"]) == ("assistant", "hm")
    assert made[0]["function"]["arguments"] == '{"city":"Oslo"}'


def test_tools_as_ollamas_clients_write_them_become_valid_schemas():
    from_go = {"function": {"name": "a", "parameters": {"type": "", "properties": None}}}
    from_python = {
        "function": {"name": "b", "parameters": {"properties": {"n": {"type": "integer, string"}}}}
    }
    assert [tool["function"]["parameters"] for tool in history.tools({"tools": [from_go, from_python]})] == [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"n": {"type": ["integer", "string"]}}},
    ]


@pytest.mark.parametrize(
    ("framed", "fitted"), [([7], [1, 2, 3]), ([101, 7], [101, 1, 2]), ([101, 7, 102], [101, 1, 102])]
)
def test_a_cut_keeps_whichever_special_tokens_a_model_has(framed, fitted):
    assert SpecialTokens.around([7], framed).fit([1, 2, 3, 4], 3) == fitted


ANYTHING = st.sampled_from([None, True, 0, -1.5, "", "tool", "json", [], ["a"], [{}], [None], {}, {"a": 1}])


def objects(*keys, **inner):
    fields = dict.fromkeys(keys, ANYTHING) | {key: value | ANYTHING for key, value in inner.items()}
    return st.lists(st.sampled_from(list(fields)), max_size=3).flatmap(
        lambda chosen: st.fixed_dictionaries({key: fields[key] for key in chosen})
    )


FUNCTIONS = objects("arguments", parameters=objects("type", "properties")).map(
    lambda each: {"name": "f"} | each
)
CALLS = st.lists(objects("id", function=FUNCTIONS), max_size=2)
MESSAGES = objects("role", "content", "images", "thinking", "tool_name", "tool_call_id", tool_calls=CALLS)
REQUESTS = objects(
    *("prompt", "suffix", "raw", "images", "format", "grammar", "think", "logprobs", "top_logprobs"),
    messages=st.lists(MESSAGES.map(lambda each: {"role": "tool"} | each), max_size=2),
    tools=CALLS,
    options=objects("num_predict", "stop"),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(REQUESTS)
def test_any_request_is_translated_or_refused(request):
    for translate in (requests.chat, requests.generate):
        with contextlib.suppress(GatewayError):
            assert translate(dict(request)).body["stream"] is True
