"""Budgets, who sees whose usage, and a state that is faulty."""

import contextlib
import csv
import sqlite3
from datetime import UTC, datetime
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.accounts import report
from gateway.accounts.ledger import Ledger
from gateway.accounts.store import Row, window_at
from gateway.config.load import Sources
from gateway.config.units import Budget, Period
from gateway.telemetry.journal import Journal
from gateway.telemetry.observer import Record
from tests.support.answers import chat
from tests.support.scripted import Scripted, eventually, metric, whole

PATH = "/v1/chat/completions"
ANSWER = whole("a", "b")  # of 12 tokens


def keys(**limits):
    return [{"name": "boss", "key": "boss", "admin": True}, {"name": "ann", "key": "ann", "limits": limits}]


async def send(client, key="ann", path=PATH):
    return await client.post(path, json=chat(model="chat"), headers={"X-Api-Key": key})


async def usage(client, caller, **query):
    return await client.get("/usage", params=query, headers={"X-Api-Key": caller})


@pytest.mark.parametrize("state", ["folder", "off", "unwritable"])
async def test_a_budget_ends_in_a_429_on_every_api(fronted, tmp_path, state):
    (tmp_path / "unwritable").touch()
    place = "off" if state == "off" else str(tmp_path / state)
    async with fronted(Scripted(ANSWER), api_keys=keys(tokens="20/month"), state=place) as client:
        responses = [await send(client) for _ in range(2)]
        responses += [
            await send(client, path=path) for path in (PATH, "/v1/messages", "/v1/responses", "/api/chat")
        ]
        assert (await send(client, "boss")).status == 200
        assert (await usage(client, "ann")).status == (200 if state == "folder" else 503)
        assert all(["budget_exceeded" in await each.text() for each in responses[2:]])
    assert [each.status for each in responses] == [200, 200, 429, 429, 429, 429]
    assert [each.headers["x-ratelimit-remaining-tokens"] for each in responses[:3]] == ["20", "8", "0"]
    refused = responses[2].headers
    assert (refused["x-ratelimit-limit-tokens"], refused["x-ratelimit-reset-tokens"]) == (
        "20",
        f"{refused['Retry-After']}s",
    )


async def test_a_new_budget_counts_what_was_used_before_it_and_before_a_restart(fronted, tmp_path):
    async with fronted(Scripted(ANSWER), api_keys=keys(), state=str(tmp_path)) as client:
        await send(client)
    async with fronted(Scripted(ANSWER), api_keys=keys(tokens="12/month"), state=str(tmp_path)) as client:
        [budget] = (await (await usage(client, "ann")).json())["budgets"]
        assert (budget["used"], (await send(client)).status) == (12, 429)


def test_a_budget_is_whole_again_in_the_next_window(monkeypatch):
    ledger, budget = Ledger(None, Journal()), Budget(10, "hour")
    for now, left in ((7199, 10), (7199.9, 3), (7200, 10), (7201, 3), (7202, 0)):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert ledger.balance("ann", budget).left == left
        ledger.on_tokens(Record("", "", "", 0, identity="ann"), 5, 5, 2)


async def test_a_key_sees_its_own_usage_and_an_admin_all(fronted):
    async with fronted(Scripted(ANSWER), api_keys=keys(tokens="1k/day")) as client:
        await send(client), await send(client, "boss")

        async def seen(caller, **query):
            return [row["key"] for row in (await (await usage(client, caller, **query)).json())["usage"]]

        assert (await seen("ann"), await seen("boss")) == (["ann"], ["ann", "boss"])
        assert await seen("boss", key="ann", model="CHAT", since="2d") == ["ann"]
        assert await seen("boss", since="9999-01-01") == await seen("boss", model="other") == []
        assert (await usage(client, "ann", key="boss")).status == 403
        for query in ({"since": "soon"}, {"since": "7"}, {"since": "-1d"}, {"format": "xml"}):
            assert (await usage(client, "ann", **query)).status == 400
        assert (await (await usage(client, "ann", format="csv")).text()).endswith(",1,10,0,2\r\n")


async def test_deleting_a_line_of_keys_gives_nobody_anothers_usage_or_requests(fronted, tmp_path):
    (config := tmp_path / "gateway.yaml").write_text("api_keys_file: keys")

    def settings_with(lines):
        (tmp_path / "keys").write_text(lines)
        return Sources(config).load()

    async with fronted(Scripted(ANSWER)) as client:
        client.gateway.edge.configure(settings_with("first\nsecond"))
        for key in ("first", "first", "second"):
            await send(client, key)
        client.gateway.edge.configure(settings_with("second"))
        [row] = (await (await usage(client, "second")).json())["usage"]
        assert (
            len((await (await client.get("/requests", headers={"X-Api-Key": "second"})).json())["requests"])
            == 1
        )
        recent = await (
            await client.get(f"/requests?key={row['key']}", headers={"X-Api-Key": "second"})
        ).json()
    assert (row["key"], row["requests"], len(recent["requests"])) == ("key-16367aacb67a", 1, 1)


@pytest.mark.parametrize("fault", ["later", "garbage"])
async def test_a_file_that_cannot_be_read_is_reported_and_left_alone(fronted, tmp_path, fault):
    file = tmp_path / "usage.sqlite"
    if fault == "later":
        with contextlib.closing(sqlite3.connect(file)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        file.write_text("not a database " * 100)
    before = file.read_bytes()
    async with fronted(Scripted(ANSWER), state=str(tmp_path)) as client:
        assert (await send(client)).status == 200
        assert str(file) in await (await usage(client, "")).text()
        assert (await metric(client, "state_up"), file.read_bytes()) == (0, before)
        file.unlink()
        await eventually(lambda: not client.gateway.ledger.problem)
        assert [row["requests"] for row in (await (await usage(client, "")).json())["usage"]] == [1]


@settings(derandomize=True)
@given(st.sampled_from(get_args(Period)), st.integers(0, 2**32))
def test_windows_follow_the_calendar_without_a_gap(period, moment):
    def calendar(seconds):
        parts = {"month": 2, "day": 3, "hour": 4, "minute": 5}[period]
        return datetime.fromtimestamp(seconds, UTC).timetuple()[:parts]

    ends = window_at(period, moment).ends
    assert calendar(moment) == calendar(ends - 1) < calendar(ends)


@settings(derandomize=True)
@given(st.text("=+-@＝;,\"'a\t\r ", min_size=1, max_size=6))
def test_no_name_becomes_a_formula(name):
    text = report.as_csv([Row(name, "qwen-2.5@8b", "2030-01-31", 1, 2, 3, 4)._asdict()])
    lines = text.splitlines(keepends=True)
    assert list(csv.reader(lines))[1][1:] == ["qwen-2.5@8b", "2030-01-31", "1", "2", "3", "4"]
    for separator in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@＝")) for cell in cells)
