"""Models of real shapes on pretend GPUs: the context that they get, where they go, and the sums."""

import asyncio
import json

import pytest

from gateway.cli.main import main
from gateway.cli.plan import make_plan, render
from gateway.placement.place import on_gpus
from tests.support.models.hollow import hollow, hollow_model
from tests.support.node import command_of, node, settings_of
from tests.support.pretend import MIB, server
from tests.support.services.hub import Hub

GIB = 2**30


async def planned(models, **config):
    return {each["name"]: each for each in (await make_plan(settings_of(models, **config)))["models"]}


async def load_as_planned(cards, models, running, name="m", after=None):
    """The replica, once the plan and the status have been held to the ledger."""
    plan = (await planned(models))[name]
    if after:
        await running.load(after)
    replica = await running.load(name)
    ledger = cards.taken(replica.pid)
    assert plan["fits"] and plan["context"] == running.model(name).context
    assert on_gpus(plan["memory"]) == pytest.approx(ledger, rel=0.03)
    assert on_gpus(replica.memory) == pytest.approx(ledger, rel=0.005)
    return replica


# The last column is what `llama-server -m MODEL` of build 9222 chooses on the same card.
@pytest.mark.parametrize(
    ("shape", "mebibytes", "bare"),
    [
        ("gemma3-27b", 24000, 78848),
        ("qwen3-30b-a3b", 24000, 67072),
        ("gpt-oss-20b", 16000, 131072),
        ("llama-8b", 12000, 52992),
        ("gemma3-12b", 12000, 44800),
    ],
)
async def test_a_lone_model_gets_a_bare_servers_context_and_serves_four(gpus, shape, mebibytes, bare):
    cards, models = gpus(f"CUDA0:{mebibytes}"), {"m": hollow_model(shape, real_vocabulary=True)}
    async with node(models) as running:
        (listed,) = (await (await running.client.get("/v1/models")).json())["data"]
        assert not running.loaded()
        replica = await load_as_planned(cards, models, running)
        assert listed["context_length"] == running.model("m").context >= 0.9 * bare
        assert not replica.spilled
        body = {"prompt": "a", "max_tokens": 8000, "stream": True, "temperature": 0, "logit_bias": [[1, 100]]}
        streams = await asyncio.gather(*(running.client.post("/v1/completions", json=body) for _ in range(4)))
        for stream in streams:
            assert b'"text":"ab"' in await stream.content.readline()
        assert running.model("m").busy == 4


async def test_a_mixture_that_is_too_large_spills_experts_after_idle_models_have_left(gpus):
    cards = gpus("CUDA0:16000")
    models = {
        "idle": hollow_model("llama-1b", context=4096),
        "m": hollow_model("qwen3-30b-a3b", real_vocabulary=True),
    }
    async with node(models) as running:
        replica = await load_as_planned(cards, models, running, after="idle")
        assert running.loaded() == {"m"}
        assert replica.spilled.startswith("the experts of") and "--n-gpu-layers 999" in command_of(replica)
        assert replica.memory["CUDA0"] > 14500 * MIB and replica.memory["CPU"] > GIB
        answer = await running.client.post(
            "/v1/completions", json={"model": "m", "prompt": "a", "max_tokens": 1}
        )
        assert answer.status == 200


async def test_all_layers_still_split_over_cards(gpus):
    cards = gpus("CUDA0:24000,CUDA1:24000")
    models = {"m": hollow_model("llama-70b", "-ngl", 99, real_vocabulary=True)}
    async with node(models) as running:
        replica = await load_as_planned(cards, models, running)
        assert min(replica.memory["CUDA0"], replica.memory["CUDA1"]) > 22000 * MIB and not replica.spilled
        assert running.model("m").context > 20000


@pytest.mark.parametrize(
    ("cards", "shape", "args", "settings"),
    [
        ("CUDA0:12000,CUDA1:8000", "llama-8b", ["-md", "DRAFT", "-ctkd", "q8_0"], {"context": 8192}),
        ("CUDA0:12000", "gemma3-12b", ["-md", "DRAFT", "-ctk", "q8_0", "-ctv", "q8_0"], {}),
        ("CUDA0:8000", "gpt-oss-20b", ["--cpu-moe"], {}),
        ("CUDA0:16000", "gpt-oss-20b", ["--n-cpu-moe", 9, "-ot", r"blk\.20\.attn=CPU"], {"context": 1024}),
        ("CUDA0:24000,CUDA1:24000", "llama-8b", ["--tensor-split", "3,1"], {"context": 1024}),
    ],
    ids=["draft", "draft-and-windows", "cpu-moe", "override", "tensor-split"],
)
async def test_the_users_flags_are_planned_as_given(gpus, cards, shape, args, settings):
    cards = gpus(cards)
    args = [hollow("llama-1b") if arg == "DRAFT" else arg for arg in args]
    models = {"m": hollow_model(shape, *args, **settings)}
    async with node(models) as running:
        replica = await load_as_planned(cards, models, running)
        assert not replica.spilled and len(on_gpus(replica.memory)) == 1 + ("--tensor-split" in args)
        assert ("--kv-unified" in command_of(replica)) == ("context" not in settings)


async def test_a_dense_model_spills_layers_and_one_that_may_not_is_told_what_to_change(gpus):
    gpus("CUDA0:4000")
    report = await make_plan(
        settings_of(
            {"free": hollow_model("llama-8b"), "bound": hollow_model("llama-8b", "-ngl", 99, context=4096)}
        )
    )
    free, bound = report["models"]
    assert free["fits"] and free["spilled"].endswith("of 32 layers") and free["memory"]["CUDA0"] > 3300 * MIB
    assert free["problem"].endswith("spills to the CPU, which is slower. Use a smaller quantization")
    assert not bound["fits"] and "only 3.9 GiB on CUDA0. Lower `context`" in bound["problem"]
    assert "spilled to the CPU" in render(report) and "take the offload flags out" in render(report)


async def test_the_plan_shows_each_replica_and_says_what_falls_short(gpus):
    gpus("CUDA0:6000,CUDA1:6000")
    models = {"m": hollow_model("llama-1b", context=16384, replicas=3), "far": {"source": "hf:o/absent"}}
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        report = await make_plan(settings_of(models))
    assert [list(on_gpus(each)) for each in report["models"][0]["placements"]] == [["CUDA0"], ["CUDA1"]]
    _, own, far, *rest = render(report).splitlines()
    assert "; CUDA1" in own and far.split()[:2] == ["far", "unknown"]
    assert any(line.startswith("model 'm' has room for 2 of its 3 replicas. Lower") for line in rest)


async def test_models_that_can_be_resident_together_are(gpus):
    gpus("CUDA0:24000")
    models = {
        "a": hollow_model("llama-8b"),
        "b": hollow_model("gemma3-4b"),
        "big": hollow_model("qwen3-30b-a3b"),
    }
    report = await make_plan(settings_of(models))
    assert ("a", "b") in report["together"]
    assert all(model["context"] >= 32768 for model in report["models"][:2])  # as in release 0.1
    async with node(models) as running:
        for name in "ab":
            await running.load(name)
        assert running.loaded() == {"a", "b"}


async def test_a_lone_model_takes_a_second_card_only_for_much_more_context(gpus):
    gpus("CUDA0:12000,CUDA1:12000")
    for shape, count in (("llama-8b", 2), ("gemma3-4b", 1)):
        plan = (await planned({"m": hollow_model(shape)}))["m"]
        assert (plan["context"], len(on_gpus(plan["memory"]))) == (131072, count)


@pytest.mark.parametrize("args", [[], ["-ctk", "q8_0", "-ctv", "q4_0", "-fa", "on"]])
async def test_without_an_estimator_the_header_is_honest(gpus, tmp_path, args):
    cards, wrapper = gpus("CUDA0:24000"), tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec "{server()}" "$@"\n')
    wrapper.chmod(0o755)
    models = {"m": hollow_model("gemma3-12b", *args, context=32768, llama_server=wrapper)}
    async with node(models) as running:
        await load_as_planned(cards, models, running)


def test_the_plan_of_a_hub_source_fetches_only_its_header(gpus, tmp_path, monkeypatch, capsys):
    gpus("CUDA0:12000")
    config = tmp_path / "gateway.yaml"
    models = {"far": {"source": "hf:o/r:Q4_0"}, "near": {"source": str(hollow("llama-8b"))}}
    config.write_text(json.dumps({"llama_server": str(server()), "max_loaded": 1, "models": models}))
    with Hub() as hub:
        hub.add_start_of("o/r", "m-Q4_0.gguf", hollow("llama-8b"), 2 * MIB)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        assert main(["plan", "--json", "--config", str(config)]) == 0
    far, near = json.loads(capsys.readouterr().out)["models"]
    assert far == near | {"name": "far"} and far["fits"] and far["slots"] == 4
    assert not list(tmp_path.glob("cache/**/*.gguf"))
