"""When a node gets a model ready, and what it says when it cannot."""

import asyncio

import pytest
from structlog.testing import capture_logs

from gateway.app import Gateway
from gateway.config.settings import Settings
from gateway.fleet import hardware, planning
from gateway.fleet.catalog import Catalog
from gateway.store.engines.gpu import Gpu
from gateway.store.store import Store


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


@pytest.mark.parametrize(
    ("present", "listed", "warned"),
    [
        (set(), "", False),
        ({Gpu.NVIDIA}, "", True),
        ({Gpu.NVIDIA}, "  BLAS: MKL (0 MiB, 0 MiB free)", True),
        ({Gpu.NVIDIA}, "  CUDA0: NVIDIA H100 (81559 MiB, 81000 MiB free)", False),
        ({Gpu.AMD}, "  Vulkan0: Radeon (RADV) (2048 MiB, 2048 MiB free)", False),
    ],
)
async def test_an_unused_gpu_is_warned_about(store, tmp_path, monkeypatch, present, listed, warned):
    server = tmp_path / "llama-server"
    server.write_text(f"#!/bin/sh\necho 'Available devices:\n{listed}'\n")
    server.chmod(0o755)
    monkeypatch.setattr(hardware, "detect_gpus", lambda: present)
    with capture_logs() as logs:
        await hardware.Hardware(store).build(server, (), None)
    assert [(log["log_level"], log["gpus"]) for log in logs] == [("warning", ["NVIDIA"])] * warned
