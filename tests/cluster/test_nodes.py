"""A front over a list of real nodes. The last tests unload the model and end the nodes."""

import contextlib
import signal

import pytest

from tests.support.answers import chat, read, stream
from tests.support.cluster import front_config, node, served_by, states
from tests.support.served import Served, until

CHAT = "/v1/chat/completions"
COUNT = chat("Count from 1 to 50.", max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def nodes(fetched):
    with node() as first, node() as second:
        yield first, second


@pytest.fixture(scope="module")
def front(nodes):
    with Served(front_config((each.url for each in nodes), timeouts={"stall": 5})) as served:
        yield served


@pytest.fixture(autouse=True)
def all_ready(front):
    until(lambda: set(states(front).values()) == {"ready"})


def busy_one(nodes):
    return until(lambda: next((each for each in nodes if each.model("chat")["busy"]), None))


def test_the_front_offers_the_sum_of_its_nodes(front, nodes):
    model = front.model("chat")
    assert (model["slots"], model["context"], model["card"]["architecture"]) == (4, 1024, "llama")
    assert {replica["id"] for replica in model["replicas"]} == {f"{each.url}/chat/0" for each in nodes}
    assert front.metric("nodes", state="ready") == 2
    assert read(front.post(CHAT, chat(model="GPT-4o-mini", max_tokens=2))).finish
    assert read(front.post(CHAT, chat(model="chta"))).code == "model_not_found"


def test_a_conversation_returns_to_its_node(front, nodes):
    before = [served_by(each) for each in nodes]
    body = chat("Hi.", max_tokens=1)
    for _ in range(3):
        answer = read(front.post(CHAT, body))
        body["messages"] += [
            {"role": "assistant", "content": answer.text},
            {"role": "user", "content": "So?"},
        ]
    assert sorted(served_by(each) - was for each, was in zip(nodes, before, strict=True)) == [0, 3]


def test_checks_run_on_the_node_and_reach_the_client_in_its_shape(front, nodes):
    refusal = front.post("/completion", {"prompt": "a", "grammar": 'root ::= "a" ('}).json()["error"]
    assert (refusal["code"], refusal["reason"], refusal["line"]) == (400, "invalid_grammar", 1)
    assert sum(each.metric("requests_total", code="invalid_grammar") for each in nodes) == 1
    answer = read(front.post("/completion", {"prompt": "a", "grammar": 'root ::= "yes"', "n_predict": 8}))
    assert (answer.text, answer.finish) == ("yes", "stop")
    assert front.metric("verdict_cache_lookups_total") == 0


def test_the_other_apis_pass_through(front):
    body = chat(max_tokens=2)
    assert front.post("/v1/messages", body).json()["stop_reason"] == "max_tokens"
    assert front.post("/api/chat", body | {"stream": False, "options": {"num_predict": 2}}).json()["done"]
    assert front.post("/api/pull", {"model": "chat", "stream": False}).json() == {"status": "success"}
    assert front.post("/api/pull", {"model": "chta", "stream": False}).status_code == 404


def test_a_node_takes_no_request_without_the_secret(nodes):
    assert nodes[0].post(CHAT, chat(), headers={"Authorization": ""}).status_code == 401


def test_a_stream_moves_off_a_frozen_node(front, nodes):
    with contextlib.ExitStack() as thaw:

        def freeze():
            process = busy_one(nodes).process
            process.send_signal(signal.SIGSTOP)
            thaw.callback(process.send_signal, signal.SIGCONT)

        answer = stream(front, CHAT, COUNT | {"max_tokens": 48}, after=1, then=freeze)
    assert (answer.error, answer.finish, answer.done, len(answer.ids)) == (None, "length", True, 1)
    assert front.metric("resumes_total", model="chat") == 1


def test_an_unload_reaches_every_node_and_one_request_loads_one(front, nodes):
    front.post("/admin/unload", {"model": "chat"}).raise_for_status()
    assert not any(each.model("chat")["loaded"] for each in (front, *nodes))
    front.post("/api/generate", {"model": "chat"}).raise_for_status()
    assert sum(each.model("chat")["loaded"] for each in nodes) == 1


def test_a_stream_outlives_a_killed_node_and_then_a_drain(front, nodes):
    """The survivor has to load the model first."""
    body, before = COUNT | {"max_tokens": 48}, front.metric("resumes_total")
    resumed = stream(front, CHAT, body, after=1, then=lambda: busy_one(nodes).process.kill())
    (survivor,) = (each for each in nodes if each.process.poll() is None)
    drained = stream(front, CHAT, body, after=1, then=survivor.process.terminate)
    assert [(each.error, each.finish, each.done) for each in (resumed, drained)] == [
        (None, "length", True)
    ] * 2
    assert front.metric("resumes_total") == before + 1
    assert survivor.process.wait(60) == 0
