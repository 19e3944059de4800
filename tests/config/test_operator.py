"""Files of keys, folders of models, and what `check-config` makes of usual mistakes."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from gateway.accounts.access import Access
from gateway.cli.main import main
from gateway.config.load import ConfigError, Sources
from gateway.core.errors import GatewayError


@pytest.fixture
def load(tmp_path):
    def loading(content, keys=""):
        (tmp_path / "keys").write_bytes(keys.encode())
        (file := tmp_path / "gateway.yaml").write_text(content)
        return Sources(file).load()

    return loading


def test_a_line_of_keys_may_carry_a_name_limits_and_an_expiry(load):
    lines = "\ufeffa=b==\r\n\r\nsk-2\tName=Ann  models=x,y admin=yes"
    lines += " tokens=1.5M/Day rate=2/s expires=2030-01-31 # hi\r\n"
    bare, ann = load("api_keys_file: keys", lines).api_keys
    assert (bare.key.get_secret_value(), bare.name, bare.expires) == ("a=b==", "key-1", None)
    assert (ann.key.get_secret_value(), ann.identity, ann.models, ann.admin) == (
        "sk-2",
        "Ann",
        ("x", "y"),
        True,
    )
    assert (ann.limits.tokens, ann.limits.rate) == ((1_500_000, "day"), (2, 1))
    assert ann.expires == datetime(2030, 1, 31, 23, 59, 59, 999999, UTC)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ann hush", "after it may come only"),
        ("ann: hush=", "after it may come only"),
        ("hush name=Ann Lee", "no spaces"),
        ("name=ann admin=true", "comes first"),
        ("name=ann", "comes first"),
        ("hush name=a name=b", "given twice"),
        ("hush expires=01/02/2030", "write a date"),
        ('hush name="ann"', "no quotes"),
        ("hush models=[a,b]", "no quotes or brackets"),
        ("hush name=ann, admin=true", "nothing but a space"),
        ("hush admin=ja", "admin: write true or false"),
        ("hush concurrent=0", "concurrent: it must be greater than 0"),
        ("hush tokens=5/m", "write a budget"),
        ("hush tokens=2.000/day", "write a budget"),
        ("hush tokens=0/day", "write a budget"),
    ],
)
def test_a_faulty_line_is_named_and_not_quoted(load, line, message):
    with pytest.raises(ConfigError, match=rf"keys:2: .*{message}") as raised:
        load("api_keys_file: keys", f"first\n{line}")
    assert "hush" not in str(raised.value).partition("keys:2")[2]


def test_a_key_expires_without_a_reload(load, monkeypatch):
    access = Access(load("api_keys: [{key: a, name: ann, expires: 2030-01-31T18:00:00+01:00}]"))
    end = datetime(2030, 1, 31, 17, tzinfo=UTC).timestamp()
    monkeypatch.setattr("time.time", lambda: end - 1)
    assert access.identify({"X-Api-Key": "a"}).name == "ann"
    monkeypatch.setattr("time.time", lambda: end + 1)
    with pytest.raises(GatewayError, match="expired at 2030-01-31 17:00 UTC"):
        access.identify({"X-Api-Key": "a"})


def test_state_is_a_folder_a_url_or_off(load, tmp_path):
    assert [load(f"state: {each}").state for each in ("here", "off", "'OFF'")] == [
        tmp_path / "here",
        "off",
        "off",
    ]
    assert "hush" not in repr(load("state: rediss://me:hush@[::1]:6380/2?ssl_ca_certs=/ca.pem"))
    for faulty in ("valkey:6379", "postgres://db", "redis://:hu/sh@valkey", "redis://valkey/one", "on"):
        with pytest.raises(ConfigError, match="state: write a folder"):
            load(f"state: {faulty}")


def test_models_dir_is_searched_as_downloads_lie(load, tmp_path):
    top = tmp_path / "models"
    files = "top.gguf old/top.gguf a/model.gguf b/model.gguf .trash/gone.gguf hub/blobs/1 pub/eye/Eye.GGUF"
    files += " pub/eye/mmproj-F16.gguf Q8/big-00001-of-00002.gguf Q8/big-00002-of-00002.gguf"
    for file in map(top.joinpath, files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for snapshot in "12":
        (top / "hub" / snapshot).mkdir()
        (top / "hub" / snapshot / "cached.gguf").symlink_to("../blobs/1")
    (top / "a/loop").symlink_to(top)
    (top / "a/knot").symlink_to("knot")
    settings = load("models_dir: models")
    assert {name: str(Path(model.source).relative_to(top)) for name, model in settings.models.items()} == {
        "top": "top.gguf",
        "old/top": "old/top.gguf",
        "a/model": "a/model.gguf",
        "b/model": "b/model.gguf",
        "big": "Q8/big-00001-of-00002.gguf",
        "cached": "hub/1/cached.gguf",
        "Eye": "pub/eye/Eye.GGUF",
    }
    assert {model.mmproj for model in settings.models.values()} == {
        None,
        str(top / "pub/eye/mmproj-F16.gguf"),
    }
    assert {top, top / "pub/eye"} <= set(settings.watched_paths)


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (
            "models: {a: {source: 'llama3.2:3b'}}",
            1,
            "models.a.source: `llama3.2:3b` is no file; write a GGUF path, a model of Ollama's",
        ),
        ("models: {a: {source: mistral}}", 1, "hf:owner/repo:Q4_K_M"),
        ("models: {a: {source: 'hf.co/o/r:Q8_0'}}", 1, "as hf:o/r:Q8_0"),
        ("models: {a: {source: later.gguf}}", 0, "warning: there is no file"),
        (
            "models: {a: {source: 'hf:o/r', args: [--chat-template-file, t.jinja]}}",
            1,
            "file t.jinja: there is no",
        ),
        (
            "models: {a: {source: 'hf:o/r', args: [--chat_template_file, /else/where/t]}}",
            0,
            "warning: there is no",
        ),
        ("models: {a: {source: 'hf:o/r', args: [--chat-template-file, gateway.yaml]}}", 0, "ok"),
        ("models:\n\xa0\xa0a:\n\xa0\xa0\xa0\xa0source: hf:o/r", 1, "line 2 has a no-break space"),
        ("# a\xa0b\nmodels:\n  a:\n  \u2003 source: hf:o/r", 1, "line 4 has an em space"),
        ("api_keys: [{key: a, expires: 2001-01-01}]", 0, "`key-1` has expired"),
        ("api_keys: ['sk-1,ann']", 0, "`key-1` holds a quote, a comma"),
        ("", 1, "it is empty"),
        ("# models:\n", 1, "it is empty"),
        ("port: 1", 0, "nothing to serve"),
        (
            "max_loaded: 1\nmodels: {a: {source: 'hf:o/a', pinned: on}, b: {source: 'hf:o/b'}}",
            0,
            "`b` cannot load",
        ),
    ],
)
def test_check_config_names_the_cause(tmp_path, capsys, content, status, said):
    (tmp_path / "gateway.yaml").write_text(content)
    assert main(["check-config", str(tmp_path / "gateway.yaml")]) == status
    assert said in "".join(capsys.readouterr())


def test_settings_find_a_model_by_its_name_or_an_alias(load):
    settings = load("models: {coder: {urls: ['http://127.0.0.1:1'], aliases: [gpt-4o]}}")
    assert [settings.names.find(each) for each in ("Coder", "gpt-4o", "other")] == ["coder", "coder", None]
