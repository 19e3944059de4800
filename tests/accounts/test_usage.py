"""Usage and budgets on real backends, in SQLite and in Valkey."""

import asyncio
import contextlib
import csv
import json
import signal
import sqlite3

import pytest

from gateway.accounts import sharing
from gateway.accounts.store import COUNTS
from gateway.cli import usage as usage_command
from gateway.cli.main import main
from gateway.config.settings import Settings
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.scripted import Scripted, text, whole
from tests.support.served import EMBED, ONE_THREAD, Served, chat_model, until
from tests.support.services.valkey import Valkey

PATH = "/v1/chat/completions"
BOSS = {"name": "boss", "key": "boss-key", "admin": True}
pytestmark = pytest.mark.usefixtures("fetched")


def sent_by(name):
    return {"Authorization": f"Bearer {name}-key"}


def stored(served, key=""):
    rows = served.http.get("/usage", params={"key": key}).json()["usage"]
    return [sum(row[name] for row in rows) for name in COUNTS]


def summed(reports):
    return [len(reports), *map(sum, zip(*reports, strict=True))]


def from_chat(usage):
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return usage["prompt_tokens"], cached, usage.get("completion_tokens", 0)


def ask_every_api(served):
    """Prompt, cached and generated tokens, as each answer reports them."""

    def events(path, body):
        lines = served.post(path, body).text.splitlines()
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.endswith("}")]

    reports = []
    for stream in (False, True):
        body = chat(model="chat", stream=stream, max_tokens=20)
        options = {"stream_options": {"include_usage": True}} if stream else {}
        reports.append(from_chat(events(PATH, body | options)[-1]["usage"]))
        usage = {}
        for event in events("/v1/messages", body):
            usage |= event.get("message", event).get("usage", {})
        cached = usage["cache_read_input_tokens"]
        reports.append((usage["input_tokens"] + cached, cached, usage["output_tokens"]))
        last = events("/v1/responses", {"model": "chat", "input": "Hi", "stream": stream})[-1]
        usage = last.get("response", last)["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        reports.append((usage["input_tokens"], cached, usage["output_tokens"]))
        last = events("/completion", {"model": "chat", "prompt": "One two three", "stream": stream})[-1]
        cached = last["tokens_evaluated"] - last["timings"]["prompt_n"]
        reports.append((last["tokens_evaluated"], cached, last["tokens_predicted"]))
        last = events("/api/generate", {"model": "chat", "prompt": "Hi", "stream": stream, "raw": True})[-1]
        reports.append((last["prompt_eval_count"], 0, last["eval_count"]))  # one token is never cached
    reports.append(from_chat(served.post("/v1/embeddings", {"input": ["A cat.", "A dog."]}).json()["usage"]))
    return reports


def models():
    return {"chat": puppet_model(), "embed": {"source": EMBED, "args": ONE_THREAD}}


@pytest.fixture(scope="module")
def node(fetched):
    with Served(
        {"models": models() | {"slow": chat_model()}, "cluster_secret": SECRET}, key=SECRET
    ) as served:
        yield served


def front_of(node, state, **limits):
    keys = [BOSS, {"name": "ann", "key": "ann-key", "limits": limits}]
    return Served(front_config([node.url], api_keys=keys, state=str(state)), key="boss-key")


def test_stored_usage_is_what_the_answers_reported_across_a_restart(tmp_path, capsys):
    config, reports = {"models": models(), "state": str(tmp_path), "api_keys": [BOSS]}, []
    for _ in range(2):
        with Served(config, key="boss-key") as served:
            reports += ask_every_api(served)
            assert stored(served) == summed(reports)
            reports.append(from_chat(served.post(PATH, chat()).json()["usage"]))  # for the shutdown to write
    (file := tmp_path / "gateway.yaml").write_text(
        json.dumps({"state": ".", "port": int(served.url.split(":")[2])})
    )
    assert main(["usage", "--config", str(file), "--csv", "--since", "1d"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [sum(int(row[name]) for row in rows) for name in COUNTS] == summed(reports)
    assert {(row["key"], row["model"]) for row in rows} == {("boss", "chat"), ("boss", "embed")}


def test_a_front_stores_what_it_passed_on_and_its_node_nothing(node, tmp_path, capsys, monkeypatch):
    with Valkey(tmp_path) as valkey, front_of(node, valkey.url) as front:
        reports = ask_every_api(front)
        assert stored(front) == summed(reports)
        monkeypatch.setenv("LLAMA_GATEWAY_KEY", "boss-key")
        assert main(["usage", "--url", front.url]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["total", *map(str, summed(reports))]
    assert stored(node) == [0, 0, 0, 0]


def test_abandoned_and_running_streams_count_and_outlast_a_kill(node, tmp_path):
    body = chat(model="slow", stream=True, max_tokens=900, ignore_eos=True)

    def begin(served, stack, name):
        lines = stack.enter_context(
            served.http.stream("POST", PATH, json=body, headers=sent_by(name))
        ).iter_lines()
        assert sum(bool(next(lines)) for _ in range(12)) == 6
        return lines

    def on_disk(key):
        with contextlib.closing(sqlite3.connect(tmp_path / "usage.sqlite")) as db:
            return db.execute("SELECT sum(generated_tokens) FROM usage WHERE key = ?", [key]).fetchone()[0]

    with front_of(node, tmp_path) as front, contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as abandoning:
            begin(front, abandoning, "ann")
        until(lambda: stored(front, "ann")[1])
        _running = begin(front, stack, "boss")
        until(lambda: (on_disk("boss") or 0) >= 5)
        front.process.kill()
    with front_of(node, tmp_path) as again:
        requests, prompt, _, generated = stored(again, "ann")
        assert requests == 1 and prompt > 10 and 5 <= generated < 900
        assert stored(again, "boss")[3] >= 5


def spend(front):
    response = front.post(PATH, chat(model="chat"), headers=sent_by("ann"))
    return response, response.json().get("usage", {}).get("total_tokens", 0)


def test_two_fronts_on_one_valkey_enforce_one_budget_and_one_rate(node, tmp_path):
    with (
        Valkey(tmp_path) as valkey,
        front_of(node, valkey.url, tokens="200/month") as one,
        front_of(node, valkey.url, tokens="200/month") as two,
    ):
        spent, turn = 0, 0
        while spent < 200:
            front = (one, two)[(turn := turn + 1) % 2]
            response, tokens = spend(front)
            assert (response.status_code, response.headers["x-ratelimit-remaining-tokens"]) == (
                200,
                str(200 - spent),
            )
            spent += tokens
            stored(front)  # on a loaded machine, the next request could overtake the write
        assert turn > 2
        for front in (one, two):
            assert spend(front)[0].json()["error"]["code"] == "budget_exceeded"
            assert front.http.get("/usage").json()["budgets"][0]["used"] == spent
            keys = [BOSS, {"name": "ann", "key": "ann-key", "limits": {"rate": "3/d"}}]
            front.reconfigure(front.config | {"api_keys": keys})
        responses = [spend(front)[0] for front in (one, two, one, two, one)]
    assert [each.status_code for each in responses] == [200, 200, 200, 429, 429]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in responses] == list("21000")


async def test_two_gateways_on_one_valkey_share_a_keys_requests_in_flight(fronted, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "PATIENCE", 30)
    go, ann = asyncio.Event(), sent_by("ann")
    with Valkey(tmp_path) as valkey:
        config = {
            "state": valkey.url,
            "api_keys": [{"name": "ann", "key": "ann-key", "limits": {"concurrent": 1}}],
        }
        async with (
            fronted(Scripted([*text("a"), go, *whole()]), **config) as one,
            fronted(Scripted(whole("b")), **config) as two,
        ):
            running = await one.post(PATH, json=chat(stream=True), headers=ann)
            assert (await two.post(PATH, json=chat(), headers=ann)).status == 429
            go.set()
            await running.read()
            await one.gateway.ledger.sharing.close()
            assert (await two.post(PATH, json=chat(), headers=ann)).status == 200
            book = one.gateway.ledger.shared
            assert await book.take_seat("bob", "of a front that dies", 1, 1)
            assert await book.take_seat("bob", "of a front that dies", 1, 1)
            while not await book.take_seat("bob", "next", 1, 1):
                await asyncio.sleep(0.1)


async def test_the_command_shows_all_keys_though_the_config_has_no_admin(fronted, tmp_path, capsys):
    config = {"state": str(tmp_path), "api_keys": [{"name": name, "key": f"{name}-key"} for name in "ab"]}
    async with fronted(Scripted(whole("a")), **config) as client:
        for name in "ab":
            await client.post(PATH, json=chat(), headers=sent_by(name))
        await client.gateway.ledger.settle(30)
        capsys.readouterr()
        await usage_command.show(Settings.model_validate(config | {"port": client.port}), None, None, "json")
        assert [row["key"] for row in json.loads(capsys.readouterr().out)["usage"]] == ["a", "b"]


def test_while_valkey_is_away_requests_are_served_and_then_counted_once(node, tmp_path):
    valkey, spent = Valkey(tmp_path, ["--requirepass", "hush"]), []

    def serve_through_outage(front):
        spent.append(spend(front)[1])
        until(lambda: front.metric("state_up") == 0)
        spent.append(spend(front)[1])
        assert all(spent) and front.http.get("/usage").json()["error"]["code"] == "usage_unavailable"
        assert "state" in [event["topic"] for event in front.http.get("/status").json()["events"]]

    def check_recovery(front):
        until(lambda: front.metric("state_up"))
        requests, prompt, _, generated = stored(front)
        assert (requests, prompt + generated) == (len(spent), sum(spent))

    with front_of(
        node, f"valkey://default:hush@{valkey.address}", tokens="1M/month", rate="100/m", concurrent=4
    ) as front:
        serve_through_outage(front)
        with valkey:
            check_recovery(front)
            valkey.process.send_signal(signal.SIGSTOP)  # it carries out later what seemed to have failed
            serve_through_outage(front)
            valkey.process.send_signal(signal.SIGCONT)
            check_recovery(front)
        assert "state unavailable" in front.log and "hush" not in front.log
