"""What holds across the loads of a model: its file, its context, its folder, and who may unload it."""

import asyncio
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from gateway.backend.log import buffers
from gateway.library.answers import ProbeCache
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.node import command_of, node, until


@pytest.mark.parametrize("in_place", [False, True])
async def test_header_plan_and_verdicts_follow_a_replaced_file(tmp_path, in_place):
    file = Path(shutil.copy(puppet(SMALL_TALK), tmp_path / "m.gguf"))
    body = {"prompt": "a", "max_tokens": 2, "grammar": "root ::= <[49160]>"}  # only the first has that token
    async with node({"m": {"source": str(file)}}) as running:
        assert (await running.client.post("/v1/completions", json=body)).status == 200
        await running.client.post("/admin/unload", json={"model": "m"})
        other = shutil.copy(puppet("Hello there!", 2048), file if in_place else tmp_path / "new")
        Path(other).replace(file)
        assert (await running.client.post("/v1/completions", json=body)).status == 422
        assert not (await running.load("m")).restarts
        assert running.model("m").context == running.model("m").card.trained_context == 2048


async def test_a_removed_temporary_folder_is_made_again(monkeypatch):
    model = puppet_model()
    with tempfile.TemporaryDirectory() as parent:
        monkeypatch.setattr(tempfile, "tempdir", f"{parent}/gone")
        async with node({"m": model}) as running:
            assert f"{parent}/gone/" in command_of(await running.load("m"))


@pytest.mark.parametrize(
    ("build", "given", "context", "cache"),
    [
        (None, {}, 2048, "8192 --parallel 4"),
        (9222, {"context": 500, "shared_kv": True}, 512, "500 --parallel 4"),
        (None, {"context": 512}, 512, None),
    ],
)
async def test_the_context_is_known_before_the_load(build, given, context, cache):
    async with node(
        {"m": {"source": str(puppet("Hello there!", 2048))} | given}, llama_build=build
    ) as running:
        (listed,) = (await (await running.client.get("/v1/models")).json())["data"]
        assert (listed["context_length"], listed["loaded"]) == (context, False)
        command = command_of(await running.load("m"))
        learned = (await running.gateway.fleet.resolve("m", None, bool)).widest
        assert learned.n_ctx == context and learned.shared_kv == ("--kv-unified" in command) == bool(cache)
        assert f"--ctx-size {cache or context * 4}" in command


async def test_a_pinned_model_yields_only_to_an_admin():
    keys = [{"name": "ops", "key": "ops", "admin": True}, {"name": "app", "key": "app"}]
    async with node({"m": puppet_model(pinned=True)}, api_keys=keys) as running:

        async def generate(key, **fields):
            body = {"model": "m", "keep_alive": 0, "stream": False} | fields
            answer = await running.client.post("/api/generate", json=body, headers={"x-api-key": key})
            return json.loads(await answer.text())["done_reason"]

        await until(running.loaded)
        assert await generate("app") == "pinned"
        assert await generate("app", prompt="Hi", keep_alive="1s") == "stop"
        assert running.loaded() and running.model("m").expires_in is None
        assert await generate("ops") == "unload" and not running.loaded()


def test_all_buffers_of_a_load_count_and_those_of_a_dry_run_do_not():
    def load(model, *caches):
        sizes = [
            f"MTL0_Mapped model buffer size = {model} MiB",
            *(f"MTL0 KV buffer size = {n} MiB" for n in caches),
        ]
        return ["load_tensors: loading model tensors", *sizes, *["MTL0 compute buffer size = 1.00 MiB"] * 2]

    assert buffers([*load(0, 0), *load(1000, 200, 30), *load(400, 5)]) == {"MTL0": 1637 << 20}


def test_an_answer_in_another_format_is_asked_for_again(tmp_path):
    answers = ProbeCache(tmp_path)
    answers.put("question", "answer")
    assert answers.get("question") == "answer"
    (file,) = tmp_path.iterdir()
    for content in ('{"format": 2, "answer": "answer"}', "[", "[]"):
        file.write_text(content)
        assert answers.get("question") is None


async def test_closing_with_a_model_loaded_leaves_no_task():
    before = asyncio.all_tasks()
    async with node({"m": puppet_model()}) as running:
        await running.load("m")
    await until(lambda: asyncio.all_tasks() <= before, 10)


async def test_any_exception_in_a_load_fails_that_load(monkeypatch):
    monkeypatch.setattr("gateway.promptcache.cache.PromptCache.set_up", lambda *_: 1 / 0)
    async with node({"m": puppet_model()}) as running:
        answer = await running.ask("m")
        assert answer.status == 503 and "failed to load: division by zero" in await answer.text()
