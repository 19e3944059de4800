"""Reloads of files that are faulty, cut short, or left without keys."""

import asyncio

import pytest
from aiohttp import test_utils

from gateway.api.door.call import Route
from gateway.app import Gateway
from gateway.cli.remote import Remote
from gateway.config.load import ConfigError, Sources
from gateway.core.errors import GatewayError

ANN, BOB, NEW = "sk-2b7e151628aed2a6", "sk-3243f6a8885a308d", "sk-9e3779b97f4a7c15"
HEAD = "state: off\nmodels:\n  chat: {urls: ['http://127.0.0.1:1']}\n"
FROM_FILE = HEAD + "api_keys_file: keys\n"
LINES = f"{ANN} name=ann admin=true\n{BOB} name=bob models=chat*x concurrent=12 expires=2999-01-31T08:00\n"
ENTRIES = f"""api_keys:
  - {{name: ann, key: {ANN}, admin: true}}
  - key: {BOB}
    name: bob
    models:
      - chat*x
    limits:
      concurrent: 12
"""
FAULTS = {
    "unknown key": "prot: 1\n",
    "syntax": "timeouts: {stall: [\n",
    "value": "timeouts: {stall: soon}\n",
    "restart": "nodes: ['http://127.0.0.1:1']\n",
}


class Door:
    """A gateway that is never started, and its files."""

    def __init__(self, folder, config, environ=None, **files):
        self.folder = folder
        self.write(config, **files)
        sources = Sources(folder / "gateway.yaml", environ or {})
        self.gateway = Gateway(sources.load(), sources)

    def write(self, config=None, **files):
        for name, text in (files | ({} if config is None else {"gateway.yaml": config})).items():
            (self.folder / name).write_text(text)

    def save(self, config=None, **files):
        self.write(config, **files)
        return self.gateway.reload()

    def caller(self, secret=""):
        try:
            return self.gateway.edge.access.identify({"X-Api-Key": secret})
        except GatewayError:
            return None


@pytest.fixture
async def door(tmp_path):
    return lambda *args, **files: Door(tmp_path, *args, **files)


@pytest.mark.parametrize(
    "guard", [f"api_keys:\n  - {ANN}\n", f"cluster_secret: {ANN}\n", "anonymous: {models: [chat]}\n"]
)
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_a_gateway_that_loses_its_last_key_closes_until_the_config_opens_it(door, guard, host):
    head = f"{HEAD}host: {host}\n"
    running = door(head + guard)
    for config in (f"{head}# {guard.replace('  -', '#  -')}", head, ""):
        running.save(config)
        assert (running.caller(), running.caller(ANN)) == (None, None)
    assert running.save(head + "anonymous: {models: [chat]}  # again\n") is None
    assert not running.caller().admin
    assert running.save(head + "allow_keyless: true\n") is None
    assert running.caller().admin


async def test_keys_that_are_all_commented_out_keep_it_closed_at_a_start_too(door):
    assert door(f"{HEAD}api_keys:\n#  - {ANN}\n").caller() is None
    assert door(f"{HEAD}api_keys: []\n").caller().admin


async def test_the_last_key_of_a_file_can_be_revoked(door):
    running = door(FROM_FILE + "allow_keyless: true\n", keys=f"{ANN}\n")
    assert "holds no key" in running.save(keys=f"# {ANN}\n")
    assert (running.caller(), running.caller(ANN)) == (None, None)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_a_faulty_config_revokes_and_grants_nothing(door, fault):
    entries = ["inline-key", "{key_env: KEY}", "{key_file: one}", "{key: lower-key, admin: true}"]

    def config(entries):
        return FROM_FILE + "api_keys:\n" + "".join(f"  - {each}\n" for each in entries)

    secrets = ["inline-key", "env-key", "filed-key", "lower-key", ANN, BOB, NEW]
    running = door(config(entries), {"KEY": "env-key"}, one="filed-key\n", keys=LINES)

    def admitted():
        return [each for each in secrets if running.caller(each)]

    assert running.save(fault + config([*entries, NEW])) and admitted() == secrets[:-1]
    assert running.save(fault + config(["# inline-key", entries[2], "{key: lower-key, models: [chat]}"]))
    assert admitted() == secrets[2:-1]
    assert (running.caller("lower-key").admin, running.caller("lower-key").models) == (False, {"chat"})
    assert running.save(one=f"{NEW}\n", keys=f"{BOB} name=bob admin=true\n")
    assert admitted() == ["lower-key", BOB] and not running.caller(BOB).admin
    assert running.save(keys=f"{BOB} expires=2001-01-01\n") and admitted() == ["lower-key"]
    assert running.save(config(entries), one="filed-key\n", keys=LINES) is None and admitted() == secrets[:-1]


async def test_a_misspelt_section_locks_nobody_out(door):
    running = door(HEAD + ENTRIES)
    assert "did you mean" in running.save(HEAD + ENTRIES.replace("api_keys", "api_kyes"))
    assert running.caller(ANN).admin and running.caller(BOB)


@pytest.mark.parametrize("name", ["keys", "gateway.yaml"])
async def test_a_file_that_is_cut_anywhere_yields_no_weaker_key(door, name):
    whole = LINES if name == "keys" else HEAD + "allow_keyless: true\n" + ENTRIES
    running = door(FROM_FILE if name == "keys" else whole, keys=LINES)
    before = running.caller(BOB)
    for end in range(len(whole)):
        running.save(**{name: whole[:end]})
        assert not any(running.caller(each[:size]) for each in (ANN, BOB) for size in range(len(each)))
        if bob := running.caller(BOB):
            assert (bob.identity, bob.models, bob.grant.limits) == ("bob", before.models, before.grant.limits)
            assert bob.expires == before.expires
        if ann := running.caller(ANN):
            assert ann.identity == "ann"
        assert running.save(**{name: whole}) is None and running.caller(ANN).admin


async def test_a_new_key_counts_once_its_line_is_ended(door):
    running, line = door(FROM_FILE, keys=LINES), f"{NEW} models=chat"
    for end in range(1, len(line) + 1):
        assert running.save(keys=LINES + line[:end])
        assert running.caller(BOB) and not running.caller(line[:end].split()[0])
    assert "line break" in running.gateway.reload()
    assert running.save(keys=f"{LINES}{line}\n") is None and running.caller(NEW).models == {"chat"}
    assert "line break" in running.save(f"{FROM_FILE}api_keys:\n  - sk-") and not running.caller("sk-")


async def test_a_key_file_is_rotated_without_a_line_break_but_not_cut(door):
    running = door(HEAD + "api_keys: [{name: ann, key_file: one}]", one=ANN)
    for end in range(1, len(ANN)):
        assert running.save(one=ANN[:end]) and not running.caller(ANN[:end])
    assert running.save(one=NEW) is None and running.caller(NEW) and not running.caller(ANN)


async def test_a_file_without_a_final_line_break_starts_and_reloads(door):
    running = door(FROM_FILE, keys=LINES.rstrip())
    assert running.save(keys=f"{NEW}\n{LINES.rstrip()}") is None
    assert running.caller(BOB).name == "bob" and running.caller(NEW)


@pytest.mark.parametrize("keys", ["sk-", f"{ANN}\nsk-3243"])
async def test_the_stub_of_a_secret_stops_a_start(door, keys):
    with pytest.raises(ConfigError, match="keys: it may be cut short"):
        door(FROM_FILE, keys=keys)


async def test_a_kubernetes_secret_needs_no_line_break(door, tmp_path):
    def mount(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(text)
        (tmp_path / "..data").unlink(missing_ok=True)
        (tmp_path / "..data").symlink_to(version)

    mount("..2030_01_01", ANN)
    (tmp_path / "keys").symlink_to("..data/keys")
    running = door(FROM_FILE)
    mount("..2030_01_02", NEW)
    assert running.save() is None and running.caller(NEW) and not running.caller(ANN)


async def test_the_number_of_a_key_without_a_name_never_passes_to_another(door):
    running = door(FROM_FILE, keys=f"{ANN}\n{BOB}\n")
    for secrets, names in (([BOB], ["key-2"]), ([NEW, BOB, ANN], ["key-3", "key-2", "key-1"])):
        assert running.save(keys="\n".join([*secrets, ""])) is None
        assert [running.caller(each).name for each in secrets] == names
    assert running.save(keys=f"{NEW}\n{BOB} name=key-3\n") is None
    assert [running.caller(each).name for each in (NEW, BOB)] == ["key-4", "key-3"]


@pytest.mark.parametrize("missing", [False, True])
async def test_a_blank_or_missing_config_says_nothing_about_keys(door, missing):
    running = door(f"{FROM_FILE}api_keys: [{NEW}]\n", keys=LINES)
    running.write("")
    if missing:
        (running.folder / "gateway.yaml").unlink()
    assert running.save() and all(map(running.caller, (ANN, BOB, NEW)))
    assert running.save(keys=f"{ANN} name=ann admin=true\n")
    assert running.caller(ANN).admin and running.caller(NEW) and not running.caller(BOB)


@pytest.mark.parametrize("line", ["api_key_file: keys", "api_key_file: other"])
async def test_misspelt_keys_at_the_top_drop_no_key(door, line):
    running = door(f"{FROM_FILE}api_keys: [{NEW}]\n", keys=LINES)
    assert running.save(f"{HEAD}{line}\napi_key: {NEW}\n") and all(map(running.caller, (ANN, BOB, NEW)))


async def test_a_key_file_can_grant_no_model(door):
    assert door(FROM_FILE, keys=f"{ANN} models=[]\n").caller(ANN).models == frozenset()


async def test_a_revoked_key_loses_the_requests_that_have_not_begun(door):
    running, arrived, go_on = door(FROM_FILE, keys=LINES), asyncio.Barrier(4), asyncio.Event()

    async def wait(call):
        if "begun" in call.request.query:
            call.observation.attempted()
        await arrived.wait()
        await go_on.wait()
        return call.json({})

    server = test_utils.TestServer(running.gateway.edge.application([Route("GET", "/", wait, "")]))
    async with test_utils.TestClient(server) as client:
        sent = (("/", BOB), ("/?begun", BOB), ("/", ANN))
        asked = asyncio.gather(*(client.get(path, headers={"X-Api-Key": key}) for path, key in sent))
        await arrived.wait()
        assert running.save(keys=f"{ANN} name=ann admin=true\n") is None
        go_on.set()
        assert [each.status for each in await asked] == [401, 200, 200]


async def test_a_command_with_a_url_asks_only_for_the_variable(door, monkeypatch):
    monkeypatch.delenv("LLAMA_GATEWAY_KEY", raising=False)
    gateway = door(FROM_FILE, keys=LINES).gateway
    async with test_utils.TestServer(gateway.application()) as server:
        with pytest.raises(ConfigError, match=r"set LLAMA_GATEWAY_KEY$"):
            await Remote.of(gateway.settings, str(server.make_url(""))).ask("/status")


@pytest.mark.parametrize("at_first", [{}, {"keys": "name=ann\n"}], ids=["missing", "faulty"])
async def test_a_refused_config_is_read_again_when_the_file_that_it_names_is_mended(door, at_first):
    running = door(HEAD)
    async with running.gateway.running(), asyncio.timeout(30):
        await asyncio.sleep(0)  # the watcher takes its first look
        running.write(FROM_FILE, **at_first)
        while not running.gateway.journal.config_error:
            await asyncio.sleep(0.05)
        running.write(keys=LINES)
        while running.gateway.journal.config_error:
            await asyncio.sleep(0.05)
    assert (running.caller(), running.caller(BOB).name) == (None, "bob")
