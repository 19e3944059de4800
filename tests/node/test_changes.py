"""A new engine, flag or file costs no request, whether it works or not, and whether it has room or not."""

import contextlib
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from gateway.backend.http import Endpoint
from gateway.core.model import Kind
from gateway.node.changes import check_answer
from tests.support.answers import chat, stream
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.served import Served, until

CHAT = "/v1/chat/completions"
ROOM = pytest.mark.parametrize("room", [{}, {"max_loaded": 1}], ids=["beside", "in place"])


@contextlib.contextmanager
def steady_streams(served):
    """Yields a function that waits for a few more answers."""
    texts, done = [], threading.Event()

    def run():
        while not done.is_set():
            try:
                texts.append(stream(served, CHAT, chat(max_tokens=200, grammar='root ::= "ab"{40}')).text)
            except Exception as error:
                texts.append(repr(error))

    def some_more():
        enough = len(texts) + 4
        until(lambda: len(texts) > enough)

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        some_more()
        yield some_more
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(texts) == {"ab" * 40}


def program(served):
    return Path(psutil.Process(until(lambda: served.pids("chat"))[0]).exe())


def wrapper(folder, server, line):
    """An engine that can be surveyed, and runs `line` when it is to load a model."""
    path = folder / "llama-server"
    path.write_text(
        f'#!/bin/sh\ncase "$*" in *--host*) {line};; esac\nexec "{server}" "$@"\n',
    )
    path.chmod(0o700)
    return str(path)


def refusal(served):
    return until(lambda: not (model := served.model("chat"))["changing"] and model["change_error"])


@ROOM
def test_a_switch_of_engine_and_back_and_three_bad_changes_cost_no_request(fetched, tmp_path, room):
    good, newest = puppet_model(preload=True), fetched[None].server
    half = tmp_path / "half.gguf"
    half.write_bytes((whole := puppet(SMALL_TALK).read_bytes())[: len(whole) // 2])
    bad = [
        ({"args": [*good["args"], "--flash-atn", "on"]}, "--flash-atn"),
        ({"llama_server": wrapper(tmp_path, newest, "kill -SEGV $$")}, "signal 11"),
        ({"source": str(half)}, "half.gguf"),
    ]
    with Served({"models": {"chat": good}} | room) as served, steady_streams(served) as some_more:
        for build in (9222, None):
            served.reconfigure(served.config | {"llama_build": build})
            until(lambda: program(served) == fetched[build].server.resolve())  # noqa: B023
            some_more()
            assert served.model("chat")["engine"] == fetched[build].name
        for change, why in bad:
            pids = served.pids("chat")
            served.reconfigure(served.config | {"models": {"chat": good | change}})
            assert why in refusal(served)
            some_more()
            assert program(served) == newest.resolve() and served.http.get("/ready").status_code == 200
            assert (served.pids("chat") == pids) == (not room or why != "signal 11")
        half.write_bytes(whole)  # the copy ends, and nobody touches the config
        until(lambda: not served.model("chat")["change_error"])
        some_more()
        assert str(half) in psutil.Process(served.pids("chat")[0]).cmdline()


async def test_a_server_that_ignores_grammars_fails_the_trial(aiohttp_server):
    async def answer(request):
        return web.json_response({"content": " there!"})

    (app := web.Application()).router.add_post("/completion", answer)
    with pytest.raises(ValueError, match="does not obey"):
        await check_answer(Endpoint(str((await aiohttp_server(app)).make_url(""))), Kind.CHAT, 60)


def test_a_reload_says_what_was_refused_until_that_is_taken_back(fetched):
    good = puppet_model(preload=True)
    with Served({"models": {"chat": good}}) as served:
        pids = served.pids("chat")
        served.write_config({"models": {"chat": good}, "llama_build": "b1"})
        assert "b1" in served.http.post("/admin/reload").json()["refused"]["chat"]
        served.reconfigure({"models": {"chat": good}})
        assert served.model("chat")["change_error"] is None and served.pids("chat") == pids
        served.reconfigure({"models": {"chat": good | {"args": [*good["args"], "--special", "-n", "2"]}}})
        assert served.model("chat")["change_error"] is None and served.pids("chat") != pids


def test_a_model_that_is_not_loaded_returns_to_what_worked_at_its_next_request(fetched, tmp_path):
    good = puppet_model()
    with Served({"models": {"chat": good}}) as served:
        served.post(CHAT, chat()).raise_for_status()
        served.post("/admin/unload", {"model": "chat"})
        crashing = wrapper(tmp_path, fetched[None].server, "kill -ABRT $$")
        served.reconfigure({"models": {"chat": good | {"aliases": ["new"]}}, "llama_server": crashing})
        assert not served.pids("chat")
        assert served.post(CHAT, chat(model="new")).status_code == 200
        assert "signal 6" in refusal(served)


def test_a_change_that_can_never_fit_is_refused_before_anything_stops(fetched):
    good = puppet_model(preload=True)
    with Served({"models": {"chat": good}, "memory": {"CPU": "200MiB"}}) as served:
        pids = served.pids("chat")
        served.reconfigure(served.config | {"models": {"chat": good | {"context": 131072, "slots": 64}}})
        assert "needs about" in refusal(served) and served.pids("chat") == pids


def test_an_engine_that_is_rebuilt_where_it_lies_is_taken_up(fetched, tmp_path):
    server = wrapper(tmp_path, fetched[None].server, ":")
    with Served({"models": {"chat": puppet_model(preload=True)}, "llama_server": server}) as served:
        (tmp_path / "next").mkdir()
        shutil.move(wrapper(tmp_path / "next", fetched[9222].server, ":"), server)
        until(lambda: program(served) == fetched[9222].server.resolve())


def test_a_refused_change_is_taken_up_once_the_old_engine_is_gone(fetched, tmp_path):
    (tmp_path / "old").mkdir()
    old = wrapper(tmp_path / "old", fetched[None].server, ":")
    with Served({"models": {"chat": puppet_model()}, "llama_server": old}) as served:
        served.post(CHAT, chat()).raise_for_status()
        crashing = wrapper(tmp_path, fetched[None].server, "kill -SEGV $$")
        served.reconfigure(served.config | {"llama_server": crashing})
        assert "signal 11" in refusal(served)
        served.post("/admin/unload", {"model": "chat"})
        Path(old).unlink()
        answer = served.post(CHAT, chat())
        assert answer.status_code == 503 and "signal 11" in answer.text
        assert served.model("chat")["change_error"] is None


def test_an_engine_that_dies_in_silence_on_its_flags_is_refused_with_a_reason(fetched, tmp_path):
    silent = Path(wrapper(tmp_path, fetched[None].server, "kill -SEGV $$"))
    silent.write_text(silent.read_text().replace("*--host*", "*.gguf*"))
    with Served({"models": {"chat": puppet_model(preload=True)}}) as served:
        until(lambda: served.model("chat")["loaded"])
        served.write_config(served.config | {"llama_server": str(silent)})
        assert "in silence" in served.http.post("/admin/reload").json()["refused"]["chat"]
