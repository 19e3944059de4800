"""An answer comes in one piece only if it is too brief for a hang-up to matter."""

import math

import pytest

from gateway.pipeline.leg import is_brief
from tests.support.answers import chat
from tests.support.scripted import DONE, Scripted, chunk, text

PATH = "/v1/chat/completions"
USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
PLAIN = 200, {"choices": [{"finish_reason": "length", "message": {"content": "whole"}}], "usage": USAGE}


def streamed(ms_per_token):
    timings = {"predicted_ms": 2 * ms_per_token}
    return [*text("a", "b", "c"), chunk(finish="length", usage=USAGE, timings=timings), DONE]


async def said(client, **fields):
    response = await client.post(PATH, json=chat(**{"max_tokens": 8} | fields))
    assert response.status == 200, await response.text()
    return (await response.json())["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("max_tokens", "pace", "brief"),
    [
        (None, 0, False),
        (33, 0, False),
        (32, 0.008, True),
        (32, 0.009, False),
        (2, math.inf, False),
        (1, math.inf, True),
    ],
)
def test_brief_is_few_tokens_in_little_time(max_tokens, pace, brief):
    assert is_brief(max_tokens, pace) is brief


async def test_a_backend_that_has_proved_fast_is_asked_without_a_stream(fronted):
    backend = Scripted(streamed(5), PLAIN)
    async with fronted(backend) as client:
        assert [await said(client) for _ in range(3)] == ["abc", "whole", "whole"]
        metrics = await (await client.get("/metrics")).text()
    assert [body.get("stream") for body in backend.bodies] == [True, False, False]
    assert backend.connections[0] is not backend.connections[1] is backend.connections[2]
    assert 'generated_tokens_total{key="anonymous",model="chat"} 9.0' in metrics


@pytest.mark.parametrize(
    ("ms_per_token", "fields"),
    [
        (100, {}),
        (5, {"max_tokens": None}),
        (5, {"json_schema": {"type": "string"}}),
        (5, {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hel"}]}),
    ],
    ids=["slow backend", "no limit", "constraint", "prefill"],
)
async def test_any_other_answer_is_streamed(fronted, ms_per_token, fields):
    backend = Scripted(streamed(ms_per_token))
    async with fronted(backend) as client:
        assert [await said(client), await said(client, **fields)] == ["abc", "abc"]
    assert [body["stream"] for body in backend.bodies] == [True, True]


async def test_a_plain_answer_that_fails_on_a_broken_character_is_streamed(fronted):
    failure = 500, {"error": {"code": 500, "message": "Failed to parse input at pos 22"}}
    async with fronted(Scripted(failure, streamed(5))) as client:
        assert await said(client, max_tokens=1) == "abc"


@pytest.mark.parametrize("broken", [{}, {"choices": [{"message": {"content": "half"}}]}])
async def test_an_answer_that_does_not_say_how_it_ended_is_tried_again(fronted, broken):
    async with fronted(Scripted((200, broken), PLAIN)) as client:
        assert await said(client, max_tokens=1) == "whole"
