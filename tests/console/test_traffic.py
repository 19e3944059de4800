"""The page's figures against a client's own clock, and the story of each request."""

import json
import os
import re
import signal
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.console.browsing import LONG, chat, opened, seconds_in, view
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, chat_model, until


def stream(served, max_tokens, times, enough=lambda: False):
    """Adds the time of each token to `times`, and returns the seconds to the first and to the end."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "grammar": LONG, "max_tokens": max_tokens}
    began, first = time.time(), None
    with served.http.stream(
        "POST", "/v1/chat/completions", json=body | {"model": "chat", "stream": True}
    ) as response:
        for line in response.iter_lines():
            if re.search('"content":"[^"]', line):
                first = first or time.time()
                times.append(time.time())
            if enough():
                break
    return first and first - began, time.time() - began


def readings(page, title):
    return page.get_by_label(title).locator("b")


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def quiet(fetched):
    """With no other test's requests in its figures."""
    with Served({"models": {"chat": chat_model(preload=True)}}) as served:
        yield served


def test_latencies_are_a_clients_own_and_are_there_when_the_page_opens(browser, quiet):
    with ThreadPoolExecutor(4) as pool:
        with frozen(quiet.pids("chat")[0]):  # so that the client's own overhead is a small part
            answers = [pool.submit(stream, quiet, 8, []) for _ in range(4)]
            time.sleep(2)
        firsts, wholes = zip(*(answer.result() for answer in answers), strict=True)
    history = until(
        lambda: (
            (now := quiet.http.get("/history").json())
            and sum(each["served"] for each in now["steps"]) == 4
            and now
        )
    )
    with opened(browser, quiet.url) as page:
        expect(readings(page, "Requests ended")).to_have_text(["4", "0"])
        for title, measured in (("Time to first token", firsts), ("Request duration", wholes)):
            shown = [seconds_in(text) for text in readings(page, title).all_text_contents()]
            assert shown == pytest.approx([statistics.median(measured), max(measured)], rel=0.1)

        # As for a tab that was hidden for 200 s: the traffic is drawn where it was, and not at "now".
        *_, step = (each for each in history["steps"] if each["served"])
        idle = step | {"served": 0}
        steps = [(idle if at else step) | {"time": step["time"] + at} for at in range(-50, 201, 5)]
        later = json.dumps(history | {"time": step["time"] + 200, "steps": steps})
        page.route("**/history?*", lambda route: route.fulfill(body=later))
        with page.expect_response("**/history?*"):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        plot = page.get_by_label("Requests ended").locator(".u-over")
        for share, served in ((0.99, 0), (1 / 3, step["served"])):
            plot.hover(position={"x": plot.bounding_box()["width"] * share, "y": 20})
            expect(readings(page, "Requests ended").first).to_have_text(str(served))


def test_tokens_per_second_are_true_while_every_slot_generates(browser, quiet):
    times, done = [], threading.Event()

    def generate():
        while not done.is_set():
            stream(quiet, 900, times, done.is_set)

    def window_is_full():
        history = quiet.http.get("/history").json()
        last = history["steps"][-1] if history["steps"] else None
        return times and last and last["time"] - last["seconds"] > times[0] and history

    with ThreadPoolExecutor(2) as pool, opened(browser, quiet.url) as page:
        try:
            streams = [pool.submit(generate) for _ in range(2)]
            history = until(window_is_full, 120)
        finally:
            done.set()
        for each in streams:
            each.result()
        page.route("**/history?*", lambda route: route.fulfill(json=history))  # held still, to be read
        page.reload()
        shown = readings(page, "Tokens per second")
        expect(shown).to_have_text(re.compile("[1-9]"))
        since = history["steps"][-1]["time"] - history["steps"][-1]["seconds"]
        measured = sum(since < at <= history["time"] for at in times) / (history["time"] - since)
        assert float(shown.text_content()) == pytest.approx(measured, rel=0.1, abs=0.5)


def test_time_in_which_a_backend_was_frozen_is_not_called_generating(node_page, node):
    page, times, done = view(node_page, "Overview"), [], threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(stream, node, 900, times, done.is_set)
        try:
            until(lambda: len(times) > 3)
            with frozen(node.pids("chat")[0]):
                page.locator("#requests .request").filter(has_text="running").click()
                expect(page.locator("#requests .story")).to_contain_text("a backend that wrote nothing")
        finally:
            done.set()
    page.locator("#requests [aria-expanded=true]").click()


def test_a_duration_is_written_within_a_hundredth(admin_page):
    given = [0.1, 0.9994, 0.9996, 1.234, 59.94, 59.96, 89, 119.6, 136, 3599.4, 3599.6, 5400, 86000]
    texts = admin_page.evaluate(
        "async (all) => all.map((await import('./ui/shared/format.js')).duration)", given
    )
    assert [seconds_in(text) for text in texts] == pytest.approx(given, rel=0.01)
    assert texts[8] == "2 min 16 s"


def ask(team, key, request_id, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]} | fields
    return team.post(
        "/v1/chat/completions", body, headers={"Authorization": f"Bearer {key}", "X-Request-Id": request_id}
    )


def test_requests_are_found_by_id_key_model_and_outcome(admin_page, team):
    page, rows = admin_page, admin_page.locator("#requests > li")
    assert ask(team, "app-key", "wrong-1", model="thinker", grammar="root ::= <b>").status_code == 400
    assert ask(team, "app-key", "right-1", model="thinker").status_code == 200
    assert ask(team, "ops-key", "right-2", model="thinker").status_code == 200
    assert ask(team, "app-key", "right-3").status_code == 200
    page.get_by_label("Name of a key").fill("app")
    page.get_by_label("Requests for").select_option("thinker")
    expect(rows).to_have_text([re.compile("okthinker app"), re.compile("400thinker app.*invalid_grammar")])
    page.get_by_label("Outcome").select_option("Any error")
    expect(rows).to_have_count(1)
    rows.get_by_role("button").click()
    expect(rows.locator(".story")).to_contain_text(re.compile("invalid_grammar.*root ::= <b>.*wrong-1", re.S))
    page.get_by_label("Request id").fill("right-2")
    expect(rows).to_have_text(["No recent request matches."])
    page.locator("#filters").evaluate("(form) => form.reset()")
    page.get_by_label("Request id").fill(" right-2 ")
    expect(rows.locator(".story")).to_contain_text(re.compile(r"right-2.*\d+ generated.*thinker/0"))
    page.get_by_label("Request id").clear()


def test_a_request_that_is_opened_at_the_lists_foot_comes_into_view(admin_page, team):
    for number in range(20):
        ask(team, "app-key", f"filler-{number}", model="nope")
    rows = admin_page.locator("#requests .request")
    expect(rows.nth(19)).to_contain_text("nope")
    rows.last.click()
    expect(admin_page.locator("#requests .story dd").last).to_be_in_viewport(ratio=0.9)
    rows.last.click()


def test_a_slow_request_says_where_its_time_went(admin_page, team):
    page, story = admin_page, admin_page.locator("#requests .story")
    chat(team)
    with ThreadPoolExecutor() as pool, frozen(team.pids("chat")[0]):
        answers = [pool.submit(chat, team) for _ in range(2)]
        until(lambda: team.model("chat")["busy"] == 2)
        slow = pool.submit(ask, team, "app-key", "slow-1", max_tokens=2)
        until(lambda: team.model("chat")["queued"])
        page.get_by_label("Request id").fill("slow-1")
        expect(page.locator("#models")).to_contain_text("held by ops ×2")
        expect(page.locator("#requests .badge")).to_have_text("running")
        expect(story).to_contain_text(re.compile(r"of its (?![01][. ])[\d.]+ s went to waiting for a slot"))
    assert [answer.result().status_code for answer in (*answers, slow)] == [200] * 3
    expect(page.locator("#requests .badge")).to_have_text("ok")
    stages = [seconds_in(text) for text in story.locator(".swatch b").all_text_contents()]
    assert sum(stages) == pytest.approx(slow.result().elapsed.total_seconds(), rel=0.1)
    page.get_by_label("Request id").clear()


def test_usage_stands_against_its_budget_and_the_cache_shows_what_was_reused(admin_page, team):
    *_, again = (ask(team, "app-key", f"turn-{turn}") for turn in (1, 2))  # keys share no prompts
    usage = ask(team, "batch-key", "spend-1").json()["usage"]
    prompt, generated = usage["prompt_tokens"], usage["completion_tokens"]
    admin_page.get_by_label("Days of usage").select_option("7 days")
    expect(admin_page.locator("#usage > li").filter(has_text="batch")).to_contain_text(
        f"budget spent1 request · {prompt} in · {generated} out{prompt + generated} of 20 tokens this month"
    )
    ask(team, "nameless-key", "unnamed-1", messages=[{"role": "user", "content": "word " * 800}])
    expect(admin_page.locator("#usage strong").filter(has_text="key-")).to_have_text(["key-4"])
    report = team.http.get("/usage").json()
    tokens = Counter()
    for row in report["usage"]:
        tokens[report["names"].get(row["key"], row["key"])] += row["prompt_tokens"] + row["generated_tokens"]
    expect(admin_page.locator("#usage strong")).to_have_text([name for name, _ in tokens.most_common()])
    requests = sum(row["requests"] for row in report["usage"])
    expect(admin_page.locator("#usage-total")).to_contain_text(f"All keys{requests} requests")
    expect(admin_page.locator("#cache")).to_contain_text(re.compile(r"[1-9]\d*% reused"))
    admin_page.get_by_label("Request id").fill("turn-2")
    cached = again.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    expect(admin_page.locator("#requests .story")).to_contain_text(f"{cached} tokens reused from memory")
    admin_page.get_by_label("Request id").clear()


def test_a_fallback_the_disk_cache_and_unsaved_usage_are_shown(browser, fetched, tmp_path):
    (blocked := tmp_path / "<b>a-file").touch()
    models = {"short": puppet_model(context=256, fallback=["chat"]), "chat": puppet_model(context=8192)}
    config = {"models": models, "prompt_cache": {"size": "1GiB", "dir": str(tmp_path / "cache")}}
    messages = [{"role": "user", "content": "word " * 4000}]
    with Served(config | {"state": str(blocked)}) as served, opened(browser, served.url) as page:
        expect(page.locator("#disk")).to_have_text("On disk0 MiB of 1.0 GiB")
        chat(served, model="short", messages=messages).raise_for_status()
        served.post("/admin/unload", {"model": "chat"})
        until(lambda: not served.pids("chat") and served.metric("prompt_cache_bytes"))
        chat(served, messages=messages).raise_for_status()
        expect(page.locator("#disk")).to_contain_text(
            re.compile(r"[1-9] MiB of 1.0 GiB4[.\d]*K tokens restored")
        )
        page.get_by_label("Requests for").select_option("short")
        page.locator("#requests button").filter(has_text="chat for short").click()
        expect(page.locator(".story")).to_contain_text("fell back from short · context_length_exceeded")
        expect(page.locator("#alerts")).to_have_text("Usage not saved")
        expect(page.locator("#notices")).to_contain_text("<b>a-file")
