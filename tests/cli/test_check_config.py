"""What the commands say of a file or a flag that would fail only at a load."""

import json
from pathlib import Path

import pytest

from gateway.cli.main import main
from tests.support.models.puppet import puppet_model


def checked(tmp_path, capsys, model):
    (file := tmp_path / "gateway.yaml").write_text(json.dumps({"models": {"a": model}}))
    return main(["check-config", str(file)]), "".join(capsys.readouterr())


def test_a_half_copied_model_is_a_fault(fetched, tmp_path, capsys):
    whole = Path(puppet_model("Hello")["source"]).read_bytes()
    for content, status in ((whole, 0), (whole[: len(whole) // 2], 1)):
        (tmp_path / "m.gguf").write_bytes(content)
        found, said = checked(tmp_path, capsys, {"source": "m.gguf"})
        assert found == status and ("models.a.source" in said) == bool(status)


@pytest.mark.parametrize(
    ("args", "status"),
    [("--cache-type-k q9_0", 1), ("--cache-type-k q8_0", 0), ("--device CUDA7 --lora /elsewhere/a.gguf", 0)],
)
def test_the_engine_judges_values_but_not_another_machines_parts(fetched, tmp_path, capsys, args, status):
    found, said = checked(tmp_path, capsys, {"source": "hf:o/r", "args": args.split()})
    assert found == status and ("q9_0" in said) == bool(status)


@pytest.mark.parametrize(
    ("command", "said"),
    [("bench nope.gguf", "no such file"), ("engine install nope.tar.gz", "is not a file, a URL")],
)
def test_a_missing_file_is_called_missing(capsys, command, said):
    assert main(command.split()) == 1 and said in capsys.readouterr().err
