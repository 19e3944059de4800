import asyncio
import hashlib
import io
import json
import os
import random
import sys
import tarfile

import psutil
import pytest

from gateway.core.errors import GatewayError
from gateway.library.conda import install

PLACEHOLDER = "/opt/placeholder"


def package(build):
    index = {"name": "tool", "version": "1", "build": build, "build_number": 0, "subdir": "noarch"}
    index |= {"depends": [], "noarch": "generic"}
    paths = [
        {"_path": "note", "path_type": "hardlink", "file_mode": "text", "prefix_placeholder": PLACEHOLDER},
        {"_path": "bulk", "path_type": "hardlink"},
    ]
    members = {
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}).encode(),
        "note": f"{build} in {PLACEHOLDER}".encode(),
        "bulk": random.Random(0).randbytes(200_000),
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    data = archive.getvalue()
    return data, index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.fixture
def channel(hub):
    """A conda channel is only static files, so the hub's stand-in can serve one."""
    packages = {f"tool-1-{build}.tar.bz2": package(build) for build in ("cpu_0", "vulkan_0")}
    repodata = {"packages": {name: record for name, (_, record) in packages.items()}}
    files = {f"noarch/{name}": data for name, (data, _) in packages.items()}
    hub.add("o/channel", files | {"noarch/repodata.json": json.dumps(repodata).encode()})
    return f"{hub.url}/o/channel/resolve/main"


async def test_the_first_choice_on_offer_is_installed_once(hub, channel, tmp_path, monkeypatch):
    prefix, steps = tmp_path / "env", []
    options = {"fallbacks": [["tool 1.* vulkan*"], ["tool 1.* cpu*"]], "channel": channel}
    await asyncio.gather(*(install(["tool 1.* cuda*"], prefix, steps.append, **options) for _ in range(3)))
    assert (prefix / "note").read_text() == f"vulkan_0 in {prefix}"
    assert steps[0].done == 0 and steps[-1].done == steps[-1].total > 200_000
    assert [name for name in hub.downloads if "tool" in name] == ["noarch/tool-1-vulkan_0.tar.bz2"]

    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/worker/can/start")
        await install(["tool 1.* cuda*"], prefix, **options)
    await install(["tool 1.* cpu*"], prefix, channel=channel)
    assert (prefix / "note").read_text() == f"cpu_0 in {prefix}"


async def test_a_killed_install_leaves_no_prefix(hub, channel, tmp_path):
    prefix = tmp_path / "env"
    hub.stall_on = "noarch/tool-1-cpu_0.tar.bz2"
    attempt = asyncio.create_task(install(["tool 1.* cpu*"], prefix, channel=channel))
    assert await asyncio.to_thread(hub.stalled.wait, 60)
    (worker,) = (c for c in psutil.Process(os.getpid()).children() if "gateway.library.worker" in c.cmdline())
    worker.kill()
    with pytest.raises(GatewayError, match="ended with status -9"):
        await attempt
    assert not prefix.exists()

    hub.stall_on = None
    await install(["tool 1.* cpu*"], prefix, channel=channel)
    assert (prefix / "bulk").stat().st_size == 200_000


async def test_a_version_that_is_not_on_offer_is_named(channel, tmp_path):
    with pytest.raises(GatewayError, match=r"has no tool 2\.\* for this machine"):
        await install(["tool 2.*"], tmp_path / "env", channel=channel)


async def test_a_folder_of_the_users_is_never_replaced(channel, tmp_path):
    mine = tmp_path / "env" / "mine"
    mine.parent.mkdir()
    mine.touch()
    with pytest.raises(GatewayError, match="did not install"):
        await install(["tool"], mine.parent, channel=channel)
    assert mine.exists()
