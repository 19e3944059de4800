"""Which devices there are, what is taken on them, and what follows when that was not enough."""

import random

import pytest
from structlog.testing import capture_logs

from gateway.cli.main import main
from gateway.cli.plan import make_plan
from gateway.node import supervisor
from gateway.placement.estimator import Estimator
from gateway.placement.place import on_gpus
from tests.support.models.hollow import hollow, hollow_model
from tests.support.models.puppet import puppet_model
from tests.support.node import command_of, node, settings_of, until


def small(**changes):
    """It takes about 4,700 MiB."""
    return hollow_model("llama-1b", **{"context": 16384} | changes)


def retries(logs):
    return [each for each in logs if each["event"] in ("load will be tried again", "load failed")]


@pytest.mark.parametrize("other", ["Vulkan0:8100:twin", "Vulkan0:48000:integrated"])
async def test_a_second_listing_or_an_integrated_gpu_adds_no_room(gpus, other):
    gpus(f"CUDA0:8000,{other}")
    async with node({"a": small(), "b": small()}) as running:
        for name in "ab":
            assert list(on_gpus((await running.load(name)).memory)) == ["CUDA0"]
        assert running.loaded() == {"b"} and list(running.devices()) == ["CUDA0", "CPU"]


async def test_a_card_is_one_card_under_any_name(gpus):
    cards = gpus("CUDA0:8000,Vulkan0:8000:twin")
    models = {"a": small(), "b": hollow_model("llama-1b", "--device", "Vulkan0", context=16384)}
    models["c"] = small(env={"PRETEND_GPUS": "ROCm0:8000"})
    with capture_logs() as logs:
        async with node(models) as running:
            for name, theirs in zip("abc", ("CUDA0", "Vulkan0", "ROCm0"), strict=True):
                replica = await running.load(name)
                assert running.loaded() == {name}
                assert replica.memory["CUDA0"] == pytest.approx(cards.taken()[theirs], rel=0.005)
    assert not retries(logs)


@pytest.mark.parametrize("card", ["Vulkan0:16000:integrated", "MTL0:16000"])
async def test_unified_memory_is_one_budget_with_the_hosts(gpus, card):
    gpus(card)
    async with node({"a": small(), "b": small()}, memory={"CPU": "8GiB"}) as running:
        await running.load("a")
        replica = await running.load("b")
        assert running.loaded() == {"b"}
        assert running.devices()["CPU"].reserved == sum(replica.memory.values())


async def test_a_load_that_runs_out_is_tried_again_after_an_eviction(gpus, monkeypatch):
    monkeypatch.setattr(supervisor.Supervisor, "watch_devices", lambda _: until(lambda: True))  # too late
    cards = gpus("CUDA0:12000")
    with capture_logs() as logs:
        async with node({"a": small(), "b": small()}) as running:
            await running.load("a")
            cards.occupy(4000)
            await running.load("b")
            assert running.loaded() == {"b"} and running.model("b").context == 16384
    assert ["out of memory" in each["reason"] for each in retries(logs)] == [True]


async def test_a_default_size_shrinks_when_another_program_takes_the_memory(gpus):
    cards = gpus("CUDA0:8000")
    async with node({"m": hollow_model("llama-1b")}) as running:
        await running.gateway.fleet.described()
        before = running.model("m").context
        cards.occupy(3000)
        replica = await running.load("m")
        assert 40000 < running.model("m").context < before - 40000 and not replica.spilled


@pytest.mark.parametrize("ours", [True, False])
async def test_an_estimate_that_was_too_low_costs_context_only_where_that_is_ours(gpus, monkeypatch, ours):
    measure = Estimator.measure

    async def too_low(*arguments):
        return {name: size * 3 // 4 for name, size in (await measure(*arguments)).items()}

    monkeypatch.setattr(Estimator, "measure", too_low)
    gpus("CUDA0:4400")
    model = hollow_model("llama-1b") if ours else hollow_model("llama-1b", "-ngl", 99, context=16384)
    with capture_logs() as logs:
        async with node({"m": model}) as running:
            answer = await running.ask("m")
            assert answer.status == (200 if ours else 503)
            assert ours or "out of memory" in await answer.text()
    assert len(retries(logs)) == 1


async def test_200_loads_and_evictions_never_run_a_card_out_of_memory(gpus):
    cards, chance = gpus("CUDA0:20000"), random.Random(1)
    models = {
        "windows": hollow_model("gemma3-12b", context=16384),
        "draft": hollow_model("llama-8b", "-md", hollow("llama-1b"), context=8192),
        "experts": hollow_model("gpt-oss-20b"),
        "quantized": hollow_model("gemma3-4b", "-ctk", "q8_0", context=32768, replicas=2),
        "small": small(),
    }
    with capture_logs() as logs:
        async with node(models) as running:
            while sum(each["event"] in ("backend ready", "model evicted") for each in logs) < 200:
                name = chance.choice(sorted(models.keys() - running.loaded()))
                replica = await running.load(name)
                assert on_gpus(replica.memory) == pytest.approx(cards.taken(replica.pid), rel=0.005), (
                    command_of(replica)
                )
    assert not retries(logs)


async def test_backends_on_the_cpu_share_the_cores(monkeypatch):
    monkeypatch.setattr(supervisor, "host_cores", lambda: 8)
    models = {"a": puppet_model(args=[]), "b": puppet_model(args=[], replicas=3), "c": puppet_model()}
    async with node(models) as running:
        assert "--threads" not in command_of(await running.load("a"))
        assert "--threads 2" in command_of(await running.load("b"))
        assert command_of(await running.load("c")).count("--threads") == 1


async def test_others_are_planned_around_a_pinned_model(gpus):
    gpus("CUDA0:12000")
    models = {"pin": small(pinned=True), "m": hollow_model("llama-8b")}
    models["large"] = hollow_model("llama-8b", "-ngl", 99, context=8192)
    _, plan, large = (await make_plan(settings_of(models)))["models"]
    assert plan["fits"] and not large["fits"]
    async with node(models) as running:
        await until(running.loaded)
        await running.load("m")
        assert "beside the pinned models (pin)" in await (await running.ask("large")).text()
        assert running.loaded() == {"pin", "m"} and running.model("m").context == plan["context"]


def test_the_check_of_a_gpu_passes_on_two_cards(gpus, capsys):
    gpus("CUDA0:4000,CUDA1:4000")
    assert main(["check-gpu", str(hollow("gemma3-tiny"))]) == 0
    lines = capsys.readouterr().out.splitlines()
    steps = [line.split()[:2] for line in lines if not line[:1].isdigit()]  # here the log is among them
    assert steps == [["ok", step] for step in ("install", "load", "swap", "split", "split", "resume")]


def test_the_check_of_a_gpu_fails_without_one(capsys):
    assert main(["check-gpu"]) == 1
    assert "no GPU" in capsys.readouterr().out
