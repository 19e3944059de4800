"""What a model gets when its config is silent, and that nothing else sets a backend's flags."""

import pytest

from gateway.placement.ini import keys_for_all_models
from tests.support.models.hybrid import hybrid
from tests.support.models.puppet import puppet, puppet_model
from tests.support.node import command_of, node
from tests.support.pretend import Gpus
from tests.support.served import EMBED, ONE_THREAD

NGRAMS = "--spec-type ngram-simple "


@pytest.mark.parametrize(
    ("given", "present", "absent"),
    [
        ({}, [NGRAMS, "--batch-size 128 "], []),
        ({"speculate": False}, ["--batch-size 128 "], ["--spec-type"]),
        ({"slots": 16}, [NGRAMS, "--batch-size 384 "], []),  # or the drafts of all slots would abort it
        ({"slots": 1}, ["--batch-size 512 "], []),
        ({"args": ["-b", "16"]}, [], ["--spec-type", "--batch-size"]),
        ({"args": ["-ub", "1024"]}, [NGRAMS], ["--batch-size"]),
        ({"args": ["--spec-type", "none"]}, [], [NGRAMS]),
        ({"llama_build": 9222}, [], ["--spec-type", "--batch-size"]),
        ({"source": EMBED, "context": 512, "args": []}, ["--batch-size 512 "], ["--spec-type"]),
    ],
)
async def test_the_flags_that_a_backend_on_the_cpu_gets(fetched, given, present, absent):
    async with node({"m": puppet_model() | given}) as running:
        command = command_of(await running.load("m"))
    assert [each for each in present + absent if each in command] == present


@pytest.mark.parametrize(
    ("given", "cache"),
    [
        ({}, 2 * 1024),
        ({"shared_kv": True}, 2 * 1024),
        ({"args": ["--rope-scale", "4"]}, 2 * 4096),
        ({"args": ["--override-kv", "llama.context_length=int:2048"]}, 2 * 2048),
    ],
)
async def test_no_memory_goes_to_a_context_that_the_model_cannot_use(fetched, given, cache):
    model = {"source": str(puppet("Hello there.", trained_context=1024)), "context": 4096, "slots": 2}
    async with node({"m": model | given}) as running:
        assert f"--ctx-size {cache} " in command_of(await running.load("m"))


async def test_a_gpu_keeps_its_whole_batch(fetched, tmp_path):
    async with node({"m": puppet_model(env=Gpus(tmp_path, "CUDA0:4000").env)}) as running:
        command = command_of(await running.load("m"))
    assert "CUDA0" in command and NGRAMS in command and "--batch-size" not in command


async def test_a_model_drafts_with_its_own_head(fetched):
    model = {"source": str(hybrid("qwen35", mtp=True)), "context": 512, "args": ONE_THREAD}
    async with node({"m": model}) as running:
        body = {"prompt": "Hello", "n_predict": 24, "grammar": 'root ::= "ab"{20}'}
        answer = await (await running.client.post("/completion", json=body)).json()
        assert answer["timings"]["draft_n"] > 0 and ("ab" * 20).startswith(answer["content"])
        assert "draft-mtp" in running.model("m").speculation


async def test_a_head_that_the_engine_cannot_load_is_left_out(fetched, tmp_path):
    server = tmp_path / "llama-server"
    server.write_text(
        f'#!/bin/sh\ncase "$*" in *draft-mtp*) exit 1;; esac\nexec "{fetched[None].server}" "$@"\n'
    )
    server.chmod(0o700)
    model = {"source": str(hybrid("qwen35", mtp=True)), "context": 512, "llama_server": str(server)}
    async with node({"m": model}) as running:
        assert "draft-mtp" not in command_of(await running.load("m"))


async def test_recent_speeds_are_shown(fetched):
    async with node({"m": puppet_model()}) as running:
        await running.client.post("/completion", json={"prompt": "a b " * 40, "n_predict": 20})
        speeds = running.model("m").speeds
    assert speeds.reading > 0 and speeds.writing > 0


async def test_llama_cpps_own_config_file_is_hidden_or_else_refused(fetched, tmp_path, monkeypatch):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\napi-key = secret\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    models = {"hidden": puppet_model(), "seen": puppet_model(env={"XDG_CONFIG_HOME": str(tmp_path)})}
    async with node(models) as running:
        await running.load("hidden")
        assert "takes `api-key` from" in await (await running.ask("seen")).text()


def test_only_keys_for_all_models_count():
    text = "version = 1\r\nngl = 9\r\n; c = 1\r\n[mine]\r\ntemp = 1\r\n[*] ; all\r\n  top-k=3\r\n"
    assert keys_for_all_models(text) == ["ngl", "top-k"]
