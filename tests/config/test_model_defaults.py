import math

import pytest

from gateway.config.load import ConfigError, Sources
from gateway.config.models import ModelSettings


@pytest.fixture
def load(tmp_path):
    def loading(text, *models):
        (tmp_path / "gateway.yaml").write_text(text)
        return Sources(tmp_path / "gateway.yaml", models=models).load()

    return loading


def test_they_reach_every_model_that_is_silent(load, tmp_path):
    (tmp_path / "found.gguf").touch()
    settings = load(
        """
        Model_Defaults: {Keep_Alive: 30m, slots: 2, validate: false, llama_server: bin/server}
        models_dir: .
        models:
          silent: {source: a}
          own: {source: b, slots: 8, keep_alive: 0, validate: true}
        """,
        "hf:some/given",
    )
    added = settings.with_defaults("added", ModelSettings(source="hf:a/b"))
    for model in (settings.models["silent"], settings.models["found"], added):
        assert (model.lifetime, model.slots, model.checked) == (1800, 2, False)
        assert model.llama_server == tmp_path / "bin/server"
    own = settings.models["own"]
    assert (own.lifetime, own.slots, own.checked, settings.models["given"].slots) == (0, 8, True, 2)


def test_they_skip_a_model_that_they_would_contradict(load):
    models = load("""
        model_defaults: {keep_alive: 1m, args: [--mlock], llama_server: /s, shared_kv: true, fallback: [far]}
        models:
          pinned: {source: a, pinned: true}
          preloaded: {source: a, preload: true}
          built: {source: a, llama_build: 9222, args: [--no-kv-unified]}
          remote: {urls: ["http://127.0.0.1:9"], aliases: [Far]}
          variant: {base: built}
        """).models
    assert {models[name].lifetime for name in ("pinned", "preloaded", "remote")} == {math.inf}
    assert (models["built"].llama_server, models["built"].shared_kv) == (None, None)
    assert (models["remote"].args, models["remote"].fallback) == ((), ())
    assert (models["pinned"].args, models["pinned"].fallback) == (("--mlock",), ("far",))
    assert models["variant"].model_fields_set == {"base", "fallback"}


def test_parameters_and_variables_are_merged_one_by_one(load):
    models = load("""
        model_defaults: {defaults: {temperature: 0.2, top_k: 5}, env: {A: a, B: b}}
        models:
          chat: {source: a, defaults: {top_k: 9}, env: {B: own}}
          variant: {base: chat}
        """).models
    assert models["chat"].defaults == {"temperature": 0.2, "top_k": 9}
    assert models["chat"].env == {"A": "a", "B": "own"}
    assert models["variant"].defaults == {}  # or the 5 would hide its base's 9


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("{source: a}", "model_defaults: `source` belongs to one model"),
        ("{api_key: a}", "model_defaults: `api_key` belongs to one model"),
        ("{slot: 1}", "model_defaults: unknown key `slot`; did you mean `slots`"),
        ("{keep_alive: soon}", "model_defaults.keep_alive: write a duration"),
        ("{args: [-c, 1]}", "model_defaults.args: the gateway sets -c itself"),
        ("{pinned: true, keep_alive: 1m}", "model_defaults: a `pinned` model stays for ever"),
    ],
)
def test_a_fault_in_them_is_named_once(load, defaults, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(f"model_defaults: {defaults}\nmodels: {{a: {{source: a}}, b: {{source: b}}}}")
    assert "\n" not in str(caught.value)
