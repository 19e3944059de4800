import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.served import EMBED, until

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("fetched")


def run(*words, **options):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)


def command(*words):
    return run(sys.executable, "-m", "gateway", *words)


@pytest.mark.parametrize(
    ("name", "content", "samples", "status", "said"),
    [
        ("a.gbnf", '\ufeffroot ::= "yes"\r\n', ["yes"], 0, "valid grammar"),
        ("a.gbnf", 'root ::= "yes"', ["no"], 1, "'no': "),
        ("a.gbnf", '\nroot ::= answr\nanswer ::= "y"', [], 1, "a.gbnf:2:10: invalid_grammar"),
        ("a.JSON", '{"type": "array", "uniqueItems": true}', [], 0, "/uniqueItems"),
        ("a.json", '{"type": "array",}', [], 1, "not JSON"),
        ("schema", '{"enum": []}', [], 1, "unsatisfiable_schema"),
    ],
)
def test_check_judges_a_file(tmp_path, name, content, samples, status, said):
    (tmp_path / name).write_bytes(content.encode())
    result = command("check", tmp_path / name, *(f"--sample={sample}" for sample in samples))
    assert result.returncode == status
    assert said in result.stdout + result.stderr


def test_check_config_and_pull(tmp_path, fetched):
    assert command("check-config", ROOT / "config/gateway.yaml").returncode == 0
    missing = command("check-config", tmp_path / "none.yaml")
    assert (missing.returncode, missing.stderr) == (1, f"{tmp_path}/none.yaml: No such file or directory\n")
    assert f"(embedding): {fetched[EMBED]}" in command("pull", EMBED).stdout


@pytest.mark.parametrize(("keys", "status"), [("", 1), ("api_keys: [a]", 0)])
def test_check_config_asks_a_front_for_keys_but_not_for_its_secret(tmp_path, keys, status):
    (tmp_path / "front.yaml").write_text(f"host: 0.0.0.0\nnodes: ['http://node-1:8080']\n{keys}")
    assert command("check-config", tmp_path / "front.yaml").returncode == status


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_gateway_prints_a_curl_line_that_works(tmp_path, origin):
    uv, environment = [sys.executable, "-m", "uv"], tmp_path / "environment"
    if origin == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT, check=True)
    package = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"llama-gateway @ git+{ROOT.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, environment, check=True)
    run(*uv, "pip", "install", "--python", environment, package, check=True, cwd=tmp_path)
    output = tmp_path / "output"
    with output.open("w") as file:
        serve = [environment / "bin/llama-gateway", "serve", "--port", "0"]
        server = subprocess.Popen(
            serve, stdout=file, stderr=file, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    try:
        curl = until(lambda: re.search(r"curl (\S+)/v1.*\n", output.read_text()), 200)
        answer = run(*shlex.split(curl[0].replace(":64", ":4")), check=True).stdout
        assert '"object":"chat.completion"' in answer
        assert "<html" in run("curl", "-L", f"{curl[1]}/ui", check=True).stdout
    finally:
        server.terminate()
        assert server.wait(30) == 0
