"""The `ollama` command from conda-forge, which sends no key, against a gateway that has keys."""

import asyncio
import json
import re
import subprocess

import pytest

from gateway.library import conda
from gateway.library.store import Store
from tests.support.served import EMBED, ONE_THREAD, Served, chat_model

SHORT_ANSWERS = [*ONE_THREAD, "--n-predict", "12"]  # the command has no flag for a limit


@pytest.fixture(scope="module")
def ollama(fetched, tmp_path_factory, request):
    prefix = Store().root / "tools" / "ollama"
    asyncio.run(conda.install(["ollama 0.24.* cpu*"], prefix))
    config = {
        "models": {
            "chat": chat_model(args=SHORT_ANSWERS, preload=True),
            "embed": {"source": EMBED, "args": ONE_THREAD},
            "hidden": chat_model(),
        },
    }
    guards = {"api_keys": ["secret"], "anonymous": {"models": ["chat", "embed"]}}
    with Served(config | getattr(request, "param", guards)) as served:
        env = {"OLLAMA_HOST": served.url, "HOME": str(tmp_path_factory.mktemp("home"))}

        def run(*words, text="", code=0):
            command = [prefix / "bin" / "ollama", *words]
            done = subprocess.run(command, input=text, capture_output=True, text=True, env=env, timeout=120)
            assert done.returncode == code, done.stderr
            return done

        yield run


def test_list_names_the_models_that_need_no_key(ollama):
    listed = ollama("list").stdout
    assert re.findall(r"^\S+", listed, re.M) == ["NAME", "chat:latest", "embed:latest"]
    assert re.search(r"chat:latest +[0-9a-f]{12} +14\d MB", listed)


def test_show_gives_the_header_and_the_context(ollama):
    shown = " ".join(ollama("show", "chat").stdout.split())
    for fact in ("architecture llama", "parameters 134.52M", "context length 1024", "quantization Q8_0"):
        assert fact in shown


def test_run_answers_and_reports_its_counts(ollama):
    done = ollama("run", "chat", "--verbose", "Tell me a long story.")
    assert len(done.stdout.split()) > 3
    assert re.search(r"^eval count: +12 token", done.stderr, re.M)
    assert ollama("run", "chat", "--format", "json", "Hi").stdout.lstrip().startswith("{")


def test_run_fails_on_a_prompt_that_is_too_long(ollama):
    assert "prompt is too long" in ollama("run", "chat", text="apples and oranges " * 400, code=1).stderr


@pytest.mark.parametrize("ollama", [{}], indirect=True, ids=["keyless"])  # or these would need an admin
def test_ps_shows_a_model_from_run_until_stop(ollama):
    assert len(json.loads(ollama("run", "embed", "--keepalive", "2h", "a cat").stdout)) == 384
    running = ollama("ps").stdout
    assert re.search(r"embed:latest .* 100% CPU +512 +2 hours from now", running)
    assert re.search(r"chat:latest .* 1024 +Forever", running)
    ollama("stop", "embed")
    assert "embed" not in ollama("ps").stdout
