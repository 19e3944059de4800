"""Real backends that are slowed fortyfold are left to work, and those that hang are not."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.answers import chat, read
from tests.support.bare_server import bare_server
from tests.support.models.puppet import puppet_model
from tests.support.models.vision import png_url, vision_model
from tests.support.served import CHAT, EMBED, ONE_THREAD, Served, until

PATH, STALL = "/v1/chat/completions", 2
LONG = chat("word " * 300, max_tokens=1)
MODEL = {"source": CHAT, "context": 1024, "slots": 2, "args": [*ONE_THREAD, "--batch-size", "512"]}


@contextlib.contextmanager
def slowed(pid, seconds=3 * STALL):
    """It runs for a fortieth of the time. After `seconds` the point is made, and it may hurry."""
    over = threading.Event()

    def throttle():
        until = time.monotonic() + seconds
        with contextlib.suppress(ProcessLookupError):
            while time.monotonic() < until and not over.wait(0.005):
                os.kill(pid, signal.SIGSTOP)
                over.wait(0.195)
                os.kill(pid, signal.SIGCONT)

    with ThreadPoolExecutor(1) as threads:
        throttling = threads.submit(throttle)
        try:
            yield throttling
        finally:
            over.set()


def serving(model, **config):
    models = {"chat": model | {"preload": True}}
    return Served({"timeouts": {"stall": STALL}, "models": models} | config)


def outlasts_the_stall(served, pid, path, *bodies):
    with slowed(pid) as throttling, ThreadPoolExecutor() as threads:
        answers = []
        for body in bodies:
            answers.append(threads.submit(served.post, path, body))
            until(lambda: served.model("chat")["busy"] == len(answers))
        throttling.result()
        assert not answers[0].done(), "the work is too light to show anything"
    assert [each.result().status_code for each in answers] == [200] * len(bodies)
    assert served.metric("backend_restarts_total") == 0


@pytest.mark.parametrize("build", [None, 9222])
def test_a_first_long_prompt_and_a_request_behind_it_are_served(fetched, build):
    with serving(MODEL, llama_build=build) as served:
        outlasts_the_stall(served, *served.pids("chat"), PATH, LONG, chat(max_tokens=1))


def test_a_slow_embedding_is_served(fetched):
    with serving({"source": EMBED, "args": ONE_THREAD, "slots": 1}) as served:
        with slowed(*served.pids("chat"), seconds=60):
            assert served.post("/v1/embeddings", {"input": "word " * 500}).status_code == 200
        assert served.metric("backend_restarts_total") == 0


def test_a_slow_image_is_served(fetched, tmp_path):
    content = [{"type": "image_url", "image_url": {"url": png_url("red")}}]
    with serving(vision_model(tmp_path, side=256) | {"context": 512}) as served:
        outlasts_the_stall(served, *served.pids("chat"), PATH, chat(content, max_tokens=1))


def test_a_slow_server_behind_urls_is_served(fetched):
    with bare_server(9222) as server:
        (pid,) = (each.pid for each in psutil.Process().children() if str(server.port) in each.cmdline())
        with serving({"urls": [f"http://127.0.0.1:{server.port}"]}) as served:
            outlasts_the_stall(served, pid, PATH, chat("word " * 600, max_tokens=1))


def test_a_backend_is_not_killed_for_a_slow_prompt_whose_client_has_left(fetched):
    with serving(MODEL) as served, slowed(*served.pids("chat")) as throttling:
        with pytest.raises(httpx.TimeoutException):
            served.post(PATH, LONG | {"stream": True}, timeout=1)
        throttling.result()
        until(lambda: not served.model("chat")["busy"])
        assert served.metric("backend_restarts_total") == 0


@pytest.mark.parametrize("build", [None, 9222])
def test_a_hang_that_spins_after_a_long_prompt_is_found(fetched, build):
    hanging = {"grammar": 'root ::= a root "x" | "y"\na ::= b\nb ::= "z" |'}
    with serving(puppet_model(validate=False), llama_build=build) as served:
        assert read(served.post(PATH, LONG | hanging)).code == "request_quarantined"
        assert served.metric("backend_restarts_total", reason="stall")


def test_a_backend_that_freezes_in_a_long_prompt_is_replaced(fetched):
    with serving(MODEL) as served, ThreadPoolExecutor() as threads:
        pending = threads.submit(served.post, PATH, LONG)
        frozen = served.signal_busy("chat", signal.SIGSTOP)
        assert pending.result().status_code == 200
        assert served.pids("chat") != [frozen]
