"""Saving before an unload, on a real backend whose slots hold less than was thought."""

import pytest

from gateway.promptcache.costs import CostModel
from gateway.promptcache.folder import StateFolder
from tests.support.conversations import filler
from tests.support.models.puppet import puppet_model
from tests.support.node import node, until


@pytest.mark.parametrize("shared_kv", [True, False])
async def test_an_emptied_slot_costs_no_other_its_state(tmp_path, monkeypatch, shared_kv):
    """A shared cache is cleared of idle slots, and the server may empty one unnoticed."""
    monkeypatch.setattr(CostModel, "pays_to_displace", lambda *_: False)
    monkeypatch.setattr(CostModel, "lull", lambda *_: 600)
    monkeypatch.setattr(CostModel, "worth_saving", lambda *_: True)
    reserved, reserve = [], StateFolder.reserve
    monkeypatch.setattr(StateFolder, "reserve", lambda *given: reserved.append(1) or reserve(*given))
    models = {"m": puppet_model(context=2048, slots=2, shared_kv=shared_kv)}
    async with node(models, prompt_cache={"size": "1GiB", "dir": tmp_path}) as running:
        for slot, words in enumerate((600, 300)):
            body = {"prompt": f"{slot} {filler(words, slot)}", "n_predict": 1, "id_slot": slot}
            assert (await running.client.post("/completion", json=body)).status == 200
        if not shared_kv:
            (backend,) = running.gateway.fleet.prompt_cache.managers
            assert (await backend.endpoint.fetch("POST", "/slots/0?action=erase", b"{}", 60)).status == 200
        await running.client.post("/admin/unload", json={"model": "m"})
        await until(lambda: not running.loaded())
    (label,) = running.gateway.fleet.prompt_cache._tiers.disk.labels.values()
    assert 300 <= label.content.tokens < 600
    assert len(reserved) == (1 if shared_kv else 2)  # in a full folder, each would evict a state
