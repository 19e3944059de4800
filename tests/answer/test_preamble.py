"""On a format with channels, text that announces a call is still followed by it after a crash."""

import json

import pytest
from aiohttp import web

from gateway.answer.splice import CallSplice, Diverged
from gateway.dialects.chat import Chat
from tests.support.answers import TOOLS, Answer, chat
from tests.support.scripted import chunk, text
from tests.support.served import Served
from tests.support.templates import model_with, template

OPENING, THOUGHT = "<|channel|>analysis<|message|>", "A tool can tell."
WORDS = ["I will look that up", " for you, at once."]
CALL = '<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'
SAYS = {
    "calls": [OPENING, THOUGHT, "<|end|><|start|>assistant<|channel|>commentary<|message|>", *WORDS, CALL],
    "answers": [OPENING, THOUGHT, "<|end|><|start|>assistant<|channel|>final<|message|>", *WORDS],
}


@pytest.fixture(scope="module", params=[None, 9222])
def served(request, fetched, tmp_path_factory):
    file = template("channels", tmp_path_factory.mktemp("templates"))
    models = {name: model_with(file, says) for name, says in SAYS.items()}
    with Served({"llama_build": request.param, "models": models}) as served:
        yield served


class Cutting:
    """A proxy for a real server, which cuts one stream after the first words of its text."""

    def __init__(self, http):
        self.app, self._http, self.cut = web.Application(), http, False
        self.app.router.add_route("*", "/{path:.*}", self._serve)

    async def _serve(self, request):
        answer = self._http.request(request.method, request.path, content=await request.read())
        body, at = answer.content, answer.content.find(b'{"content":"' + WORDS[0].encode())
        if at >= 0 and not self.cut:
            body, self.cut = body[: body.index(b"\n\n", at) + 2], True
        kind = {"Content-Type": answer.headers["content-type"]}
        return web.Response(status=answer.status_code, body=body, headers=kind)


@pytest.mark.parametrize("model", SAYS)
async def test_a_turn_ends_as_it_would_have(served, fronted, model):
    proxy, answer = Cutting(served.backend(model)), Answer(200)
    async with fronted(proxy) as client:
        response = await client.post("/v1/chat/completions", json=chat(tools=TOOLS, stream=True))
        for line in (await response.text()).split("\n"):
            answer.take_line(line)
    assert (proxy.cut, answer.error, answer.text, len(answer.ids)) == (True, None, "".join(WORDS), 1)
    assert (answer.finish, [name for name, _ in answer.calls.values()]) == (
        ("tool_calls", ["f"]) if model == "calls" else ("stop", [])
    )


def events(*raw):
    return [json.loads(each[6:]) for each in raw]


def test_after_other_words_only_the_call_gets_through():
    splice = CallSplice(Chat(), events(*text("I will", " look")), most=9)
    call = chunk({"tool_calls": [{"index": 0, "function": {"name": "f"}}]})
    again = events(*text("I will", " see", " look", " now"), call)
    assert [*map(splice.admit, again)] == [False] * 5 + [True]
    assert splice.caught_up


def test_other_words_without_a_call_are_given_up():
    splice = CallSplice(Chat(), events(*text("It is")), most=2)
    assert not any(map(splice.admit, events(*text("That", " is"))))
    assert not splice.caught_up
    with pytest.raises(Diverged):
        splice.admit(*events(chunk({"content": " so"})))
