"""What an operator does in the browser."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.served import until

MARKUP = "<img/src=x/onerror=alert(1)>\"'</select>&amp;"
ODD_NAME = MARKUP + "w" * 120
LONG = 'root ::= "la "{800}'
TOOLS = """[{"type": "function", "function": {"name": "weather", "parameters": {"type": "object",
"properties": {"city": {"type": "string"}, "id": {"const": 9007199254740993}}, "required": ["city"]}}}]"""
PHONE = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}
# Chromium logs every 4xx and every lost connection, and the tests cause these on purpose.
API_FAILURE = re.compile(
    r"Failed to load resource.* at \S+/(status|history|usage|requests|admin|grammar|v1)\b\S*"
)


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
    assert faults == [], faults


@contextmanager
def delayed(page, pattern, method):
    """Holds such requests back until the block ends, as a slow network would."""
    held, holding = [], True

    def hold(route):
        if holding and route.request.method == method:
            held.append(route)
        else:
            route.fallback()

    page.route(pattern, hold)
    try:
        yield
        until(lambda: page.wait_for_timeout(1) or held)  # Playwright calls `hold` only while it is called
    finally:
        holding = False
        for route in held:
            route.continue_()


def view(page, name):
    page.get_by_role("link", name=name, exact=True).press("Enter")
    expect(page.locator(f"#{name.lower()}")).to_be_visible()
    return page


def use_key(page, key):
    page.get_by_role("button", name="Enter a key").press("Enter")
    page.keyboard.type(key + "\n")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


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
    page.locator("#prompt").fill("Go.")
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


def say(page, text):
    """Sends a message in the chat, and gives its answer once that has ended."""
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-status")).not_to_be_empty()
    return page.locator("#turns > .turn").last


def tab_to(page, control):
    expect(control).to_be_visible()
    for _ in range(40):
        if control.evaluate("(control) => control.matches(':focus-visible')"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {control}")


def fits_the_screen(page):
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll("dialog[open]")]
        .every((each) => each.scrollWidth <= each.clientWidth)"""
    )


def model_row(page, name):
    return page.locator("#models > li").filter(has=page.get_by_text(name, exact=True))


def chat(served, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    return served.post("/v1/chat/completions", body | fields)


def seconds_in(text):
    units = {"h": 3600, "min": 60, "s": 1, "ms": 0.001}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+) (h|min|ms|s)\b", text))
