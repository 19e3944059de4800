"""/api/chat and /api/generate."""

from functools import partial

from aiohttp import web

from gateway.api.call import Call
from gateway.api.ollama.exchange import Exchange
from gateway.core.model import Kind
from gateway.dialects.answer import Usage
from gateway.dialects.fields import objects, optional
from gateway.dialects.ollama import requests
from gateway.dialects.ollama.replies import Reply, line
from gateway.fleet.base import Fleet
from gateway.pipeline.pipeline import Pipeline


async def chat(pipeline: Pipeline, fleet: Fleet, call: Call) -> web.StreamResponse:
    exchange = await Exchange.read(pipeline, fleet, call)
    if not objects(exchange.request, "messages"):
        return await _load_or_unload(exchange, chat=True)
    return await _answer(exchange, requests.chat(exchange.request), chat=True)


async def generate(pipeline: Pipeline, fleet: Fleet, call: Call) -> web.StreamResponse:
    exchange = await Exchange.read(pipeline, fleet, call)
    request = exchange.request
    if not (optional(request, "prompt", str) or request.get("suffix") or request.get("images")):
        return await _load_or_unload(exchange, chat=False)
    return await _answer(exchange, requests.generate(request), chat=False)


async def _load_or_unload(exchange: Exchange, chat: bool) -> web.Response:
    """For a model of any kind: `ollama stop` sends this for an embedding model too."""
    reply = Reply(await exchange.resolve(None, empty=True), chat)
    return exchange.call.json(line(reply.done(await exchange.load_or_unload())))


async def _answer(exchange: Exchange, translation: requests.Translation, chat: bool) -> web.StreamResponse:
    call, body = exchange.call, translation.body
    reply = Reply(await exchange.resolve(Kind.CHAT), chat, translation.top_logprobs, "grammar" in body)
    job = exchange.job(translation.dialect, body)
    if not body["stream"]:
        response = await exchange.run(job, translation.names)
        return call.json(line(reply.whole(response, call.record.usage or Usage(), exchange.durations())))
    stream = call.open_stream()
    job.send = partial(reply.relay, stream.send)
    await exchange.run(job, translation.names)
    stream.send(reply.ending(call.record.usage or Usage(), exchange.durations()))
    return await stream.finish()
