"""A backend with no model, for the faults that the real one cannot produce on demand."""

import asyncio
import contextlib
import json
import re
import tempfile

from aiohttp import web

from gateway.app import Gateway
from gateway.config.settings import Settings

CUT, HANG = object(), object()
DONE = b"data: [DONE]\n\n"


def chunk(delta=None, finish=None, id="first", index=0, **fields):
    choices = [{"finish_reason": finish, "index": index, "delta": delta or {}}]
    return b"data: %b\n\n" % json.dumps({"choices": choices, "id": id} | fields).encode()


def text(*words, id="first"):
    return [chunk({"role": "assistant"}, id=id), *(chunk({"content": word}, id=id) for word in words)]


def whole(*words, id="first", finish="stop", prompt=10):
    usage = {"prompt_tokens": prompt, "completion_tokens": len(words), "total_tokens": prompt + len(words)}
    return [*text(*words, id=id), chunk(finish=finish, id=id, usage=usage), DONE]


class Scripted:
    """Each generation request takes the next script, and the last one repeats.

    A script is a response, or a list of steps: bytes to send, an event to wait for, CUT or HANG.
    """

    def __init__(self, *scripts, slots=2, n_ctx=4096):
        self.scripts, self.slots, self.n_ctx = list(scripts), slots, n_ctx
        self.props = {"chat_template_caps": {}}  # more of what /props says
        self.bodies, self.headers, self.paths = [], [], []
        self.connections = []  # the transport of each generation request
        self.running = self.most_running = 0
        self.working, self.task = False, 0  # what /slots says
        self.counters = dict  # gives more of it
        self.statuses = {}  # by path, in place of its answer
        self.gates = {}  # by path: an event that a request waits for, if it is there when the request arrives
        self.app = web.Application(client_max_size=2**27)
        self.app.router.add_route("*", "/{path:.*}", self._serve)

    async def _serve(self, request):
        self.paths.append(request.path)
        body = await request.json() if request.body_exists else {}
        props = {"default_generation_settings": {"n_ctx": self.n_ctx}, "total_slots": self.slots}
        answers = {
            "/health": dict,
            "/props": lambda: props | self.props,
            "/v1/models": lambda: {"data": [{"meta": {"n_vocab": 1000, "n_ctx_train": 8192}}]},
            "/slots": lambda: [self.counters() | {"is_processing": self.working, "id_task": self.task}],
            "/tokenize": lambda: {"tokens": [1] * len(body["content"].split())},
            "/apply-template": lambda: {"prompt": " ".join(each["content"] for each in body["messages"])},
        }
        if request.path in self.statuses:
            return web.Response(status=self.statuses[request.path])
        if request.path in answers:
            if gate := self.gates.get(request.path):
                await gate.wait()
            return web.json_response(answers[request.path]())
        self.bodies.append(body)
        self.connections.append(request.transport)
        self.headers.append(request.headers)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        if isinstance(script, tuple):
            return web.json_response(script[1], status=script[0])
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            return await self._play(request, script)
        finally:
            self.running -= 1

    async def _play(self, request, steps):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is CUT:
                await asyncio.sleep(0.01)
                request.transport.close()
            elif step is HANG:
                while True:
                    await response.write(b": ping\n\n")
                    await asyncio.sleep(0.02)
            elif isinstance(step, asyncio.Event):
                await step.wait()
            else:
                await response.write(step)
        return response


@contextlib.asynccontextmanager
async def fronting(aiohttp_server, aiohttp_client, backend, model=None, **config):
    """A client of a gateway, in this process, whose model `chat` is `backend`."""
    server = await aiohttp_server(backend.app)
    models = {"chat": {"urls": [str(server.make_url(""))]} | (model or {})} | config.pop("models", {})
    with tempfile.TemporaryDirectory() as state:
        gateway = Gateway(Settings.model_validate({"models": models, "state": state} | config))
        async with gateway.running():
            client = await aiohttp_client(gateway.application())
            client.gateway = gateway
            yield client
            await client.close()


async def metric(client, name):
    """The sum of the samples of `llama_gateway_<name>`."""
    scraped = await (await client.get("/metrics")).text()
    return sum(map(float, re.findall(rf"^llama_gateway_{name}(?:\{{.*\}})? (\S+)$", scraped, re.M)))


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
