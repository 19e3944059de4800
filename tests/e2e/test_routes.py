"""The OpenAI and llama.cpp routes, on the real starter models."""

import base64
import json
import math
import socket
from array import array
from urllib.parse import urlsplit

import pytest

from tests.support.answers import TOOLS, chat, read
from tests.support.apis import ask
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.served import Served, chat_model, until

CHAT = "/v1/chat/completions"
BUILDS = pytest.mark.parametrize("build", ["gateway", "old_gateway"])


def outline(value):
    """The keys and types of a JSON value."""
    if isinstance(value, dict):
        return {key: outline(inner) for key, inner in value.items()}
    return [outline(inner) for inner in value] if isinstance(value, list) else type(value).__name__


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(logprobs=True, top_logprobs=2)),
        (CHAT, chat(n=2)),
        (CHAT, chat(tools=TOOLS, logprobs=True, top_logprobs=1)),
        ("/v1/completions", {"prompt": ["One, two,", "a b c"], "logprobs": 1}),
        ("/completion", {"prompt": [504, " cat"], "n_probs": 2, "return_tokens": True}),
        ("/completion", {"prompt": "Hi", "response_fields": ["content", "generation_settings/n_predict"]}),
    ],
)
def test_an_assembled_answer_is_what_the_backend_itself_would_give(gateway, path, body):
    body = body | {"model": "chat", "max_tokens": 3, "temperature": 0, "cache_prompt": False}
    ours, theirs = gateway.post(path, body), gateway.backend("chat").post(path, json=body)
    assert read(ours).text == read(theirs).text
    assert outline(ours.json()) == outline(theirs.json())


def test_llamas_own_lookups(gateway):
    tokens = gateway.post("/tokenize", {"content": "Hello there"}).json()["tokens"]
    assert gateway.post("/detokenize", {"tokens": tokens}).json()["content"] == "Hello there"
    assert gateway.post("/apply-template", chat("Hi")).json()["prompt"].endswith("<|im_start|>assistant\n")
    assert gateway.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 1024
    error = gateway.post("/infill", {"input_prefix": "a", "input_suffix": "b"}).json()["error"]
    assert (error["code"], error["reason"]) == (501, "unsupported_by_backend")


def test_a_request_finds_its_model_by_alias_or_by_kind(gateway):
    assert gateway.post(CHAT, chat(model="GPT-4o-mini:latest", max_tokens=1)).json()["model"] == "chat"
    documents = ["Paris is the capital of France.", "Llamas hum."]
    ranked = gateway.post("/v1/rerank", {"query": "What is the capital of France?", "documents": documents})
    assert ranked.json()["results"][0]["index"] == 0
    assert "for embedding" in read(gateway.post(CHAT, chat(model="embed"))).error["message"]
    assert "the nearest is 'chat'" in read(gateway.post(CHAT, chat(model="chatt"))).error["message"]
    assert "chatt" not in gateway.http.get("/metrics").text


@BUILDS
def test_rerank_takes_documents_as_objects_and_returns_them(request, build):
    served = request.getfixturevalue(build)
    body = {"query": "a pet", "documents": ["a tax form", {"text": "a small dog", "id": 7}]}
    assert "document" not in served.post("/v1/rerank", body).json()["results"][0]
    results = served.post("/v1/rerank", body | {"return_documents": True}).json()["results"]
    ranked = [each["document"] for each in sorted(results, key=lambda each: -each["relevance_score"])]
    assert ranked == [{"text": "a small dog"}, {"text": "a tax form"}]
    assert read(served.post("/v1/rerank", body | {"documents": [{"id": 7}]})).error["param"] == "documents"


@BUILDS
@pytest.mark.parametrize(
    ("path", "make", "param"),
    [
        ("/v1/embeddings", lambda text: {"input": ["a", text]}, "input[1]"),
        ("/v1/rerank", lambda text: {"query": "a b", "documents": [text]}, "documents[0]"),
    ],
)
def test_the_count_of_an_input_is_exact_at_the_boundary(request, build, path, make, param):
    served = request.getfixturevalue(build)
    error = read(served.post(path, make("hello " * 550))).error
    assert (error["param"], error["n_ctx"]) == (param, 512) and "raise" not in error["message"]
    fitting = 550 - (error["n_prompt_tokens"] - 512)
    usage = served.post(path, make("hello " * fitting)).json()["usage"]["prompt_tokens"]
    assert usage == 512 + 3 * (path == "/v1/embeddings")
    assert read(served.post(path, make("hello " * (fitting + 1)))).error["n_prompt_tokens"] == 513


@pytest.mark.parametrize("build", [None, 9222])
def test_the_count_of_a_chat_is_exact_and_truncation_keeps_what_matters(fetched, build):
    model = chat_model(source=str(puppet(SMALL_TALK, trained_context=8192)), context=256, preload=True)
    with Served({"llama_build": build, "models": {"chat": model}}) as served:

        def ask(words):
            return read(served.post(CHAT, chat(" ".join(["hello"] * words), tools=TOOLS, max_tokens=1)))

        error = ask(300).error
        assert "trained for 8192" in error["message"] and "raise" not in ask(9000).error["message"]
        fitting = 300 - (error["n_prompt_tokens"] - 255)
        assert ask(fitting).usage["prompt_tokens"] == 255
        assert ask(fitting + 1).error["n_prompt_tokens"] == 256

        served.reconfigure(served.config | {"models": {"chat": model | {"overflow": "truncate"}}})
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        old = [
            {"role": "user", "content": "hello " * 120},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
        ]
        system, last = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
        response = served.post(CHAT, chat(max_tokens=1, messages=[system, *old * 3, last]))
        kept = served.post(CHAT, chat(max_tokens=1, messages=[system, *old, last]))
        assert response.headers["X-Gateway-Truncated-Turns"] == "2"
        assert response.json()["usage"]["prompt_tokens"] == kept.json()["usage"]["prompt_tokens"]
        assert ask(300).code == "context_length_exceeded"


@BUILDS
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
@pytest.mark.parametrize(
    ("stop", "max_tokens", "text"),
    [(" two three X", 3, "one two three"), (" four X", 30, "one two three four")],
)
def test_text_held_back_for_a_stop_string_is_not_lost(request, build, path, stop, max_tokens, text):
    body = chat(prompt="Hi", grammar='root ::= "one two three four"', max_tokens=max_tokens)
    body["logit_bias"] = [[word, 50] for word in ("one", " two", " three", " four")]
    for streaming in (True, False):
        answer = read(request.getfixturevalue(build).post(path, body | {"stop": [stop], "stream": streaming}))
        assert answer.text == text


@pytest.mark.parametrize("n", [1, 2])
def test_a_stop_string_in_mid_grammar_is_reported_as_a_cut(gateway, n):
    answer = read(gateway.post(CHAT, chat(grammar='root ::= "one;two"', stop=";", n=n)))
    assert (answer.text, answer.finish) == ("one" * n, "length")


@pytest.mark.parametrize("streaming", [True, False])
def test_a_client_that_hangs_up_frees_its_slot(gateway, streaming):
    backend, url = gateway.backend("chat"), urlsplit(gateway.url)
    body = json.dumps(chat(max_tokens=900, ignore_eos=True, stream=streaming)).encode()
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(
            b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
            % (CHAT.encode(), len(body), body)
        )
        busy = until(lambda: [slot["id"] for slot in backend.get("/slots").json() if slot["is_processing"]])
    until(lambda: not backend.get("/slots").json()[busy[0]]["is_processing"])
    assert backend.get("/slots").json()[busy[0]]["next_token"][0]["n_decoded"] < 200
    until(lambda: gateway.model("chat")["busy"] == 0)  # once the gateway has seen the slot idle too
    assert gateway.metric("requests_total", code="client_closed")


def test_grammar_gives_the_verdict_of_generation_and_tests_samples(gateway):
    for constraint in (
        {"grammar": "root ::= answr"},
        {"grammar": 'root ::= "a"{5,2}'},
        {"json_schema": {"type": "x"}},
    ):
        checked, generated = gateway.post("/grammar", constraint), gateway.post(CHAT, chat(**constraint))
        assert (checked.status_code, checked.json()) == (generated.status_code, generated.json())
        assert checked.status_code in (400, 422)
    report = gateway.post("/grammar", {"grammar": 'root ::= "yes" | "no"', "samples": ["no", "maybe"]}).json()
    assert [sample["valid"] for sample in report["samples"]] == [True, False]
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    report = gateway.post("/grammar", {"json_schema": schema, "samples": ["[1]", [1, 1]]}).json()
    assert (report["relaxed"], [sample["valid"] for sample in report["samples"]]) == (
        ["/uniqueItems"],
        [True, False],
    )
    assert (
        gateway.post(CHAT, chat(json_schema=schema, max_tokens=1)).headers["X-Gateway-Relaxed"]
        == "/uniqueItems"
    )


def test_logs_are_json_with_request_ids_and_no_prompts(gateway):
    response = gateway.post(CHAT, chat("a private matter", max_tokens=1), headers={"X-Request-Id": "mine-1"})
    assert response.headers["X-Request-Id"] == "mine-1"
    line = until(lambda: [line for line in gateway.log.splitlines() if "mine-1" in line])[0]
    assert json.loads(line)["code"] == "ok"
    assert "private matter" not in gateway.log


def test_a_limit_and_a_seed_in_args_hold(fetched):
    model = puppet_model(args=["--threads", "1", "--n-predict", "2", "--seed", "7"])
    with Served({"models": {"chat": model}}) as served:
        native = served.post("/completion", {"prompt": "Hi"}).json()
        assert (native["tokens_predicted"], native["generation_settings"]["seed"]) == (2, 7)
        assert served.post("/v1/responses", {"input": "Tell a story."}).json()["status"] == "incomplete"


def test_several_prompts_keep_their_held_text_and_sum_their_usage(gateway):
    body = {"prompt": ["1, 2, 3,", "1, 2,"], "temperature": 0, "max_tokens": 3}
    stopped = gateway.post("/v1/completions", body | {"stop": ", x"}).json()
    assert stopped["choices"][0]["text"] == " 4,"
    assert gateway.post("/completions", body | {"stop": ", x"}).json()[0]["content"] == " 4,"
    for fields in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        usage = read(gateway.post("/v1/completions", body | fields)).usage
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (8 + 5, 6)


def test_a_schema_meets_a_stop_string_and_a_prefill(gateway):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert read(gateway.post(CHAT, chat(json_schema=schema, stop="}"))).finish == "length"
    for prefill, code in (
        ('{"a":', None),
        ('{"b":', "conflicting_constraints"),
        ("Sure", "conflicting_constraints"),
    ):
        body = chat(json_schema=schema)
        body["messages"].append({"role": "assistant", "content": prefill})
        assert read(gateway.post(CHAT, body)).code == code


def test_a_constraint_in_another_servers_spelling_is_not_ignored(gateway):
    for fields in ({"functions": [{"name": "f"}]}, {"guided_json": {"type": "object"}}):
        assert read(gateway.post("/chat/completions", chat(**fields))).error["param"] in fields
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}
    prompt = gateway.post("/apply-template", chat(tools=[*TOOLS, other], tool_choice=choice)).json()["prompt"]
    assert '"f"' in prompt and "other" not in prompt


def test_embeddings_can_be_shortened(gateway):
    full = gateway.post("/embeddings", {"content": "a"}).json()[0]["embedding"][0]
    short = gateway.post("/v1/embeddings", {"input": "a", "dimensions": 2}).json()["data"][0]["embedding"]
    assert short == pytest.approx([value / math.hypot(*full[:2]) for value in full[:2]], abs=1e-4)
    packed = gateway.post(
        "/v1/embeddings", {"input": "a", "dimensions": 2, "encoding_format": "base64"}
    ).json()
    assert list(array("f", base64.b64decode(packed["data"][0]["embedding"]))) == pytest.approx(short)
    assert gateway.post("/v1/embeddings", {"input": "a", "dimensions": 385}).status_code == 400


@pytest.mark.parametrize(
    "fields",
    [{}, {"logprobs": True, "top_logprobs": 2}, {"stop": "Hello there"}, {"logit_bias": [[10813, 100]]}],
    ids=["text", "logprobs", "start of a stop string", "half a character"],
)
def test_a_short_answer_in_one_piece_is_what_a_stream_gives(gateway, fields):
    body = chat(max_tokens=1, **fields)
    plain, streamed = gateway.post(CHAT, body), read(gateway.post(CHAT, body | {"stream": True}))
    assert (read(plain).text, read(plain).finish) == (streamed.text, "length")
    assert plain.json()["usage"]["completion_tokens"] == 1


@BUILDS
def test_every_build_obeys_max_completion_tokens(request, build):
    answer = read(request.getfixturevalue(build).post(CHAT, chat("Tell a story.", max_completion_tokens=2)))
    assert (answer.finish, answer.usage["completion_tokens"]) == ("length", 2)


@pytest.mark.parametrize("build", ["puppet_gateway", "old_puppet_gateway"])
def test_values_that_newer_builds_refuse_keep_their_meaning(request, build):
    served = request.getfixturevalue(build)
    fields = {"repeat_last_n": -1, "dry_penalty_last_n": -1, "adaptive_decay": 1, "top_k": -1}
    answer = served.post("/completion", {"model": "chat", "prompt": "Hi", "n_predict": -2} | fields).json()
    used = answer["generation_settings"]
    assert (used["repeat_last_n"], used["dry_penalty_last_n"], answer["content"]) == (1024, 1024, SMALL_TALK)
    for limit in ("max_tokens", "max_completion_tokens", "n_predict"):
        assert read(served.post(CHAT, chat(**fields, **{limit: -2}))).text == SMALL_TALK
    for api in ("responses", "messages"):
        assert ask(served, api, chat(max_tokens=99, **fields)).text == SMALL_TALK
    options = {"repeat_last_n": -1, "num_predict": -2, "top_k": -1}
    said = served.post("/api/chat", chat(stream=False, options=options)).json()
    assert said["message"]["content"] == SMALL_TALK


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_list_of_prompts_is_answered_without_the_servers_null_events(puppet_gateway, path, streams):
    body = {"model": "chat", "prompt": ["One", "Two", "Three"], "temperature": 0, "stream": streams}
    response = puppet_gateway.post(path, body)
    assert response.status_code == 200 and "data: null" not in response.text
    if path == "/completion" and not streams:
        assert [each["content"] for each in response.json()] == [SMALL_TALK] * 3
    else:
        assert sorted(read(response).text) == sorted(SMALL_TALK * 3)  # the three are interleaved
