"""Variants and fallbacks on real backends, in every API, on a node and through a front."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.library.store import Store
from tests.support.answers import chat
from tests.support.apis import APIS, ask
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import SMALL_TALK, puppet_model
from tests.support.served import CHAT, Served, chat_model, until

SPARE_TALK = "The spare model is the one that speaks here."
KEYS = [
    {"name": "admin", "key": "admin", "admin": True},
    {"name": "narrow", "key": "narrow", "models": ["quick", "small"]},
]
NARROW = {"Authorization": "Bearer narrow"}
every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def node(fetched):
    small = puppet_model(context=256, slots=1, fallback=["broken"])
    models = {
        "chat": puppet_model(defaults={"max_tokens": 5}),
        "quick": {"base": "chat", "aliases": ["fast"], "overrides": {"max_tokens": 2, "system": "Be quick."}},
        "small": small,
        "broken": puppet_model(args=["--no-such-flag"], fallback=["spare"]),
        "gone": {"source": "/nowhere/gone.gguf", "fallback": ["spare"]},
        "spare": puppet_model(SPARE_TALK),
    }
    config = {"models": models, "api_keys": KEYS, "cluster_secret": SECRET, "limits": {"queue": 1}}
    with Served(config, key="admin") as served:
        yield served


@pytest.fixture(scope="module", params=["node", "front"])
def served(request, node):
    if request.param == "node":
        yield node
    else:
        with Served(front_config([node.url], api_keys=KEYS), key="admin") as front:
            yield front


@every_api
@both_ways
def test_a_variant_and_its_base_share_a_process_and_not_their_parameters(served, node, stream, api):
    base = ask(served, api, chat(stream=stream, max_tokens=4))
    variant = ask(served, api, chat(model="quick", stream=stream, max_tokens=4))
    assert [(each.model, each.generated) for each in (base, variant)] == [("chat", 4), ("quick", 2)]
    assert node.metric("backend_loads_total", model="chat") == 1
    assert not node.metric("backend_loads_total", model="quick")


def test_a_variant_is_listed_permitted_and_counted_by_its_own_name(served):
    listed = served.http.get("/v1/models", headers=NARROW).json()["data"]
    assert sorted(each["id"] for each in listed) == ["quick", "small"]
    before = served.metric("generated_tokens_total", model="quick")
    assert [ask(served, "chat", chat(model=name), headers=NARROW).status for name in ("fast", "chat")] == [
        200,
        403,
    ]
    assert served.metric("generated_tokens_total", model="quick") == before + 2
    assert ask(served, "chat", chat()).generated == 5
    assert "Be quick." in served.post("/apply-template", chat(model="quick")).json()["prompt"]


@every_api
@both_ways
@pytest.mark.parametrize(
    "body",
    [chat(model="broken"), chat(model="gone"), chat("word " * 300, model="small")],
    ids=["no load", "no file", "too long"],
)
def test_a_fallback_answers_under_its_own_name(served, body, stream, api):
    said = ask(served, api, body | {"stream": stream})
    assert (said.text, said.model, said.headers["X-Gateway-Model"]) == (SPARE_TALK, "spare", "spare")


def test_a_fallback_is_logged_and_found_under_the_model_that_was_asked_for(served):
    request_id = ask(served, "chat", chat("word " * 300, model="small")).headers["X-Request-Id"]
    [record] = served.http.get("/requests", params={"model": "small", "limit": 1}).json()["requests"]
    assert (record["id"], record["model"]) == (request_id, "spare")
    assert [tuple(each.values()) for each in record["incidents"]][-2:] == [
        ("attempt_failed", "model_unavailable", "the fallback broken"),
        ("fallback", "context_length_exceeded", "small"),
    ]
    until(lambda: any("fell back" in line and request_id in line for line in served.log.splitlines()))


def test_there_is_none_for_a_fault_of_the_request_or_beyond_a_keys_models(served):
    for body, headers, code in (
        (chat(model="small", grammar="root ::= answr"), None, "invalid_grammar"),
        (chat("word " * 300, model="small"), NARROW, "context_length_exceeded"),
    ):
        said = ask(served, "chat", body, headers=headers)
        assert (said.error["code"], "X-Gateway-Model" in said.headers) == (code, False)


def test_a_full_queue_overflows_to_the_fallback(served, node):
    assert ask(served, "chat", chat(model="small")).text == SMALL_TALK
    (pid,) = node.pids("small")
    with ThreadPoolExecutor() as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            held = [
                threads.submit(served.post, "/v1/completions", {"model": "small", "prompt": "a"})
                for _ in "ab"
            ]
            until(lambda: node.model("small")["queued"])
            late = served.post("/v1/completions", {"model": "small", "prompt": "a"})
        finally:
            os.kill(pid, signal.SIGCONT)
    assert [each.json()["model"] for each in (late, *(each.result() for each in held))] == [
        "spare",
        "small",
        "small",
    ]
    assert served.metric("fallbacks_total", model="small", code="queue_full") == 1


def test_a_reload_changes_the_parameters_and_keeps_the_process(node):
    ask(node, "chat", chat())
    pids, config = node.pids("chat"), node.config
    changed = {"chat": config["models"]["chat"] | {"defaults": {"max_tokens": 3}}, "new": {"base": "chat"}}
    node.reconfigure(config | {"models": config["models"] | changed})
    assert (ask(node, "chat", chat(model="new")).generated, node.pids("chat")) == (3, pids)
    node.reconfigure(config)


def test_a_model_whose_backend_dies_for_good_falls_back(fetched, tmp_path):
    (file := tmp_path / "doomed.gguf").symlink_to(puppet_model()["source"])
    models = {
        "chat": puppet_model(preload=True, fallback=["spare"]) | {"source": str(file)},
        "spare": puppet_model(SPARE_TALK),
    }
    with Served({"models": models}) as served, ThreadPoolExecutor() as threads:
        os.kill(served.pids("chat")[0], signal.SIGSTOP)
        pending = threads.submit(ask, served, "messages", chat(stream=True))
        until(lambda: served.model("chat")["busy"])
        file.unlink()
        served.signal_busy("chat")
        assert pending.result().text == SPARE_TALK


def test_there_is_none_once_output_has_begun(fetched, tmp_path):
    (file := tmp_path / "doomed.gguf").symlink_to(Store().cached(CHAT))
    models = {"chat": chat_model(source=str(file), fallback=["spare"]), "spare": puppet_model(SPARE_TALK)}
    body = chat(stream=True, max_tokens=900, ignore_eos=True)
    with Served({"models": models}) as served:
        with served.http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(line for line in lines if '"content":"' in line)
            file.unlink()
            served.signal_busy("chat")
            rest = "".join(lines)
        assert '"error"' in rest and "spare" not in rest
        assert not served.model("spare")["replicas"]
