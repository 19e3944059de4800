"""Ollama's API, through its Python client where that can say it, and as raw HTTP where it cannot."""

import json
import math
import re
from datetime import UTC, datetime

import ollama
import pytest
from pydantic import BaseModel, Field

from tests.support.answers import RECITAL
from tests.support.models.puppet import puppet_model
from tests.support.served import EMBED, ONE_THREAD, Served, chat_model, until
from tests.support.services.hub import Hub

GREEDY = {"temperature": 0, "num_predict": 8}
HELLO = [{"role": "user", "content": "Say hello."}]
LONG = "apples and oranges " * 400

WEATHER_CALL = [
    "<tool_call>",
    '\n{"name": "weather", "arguments": {"city": "Paris", "days": 1}}',
    "\n</tool_call>",
]
INFILL_TOKENS = {"pre": 8, "suf": 9, "mid": 10}  # special tokens that the starter has no other use for
THINKING_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""


class City(BaseModel):
    name: str = Field(max_length=12)
    capital: bool


def weather(city: str, days: int | str = 1):
    """Get the weather.

    Args:
      city: The city
    """


@pytest.fixture
def client(gateway):
    return ollama.Client(gateway.url, trust_env=False)


@pytest.fixture(scope="module")
def private(fetched, tmp_path_factory):
    """For loading, unloading and pulling, and with a starter that is made to think and to fill in."""
    template = tmp_path_factory.mktemp("ollama") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    infill = ",".join(f"tokenizer.ggml.fim_{part}_token_id=int:{id}" for part, id in INFILL_TOKENS.items())
    args = [*ONE_THREAD, "--chat-template-file", str(template), "--override-kv", infill]
    config = {
        "models": {
            "embed": {"source": EMBED, "args": ONE_THREAD},
            "other": chat_model(args=args),
            "caller": puppet_model(WEATHER_CALL),
        },
        "api_keys": [{"name": "root", "key": "root-key", "admin": True}],
        "anonymous": {"models": ["embed"]},
        "cluster_secret": "between-us",
    }
    with Served(config, key="root-key") as served:
        yield served


@pytest.fixture
def admin(private):
    return ollama.Client(private.url, headers={"Authorization": "Bearer root-key"}, trust_env=False)


def lines(response):
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]


@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_chat_gives_the_text_and_counts_of_the_openai_route(build, request):
    served = request.getfixturevalue(build)
    client = ollama.Client(served.url, trust_env=False)
    messages = [{"role": "user", "content": RECITAL}]
    body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 4}
    expected = served.post("/v1/chat/completions", body).json()
    options = GREEDY | {"num_predict": 4}
    whole = client.chat("Chat:latest", messages, options=options)
    parts = list(client.chat("Chat:latest", messages, options=options, stream=True))

    assert whole.message.content == expected["choices"][0]["message"]["content"]
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert [part.done for part in parts] == [False] * 4 + [True]
    for last in (whole, parts[-1]):
        assert (last.model, last.done_reason, last.eval_count) == ("Chat:latest", "length", 4)
        assert last.prompt_eval_count == expected["usage"]["prompt_tokens"]
        assert 0 < last.eval_duration < last.total_duration
        assert 0 < last.prompt_eval_duration < last.total_duration


def test_curl_gets_a_stream_unless_it_says_otherwise(gateway):
    body = {"model": "chat", "prompt": "Hi", "format": "", "keep_alive": None, "options": GREEDY}
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    *said, last = lines(gateway.post("/api/generate", body, headers=form))
    assert all(each["response"] and not each["done"] for each in said) and last["done"]
    assert datetime.fromisoformat(last["created_at"]).tzinfo == UTC


def test_generate_applies_the_template_unless_raw(client):
    templated = client.generate("chat", RECITAL, system="Be brief.", options=GREEDY)
    prompt = (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        f"<|im_start|>user\n{RECITAL}<|im_end|>\n<|im_start|>assistant\n"
    )
    raw = list(client.generate("chat", prompt, raw=True, options=GREEDY, stream=True))
    assert "".join(part.response for part in raw) == templated.response != ""
    assert raw[-1].prompt_eval_count == templated.prompt_eval_count


def test_a_suffix_needs_a_model_that_fills_in(client):
    with pytest.raises(ollama.ResponseError, match=r"(?i)infill") as raised:
        client.generate("chat", "def add(a, b):", suffix="return c", options=GREEDY)
    assert raised.value.status_code == 501


def test_a_suffix_is_part_of_the_prompt(admin):
    ask = {"model": "other", "prompt": "one two three", "options": GREEDY | {"num_predict": 3}}
    whole = admin.generate(**ask, suffix="four")
    parts = list(admin.generate(**ask, suffix="four", stream=True))
    assert "".join(part.response for part in parts) == whole.response != ""
    assert (parts[-1].done_reason, parts[-1].eval_count) == (whole.done_reason, whole.eval_count)
    assert admin.generate(**ask, suffix="four five").prompt_eval_count == whole.prompt_eval_count + 1


def test_think_turns_reasoning_on_and_keeps_it_out_of_the_text(admin):
    options = GREEDY | {"num_predict": 4}
    parts = list(admin.chat("other", HELLO, think=True, options=options, stream=True))
    assert any(part.message.thinking for part in parts) and not any(part.message.content for part in parts)
    plain = admin.generate("other", "Say hello.", think=False, options=options)
    assert plain.response and not plain.thinking


def test_format_holds_the_answer_to_a_schema(client):
    ask = [{"role": "user", "content": "Describe Paris as JSON."}]
    answer = client.chat("chat", ask, format=City.model_json_schema(), options={"temperature": 0})
    assert answer.done_reason == "stop"
    City.model_validate_json(answer.message.content)
    assert client.generate("chat", "Hi", format="json", options=GREEDY).response.lstrip()[0] == "{"


@pytest.mark.parametrize("raw", [False, True])
def test_a_grammar_is_obeyed_and_a_stop_within_it_is_a_cut(gateway, raw):
    body = {"model": "chat", "prompt": "Count.", "raw": raw, "grammar": 'root ::= "one two"', "stream": False}
    whole = gateway.post("/api/generate", body).json()
    assert (whole["response"], whole["done_reason"]) == ("one two", "stop")
    stopped = lines(gateway.post("/api/generate", body | {"stream": True, "options": {"stop": ["two"]}}))
    assert stopped[-1]["done_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_arrives_whole_and_its_result_can_be_sent_back(admin, stream):
    ask = [{"role": "user", "content": "Call the weather tool for Paris."}]
    answer = admin.chat("caller", ask, tools=[weather], stream=stream, options=GREEDY | {"num_predict": 60})
    (message,) = [part.message for part in (answer if stream else [answer]) if part.message.tool_calls]
    (call,) = message.tool_calls
    assert call.function.name == "weather" and isinstance(call.function.arguments["city"], str)

    result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
    assert admin.chat("caller", [*ask, message, result], options=GREEDY | {"num_predict": 2}).done


def test_logprobs_come_with_as_many_alternatives_as_asked(client):
    options = GREEDY | {"num_predict": 2}
    for top, raw in ((0, False), (2, True)):
        answer = client.generate("chat", "Hi", raw=raw, logprobs=True, top_logprobs=top, options=options)
        assert "".join(each.token for each in answer.logprobs) == answer.response
        assert [len(each.top_logprobs or ()) for each in answer.logprobs] == [top, top]


def test_num_ctx_neither_reloads_nor_cuts(gateway, client):
    before = gateway.pids("chat")
    counts = {
        client.chat("chat", HELLO, options={"num_predict": 1, "num_ctx": size}).prompt_eval_count
        for size in (4, 131072)
    }
    assert len(counts) == 1 and gateway.pids("chat") == before


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"format": "json", "grammar": 'root ::= "a"'}, 400, "grammar"),
        ({"format": {"type": "integer", "minimum": 2, "maximum": 1}}, 422, "format"),
        ({"options": {"temperature": "hot"}}, 400, "options.temperature"),
        ({"options": {"num_predict": 1.5}}, 400, "options.num_predict"),
        ({"keep_alive": "soon"}, 400, "keep_alive"),
        ({"prompt": LONG}, 400, "prompt"),
    ],
)
def test_an_error_names_ollamas_own_field(gateway, fields, status, param):
    response = gateway.post("/api/generate", {"model": "chat", "prompt": "Hi"} | fields)
    assert (response.status_code, response.json()["param"]) == (status, param)
    assert f"`{param}`" in response.json()["error"]


def test_an_image_for_a_model_without_eyes_is_refused(client):
    with pytest.raises(ollama.ResponseError, match="image input is not supported") as raised:
        client.generate("chat", "What is this?", images=[b"\x89PNG"])
    assert raised.value.status_code == 400


def test_embeddings_are_those_of_the_openai_route(gateway, client):
    texts = ["a cat", "the stock market"]
    expected = gateway.post("/v1/embeddings", {"model": "embed", "input": texts}).json()
    answer = client.embed("embed", texts)
    assert answer.prompt_eval_count == expected["usage"]["prompt_tokens"]
    for vector, row in zip(answer.embeddings, expected["data"], strict=True):
        assert vector == pytest.approx(row["embedding"], abs=1e-2)

    (short,) = client.embed("embed", texts[0], dimensions=16).embeddings
    assert len(short) == 16 and math.hypot(*short) == pytest.approx(1, abs=1e-5)
    older = client.embeddings("embed", texts[0]).embedding
    assert [each / math.hypot(*older) for each in older] == pytest.approx(answer.embeddings[0], abs=1e-2)


@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_a_long_input_is_cut_to_the_context_between_its_special_tokens(build, request):
    client = ollama.Client(request.getfixturevalue(build).url, trust_env=False)
    fitting = client.embed("embed", "cat dog " * 255, truncate=False)
    cut = client.embed("embed", "cat dog " * 255 + "economics " * 300_000)
    assert cut.prompt_eval_count == fitting.prompt_eval_count == 512
    assert cut.embeddings[0] == pytest.approx(fitting.embeddings[0], abs=1e-5)


def test_only_the_long_inputs_of_a_list_are_cut(client):
    spaced = ("cat" + " " * 40) * 600  # so that the first guess at how much to tokenize falls short
    assert client.embed("embed", ["a cat", spaced]).prompt_eval_count == 4 + 512


def test_without_truncate_a_long_input_is_an_error(client):
    with pytest.raises(ollama.ResponseError, match=r"`input\[1\]` exceeds the available context"):
        client.embed("embed", ["a cat", LONG], truncate=False)
    with pytest.raises(ollama.ResponseError, match="`prompt` exceeds the available context"):
        client.embeddings("embed", LONG)


def test_list_and_show_describe_the_models(client):
    listed = {model.model: model for model in client.list().models}
    assert set(listed) == {"chat:latest", "embed:latest", "rerank:latest"}
    assert re.fullmatch("[0-9a-f]{64}", listed["chat:latest"].digest)
    shown = client.show("gpt-4o-mini")
    assert (shown.details.family, shown.details.parameter_size) == ("llama", "134.52M")
    assert shown.modelinfo["llama.context_length"] == 1024
    assert shown.capabilities == ["completion", "tools"]
    assert client.show("embed").capabilities == ["embedding"]


def test_an_empty_request_loads_and_unloads(private):
    client = ollama.Client(private.url, trust_env=False, headers={"x-api-key": "root-key"})
    for name in ("other", "caller"):
        client.generate(name, keep_alive=0)
    assert client.generate("embed", keep_alive="1h30m").done_reason == "load"
    (running,) = client.ps().models
    assert (running.context_length, running.size_vram) == (512, 0) and running.size > 0
    assert 3600 < (running.expires_at - datetime.now(UTC)).total_seconds() <= 5400

    assert client.chat("embed", [], keep_alive=-1).done_reason == "load"
    assert client.ps().models[0].expires_at.year > datetime.now(UTC).year + 100
    assert client.chat("embed", [], keep_alive=0).done_reason == "unload"
    assert not client.ps().models

    assert client.embed("embed", "a cat", keep_alive=0).embeddings
    until(lambda: not client.ps().models)
    client.generate("embed")  # and the last request's `keep_alive` went with its process
    assert (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds() > 60


def test_a_caller_sees_only_its_own_models(private):
    client = ollama.Client(private.url, trust_env=False)
    assert [model.model for model in client.list().models] == ["embed:latest"]
    for refused in (lambda: client.show("other"), lambda: client.generate("other", keep_alive=0)):
        with pytest.raises(ollama.ResponseError) as raised:
            refused()
        assert raised.value.status_code == 403


def test_pull_needs_an_admin_and_the_configs_leave(private, admin):
    assert admin.pull("embed").status == "success"
    assert [step.status for step in admin.pull("embed", stream=True)][-1] == "success"
    with pytest.raises(ollama.ResponseError, match="admin"):
        ollama.Client(private.url, trust_env=False).pull("embed")
    with pytest.raises(ollama.ResponseError, match="allow_pull"):
        list(admin.pull("hf.co/someone/some-model", stream=True))


def test_pull_reports_a_download_and_the_model_is_then_served(fetched, tmp_path):
    name = "hf.co/owner/mini:Q8_0"
    with Hub() as hub:
        hub.add("owner/mini", {"mini-Q8_0.gguf": fetched[EMBED]})
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path)}
        config = {"llama_server": str(fetched[None].server), "allow_pull": ["owner/*"]}
        with Served(config | {"models": {"embed": {"source": str(fetched[EMBED])}}}, env) as served:
            client = ollama.Client(served.url, trust_env=False)
            *steps, last = client.pull(name, stream=True)
            assert last.status == "success"
            assert max(step.completed or 0 for step in steps) == fetched[EMBED].stat().st_size
            assert name in [model.model for model in client.list().models]
            assert len(client.embed(name, "a cat").embeddings[0]) == 384


def test_a_front_offers_the_same(private):
    with Served({"nodes": [private.url], "cluster_secret": "between-us"}) as front:
        client = ollama.Client(front.url, trust_env=False)
        parts = list(client.chat("other", HELLO, options=GREEDY | {"num_predict": 2}, stream=True))
        assert (parts[-1].done_reason, parts[-1].eval_count) == ("length", 2)
        with pytest.raises(ollama.ResponseError, match=r"`options\.top_p`"):
            client.chat("other", HELLO, options={"top_p": -1})
        assert client.embed("embed", LONG).prompt_eval_count == 512
        assert client.show("embed").details.family == "bert"

        client.generate("embed", keep_alive=0)
        assert not private.model("embed")["loaded"]
        client.generate("embed", keep_alive="2h")
        assert private.model("embed")["expires_in"] > 3600


def test_push_is_refused_with_what_to_do(client):
    with pytest.raises(ollama.ResponseError, match="does not push; "):
        client.push("chat")
