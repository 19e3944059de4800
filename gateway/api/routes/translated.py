"""Anthropic's Messages and OpenAI's Responses. Each is translated, and then takes a chat's path."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import orjson
from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.stored.apis import Keep, whole_input, whole_messages
from gateway.api.stored.turns import OwnTurns, Turns
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.anthropic import request as anthropic
from gateway.dialects.base import Dialect, Send
from gateway.dialects.chat import Chat
from gateway.dialects.framing import ANTHROPIC, RESPONSES
from gateway.dialects.lookups import InputTokens
from gateway.dialects.responses import compaction
from gateway.dialects.responses import request as responses
from gateway.dialects.translation import Translation, renamed
from gateway.pipeline import Pipeline
from gateway.wire.headers import header_list


class _Api(NamedTuple):
    expand: Callable[[OwnTurns, Json], Awaitable[tuple[Json, Keep | None]]]
    translate: Callable[[Json], Translation]


_RESPONSES, _MESSAGES = _Api(whole_input, responses.translate), _Api(whole_messages, anthropic.translate)


def routes(pipeline: Pipeline, turns: Turns) -> list[Route]:
    respond, message = (partial(_answer, pipeline, turns, api) for api in (_RESPONSES, _MESSAGES))
    count_input, count = (partial(_count, pipeline, turns, api) for api in (_RESPONSES, _MESSAGES))
    route, stored = partial(Route, api="responses", framing=RESPONSES), partial(_stored, turns)
    return [
        route("POST", "/v1/responses", respond, "OpenAI responses"),
        route("POST", "/v1/responses/input_tokens", count_input, "Count its tokens", api="count_tokens"),
        route("POST", "/v1/responses/compact", partial(_compact, pipeline, turns), "Summarise a history"),
        route("GET", "/v1/responses/{id}", stored, "A response that this key stored", gate=Gate.LOOK),
        route("DELETE", "/v1/responses/{id}", stored, "Delete it", gate=Gate.LOOK),
        Route("POST", "/v1/messages", message, "Anthropic messages", "messages", ANTHROPIC),
        Route("POST", "/v1/messages/count_tokens", count, "Count their tokens", "count_tokens", ANTHROPIC),
    ]


async def _answer(pipeline: Pipeline, turns: Turns, api: _Api, call: Call) -> web.StreamResponse:
    request, keep = await api.expand(OwnTurns(turns, call), await call.read_json())
    translation = api.translate(request)
    reply, stream = translation.reply, call.open_stream() if request.get("stream") is True else None

    def send(events: bytes) -> None:
        if stream and (said := reply.relay(events)):
            stream.send(said)

    if stream:
        await _run(pipeline, call, Chat(), translation, send)
    else:
        reply.take_whole(await _run(pipeline, call, Chat(), translation))
    if keep and not await keep(reply.whole()):  # before the ending, which the next turn may follow at once
        reply.stored = False
    if not stream:
        return call.json(reply.whole())
    stream.send(reply.ending())
    return await stream.finish()


async def _count(pipeline: Pipeline, turns: Turns, api: _Api, call: Call) -> web.Response:
    request, _ = await api.expand(OwnTurns(turns, call), await call.read_json())
    count = orjson.loads(await _run(pipeline, call, InputTokens(), api.translate(request)))
    return call.json(count | ({"object": "response.input_tokens"} if api is _RESPONSES else {}))


async def _compact(pipeline: Pipeline, turns: Turns, call: Call) -> web.Response:
    request, _ = await whole_input(OwnTurns(turns, call), await call.read_json())
    translation = responses.translate(compaction.asking(request))
    translation.reply.take_whole(await _run(pipeline, call, Chat(), translation))
    return call.json(compaction.compacted(request, translation.reply.whole()))


async def _stored(turns: Turns, call: Call) -> web.Response:
    own, name = OwnTurns(turns, call), call.request.match_info["id"]
    if call.request.method == "DELETE":
        if await own.delete(name):
            return call.json({"id": name, "object": "response.deleted", "deleted": True})
    elif call.request.query.get("stream") == "true":
        raise invalid("a stored response cannot be streamed again", "stream")
    elif response := await own.response(name, "read"):
        return call.json(response)
    raise GatewayError(Code.RESPONSE_NOT_FOUND, f"Response with id '{name:.80}' not found.")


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
