"""Checking a constraint, and generating under it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.console.browsing import LONG, ODD_NAME, TOOLS, check, enter, generate, marked, press, view


@pytest.fixture
def page(node_page):
    """Each test fills in the fields that it uses; a new page for each would double the time."""
    view(node_page, "Playground").locator("#model").select_option("chat")
    return node_page


def call(page, module, function, *arguments):
    script = f"async (given) => (await import('./ui/playground/{module}.js')).{function}(...given)"
    return page.evaluate(script, list(arguments))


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
            const { scanJson } = await import("./ui/playground/locate.js");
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
    expect(page.get_by_text("an earlier version")).to_be_visible()
    expect(page.locator("#answer")).to_have_text("half")


@pytest.mark.parametrize("line", [3, 55])
def test_go_to_line_scrolls_to_a_numbered_line_even_below_wrapped_ones(page, line):
    rules = [f'r{at} ::= "{"word " * 40 * (at % 9 == 0)}" r{at + 1}' for at in range(1, 59)]
    lines = ["root ::= r1", *rules, 'r59 ::= "end"']
    lines[line - 1] += " @"
    notice = check(page, "Grammar", "\n".join(lines))
    page.locator("#editor").evaluate("(editor, top) => (editor.scrollTop = top)", 9999 if line == 3 else 0)
    row = page.locator("#lines > div").nth(line - 1)
    expect(row).not_to_be_in_viewport()
    press(notice, f"Go to line {line}")
    expect(row).to_be_in_viewport(ratio=0.9)
    expect(row).to_have_class("faulty")
    assert row.evaluate("(row) => getComputedStyle(row, '::before').content") == "counter(line)"
    # The numbers are beside their lines only if the textarea wraps as their copy of the text does.
    assert page.locator("#source").evaluate(
        """(source) => {
            source.style.height = "0";
            const wrapped = source.scrollHeight;
            source.style.height = "";
            return Math.abs(wrapped - source.previousElementSibling.offsetHeight) < 3;
        }"""
    )


def test_an_edit_marks_an_old_answer_and_drops_an_old_error(page):
    outdated = page.get_by_text("an earlier version")
    expect(generate(page, "Grammar", 'root ::= "yes"')).to_contain_text("Finished")
    expect(outdated).to_be_hidden()
    page.locator("#source").fill('root ::= "no"')
    expect(outdated).to_be_visible()
    page.locator("#source").fill('root ::= "yes"')
    expect(outdated).to_be_hidden()

    ending = generate(page, "Grammar", "root ::= @")
    expect(ending).to_contain_text("invalid_grammar")
    page.locator("#source").fill('root ::= "no"')
    expect(ending).to_be_empty()


def test_a_reload_keeps_what_was_pasted(page):
    enter(page, "Grammar", 'root ::= "kept"')
    enter(page, "JSON Schema", '{"const": "🦙"}', ["a sample"])
    page.locator("#prompt").fill("A prompt")
    page.locator("#model").select_option(ODD_NAME)
    page.reload()
    expect(page.locator("#model")).to_have_value(ODD_NAME)
    for field, value in (("#source", '{"const": "🦙"}'), ("#sample-0", "a sample"), ("#prompt", "A prompt")):
        expect(page.locator(field)).to_have_value(value)
    page.get_by_role("radio", name="Grammar").check()
    expect(page.locator("#source")).to_have_value('root ::= "kept"')


def test_a_misspelt_required_name_is_named_and_pointed_at(page):
    schema = '{"type": "object", "properties": {"color": {}},\n'
    schema += '"required": ["colour"],\n"additionalProperties": false}'
    notice = check(page, "JSON Schema", schema)
    expect(notice).to_contain_text(re.compile("requires the property 'colour'.*'color'"))
    assert marked(notice) == ('"required": [', '"', 'colour"],')


def test_undo_in_one_draft_leaves_the_other_alone(page):
    enter(page, "JSON Schema", '{"const": 1}')
    enter(page, "Grammar", 'root ::= "a"')
    page.locator("#source").press_sequentially(" | x")
    page.locator("#source").press("Backspace")
    page.get_by_role("radio", name="JSON Schema").check()
    for _ in range(3):
        page.locator("#source").press("Control+z")
    expect(page.locator("#source")).to_have_value('{"const": 1}')
    page.get_by_role("radio", name="Grammar").check()
    expect(page.locator("#source")).to_have_value('root ::= "a" | ')


def test_a_rule_defined_twice_and_a_misspelt_keyword_are_warned_of(page):
    notices = check(page, "Grammar", 'root ::= "a"\nroot ::= "b"')
    expect(notices).to_contain_text(["is valid", "'root' is defined again"])
    expect(notices.get_by_role("button")).to_have_text("Go to line 2")
    notices = check(page, "JSON Schema", '{"type": "string", "maxlength": 3}')
    expect(notices.last).to_contain_text("Did you mean 'maxLength'?")
    assert marked(notices.last) == ('{"type": "string", ', '"', 'maxlength": 3}')


def test_a_tools_error_names_it_and_its_relaxed_keywords_are_listed(admin_page):
    def tools(second):
        seventh = {"properties": {"n": {"type": "integer", "multipleOf": 7}}}
        functions = [{"name": "sure", "strict": True, "parameters": seventh}]
        functions.append({"name": "lax", "parameters": second or seventh})
        return json.dumps([{"type": "function", "function": each} for each in functions], indent=1)

    page = view(admin_page, "Playground")
    page.locator("#model").select_option("thinker")
    ending = generate(page, "Tools", tools({"type": "objct"}))
    expect(ending).to_contain_text("tool 'lax'")
    assert marked(ending) == ("    ", '"', 'type": "objct"')
    lists = "verified against these:sure#/properties/n/multipleOf.*Nothing enforces.*lax#/properties/n/mul"
    expect(generate(page, "Tools", tools(None))).to_contain_text(re.compile(lists))


def test_generating_is_one_request_which_a_fallback_may_answer(admin_page, team):
    page, good = view(admin_page, "Playground"), team.config
    team.reconfigure(
        good | {"models": good["models"] | {"gone": {"source": "hf:owner/gone", "fallback": ["chat"]}}}
    )
    try:
        page.locator("#model").select_option("gone")
        checks = team.metric("requests_total", api="grammar")
        expect(generate(page, "Grammar", 'root ::= "a"')).to_contain_text("written by chat")
        assert team.metric("requests_total", api="grammar") == checks
    finally:
        team.reconfigure(good)


def test_a_double_click_generates(page):
    enter(page, "Grammar", 'root ::= "once"')
    page.locator("#prompt").fill("Go.")
    page.get_by_label("Max tokens").fill("20")
    page.get_by_role("button", name="Generate").dblclick()
    expect(page.locator("#ending .notice:not(.idle)")).to_contain_text("Finished", timeout=60_000)
    expect(page.locator("#answer")).to_have_text("once")


def test_a_typo_that_a_check_finds_is_none_of_the_operators_errors(page, node):
    def errors():
        return node.http.get("/history").json()["failed"], node.http.get("/status").json()["events"]

    before = errors()
    expect(check(page, "Grammar", "root ::= typo")).to_contain_text("invalid_grammar")
    assert errors() == before
    newest = view(page, "Overview").locator("#requests > li").first
    expect(newest).to_contain_text(re.compile("checked.*'typo'"))


def test_reasoning_and_tool_calls_are_shown_apart_from_the_text(admin_page):
    page = view(admin_page, "Playground")
    page.locator("#model").select_option("thinker")
    expect(generate(page, "Grammar", "")).to_contain_text("Finished")
    expect(page.locator("#reasoning, #answer")).to_have_text(
        ["Let me <b>think</b> this over", "Water is wet."]
    )
    expect(page.locator("#reasoning")).to_be_visible()

    page.locator("#model").select_option("caller")
    expect(generate(page, "Tools", TOOLS).locator(".good")).to_contain_text("Finished")
    expect(page.locator("#reasoning")).to_have_text("Let me <b>think</b> this over")
    expect(page.locator("#calls strong")).to_have_text(["weather"])
    assert json.loads(page.locator("#calls pre").text_content()) == {"city": "<i>Oslo</i> by the fjord"}

    press(page, "Request as code")
    for name in ("OpenAI chat", "curl"):  # the page is shared, and keeps an earlier test's choice
        page.get_by_role("radio", name=name, exact=True).check()
    expect(page.locator("#export-code")).to_contain_text(re.compile('^curl .*"Go.".*"weather"', re.S))
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Where its time went").click()
    expect(page.locator("#requests > li")).to_have_text([re.compile("caller.*went to")])
    page.get_by_label("Request id").clear()
    assert marked(generate(view(page, "Playground"), "Tools", "[{,}]")) == ("[{", ",", "}]")
    expect(generate(page, "Tools", "[null]")).to_contain_text("HTTP 400")
    expect(page.locator("#export-playground")).to_be_hidden()
