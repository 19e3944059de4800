"""Empty turns, loops and long calls, from real servers whose puppets go on from a prefill."""

import json

import pytest

from tests.support.apis import APIS, ask, tool
from tests.support.models.puppet import scripted_puppet
from tests.support.served import Served
from tests.support.templates import model_with, template

CLOSED, THOUGHT, ANSWER = "</think>\n\n", ["So I", " ponder."], ["It is", " noon."]
CYCLE = ["Wait,", " no.", " Or yes?", "Wait,"]
CALL = ["<tool_call>\n<func", "tion=write>\n", "<parameter=text>\n", "a poem", "\n</parameter>\n"]
CALL += ["</function>\n", "</tool_call>"]
IN_BITS = [*CALL[:4], "\n</para", "meter>\n", *CALL[5:]]
ANOTHER = ["Let me write a song.", "\n" + "".join(CALL).replace("poem", "song")]
SCRIPTS = {
    "pauses": {"": THOUGHT, CLOSED: ANSWER},
    "calls-after": {"": THOUGHT, CLOSED: CALL},
    "quotes": {"": [*THOUGHT, "\n" + CLOSED, "A call has this form:\n```", *CALL]},
    "weighs": {"": ["I could send `", *CALL, "` but no.", "\n" + CLOSED, *ANSWER]},
    "weighs-then-calls": {"": ["I could send `", *CALL, "` but no.", "\n" + CLOSED, *ANOTHER]},
    "repeats": {"": [*THOUGHT, "\n" + CLOSED, *IN_BITS, "\n" + CALL[0], CALL[1]]},
    "broods-then-calls": {"": THOUGHT + CYCLE, CLOSED: CALL},
    "mute": {"": THOUGHT, CLOSED: []},
    "broods": {"": THOUGHT + CYCLE, CLOSED: ANSWER},
    "rambles": {"": [*THOUGHT, "\n" + CLOSED, *CYCLE]},
    "misplaces": {"": [*THOUGHT, "\n" + CLOSED, '{"name": "write", ', '"arguments": {"text": "a"}}']},
}
# No token ends in a space, which a build may keep back: a puppet goes on only from a whole token.
VERSE = ['The "heron"', " é\nstands,", " and stands in the water.", 'The "heron"']
OPENINGS = {
    "xml-calls": CALL[:3] + VERSE,
    "json-thinking": ['<tool_call>\n{"name": "write", "arguments": {"text": "']
    + [json.dumps(each, ensure_ascii=False)[1:-1] for each in VERSE],
}
ASKING = {"messages": [{"role": "user", "content": "Well?"}], "max_tokens": 3500}
WRITE = {"tools": [tool("write", text={"type": "string"})]}
STREAMS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module", params=[None, 9222], ids=["newest", "9222"])
def served(fetched, request):
    file = template("xml-thinking", None)
    models = {name: model_with(file, source=str(scripted_puppet(each))) for name, each in SCRIPTS.items()}
    for name, script in OPENINGS.items():
        models[name] = model_with(template(name, None), source=str(scripted_puppet({"": script})))
    models["as-is"] = models["misplaces"] | {"repair": False}
    with Served({"models": models, "llama_build": request.param}) as served:
        yield served


def record(served, said):
    return served.http.get(f"/requests/{said.headers['x-request-id']}").json()


@STREAMS
@pytest.mark.parametrize("api", APIS)
def test_a_model_that_stops_after_its_thought_goes_on(served, api, stream):
    counted = served.metric("generated_tokens_total"), served.metric("prompt_tokens_total")
    said = ask(served, api, ASKING | {"model": "pauses", "stream": stream})
    assert (said.reasoning.strip(), said.text, said.cut) == ("So I ponder.", "It is noon.", False)
    assert said.headers.get("x-gateway-repaired") == (None if stream else "empty_turn")
    assert record(served, said)["repaired"] == ["empty_turn"]
    assert served.metric("generated_tokens_total") - counted[0] == 6  # each part has its end token
    assert served.metric("prompt_tokens_total") - counted[1] == record(served, said)["usage"]["prompt_tokens"]


@STREAMS
def test_what_it_goes_on_with_may_be_a_call(served, stream):
    said = ask(served, "chat", ASKING | WRITE | {"model": "calls-after", "stream": stream})
    assert said.calls == [["write", '{"text":"a poem"}']]


@STREAMS
def test_a_call_in_backticks_is_part_of_the_explanation(served, stream):
    said = ask(served, "chat", ASKING | WRITE | {"model": "quotes", "stream": stream})
    assert not said.calls and said.text.split() == ("A call has this form: ```" + "".join(CALL)).split()
    assert record(served, said)["repaired"] == ["quoted_call"]


@STREAMS
def test_a_call_in_a_thoughts_backticks_is_not_made_and_a_later_one_is(served, stream):
    said = ask(served, "chat", ASKING | WRITE | {"model": "weighs", "stream": stream})
    assert said.text.endswith("It is noon.") and "</think>" not in said.text and not said.calls
    said = ask(served, "chat", ASKING | WRITE | {"model": "weighs-then-calls", "stream": stream})
    assert said.calls == [["write", '{"text":"a song"}']]


@pytest.mark.parametrize("limit", range(31, 39))  # at each token of a call
def test_a_model_that_repeats_its_call_until_it_is_cut_has_made_it_once(served, limit):
    said = ask(served, "chat", ASKING | WRITE | {"model": "repeats", "max_tokens": limit, "stream": True})
    assert said.cut and said.calls == [["write", '{"text":"a poem"}'], ["write", ""]]


@STREAMS
@pytest.mark.parametrize("api", APIS)
def test_a_second_empty_turn_is_an_error(served, api, stream):
    said = ask(served, api, ASKING | {"model": "mute", "stream": stream})
    assert said.cut is None and "no text and no tool call" in str(said.error)


@pytest.mark.parametrize("served", [None], indirect=True)  # a loop is slow, and no build has a part in it
def test_a_loop_in_a_thought_is_closed_and_one_in_text_is_cut(served):
    before = served.metric("repairs_total", kind="loop")
    said = ask(served, "chat", ASKING | {"model": "broods"})
    assert (said.text, said.cut) == ("It is noon.", False) and 2000 < said.generated < 3000
    said = ask(served, "messages", ASKING | {"model": "rambles", "stream": True})
    assert said.cut and said.text.startswith("Wait, no.") and 2000 < said.generated < 3000
    assert served.metric("repairs_total", kind="loop") == before + 2


@pytest.mark.parametrize("served", [None], indirect=True)
def test_a_loop_in_a_thought_is_closed_under_a_schema_or_a_forced_call_too(served):
    said = ask(served, "chat", ASKING | {"model": "broods", "schema": {"const": "noon"}})
    assert (json.loads(said.text), said.cut) == ("noon", False) and said.generated < 3000
    counted = served.metric("generated_tokens_total")
    said = ask(served, "chat", ASKING | WRITE | {"model": "broods-then-calls", "tool_choice": "required"})
    assert (said.calls, said.cut) == ([["write", '{"text":"a poem"}']], False)
    assert 2000 < served.metric("generated_tokens_total") - counted < 3000


@pytest.mark.parametrize("model", OPENINGS)
def test_half_a_call_is_continued_after_a_crash(served, model):
    killed = []

    def kill(said):
        if said.calls and not killed:
            killed.append(served.signal_busy(model))

    body = ASKING | WRITE | {"model": model, "stream": True, "max_tokens": 300}
    said = ask(served, "messages", body, kill)
    ((name, arguments),), verse = (
        said.calls,
        r'The "heron" é\n'.replace('"', r"\"") + "stands, and stands in the water.",
    )
    written = arguments.partition('"The')[2]
    assert (name, said.cut) == ("write", True) and len(written) > 3000
    assert (verse * 300).startswith("The" + written)
    assert served.metric("resumes_total", model=model, method="prefill") == 1


def test_repairs_can_be_turned_off_and_spare_an_echo(served):
    written = '{"name": "write", "arguments": {"text": "a"}}'
    mended = ask(served, "chat", ASKING | WRITE | {"model": "misplaces"})
    assert json.loads(mended.calls[0][1]) == {"text": "a"}
    assert (mended.text, mended.headers["x-gateway-repaired"]) == ("", "misplaced_call")
    for changes in (
        {"model": "as-is"},
        {"messages": [{"role": "user", "content": f"Repeat: {written}"}]},
        {"tool_choice": "none"},
        {"stop": ["but"]},
    ):
        said = ask(served, "chat", ASKING | WRITE | {"model": "misplaces"} | changes)
        assert (said.text, said.calls) == (written, []) and "x-gateway-repaired" not in said.headers
