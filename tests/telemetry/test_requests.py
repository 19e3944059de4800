"""`/requests`, and the log line that says the same."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gateway.backend.errors import translate
from gateway.checks.schema import verify
from gateway.core.errors import GatewayError, invalid
from gateway.telemetry import observer as observer_module
from gateway.telemetry import recent
from gateway.telemetry.observer import Observer
from gateway.telemetry.sinks import LogSink
from gateway.telemetry.summary import describe, message_of
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.scripted import CUT, HANG, Scripted, text, whole
from tests.support.served import Served, until

PATH = "/v1/chat/completions"
KEYS = [{"name": name, "key": f"{name}-key", "admin": name == "boss"} for name in ("boss", "ann", "bob")]
STAGES = [f"{name}_seconds" for name in ("prepare", "load", "queue", "prompt", "generation", "stalled")]


def sent_by(name, request_id=""):
    return {"X-Api-Key": f"{name}-key", "X-Request-Id": request_id}


async def listed(client, name="boss", **query):
    return (await (await client.get("/requests", params=query, headers=sent_by(name))).json())["requests"]


def adds_up(record):
    return sum(record[stage] for stage in STAGES) == pytest.approx(record["seconds"], abs=0.002)


@pytest.fixture(scope="module")
def node(fetched):
    models = {"chat": puppet_model(), "far": puppet_model(), "broken": puppet_model(args=["--no-such-flag"])}
    with Served({"models": models, "cluster_secret": SECRET}, key=SECRET) as served:
        yield served


def record_of(served, response):
    def ended():
        record = served.http.get(f"/requests/{response.headers['X-Request-Id']}").json()
        return record["code"] != "running" and record

    return until(ended)


def test_a_record_and_its_log_line_tell_where_the_time_went(node):
    body = chat("A secret question", model="chat")
    cold, warm = (node.post(PATH, body, headers={"X-Forwarded-For": "192.0.2.7"}) for _ in range(2))
    first, second = record_of(node, cold), record_of(node, warm)
    assert first["load_seconds"] > 0 and second["load_seconds"] == 0
    assert adds_up(first) and adds_up(second)
    usage = warm.json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert list(second["usage"].values()) == [usage["prompt_tokens"], cached, usage["completion_tokens"]]
    assert first["cache"]["source"] == "none"
    assert (second["cache"]["source"], second["cache"]["tokens"]) == ("memory", cached)
    facts = {"status": 200, "code": "ok", "attempts": 1, "replica": "chat/0", "client": "127.0.0.1"}
    facts["forwarded_for"] = "192.0.2.7"
    line = json.loads(until(lambda: [each for each in node.log.splitlines() if first["id"] in each])[-1])
    assert facts.items() <= first.items() and facts.items() <= line.items()
    assert [line[stage] for stage in STAGES] == pytest.approx([first[stage] for stage in STAGES], abs=0.001)
    assert "secret question" not in node.log + node.http.get("/requests").text


def test_a_failed_load_is_told_in_full(node):
    response = node.post(PATH, chat(model="broken"))
    record = record_of(node, response)
    assert (record["status"], record["message"]) == (503, response.json()["error"]["message"])
    assert record["load_seconds"] > 0 and adds_up(record)


def test_a_front_adds_what_its_node_knows(node):
    with Served(front_config([node.url])) as front:
        cold, warm = (record_of(front, front.post(PATH, chat(model="far"))) for _ in range(2))
    assert cold["replica"] == f"{node.url}/far/0"
    assert cold["load_seconds"] > 0 and adds_up(cold)
    assert warm["cache"]["source"] == "memory"


async def test_a_key_sees_its_own_and_an_admin_can_filter_all(fronted):
    async with fronted(Scripted(whole("a")), api_keys=KEYS, anonymous={"models": ["chat"]}) as client:
        await client.post(PATH, json=chat(), headers=sent_by("ann", "good"))
        await client.post(PATH, json=chat(model="nope"), headers=sent_by("bob", "bad"))
        await client.post(PATH, json=chat(), headers=sent_by("nobody", "refused"))
        await client.post(PATH, json=chat(), headers={"X-Request-Id": "keyless"})

        async def ids(name="boss", **query):
            return [each["id"] for each in await listed(client, name, **query)]

        assert await ids() == ["keyless", "refused", "bad", "good"]
        assert (await ids("ann"), await ids("ann", key="bob")) == (["good"], [])
        assert (await ids(code="error"), await ids(status="404")) == (["refused", "bad"], ["bad"])
        assert (await ids(model="CHAT", key="ann"), await ids(limit=1)) == (["good"], ["keyless"])
        [keyless] = (await (await client.get("/requests")).json())["requests"]
        assert (keyless["id"], keyless["client"]) == ("keyless", None)
        statuses = [(await client.get("/requests/good", headers=sent_by(key["name"]))).status for key in KEYS]
        assert statuses == [200, 200, 404]
        assert (await client.get("/requests?limit=-1")).status == 400


async def test_a_wait_shows_while_it_lasts_and_when_it_fails(fronted):
    go = asyncio.Event()
    backend = Scripted([*text("a"), go, *whole()], slots=1)
    async with fronted(backend, api_keys=KEYS, timeouts={"queue": 0.3}) as client:
        holder = await client.post(PATH, json=chat(stream=True), headers=sent_by("ann"))
        await client.post(PATH, json=chat(), headers=sent_by("bob"))
        late, running = await listed(client)
        go.set()
        await holder.read()
    assert (running["code"], running["status"]) == ("running", None) and running["generation_seconds"] >= 0.3
    assert (late["code"], late["load_seconds"]) == ("model_unavailable", 0) and late["queue_seconds"] >= 0.3


async def test_a_retry_is_told(fronted):
    async with fronted(Scripted([CUT], whole("a"))) as client:
        await client.post(PATH, json=chat())
        [record] = await listed(client)
    assert record["attempts"] == 2
    assert [incident["kind"] for incident in record["incidents"]] == ["attempt_failed", "retry"]


@pytest.mark.parametrize(
    ("tokens_each_second", "stalled"),
    [([9] * 3 + [0] * 20 + [9] * 3, 20), ([1, 0, 0, 0] * 8, 0), ([9, 0, 9, 0, 0, 9], 0)],
    ids=["frozen", "slow", "uneven"],
)
def test_time_without_tokens_is_not_called_generating(monkeypatch, tokens_each_second, stalled):
    now, tokens = 100, 0
    monkeypatch.setattr(observer_module, "time", SimpleNamespace(monotonic=lambda: now))
    observer = Observer([])
    observation = observer.begin("id", "chat", PATH)
    observation.attempted()
    observation.generating(lambda: tokens)
    for more in tokens_each_second:
        now, tokens = now + 1, tokens + more
        observer.catch_up()
    observation.ended("ok")
    record = describe(observation.record)
    assert record["stalled_seconds"] == stalled and adds_up(record)


async def test_a_backend_that_hangs_before_its_first_token_is_not_said_to_read_the_prompt(fronted):
    async with fronted(Scripted([HANG], whole("a")), timeouts={"stall": 0.4}) as client:
        await client.post(PATH, json=chat())
        [record] = await listed(client)
    assert record["stalled_seconds"] >= 0.4 and adds_up(record)


async def test_a_refusal_is_counted_however_often_it_comes(fronted):
    async with fronted(Scripted(whole("a")), api_keys=KEYS) as client:
        for name in ["ann", "nobody"] * 60:
            await client.post(PATH, json=chat(model="nope"), headers=sent_by(name))
        events = (await (await client.get("/status", headers=sent_by("boss"))).json())["events"]
    assert [(each["key"], each["times"]) for each in events] == [(None, 60), ("ann", 60)]


def test_each_kind_of_repair_is_told_once_and_only_if_there_was_one():
    with capture_logs() as lines:
        plain, mended = (Observer([LogSink()]).begin("id", "chat", PATH) for _ in range(2))
        for kind in ("misplaced_call", "other", "misplaced_call"):
            mended.repaired(kind)
        for observation in (plain, mended):
            observation.ended("ok")
    for told in (lines, [describe(plain.record), describe(mended.record)]):
        assert "repaired" not in told[0] and told[1]["repaired"] == ["misplaced_call", "other"]


def test_a_message_stops_where_it_would_quote_the_answer():
    with pytest.raises(GatewayError) as violation:
        verify(b'{"properties": {"a": {"type": "number"}}}', '{"a": "private"}')
    for error in (violation.value, translate("Failed to parse input at pos 3: private")):
        assert "private" in error.message and "private" not in message_of(error)
    assert "/a" not in message_of(violation.value)  # the model may have written the names in a pointer


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.booleans(), st.integers(1, 1500)), max_size=20))
def test_a_flood_pushes_out_only_its_own_kind(floods):
    kept = recent.RecentRequests()
    observer = Observer([kept])
    for key, failed, count in [("quiet", True, 5), ("quiet", False, 2000), *floods]:
        for _ in range(count):
            observation = observer.begin("id", "chat", PATH)
            observation.identified(str(key), "", "")
            observation.ended("any", invalid("no") if failed else None)
    assert len(kept) <= recent.CAPACITY
    assert sum(each.key == "quiet" and bool(each.error) for each in kept.newest_first()) == 5


def test_endless_keys_stay_within_the_bound():
    kept = recent.RecentRequests()
    for key in range(recent.RINGS + 50):
        observation = Observer([kept]).begin("id", "chat", PATH)
        observation.identified(str(key), "", "")
        observation.ended("ok")
    assert len(kept) == recent.RINGS
