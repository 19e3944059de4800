"""A gateway inside the test's process, for tests of loading: it starts at no cost."""

import asyncio
import contextlib

import psutil
from aiohttp.test_utils import TestClient, TestServer

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.core.status import State


def settings_of(models, **config):
    return Settings.model_validate({"models": models} | config)


@contextlib.asynccontextmanager
async def node(models, **config):
    gateway = Gateway(settings_of(models, **config))
    async with gateway.running(), TestClient(TestServer(gateway.application())) as client:
        yield Node(gateway, client)


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


class Node:
    def __init__(self, gateway, client):
        self.gateway, self.client = gateway, client

    async def ask(self, name):
        """Needs the model up, and computes nothing."""
        return await self.client.post("/tokenize", json={"model": name, "content": "a"})

    async def load(self, name):
        answer = await self.ask(name)
        assert answer.status == 200, await answer.text()
        return self.replicas(name)[0]

    def model(self, name):
        return next(model for model in self.gateway.fleet.status().models if model.name == name)

    def replicas(self, name):
        return [replica for replica in self.model(name).replicas if replica.state is State.READY]

    def loaded(self):
        return {model.name for model in self.gateway.fleet.status().models if model.loaded}

    def devices(self):
        return {device.name: device for device in self.gateway.fleet.status().devices}


def command_of(replica):
    return " ".join(psutil.Process(replica.pid).cmdline())
