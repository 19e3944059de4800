import asyncio
import json
import os
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from gateway.config.models import ModelSettings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Progress
from gateway.library.lock import locked
from gateway.library.models.download import download
from gateway.library.models.files import fetch_files
from gateway.library.models.header import read_card
from gateway.library.models.hub import Revision
from gateway.library.store import Store
from tests.library.samples import llama_checkpoint, write_model
from tests.support.models.puppet import puppet_model
from tests.support.served import Served

FETCH = """
import asyncio, pathlib, sys
from gateway.library import bars, store
from gateway.library.models import header
path = asyncio.run(store.Store(pathlib.Path(sys.argv[1])).fetch("hf:o/r"))
header.read_card(path)
print(path, *{"numpy", "gguf", "huggingface_hub", "rattler"} & set(sys.modules))
"""


@pytest.fixture
def model(tmp_path, hub):
    path = write_model(tmp_path / "m-Q4_K_M.gguf", rows=8192)
    hub.add("o/r", {path.name: path, "mmproj-F16.gguf": write_model(tmp_path / "p.gguf", "clip")})
    return path


def fetch_elsewhere(store):
    return asyncio.create_subprocess_exec(sys.executable, "-c", FETCH, store.root, stdout=PIPE)


def workers_of(pid):
    children = [child for child in psutil.Process(pid).children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "gateway.library.worker" in child.cmdline()]


async def test_a_model_and_its_projector_are_fetched_once(hub, store, model, monkeypatch):
    steps = []
    assert store.cached("hf:o/r") is None
    path = await store.fetch("hf:o/r", steps.append)
    size = model.stat().st_size
    assert path.read_bytes() == model.read_bytes()
    assert (steps[0].done, steps[-1]) == (0, Progress("o/r/m-Q4_K_M.gguf", size, size))
    assert store.cached("hf:o/r", projector=True) is None
    assert (await store.fetch("hf:o/r", projector=True)).name == "mmproj-F16.gguf"
    assert await store.fetch("hf:o/r:q4_k_m") == path
    assert hub.downloads == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]

    hub.requests.clear()
    monkeypatch.setattr(sys, "executable", "/no/worker/can/start")
    assert await Store(store.root).fetch("hf:O/R") == store.cached("hf:o/r:Q4_K_M") == path
    assert hub.requests == []


async def test_a_repositorys_projector_comes_along_once_it_is_wanted(hub, store, model, monkeypatch):
    blind, seeing = ModelSettings(source="hf:o/r", args=["--no-mmproj"]), ModelSettings(source="hf:o/r")
    file, projector = await fetch_files(store, blind, None)
    assert (projector, hub.downloads) == (None, [model.name])
    planning = Store(scratch=store.root / "scratch")
    planning._home = store._home
    assert (await fetch_files(planning, seeing, None), hub.headers) == ((file, None), [])
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert await fetch_files(store, seeing, None) == (file, None)
    assert await fetch_files(store, seeing, None) == (file, file.with_name("mmproj-F16.gguf"))
    assert hub.downloads == [model.name, "mmproj-F16.gguf"]
    hub.requests.clear()
    assert (await fetch_files(store, seeing, None))[1] and await fetch_files(store, blind, None) == (
        file,
        None,
    )
    assert hub.requests == []


@pytest.mark.parametrize("build", [None, 9222])
async def test_an_architecture_that_the_engine_lacks_is_refused_before_its_weights(
    hub, store, model, fetched, build
):
    engine = fetched[build]
    hub.add("o/new", {"m.gguf": write_model(model.with_name("new.gguf"), "unheard-of")})
    with pytest.raises(GatewayError, match=r"'unheard-of'.*engine install latest.*engine build.*llama_build"):
        await fetch_files(store, ModelSettings(source="hf:o/new"), None, engine)
    assert (hub.headers, hub.downloads, store.cached("hf:o/new")) == (["m.gguf"], [], None)
    file, _ = await fetch_files(store, ModelSettings(source="hf:o/r"), None, engine)
    assert file.read_bytes() == model.read_bytes()


def test_ollamas_pull_refuses_such_an_architecture_too(hub, model, fetched, tmp_path):
    hub.add("o/new", {"m.gguf": write_model(model.with_name("new.gguf"), "unheard-of")})
    config = {
        "llama_server": str(fetched[None].server),
        "allow_pull": ["o/*"],
        "models": {"m": puppet_model()},
    }
    with Served(config, {"XDG_CACHE_HOME": str(tmp_path)}) as served:
        assert "engine install latest" in served.post("/api/pull", {"model": "hf.co/o/new"}).text
    assert hub.downloads == []


async def test_a_split_model_comes_whole_and_a_lost_shard_is_fetched_again(hub, store, tmp_path):
    write_model(tmp_path / "m-Q8_0.gguf", tensors=["a", "b"], per_shard=1)
    hub.add("o/r", {f"Q8_0/{shard.name}": shard for shard in tmp_path.glob("*.gguf")})
    first = await store.fetch("hf:o/r:Q8_0")
    os.truncate(first.with_name("m-Q8_0-00002-of-00002.gguf"), 10)
    assert store.cached("hf:o/r:Q8_0") is None
    assert read_card(await store.fetch("hf:o/r:Q8_0")).parameters == 256
    assert [name.split("-")[2] for name in hub.downloads] == ["00001", "00002", "00002"]


async def test_tasks_and_processes_share_one_download_and_import_nothing_heavy(hub, store, model):
    other = await fetch_elsewhere(store)
    *paths, (printed, _) = await asyncio.gather(
        *(store.fetch("hf:o/r") for _ in range(4)), other.communicate()
    )
    assert {str(path) for path in paths} == {printed.decode().splitlines()[-1]}
    assert hub.downloads == [model.name]


async def test_killing_the_gateway_ends_the_download_and_leaves_no_model(hub, store, model):
    hub.stall_on = model.name
    gateway = await fetch_elsewhere(store)
    assert await asyncio.to_thread(hub.stalled.wait, 60)
    assert len(workers_of(gateway.pid)) == 1
    gateway.kill()
    await gateway.wait()
    # The hub still stalls, so the lock comes free only if the worker has left by itself.
    async with asyncio.timeout(30), locked(store.root / "v1/models/o/r/.lock"):
        assert store.cached("hf:o/r") is None
        assert not list(store.root.rglob("*.gguf"))

    hub.stall_on = None
    assert (await store.fetch("hf:o/r")).read_bytes() == model.read_bytes()
    assert not list(store.root.rglob(".partial"))


async def test_cancelling_ends_the_worker_and_a_waiter_takes_over(hub, store, model):
    hub.stall_on = model.name
    first = asyncio.create_task(store.fetch("hf:o/r"))
    assert await asyncio.to_thread(hub.stalled.wait, 60)
    second = asyncio.create_task(store.fetch("hf:o/r"))
    (worker,) = workers_of(os.getpid())
    hub.stall_on = None
    first.cancel()
    await asyncio.wait([first])
    assert first.cancelled() and not worker.is_running()
    assert (await second).read_bytes() == model.read_bytes()


async def test_a_conversion_killed_half_way_leaves_no_model(hub, store):
    hub.add("o/r", llama_checkpoint(layers=48, width=512))

    def kill_converter(step):
        if step.label.endswith("to GGUF") and step.done < step.total:
            for worker in workers_of(os.getpid()):
                worker.kill()

    with pytest.raises(GatewayError, match="ended with status -9"):
        await store.fetch("hf:o/r", kill_converter)
    assert store.cached("hf:o/r") is None
    assert [path.name for path in store.root.rglob("*") if path.is_file()] == [".lock"]
    assert read_card(await store.fetch("hf:o/r")).parameters == 48 * 512 * 512 + 6 * 512


@pytest.mark.parametrize(
    ("source", "projector", "message"),
    [
        ("hf:o/absent", False, "no repository o/absent"),
        ("hf:o/gated", False, "gated.*HF_TOKEN"),
        ("hf:o/cut", False, "damaged"),
        ("hf:o/r:m-Q4_K_M.gguf", True, "not a projector"),
        ("/no/such/model.gguf", False, "is not a file"),
    ],
)
async def test_a_failure_names_its_cause_and_caches_nothing(hub, store, model, source, projector, message):
    hub.add("o/gated", {"m.gguf": model}, gated=True)
    hub.add("o/cut", {"m.gguf": model.read_bytes()[:-1]})
    with pytest.raises(GatewayError, match=message) as caught:
        await store.fetch(source, projector=projector)
    assert caught.value.code is Code.MODEL_UNAVAILABLE
    assert store.cached(source, projector=projector) is None


async def test_an_unreachable_hub_is_named(hub, store):
    hub.__exit__()
    with pytest.raises(GatewayError, match=f"Cannot download o/r from {hub.url}"):
        await store.fetch("hf:o/r")


async def test_a_cache_that_cannot_be_written_is_named(store):
    store.root.touch()
    with pytest.raises(GatewayError, match="XDG_CACHE_HOME"):
        await store.fetch("hf:o/r")


async def test_a_local_file_is_used_where_it_lies(store, model):
    assert await store.fetch(str(model)) == store.cached(str(model)) == model
    assert not store.root.exists()


async def test_layout_v1_stays_readable_without_the_network(hub, store):
    folder = store.root / "v1/models/owner/repo"
    for name in ("refs", "abc"):
        (folder / name).mkdir(parents=True)
    (folder / "abc/m.gguf").write_bytes(b"GGUF")
    ref = {"source": "hf:Owner/Repo:Q8_0", "files": [{"path": "abc/m.gguf", "bytes": 4}]}
    (folder / "refs/model-fddc27701d571b88.json").write_text(json.dumps(ref))
    assert store.cached("hf:Owner/Repo:Q8_0") == folder / "abc/m.gguf"
    settings = ModelSettings(source="hf:Owner/Repo:Q8_0")
    assert (await fetch_files(store, settings, None), hub.requests) == ((folder / "abc/m.gguf", None), [])


def test_the_default_root_honours_an_absolute_xdg_cache_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store().root == tmp_path / "llama-gateway"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert Store().root.is_relative_to(Path.home())


def test_a_model_larger_than_the_disk_is_refused_before_the_download(monkeypatch, tmp_path):
    monkeypatch.setattr(Revision, "latest", lambda name: Revision(name, "abc", {"m.gguf": 1 << 60}))
    monkeypatch.delattr(Revision, "download")
    with pytest.raises(GatewayError, match=r"needs 1073741824\.0 GiB.*XDG_CACHE_HOME"):
        download(tmp_path, print, models=str(tmp_path), source="hf:o/r", projector=False)
