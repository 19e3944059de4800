"""The page as a whole: its files, hostile text, small screens, the keyboard, and a gateway that goes away."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.console.browsing import (
    LONG,
    MARKUP,
    ODD_NAME,
    chat,
    check,
    generate,
    marked,
    model_row,
    opened,
    view,
)
from tests.support.cluster import front_config
from tests.support.served import Served


def test_files_come_with_a_strict_policy_and_nothing_else_is_served(node):
    policy = node.http.get("/ui").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    assert node.http.get("/ui/main.js").headers["Content-Type"] == "text/javascript; charset=utf-8"
    for name in ("missing.js", "__init__.py", "..%2F__init__.py"):
        assert node.http.get(f"/ui/{name}").json()["error"]["code"] == "route_not_found"


def test_markup_stays_text_and_fits_a_phone_in_the_dark(browser, node):
    assert chat(node, model=ODD_NAME).status_code == 503
    assert chat(node, model="<h1>nobody</h1>").status_code == 404
    phone = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}
    with opened(browser, node.url, **phone) as page:
        expect(model_row(page, ODD_NAME).locator(".notice")).to_contain_text("<b>broken.gguf")
        expect(page.locator("#events")).to_contain_text("<h1>nobody</h1>")
        assert chat(node, grammar=f"root ::= @ {MARKUP}").status_code == 400
        page.locator("#requests button").filter(has_text="invalid_grammar").filter(
            has_text="/v1/"
        ).first.click()
        expect(page.locator("#requests .story")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        for name in ("#events", "#requests"):
            assert page.locator(name).evaluate("(list) => list.scrollWidth === list.clientWidth")

        view(page, "Playground")
        expect(page.locator("#model option")).to_have_text([ODD_NAME, "chat"])
        expect(page.locator("#model")).to_have_value("chat")  # the one that is loaded
        expect(generate(page, "Grammar", 'root ::= "<h1>a</h1>"')).to_contain_text("Finished")
        expect(page.locator("#answer")).to_have_text("<h1>a</h1>")
        assert "".join(marked(check(page, "Grammar", f"root ::= @ {MARKUP}"))) == f"root ::= @ {MARKUP}"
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
    def tab_to(control):
        for _ in range(12):
            page.keyboard.press("Tab")
            if control.evaluate("(control) => control.matches(':focus-visible')"):
                return
        pytest.fail(f"Tab does not reach {control}")

    with prefixed(node.url, "/tools/llm") as url, opened(browser, url, "/ui/") as page:
        assert page.url == f"{url}/ui"
        expect(page.locator("#health")).to_have_text("Ready")
        tab_to(page.get_by_role("link", name="Playground"))
        page.keyboard.press("Enter")
        for kind, key in (("schema", "ArrowRight"), ("grammar", "ArrowLeft")):
            tab_to(page.get_by_role("radio", checked=True))
            page.keyboard.press(key)
            tab_to(page.get_by_role("button", name="Check"))
            page.keyboard.press("Space")
            expect(page.locator("#verdict strong")).to_have_text([f"The {kind} is valid", "Sample 1 matches"])
            page.locator("#playground").focus()
        tab_to(page.locator("#prompt"))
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
        refusals = [each["message"] for each in front.http.get("/status").json()["events"]]
        assert ["not valid" in each for each in refusals] == [True]  # and none for opening the page

        front.reconfigure(config | {"anonymous": {"models": ["chat"]}})
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#traffic")).to_contain_text("shown to callers with a key")
        expect(page.locator("#models strong")).to_have_text(["chat"])
        assert page.evaluate("sessionStorage.length") == 0

        ending = generate(view(page, "Playground"), "Grammar", LONG, max_tokens=900)
        expect(page.locator("#answer")).to_contain_text("la ")
        front.process.kill()
        expect(ending.locator(".bad")).to_contain_text("The answer above is void")
        expect(page.locator("#health")).to_have_text("Unreachable")
        expect(page.locator("#outage")).to_contain_text("The gateway cannot be reached. What is shown is old")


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
