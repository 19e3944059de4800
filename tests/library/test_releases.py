"""Installing, choosing and removing engines, against a local release site."""

import asyncio
import errno
import json
import platform
import subprocess
import tarfile

import pytest

from gateway.cli import engine as command
from gateway.cli.main import main
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.library.engines import install
from gateway.library.engines.advice import assess
from gateway.library.engines.assets import Machine, candidates
from gateway.library.engines.gpu import Gpu
from gateway.library.store import Store
from tests.library.release_site import GPU, ReleaseSite, server, tar

ARCH = {"x86_64": "x64"}.get(platform.machine(), "arm64")
PLAIN = f"{'macos' if platform.system() == 'Darwin' else 'ubuntu'}-{ARCH}"
KINDS = (
    *("ubuntu-x64", "ubuntu-arm64", "ubuntu-vulkan-x64", "ubuntu-cuda-12.8-x64", "ubuntu-cuda-13.5-x64"),
    *("ubuntu-rocm-10.0-x64", "ubuntu-sycl-fp16-x64", "ubuntu-26.04-s390x", "android-arm64", "macos-arm64"),
)
NVIDIA = {"gpus": frozenset({Gpu.NVIDIA})}


def asset(kind=PLAIN, nightly="b11500"):
    return f"llama-{nightly}-bin-{kind}.tar.gz"


@pytest.fixture
def site(monkeypatch, tmp_path, fetched):
    with ReleaseSite() as site:
        monkeypatch.setenv("REAL_SERVER", str(fetched[None].server))  # which runs the trial's model
        monkeypatch.setenv("LLAMA_GATEWAY_RELEASES_URL", site.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield site
        site.shutdown()


@pytest.fixture
def engines(site):
    return Store().engines


def publish(site, tag="v1.0.0", nightly="b11500"):
    site.publish(tag, nightly, {asset(nightly=nightly): tar({"llama-server": server() + f"# {tag}"})})


def cache_conda(engines, build=9222, text=None):
    """As the released versions left it."""
    prefix = engines.inventory.folder / f"{build}-cpu"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "llama-gateway.json").write_text(json.dumps({"specs": [f"llama.cpp {build}.* cpu*"]}))
    (prefix / "bin/llama-server").write_text(text or server())
    (prefix / "bin/llama-server").chmod(0o755)


@pytest.mark.parametrize(
    ("machine", "kinds"),
    [
        ({}, "x64"),
        ({"architecture": "aarch64"}, "arm64"),
        ({"system": "Darwin", "architecture": "arm64", "glibc": ()}, "macos-arm64"),
        ({"glibc": (2, 31)}, ""),
        (NVIDIA | {"cuda": (13, 5), "cards": (80,)}, "cuda-13.5-x64 cuda-12.8-x64 vulkan-x64 x64"),
        (NVIDIA | {"cuda": (13, 5), "cards": (89, 61)}, "cuda-12.8-x64 vulkan-x64 x64"),
        (NVIDIA | {"cuda": (13, 5), "cards": (70,)}, "cuda-12.8-x64 vulkan-x64 x64"),
        (NVIDIA | {"cuda": (13, 0), "cards": (90,)}, "cuda-12.8-x64 vulkan-x64 x64"),
        (NVIDIA | {"cuda": (12, 4), "cards": (86,)}, "cuda-12.8-x64 vulkan-x64 x64"),
        (NVIDIA | {"cuda": (12, 4), "cards": (75,)}, "vulkan-x64 x64"),
        (NVIDIA | {"cuda": (13, 5), "cards": (86,), "glibc": (2, 35)}, "vulkan-x64 x64"),
        ({"gpus": frozenset({Gpu.AMD}), "rocm": True}, "rocm-10.0-x64 vulkan-x64 x64"),
        ({"gpus": frozenset({Gpu.AMD})}, "vulkan-x64 x64"),
    ],
)
def test_the_archive_suits_the_machine(machine, kinds):
    usual = {"system": "Linux", "architecture": "x86_64", "glibc": (2, 39)}
    found = candidates([*map(asset, KINDS)], Machine(**usual | machine))
    expected = [asset(kind if "macos" in kind else f"ubuntu-{kind}") for kind in kinds.split()]
    assert [each.archives[0] for each in found] == expected


@pytest.mark.parametrize(
    ("cuda", "vulkan", "kind"),
    [
        (server(GPU), server(GPU), "cuda-12.8-x64"),
        (server(), server(GPU), "vulkan-x64"),
        ("#!/bin/sh\nkill -ILL $$", server(), "x64"),
    ],
    ids=["cuda", "vulkan", "cpu"],
)
def test_an_archive_counts_once_it_has_run(site, engines, tmp_path, monkeypatch, cuda, vulkan, kind):
    machine = Machine("Linux", "x86_64", (2, 39), cuda=(12, 8), cards=(86,), **NVIDIA)
    monkeypatch.setattr(install, "_this_machine", lambda: machine)
    servers = {"cuda-12.8-x64": cuda, "vulkan-x64": vulkan, "x64": server()}
    archives = {asset(f"ubuntu-{each}"): tar({"llama-server": text}) for each, text in servers.items()}
    runtime = {f"cudart-{asset('ubuntu-cuda-12.8-x64')}": tar({"libcudart.so.12": ""}, "cudart/")}
    site.publish("v1.0.0", "b11500", archives | runtime)
    install.install_release(tmp_path, lambda step: None, folder=str(engines.inventory.folder), tag="v1.0.0")
    assert [each.name for each in engines.inventory] == [f"v1.0.0-ubuntu-{kind}"]
    assert engines.find(None).server.with_name("libcudart.so.12").exists() == ("cuda" in kind)


async def test_the_default_is_the_pinned_release_and_is_fetched_once(site, engines):
    publish(site)
    steps = []
    assert engines.find(None) is None
    engine, again = await asyncio.gather(engines.get(None, steps.append), engines.get(None, steps.append))
    assert engine.name == f"v1.0.0-{PLAIN}"
    assert any(step.label == asset() and step.done == step.total for step in steps)
    assert site.asked.count(f"/download/b11500/{asset()}") == 1
    site.asked.clear()
    await engines.refresh(None)
    assert engine == again == await engines.get("b11500") == await engines.get("v1.0.0") == engines.find(None)
    assert (site.asked, engines.inventory.follow("chosen")) == ([], None)


async def test_a_real_engine_runs_from_a_releases_layout(fetched, site, engines, tmp_path):
    with tarfile.open(file := tmp_path / asset(), "w:gz", compresslevel=0) as archive:
        archive.add(fetched[None].server.parent, "llama-b11500")
    site.publish("v1.0.0", "b11500", {asset(): file.read_bytes()})
    engine = await engines.get(None)
    assert engine.library.parent == engines.inventory.folder / f"v1.0.0-{PLAIN}"
    assert (await assess(engine, True)).kernels


async def test_a_cache_that_cannot_be_written_still_serves(site, engines, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    cache_conda(engines)
    publish(site)
    monkeypatch.setattr("gateway.library.job.locked", refuse)
    await engines.refresh(None)
    assert (await engines.get(None)).name == "9222-cpu"


async def test_an_archive_that_differs_from_its_digest_is_not_used(site, engines):
    publish(site)
    site.pages[f"/download/b11500/{asset()}"] = tar({"llama-server": server() + "# other"})
    with pytest.raises(GatewayError, match="does not match its published SHA-256"):
        await engines.get("v1.0.0")
    assert not any(each.is_dir() for each in engines.inventory.folder.iterdir())


async def test_without_a_release_conda_forge_is_asked(engines, monkeypatch):
    async def from_conda(specs, *_, **__):
        assert specs == ["llama.cpp 9222.* cpu*"]
        cache_conda(engines)

    monkeypatch.setattr("gateway.library.conda.install", from_conda)
    assert (await engines.get(None)).name == "9222-cpu"


async def test_the_fallback_serves_at_once_and_gives_way_to_a_release(site, engines):
    cache_conda(engines)
    assert ((await engines.get(None)).name, site.asked) == ("9222-cpu", [])
    await engines.refresh(None)
    assert engines.find(None).name == "9222-cpu"
    publish(site)

    async def serve():
        async with asyncio.timeout(60):
            while engines.find(None).name == "9222-cpu":
                await asyncio.sleep(0.05)

    await command.refreshing(Settings(allow_pull=("o/*",)), serve())
    assert (engines.find(None).name, engines.find(9222).name) == (f"v1.0.0-{PLAIN}", "9222-cpu")
    await engines.use("9222-CPU")
    site.asked.clear()
    await engines.refresh(None)
    assert (engines.find(None).name, site.asked) == ("9222-cpu", [])


async def test_latest_follows_the_site_and_leaves_the_default_alone(site, engines):
    publish(site, "v1.1.0", "b11600")
    assert (await engines.get("latest")).name == f"v1.1.0-{PLAIN}"
    publish(site, "v1.2.0", "b11700")
    await engines.refresh("latest")
    assert (engines.find("latest").name, engines.find(None)) == (f"v1.2.0-{PLAIN}", None)


async def test_a_build_that_is_too_old_is_refused(engines):
    cache_conda(engines, 5649, server(help_text="-c, --ctx-size N"))
    for attempt in (engines.get(5649), engines.install(5649), engines.use("5649-cpu")):
        with pytest.raises(GatewayError, match=r"too old.*engine install"):
            await attempt
    assert engines.find(None) is None


async def test_an_engine_is_chosen_by_its_number_and_only_if_it_answers(engines):
    cache_conda(engines)
    cache_conda(engines, 9300, server().replace("exec", "kill -SEGV $$;"))
    assert (await engines.use("9222")).name == "9222-cpu"
    with pytest.raises(GatewayError, match="signal 11"):
        await engines.use("9300")
    assert engines.find(None).name == "9222-cpu"


def link(name, target):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE, target
    return member


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (tar({"llama-server": server(), "../../../escaped": ""}), "not safe"),
        (tar({"llama-server": link("llama-server", "/bin/sh")}), "not safe"),
        (tar({"llama-server": server()})[:-40], "damaged"),
        (b"<html>", "not a tar archive"),
        (tar({"CMakeLists.txt": ""}), "holds no llama-server"),
        (tar({"llama-server": "\x7fELF"}), "does not run on this machine"),
        (tar({"llama-server": server().replace("exec", "kill -SEGV $$;")}), "tiny model.*signal 11"),
    ],
    ids=["path", "link", "cut", "html", "source", "foreign", "crashes"],
)
def test_a_bad_archive_leaves_nothing(engines, tmp_path, content, said):
    (file := tmp_path / "bad.tar.gz").write_bytes(content)
    folder, scratch = engines.inventory.folder, tmp_path / "scratch"
    with pytest.raises(GatewayError, match=said):
        install.install_archive(scratch, lambda step: None, folder=str(folder), location=str(file))
    assert not folder.exists()
    assert not list(tmp_path.rglob("escaped"))


def test_install_use_list_and_remove(site, engines, tmp_path, capsys):
    name, file = f"b11500-{PLAIN}", tmp_path / asset()
    file.write_bytes(tar({"llama-server": server()}))
    assert main(["engine", "install", str(file)]) == 0
    first = engines.find(None)
    site.pages[f"/{asset()}"] = tar({"llama-server": server() + "# other"})
    assert main(["engine", "install", f"{site.url}/{asset()}"]) == 0
    second = engines.find(None)
    assert first.name == name != second.name  # the first is not overwritten
    assert main(["engine", "use", "b11500"]) == 1
    assert "may be any of" in capsys.readouterr().err
    assert main(["engine", "use", name]) == 0
    assert engines.find(None) == engines.find("b11500") == first
    capsys.readouterr()
    assert main(["engine", "list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["engines"]
    assert {each["name"]: each["default"] for each in listed} == {name: True, second.name: False}

    with subprocess.Popen([first.server, "--wait"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as backend:
        backend.stdout.readline()
        assert main(["engine", "remove", name]) == 1
        assert f"in use by process {backend.pid}" in capsys.readouterr().err
    assert [main(["engine", "remove", each]) for each in ("..", "", name, name)] == [1, 1, 0, 1]
    assert (engines.find(None), engines.find("b11500")) == (None, second)


@pytest.mark.parametrize(
    ("model", "status", "said"),
    [
        (
            "args: [--flash-atn, 'on']",
            1,
            "a.args: 9222-cpu has no flag --flash-atn; did you mean --flash-attn?",
        ),
        ("args: [--mlock, -zz]", 1, "has no flag -zz"),
        ("args: [--flash_attn, -x, --mlock]", 0, "ok"),
        ("llama_build: b9", 1, "llama_build: llama.cpp has no release b9"),
        ("llama_build: v1.0.0, args: [--any]", 0, "were not checked: its engine is not installed"),
        ("llama_build: b10", 0, "could not check that `llama_build: b10` exists"),
    ],
)
def test_check_config_asks_the_engine(site, engines, tmp_path, capsys, model, status, said):
    cache_conda(engines)
    publish(site)
    site.pages["/releases/tags/b10"] = b"<html>Sign in to this network"
    (tmp_path / "gateway.yaml").write_text(f"models: {{a: {{source: 'hf:o/r', {model}}}}}")
    assert main(["check-config", str(tmp_path / "gateway.yaml")]) == status
    assert said in "".join(capsys.readouterr())


async def test_conda_forge_says_which_builds_exist(engines):
    assert await asyncio.gather(engines.exists(9222), engines.exists(99999)) == [True, False]
