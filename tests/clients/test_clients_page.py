"""Runs the guide's first request and its clients' snippets, against the configuration that it gives."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gateway.library import conda
from gateway.library.store import Store
from tests.support.served import ONE_THREAD, Served

GUIDE = Path(__file__).parents[2] / "docs/guide"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
# The last block starts the coding agents, which have tests of their own.
(_, CONFIG), *SNIPPETS, _ = BLOCK.findall((GUIDE / "3-clients.md").read_text())
SNIPPETS += [each for each in BLOCK.findall((GUIDE / "1-first-answer.md").read_text()) if "curl" in each[1]]
ADDRESS = "http://127.0.0.1:8080"
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}
OUTPUTS = {  # in the order of the page
    "openai": r"\Amood='(happy|sad)'\n(yes|no)\n.+\n384$",
    "anthropic": r"\A\d+\n\w+",
    "litellm": "prompt is too long",
    "ollama": r"\A\w.*64$",
    "ollama command": r"embed:latest.*architecture.*Paris.*chat:latest.*100% CPU",
    "ollama grammar": r'"response":"(yes|no)"',
    "llama.cpp": r'"content":" 4, 5,"',
    "first answer": r'"content":"(yes|no)"',
}


@pytest.fixture(scope="module")
def served(fetched):
    config = yaml.safe_load(CONFIG)
    for model in config["models"].values():
        model["args"] = [*ONE_THREAD, "--temp", "0", "--n-predict", "24"]
    with Served(config) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    prefix = Store().root / "tools" / "ollama"
    asyncio.run(conda.install(["ollama 0.24.* cpu*"], prefix))
    return {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path_factory.mktemp("home")),
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads a price list
    }


@pytest.mark.parametrize(
    ("snippet", "output"), list(zip(SNIPPETS, OUTPUTS.values(), strict=True)), ids=OUTPUTS
)
def test_a_snippet_runs_as_printed(served, env, snippet, output):
    language, code = snippet
    assert ADDRESS in code, "it would reach whatever listens on its client's default address"
    command = [*RUNNERS[language], code.replace(ADDRESS, served.url)]
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert re.search(output, done.stdout, re.S), done.stdout
