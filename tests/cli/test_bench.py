"""`bench`, its advice, and what `status` and `ollama ps` say of speed. Nothing here judges a time."""

import json
import socket
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import orjson
import pytest

from gateway.cli import bench, status
from gateway.cli.serving import serve
from gateway.config.load import Sources
from gateway.core.model import Card, Kind
from gateway.core.status import EngineStatus, FleetStatus, ModelStatus, ReplicaStatus, Speeds, State
from gateway.dialects.ollama.listings import process
from gateway.placement.advice import speed_advice
from gateway.placement.place import HOST
from tests.support.served import EMBED, ONE_THREAD, Served, chat_model

CARD = Card("llama", Kind.CHAT, 8192, 1, 1, 8 * 10**9, "Q4_K_M", 49 * 10**8, 1)
ON_GPU = ReplicaStatus("m/0", State.READY, memory={"CUDA0": 870, HOST: 130}, all_on_gpu=True, threads=1)
MODEL = ModelStatus("m", kind=Kind.CHAT, loaded=True, card=CARD, replicas=(ON_GPU,), engine="e")
SLOW = EngineStatus("e", advice="run `llama-gateway engine build`")


def placed(**changes):
    return replace(MODEL, replicas=(replace(ON_GPU, **{"all_on_gpu": False, "threads": 8} | changes),))


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(bench, "ROUND_SECONDS", 0.1)


async def measured(capsys, config_file, port, *models, as_json=True):
    sources = Sources(config_file, flags={"port": port}, models=models)
    settings = sources.load()
    assert await bench.run(settings, sources.named(settings), as_json) == 0
    printed = capsys.readouterr().out
    return json.loads(printed) if as_json else printed


async def test_a_running_gateway_is_measured_on_prompts_that_it_has_to_read(fetched, capsys):
    config = {"models": {"chat": chat_model(preload=True)}, "api_keys": ["a-key"]}
    with Served(config, key="a-key") as served:
        pids = served.pids("chat")
        report = await measured(capsys, served.config_file, served.url.rpartition(":")[2])
        assert (report["model"], report["gateway"], served.pids("chat")) == ("chat", served.url, pids)
        assert report["reading"] > 0 and report["writing"] > 0 and report["devices"][HOST] > 0
        assert report["engine"] == served.model("chat")["engine"]


async def test_the_greeting_names_a_slow_engine_and_its_cure(capsys):
    fleet = SimpleNamespace(status=lambda: FleetStatus("node", True, engines=(SLOW, EngineStatus("fast"))))
    await serve._greet(SimpleNamespace(fleet=fleet), "")
    assert capsys.readouterr().out == f"Engine e is slower than it could be: {SLOW.advice}.\n\n"


async def test_with_no_gateway_running_it_starts_its_own(fetched, capsys, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        json.dumps({"models": {"e": {"source": EMBED, "args": ONE_THREAD}}})
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        printed = await measured(capsys, file, closed.getsockname()[1], "e", as_json=False)
    assert "e, Q8_0, on a gateway of its own" in printed and "Reads" in printed and "Writes" not in printed
    assert "\nEngine " in printed and "\nKernels " in printed


@pytest.mark.parametrize(
    ("source", "same"), [("hf:o/r", True), ("hf:o/r:ud-q4_k_m", True), ("hf:o/r:Q8_0", False)]
)
def test_another_quantization_under_the_same_name_is_another_model(tmp_path, source, same):
    (file := tmp_path / "c.yaml").write_text(json.dumps({"models": {"m": {"source": source}}}))
    assert bench._is_same(MODEL, "m", Sources(file).load()) is same


@pytest.mark.parametrize(
    ("model", "engine", "expected"),
    [
        (MODEL, EngineStatus("e"), []),
        (MODEL, SLOW, ["engine build"]),
        (placed(spilled="4 of 32 layers"), None, ["no room for 4 of 32 layers"]),
        (placed(), None, ["`args` keep a part"]),
        (placed(memory={HOST: 1}), None, []),
        (placed(memory={HOST: 1}, threads=2), SLOW, ["engine build", "2 of 8 cores"]),
        (replace(MODEL, card=replace(CARD, quantization="F16", file_bytes=16 * 10**9)), None, ["3.2 times"]),
        (replace(MODEL, card=replace(CARD, quantization="Q8_0", parameters=100, file_bytes=107)), None, []),
    ],
)
def test_advice_names_what_holds_a_model_back_and_nothing_else(model, engine, expected):
    for advice, words in zip(speed_advice(model, engine, 8), expected, strict=True):
        assert words in advice


def test_status_leads_with_a_slow_engine_and_a_refused_change():
    model = replace(
        MODEL, speculation="ngram-simple", speeds=Speeds(45.04), changing=True, change_error="no\x1b"
    )
    fleet = orjson.loads(orjson.dumps(FleetStatus("node", True, (model,), engines=(SLOW,))))
    fleet["models"][0]["cache_note"] = "not saved"
    fleet |= {"config_error": None, "state_error": None, "caller": {"admin": True}}
    top, _, rest = status.render(fleet | {"draining": False, "events": []}).partition("\n\n")
    assert SLOW.advice in top and "A change to m was refused" in top and "\x1b" not in top
    assert "Prompt cache of m: not saved" in top
    assert "trying a change" in rest and "m e ngram-simple 45.0 tok/s -" in " ".join(rest.split())


@pytest.mark.parametrize(("model", "size"), [(MODEL, 870), (placed(), 1000)])
def test_ollama_ps_counts_main_memory_only_where_the_cpu_computes(model, size):
    shown = process(model, datetime.now(UTC), HOST)
    assert (shown["size"], shown["size_vram"]) == (size, 870)
