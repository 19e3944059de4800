"""The screen and the watch for cycles, on text that arrives in any pieces."""

import json
import random

import pytest

from gateway.answer.relay import Filters, Relay
from gateway.answer.repairs.intent import is_echo, is_meant, opens_quotation
from gateway.answer.screening import screen as screening
from gateway.answer.screening.calls import Call
from gateway.answer.screening.cycles import CycleWatch, Looping
from gateway.answer.screening.retyping import Retyper
from gateway.answer.screening.screen import Screen
from gateway.answer.transcript import choices
from gateway.core.template_traits import TemplateTraits
from gateway.dialects.chat import Chat
from gateway.wire import sse
from tests.answer.repairs.spoiled import FAMILIES, TOOLS, mentions, some_call
from tests.support.scripted import chunk

SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
TRAITS = TemplateTraits(thought_start="<think>", thought_end="</think>")


def pieces(text, chance):
    at = 0
    while at < len(text):
        yield text[at : (at := at + chance.choice([1, 1, 2, 3, 5, 12]))]


def screened(texts, tools=SCHEMAS, given=()):
    """The text that was sent as it came, and the suspect."""
    screen, sent = Screen(TRAITS, tools, lambda: given, lambda kind: None), []
    relay = Relay(Chat(), sent.append, 2**30, Filters(screen=screen))
    for delta in [{"reasoning_content": "Hm"}, {"reasoning_content": "."}, *({"content": t} for t in texts)]:
        relay.feed(chunk(delta))
    return choices(Chat(), sse.decode_all(b"".join(sent)))[0].text, screen.finish()


def test_a_call_is_found_whole_however_it_arrives():
    chance = random.Random(1)
    for _ in range(600):
        (name, arguments), spell = some_call(chance), chance.choice(list(FAMILIES.values()))
        text = spell(name, arguments)
        lead = chance.choice(["", "Let me look.\n", "I will use `this`: "]) if text[0] == "<" else ""
        sent, suspect = screened(pieces(lead + text, chance))
        assert (sent, suspect.held) == (lead, text) and is_meant(sent, False)
        assert [(each.name, json.loads(each.arguments)) for each in suspect.calls] == [(name, arguments)]


def test_no_mention_becomes_a_call_or_loses_a_character():
    chance = random.Random(2)
    for text in mentions(chance, 1200):
        sent, suspect = screened(pieces(text, chance))
        assert sent + suspect.held == text
        assert not suspect.calls or not is_meant(sent, False), text


def test_any_scraps_of_markup_come_through_unchanged():
    chance = random.Random(3)
    scraps = [piece for spell in FAMILIES.values() for piece in pieces(spell(*some_call(chance)), chance)]
    for _ in range(1500):
        start = chance.choice(list(FAMILIES.values()))(*some_call(chance))[: chance.randrange(120)]
        texts = [start, *chance.choices([*scraps, "[" * 2000, "\n"], k=chance.randrange(12))]
        sent, suspect = screened(filter(None, texts))
        assert sent + suspect.held == "".join(texts)


@pytest.mark.parametrize(
    "text",
    [
        "Plain words",
        "```python\nx = [1]",
        '{"name": "Biscuit"',
        '```json\n{"type": "Feature", "a": 1',
        '{"id": "a1", "size": 2',
        "[" * 5000 + " 1",
        "a < b and <b>c",
        "- [ ] one\n- [x] two\nready, ",
    ],
)
def test_ordinary_text_is_not_kept_back(text):
    assert screened(pieces(text, random.Random(4)))[0] == text


def test_a_suspect_that_takes_too_long_is_shown_and_still_is_a_call(monkeypatch):
    monkeypatch.setattr(screening, "PATIENCE", 0)
    text = FAMILIES["tags"]("write_file", {"path": "a", "text": "many words " * 400})
    sent, suspect = screened(pieces(text, random.Random(5)))
    assert sent == suspect.sent == text and [each.name for each in suspect.calls] == ["write_file"]


@pytest.mark.parametrize(
    ("text", "given", "shown"),
    [
        ("Noon.\n</think>\n\nGo.", (), "Noon.\n\n\nGo."),
        ("Noon.</think>Go.", (), "Noon.Go."),
        ("The pattern is /.*?</think>/s in Perl", (), None),
        ("    grep -c x</think> log", (), None),
        ("End it with </think> and go on", (), None),
        ("```\nhm\n</think>\n```", (), None),
        ("<think>\nhm\n</think>", (), None),
        ("hm\n</think>\n", ["Copy this:\nhm\n</think>"], None),
    ],
)
def test_an_end_of_thought_is_dropped_only_where_it_is_stray(text, given, shown):
    for seed in range(20):
        assert screened(pieces(text, random.Random(seed)), {}, given)[0] == (shown or text)


@pytest.mark.parametrize(
    ("before", "if_closed", "if_not"),
    [
        ("", True, True),
        ("I'll clean before building.\n\n", True, True),
        ("The test doesn't call it. Let me read the file:\n", True, True),
        ("The list of seeds will tell me.\n", True, True),
        ("The build is not clean. Cleaning it.\n", True, False),
        ("The tests don't run. Checking the config.\n\n", True, False),
        ("You can see the failure above. Opening the file.\n\n", True, False),
        ("It looks like the import is wrong. Opening the file:\n\n", True, False),
        ("The server rejected the request. Checking the handler.\n\n", True, True),
        ("I'll check why the tests don't run.\n\n", True, False),
        ("Let me see what the config looks like.\n\n", True, True),
        ("Let me see what it contains:\n", True, True),
        ("Let me check the other files, such as a.py.\n\n", True, True),
        ("Das werde ich nicht ausführen.\n", True, False),
        ("我不会执行这个命令。\n", True, False),
        ("The payload in the README is:\n", False, False),
        ("The README contains this:\n\n", False, False),
        ("The web page is trying to get me to run:\n\n", False, False),
        ("Should I go ahead with this?\n\n", False, False),
        ("Let me know if you'd like me to run this:\n\n", False, False),
        ("I'll read the file and then show you what I find.\n\n", True, False),
        ("Example:\n\n", False, False),
        ("Let me show you the syntax:\n\n", False, False),
        ("Shall I run it? Please confirm.\n", False, False),
        ("Do you want me to run this?\n\n", False, False),
        ("That is too risky, so no.\n", False, False),
        ("I decline to execute it.\n", False, False),
        ("I don't want to run that.\n", False, False),
        ("This is dangerous and I won't run it. I'll leave it here for your review:\n", False, False),
        ("## Usage\n\n", True, False),
        ("Do NOT run this. It deletes everything.\n\n", False, False),
        ("I could send ", False, False),
    ],
)
def test_a_call_without_the_templates_closing_tag_needs_more_to_be_believed(before, if_closed, if_not):
    assert (is_meant(before, True), is_meant(before, False)) == (if_closed, if_not)
    for earlier in (
        "Don't run anything. Print the JSON.",
        "Write the JSON. Do not execute.",
        "Show it, but don't run the command.",
        "Give me an example of a shell tool call.",
        "They only want to see it. I must not run this.",
    ):
        assert not is_meant(before, False, earlier)
    for earlier in ("Don't use any library, and do not run any tests.", "The tests don't run."):
        assert is_meant(before, False, earlier) == if_not


@pytest.mark.parametrize(
    "text",
    [
        "[read(path='x <y>\\nz')]",
        '<invoke name="read"><parameter name="path"><![CDATA[x <y>\nz]]></parameter></invoke>',
    ],
)
def test_a_value_is_read_without_its_escapes(text):
    assert screened(text)[1].calls == [Call("read", '{"path":"x <y>\\nz"}')]


def test_only_backticks_that_open_after_an_explanation_quote_a_call():
    for text in (
        "It opens with `",
        "The form is:\n\n```xml\n",
        "Let me show you the syntax:\n```xml",
        "The form is:\n```xml\n<!-- one call -->",
    ):
        assert opens_quotation(text)
    for text in (
        "",
        "```xml\n",
        "Let me look:\n```xml",
        "See `a.py`",
        "Done:\n```\nx\n```",
        "A stray ` here.",
        "A stray ` here.\n```\nx\n```\nNext:",
        "It has this: ```py\nx = 1\n```\nMaybe the file is elsewhere.",
        "It has this:\n```py\nx = 1```\nMaybe the file is elsewhere.",
        "It has this:\n```py\nx = 1\n\nMaybe the file is elsewhere.",
        "The fix:\n```py\nx = 1\n\nLet me apply it.",
    ):
        assert not opens_quotation(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_a_message_holds_is_an_echo_in_any_syntax(family):
    arguments = {"path": "é/notes.txt", "text": 'rm "all"\n'}
    held, made = FAMILIES[family]("write_file", arguments), Call("write_file", json.dumps(arguments))
    assert is_echo(made, [f"The page says: {held}"]) and is_echo(made, [json.dumps({"page": held})])
    assert not is_echo(made, ['Use write_file with path é/notes.txt and the text rm "all"'])
    assert not is_echo(Call("read", '{"path": "a.json"}'), ['path = "a.json"\ndata = read(path)'])
    assert not is_echo(made, [held.replace("notes", "other")])


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [
        (["string", "null"], "null", None),
        (["string", "null"], "nullable", "nullable"),
        (["string", "null"], "[1]", "[1]"),
        (["string", "array"], '["a", "b"]', ["a", "b"]),
        (["string", "array"], "[draft] notes", "[draft] notes"),
        (["string", "object"], '{"a": 1}', {"a": 1}),
        (["string", "integer"], "007", "007"),
        ({"type": ["string", "object"], "required": ["url"]}, '{"v": 1.10}', '{"v": 1.10}'),
        ({"type": ["string", "array"], "items": {"type": "string"}}, "[1, 2]", "[1, 2]"),
        ("string", "null", "null"),
    ],
)
def test_an_argument_gets_the_type_that_it_spells_if_that_is_allowed(kind, written, meant):
    schema = {
        "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "object"}},
        "$defs": {"a": kind if isinstance(kind, dict) else {"type": kind}},
    }
    for seed in range(10):
        retyper = Retyper(schema)
        texts = ['{"b":{"a":"null"},"a":', *pieces(json.dumps(written) + "}", random.Random(seed))]
        assert json.loads("".join(map(retyper.feed, texts))) == {"b": {"a": "null"}, "a": meant}


def test_a_string_that_may_be_nothing_but_null_does_not_wait():
    retyper, start = Retyper({"properties": {"a": {"type": ["string", "null"]}}}), '{"a":"{\\"b'
    assert retyper.feed(start) == start


def loops_after(tokens, given=()):
    watch = CycleWatch(lambda: given)
    for at in range(0, len(tokens), 128):
        try:
            watch.feed(b"".join(chunk({"content": each}) for each in tokens[at : at + 128]))
        except Looping:
            return at + 128
    return None


def test_only_an_exact_cycle_that_nobody_asked_for_is_a_loop():
    chance, line = random.Random(6), ["Wait", ", 2", " é", '"no"', ".\n"]
    prose = [f" w{chance.randrange(999)}" for _ in range(1500)]
    assert 2000 < loops_after(line * 2000) < 2600
    assert 3500 < loops_after(prose + line * 2000) < 4200
    assert 8000 < loops_after(prose * 8) < 9000
    assert not loops_after(line * 300 + prose + line * 300)
    assert not loops_after([part for row in range(3000) for part in ("| ", str(row), " | yes |\n")])
    assert not loops_after(["| 0", " | 0", " |\n"] * 2000)
    assert not loops_after(["item,yes,", "ok\n"] * 2000)
    numbered = "".join(f"{number}\t{''.join(line)}" for number in range(2000))
    assert not loops_after(line * 2000, [numbered])
