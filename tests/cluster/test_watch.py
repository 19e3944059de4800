"""Faults of the watch, from a scripted API server. tests/cluster has the real one."""

import asyncio
import json

import pytest
from aiohttp import web

from gateway.cluster import kubernetes
from gateway.config.settings import Kubernetes
from tests.support.services.kube import write_kubeconfig

pytestmark = pytest.mark.timeout(60)


def slice_of(port, version="1"):
    return {
        "metadata": {"name": f"slice-{port}", "resourceVersion": version},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": port}],
        "endpoints": [{"addresses": ["127.0.0.1"]}],
    }


def listing(version, *ports):
    return web.json_response({"metadata": {"resourceVersion": version}, "items": [*map(slice_of, ports)]})


def events(*pairs):
    return web.Response(text="".join(json.dumps({"type": kind, "object": it}) + "\n" for kind, it in pairs))


class Script:
    """The test takes each request in turn, and answers it or not."""

    def __init__(self):
        self.published = []  # the ports of each list of nodes
        self._requests = asyncio.Queue()

    async def handle(self, request):
        answer = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((request, answer))
        return await answer

    async def expect(self, watching_from, answer=None):
        request, pending = await self._requests.get()
        assert request.query.get("resourceVersion") == watching_from
        assert request.query["labelSelector"] == "kubernetes.io/service-name=nodes"
        if answer is not None:
            pending.set_result(answer)
        return request

    def on_nodes(self, nodes):
        self.published.append(sorted(int(url.rpartition(":")[2]) for url in nodes))


@pytest.fixture
async def api(aiohttp_server, tmp_path, monkeypatch):
    script, app = Script(), web.Application()
    app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/ours/endpointslices", script.handle)
    cluster = {"server": f"http://127.0.0.1:{(await aiohttp_server(app)).port}"}
    (tmp_path / "token").write_text("old")
    user = {"tokenFile": str(tmp_path / "token")}
    monkeypatch.setenv(
        "KUBECONFIG", str(write_kubeconfig(tmp_path / "config", cluster, user, namespace="ours"))
    )
    monkeypatch.setattr(kubernetes, "LONGEST_DELAY", 0.02)
    monkeypatch.setattr(kubernetes, "FIRST_DELAY", 0.01)
    watch = asyncio.create_task(kubernetes.SliceWatch(Kubernetes(service="nodes"), script.on_nodes).run())
    yield script
    watch.cancel()
    await asyncio.gather(watch, return_exceptions=True)


async def test_a_watch_goes_on_from_its_last_event_or_bookmark(api):
    await api.expect(None, listing("5", 1))
    await api.expect("5", events(("ADDED", slice_of(2, "6")), ("DELETED", slice_of(1, "7"))))
    await api.expect("7", events(("BOOKMARK", {"metadata": {"resourceVersion": "90"}})))
    assert (await api.expect("90")).query["allowWatchBookmarks"].lower() == "true"
    assert api.published == [[1], [1, 2], [2]]


@pytest.mark.parametrize(
    "fault",
    [
        lambda: events(("ERROR", {"code": 410, "message": "too old resource version"})),
        lambda: web.Response(status=410),
        lambda: web.Response(status=503),
        lambda: web.Response(text='{"type": "ADD'),
    ],
    ids=["expired in the stream", "expired at once", "outage", "cut short"],
)
async def test_after_a_fault_the_nodes_stand_until_a_new_list_comes(api, fault):
    await api.expect(None, listing("5", 1, 2))
    await api.expect("5", fault())
    await api.expect(None, web.Response(status=500))
    await api.expect(None, listing("9", 2, 3))
    await api.expect("9")
    assert api.published == [[1, 2], [2, 3]]


async def test_a_watch_that_dies_in_silence_is_replaced(api, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", 1 - kubernetes.GRACE_SECONDS)
    await api.expect(None, listing("5", 1))
    await api.expect("5")
    await api.expect(None, listing("9", 2))
    await api.expect("9")
    assert api.published == [[1], [2]]


async def test_a_rotated_token_is_used_for_the_next_watch(api, tmp_path):
    first = await api.expect(None, listing("5", 1))
    (tmp_path / "token").write_text("new")
    await api.expect("5", events())
    later = await api.expect("5")
    assert [each.headers["Authorization"] for each in (first, later)] == ["Bearer old", "Bearer new"]
