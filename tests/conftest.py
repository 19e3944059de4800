import asyncio
from functools import partial

import pytest

from gateway.store.store import Store
from tests.support.scripted import fronting
from tests.support.served import CHAT, EMBED, RERANK, Served, starters


@pytest.fixture(scope="session")
def fetched():
    """Both builds and the starter models, in the user's cache."""

    async def fetch():
        store = Store()
        engines = {build: await store.engine(build) for build in (9222, 5649)}
        return engines | {source: await store.fetch(source) for source in (CHAT, EMBED, RERANK)}

    return asyncio.run(fetch())


@pytest.fixture(scope="session")
def gateway(fetched):
    """The real command over the three starters, shared by the tests that leave it as they found it."""
    with Served({"models": starters()}) as served:
        yield served


@pytest.fixture(scope="session")
def old_gateway(fetched):
    with Served({"llama_build": 5649, "models": starters()}) as served:
        yield served


@pytest.fixture
def fronted(aiohttp_server, aiohttp_client):
    """`async with fronted(scripted_backend, **config) as client`."""
    return partial(fronting, aiohttp_server, aiohttp_client)
