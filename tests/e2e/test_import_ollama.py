"""`import ollama`, on a store that the real Ollama has made."""

import asyncio
import socket
import subprocess

import pytest
import yaml

from gateway.cli.main import main
from gateway.library import conda
from gateway.library.store import Store
from tests.support.models.puppet import SMALL_TALK, puppet
from tests.support.served import Served, until

SYSTEMS = {
    "mario": "You are Mario.",
    "team/poet:v2": "Réponds en vers: # ${x}\n- 你好",
    "brief:1b": "Be brief.",
}


@pytest.fixture(scope="module")
def store(fetched, tmp_path_factory):
    prefix, home = Store().root / "tools" / "ollama", tmp_path_factory.mktemp("ollama")
    asyncio.run(conda.install(["ollama 0.24.* cpu*"], prefix))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        env = {
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{spare.getsockname()[1]}",
            "OLLAMA_NO_CLOUD": "1",
        }

    def ollama(*words):
        return subprocess.run([prefix / "bin" / "ollama", *words], env=env, capture_output=True, timeout=120)

    with subprocess.Popen([prefix / "bin" / "ollama", "serve"], env=env, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: ollama("list").returncode == 0)
            for name, system in SYSTEMS.items():
                lines = [
                    f"FROM {puppet(SMALL_TALK)}",
                    f'SYSTEM """{system}"""',
                    "PARAMETER num_ctx 512",
                    "PARAMETER num_gpu 0",
                ]
                (home / "Modelfile").write_text("\n".join(lines))
                ollama("create", name, "-f", home / "Modelfile").check_returncode()
        finally:
            server.terminate()
    return home / ".ollama" / "models"


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("is_usual", [True, False])
def test_its_models_keep_their_names_and_system_prompts(
    store, fetched, is_usual, tmp_path, monkeypatch, capsys
):
    before = files(store)
    monkeypatch.setenv("OLLAMA_MODELS", str(store if is_usual else tmp_path))
    assert main(["import", "ollama", *([] if is_usual else [str(store.parent)])]) == 0
    config = yaml.safe_load(printed := capsys.readouterr().out)
    assert config["models"].keys() == SYSTEMS.keys() and "parameters num_gpu" in printed
    assert all(each["source"].startswith("ollama:") == is_usual for each in config["models"].values())
    engine = {"llama_server": str(fetched[None].server)}
    with Served(config | engine, env={"XDG_CACHE_HOME": str(tmp_path)}) as served:
        listed = {each["name"] for each in served.http.get("/api/tags").json()["models"]}
        assert listed == {"mario:latest", "team/poet:v2", "brief:1b"}
        for name, system in SYSTEMS.items():
            body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": False}
            assert served.post("/api/chat", body).json()["message"]["content"] == SMALL_TALK
            assert system in served.post("/apply-template", body).json()["prompt"]
            assert served.model(name)["context"] == 512
    assert files(store) == before
    assert not [path for path in files(tmp_path) if "sha256" in path.name or path.suffix == ".gguf"]


def test_a_model_whose_files_are_gone_is_named(store, tmp_path, capsys):
    (tmp_path / "manifests").symlink_to(store / "manifests")
    assert main(["import", "ollama", str(tmp_path)]) == 0
    assert "Left out: the model mario: some of its files are missing" in capsys.readouterr().out
    assert main(["import", "ollama", str(tmp_path / "other")]) == 1
    assert "no model of Ollama's" in capsys.readouterr().err
