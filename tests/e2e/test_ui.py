"""The status page, in a real Chromium against the real command."""

import json
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import front_config
from tests.support.served import Served, chat_model

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img/src=x/onerror=alert(1)>\"'</select>&amp;"
ODD_NAME = MARKUP + "w" * 120
LONG = 'root ::= "la "{800}'
# Chromium logs every 4xx and every lost connection, and the tests cause these on purpose.
API_FAILURE = re.compile(r"Failed to load resource.* at \S+/(status|metrics|grammar|v1/chat/completions)")


@pytest.fixture(scope="module")
def browser(fetched):
    """After `fetched`, which cannot start an event loop once Playwright runs its own."""
    path = shutil.which("chromium")
    assert path, "these tests need `chromium` on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def node(fetched, tmp_path_factory):
    broken = tmp_path_factory.mktemp("ui") / "<b>broken.gguf"
    broken.write_text("not a model")
    with Served({"models": {"chat": chat_model(preload=True), ODD_NAME: {"source": str(broken)}}}) as served:
        yield served


@contextmanager
def opened(browser, url, path="/ui", **options):
    """The page, which must log no error, open no dialog and ask for nothing outside `url`."""
    faults = []

    def on_console(message):
        line = f"{message.text} at {message.location['url']}"
        if message.type in ("error", "warning") and not API_FAILURE.fullmatch(line):
            faults.append(line)

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(url + "/") or faults.append(sent.url))
        page.goto(url + path)
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def shared_page(browser, node):
    with opened(browser, node.url) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """Each test fills in the fields that it uses; a new page for each would double the time."""
    shared_page.locator("#model").select_option("chat")
    return shared_page


def enter(page, kind, text, samples=()):
    page.get_by_role("radio", name=kind).check()
    page.locator("#source").fill(text)
    while page.locator("#samples button").count():
        page.locator("#samples button").first.press("Enter")
    for sample in samples:
        page.get_by_role("button", name="Add a sample").press("Enter")
        page.keyboard.insert_text(sample)


def check(page, kind, text, samples=()):
    enter(page, kind, text, samples)
    page.locator("#source").press("Control+Enter")
    notices = page.locator("#verdict .notice:not(.idle)")
    expect(notices.first).to_be_visible()
    return notices


def generate(page, kind, text, max_tokens=80):
    enter(page, kind, text)
    page.get_by_label("Prompt").fill("Go.")
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Generate").press("Enter")
    return page.locator("#ending")


def marked(notice):
    """The line in a notice, split at the character that the caret is drawn under."""
    before, character, after, glyph, caret = notice.locator("mark").evaluate("""(mark) => {
        const range = new Range();
        range.selectNode(mark.firstChild);
        return [mark.previousSibling?.data ?? "", mark.firstChild.data, mark.nextSibling?.data ?? "",
                range.getBoundingClientRect().toJSON(), mark.lastChild.getBoundingClientRect().toJSON()];
    }""")
    assert glyph["left"] < caret["left"] + caret["width"] / 2 < glyph["right"]
    assert glyph["top"] + glyph["height"] / 2 < caret["top"] < glyph["bottom"] + glyph["height"] / 2
    return before, character, after


def model_row(page, name):
    return page.locator("#models > li").filter(has=page.get_by_text(name, exact=True))


def chat(served, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    return served.post("/v1/chat/completions", body | fields)


def call(page, module, function, *arguments):
    script = f"async (given) => (await import('./ui/{module}.js')).{function}(...given)"
    return page.evaluate(script, list(arguments))


def test_files_come_with_a_strict_policy_and_nothing_else_is_served(node):
    policy = node.http.get("/ui").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    assert node.http.get("/ui/main.js").headers["Content-Type"] == "text/javascript; charset=utf-8"
    for name in ("missing.js", "__init__.py", "..%2F__init__.py"):
        assert node.http.get(f"/ui/{name}").json()["error"]["code"] == "route_not_found"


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
    for title in ("Tokens per second", "Requests per second", "Request duration"):
        expect(page.get_by_label(title).locator("b").first).to_have_text(re.compile("[1-9]"))
        expect(page.get_by_label(title).locator(".line").last).to_have_attribute("d", re.compile(r"^M\d"))


def test_two_scrapes_become_rates_and_percentiles_over_all_models(page):
    def scrape(scale):
        lines = [
            f'generated_tokens_total{{key="k",model="a"}} {100 * scale}',
            f'generated_tokens_total{{key="k",model="}} 7"}} {2e1 * scale:e}',
            f'requests_total{{api="chat",code="ok",model="code=\\"x\\""}} {30 * scale}',
            f'requests_total{{api="chat",code="queue_full",model="a"}} {5 * scale}',
            f'requests_total{{api="gateway",code="route_not_found",model=""}} {99 * scale}',
            *(
                f'request_duration_seconds_bucket{{le="{bound}",model="{model}"}} {count * scale}'
                for model in "ab"
                for bound, count in (("0.5", 0), ("2.5", 10), ("10.0", 18), ("+Inf", 20))
            ),
        ]
        return "".join(f"llama_gateway_{line}\n" for line in lines)

    rates, onward, back = page.evaluate(
        """async (texts) => {
            const { readScrape, between, follows } = await import("./ui/metrics.js");
            const [before, after] = texts.map(readScrape);
            return [between(before, after, 10), follows(before, after), follows(after, before)];
        }""",
        [scrape(1), scrape(2)],
    )
    assert (rates["tokens"], rates["served"], rates["failed"]) == (12, 3, 0.5)
    assert (rates["duration50"], rates["duration95"], rates["firstToken50"]) == (2.5, 10, None)
    assert onward and not back


@pytest.mark.parametrize(
    ("kind", "text", "place"),
    [
        ("Grammar", 'root ::= "a" @ "b"', ('root ::= "a" ', "@", ' "b"')),
        ("Grammar", 'root\t::=\t"é日本🦙"\t🦙 x', ('root\t::=\t"é日本🦙"\t', "🦙", " x")),
        ("Grammar", '\ufeffroot ::= x\r\n\r\nx ::= "🦙" y\r\n', ('x ::= "🦙" ', "y", "")),
        ("Grammar", "\ufeffroot ::= @", ("root ::= ", "@", "")),
        ("Grammar", 'root ::= root "a" | "b"', ("root ::= ", "r", 'oot "a" | "b"')),
        ("Grammar", f'root ::= "{"a" * 99}" @', ("…" + "a" * 58 + '" ', "@", "")),
        ("JSON Schema", '{\r\n\t"title": "🦙",,\r\n}', ('\t"title": "🦙",', ",", "")),
        ("JSON Schema", '{"type": "string"', ('{"type": "string"', " ", "")),
        (
            "JSON Schema",
            '{"type": "object", "properties":\n{"a/🦙": {"type": "strng"}}}',
            ('{"a/🦙": {', '"', 'type": "strng"}}}'),
        ),
    ],
)
def test_the_caret_is_under_the_offending_character(page, kind, text, place):
    notice = check(page, kind, text)
    assert marked(notice) == place
    notice.get_by_role("button", name="Go to line").press("Enter")
    rest = page.evaluate("document.activeElement.value.slice(document.activeElement.selectionStart)")
    assert rest.partition("\n")[0] == "".join(place[1:]).strip()


def test_the_json_scanner_agrees_with_a_real_parser(page):
    leaves = (
        st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3)
    )
    values = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=6
    )
    texts = ["[" * 100_000]

    @settings(derandomize=True, database=None, deadline=None, max_examples=150)
    @given(values, st.integers(0, 99), st.sampled_from(["", *'"\\,:[]{}0-.e\t']))
    def collect(value, at, mark):
        text = json.dumps(value, indent=at % 2 or None, ensure_ascii=at % 3 == 0)
        texts.extend([text, text[: at % len(text)] + mark + text[at % len(text) + 1 :]])

    collect()
    disagreements = page.evaluate(
        """async (texts) => {
            const { scanJson } = await import("./ui/locate.js");
            const parses = (text) => { try { JSON.parse(text); return true; } catch { return false; } };
            return texts.filter((text) => parses(text) === Boolean(scanJson(text).problem));
        }""",
        texts,
    )
    assert disagreements == []
    assert call(page, "locate", "scanJson", '{"a": [1, {"~": 2}]}', "/a/1/~0") == {"offset": 11}
    assert call(page, "locate", "scanJson", '{"a": [1], "b": 2}', "/a/b") == {"offset": 1}


def test_samples_are_tested_against_a_grammar_and_an_edit_drops_the_verdict(page):
    notices = check(page, "Grammar", 'root ::= "🦙\\n" [0-9]+', ["🦙\n12", "🦙\n1x2"])
    expect(notices.locator("strong")).to_have_text(
        ["The grammar is valid", "Sample 1 matches", "Sample 2 does not match"]
    )
    assert marked(notices.last) == ("1", "x", "2")
    page.locator("#source").press("x")
    expect(notices).to_have_count(0)


def test_a_schema_is_sent_as_typed_and_its_samples_and_relaxed_keywords_are_shown(page):
    schema = '{"properties": {"id": {"const": 9007199254740993}, "n": {"type": "integer", "multipleOf": 7}}}'
    notices = check(page, "JSON Schema", schema, ['{"id": 9007199254740993}', '{"n": 8}'])
    expect(notices).to_contain_text(["/properties/n/multipleOf", "Sample 1 matches", "Sample 2 does not"])
    assert marked(notices.last) == ("{", '"', 'n": 8}')


def test_an_answer_says_whether_it_finished_was_cut_failed_or_was_stopped(page, node):
    answer = page.locator("#answer")
    expect(generate(page, "JSON Schema", '{"enum": ["é🦙"]}')).to_contain_text("Finished")
    assert json.loads(answer.text_content()) == "é🦙"

    expect(generate(page, "Grammar", LONG, max_tokens=3)).to_contain_text("Cut short · 3 tokens")
    expect(answer).to_have_text(re.compile("^l"))

    # Decoding cannot hold `multipleOf`, and only one number in a billion passes it.
    unlikely = {"type": "integer", "minimum": 10**9, "maximum": 10**14, "multipleOf": 999_999_937}
    ending = generate(page, "JSON Schema", json.dumps(unlikely))
    expect(ending.locator(".bad")).to_contain_text("The answer above is void · output_violates_schema")

    ending = generate(page, "Grammar", "root ::= @")
    assert marked(ending) == ("root ::= ", "@", "")
    expect(answer).to_be_empty()

    ending = generate(page, "Grammar", LONG, max_tokens=900)
    expect(answer).to_contain_text("la ")
    page.get_by_role("button", name="Stop").press("Enter")
    expect(ending).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_focused()


def test_a_stream_that_a_proxy_ends_early_is_not_called_finished(page):
    body = 'data: {"choices": [{"delta": {"content": "half"}}]}\n\ndata: {"choi'
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    expect(generate(page, "Grammar", "").locator(".bad")).to_contain_text("closed before the answer ended")
    expect(page.locator("#answer")).to_have_text("half")
    page.get_by_role("radio", name="JSON Schema").check()
    expect(page.locator("#answer, #ending")).to_have_text(["", ""])


def test_markup_stays_text_and_fits_a_phone_in_the_dark(browser, node):
    assert chat(node, model=ODD_NAME).status_code == 503
    assert chat(node, model="<h1>nobody</h1>").status_code == 404
    phone = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}
    with opened(browser, node.url, **phone) as page:
        expect(model_row(page, ODD_NAME).locator(".notice")).to_contain_text("<b>broken.gguf")
        expect(page.locator("#events")).to_contain_text("<h1>nobody</h1>")
        expect(page.locator("#model option")).to_have_text([ODD_NAME, "chat"])
        expect(page.locator("#model")).to_have_value("chat")  # the one that is loaded
        expect(generate(page, "Grammar", 'root ::= "<h1>a</h1>"')).to_contain_text("Finished")
        expect(page.locator("#answer")).to_have_text("<h1>a</h1>")
        assert "".join(marked(check(page, "Grammar", f"root ::= @ {MARKUP}"))) == f"root ::= @ {MARKUP}"
        expect(page.locator("main img, main h1")).to_have_count(0)

        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert page.locator("#events").evaluate("(list) => list.scrollWidth === list.clientWidth")
        for scheme, dark in (("dark", True), ("light", False)):
            page.emulate_media(color_scheme=scheme)
            paper, ink = page.evaluate(
                "['backgroundColor', 'color'].map((name) => getComputedStyle(document.body)[name])"
            )
            assert [int(re.findall(r"\d+", each)[1]) < 128 for each in (paper, ink)] == [dark, not dark]


def test_polling_keeps_focus_and_selection(page, node):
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

    page.locator("#model").select_option(ODD_NAME)
    page.get_by_label("Prompt").fill("ac")
    page.keyboard.press("ArrowLeft")
    refuse("third-stranger")
    page.keyboard.type("b")
    expect(page.get_by_label("Prompt")).to_have_value("abc")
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
        tab_to(page.get_by_label("Prompt"))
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

        front.reconfigure(config | {"anonymous": {"models": ["chat"]}})
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#traffic")).to_contain_text("may not read /metrics")
        expect(page.locator("#models strong")).to_have_text(["chat"])
        assert page.evaluate("sessionStorage.length") == 0

        ending = generate(page, "Grammar", LONG, max_tokens=900)
        expect(page.locator("#answer")).to_contain_text("la ")
        front.process.kill()
        expect(ending.locator(".bad")).to_contain_text("The answer above is void")
        expect(page.locator("#health")).to_have_text("Unreachable")
        expect(page.locator("#outage")).to_contain_text("What is shown is old")


def test_a_crash_is_listed_with_its_reason(page, node):
    os.kill(node.pids("chat")[0], signal.SIGKILL)
    expect(page.locator("#events li").filter(has_text="signal 9")).to_contain_text("crash")
    expect(model_row(page, "chat")).to_contain_text(re.compile("ready.*1 restart"))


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
