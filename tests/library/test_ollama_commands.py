"""The real `ollama` command manages a gateway's models, with a store and a registry that Ollama filled."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

from gateway.library import conda
from gateway.library.store import Store
from tests.support.models.puppet import SMALL_TALK, puppet
from tests.support.served import ONE_THREAD, Served, until
from tests.support.services.ollama_registry import Registry, digest_of

PIRATE = '''FROM {}
SYSTEM """You are a "pirate".
Say arr."""
PARAMETER temperature 0.25
PARAMETER num_ctx 768
PARAMETER num_predict 40
PARAMETER stop "<end of it>"
MESSAGE user Who goes there?
MESSAGE assistant A friend.
'''
SYSTEM = 'You are a "pirate".\nSay arr.'
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def real(fetched, tmp_path_factory):
    """What the real Ollama left: a store with `pirate`, and a registry with it as `tiny:1b`."""
    prefix, home = Store().root / "tools" / "ollama", tmp_path_factory.mktemp("ollama")
    asyncio.run(conda.install(["ollama 0.24.* cpu*"], prefix))
    program, weights = prefix / "bin" / "ollama", puppet(SMALL_TALK)

    def run(url, *words, modelfile=None, code=0):
        if modelfile:
            (home / "Modelfile").write_text(modelfile)
        env = {"OLLAMA_HOST": url, "HOME": str(home)}
        done = subprocess.run(
            [program, *words], input="", capture_output=True, text=True, env=env, cwd=home, timeout=120
        )
        assert code in (None, done.returncode), done.stderr
        return done

    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    env = {
        "OLLAMA_HOST": url,
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "store"),
        "OLLAMA_NO_CLOUD": "1",
    }
    env["HTTPS_PROXY"] = os.environ["LLAMA_GATEWAY_RELEASES_URL"]  # which refuses it
    with Registry() as registry:
        with subprocess.Popen(
            [program, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                ollama, pushed = partial(run, url), f"127.0.0.1:{registry.port}/library/tiny:1b"
                until(lambda: ollama("list", code=None).returncode == 0)
                ollama("create", pushed, modelfile=PIRATE.format(weights))
                ollama("push", "--insecure", pushed)
                ollama("rm", pushed)
                ollama("pull", "--insecure", pushed)
                ollama("cp", pushed, "pirate")
            finally:
                server.terminate()
        yield SimpleNamespace(run=run, store=home / "store", registry=registry, weights=weights)


@pytest.fixture
def serve(real, fetched, tmp_path):
    """Each gateway has the cache and the state of the one before."""
    real.registry.downloads.clear()
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "XDG_STATE_HOME": str(tmp_path / "state")}
    env["LLAMA_GATEWAY_OLLAMA_REGISTRY"] = real.registry.url
    usual = {"llama_server": str(fetched[None].server), "model_defaults": {"args": ONE_THREAD}}

    @contextlib.contextmanager
    def serve(config=None, key=None, **variables):
        with Served(usual | (config or {}), env | variables, key) as served:
            yield served, partial(real.run, served.url)

    return serve


def prompt_of(served, name, messages=HELLO):
    return served.post("/apply-template", {"model": name, "messages": messages}).json()["prompt"]


def names(ollama):
    return re.findall(r"^\S+", ollama("list").stdout, re.M)[1:]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}


def test_every_command_works_and_lasts_through_a_kill(real, serve, tmp_path):
    def blobs():
        return sorted(path.stat().st_size for path in tmp_path.glob("cache/*/v1/ollama/blobs/sha256-*"))

    uploaded = puppet("I was uploaded.")
    with serve() as (served, ollama):
        assert ollama("run", "tiny:1b", "--nowordwrap", "Hi").stdout.strip() == SMALL_TALK  # which pulls it
        assert "no model absent:latest" in ollama("pull", "absent", code=1).stderr
        made = ollama(
            "create", "cook", modelfile="FROM tiny:1b\nSYSTEM Cook.\nPARAMETER num_gpu 3\nPARAMETER top_k 7"
        )
        assert "decides: num_gpu" in made.stderr
        ollama("create", "mine", modelfile=f"FROM {uploaded}\nSYSTEM Mine.")
        ollama("cp", "cook", "me/chef:v2")
        served.process.kill()

    downloads = list(real.registry.downloads)
    with serve() as (served, ollama):
        assert names(ollama) == ["tiny:1b", "cook:latest", "mine:latest", "me/chef:v2"]
        assert ollama("show", "tiny:1b", "--system").stdout.strip() == SYSTEM
        assert ollama("show", "me/chef:v2", "--system").stdout.strip() == "Cook."
        parameters = " ".join(ollama("show", "cook", "--parameters").stdout.split())
        assert parameters == 'num_ctx 768 num_predict 40 stop "<end of it>" temperature 0.25 top_k 7'
        assert ollama("run", "mine", "--nowordwrap", "Hi").stdout.strip() == "I was uploaded."

        # What it shows makes the same model again, from other weights too.
        shown = ollama("show", "tiny:1b", "--modelfile").stdout
        ollama("create", "again", modelfile=shown.replace("FROM tiny:1b", "FROM mine"))
        assert ollama("show", "again", "--modelfile").stdout == shown.replace("FROM tiny:1b", "FROM again")
        assert "PARAMETER num_ctx 768" in shown and served.model("again")["context"] == 768
        assert prompt_of(served, "again") == prompt_of(served, "tiny:1b")

        ollama("pull", "tiny:1b")
        before = blobs()
        ollama("rm", "tiny:1b", "cook", "mine")
        assert blobs() == before
        assert re.search("Cook.*Who goes there.*A friend.*Hello", prompt_of(served, "me/chef:v2"), re.S)
        ollama("rm", "me/chef:v2")
        assert blobs() == [uploaded.stat().st_size]
        assert "not found" in ollama("rm", "cook", code=1).stderr
        served.process.kill()

    with serve() as (_, ollama):
        assert names(ollama) == ["again:latest"]
        ollama("rm", "again")
    assert (blobs(), real.registry.downloads) == ([], downloads)


def test_ollamas_store_is_served_where_it_lies_and_is_never_written(real, serve, tmp_path):
    before, own = snapshot(real.store), {"source": "ollama:PIRATE:latest", "context": 512}
    models = {"p": {"source": "ollama:pirate"}, "own": own | {"defaults": {"system": "Be brief."}}}
    weaker = {
        "args": ONE_THREAD,
        "context": 1024,
        "defaults": {"temperature": 0.9, "n_predict": 7, "top_k": 3},
    }
    weaker["defaults"]["system"] = "Be dull."
    with serve({"models": models, "model_defaults": weaker}, OLLAMA_MODELS=str(real.store)) as (
        served,
        ollama,
    ):
        assert re.search(f"{SYSTEM}.*Who goes there.*A friend.*Hello", prompt_of(served, "p"), re.S)
        told = prompt_of(served, "p", [{"role": "system", "content": "Be kind."}, *HELLO])
        assert re.search("Be kind.*Who goes there.*Hello", told, re.S) and "pirate" not in told
        answer = served.post("/completion", {"model": "p", "prompt": "Hi"}).json()["generation_settings"]
        assert (answer["temperature"], answer["n_predict"], answer["top_k"]) == (0.25, 40, 3)
        assert "Be brief." in prompt_of(served, "own")
        assert (served.model("p")["context"], served.model("own")["context"]) == (768, 512)

        assert "config" in ollama("rm", "p", code=1).stderr
        ollama("pull", "pirate")
        assert names(ollama) == ["own:latest", "p:latest", "pirate:latest"]
        served.reconfigure(served.config | {"models": {}})
        assert served.http.delete("/admin/models/pirate").json()["freed"] == 0
    assert (snapshot(real.store), real.registry.downloads) == (before, [])
    assert not list(tmp_path.glob("cache/*/v1/ollama"))


def test_with_keys_the_command_shows_why_it_is_refused(real, serve):
    with serve({"api_keys": ["secret"]}) as (served, ollama):
        for words in (["list"], ["pull", "tiny:1b"], ["run", "tiny:1b", "Hi"], ["cp", "a", "b"]):
            assert "API key" in ollama(*words, code=1).stderr
        served.write_config(served.config | {"anonymous": {"models": ["*"]}})
        until(lambda: served.http.get("/api/tags").status_code == 200)
        assert "admin" in ollama("pull", "tiny:1b", code=1).stderr
        assert "admin" in ollama("create", "x", modelfile=f"FROM {real.weights}", code=1).stderr
    assert real.registry.downloads == []


def test_a_download_goes_on_after_a_kill(real, serve, tmp_path):
    registry, content = real.registry, real.weights.read_bytes()
    registry.add("plain", model=real.weights)
    registry.stall_on = digest_of(content)
    with serve() as (served, _):
        assert served.post("/admin/models", {"source": "plain"}).json()["status"] == "added"
        until(lambda: (served.model("plain")["progress"] or {}).get("stage") == "download")
        until(
            lambda: [
                it for it in tmp_path.glob("cache/**/*.partial") if it.stat().st_size > len(content) // 3
            ]
        )
        served.process.kill()
    registry.stall_on = None
    with serve() as (_, ollama):
        assert ollama("run", "plain", "--nowordwrap", "Hi").stdout.strip() == SMALL_TALK
    first, second = (start for digest, start in registry.downloads if digest == digest_of(content))
    assert first == 0 and len(content) // 3 < second <= len(content) // 2
