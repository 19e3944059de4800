"""With default settings a backend drafts what its prompt already holds, and answers are as without that."""

import json
import signal

import pytest

from tests.support.answers import chat, read, stream, together
from tests.support.apis import APIS, ask
from tests.support.models.puppet import puppet
from tests.support.served import Served, chat_model

WORDS = [f" word number {at};" for at in range(60)]
TEXT = "".join(WORDS)
RAW = {"model": "chat", "prompt": TEXT + " Now say all of that once more:", "temperature": 0}
COUNTING = "Repeat exactly: " + "one two three four five six seven eight nine ten " * 8


@pytest.fixture(scope="module")
def served(fetched):
    model = chat_model(source=str(puppet(WORDS, resumes=True)))
    models = {
        "chat": model,
        "plain": model | {"speculate": False},
        "old": model | {"llama_build": 9222},
        "shared": model | {"context": 768, "slots": 4, "shared_kv": True},
        "real": chat_model(),
    }
    with Served({"models": models}) as served:
        yield served


def accepted(answer):
    """How many drafted tokens the backend kept."""
    return max((event.get("timings") or {}).get("draft_n_accepted", 0) for event in answer.events)


def counts(answer):
    return answer.usage["prompt_tokens"], answer.usage["completion_tokens"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({}, TEXT, "stop"),
        ({"max_tokens": 20}, "".join(WORDS[:20]), "length"),
        ({"stop": ["; word number 21"]}, "".join(WORDS[:21])[:-1], "stop"),
        ({"stop": [WORDS[19] + "X"], "max_tokens": 20}, "".join(WORDS[:20]), "length"),
        ({"grammar": f'root ::= "{"".join(WORDS[:20])}" "!"'}, "".join(WORDS[:20]) + "!", "stop"),
        ({"json_schema": {"const": "".join(WORDS[:20])}}, json.dumps("".join(WORDS[:20])), "stop"),
    ],
    ids=["free", "limit", "stop", "held text", "grammar", "schema"],
)
def test_an_answer_ends_in_mid_draft_where_it_would_have(served, streams, fields, text, finish):
    body = RAW | fields | {"stream": streams, "stream_options": {"include_usage": True}}
    drafted, plain = (read(served.post("/v1/completions", body | {"model": m})) for m in ("chat", "plain"))
    assert (drafted.text, drafted.finish) == (plain.text, plain.finish) == (text, finish)
    assert counts(drafted) == counts(plain)
    assert accepted(drafted) > 0 == accepted(plain)


@pytest.mark.parametrize("api", APIS)
def test_every_api_counts_drafted_tokens(served, api):
    body = chat(TEXT, max_tokens=30, stream=True)
    assert accepted(read(served.post("/v1/chat/completions", body)))
    said = ask(served, api, body)
    assert (said.text.strip(), said.generated, said.cut) == ("".join(WORDS[:30]).strip(), 30, True)


@pytest.mark.parametrize("model", ["chat", "old"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", RAW | {"logprobs": 2}),
        ("/v1/chat/completions", chat(TEXT, logprobs=True, top_logprobs=2)),
        ("/completion", RAW | {"n_probs": 2}),
    ],
)
def test_every_token_has_its_logprobs(served, model, path, fields):
    """Build 9222 gives a drafted token none, so it is not left to draft."""

    def scores(name):
        answer = read(served.post(path, fields | {"model": name, "max_tokens": 30}))
        (whole,) = answer.events
        tokens = whole.get("completion_probabilities") or whole["choices"][0]["logprobs"]["content"]
        return [top["logprob"] for token in tokens for top in token["top_logprobs"]], accepted(answer)

    (found, drafted), (expected, _) = scores(model), scores("plain")
    assert len(found) == 60 and found == pytest.approx(expected, abs=0.05)
    assert bool(drafted) == (model == "chat")


def test_probabilities_after_sampling_need_speculation_off(served):
    body = RAW | {"post_sampling_probs": True, "max_tokens": 30}
    assert read(served.post("/completion", body)).finish == "length"  # it asks for none
    error = read(served.post("/completion", body | {"n_probs": 1})).error
    assert "`speculate: false`" in error["message"] and error["param"] == "post_sampling_probs"
    answer = served.post("/completion", body | {"n_probs": 1, "model": "plain"}).json()
    assert [len(token["top_probs"]) for token in answer["completion_probabilities"]] == [1] * 30


def test_drafting_answers_that_outgrow_a_shared_cache_all_finish_whole(served):
    ids = served.post("/tokenize", {"model": "shared", "content": RAW["prompt"]}).json()["tokens"]
    body = RAW | {"model": "shared", "prompt": ids, "max_tokens": 300, "ignore_eos": True}
    alone = read(served.post("/v1/completions", body))
    answers = together(served, [body, body | {"stream": True}] * 2)
    assert [(each.text, each.finish) for each in answers] == [(alone.text, "length")] * 4
    assert all(map(accepted, answers)) and served.metric("pauses_total", model="shared", reason="cache")
    assert not served.metric("backend_restarts_total", model="shared")


def test_a_stream_that_is_killed_between_drafts_goes_on(served):
    text = COUNTING.partition(": ")[2] * 2
    body = chat(COUNTING, model="real", grammar=f'root ::= "{text}"', max_tokens=150)
    body |= {"stream_options": {"include_usage": True}}
    calm = stream(served, "/v1/chat/completions", body)
    answer = stream(
        served, "/v1/chat/completions", body, 70, lambda: served.signal_busy("real", signal.SIGKILL)
    )
    assert (answer.text, answer.finish, counts(answer)) == (calm.text, "length", counts(calm))
    assert accepted(calm) and accepted(answer) and served.metric("resumes_total", model="real") == 1
