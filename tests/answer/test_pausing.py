"""Real answers give way to a full cache or to a higher priority, and their clients see only a wait."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answers import RECITAL, chat, read, together
from tests.support.apis import APIS, ask
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet
from tests.support.served import Served, chat_model, until

WORDS = [f" word number {at};" for at in range(50)]
RAW = {"model": "shared", "prompt": "Count:", "temperature": 0}
KEYS = [{"name": name, "key": name, "priority": name, "admin": True} for name in ("low", "normal", "high")]


@pytest.fixture(scope="module")
def served(fetched):
    shared = chat_model(source=str(puppet(WORDS, resumes=True)), context=512, slots=4, shared_kv=True)
    models = {"chat": chat_model(slots=1), "two": chat_model(slots=2), "shared": shared}
    with Served({"models": models, "api_keys": KEYS, "cluster_secret": SECRET}, key="normal") as served:
        yield served


def as_key(name):
    return {"Authorization": f"Bearer {name}"}


def test_two_answers_that_each_fit_a_shared_cache_both_finish_whole(served):
    body = RAW | {"max_tokens": 400, "ignore_eos": True}
    alone = read(served.post("/v1/completions", body))
    answers = together(served, [body, body | {"stream": True}])
    assert [(each.text, each.finish) for each in answers] == [(alone.text, "length")] * 2
    assert served.metric("pauses_total", model="shared", reason="cache") >= 1


def test_a_huge_limit_keeps_nobody_waiting(served):
    answers = together(served, [RAW | {"max_tokens": 32_000}] * 4)
    assert [(each.text, each.finish) for each in answers] == [("".join(WORDS), "stop")] * 4


@pytest.fixture(scope="module")
def undisturbed(served):
    return ask(served, "chat", chat(RECITAL, max_tokens=24))


@pytest.mark.parametrize(
    ("api", "streams", "key", "fields"),
    [
        ("messages", True, "low", {}),
        ("chat", False, "high", {"service_tier": "flex"}),
    ],
)
def test_a_low_answer_gives_way_and_loses_nothing(served, undisturbed, api, streams, key, fields):
    body, pauses = chat(RECITAL, max_tokens=24, stream=streams, **fields), served.metric("pauses_total")
    generated = served.metric("generated_tokens_total")
    with ThreadPoolExecutor() as threads:
        low = threads.submit(ask, served, api, body, headers=as_key(key))
        until(lambda: served.metric("generated_tokens_total") > generated + 2)
        urgent = ask(served, api, chat("Hi", max_tokens=1), headers=as_key("high"))
        assert (urgent.generated, low.done()) == (1, False)
    assert (low.result().text, low.result().generated) == (undisturbed.text, 24)
    assert served.metric("pauses_total") == pauses + 1


def test_through_a_front_no_api_waits_for_the_low_streams_that_hold_every_slot(served):
    endless = chat(model="two", stream=True, max_tokens=900, ignore_eos=True)
    with (
        Served(front_config([served.url], api_keys=KEYS), key="high") as front,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(2):
            stack.enter_context(
                front.http.stream("POST", "/v1/chat/completions", json=endless, headers=as_key("low"))
            )
        for api in APIS:
            until(lambda: served.model("two")["replicas"][0]["holders"] == {"low": 2})
            assert ask(front, api, chat("Hi", model="two", max_tokens=1)).generated == 1
        low = front.http.get("/requests", params={"key": "low"}).json()["requests"]
    assert [each["code"] for each in low] == ["running"] * 2
    assert served.metric("pauses_total", model="two", reason="priority") == len(APIS)
