import re
from pathlib import Path

import pytest

from gateway.core.errors import GatewayError
from gateway.core.status import EngineStatus
from gateway.library.engines import advice
from gateway.library.engines.gpu import Gpu, detect_gpus, variants_for


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path):
    write(path, "#!/bin/sh\n").chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("gpus", "variants"),
    [
        (set(), ("cpu",)),
        ({Gpu.APPLE}, ("mps", "cpu")),
        ({Gpu.NVIDIA, Gpu.INTEL}, ("cuda", "vulkan", "cpu")),
        ({Gpu.AMD}, ("vulkan", "cpu")),
    ],
)
def test_the_variant_follows_the_gpu(gpus, variants):
    assert variants_for(gpus) == variants


def test_only_gpus_with_a_device_node_count(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    for node, vendor in (("renderD128", "0x1002"), ("renderD129", "0x8086"), ("renderD130", "0x1af4")):
        write(tmp_path / "sys/class/drm" / node / "device/vendor", f"{vendor}\n")
    assert detect_gpus(tmp_path) == set()
    for node in ("nvidiactl", "dri/renderD128", "dri/renderD130"):
        write(tmp_path / "dev" / node)
    assert detect_gpus(tmp_path) == {Gpu.NVIDIA, Gpu.AMD}


@pytest.mark.parametrize("library", ["bin/libllama.so", "lib/libllama.dylib", "lib64/libllama.so.0", None])
async def test_the_library_is_found_from_a_bare_name_through_a_link(store, tmp_path, monkeypatch, library):
    expected = write(tmp_path / "opt" / library) if library else None
    write(tmp_path / "opt/bin/libllama-common.so")
    (tmp_path / "llama-server").symlink_to(program(tmp_path / "opt/bin/llama-server"))
    monkeypatch.setenv("PATH", str(tmp_path))
    engine = await store.engine(Path("llama-server"))
    assert (engine.server, engine.library) == (tmp_path / "llama-server", expected)


async def test_the_identity_changes_with_the_library(store, tmp_path):
    server, library = program(tmp_path / "llama-server"), write(tmp_path / "libllama.so")
    before = await store.engine(server)
    assert await store.engine(server) == before
    library.write_text("rebuilt")
    assert (await store.engine(server)).identity != before.identity


async def test_a_binary_that_cannot_run_is_named(store, tmp_path):
    with pytest.raises(GatewayError, match="no-such-server is not on PATH"):
        await store.engine(Path("no-such-server"))
    for path in (tmp_path, write(tmp_path / "plain")):
        with pytest.raises(GatewayError, match=r"not an executable file.*llama_server:"):
            await store.engine(path)


async def test_conda_forges_build_comes_with_its_library(fetched):
    engine = fetched[9222]
    assert list(engine.server.parent.parent.glob("conda-meta/llama.cpp-9222-*.json"))
    assert engine.library.parent == engine.server.parent.parent / "lib"
    assert b"llama_sampler_init_grammar" in engine.library.read_bytes()


async def test_an_engine_is_asked_for_its_kernels(fetched, store, monkeypatch):
    monkeypatch.setattr(advice, "detect_gpus", frozenset)
    own = await store.engine(fetched[None].server)
    built, old = await advice.assess(own, False), await advice.assess(fetched[9222], False)
    assert (built.name, built.advice) == (str(own.server), None)
    assert ("AVX2" in built.kernels, "AVX2" in old.kernels) == (True, False)
    assert re.search("AVX2.* unused; run `llama-gateway engine build`$", old.advice)
    assert "`llama_build`" in (await advice.assess(fetched[9222], False, 9222)).advice


async def test_an_engine_that_cannot_be_asked_is_only_held_to_the_gpu(store, tmp_path, monkeypatch):
    write(tmp_path / "libllama.so", "no library")
    engine = await store.engine(program(tmp_path / "llama-server"))
    monkeypatch.setattr(advice, "detect_gpus", lambda: {Gpu.AMD})
    assert await advice.assess(engine, True) == EngineStatus(engine.name)
    assert re.search("AMD GPU unused.*install`.*`llama_server`", (await advice.assess(engine, False)).advice)


@pytest.mark.parametrize(
    ("unused", "gpus", "lists_gpu", "toolkit", "cure"),
    [
        (["AVX2"], [], False, False, "build"),
        (["AVX2"], [Gpu.INTEL], False, False, "build"),
        (["AVX2"], [Gpu.AMD], True, False, "install"),
        ([], [Gpu.NVIDIA], False, False, "install"),
        ([], [Gpu.NVIDIA], False, True, "build"),
        (["SVE"], [Gpu.NVIDIA], True, True, None),
    ],
)
def test_the_cure_does_not_cost_the_gpu(unused, gpus, lists_gpu, toolkit, cure):
    said = advice.advise(unused, gpus, lists_gpu, toolkit=toolkit)
    assert (said and re.search(r"engine (\w+)`", said)[1]) == cure
