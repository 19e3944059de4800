"""`import` from files. Nothing that is imported here is served, so no address in it is contacted."""

import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.cli.importing import FILES
from gateway.cli.importing.draft import Draft, Foreign
from gateway.cli.main import main
from gateway.config.load import ConfigError, parse_yaml
from gateway.config.settings import Settings

SAMPLES = Path(__file__).parent / "samples"
NOWHERE = {"api": "openai", "urls": ["http://127.0.0.1:9/v1"]}


@pytest.fixture
def imported(fetched, tmp_path, capsys, monkeypatch):
    """A file's new config, which has passed `check-config`, and its comments as one line."""
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "HOSTED_VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MODELS", "/srv")
    monkeypatch.setenv("SECOND", "http://127.0.0.1:19/v1")
    for name in ("ALICE", "BOX", "HF_TOKEN"):
        monkeypatch.setenv(name, "hidden-secret")

    def importing(tool, file):
        assert main(["import", tool, str(file)]) == 0
        (new := tmp_path / "new.yaml").write_text(text := capsys.readouterr().out)
        assert main(["check-config", str(new)]) == 0 and "hidden-secret" not in text
        return yaml.safe_load(text), " ".join(re.findall(r"^ *# +(.*)", text, re.M))

    return importing


def test_llama_swap(imported):
    config, comments = imported("llama-swap", SAMPLES / "llama-swap.yaml")
    assert config.pop("models") == {
        "coder": {
            "source": "/srv/my coder.gguf",
            "context": 16384,
            "slots": 2,
            "args": ["-ngl", "99", "-fa", "on"],
            "env": {"CUDA_VISIBLE_DEVICES": "1"},
            "keep_alive": -1,
            "overrides": {"temperature": 0.2},
            "aliases": ["gpt-4o", "Embed"],
            "preload": True,
        },
        "coder:wild": {"base": "coder", "overrides": {"temperature": 1.5}},
        "boxed": {
            "source": "/srv/gguf/a.gguf",
            "mmproj": "/srv/gguf/eyes.gguf",
            "context": 4096,
            "shared_kv": True,
            "keep_alive": 60,
        },
        "search": {"source": "hf:some/embedder:e.gguf", "kind": "embedding", "context": 8192, "pinned": True},
        "vllm": NOWHERE | {"remote_model": "big"},
        "box/small": {
            "api": "openai",
            "urls": ["http://127.0.0.1:9/api/v1"],
            "remote_model": "small",
            "aliases": ["small"],
            "api_key_env": "BOX",
        },
    }
    assert config == {
        "api_keys": [{"key": "plain-secret"}, {"key_env": "ALICE"}],
        "model_defaults": {"keep_alive": 600},
        "timeouts": {"load": 300},
        "log_level": "warning",
        "max_loaded": 2,
    }
    lost = "startPort --api-key --no-such-flag HF_TOKEN description filters.stripParams overrides.provider"
    assert [each for each in f"{lost} docker speech gone /opt/none".split() if each not in comments] == []


def test_litellm(imported):
    config, comments = imported("litellm", SAMPLES / "litellm.yaml")
    assert config["api_keys"] == [{"name": "master", "admin": True, "key_env": "MASTER"}]
    assert config["models"] == {
        "large": {
            "api": "openai",
            "urls": ["http://127.0.0.1:9/v1", "http://127.0.0.1:19/v1"],
            "remote_model": "Qwen/Qwen3",
            "defaults": {"temperature": 0.3},
            "fallback": ["large-deployment-2", "small"],
            "aliases": ["gpt-4"],
        },
        "large-deployment-2": {
            "api": "openai",
            "urls": ["https://api.openai.com/v1"],
            "remote_model": "gpt-4o",
            "api_key_env": "OPENAI_API_KEY",
        },
        "search": NOWHERE
        | {"remote_model": "embedder", "api_key_env": "BOX", "kind": "embedding", "context": 512, "slots": 3},
        "small": {"api": "openai", "urls": ["http://127.0.0.1:9/v1"], "remote_model": "llama3.2:1b"},
        "hosted": {
            "api": "openai",
            "urls": ["https://openai-one.example/openai/v1"],
            "remote_model": "one",
            "api_key_env": "AZURE_API_KEY",
        },
    }
    lost = "litellm_params.rpm bedrock nameless wildcard drop_params redis_password circle virtual"
    assert [each for each in lost.split() if each not in comments] == []


def test_a_flag_of_a_draft_that_the_engine_lacks_is_dropped(imported, tmp_path):
    (file := tmp_path / "swap.yaml").write_text(
        "models: {a: {cmd: llama-server -hf a/b --gone-draft 1 -ngl 9}}"
    )
    config, comments = imported("llama-swap", file)
    assert config["models"]["a"]["args"] == ["-ngl", "9"] and "--gone-draft" in comments


def test_a_base_without_a_path_gets_a_comment(imported, tmp_path):
    model = {"model_name": "a", "litellm_params": {"model": "openai/a", "api_base": "http://127.0.0.1:9/"}}
    (file := tmp_path / "proxy.yaml").write_text(yaml.safe_dump({"model_list": [model]}))
    assert "called under /v1" in imported("litellm", file)[1]


def test_a_program_that_is_here_is_kept_and_not_run(tmp_path, capsys):
    (program := tmp_path / "llama-server").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    (file := tmp_path / "swap.yaml").write_text("models: {a: {cmd: ./llama-server -m a.gguf --own-flag}}")
    assert main(["import", "llama-swap", str(file)]) == 0
    model = {"source": str(tmp_path / "a.gguf"), "llama_server": str(program), "args": ["--own-flag"]}
    assert yaml.safe_load(capsys.readouterr().out)["models"] == {"a": model}
    assert not (tmp_path / "ran").exists()


DOUBLING = {"m0": "x" * 999} | {f"m{n + 1}": f"${{m{n}}}${{m{n}}}" for n in range(30)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"macros": DOUBLING, "models": {"a": {"cmd": "${m30}"}}}, "expands to too much"),
        ({"macros": {"a": "${b}", "b": "${a}"}, "models": {"a": {"cmd": "${a}"}}}, "holds itself"),
        ({"models": {"a": {"cmd": ["llama-server"]}}}, "'models.a.cmd' must be text"),
        ({"apiKeys": ["two words"], "peers": {}}, "cannot import the keys"),
        ({"apiKeys": ["sk-${env.A}"], "peers": {}}, "cannot import the keys"),
        ({"model_list": []}, "run `llama-gateway import litellm"),
    ],
)
def test_a_faulty_file_prints_no_config(tmp_path, capsys, config, message):
    (file := tmp_path / "swap.yaml").write_text(json.dumps(config))
    assert main(["import", "llama-swap", str(file)]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_a_command_that_macros_make_huge_is_left_out():
    config = {"macros": DOUBLING, "models": {"a": {"cmd": "llama-server -m ${m11}"}}}
    FILES["llama-swap"](Foreign(config, Path("file")), {}, draft := Draft())
    assert not draft.models and "its command has over" in draft.render()


@pytest.mark.parametrize("tool", FILES)
def test_check_config_points_a_foreign_file_to_import(capsys, tool):
    assert main(["check-config", str(file := SAMPLES / f"{tool}.yaml")]) == 1
    assert f"`llama-gateway import {tool} {file}`" in capsys.readouterr().err


def test_ollamas_store_is_pointed_to_import(tmp_path, capsys):
    for part in ("blobs", "manifests"):
        (tmp_path / "models" / part).mkdir(parents=True)
    file = tmp_path / "gateway.yaml"
    for text, path, status in (
        ("", tmp_path, 1),
        ("models_dir: models/blobs", file, 1),
        ("models_dir: models\nmodels: {a: {source: 'hf:a/b'}}", file, 0),
    ):
        file.write_text(text)
        assert main(["check-config", str(path)]) == status
        assert f"`llama-gateway import ollama {tmp_path}/models`" in capsys.readouterr().err


TEXT = st.text("a1 #:-'\"\\\n\r\x85\u2028\x1b&*!|é{}$", max_size=12)


@given(name=TEXT, text=TEXT)
@example(name="a\nhost: b", text="a\n\n# b")
@example(name="on", text="\u2028host: b")
@settings(max_examples=150, derandomize=True, deadline=None)
def test_foreign_text_stays_text(name, text):
    params = {"model": "openai/a", "api_base": "http://127.0.0.1:9", "stop": f"x{text}", f"x{text}": 1}
    command = {"cmd": f"llama-server -hf a/b {text}", "aliases": [text], f"x{text}": 1}
    for tool, foreign in (
        ("litellm", {"model_list": [{"model_name": name, "litellm_params": params}]}),
        ("llama-swap", {"models": {name: command}}),
    ):
        FILES[tool](Foreign(foreign | {f"x{name}": 1}, Path("file")), {}, draft := Draft())
        printed = draft.render()
        assert yaml.safe_load(printed) == draft.top | {"models": draft.models}
        assert printed.replace("\n", "").isprintable()
        Settings.model_validate(parse_yaml(printed, Path("new")))


VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from(["", "large", "${size}", "a'"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "model"]), inner),
    max_leaves=3,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("tool", FILES)
@given(data=st.data())
@settings(max_examples=150, derandomize=True, deadline=None)
def test_any_value_anywhere_gives_a_config_or_a_message(tool, data):
    foreign = yaml.load((SAMPLES / f"{tool}.yaml").read_text(), yaml.CSafeLoader)
    found = list(places(foreign))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = data.draw(VALUE)
    try:
        FILES[tool](Foreign(foreign, Path("file")), {"MODELS": "/srv"}, draft := Draft())
    except ConfigError as error:
        assert "\n" not in str(error)
    else:
        Settings.model_validate(draft.top | {"models": draft.models})
