"""Adding and removing models through /admin/models, Ollama's routes and the commands, and their guards."""

import json
import shutil
from types import SimpleNamespace

import pytest

from gateway.cli.main import main
from gateway.library import disk
from gateway.library.models.ollama_store import OllamaName, OllamaStore
from tests.library.samples import write_model
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.served import ONE_THREAD, Served, until
from tests.support.services.hub import Hub
from tests.support.services.ollama_registry import Registry, digest_of

HELLO = [{"role": "user", "content": "Hello"}]
PROXIED = {"X-Forwarded-For": "192.0.2.7"}


@pytest.fixture(scope="module")
def node(fetched, tmp_path_factory):
    """A gateway with no keys. Each test leaves its library as it found it."""
    folder, weights = tmp_path_factory.mktemp("node"), puppet(SMALL_TALK)
    with Registry() as registry, Hub() as hub:
        registry.add("tiny", model=weights, system="Be tiny.")
        registry.add("twin", model=weights, system="Be a twin.")
        hub.add("o/r", {"r-Q8_0.gguf": weights})
        env = {"XDG_CACHE_HOME": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
        env |= {"LLAMA_GATEWAY_OLLAMA_REGISTRY": registry.url, "OLLAMA_MODELS": str(folder / "theirs")}
        config = {"llama_server": str(fetched[None].server), "model_defaults": {"args": ONE_THREAD}}
        config["allow_keyless"] = True  # so that it opens again after a test with keys
        config["models"] = {"own": puppet_model(aliases=["gpt-*"], defaults={"system": "A secret."})}
        with Served(config, env) as served:
            yield SimpleNamespace(**locals(), size=weights.stat().st_size)


@pytest.fixture
def served(node):
    node.registry.downloads.clear()
    node.hub.downloads.clear()
    yield node.served
    node.served.write_config(node.config)
    until(lambda: node.served.http.get("/admin/models").status_code == 200)
    node.served.reconfigure(node.config)
    for _ in ("added models", "the sources that they leave"):
        for name in [name for name, row in rows(node.served).items() if row["removable"]]:
            node.served.http.delete(f"/admin/models/{name}")


def rows(served):
    return {row["name"]: row for row in served.http.get("/admin/models").json()["models"]}


def pull(served, name, **options):
    return served.post("/api/pull", {"model": name, "stream": False}, **options)


def create(served, **body):
    return served.post("/api/create", {"model": "made", "stream": False} | body)


def upload(served, content, **options):
    return served.http.post(f"/api/blobs/{digest_of(content)}", content=content, **options)


def said(served, name):
    """Its answer and its system prompt."""
    answer = served.post("/api/chat", {"model": name, "messages": HELLO, "stream": False}).json()
    return answer["message"]["content"], served.post("/api/show", {"model": name}).json()["system"]


def put_in_store(folder, name, **layers):
    store = OllamaStore(folder)
    with Registry() as registry:
        registry.add(name, **layers)
    for digest, content in registry.blobs.items():
        disk.write(store.blob(digest), content)
    disk.write(store.manifest(OllamaName.parse(name)), *registry.manifests.values())


@pytest.mark.parametrize("source", ["hf:o/r", "ollama:tiny"])
def test_a_model_is_previewed_added_used_and_removed(node, served, source):
    seen = served.post("/admin/models", {"source": source, "context": 512, "dry_run": True}).json()
    assert (seen["fits"], seen["problem"], seen["context"]) == (True, None, 512)
    assert (
        node.size <= seen["download"] < node.size + 2000 and 0 < seen["memory"]["CPU"] < seen["usable"]["CPU"]
    )
    assert (list(rows(served)), node.hub.downloads) == (["own"], [])
    assert digest_of(node.weights.read_bytes()) not in dict(node.registry.downloads)

    assert served.post("/admin/models", {"name": "a/b", "source": source}).status_code == 200
    row = until(lambda: (row := rows(served)["a/b"])["bytes"] >= node.size and not row["progress"] and row)
    assert (row["origin"], row["last_used"], row["error"]) == ("added", None, None)
    answer = served.post("/v1/chat/completions", {"model": "A/B", "messages": HELLO}).json()
    assert answer["choices"][0]["message"]["content"] == SMALL_TALK
    until(lambda: rows(served)["a/b"]["last_used"])
    assert served.http.delete("/admin/models/a%2Fb").json()["freed"] == row["frees"] == row["bytes"]
    assert list(rows(served)) == ["own"]
    assert served.post("/v1/chat/completions", {"model": "a/b", "messages": HELLO}).status_code == 404


def test_a_preview_says_what_does_not_fit_or_exist(node, served):
    served.reconfigure(node.config | {"memory": {"CPU": "64MiB"}})
    seen = served.post("/admin/models", {"source": "tiny", "context": 131072, "dry_run": True}).json()
    assert not seen["fits"] and "only 64" in seen["problem"]
    seen = served.post("/admin/models", {"source": "absent", "dry_run": True}).json()
    assert not seen["fits"] and "no model absent" in seen["problem"]


def test_a_failed_download_is_listed_until_it_is_removed(served):
    served.post("/admin/models", {"source": "absent"})
    assert "no model absent" in until(lambda: rows(served)["absent"]["error"])


def test_files_stay_while_another_model_or_the_config_uses_them(node, served):
    for name in ("tiny", "twin", "hf.co/o/r"):
        assert pull(served, name).status_code == 200
    assert (
        0 < rows(served)["tiny"]["frees"] == served.http.delete("/admin/models/tiny").json()["freed"] < 2000
    )
    (file,) = node.folder.glob("cache/**/r-Q8_0.gguf")
    served.reconfigure(
        node.config | {"models": {"by-path": {"source": str(file)}, "t": {"source": "ollama:twin"}}}
    )
    assert served.http.delete("/admin/models/hf.co/o/r").json()["freed"] < 2000 and file.exists()
    assert served.http.delete("/admin/models/twin").json()["freed"] == 0
    for name in ("t", "by-path", "ollama:twin", "hf:o/r"):
        assert served.http.delete(f"/admin/models/{name}").status_code == 403
    served.reconfigure(node.config)
    assert rows(served)["ollama:twin:latest"]["origin"] == "cache"
    assert served.http.delete("/admin/models/ollama:twin").json()["freed"] > node.size
    assert served.http.delete("/admin/models/hf:o/r").json()["freed"] > node.size


def test_a_second_pull_brings_the_newest_and_frees_the_old(node, served):
    node.registry.add("moving", model=node.weights, system="Old.")
    pull(served, "moving")
    served.post("/api/chat", {"model": "moving", "messages": HELLO, "stream": False})
    node.registry.add("moving", model=puppet("I am new."), system="New.")
    assert pull(served, "moving").status_code == 200
    answer = served.post("/api/chat", {"model": "moving", "messages": HELLO, "stream": False}).json()
    assert answer["message"]["content"] == "I am new."
    assert served.post("/api/show", {"model": "moving"}).json()["system"] == "New."
    assert list(rows(served)) == ["own", "moving"]


@pytest.mark.parametrize("configured", [False, True])
def test_no_pull_changes_a_copy(node, served, configured):
    node.registry.add("ver", model=node.weights, system="Old.")
    if configured:
        served.reconfigure(node.config | {"models": {"ver": {"source": "ollama:ver", "context": 512}}})
    else:
        pull(served, "ver")
    assert served.post("/api/copy", {"source": "ver", "destination": "bak"}).status_code == 200
    assert create(served, parameters={"top_k": 3}, **{"from": "ver"}).status_code == 200
    node.registry.add("ver", model=puppet("I am new."), system="New.")
    assert pull(served, "ver").status_code == 200
    assert said(served, "ver") == ("I am new.", "New.")
    assert said(served, "bak") == said(served, "made") == (SMALL_TALK, "Old.")
    if configured:
        assert served.model("bak")["context"] == 512
    else:  # a rollback, which the next pull undoes
        served.post("/api/copy", {"source": "bak", "destination": "ver"})
        assert said(served, "ver") == (SMALL_TALK, "Old.")
        pull(served, "ver")
        assert (said(served, "ver"), said(served, "bak")) == (("I am new.", "New."), (SMALL_TALK, "Old."))


def test_a_model_of_ollamas_store_gives_way_to_a_namesake_only_by_a_pull(node, served):
    put_in_store(node.folder / "theirs", "secret", model=node.weights, system="Private.")
    node.registry.add("secret", model=puppet("I am new."), system="Public.")
    assert pull(served, "secret").status_code == 200
    assert served.post("/api/copy", {"source": "secret", "destination": "bak"}).status_code == 200
    shutil.rmtree(node.folder / "theirs")
    error = served.post("/api/chat", {"model": "secret", "messages": HELLO}).json()["error"]
    assert "was in Ollama's store" in error and node.registry.downloads == []
    assert said(served, "bak") == (SMALL_TALK, "Private.")
    assert pull(served, "secret").status_code == 200
    assert said(served, "secret") == ("I am new.", "Public.")


def test_a_second_pull_updates_a_model_of_ollamas_store(node, served):
    put_in_store(node.folder / "theirs", "lent", model=node.weights, system="Old.")
    node.registry.add("lent", model=node.weights, system="Old.")
    assert pull(served, "lent").status_code == pull(served, "lent").status_code == 200
    assert rows(served)["lent"]["frees"] == 0
    node.registry.add("lent", model=node.weights, system="New.")
    assert pull(served, "lent").status_code == 200
    assert served.post("/api/show", {"model": "lent"}).json()["system"] == "New."
    assert digest_of(node.weights.read_bytes()) not in dict(node.registry.downloads)
    shutil.rmtree(node.folder / "theirs")
    assert said(served, "lent") == (SMALL_TALK, "New.")


@pytest.mark.parametrize("configured", [False, True])
def test_an_upload_in_use_is_safe_from_another_gateway(
    node, served, configured, tmp_path, monkeypatch, capsys
):
    digest = digest_of(content := node.weights.read_bytes())
    upload(served, content)
    if configured:
        served.reconfigure(node.config | {"models": {"made": {"source": digest}}})
    else:
        create(served, files={"m.gguf": digest})
    monkeypatch.setenv("XDG_CACHE_HOME", node.env["XDG_CACHE_HOME"])
    (tmp_path / "other.yaml").write_text("{port: 0, state: other}")
    removal = ["rm", digest, "--config", str(tmp_path / "other.yaml")]
    assert main(removal) == 1 and "used by model 'made'" in capsys.readouterr().err
    assert served.http.head(f"/api/blobs/{digest}").status_code == 200
    if configured:
        served.reconfigure(node.config)
        assert main(removal) == 0
    else:
        assert served.http.delete("/admin/models/made").json()["freed"] == node.size


@pytest.mark.parametrize(
    "fields",
    [
        *({key: value} for key, value in {"args": ["--x"], "env": {"A": "b"}, "ARGS": ["--x"]}.items()),
        *({key: "x"} for key in ("llama_server", "llama_build", "api_key", "api_key_env", "base")),
        {"urls": ["http://127.0.0.1:9"]},
        {"validate": False},
        {"aliases": ["own"]},
        {"context": -1},
        {"defaults": {"grammar": "x"}},
        *({"name": name} for name in ("own", "OWN:latest", "gpt-5", "*", "a b", "../x", "hf:o/r", 7)),
        *(
            {"source": it}
            for it in ("/etc/hostname", "m.gguf", "../m", "hf:../..", "hf:o", "sha256:../x", "", None)
        ),
        *(
            {"source": it}
            for it in ("127.0.0.1:9/library/tiny", "ollama:localhost/a/b", "http://127.0.0.1:9/m")
        ),
        {"mmproj": "/etc/hostname"},
    ],
    ids=str,
)
def test_a_request_names_no_program_flag_path_or_host_and_captures_no_name(node, fields):
    assert node.served.post("/admin/models", {"name": "new", "source": "tiny"} | fields).status_code == 400
    assert list(rows(node.served)) == ["own"]


def test_ollamas_routes_hold_to_the_same(node, served):
    for name in ("127.0.0.1:9/library/tiny", str(node.weights), "../../x", "hf.co/../x"):
        assert pull(served, name).status_code == create(served, **{"from": name}).status_code == 400
    for name in ("own", "gpt-5", "*"):
        assert create(served, model=name, **{"from": "tiny"}).status_code == 400
        assert served.post("/api/copy", {"source": "own", "destination": name}).status_code == 400
    wrong = {"remote_host": "http://127.0.0.1:9", "adapters": {"a": "b"}, "quantize": "q4_K_M"}
    for key, value in (
        wrong | {"parameters": {"top_p": -1}, "messages": [{"role": "x"}], "system": 5}
    ).items():
        assert create(served, **{"from": "tiny", key: value}).status_code == 400
    assert (list(rows(served)), node.registry.downloads) == (["own"], [])


def test_an_upload_must_match_its_digest_and_be_a_model(node, served, tmp_path):
    for digest in ("..%2F..%2Fx", "sha256:abc", "sha256:" + "g" * 64, "sha256:" + "0" * 64):
        assert served.http.post(f"/api/blobs/{digest}", content=b"x").status_code == 400
        assert create(served, files={"m.gguf": digest}).status_code == 400
    content, projector = node.weights.read_bytes(), write_model(tmp_path / "p.gguf", "clip").read_bytes()
    unknown = write_model(tmp_path / "u.gguf", "unheard-of").read_bytes()
    for bad, why in ((b"text", "GGUF"), (content[:-999], "The upload"), (unknown, "unheard-of")):
        assert upload(served, bad).status_code == 201
        assert why in create(served, files={"m.gguf": digest_of(bad)}).json()["error"]
    assert list(rows(served)) == ["own"]

    assert served.http.head(f"/api/blobs/{digest_of(content)}").status_code == 404
    assert upload(served, content).status_code == upload(served, projector).status_code == 201
    assert served.http.head(f"/api/blobs/{digest_of(content)}").status_code == 200
    assert "only a projector" in create(served, files={"p.gguf": digest_of(projector)}).text
    files = {"../../p.gguf": digest_of(projector), "/m.gguf": digest_of(content)}
    assert create(served, files=files).status_code == 200
    assert served.model("made")["vision"] and rows(served)["made"]["frees"] == len(content) + len(projector)


def test_a_model_made_from_the_configs_shares_its_process(node, served):
    assert create(served, system="Mine.", **{"from": "own"}).status_code == 200
    assert "Mine." in served.post("/apply-template", {"model": "made", "messages": HELLO}).json()["prompt"]
    assert served.model("made")["base"] == "own"
    served.reconfigure(node.config | {"models": {"other": puppet_model()}})
    assert "`own`" in rows(served)["made"]["error"]
    served.reconfigure(node.config | {"models": {"made": puppet_model()}})
    assert served.model("made")["base"] is None


def test_without_keys_only_this_machines_user_may_change_the_library(node, served):
    assert pull(served, "tiny", headers=PROXIED).status_code == 403
    assert served.post("/admin/models", {"source": "tiny"}, headers=PROXIED).status_code == 403
    assert served.post("/api/copy", {"source": "own", "destination": "x"}, headers=PROXIED).status_code == 403
    assert upload(served, b"x", headers=PROXIED).status_code == 403
    assert node.registry.downloads == []
    pull(served, "tiny")
    assert served.http.delete("/admin/models/tiny", headers=PROXIED).status_code == 403

    served.reconfigure(node.config | {"allow_pull": ["ollama:tw*"]})
    assert pull(served, "twin", headers=PROXIED).status_code == 200
    assert pull(served, "hf.co/o/r").status_code == upload(served, b"x", headers=PROXIED).status_code == 403


def test_with_keys_only_an_admin_may_and_only_within_allow_pull(node, served):
    keys = [{"key": "boss", "admin": True}, {"key": "user"}]
    boss, user = ({"X-Api-Key": each["key"]} for each in keys)
    served.write_config(node.config | {"api_keys": keys, "allow_pull": ["O/*"]})
    until(lambda: served.http.get("/admin/models").status_code == 401)
    for method, path in (
        ("GET", "/admin/models"),
        ("POST", "/admin/models"),
        ("DELETE", "/admin/models/own"),
    ):
        assert served.http.request(method, path, headers=user).status_code == 403
    for path in ("pull", "create", "copy", f"blobs/{digest_of(b'')}"):
        assert served.http.post(f"/api/{path}", headers=user).status_code == 403
    assert served.http.delete("/api/delete", headers=user).status_code == 403
    for name in ("tiny", "o/tiny", "hf.co/p/r"):
        assert "allow_pull" in pull(served, name, headers=boss).text
        assert "allow_pull" in served.post("/api/create", {"model": "x", "from": name}, headers=boss).text
    assert (
        served.post("/admin/models", {"source": "hf:o/r", "mmproj": "tiny"}, headers=boss).status_code == 403
    )
    assert (
        served.post("/api/chat", {"model": "hf.co/o/r", "messages": HELLO}, headers=boss).status_code == 404
    )
    assert node.registry.downloads == node.hub.downloads == []
    assert pull(served, "hf.co/o/r:Q8_0", headers=boss).status_code == 200
    shown = [served.post("/api/show", {"model": "own"}, headers=each).text for each in (boss, user)]
    assert ["A secret." in each for each in shown] == [True, False]


def test_a_file_that_cannot_be_read_is_never_written_over(node, served):
    served.post("/api/copy", {"source": "own", "destination": "copy"})
    file = node.folder / "state" / "llama-gateway" / "models.json"
    stored = file.read_text()
    assert json.loads(stored) == {"version": 1, "models": {"copy": {"base": "own"}}}
    for text in (stored.replace('"version": 1', '"version": 2'), stored[:20], "[]"):
        file.write_text(text)
        assert "models.json" in served.post("/api/copy", {"source": "own", "destination": "more"}).text
        served.reconfigure(node.config)
        assert (file.read_text(), served.model("copy")["base"]) == (text, "own")
    file.write_text(stored)


def test_the_commands_work_with_a_gateway_and_without(node, served, capsys, monkeypatch):
    pull(served, "tiny"), pull(served, "twin")
    assert main(["rm", "twin", "--url", served.url]) == 0
    assert main(["rm", "own", "--url", served.url]) == 1
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    offline = ["--config", str(served.config_file)]  # whose port is 0
    capsys.readouterr()
    assert main(["models", "--json", *offline]) == 0
    listed = json.loads(capsys.readouterr().out)["models"]
    assert [(each["name"], each["removable"]) for each in listed] == [("own", False), ("tiny", True)]
    assert main(["plan", "tiny", *offline]) == main(["pull", "tiny", *offline]) == 0
    assert "tiny (chat)" in capsys.readouterr().out
    assert main(["models", *offline]) == main(["rm", "tiny", *offline]) == 0
    assert "ollama:tiny" in capsys.readouterr().out
    until(lambda: list(rows(served)) == ["own"])
    assert not list(node.folder.glob("cache/**/sha256-*"))


def test_a_front_sends_a_pull_to_its_nodes_and_says_where_the_rest_goes(node, served):
    served.write_config(node.config | {"cluster_secret": "between-us", "allow_pull": ["ollama:tiny"]})
    until(lambda: served.http.get("/admin/models").status_code == 401)
    with Served({"nodes": [served.url], "cluster_secret": "between-us"}) as front:
        assert pull(front, "tiny").json() == {"status": "success"}
        assert front.model("tiny") and pull(front, "twin").status_code == 404
        for refused in (front.http.get("/admin/models"), create(front), front.http.delete("/api/delete")):
            assert refused.status_code == 501 and "each node" in refused.text


def test_a_model_in_ollamas_store_that_cannot_be_served_says_what_to_use(fetched, tmp_path):
    broken = write_model(tmp_path / "m.gguf")  # it has no template, and llama.cpp cannot load it
    put_in_store(tmp_path, "chatty", model=broken, template="{{ .System }} {{ .Prompt }}")
    put_in_store(tmp_path, "broken", model=broken)
    models = {name: {"source": f"ollama:{name}"} for name in ("chatty", "broken")}
    with Served({"models": models}, {"OLLAMA_MODELS": str(tmp_path)}) as served:
        for name, cause in (("chatty", "no chat template"), ("broken", "failed to load")):
            error = served.post("/api/chat", {"model": name, "messages": HELLO}).json()["error"]
            assert cause in error and "hf.co/OWNER/REPO" in error
