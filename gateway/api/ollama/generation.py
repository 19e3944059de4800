"""/api/chat and /api/generate."""

from functools import cache

from aiohttp import web

from gateway.api.ollama.call import OllamaCall
from gateway.core.usage import Usage
from gateway.dialects.fields import objects, optional
from gateway.dialects.ollama import requests
from gateway.dialects.ollama.replies import OllamaReply, line


async def chat(ollama: OllamaCall) -> web.StreamResponse:
    if not objects(ollama.request, "messages"):
        return await _load_or_unload(ollama, chat=True)
    return await _answer(ollama, requests.chat(ollama.request), chat=True)


async def generate(ollama: OllamaCall) -> web.StreamResponse:
    request = ollama.request
    if not (optional(request, "prompt", str) or request.get("suffix") or request.get("images")):
        return await _load_or_unload(ollama, chat=False)
    return await _answer(ollama, requests.generate(request), chat=False)


async def _load_or_unload(ollama: OllamaCall, chat: bool) -> web.Response:
    """For a model of any kind: `ollama stop` sends this for an embedding model too."""
    reply = OllamaReply(await ollama.resolve(None), chat)
    return ollama.call.json(line(reply.done(await ollama.load_or_unload())))


async def _answer(
    ollama: OllamaCall, translation: requests.OllamaTranslation, chat: bool
) -> web.StreamResponse:
    call, body, names = ollama.call, translation.body, translation.names

    @cache  # which model answers is known only once it does
    def reply() -> OllamaReply:
        return OllamaReply(ollama.answered_by, chat, translation.top_logprobs, "grammar" in body)

    if not body["stream"]:
        response = await ollama.run(translation.dialect, body, names)
        return call.json(line(reply().whole(response, ollama.record.usage or Usage(), ollama.durations())))
    stream = call.open_stream()
    await ollama.run(translation.dialect, body, names, lambda said: reply().relay(stream.send, said))
    stream.send(reply().ending(ollama.record.usage or Usage(), ollama.durations()))
    return await stream.finish()
