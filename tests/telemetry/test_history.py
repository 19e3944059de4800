"""The history's figures are those of the requests themselves."""

import asyncio
import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import invalid
from gateway.core.usage import Usage
from gateway.telemetry.history import MOST_TIMINGS, SPAN, STEP, TrafficHistory, percentiles
from gateway.telemetry.observer import CLIENT_CLOSED, OK, Observer, Record
from tests.support.scripted import HANG, Scripted, text


class Traffic:
    def __init__(self):
        self.now = 1000.0
        self.history = TrafficHistory(lambda: self.now)
        self.observer = Observer([self.history])

    def wait(self, seconds):
        for _ in range(seconds // STEP):
            self.now += STEP
            self.observer.catch_up()
            self.history.close_step()

    def end(self, seconds=1.0, api="chat", outcome=OK, **fields):
        self.history.on_end(Record("id", api, "/", 0, attempts=1, outcome=outcome, seconds=seconds, **fields))


def test_four_long_streams_have_their_own_median():
    traffic = Traffic()
    for seconds in (135, 136, 136, 137):
        traffic.end(seconds, first_token=seconds / 100)
    report = traffic.history.report(300)
    assert [report[name] for name in ("duration_p50", "duration_p95", "first_token_p50")] == [136, 137, 1.36]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=70))
def test_percentiles_agree_with_their_definitions(values):
    rank = math.ceil(len(values) * 95 / 100)
    wanted = {"x_p50": statistics.median(values), "x_p95": sorted(values)[rank - 1]}
    assert percentiles("x", [None, *values]) == wanted


def test_tokens_count_while_they_are_generated_and_not_again_at_the_end():
    traffic = Traffic()
    answer = traffic.observer.begin("id", "chat", "/")
    answer.generating(lambda: int(9 * (traffic.now - 1000)))
    traffic.wait(135)
    answer.used(Usage(prompt=40, cached=30, generated=9 * 135))
    report = traffic.history.report(SPAN)
    assert {step["generated_tokens"] / step["seconds"] for step in report["steps"]} == {9}
    assert (report["tokens_per_second"], report["prompt_tokens"], report["cached_tokens"]) == (9, 40, 30)
    traffic.wait(2 * STEP)
    assert traffic.history.report(SPAN)["tokens_per_second"] == 0


def test_old_traffic_stays_at_its_time_and_leaves_the_figures():
    traffic = Traffic()
    traffic.end(7)
    traffic.wait(400)
    hour, minutes = traffic.history.report(SPAN), traffic.history.report(300)
    (busy,) = [step for step in hour["steps"] if step["served"]]
    assert (hour["time"] - busy["time"], busy["duration_p50"]) == (pytest.approx(395, abs=0.01), 7)
    assert (hour["served"], minutes["served"], minutes["duration_p50"]) == (1, 0, None)


def test_checks_and_hang_ups_are_no_errors_and_only_served_requests_have_a_duration():
    traffic, error = Traffic(), invalid("no")
    for api in ("grammar", "gateway", "chat"):
        traffic.end(api=api, outcome=error.code, error=error)
    traffic.end(outcome=CLIENT_CLOSED, first_token=2)
    report = traffic.history.report(SPAN)
    assert [report[name] for name in ("served", "failed", "duration_p50", "first_token_p50")] == [
        0,
        1,
        None,
        2,
    ]


def test_it_is_bounded_and_still_counts_every_request():
    traffic = Traffic()
    traffic.wait(2 * SPAN)
    for seconds in [9] * MOST_TIMINGS + [1] * MOST_TIMINGS:
        traffic.end(seconds)
    report = traffic.history.report(10 * SPAN)
    assert len(report["steps"]) == SPAN // STEP
    assert (report["served"], report["duration_p95"]) == (2 * MOST_TIMINGS, 1)


async def test_the_route_shows_a_running_answer_to_those_who_may_read_the_metrics(fronted):
    config = {"api_keys": [{"name": "app", "key": "a-secret-key"}], "anonymous": {"models": ["chat"]}}
    key = {"X-Api-Key": "a-secret-key"}
    async with fronted(Scripted([*text("a", "b", "c"), HANG]), **config) as client:
        assert (await client.get("/history")).status == 403
        assert (await client.get("/history?seconds=soon", headers=key)).status == 400
        body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
        async with client.post("/v1/chat/completions", json=body) as stream, asyncio.timeout(30):
            await stream.content.readuntil(b'"c"')
            report = await (await client.get("/history", headers=key)).json()
    assert (report["generated_tokens"], report["served"]) == (3, 0)
    assert report["first_token_p50"] > 0


def test_a_prompt_counts_before_its_first_token_and_an_input_to_embed_does_not():
    traffic = Traffic()
    traffic.observer.begin("id", "chat", "/").count(Usage(prompt=40, cached=30))
    for api in ("embeddings", "ollama_embed", "rerank"):
        traffic.observer.begin("id", api, "/").used(Usage(prompt=7))
    traffic.wait(STEP)
    report = traffic.history.report(SPAN)
    assert (report["prompt_tokens"], report["cached_tokens"]) == (40, 30)
