"""Real answers give way to a full cache or to a higher priority, and their clients see only a wait."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answers import RECITAL, chat, stream
from tests.support.apis import APIS, ask
from tests.support.served import Served, chat_model, until

COUNTING = {"model": "shared", "prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
COUNTED = "".join(f" {number}," for number in range(7, 200))  # a token for each character
KEYS = [{"name": name, "key": name, "priority": name, "admin": True} for name in ("low", "normal", "high")]


@pytest.fixture(scope="module")
def served(fetched):
    models = {"chat": chat_model(slots=1), "shared": chat_model(context=512, slots=4, shared_kv=True)}
    with Served({"models": models, "api_keys": KEYS}, key="normal") as served:
        yield served


def as_key(name):
    return {"Authorization": f"Bearer {name}"}


def test_two_answers_that_each_fit_a_shared_cache_both_finish_whole(served):
    body = COUNTING | {"max_tokens": 400}
    with ThreadPoolExecutor() as threads:
        plain = threads.submit(served.post, "/v1/completions", body)
        streamed = threads.submit(stream, served, "/v1/completions", body)
    assert plain.result().json()["choices"][0]["text"] == streamed.result().text == COUNTED[:400]
    assert served.metric("pauses_total", model="shared", reason="cache") >= 1
    assert served.metric("retries_total") == served.metric("resumes_total") == 0


def test_a_huge_limit_keeps_nobody_waiting(served):
    body, together = COUNTING | {"max_tokens": 32_000, "stop": " 16,"}, threading.Barrier(4)
    seen = []

    def meet():
        together.wait(60)
        seen.append(served.model("shared")["busy"])

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: stream(served, "/v1/completions", body, 1, meet), range(4)))
    assert max(seen) == 4
    assert [each.text for each in answers] == [COUNTED.partition(" 16,")[0]] * 4


@pytest.fixture(scope="module")
def undisturbed(served):
    return ask(served, "chat", chat(RECITAL, max_tokens=40))


@pytest.mark.parametrize(
    ("api", "streams", "key", "fields"),
    [
        *((api, True, "low", {}) for api in APIS[1:]),
        ("chat", False, "high", {"service_tier": "flex"}),
    ],
)
def test_a_low_answer_gives_way_and_loses_nothing(served, undisturbed, api, streams, key, fields):
    body, pauses = chat(RECITAL, max_tokens=40, stream=streams, **fields), served.metric("pauses_total")
    generated = served.metric("generated_tokens_total")
    with ThreadPoolExecutor() as threads:
        low = threads.submit(ask, served, api, body, headers=as_key(key))
        until(lambda: served.metric("generated_tokens_total") > generated + 2)
        urgent = ask(served, api, chat("Hi", max_tokens=1), headers=as_key("high"))
        assert (urgent.generated, low.done()) == (1, False)
    assert (low.result().text, low.result().generated) == (undisturbed.text, 40)
    assert served.metric("pauses_total") == pauses + 1
