"""When a node gets a model ready, and what it says when it cannot."""

import asyncio

import pytest

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.library.store import Store
from gateway.node.catalog import Catalog
from gateway.placement import planning


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


@pytest.mark.parametrize(("path", "fields"), [("/admin/unload", {}), ("/api/generate", {"keep_alive": 0})])
async def test_an_unload_fetches_nothing(aiohttp_client, store, tmp_path, path, fields):
    """Here, getting the model ready would be a 503."""
    models = {"chat": {"source": str(tmp_path / "absent.gguf"), "aliases": ["gpt"]}}
    settings = Settings.model_validate({"llama_server": tmp_path / "absent", "models": models})
    gateway = Gateway(settings, store=store)
    async with gateway.running():
        client = await aiohttp_client(gateway.application())
        statuses = [(await client.post(path, json={"model": name} | fields)).status for name in ("GPT", "x")]
    assert statuses == [200, 404]


async def test_a_bug_in_planning_is_raised_and_not_tried_for_ever(store, monkeypatch):
    monkeypatch.setattr(planning, "plan_remote", lambda name, settings: 1 / 0)
    settings = Settings.model_validate({"models": {"chat": {"urls": ["http://unused"]}}})
    catalog = Catalog(store, settings, lambda entry: None)
    catalog.configure(settings)
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(catalog.prepared("chat"), 10)
