import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager

import psutil
import pytest

from gateway.checks.sandbox.sandbox import ASKER, Caps, Sandbox, SandboxExceeded
from gateway.core.errors import GatewayError
from tests.support import sandboxed


@asynccontextmanager
async def pool(**caps: float):
    sandbox = Sandbox(Caps(**caps))
    try:
        yield sandbox
    finally:
        await sandbox.close()


async def until(condition) -> None:
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


def has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_worker_is_in_our_session_and_out_of_reach_of_ctrl_c():
    async with pool() as sandbox:
        pid = await sandbox.run(os.getpid)
        assert (os.getpgid(pid), os.getsid(pid)) == (pid, os.getsid(0))


async def test_a_backlog_yields_the_processor_and_leaves_a_started_worker_to_others():
    async def run_as(key, *call):
        ASKER.set(key)
        return await sandbox.run(*call)

    async with pool(quick_seconds=60) as sandbox:
        await run_as("good", abs, -1)
        await until(lambda: len(sandbox._idle) == 2)
        started = {each.pid for each in sandbox._idle}
        slow = [asyncio.create_task(run_as("hostile", time.sleep, 60)) for _ in range(2)]
        await until(lambda: len(sandbox._exits) == 3)
        assert await run_as("good", os.getpid) in started
        assert await run_as("good", os.nice, 0) == os.nice(0)
        for call in slow:
            call.cancel()
        assert max(await asyncio.gather(*(run_as("hostile", os.nice, 0) for _ in range(6)))) > os.nice(0)


async def test_a_worker_has_loaded_the_checks_whatever_its_first_call_was():
    async with pool() as sandbox:
        assert await sandbox.run(eval, "'jsonschema_rs' in __import__('sys').modules")


async def test_one_worker_serves_results_refusals_and_bugs_until_it_is_closed():
    async with pool() as sandbox:
        pid = await sandbox.run(os.getpid)
        assert await sandbox.run(sandboxed.chatter) == "done"
        with pytest.raises(GatewayError) as caught:
            await sandbox.run(sandboxed.refuse)
        assert (caught.value.status, caught.value.details) == (400, {"param": "field"})
        with pytest.raises(RuntimeError, match="ValueError"):
            await sandbox.run(int, "x")
        assert await sandbox.run(os.getpid) == pid != os.getpid()
    assert has_ended(pid)


async def test_the_garbage_of_one_call_is_not_charged_to_later_ones():
    async with pool(memory_bytes=1 << 30) as sandbox:
        pid = await sandbox.run(os.getpid)
        for _ in range(8):
            await sandbox.run(sandboxed.litter, 1 << 28)
        assert await sandbox.run(os.getpid) == pid


@pytest.mark.parametrize(
    ("caps", "call", "reason", "transient"),
    [
        ({}, [sandboxed.crash], "SIGSEGV", False),
        ({}, [bytearray, 3 << 30], "memory", False),
        ({"cpu_seconds": 0.3}, [sandboxed.spin], "CPU time", False),
        ({"wall_seconds": 2}, [time.sleep, 60], "over 2 s", True),
    ],
)
async def test_an_overrun_is_reported_and_the_next_call_is_served(caps, call, reason, transient):
    async with pool(**caps) as sandbox:
        with pytest.raises(SandboxExceeded, match=reason) as caught:
            await sandbox.run(*call)
        assert caught.value.transient is transient
        assert await sandbox.run(abs, -1) == 1


async def test_a_cheap_call_passes_more_slow_ones_than_there_are_workers(tmp_path, monkeypatch):
    late = tmp_path / "python"  # as on a busy machine, starting takes longer than a quick call may
    late.write_text(f'#!/bin/sh\nsleep {Caps().quick_seconds}\nexec "{sys.executable}" "$@"\n')
    late.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(late))
    async with pool(lane_width=1) as sandbox:
        slow = [asyncio.create_task(sandbox.run(time.sleep, 60)) for _ in range(4)]
        await asyncio.sleep(0)
        assert await asyncio.wait_for(sandbox.run(abs, -1), 40) == 1
        assert not any(call.done() for call in slow)
        for call in slow:
            call.cancel()


async def test_one_key_can_fill_neither_the_lane_nor_the_queue():
    async def run_as(key, *call):
        ASKER.set(key)
        return await sandbox.run(*call)

    async with pool(lane_width=1, quick_seconds=60, waiters=3) as sandbox:
        slow = [asyncio.create_task(run_as("hostile", time.sleep, 60)) for _ in range(5)]
        with pytest.raises(GatewayError, match="too many"):
            await slow[-1]
        assert await run_as("good", abs, -1) == 1
        assert not any(call.done() for call in slow[:-1])
        for call in slow:
            call.cancel()


async def test_a_call_that_was_moved_to_the_slow_lane_still_finishes():
    async with pool(lane_width=1, quick_seconds=0.05) as sandbox:
        assert await asyncio.gather(*(sandbox.run(time.sleep, 0.2) for _ in range(3))) == [None] * 3


async def test_a_cancelled_call_ends_its_worker_and_frees_its_place(tmp_path):
    async with pool(lane_width=1) as sandbox:
        call = asyncio.create_task(sandbox.run(sandboxed.spin, tmp_path / "pid"))
        await until((tmp_path / "pid").exists)
        call.cancel()
        await until(lambda: has_ended(int((tmp_path / "pid").read_text())))
        assert await sandbox.run(abs, -1) == 1


async def test_an_idle_worker_ends():
    async with pool(idle_seconds=0.05) as sandbox:
        pid = await sandbox.run(os.getpid)
        await until(lambda: has_ended(pid))
        assert await sandbox.run(os.getpid) != pid


async def test_a_spinning_worker_dies_with_a_killed_parent(tmp_path):
    script = (
        "import asyncio, pathlib, sys\n"
        "from gateway.checks.sandbox.sandbox import Caps, Sandbox\n"
        "from tests.support.sandboxed import spin\n"
        "asyncio.run(Sandbox(Caps(cpu_seconds=60)).run(spin, pathlib.Path(sys.argv[1])))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", script, tmp_path / "pid", env=env)
    await until((tmp_path / "pid").exists)
    parent.kill()
    await parent.wait()
    await until(lambda: has_ended(int((tmp_path / "pid").read_text())))
