from pathlib import Path

import pytest

from gateway.core.errors import GatewayError
from gateway.store.engines.gpu import Gpu, detect_gpus, variants_for
from gateway.store.store import Store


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


@pytest.mark.parametrize("build", [9222, 5649])
async def test_an_installed_build_comes_with_its_library(build):
    engine = await Store().engine(build)
    assert list(engine.server.parent.parent.glob(f"conda-meta/llama.cpp-{build}-*.json"))
    assert engine.library.parent == engine.server.parent.parent / "lib"
    assert b"llama_sampler_init_grammar" in engine.library.read_bytes()
