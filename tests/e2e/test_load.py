"""`/admin/load` and its progress, through a front."""

import httpx
import pytest

from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import SMALL_TALK, puppet
from tests.support.served import Served, chat_model, until
from tests.support.services.hub import Hub

KEYS = [{"name": "ops", "key": "ops-key", "admin": True}, {"name": "app", "key": "app-key"}]


def test_a_load_shows_its_download_and_outlives_its_caller(fetched, tmp_path):
    engine = str(fetched[None].server)
    models = {"far": chat_model(source="hf:owner/far"), "gone": chat_model(source="hf:owner/gone")}
    config = {"models": models, "cluster_secret": SECRET, "llama_server": engine}
    with (
        Hub() as hub,
        Served(config, env={"HF_ENDPOINT": hub.url, "XDG_CACHE_HOME": str(tmp_path)}, key=SECRET) as node,
        Served(front_config([node.url], api_keys=KEYS), key="ops-key") as front,
    ):
        hub.add("owner/far", {"far-Q8_0.gguf": puppet(SMALL_TALK)})
        hub.stall_on = "far-Q8_0.gguf"
        refused = front.post("/admin/load", {"model": "far"}, headers={"Authorization": "Bearer app-key"})
        assert refused.status_code == 403
        with pytest.raises(httpx.ReadTimeout):
            front.post("/admin/load", {"model": "far"}, timeout=1)
        progress = until(lambda: (now := front.model("far")["progress"]) and now["total"] and now)
        assert (progress["stage"], progress["label"]) == ("download", "owner/far/far-Q8_0.gguf")
        assert progress["done"] < progress["total"] == puppet(SMALL_TALK).stat().st_size
        hub.resume.set()
        until(lambda: (now := front.model("far"))["loaded"] and not now["progress"])

        assert front.post("/admin/load", {"model": "FAR"}).json() == {"status": "loaded", "model": "far"}
        failed = front.post("/admin/load", {"model": "gone"})
        assert (failed.status_code, "owner/gone" in failed.json()["error"]["message"]) == (503, True)
        assert node.model("gone")["progress"] is None
