"""An answer's state machine, driven by scripts of what its backends do. Nothing here does I/O."""

from asyncio import CancelledError
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.answer import machine
from gateway.answer.commands import Ask, Check, Generate, OnBackend
from gateway.answer.machine import TRANSITIONS, Answer, Event, State
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Code, GatewayError
from gateway.core.sender import Sender
from gateway.dialects.chat import Chat
from gateway.fleet.base import Lease, Model
from gateway.request.leasing.retry import NODE, Failure, Policy, Setback
from gateway.request.stages import Prepared, Reply
from gateway.telemetry.observer import Observer
from gateway.wire import sse
from tests.support.scripted import whole

LIMITS, SETTINGS = Capabilities(4096, 1), Settings()
MODEL = Model("chat", ModelSettings(source="a.gguf"))
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}}
CRASH, PAUSE = Failure.BROKEN, Failure.PAUSED


class World:
    """Plays backends that say `words`. Each of `script` stops one of them after so many events."""

    def __init__(self, words, script=(), streams=True, verdicts=(), repairs=(), **fields):
        self.words, self.script, self.verdicts = words, list(script), list(verdicts)
        self.sent, self.bodies, self.states = [], [], []
        body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1} | fields
        reading, reply = Chat().read(body), Reply(send=self.sent.append if streams else None)
        observation = Observer(()).begin("id", "chat", Chat.path)
        contract = SimpleNamespace(narrowed=lambda: contract) if verdicts else None
        asked = (Chat(), body, Sender("", 0), SETTINGS, bool, observation, reply, None)
        request = Prepared(*asked, MODEL, MODEL, reading, (), contract, frozenset(), {}, LIMITS, reading.body)
        self.answer = Answer(request, Policy(NODE, lambda: True), repairs)

    def run(self, steps=None, lease=None):
        steps, result, error = steps or self.answer.run(), None, None
        while True:
            try:
                command = steps.throw(error) if error else steps.send(result)
            except StopIteration as ended:
                return ended.value
            try:
                result, error = self._perform(command, lease), None
            except (Setback, GatewayError, CancelledError) as raised:
                error = raised

    def _perform(self, command, lease):
        match command:
            case OnBackend(steps=steps):
                self.states.append(self.answer.state)
                lease = SimpleNamespace(backend=SimpleNamespace(capabilities=LIMITS), paused_for="")
                lease.fields, lease.turn = {}, Lease.turn
                try:
                    return self.run(steps(lease), lease)
                except CancelledError:
                    raise Setback(PAUSE, "") from None
            case Generate(body=body, reader=reader):
                return self._generate(body, reader, lease)
            case Ask(body=body):
                return {"tokens": body["content"].split()}
            case Check():
                if not self.verdicts.pop(0):
                    raise GatewayError(Code.OUTPUT_VIOLATES_SCHEMA, "no")
                return False

    def _generate(self, body, reader, lease):
        self.bodies.append(body)
        last = body["messages"][-1]
        rest = self.words[len(last["content"].split()) :] if last["role"] == "assistant" else self.words
        events = whole(*rest, id=f"backend {len(self.bodies)}")
        failure, after = self.script.pop(0) if self.script else (None, None)
        for event in events if failure is None else events[: min(after, len(rest) + 1)]:
            reader.feed(event)
        if failure is PAUSE:
            lease.paused_for = "cache"
            raise CancelledError
        if failure:
            raise Setback(failure, "", GatewayError(Code.BACKEND_FAILED, "it died"))

    @property
    def events(self):
        return sse.decode_all(b"".join(self.sent).removesuffix(sse.DONE))

    @property
    def text(self):
        return "".join(piece.text for event in self.events for piece in Chat().pieces(event))


@pytest.mark.parametrize(
    ("script", "states", "prefills"),
    [
        ([], "W", [None]),
        ([(CRASH, 0)], "WW", [None, None]),
        ([(CRASH, 2)], "WR", [None, "a "]),
        ([(PAUSE, 0)], "WR", [None, None]),
        ([(PAUSE, 2), (CRASH, 2)], "WRR", [None, "a ", "a b "]),
    ],
)
def test_what_each_backend_is_asked_for(script, states, prefills):
    world = World(["a ", "b ", "c "], script)
    assert world.run() == b"" and world.text == "a b c "
    assert "".join(state.name[0] for state in world.states) == states
    assert [
        body["messages"][-1]["content"] if body["messages"][1:] else None for body in world.bodies
    ] == prefills


@pytest.mark.parametrize(("streams", "seeds"), [(False, [1, 2]), (True, [1])])
def test_a_violation_is_written_again_only_while_the_client_has_none_of_it(monkeypatch, streams, seeds):
    monkeypatch.setattr(machine, "prepared_body", lambda request, reading, limits: reading.body)
    world = World(["a "], streams=streams, verdicts=[False, True], **SCHEMA)
    if streams:
        with pytest.raises(GatewayError):
            world.run()
        assert not any(map(Chat().is_closing, world.events))
    else:
        assert orjson.loads(world.run())["choices"][0]["finish_reason"] == "stop"
    assert [body["seed"] for body in world.bodies] == seeds


def test_a_repair_has_the_answer_go_on_before_any_ending_is_sent():
    async def go_on(answer):
        world.words = ["a ", "b "]
        return None if answer.said()[0].text == "a b " else answer.request

    world = World(["a "], repairs=[go_on])
    world.run()
    assert (world.text, world.states) == ("a b ", [State.WRITING, State.RESUMING])
    assert sum(map(Chat().is_closing, world.events)) == sum(map(Chat().is_closing, closing(["a "])))


def test_a_plain_answer_that_is_lost_after_its_thought_was_closed_begins_as_it_was_asked():
    async def close_thought(answer):
        answer.transcript.thought_is_over = True
        return None if answer.repairs else answer.go_on("empty_turn")

    world = World(["a "], [(None, None), (CRASH, 0)], streams=False, repairs=[close_thought])
    assert orjson.loads(world.run())["choices"][0]["message"]["content"] == "a "
    assert [body.get("continue_final_message") for body in world.bodies] == [None, "content", None]


def test_the_only_way_to_the_end_is_through_verification():
    assert [before for before, after in TRANSITIONS.items() if after is State.ENDED] == [
        (State.VERIFYING, Event.PASSED)
    ]


def closing(words):
    return [
        each
        for each in sse.decode_all(b"".join(whole(*words)).removesuffix(sse.DONE))
        if Chat().is_closing(each)
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from(["a ", "b ", '"error": ', "é "]), min_size=1, max_size=8),
    st.lists(st.tuples(st.sampled_from([CRASH, PAUSE, Failure.CROWDED]), st.integers(0, 5)), max_size=12),
    st.booleans(),
)
def test_nothing_is_sent_twice_or_lost_and_there_is_one_ending(words, script, streams):
    world = World(words, script, streams)
    crashes, crowdings = (sum(each is kind for each, _ in script) for kind in (CRASH, Failure.CROWDED))
    try:
        response = world.run()
    except GatewayError:
        assert crashes >= 6 or crowdings >= 4
        assert "".join(words).startswith(world.text) and not any(map(Chat().is_closing, world.events))
        return
    assert world.answer.state is State.ENDED
    if streams:
        assert world.text == "".join(words) and len({event["id"] for event in world.events}) == 1
        assert [each["finish_reason"] for event in world.events for each in event["choices"]].count(
            "stop"
        ) == 1
        assert b"".join(world.sent).count(sse.DONE) == 1 and world.sent[-1].endswith(sse.DONE)
    else:
        assert orjson.loads(response)["choices"][0]["message"]["content"] == "".join(words) and not world.sent
