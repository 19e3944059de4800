"""The page as a whole: its files, hostile text, small screens, the keyboard, and a gateway that goes away."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import expect

from tests.console.browsing import (
    LONG,
    MARKUP,
    ODD_NAME,
    PHONE,
    chat,
    check,
    generate,
    marked,
    model_row,
    opened,
    press,
    tab_to,
    view,
)
from tests.support.cluster import front_config
from tests.support.models.puppet import puppet_model
from tests.support.served import Served, until


def test_files_come_with_a_strict_policy_and_nothing_else_is_served(node):
    policy = node.http.get("/ui").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    assert node.http.get("/ui/main.js").headers["Content-Type"] == "text/javascript; charset=utf-8"
    for name in ("missing.js", "__init__.py", "..%2F__init__.py"):
        assert node.http.get(f"/ui/{name}").json()["error"]["code"] == "route_not_found"


def test_markup_stays_text_and_fits_a_phone_in_the_dark(browser, node):
    assert chat(node, model=ODD_NAME).status_code == 503
    assert chat(node, model="<h1>nobody</h1>").status_code == 404
    with opened(browser, node.url, **PHONE) as page:
        expect(model_row(page, ODD_NAME).locator(".notice")).to_contain_text("<b>broken.gguf")
        expect(page.locator("#events")).to_contain_text("<h1>nobody</h1>")
        assert chat(node, grammar=f"root ::= ~ {MARKUP}").status_code == 400
        page.locator("#requests button").filter(has_text="unexpected '~'").click()
        expect(page.locator("#requests .story")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        for name in ("#events", "#requests"):
            assert page.locator(name).evaluate("(list) => list.scrollWidth === list.clientWidth")

        view(page, "Playground")
        expect(page.locator("#model option")).to_have_text([ODD_NAME, "chat"])
        expect(page.locator("#model")).to_have_value("chat")  # the one that is loaded
        expect(generate(page, "Grammar", 'root ::= "<h1>a</h1>"')).to_contain_text("Finished")
        expect(page.locator("#answer")).to_have_text("<h1>a</h1>")
        expect(page.locator("#answer")).to_be_in_viewport()
        assert "".join(marked(check(page, "Grammar", f"root ::= @ {MARKUP}"))) == f"root ::= @ {MARKUP}"
        expect(page.locator("#verdict")).to_be_in_viewport(ratio=0.9)
        page.locator("#model").select_option(ODD_NAME)
        expect(page.locator("#model-detail")).to_contain_text(ODD_NAME)  # whole, where the select cuts it
        expect(page.locator("main img, main h1")).to_have_count(0)

        assert page.evaluate("document.documentElement.scrollWidth") == 320
        for scheme, dark in (("dark", True), ("light", False)):
            page.emulate_media(color_scheme=scheme)
            paper, ink = page.evaluate(
                "['backgroundColor', 'color'].map((name) => getComputedStyle(document.body)[name])"
            )
            assert [int(re.findall(r"\d+", each)[1]) < 128 for each in (paper, ink)] == [dark, not dark]


def test_polling_keeps_focus_and_selection(node_page, node):
    page = view(node_page, "Overview")

    def refuse(name):
        chat(node, model=name)
        expect(page.locator("#events li").first).to_contain_text(name)

    refuse("first-stranger")
    page.locator("#events").focus()
    page.locator("#events pre").first.select_text()
    selected = page.evaluate("getSelection().toString()")
    assert "first-stranger" in selected
    refuse("second-stranger")
    assert page.evaluate("getSelection().toString()") == selected
    expect(page.locator("#events")).to_be_focused()

    view(page, "Playground").locator("#model").select_option(ODD_NAME)
    page.locator("#prompt").fill("ac")
    page.keyboard.press("ArrowLeft")
    refuse("third-stranger")
    page.keyboard.type("b")
    expect(page.locator("#prompt")).to_have_value("abc")
    expect(page.locator("#model")).to_have_value(ODD_NAME)


def test_the_keyboard_alone_runs_the_playground_behind_a_path_prefix(browser, node):
    with prefixed(node.url, "/tools/llm") as url, opened(browser, url, "/ui/") as page:
        assert page.url == f"{url}/ui"
        expect(page.locator("#health")).to_have_text("Ready")
        tab_to(page, page.get_by_role("link", name="Playground"))
        page.keyboard.press("Enter")
        for kind, key in (("schema", "ArrowRight"), ("grammar", "ArrowLeft")):
            tab_to(page, page.get_by_role("radio", checked=True))
            page.keyboard.press(key)
            tab_to(page, page.get_by_role("button", name="Check"))
            page.keyboard.press("Space")
            expect(page.locator("#verdict strong")).to_have_text([f"The {kind} is valid", "Sample 1 matches"])
            page.locator("#playground").focus()
        tab_to(page, page.locator("#prompt"))
        page.keyboard.press("Control+Enter")
        expect(page.locator("#ending")).to_contain_text("Finished")
        expect(page.locator("#answer")).to_have_text(re.compile(r"^[a-z]+ to [a-h][1-8]$"))


def test_a_front_asks_for_a_key_shows_its_nodes_and_is_missed_when_it_dies(browser, node):
    keys = [{"name": "ops", "key": "right", "admin": True}]
    config = front_config([node.url], api_keys=keys)
    with Served(config, key="right") as front, opened(browser, front.url) as page:
        field = page.get_by_label("API key")
        for key, reason in (("wrong", "needs a key"), (" right ", "not valid")):
            expect(page.locator("#key-reason")).to_contain_text(reason)
            expect(field).to_be_focused()
            expect(page.locator("main")).to_be_hidden()
            page.keyboard.type(key + "\n")
        expect(page.locator("#nodes")).to_contain_text(f"{node.url}ready")
        assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["right"], 0]
        page.reload()
        expect(model_row(page, "chat")).to_contain_text("loaded")
        expect(field).to_be_hidden()
        events = front.http.get("/status").json()["events"]
        refusals = [(each["message"], each["times"]) for each in events if each["topic"] == "refusal"]
        assert [("not valid" in each, times) for each, times in refusals] == [
            (True, 1)
        ]  # and none for opening the page

        pid = node.pids("chat")[0]
        os.kill(pid, signal.SIGTERM)
        crash = page.locator("#events li").filter(has_text="told to stop")
        expect(crash).to_contain_text(f"chat · on {node.url}")
        until(lambda: front.pids("chat") not in ([], [pid]))
        press(crash, "Log of chat")
        expect(page.locator("#log .title")).to_have_text([f"failed{node.url}/chat/0 · pid {pid}"])
        page.keyboard.press("Escape")
        expect(crash).not_to_contain_text("times")  # though the node told of it at each poll
        expect(view(page, "Manage").locator("#library")).to_contain_text("added and removed on its nodes")
        view(page, "Overview")

        front.reconfigure(config | {"anonymous": {"models": ["chat"]}})
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#traffic")).to_contain_text("shown to callers with a key")
        expect(page.locator("#models strong")).to_have_text(["chat"])
        expect(page.locator("#events")).to_contain_text("ended from outside")
        assert page.evaluate("sessionStorage.length") == 0 and node.url not in page.content()

        ending = generate(view(page, "Playground"), "Grammar", LONG, max_tokens=900)
        expect(page.locator("#answer")).to_contain_text("la ")
        front.process.kill()
        expect(ending.locator(".bad")).to_contain_text("The answer above is void")
        expect(page.locator("#health")).to_have_text("Unreachable")
        expect(page.locator("#outage")).to_contain_text("The gateway cannot be reached. What is shown is old")


def test_a_restart_is_told_and_a_request_that_it_cut_off_is_not_left_running(browser, fetched):
    config = {"models": {"chat": puppet_model(preload=True)}}
    with Served(config) as first, opened(browser, first.url) as page, ThreadPoolExecutor() as pool:
        (pid,) = first.pids("chat")
        os.kill(pid, signal.SIGSTOP)
        try:
            pool.submit(chat, first)
            page.locator("#requests .request").filter(has_text="running").click()
            request_id = page.locator("#requests .story code").text_content()
            first.process.kill()
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("Unreachable")
        with Served(config | {"port": httpx.URL(first.url).port}):
            expect(page.locator("#toast")).to_contain_text("The gateway restarted")
            expect(page.locator("#outage")).to_be_hidden()
            expect(page.locator("#requests .badge")).to_have_text("unknown")
            page.get_by_label("Request id").fill(request_id)
            expect(page.locator("#requests")).to_contain_text("No request with this id is kept")


@contextmanager
def prefixed(target, prefix):
    """The URL of a reverse proxy that serves `target` under `prefix`."""

    class Proxy(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix(prefix)
            answer = client.request(self.command, path, content=body, headers=dict(self.headers))
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = relay

    with (
        httpx.Client(base_url=target, timeout=120, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
