"""Loading, evicting, placing and reloading real models."""

import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.answers import TOOLS, chat, read, stream
from tests.support.bare_server import BUILDS, bare_server
from tests.support.models.puppet import puppet_model
from tests.support.served import CHAT as CHAT_SOURCE
from tests.support.served import EMBED, ONE_THREAD, RERANK, Served, chat_model, starters, until

CHAT = "/v1/chat/completions"
LONG = chat("Count.", max_tokens=40, ignore_eos=True)
pytestmark = pytest.mark.usefixtures("fetched")


def backends(served):
    found = []
    for child in psutil.Process(served.process.pid).children():
        try:
            found += [child] if child.name() == "llama-server" and child.status() != "zombie" else []
        except psutil.NoSuchProcess:
            continue
    return found


def long_list(served, seconds):
    """A request that keeps the model `embed` at work for about so long, on a slow machine or a fast one."""

    def request(count):
        return {"model": "embed", "input": ["one two three four five six"] * count}

    def pace():
        started = time.monotonic()
        served.post("/v1/embeddings", request(4)).raise_for_status()
        return (time.monotonic() - started) / 4

    return request(min(round(seconds / min(pace() for _ in range(4))), 2048))


def test_three_models_take_turns_in_one_place():
    requests = [
        (CHAT, chat(max_tokens=3)),
        ("/v1/embeddings", {"model": "embed", "input": "hello"}),
        ("/v1/rerank", {"model": "rerank", "query": "a", "documents": ["b", "c"]}),
        (CHAT, chat(max_tokens=3, stream=True)),
    ]
    models = starters() | {"chat": puppet_model(preload=True)}
    with Served({"max_loaded": 1, "models": models}) as served, ThreadPoolExecutor(6) as threads:
        pending = [threads.submit(served.post, *request) for request in requests * 5]
        alive = set()
        until(lambda: alive.add(len(backends(served))) or all(each.done() for each in pending), 200)
        answers = [read(each.result()) for each in pending]
        assert all(answer.status == 200 and answer.done and not answer.error for answer in answers)
        assert max(alive) == 1
        assert served.metric("evictions_total") >= 2


def test_a_load_survives_its_caller_and_an_idle_model_leaves():
    with Served({"models": {"chat": chat_model(keep_alive="1s")}}) as served:
        assert not backends(served)
        with ThreadPoolExecutor() as threads, httpx.Client(trust_env=False) as impatient:
            first = threads.submit(impatient.post, served.url + CHAT, json=LONG, timeout=0.3)
            until(lambda: backends(served) or first.done())
            assert served.post(CHAT, chat(max_tokens=1)).status_code == 200
        assert served.metric("backend_loads_total") == 1
        until(lambda: not backends(served))


def test_a_failed_load_says_why_and_backs_off():
    with Served({"models": {"chat": chat_model(args=["--no-such-flag"])}}) as served:
        responses = [served.post(CHAT, chat()) for _ in range(3)]
        assert served.metric("backend_loads_total", outcome="error") < 3
    for response in responses:
        assert (response.status_code, read(response).code) == (503, "model_unavailable")
        assert "invalid argument: --no-such-flag" in read(response).error["message"]
        assert "Retry-After" in response.headers


def test_children_are_private_and_die_with_a_killed_gateway(tmp_path, fetched):
    wrapper = tmp_path / "wrapper"  # no exec: the server is a grandchild
    wrapper.write_text(f'#!/bin/sh\n"{fetched[None].server}" "$@"\n')
    wrapper.chmod(0o755)
    config = {"llama_server": str(wrapper), "models": {"chat": puppet_model(preload=True)}}
    with Served(config, env={"LLAMA_ARG_N_PREDICT": "1"}) as served:
        # There is no library beside a wrapper, so the backend itself is asked about the grammar.
        assert read(served.post(CHAT, chat(grammar='root ::= "one two three"'))).text == "one two three"
        family = psutil.Process(served.process.pid).children(recursive=True)
        (server,) = [each for each in family if each.name() == "llama-server"]
        folder = Path(server.cmdline()[-1]).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not server.net_connections("inet")
        server.suspend()
        served.process.kill()
        until(lambda: not [each for each in family if each.is_running() and each.status() != "zombie"])
        assert not folder.exists()


def test_neither_a_backend_nor_a_check_inherits_a_secret(fetched):
    env = {name: f"secret-{name}" for name in ("FIRST", "LATER", "HF_TOKEN", "LLAMA_GATEWAY_CLUSTER_SECRET")}
    config = {"api_keys": [{"key_env": "FIRST", "admin": True}], "models": {"chat": puppet_model()}}
    with Served(config, env=env | {"HARMLESS": "yes"}, key=env["FIRST"]) as served:
        served.reconfigure(config | {"api_keys": [*config["api_keys"], {"key_env": "LATER"}]})
        assert read(served.post(CHAT, chat(grammar='root ::= "yes"'))).text == "yes"
        children = psutil.Process(served.process.pid).children()
        assert len(children) >= 3  # the backend, its guard and a checker
        for process in children:
            assert process.environ().keys() & {"HARMLESS", *env} == {"HARMLESS"}


@pytest.mark.parametrize(("drain", "code"), [(120, None), (0.05, "model_unavailable")])
def test_sigterm_lets_a_stream_finish_or_tells_it(drain, code):
    with Served({"timeouts": {"drain": drain}, "models": {"chat": chat_model(preload=True)}}) as served:

        def terminate():
            served.process.terminate()
            if code is None:
                until(lambda: served.http.get("/ready").status_code == 503)
                assert served.post(CHAT, chat()).status_code == 503

        (pid,) = served.pids("chat")
        answer = stream(served, CHAT, LONG, after=1, then=terminate)
        assert (answer.code, answer.done) == (code, code is None)
        assert served.process.wait(30) == 0
        assert not psutil.pid_exists(pid)


def test_a_reload_applies_only_the_difference():
    models = {"chat": chat_model(preload=True), "embed": {"source": EMBED, "preload": True}}
    with Served({"models": models}) as served:
        chat_pids, embed_pids = served.pids("chat"), served.pids("embed")
        served.config_file.write_text("models: {chat: {contxt: 5}}")
        until(lambda: served.metric("config_valid") == 0)
        assert "did you mean `context`" in served.log and served.pids("chat") == chat_pids

        served.write_config({"models": models | {"chat": chat_model(source="typo.gguf")}})
        assert "there is no file" in served.http.post("/admin/reload").text

        def change():
            changed = {"chat": chat_model(context=512), "embed": models["embed"] | {"aliases": ["vec"]}}
            served.write_config({"models": changed})
            served.process.send_signal(signal.SIGHUP)

        answer = stream(served, CHAT, LONG, after=1, then=change)
        assert answer.done and served.metric("resumes_total") == 0
        until(lambda: served.model("chat")["context"] == 512 and served.pids("chat"))
        until(lambda: not psutil.pid_exists(chat_pids[0]))
        assert served.post("/v1/embeddings", {"model": "VEC:latest", "input": "a"}).status_code == 200
        assert served.pids("embed") == embed_pids
        served.reconfigure({"models": {"embed": models["embed"]}})
        assert served.post(CHAT, chat()).status_code == 404
        until(lambda: len(backends(served)) == 1)


def test_a_folder_offers_its_models(tmp_path, fetched):
    (tmp_path / "Tiny Embed.GGUF").symlink_to(fetched[EMBED])
    (tmp_path / "mmproj-tiny.gguf").symlink_to(fetched[EMBED])
    with Served({"models_dir": str(tmp_path)}) as served:
        assert served.post("/v1/embeddings", {"input": "a"}).json()["model"] == "Tiny-Embed"
        (tmp_path / "later.gguf").symlink_to(fetched[CHAT_SOURCE])
        until(lambda: len(served.http.get("/v1/models").json()["data"]) == 2)


def test_a_model_is_placed_on_a_real_device():
    """Mesa's software Vulkan driver gives a device of 2 GiB on any machine. Build 9222 comes with Vulkan."""
    models = {
        "embed": {"source": EMBED, "args": ONE_THREAD, "slots": 1},
        "huge": chat_model(context=8192, slots=64, args=["-ngl", "99"]),  # or it would spill
    }
    with Served({"llama_build": 9222, "models": models}, env={"GGML_VK_VISIBLE_DEVICES": "0"}) as served:
        assert served.post("/v1/embeddings", {"model": "embed", "input": "a"}).status_code == 200
        (replica,) = served.model("embed")["replicas"]
        assert "--device Vulkan0" in " ".join(psutil.Process(replica["pid"]).cmdline())
        assert 10 * 2**20 < replica["memory"]["Vulkan0"] < 64 * 2**20  # measured; the estimate is larger
        assert (
            served.metric("device_memory_bytes", device="Vulkan0", kind="reserved")
            == replica["memory"]["Vulkan0"]
        )
        message = read(served.post(CHAT, chat(model="huge"))).error["message"]
        assert "needs about 11." in message and "Vulkan0" in message
        assert served.pids("embed") == [replica["pid"]]
        command = [sys.executable, "-m", "gateway", "status", "--url", served.url]
        table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert f"embed/0 ready {replica['pid']} 0/1 0 Vulkan0" in " ".join(table.split())


def test_a_server_that_someone_else_runs_gets_the_same_checks(fetched, unused_tcp_port):
    command = [
        fetched[None].server,
        "-m",
        fetched[CHAT_SOURCE],
        "-c",
        "512",
        "--api-key",
        "theirs",
        *ONE_THREAD,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    bare = subprocess.Popen(
        [*command, "--port", str(unused_tcp_port)], env=environment, stderr=subprocess.DEVNULL
    )
    model = {"urls": [f"http://127.0.0.1:{unused_tcp_port}"], "api_key": "theirs", "preload": True}
    try:
        with Served({"models": {"chat": model}}) as served:
            assert read(served.post(CHAT, chat(grammar='root ::= "yes"'))).text == "yes"
            assert read(served.post(CHAT, chat(grammar="root ::= a_b"))).code == "invalid_grammar"
            assert read(served.post(CHAT, chat("hello " * 600))).error["n_ctx"] == 512
            bare.kill()
            assert read(served.post(CHAT, chat())).code == "model_unavailable"
    finally:
        bare.kill()
        bare.wait()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("kind", "source", "flag", "path", "body"),
    [
        ("rerank", RERANK, "--reranking", "/v1/rerank", {"query": "llama", "documents": ["a camelid"]}),
        ("embedding", EMBED, "--embeddings", "/v1/embeddings", {"input": "llama"}),
    ],
    ids=["rerank", "embedding"],
)
def test_a_server_without_slots_survives_its_admission_and_a_chat(
    fetched, build, kind, source, flag, path, body
):
    with bare_server(build, "-m", str(fetched[source]), "-c", "512", flag, "--no-slots") as bare:
        bare.ask(path, body)
        model = {"urls": [f"http://127.0.0.1:{bare.port}"]}
        with Served({"models": {"unknown": model, "known": model | {"kind": kind}}}) as served:
            for name in ("unknown", "known"):
                for fields in ({}, {"grammar": 'root ::= "yes"'}):
                    refusal = read(served.post(CHAT, chat(model=name, **fields)))
                    assert refusal.status in (400, 501) and refusal.code != "invalid_grammar"
                assert served.post(path, body | {"model": name}).status_code == 200
            assert "start the server with --slots" in served.log


def test_a_backend_has_no_work_left_when_abandoned_slots_come_back():
    """It could miss a hang-up during a list of inputs, or during another request's batch."""
    with Served({"models": starters()}) as served, ThreadPoolExecutor() as threads:

        def abandon(path, body):
            with pytest.raises(httpx.TimeoutException):
                served.post(path, body, timeout=0.3)
            until(lambda: not served.model(body["model"])["busy"])

        embedder, backend = served.backend("embed"), served.backend("chat")
        abandon("/v1/embeddings", long_list(served, seconds=5))
        assert embedder.get("/slots").json() == embedder.get("/slots").json()
        endless = chat(max_tokens=400, logit_bias=[["a", 100]])
        for body in (endless, endless | {"tools": TOOLS}):
            served.post(CHAT, body | {"max_tokens": 1}).raise_for_status()  # so that its checks are cached
            slow = chat("hello " * 100, max_tokens=1, cache_prompt=False)
            neighbour = threads.submit(served.post, CHAT, slow)
            until(lambda: served.model("chat")["busy"])
            abandon(CHAT, body)
            assert neighbour.result().status_code == 200
            until(lambda: not any(slot["is_processing"] for slot in backend.get("/slots").json()))
            assert max(slot["next_token"][0]["n_decoded"] for slot in backend.get("/slots").json()) < 200


def test_a_backend_that_works_through_a_list_is_not_hung():
    """Its /slots shows no slot at work, since each batch of inputs ends before the next look."""
    models = {"embed": starters()["embed"]}
    with Served({"timeouts": {"stall": 3}, "models": models}) as served:
        body = long_list(served, seconds=9)
        answer = served.post("/v1/embeddings", body)
        assert len(answer.json()["data"]) == len(body["input"])
        assert not served.metric("backend_restarts_total")
