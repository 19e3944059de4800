"""A conversation: its turns, tools and images, its Markdown, and its requests as code."""

import json
import re
import subprocess

from playwright.sync_api import expect

from tests.console.browsing import LONG, TOOLS, enter, opened, press, say, use_key, view
from tests.console.conftest import FENCED_CALL
from tests.support.models.vision import png, png_url

APIS = ("OpenAI chat", "Responses", "Anthropic", "Ollama")


def new_chat(page, model, constraint=""):
    view(page, "Chat").locator("#chat-model").select_option(model)
    page.locator("#chat-settings").evaluate("(form) => form.reset()")
    page.get_by_label("From the playground").select_option(constraint)
    press(page, "New chat")
    return page.locator("#turns > .turn")


def sent_by(page, action):
    """The request that `action` leads to, once its answer has ended."""
    with page.expect_request("**/chat/completions") as sent:
        action()
    expect(page.locator("#chat-status")).not_to_be_empty()
    return sent.value.post_data_json


def test_a_conversation_is_continued_retried_edited_and_kept(admin_page):
    page = admin_page
    turns = new_chat(page, "thinker")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Top k").fill("7")
    say(page, "One <b>")
    expect(turns.last.locator(".markdown")).to_have_text("Water is wet.")
    thought = turns.last.get_by_text("Let me <b>think</b> this over")
    expect(thought).to_be_hidden()
    turns.last.get_by_text("Thoughts").press("Enter")
    body = sent_by(page, lambda: say(page, "Two"))
    expect(turns.nth(1).get_by_text("Let me")).to_be_visible()
    said = [each["content"] for each in body["messages"]]
    assert (said, body["top_k"]) == (["Be brief.", "One <b>", "Water is wet.", "Two"], 7)
    assert "temperature" not in body
    figures = r"tokens a second · first token after .* · [1-9]\d* of \d+ prompt tokens reused from memory"
    expect(turns.last.locator(".figures")).to_contain_text(re.compile(figures))
    assert sent_by(page, lambda: press(page, "Retry")) == body
    expect(turns).to_have_count(4)

    press(turns.nth(1), "Edit")
    page.get_by_label("Edited text").fill("**Dry**")
    page.keyboard.press("Enter")
    expect(turns.nth(1).get_by_role("button", name="Edit")).to_be_focused()
    page.get_by_label("Message", exact=True).fill("Half a thought")
    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Half a thought")
    expect(turns.nth(1).locator("strong")).to_have_text("Dry")
    expect(page.locator("#chat-model")).to_have_value("thinker")
    press(turns.first, "Edit")
    page.keyboard.type(" anew")
    body = sent_by(page, lambda: press(page, "Save and send"))
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "One <b> anew"]
    expect(turns).to_have_count(2)
    page.get_by_role("link", name="Where its time went").press("Enter")
    expect(page.locator("#requests > li")).to_have_text([re.compile("thinker.*went to")])
    page.get_by_label("Request id").clear()


def test_a_fenced_call_is_code_to_copy_and_with_its_tool_on_offer_is_repaired(admin_page):
    page = admin_page
    page.context.grant_permissions(["clipboard-read"])
    enter(view(page, "Playground"), "Tools", TOOLS)
    turns = new_chat(page, "fencer")
    copied = []
    expect(say(page, "Rain?").get_by_role("button", name="Copy")).to_have_count(2)
    for button in turns.last.get_by_role("button", name="Copy").all():
        button.press("Enter")
        copied.append(page.evaluate("navigator.clipboard.readText()"))
    assert copied == [FENCED_CALL.split("\n")[1], FENCED_CALL]
    expect(turns.last).not_to_contain_text("repaired")

    page.get_by_label("From the playground").select_option("tools")
    press(page, "Retry")
    expect(turns.last.locator(".figures")).to_contain_text("repaired: misplaced call")
    expect(turns.last.locator(".calls strong")).to_have_text(["weather"])
    page.get_by_role("link", name="Where its time went").press("Enter")
    expect(page.locator("#requests .story")).to_contain_text("Repairedmisplaced call")
    expect(page.locator("#requests .request")).to_be_focused()
    page.get_by_label("Request id").clear()


def test_a_constrained_answer_is_stopped_and_its_record_has_its_prompt(node_page):
    page = node_page
    turns = new_chat(page, "chat")
    enter(view(page, "Playground"), "Grammar", LONG)
    page.get_by_role("link", name="Use it in the chat").press("Enter")
    page.get_by_label("Message", exact=True).fill("Sing.")
    press(page, "Send")
    expect(turns.last.locator("pre")).to_contain_text("la la ")
    page.keyboard.press("Escape")
    expect(turns.last.locator(".warn")).to_contain_text("Stopped")
    expect(turns.last.locator(".figures")).to_contain_text(re.compile(r"of [1-9]\d prompt tokens"))
    page.get_by_role("link", name="Where its time went").press("Enter")
    expect(page.locator("#requests > li")).to_have_text([re.compile(r"left.*[1-9]\d in the prompt, [1-9]")])
    expect(page.locator("#reuse")).to_contain_text("% reused")
    page.get_by_label("Request id").clear()


def test_a_calls_result_is_typed_in_and_the_request_runs_as_code_in_each_api(admin_page, team, monkeypatch):
    page = admin_page
    enter(view(page, "Playground"), "Tools", TOOLS)
    turns = new_chat(page, "caller", "tools")
    page.get_by_label("System prompt").fill("It's $HOME `id` \\ true\nJSON\n🦙")
    page.get_by_label("Min p").fill("0.1")
    expect(say(page, "Rain?").locator(".calls strong")).to_have_text(["weather"])
    expect(page.get_by_label("Result of weather")).to_be_focused()
    *_, call, result = sent_by(page, lambda: page.keyboard.type("Sleet\n"))["messages"]
    assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Sleet"}

    press(turns.last, "Request as code")
    code = {}
    for api in APIS:
        for language in ("curl", "Python"):
            for name in (api, language):
                page.get_by_role("radio", name=name, exact=True).check()
            code[language, api] = text = page.locator("#export-code").text_content()
            assert "ops-key" not in text and "9007199254740993" in text and "Sleet" in text
    page.context.grant_permissions(["clipboard-read"])
    press(page.get_by_role("dialog"), "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == text
    page.keyboard.press("Escape")

    monkeypatch.setenv("LLAMA_GATEWAY_KEY", "app-key")
    monkeypatch.setenv("no_proxy", "*")
    for (language, _), text in code.items():
        if language == "curl":
            subprocess.run(["sh", "-c", text], check=True, capture_output=True)
        else:
            exec(text, {})
    records = team.http.get("/requests?key=app&model=caller&limit=8").json()["requests"]
    assert [each["code"] for each in records] == ["ok"] * 8 and len({each["api"] for each in records}) == 4
    # The same prompt, however it was spelt. Only chat was sent the answer's thoughts.
    tokens = {each["usage"]["prompt_tokens"] for each in records if each["api"] != "chat"}
    assert len(tokens) == 1


def test_an_image_is_sent_to_a_model_that_sees_and_forgotten_with_the_key(browser, team):
    def sighted(route):
        status = route.fetch().json()
        route.fulfill(json=status | {"models": [each | {"vision": True} for each in status["models"]]})

    with opened(browser, team.url) as page:
        use_key(page, "app-key")
        expect(page.locator("#overview")).to_be_focused()
        turns = new_chat(page, "chat")
        expect(page.get_by_role("button", name="Add an image")).to_be_hidden()
        page.route("**/status", sighted)
        with page.expect_file_chooser() as chooser:
            press(page, "Add an image")
        files = {"wide.png": png("red", 4096, 8), "broken.png": b"no image"}
        chooser.value.set_files(
            [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
        )
        expect(page.locator("#toast")).to_contain_text("broken.png")
        press(page, "Dismiss")
        image, text = sent_by(page, lambda: say(page, "A secret"))["messages"][0]["content"]
        assert image["image_url"]["url"].startswith("data:image/png;base64,") and text["text"] == "A secret"
        assert turns.first.locator("img").evaluate("(image) => image.naturalWidth") == 2048
        expect(turns.last.locator(".bad")).to_contain_text(re.compile("HTTP [45].*image"))  # it is blind
        page.unroute_all(behavior="wait")
        press(page, "Forget key")
        expect(turns).to_have_count(0)
        assert page.evaluate("sessionStorage.length") == 0


def test_a_conversation_outlasts_a_reload_even_if_its_images_cannot(browser, team):
    with opened(browser, team.url) as page:
        use_key(page, "app-key")
        turns = new_chat(page, "chat")
        image = {"name": "a.png", "mimeType": "image/png", "buffer": png("noise", 1400, 1000)}
        page.set_input_files("#image-files", image)
        expect(page.locator("#attached img")).to_have_count(1)
        say(page, "What is this?")
        expect(turns).to_have_count(2)
        page.reload()
        expect(turns.first).to_contain_text(re.compile("too large to keep.*What is this?"))


MARKDOWN = {
    "# A *b*\ntext `x**y**` **bold *and* ~~gone~~** snake_case_name 2 * 3 * 4 \\*": (
        "<h3>A <em>b</em></h3><p>text <code>x**y**</code> <strong>bold <em>and</em> <del>gone</del></strong> "
        "snake_case_name 2 * 3 * 4 *</p>"
    ),
    "3. a\n   - b\n\n4. c\n\n> d\n---": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
        "<blockquote><p>d</p></blockquote><hr>"
    ),
    "a | b\n--|:-:\n0 | `c\\|`": (
        '<div class="table" tabindex="0"><table><tr><th>a</th><th>b</th></tr>'
        "<tr><td>0</td><td><code>c|</code></td></tr></table></div>"
    ),
    "```html\n<script>\n# unended": '<div class="code"><pre>&lt;script&gt;\n# unended</pre></div>',
    r"\(a *b* \,c\) $$\{d\}$$ \[1\]": r"<p>\(a *b* \,c\) $$\{d\}$$ [1]</p>",
    "<img src=x> ![a](/b.png) [c](javascript:d())": (
        '<p>&lt;img src=x&gt; <span>a <span class="muted">(/b.png)</span></span> '
        '<span>c <span class="muted">(javascript:d())</span></span></p>'
    ),
}
RENDER = """async (texts) => {
    const { showMarkdown } = await import("./ui/chat/markdown.js");
    return texts.map((text) => {
        const box = document.createElement("div");
        showMarkdown(box, text);
        return box.innerHTML.replace(/<button[^>]*>Copy<.button>/g, "");
    });
}"""
GROW = """async (text) => {
    const { showMarkdown } = await import("./ui/chat/markdown.js");
    const grown = document.body.appendChild(document.createElement("div"));
    const wrong = [];
    for (let end = 0; end <= text.length; end++) {
        const whole = document.createElement("div");
        for (const box of [grown, whole]) showMarkdown(box, text.slice(0, end));
        if (!grown.isEqualNode(whole)) wrong.push(text.slice(0, end));
    }
    grown.firstChild.textContent = "not read again";
    getSelection().selectAllChildren(grown.lastChild);
    const longer = text + " selected" + "\\n```\\n\\na\\n\\nb\\n\\nc";
    showMarkdown(grown, longer);
    getSelection().removeAllRanges();
    showMarkdown(grown, longer);
    grown.remove();
    return [wrong, grown.textContent];
}"""


def test_markdown_is_rendered_and_nothing_in_it_can_run_or_fetch(node_page):
    assert node_page.evaluate(RENDER, list(MARKDOWN)) == list(MARKDOWN.values())
    floods = [each * 5000 for each in ("> ", "- ", "*a ", "[", "`", "**a", "[a](", "- a\n ", "|-\n")]
    floods += [each * 5000 for each in ("\\(", "\\[ ", "[a](()")]
    whole = "\n".join(sorted(MARKDOWN, key=lambda text: "```" in text))
    rendered = "".join(node_page.evaluate(RENDER, [*floods, *(whole[:at] for at in range(len(whole)))]))
    harmless = "p h3 em code strong del ol ul li blockquote hr div table tr th td pre span"
    assert set(re.findall(r"<(\w+)", rendered)) == set(harmless.split())


def test_a_growing_text_is_read_only_at_its_end_and_looks_as_it_would_whole(node_page):
    turning = "1. a\n\n2. b\n\nc\nd | e\n-|x\n\nf\n#g\n- h\n\n  i\n``` `\n"
    text = "\n".join([turning, *sorted(MARKDOWN, key=lambda text: "```" in text)])
    wrong, shown = node_page.evaluate(GROW, text)
    assert wrong == [] and shown.startswith("not read again") and shown.endswith("unended selectedabc")


def test_images_and_a_schema_are_restated_in_each_api(admin_page, team):
    restate = """async (request) => Object.values((await import("./ui/export/apis.js")).APIS)
        .map(({ path, body }) => [path, JSON.stringify(body(request))])"""
    request = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "schema": {"const": "fixed"}}
    for path, body in admin_page.evaluate(restate, request):
        assert '\\"fixed\\"' in team.post(f"/{path}", json.loads(body)).text
    request["messages"][0]["content"] = [{"type": "image_url", "image_url": {"url": png_url("red")}}]
    for path, body in admin_page.evaluate(restate, request):
        assert re.search("image.*mmproj|mmproj.*image", team.post(f"/{path}", json.loads(body)).text)
