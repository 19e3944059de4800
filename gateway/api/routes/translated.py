"""Anthropic's Messages and OpenAI's Responses. Each is translated, and then takes a chat's path."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Route
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.dialects.anthropic import request as anthropic
from gateway.dialects.base import Dialect, Send
from gateway.dialects.chat import Chat
from gateway.dialects.framing import ANTHROPIC, RESPONSES
from gateway.dialects.lookups import InputTokens
from gateway.dialects.responses import request as responses
from gateway.dialects.translation import Translation, renamed
from gateway.pipeline import Pipeline
from gateway.wire.headers import header_list


def routes(pipeline: Pipeline) -> list[Route]:
    respond, message = (partial(_answer, pipeline, api.translate) for api in (responses, anthropic))
    count, summary = partial(_count, pipeline), "Count the tokens of an Anthropic request"
    return [
        Route("POST", "/v1/responses", respond, "OpenAI responses", "responses", RESPONSES),
        Route("POST", "/v1/messages", message, "Anthropic messages", "messages", ANTHROPIC),
        Route("POST", "/v1/messages/count_tokens", count, summary, "count_tokens", ANTHROPIC),
    ]


async def _answer(
    pipeline: Pipeline, translate: Callable[[Json], Translation], call: Call
) -> web.StreamResponse:
    translation = translate(await call.read_json())
    reply = translation.reply
    if translation.body.get("stream") is not True:
        reply.take_whole(await _run(pipeline, call, Chat(), translation))
        return call.json(reply.whole())
    stream = call.open_stream()

    def send(events: bytes) -> None:
        if said := reply.relay(events):
            stream.send(said)

    await _run(pipeline, call, Chat(), translation, send)
    stream.send(reply.ending())
    return await stream.finish()


async def _count(pipeline: Pipeline, call: Call) -> web.Response:
    return call.json(await _run(pipeline, call, InputTokens(), anthropic.translate(await call.read_json())))


async def _run(
    pipeline: Pipeline, call: Call, dialect: Dialect, translation: Translation, send: Send | None = None
) -> bytes:
    if translation.dropped:
        call.headers["X-Gateway-Dropped-Tools"] = header_list(translation.dropped)
    if translation.left_out:
        call.headers["X-Gateway-Dropped-Input"] = header_list(sorted(translation.left_out))
    try:
        return await pipeline.run(call.request_for(dialect, translation.body, send))
    except GatewayError as error:
        raise renamed(error, translation.names) from None
