import math
import re
from pathlib import Path

import pytest

from gateway.config.load import STARTER, ConfigError, Sources, check_exposure
from gateway.config.units import parse_duration, parse_size

ROOT = Path(__file__).parents[2]
CLEAN = "port: 9\nmodels:\n  chat:\n    source: m.gguf\n    overflow: truncate\n    args: [--threads, 2]\n"


@pytest.fixture
def load(tmp_path):
    def loading(content, environ=None, **options):
        file = tmp_path / "gateway.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Sources(file, environ or {}, **options).load()

    return loading


@pytest.mark.parametrize("example", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(example):
    environ = {"OPS_KEY": "one", "APP_KEY": "two", "LLAMA_GATEWAY_CLUSTER_SECRET": "three"}
    settings = Sources(example, environ).load()
    check_exposure(settings)
    assert settings.models or settings.is_front


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("port", "Port").replace("source", "SOURCE").replace("truncate", "Truncate"),
        CLEAN + "timeouts:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved, tmp_path):
    assert load(saved).model_dump() == load(CLEAN).model_dump()
    assert load(saved).models["chat"].source == str(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: {a: {source: x, contxt: 1}}", "models.a: unknown key `contxt`; did you mean `context`?"),
        ("models: {a: {}}", "models.a: give either `source`"),
        (
            "models: {a: {source: x, args: [--ctx_size=5]}}",
            "models.a.args: the gateway sets --ctx-size itself; use the key `context`",
        ),
        ("models: {a: {source: x, args: [--no_slots]}}", "models.a.args: leave out --no-slots"),
        ("models: {a: {source: x, aliases: b}}", "models.a.aliases: write a list"),
        ("models: {a: {source: x}, b: {source: y, aliases: ['A:latest']}}", "names both `a` and `b`"),
        ("models: {a: {urls: [gpu:8080]}}", "write a URL like"),
        (
            "max_loaded: 1\nmodels: {a: {source: x, preload: on}, b: {source: y, preload: on}}",
            "`max_loaded` is 1",
        ),
        ("api_keys: ['${KEY}']", "name one with `key_env`"),
        ("cors_origins: ['localhost:3000']", "write an origin like"),
        ("models: {3.10: {source: x}}", "put it in quotes"),
        ("models: {a: {source: x, args: [--threads 2]}}", "as two items"),
        ("timeouts: {stall: soon}", "timeouts.stall: write a duration"),
        ("limits: {body: big}", "limits.body: write a size"),
        ("port: 1\nport: 2", ":2: `port` is given twice"),
        ("port: 1\nPort: 2", "`port` is given twice"),
        ("models:\n\ta: {}", "indent with spaces"),
        ("api_keys: [{key_env: UNSET}]", "UNSET is not set"),
        ("api_keys: [{key: 1.10}]", "put it in quotes"),
        (
            "max_loaded: 1\nmodels: {a: {source: x, pinned: on}, b: {source: y, preload: on}}",
            "`max_loaded` is 1",
        ),
        ("models: {a: {source: x, defaults: {temperature: 0,7}}}", "a comma ends a value"),
        ("models: {a: {source: x, defaults: {system: Be brief, be kind}}}", "a comma ends a value"),
        ("api_keys: [{key: a, limits: {tokens: 2,000/day}}]", "a comma ends a value"),
        ("models: {a: {source: x, defaults: {system: Rule: none}}}", "a colon in quotes"),
        ("models:\n  a:\n    source: a: b", "a colon in quotes"),
        ("models: {a: {source: x, pinned: ja}}", "pinned: write true or false"),
        ("api_keys: [{key: a, tokens: 2M/day}]", "`tokens` goes under `limits`"),
        ("api_keys: [{key: a, expires: 2030-02-30}]", "expires: write a date"),
        ("api_keys: [{key: a, name: ann}, {key: b, name: ann}]", "the name `ann` is taken"),
        ("```yaml\nport: 1\n```", "leave out Markdown's"),
        ("api_keys: [{key: a, models: }]", "`models` has no value; write `[]` for none"),
        ("api_keys: [{key_env: TWO_WORDS}]", "api_keys: the environment variable TWO_WORDS: a key is one"),
        ("api_keys: [{key_file: gateway.yaml}]", "gateway.yaml: a key is one word"),
        ("models: {a: {source: ~nobody-at-all/m.gguf}}", "models.a.source: there is no such home folder"),
        ("models: {a: {urls: ['http://:word@gpu']}}", "cannot hold credentials"),
        (f"models_dir: {'a' * 300}", "models_dir: "),
        (f"limits: {{body: {'9' * 400}}}", "limits.body: write a size"),
        (f"timeouts: {{stall: {'9' * 400}}}", "timeouts.stall: write a duration"),
        ("models:\n  a:\n    source:\xa0x\n    slots: 2", "line 3 has a no-break space"),
        ("api_keys: [secret, secret]", "listed twice, as `key-1` and `key-2`"),
        ("api_keys: ['secret word']", "one word"),
        ("port: 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_fault_names_file_key_and_fix(load, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        load(content, {"TWO_WORDS": "secret word"})
    assert "gateway.yaml" in str(raised.value)
    assert "secret" not in str(raised.value).partition("gateway.yaml")[2]


@pytest.mark.parametrize("line", [2, 3, 4, 5])
def test_a_no_break_space_in_the_indentation_is_named_first(load, line):
    lines = CLEAN.split("\n")
    lines[line] = lines[line].replace(" ", "\xa0", 1)
    with pytest.raises(ConfigError, match=rf"^\S+gateway.yaml: line {line + 1} has a no-break space"):
        load("\n".join(lines))


def test_the_items_of_a_list_are_text_as_it_was_written(load):
    chat = load("models: {chat: {source: x, aliases: [3.10], args: [--flash-attn, on, --seed, 010]}}").models[
        "chat"
    ]
    assert (chat.aliases, chat.args) == (("3.10",), ("--flash-attn", "on", "--seed", "010"))


def test_a_number_is_read_as_it_was_meant(load):
    defaults = "{top_p: 1e-3, logit_bias: [[15, -1.5], [16, false]], stop: [1]}"
    keys = "api_keys: [{name: 007, key: 0123}]"
    settings = load(f"{keys}\nmodels:\n  a: {{source: x, slots: 010, defaults: {defaults}}}")
    [key], chat = settings.api_keys, settings.models["a"]
    assert (key.name, key.key.get_secret_value(), chat.slots) == ("007", "0123", 10)
    assert chat.defaults == {"top_p": 0.001, "logit_bias": [[15, -1.5], [16, False]], "stop": ["1"]}


def test_a_source_may_name_any_file_that_the_store_can_pick(load):
    assert load("models: {a: {source: 'hf:o/r:c++ 7b.gguf'}}").models["a"].source == "hf:o/r:c++ 7b.gguf"


def test_the_command_line_may_name_any_configured_model(load, tmp_path):
    for name in ("found.gguf", "other.gguf", "mmproj-found.gguf", "other-00002-of-00002.gguf"):
        (tmp_path / name).touch()
    content = "models_dir: .\nmodels: {chat: {source: x, Aliases: [gpt], Preload: false}}"
    models = load(content, models=("Found", "gpt")).models
    assert {name: each.preload for name, each in models.items()} == {
        "chat": True,
        "found": True,
        "other": False,
    }
    with pytest.raises(ConfigError, match="`max_loaded` is 1"):
        load(content + "\nmax_loaded: 1", models=("found", "chat"))


def test_two_models_on_the_command_line_cannot_share_a_name():
    with pytest.raises(ConfigError, match="hf:one/model and hf:two/model would both be named `model`"):
        Sources(models=("hf:one/model", "hf:two/model")).load()


def test_a_path_that_cannot_be_looked_at_is_missing(load):
    assert list(load(f"models: {{a: {{source: {'a' * 300}}}}}").missing_files) == ["models.a.source"]


def test_a_fault_with_no_file_names_none():
    with pytest.raises(ConfigError, match=r"^api_keys: one key is listed twice"):
        Sources(environ={"LLAMA_GATEWAY_API_KEYS": "a,a"}).load()


def test_flags_win_over_the_environment_which_wins_over_the_file(load):
    environ = {"LLAMA_GATEWAY_PORT": "10"}
    assert [
        each.port for each in (load(CLEAN), load(CLEAN, environ), load(CLEAN, environ, flags={"port": "11"}))
    ] == [9, 10, 11]


def test_the_port_that_kubernetes_makes_up_is_ignored(load):
    assert load(CLEAN, {"LLAMA_GATEWAY_PORT": "tcp://10.0.0.1:8080"}).port == 9


def test_a_remote_servers_key_may_come_from_the_environment(load):
    config = "models: {a: {urls: ['http://127.0.0.1:1'], api_key_env: THEIRS}}"
    assert load(config, {"THEIRS": "word\n"}).models["a"].api_key.get_secret_value() == "word"
    with pytest.raises(ConfigError, match=r"models\.a: the environment variable THEIRS is not set"):
        load(config)


def test_with_nothing_given_the_starter_is_preloaded():
    (starter,) = Sources().load().models.values()
    assert (starter.source, starter.preload, starter.lifetime) == (STARTER, True, math.inf)


def test_keys_come_from_the_file_other_files_and_the_environment(load, tmp_path):
    (tmp_path / "one").write_bytes(b"\xef\xbb\xbfb\r\n")
    (tmp_path / "many").write_text("# team\n\nd  # ops\r\ne\n")
    settings = load("api_keys: [a, {key_file: one}, {key_env: KEY}]\napi_keys_file: many", {"KEY": "c"})
    assert [key.key.get_secret_value() for key in settings.api_keys] == list("abcde")


def test_listening_beyond_loopback_needs_keys_or_a_flag(load):
    with pytest.raises(ConfigError, match="--allow-keyless"):
        check_exposure(load("host: 0.0.0.0"))
    for allowed in ("host: '::1'", "host: 0.0.0.0\napi_keys: [a]", "host: 0.0.0.0\nallow_keyless: true"):
        check_exposure(load(allowed))


def test_units():
    assert [parse_duration(each) for each in (5, "5", "1h30m", "250ms", "2 M", "-1s")] == [
        5,
        5,
        5400,
        0.25,
        120,
        -1,
    ]
    assert [parse_size(each) for each in (5, "1KiB", "1.5 gib", "2MB", "1Mi")] == [
        5,
        1024,
        3 * 2**29,
        2 * 10**6,
        2**20,
    ]


def test_keys_that_begin_with_x_hold_anchors(load):
    model = load("""
        X-Small: &small {slots: 2, context: 512}
        x-more: {deep: {larger: &larger {<<: *small, context: 1024}}}
        models:
          a: {<<: *larger, source: a.gguf}
        """).models["a"]
    assert (model.slots, model.context) == (2, 1024)


@pytest.mark.parametrize("doubling", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_anchors_cannot_multiply_without_bound(load, doubling):
    lines = [f"x-{n + 1}: &a{n + 1} {doubling.format(n)}" for n in range(60)]
    with pytest.raises(ConfigError, match="too large once its anchors"):
        load("\n".join([f"x-0: &a0 {{k: {'v' * 999}}}", *lines]))
