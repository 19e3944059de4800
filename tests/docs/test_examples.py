"""The manual's configs load, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest

from gateway.cli.main import build_parser
from gateway.config.load import Sources

ROOT = Path(__file__).parents[2]
BLOCKS = [
    (page.stem, language, code)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
]
OF_PROMETHEUS = ("rule_files:", "rules:")
CONFIGS = [
    (page, code) for page, kind, code in BLOCKS if kind == "yaml" and not code.startswith(OF_PROMETHEUS)
]
COMMANDS = [
    command
    for _, kind, code in BLOCKS
    if kind == "sh"
    for command in re.findall(r"(?:^|&& |\$\(|\d )llama-gateway ([^#>)\n]+)", code, re.M)
]


@pytest.fixture
def load(tmp_path):
    def loading(config):
        [keys] = [code for _, _, code in BLOCKS if code.startswith("sk-")]
        (tmp_path / "keys").write_text(keys)
        (file := tmp_path / "gateway.yaml").write_text(config)
        return Sources(file).load()

    return loading


@pytest.mark.parametrize("config", [code for _, code in CONFIGS], ids=[page for page, _ in CONFIGS])
def test_a_config_loads_and_every_key_of_it_counts(load, config):
    assert load(config).model_fields_set >= set(re.findall(r"^(\w+):", config, re.M))


def test_the_file_of_keys_loads(load):
    assert [key.name for key in load("api_keys_file: keys").api_keys] == ["ann", "intern", "nightly"]


def test_every_command_parses():
    parsed = {build_parser().parse_args(shlex.split(command)).command for command in COMMANDS}
    assert parsed >= {"serve", "engine", "check-config", "plan", "connect", "usage"}
