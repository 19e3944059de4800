"""Who holds the slots, and what the backends have written, on a node and through a front."""

import os
import re
import signal

import pytest

from gateway.cli.main import main
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, chat_model, until

KEYS = [{"name": name, "key": f"{name}-key", "admin": name == "boss"} for name in ("boss", "ann", "bob")]


@pytest.fixture(scope="module")
def cluster(fetched):
    models = {"slow": chat_model(), "chat": puppet_model(), "broken": puppet_model(args=["--no-such-flag"])}
    with (
        Served({"models": models, "cluster_secret": SECRET, "api_keys": KEYS}, key="boss-key") as node,
        Served(front_config([node.url], api_keys=KEYS), key="boss-key") as front,
    ):
        yield node, front


@pytest.fixture
def command(monkeypatch, capsys):
    def run(served, name, *words):
        monkeypatch.setenv("LLAMA_GATEWAY_KEY", f"{name}-key")
        main([*words, "--url", served.url])
        return "".join(capsys.readouterr())

    return run


def test_status_shows_an_admin_who_holds_the_slots(cluster, command):
    body = chat(model="slow", stream=True, max_tokens=900, ignore_eos=True)
    with cluster[1].http.stream(
        "POST", "/v1/chat/completions", json=body, headers={"Authorization": "Bearer ann-key"}
    ):
        for served in cluster:
            until(lambda served=served: "ann (1)" in command(served, "boss", "status"))
            assert "ann (1)" in command(served, "ann", "status")
            assert "ann" not in command(served, "bob", "status", "--json")


def test_logs_show_an_admin_the_running_backend_and_the_one_that_failed(cluster, command):
    node, front = cluster
    assert front.post("/v1/chat/completions", chat(model="broken")).status_code == 503
    front.post("/v1/chat/completions", chat(model="chat")).raise_for_status()
    os.kill(first := node.pids("chat")[0], signal.SIGKILL)
    [second] = until(lambda: [pid for pid in node.pids("chat") if pid != first])
    for served in cluster:
        until(lambda served=served: "--no-such-flag" in command(served, "boss", "logs", "broken"))
        until(lambda served=served: "running" in command(served, "boss", "logs", "chat"))
        printed = command(served, "boss", "logs", "chat", "--lines", "3")
        assert re.findall(r"chat/0, pid (\d+), (\w+)", printed) == [
            (str(first), "failed"),
            (str(second), "running"),
        ]
        assert len(printed.splitlines()) == 8
        assert "admin: true" in command(served, "ann", "logs", "chat")


def test_status_says_what_is_wrong_now_and_what_a_key_does_not_see(command, tmp_path):
    (blocked := tmp_path / "a-file").touch()
    models = {"chat": puppet_model(), "quick": {"base": "chat"}}
    with Served({"models": models, "api_keys": KEYS, "state": str(blocked)}, key="boss-key") as served:
        good = served.config
        served.write_config(good | {"mistake": 1})
        served.post("/admin/reload", {})
        until(lambda: served.metric("state_up") == 0)
        for _ in range(10):  # which push both out of the list of events
            served.post("/v1/chat/completions", chat(model="nope"))
        admin, other = (command(served, name, "status") for name in ("boss", "ann"))
        served.reconfigure(good)
        assert "is faulty" not in command(served, "boss", "status")
    assert re.search("is faulty.*`mistake`.*\nUsage cannot be written.*a-file", admin)
    assert "variant of chat" in admin and "no admin" not in admin
    assert re.search("is faulty.*\nUsage cannot be written.*\n`ann` is no admin", other)
    assert "mistake" not in other and "a-file" not in other
