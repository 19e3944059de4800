"""Plays a chat's answer to the reply of an API that is translated."""

import json

import pytest

from gateway.core.errors import GatewayError
from gateway.dialects.chat import Chat
from gateway.dialects.translation import renamed
from gateway.wire import sse


def read(translate, request):
    """What the pipeline reads, with errors as the client gets them."""
    translation = translate(request)
    try:
        return Chat().read(translation.body)
    except GatewayError as error:
        raise renamed(error, translation.names) from None


def refusal(translate, request):
    with pytest.raises(GatewayError) as caught:
        read(translate, request)
    return caught.value


def play(translate, request, thoughts=(), words=(), calls=(), **finish):
    """The events that a streaming client gets, and what any other gets. A call is its name and its pieces."""
    deltas = [{"role": "assistant"}, *({"reasoning_content": each} for each in thoughts)]
    deltas += [{"content": each} for each in words]
    for at, (name, *pieces) in enumerate(calls):
        deltas.append({"tool_calls": [{"index": at, "id": f"call{at}", "function": {"name": name}}]})
        deltas += [{"tool_calls": [{"index": at, "function": {"arguments": each}}]} for each in pieces]
    events = [{"model": "m", "choices": [{"index": 0, "delta": each}]} for each in deltas]
    totals = {"usage": {"prompt_tokens": 10, "completion_tokens": 4}, "timings": {"prompt_n": 7}}
    closing = [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"} | finish]},
        {"choices": []} | totals,
    ]
    reply = translate(request).reply
    streamed = b"".join(reply.relay(sse.encode(each)) for each in events + closing) + reply.ending()
    (plain := translate(request).reply).take_whole(json.dumps(Chat().assemble(events, closing, {})).encode())
    return sse.decode_all(streamed), plain.whole()
