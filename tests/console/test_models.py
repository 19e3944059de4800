"""Models, their memory and their failures, and what an admin does about them."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.console.browsing import chat, model_row, opened, press, view
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, until

# Rules and labels are grey, and a line that stays at zero lies in the lowest third.
HAS_A_LINE = """(canvas) => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const pixels = copy.getImageData(0, 0, canvas.width, canvas.height * 0.66).data;
    return pixels.some((red, at) => at % 4 === 0 && pixels[at + 3] > 200 && pixels[at + 2] - red > 100);
}"""


@pytest.fixture
def page(node_page):
    return view(node_page, "Overview")


def test_slots_queue_and_charts_follow_real_requests(page, node):
    row, (pid,) = model_row(page, "chat"), node.pids("chat")
    expect(page.locator("#health")).to_have_text("Ready")
    expect(row).to_contain_text(re.compile(rf"1,024 tokens.*0 of 2 slots busy.*ready.*pid {pid}"))
    expect(page.locator("#devices")).to_contain_text("reserved of")
    expect(page.get_by_label("Tokens per second").locator("b")).to_have_text(re.compile(r"\d"))
    with ThreadPoolExecutor() as pool:
        os.kill(pid, signal.SIGSTOP)  # so that the requests stay for as long as the page takes
        try:
            answers = [pool.submit(chat, node) for _ in range(3)]
            expect(page.locator("#totals")).to_have_text("1 of 2 loaded · 2 of 2 slots busy · 1 queued")
            expect(row.locator(".taken")).to_have_count(2)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert [answer.result().status_code for answer in answers] == [200] * 3
    for title in ("Tokens per second", "Requests ended", "Request duration"):
        expect(page.get_by_label(title).locator("b").first).to_have_text(re.compile("[1-9]"))
    for title in ("Tokens per second", "Requests ended", "Request duration"):
        until(lambda title=title: page.get_by_label(title).locator("canvas").evaluate(HAS_A_LINE))


def test_a_crash_is_listed_with_its_reason(page, node):
    (first,) = node.pids("chat")
    os.kill(first, signal.SIGKILL)
    expect(page.locator("#events li").filter(has_text="signal 9")).to_contain_text("crash")
    expect(model_row(page, "chat")).to_contain_text(re.compile(r"ready.*\d restart"))

    (second,) = node.pids("chat")
    os.kill(second, signal.SIGABRT)
    until(lambda: node.pids("chat") not in ([], [second]))
    for ended, log in (
        ("signal 9", f"process {first} is gone"),
        ("signal 6", f"failedchat/0 · pid {second}"),
    ):
        press(page.locator("#events li").filter(has_text=ended), "Log of chat")
        expect(page.locator("#log-lines > *")).to_have_text([re.compile(log)])
        page.keyboard.press("Escape")


def test_a_variant_stands_under_its_base(admin_page):
    variants = model_row(admin_page, "thinker").get_by_label("Variants")
    expect(variants).to_have_text("variant brief · falls back to caller")
    expect(admin_page.locator("#totals")).to_contain_text("of 7 loaded")


def test_a_plain_kill_is_called_one(admin_page, team):
    os.kill(team.pids("chat")[0], signal.SIGTERM)
    event = admin_page.locator("#events li").filter(has_text="ended from outside")
    expect(event).to_contain_text("was told to stop by another program")
    until(lambda: team.pids("chat"))


def test_an_admin_follows_a_download_and_a_load_then_restarts_and_unloads(admin_page, team):
    page, row = admin_page, model_row(admin_page, "far")
    team.hub.stall_on = "far-Q8_0.gguf"
    team.hold.touch()
    page.get_by_role("button", name="Load far", exact=True).dblclick()
    expect(row).to_contain_text(
        re.compile(r"downloading.*owner/far/far-Q8_0.gguf · [\d.]+ MiB of [\d.]+ MiB, \d+%")
    )
    team.hub.resume.set()
    expect(row).to_contain_text(re.compile(r"Loading for \d+ s.*starting"))
    team.hold.unlink()
    expect(page.locator("#toast")).to_have_text("far is loaded")
    expect(row.locator(".badge, .progress")).to_have_text(["loaded"])

    before = team.pids("far")
    press(page, "Restart far")
    expect(page.locator("#toast")).to_have_text("far was restarted")
    assert team.pids("far") not in ([], before)
    press(page, "Unload far")
    expect(row.locator(".badge")).to_have_text("not loaded")
    assert team.pids("far") == []
    expect(page.get_by_role("button", name="Load far", exact=True)).to_be_focused()


def test_a_failed_load_shows_the_backends_log_as_text(admin_page):
    page = admin_page
    press(page, "Load bad")
    expect(page.locator("#toast .bad")).to_contain_text(re.compile("Could not load bad.*<b>flag", re.S))
    press(page, "Dismiss")
    expect(page.locator("#alerts")).to_have_text("1 model failing")
    press(page.locator("#events"), "Log of bad")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"failedbad/0 · pid \d+.*--<b>flag", re.S))
    expect(page.locator("#log b")).to_have_count(0)
    page.keyboard.press("Escape")
    press(model_row(page, "chat"), "Log of chat")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("running.*listening", re.S))
    press(page, "Close")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_each_gpu_shows_what_each_model_took_of_it(admin_page, team):
    team.post("/admin/load", {"model": "split"}).raise_for_status()
    expect(model_row(admin_page, "split").locator(".badge")).to_have_text("loaded")
    taken = team.gpus.taken(team.pids("split")[0])
    assert taken.keys() == {"CUDA0", "CUDA1"}
    for card, size in taken.items():
        row = admin_page.locator("#devices > li").filter(has=admin_page.get_by_text(card, exact=True))
        number, unit = row.locator(".swatch").filter(has_text="split").locator("b").text_content().split()
        assert float(number) * {"MiB": 2**20, "GiB": 2**30}[unit] == pytest.approx(size, rel=0.1)
    expect(admin_page.locator("#devices")).to_contain_text(re.compile(r"chat [\d.]+ MiB"))
    team.post("/admin/unload", {"model": "split"}).raise_for_status()
    expect(admin_page.locator("#devices")).not_to_contain_text("split")


def test_a_model_that_keeps_failing_is_not_called_loading(browser):
    config = {"models": {"chat": puppet_model(preload=True, args=["--no-such-flag"])}}
    with Served(config, wait_ready=False) as served, opened(browser, served.url) as page:
        expect(page.locator("#health, #alerts")).to_have_text(["Not ready", "1 model failing"])
        expect(page.locator("#events li")).to_contain_text([re.compile(r"\d times")])


def test_a_slow_engine_a_refused_change_and_speeds_are_shown_as_text(browser, node):
    status = node.http.get("/status").json()
    status["engines"] = [{"name": "old", "kernels": [], "advice": "Run <b>engine build</b>."}]
    status["advice"]["chat"] = ["Raise <b>threads</b>."]
    for model in status["models"]:
        model |= {"engine": "old", "speculation": "ngram-simple", "changing": True, "change_error": "<i>no"}
        model |= {"speeds": {"reading": 45.04, "writing": 15.5}, "cache_note": "not saved"}
    with opened(browser, node.url) as page:
        page.route("**/status", lambda route: route.fulfill(json=status))
        expect(page.locator("#notices")).to_contain_text("Run <b>engine build</b>.")
        expect(page.locator("#alerts")).to_contain_text(re.compile("2 changes refused.*Slow engine"))
        facts = "trying a change.*engine old · speculation ngram-simple · reads 45 tok/s · writes 15.5.*<i>no"
        expect(model_row(page, "chat")).to_contain_text(re.compile(facts + ".*Prompt cache: not saved"))
        shown = r"oldengine.*engine build.*reads 45 tokens a second.*Raise <b>threads</b>.*was refused.*<i>no"
        expect(view(page, "Manage").locator("#speed")).to_contain_text(re.compile(shown))
