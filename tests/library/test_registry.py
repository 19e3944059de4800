"""Fetching from Ollama's registry, and from Hugging Face's cache."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.library.models.files import fetch_files
from gateway.library.models.ollama_store import OllamaName, OllamaStore
from gateway.library.models.registry import pull
from gateway.node.library import Library
from tests.library.samples import write_model
from tests.support.services.ollama_registry import Registry, digest_of

CHATTY = "{{ .System }} {{ .Prompt }}"


@pytest.fixture
def registry(monkeypatch):
    with Registry() as registry:
        monkeypatch.setenv("LLAMA_GATEWAY_OLLAMA_REGISTRY", registry.url)
        yield registry


@pytest.fixture
def weights(tmp_path):
    return write_model(tmp_path / "m.gguf", rows=8192)


@pytest.fixture
def fetch(tmp_path):
    """The worker's job, in this process."""

    def fetch(name="m", server=None, templated=False):
        shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
        (tmp_path / "scratch").mkdir()
        own = OllamaStore(tmp_path / "own")
        options = {"folder": own.folder, "server": server, "hollow": False, "templated": templated}
        pull(tmp_path / "scratch", lambda step: None, name=name, **options)
        return own.read(OllamaName.parse(name))

    return fetch


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_dropped_connection_is_taken_up_again(registry, weights, fetch, takes_ranges):
    content, projector = weights.read_bytes(), write_model(weights.with_name("p.gguf"), "clip")
    registry.add("m", model=weights, projector=projector, system="Hi", params={"top_k": 3})
    registry.drop_once, registry.takes_ranges = digest_of(content), takes_ranges
    found = fetch()
    assert (found.weights.read_bytes(), found.projector.read_bytes()) == (content, projector.read_bytes())
    assert (found.system, found.parameters) == ("Hi", {"top_k": 3})
    starts = [start for digest, start in registry.downloads if digest == digest_of(content)]
    assert starts == [0, len(content) // 2 if takes_ranges else 0]


@pytest.mark.parametrize("spoil", [lambda it: it[:-1] + b"!", lambda it: it[:-9]], ids=["changed", "short"])
def test_a_blob_that_does_not_match_its_digest_is_not_kept(registry, weights, fetch, tmp_path, spoil):
    registry.add("m", model=weights)
    content = weights.read_bytes()
    registry.blobs[digest_of(content)] = spoil(content)
    with pytest.raises(GatewayError, match="does not match"):
        fetch()
    assert not list(tmp_path.glob(f"own/blobs/sha256-{digest_of(content)[7:]}*"))
    registry.blobs[digest_of(content)] = content + b"and more than it said"
    assert fetch().weights.read_bytes() == content


@pytest.mark.parametrize(
    "change",
    [{"digest": "sha256:../../../x"}, {"digest": 5}, {"size": -1}, {"size": "9"}, {"mediaType": None}],
)
def test_a_manifest_is_checked_before_it_names_a_file(registry, weights, fetch, tmp_path, change):
    registry.add("m", model=weights)
    ((path, text),) = registry.manifests.items()
    manifest = json.loads(text)
    manifest["layers"][0] |= change
    registry.manifests[path] = json.dumps(manifest).encode()
    with pytest.raises(GatewayError, match="cannot be read"):
        fetch()
    assert (registry.downloads, (tmp_path / "own").exists()) == ([], False)


def test_what_cannot_be_served_is_refused_with_advice_before_its_weights(registry, weights, fetch, fetched):
    unknown = write_model(weights.with_name("u.gguf"), "gptoss")
    merged = write_model(weights.with_name("v.gguf"), tensors=["token_embd.weight", "v.blk.0.attn_q.weight"])
    cases = [
        ({"model": unknown}, r"'gptoss'.*hf\.co/OWNER/REPO"),
        ({"model": merged}, r"vision encoder.*hf\.co"),
        ({"model": weights, "template": CHATTY}, r"no chat template.*hf\.co.*--chat-template-file"),
        ({"model": weights, "config": {"renderer": "qwen3-coder"}}, "no chat template"),
        ({"model": weights, "adapter": "x"}, "--lora"),
        ({"config": {"remote_host": "a cloud"}}, r"no GGUF.*hf\.co"),
    ]
    for layers, advice in cases:
        registry.add("m", **layers)
        with pytest.raises(GatewayError, match=advice):
            fetch(server=fetched[None].server if layers.get("model") == unknown else None)
    assert {digest_of(each.read_bytes()) for each in (unknown, merged, weights)}.isdisjoint(
        dict(registry.downloads)
    )
    registry.add("m", model=weights, template=CHATTY)
    registry.add("base", model=weights, template="{{ .Prompt }}")
    assert fetch(templated=True).weights == fetch("base").weights


async def test_neither_a_pull_nor_an_upload_fills_the_disk(registry, weights, fetch, store, monkeypatch):
    registry.add("m", model=weights)
    monkeypatch.setattr("gateway.library.disk.free_space", lambda folder: 2500 - written(folder))
    with pytest.raises(GatewayError, match="free"):
        fetch()
    assert digest_of(weights.read_bytes()) not in dict(registry.downloads)

    async def endless():
        while True:
            yield bytes(10_000)

    monkeypatch.setattr("gateway.library.disk.free_space", lambda folder: 50_000 - written(folder))
    for size in (0, 10**6):
        with pytest.raises(GatewayError, match="free"):
            await store.receive(digest_of(b""), endless(), size)
    assert written(store.root) == 0


def test_a_copy_that_cannot_hard_link_lasts_as_long_as_ollamas_weights(
    registry, fetch, store, tmp_path, monkeypatch
):
    def refuse(*paths):
        raise PermissionError

    registry.add("m", model=write_model(tmp_path / "big.gguf", rows=2**16), system="Mine.")
    theirs = fetch().weights
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "own"))
    monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    monkeypatch.setattr("gateway.library.models.ollama_store.MAX_TEXT", 5000)
    copy = store.snapshot("ollama:m")
    for other in [each for each in theirs.parent.iterdir() if each != theirs]:
        other.unlink()
    assert store.modelfile(copy).system == "Mine." and store.cached(copy).samefile(theirs)
    assert store.cached(theirs.name.replace("-", ":")) is None  # so that an upload of it is really made
    theirs.unlink()
    with pytest.raises(GatewayError, match="a copy whose files have left"):
        asyncio.run(store.fetch(copy))


def written(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.partial"))


def test_a_header_is_read_under_a_cap_on_memory():
    code = "from gateway.library.models.vetting import capped\nwith capped(): bytes(2**31)"
    assert (
        "MemoryError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@settings(derandomize=True, deadline=None)
@given(st.text("ab./:-_\\\n\0", max_size=12))
def test_no_name_leads_out_of_a_store(text):
    try:
        name = OllamaName.parse(text)
    except GatewayError:
        return
    assert OllamaName.parse(str(name)) == name
    assert all(part and part[0] != "." and not {*part} & {*"/\\\n\0"} for part in name)


@pytest.mark.parametrize("offline", [False, True])
async def test_a_file_in_hugging_faces_cache_is_used_and_never_removed(
    hub, store, weights, tmp_path, monkeypatch, offline
):
    hub.add("Owner/Repo", {"m-Q8_0.gguf": weights})
    hub.repositories["owner/repo"] = hub.repositories["Owner/Repo"]
    code = "import huggingface_hub as hub; print(hub.hf_hub_download('Owner/Repo', 'm-Q8_0.gguf'))"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    hub.downloads.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))
    file, _ = await fetch_files(store, ModelSettings(source="hf:owner/repo"), None)
    assert file.samefile(theirs) and hub.downloads == []
    assert await Library(store, Settings(state="off")).remove("hf:owner/repo") < 2000
    assert store.cached("hf:owner/repo") is None
    assert tmp_path.joinpath(theirs).read_bytes() == weights.read_bytes()
