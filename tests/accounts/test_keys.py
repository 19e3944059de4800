"""Keys that are made by command and API."""

import asyncio
import contextlib
import itertools
import json
import threading
import time

import aiohttp
import httpx
import pytest
from redis import Redis

from gateway.accounts import key_store
from gateway.accounts.store import default_folder
from gateway.cli.main import main
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.scripted import Scripted, eventually, whole
from tests.support.served import Served, until
from tests.support.services.valkey import Valkey

KEYS, CHAT = "/admin/keys", "/v1/chat/completions"
BOSS = {"name": "boss", "key": "boss", "admin": True}
FIRST = {"name": "root", "admin": True}


def using(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


async def make(client, by="boss", **fields):
    answer = await client.post(KEYS, json=fields, headers=using(by))
    assert answer.status == 200, await answer.text()
    made = await answer.json()
    assert made.keys() == {"name", "key"}
    return made["key"]


async def ask(client, key, model="chat"):
    return (await client.post(CHAT, json=chat(model=model), headers=using(key))).status


async def revoke(client, name, by="boss"):
    return (await client.delete(f"{KEYS}/{name}", headers=using(by))).status


async def comes_to(status, client, key):
    async with asyncio.timeout(30):
        while (await client.get("/v1/models", headers=using(key))).status != status:
            await asyncio.sleep(0.02)


@pytest.fixture
def gateway(fronted, tmp_path, monkeypatch):
    monkeypatch.setattr(key_store, "POLL_SECONDS", 0.02)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    return lambda **config: fronted(Scripted(whole("a", "b")), **{"state": str(tmp_path)} | config)


async def test_a_made_key_has_its_terms_across_a_restart_and_only_its_hash_is_kept(gateway, tmp_path):
    limits = {"concurrent": 2, "rate": "2/h", "tokens": "5000/day"}
    terms = {"name": "ann", "models": ["chat"], "limits": limits, "priority": "low"}
    config = {"api_keys": [BOSS], "models": {"other": {"base": "chat"}}}
    async with gateway(**config) as client:
        ann = await make(client, **terms, expires="2999-01-31T12:00+01:00")
    async with gateway(**config) as client:
        assert [await ask(client, ann, model) for model in ("chat", "other", "chat")] == [200, 403, 429]
        for method, path in (("GET", KEYS), ("POST", KEYS), ("DELETE", f"{KEYS}/ann")):
            assert (await client.request(method, path, json=FIRST, headers=using(ann))).status == 403
        listing = await (await client.get(KEYS, headers=using("boss"))).text()
    boss, listed = json.loads(listing)["keys"]
    assert listed.items() >= (terms | {"expires": "2999-01-31T12:00:00+01:00", "source": "state"}).items()
    assert (boss["name"], boss["source"]) == ("boss", "config")
    file = tmp_path / "keys.json"
    [entry] = json.loads(file.read_text())["keys"]
    assert ann not in file.read_text() + listing and entry["sha256"] not in listing
    assert file.stat().st_mode & 0o777 == 0o600


async def test_bad_input_makes_no_key(gateway, tmp_path):
    faults = [
        *({"name": name} for name in (None, "", "a b", "a/b", "..", "a~1", "a\n", "x" * 65, ["a"])),
        *({"name": name} for name in ("boss", "BOSS", "anonymous", "front", "key-1")),
        *({field: "x"} for field in ("key", "key_file", "key_env", "id", "sha256", "priority", "expires")),
        *({"limits": each} for each in ({"rate": "9" * 400 + "/s"}, {"concurrent": 2**63}, {"tokens": 1})),
        {"expires": "2001-01-31"},
        {"models": "chat"},
    ]
    async with gateway(api_keys=[BOSS]) as client:
        for fault in faults:
            answer = await client.post(KEYS, json={"name": "ann"} | fault, headers=using("boss"))
            assert answer.status == 400, fault
        assert [await revoke(client, name) for name in ("boss", "nobody")] == [400, 404]
    assert not (tmp_path / "keys.json").exists()


async def test_only_a_local_caller_makes_the_first_key_which_is_an_admins(gateway):
    foreign = [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example"},
        *({name: "192.0.2.1"} for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via")),
    ]
    async with gateway(cors_origins=["*"], allowed_hosts=["*"]) as client:
        for headers in foreign:
            assert (await client.post(KEYS, json=FIRST, headers=headers)).status == 403, headers
        async with aiohttp.request(
            "POST", client.make_url(KEYS), json=FIRST, version=aiohttp.HttpVersion10
        ) as as_nginx:
            assert as_nginx.status == 403
        assert (await client.post(KEYS, json={"name": "ann"})).status == 400
        page = {"Origin": str(client.make_url("").origin()), "Sec-Fetch-Site": "same-origin"}
        race = [client.post(KEYS, json=FIRST | {"name": name}, headers=page) for name in "abc"]
        won, *lost = sorted(await asyncio.gather(*race), key=lambda each: each.status)
        assert [each.status for each in lost] == [401, 401]
        first = await won.json()
        assert (await ask(client, None), await ask(client, first["key"])) == (401, 200)
        assert await revoke(client, first["name"], first["key"]) == 400
        second = await make(client, first["key"], **FIRST)
        assert await revoke(client, first["name"], first["key"]) == 200
        assert (await ask(client, first["key"]), await ask(client, second)) == (401, 200)


async def test_a_later_key_of_the_same_name_inherits_nothing(gateway):
    async with gateway(api_keys=[BOSS]) as client:
        for _ in range(2):
            ann = await make(client, name="ann", limits={"tokens": "12/month"})
            assert (await (await client.get("/usage", headers=using(ann))).json())["usage"] == []
            assert [await ask(client, ann) for _ in range(2)] == [200, 429]
            assert (await revoke(client, "ann"), await ask(client, ann)) == (200, 401)
        made = await make(client, name="ann")
    async with gateway(api_keys=[BOSS, {"name": "ann", "key": "own"}]) as client:
        assert (await (await client.get("/usage", headers=using("own"))).json())["usage"] == []
        seen = await (await client.get("/status", headers=using(made))).json()
        assert (name := seen["caller"]["name"]).startswith("ann~")
        assert (await revoke(client, name), await ask(client, made), await ask(client, "own")) == (
            200,
            401,
            200,
        )


async def test_revoking_a_key_ends_its_request_that_no_backend_has_begun(gateway):
    async def endless():
        yield b"{"
        await asyncio.Event().wait()

    async with gateway(api_keys=[BOSS]) as client:
        ann = await make(client, name="ann")
        waiting = asyncio.ensure_future(client.post(CHAT, data=endless(), headers=using(ann)))
        await eventually(lambda: client.gateway.edge.in_flight)
        assert (await revoke(client, "ann"), (await waiting).status) == (200, 401)


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[]", b'{"version": 1, "keys": [{"name": "a"}]}', b'{"version": 2, "keys": []}'],
)
async def test_keys_that_cannot_be_read_close_the_gateway(gateway, tmp_path, damage):
    file = tmp_path / "keys.json"
    async with gateway(allow_keyless=True) as client:
        root = await make(client, None, **FIRST)
        whole_file = file.read_bytes()
        file.write_bytes(damage)
        await comes_to(503, client, root)
        assert await ask(client, None) == 503
    async with gateway(allow_keyless=True) as client:
        assert (await ask(client, None), (await client.post(KEYS, json=FIRST)).status) == (503, 503)
        ready = await client.get("/ready")
        assert (ready.status, await ready.json()) == (503, {"status": "keys_unavailable"})
    async with gateway(api_keys=[BOSS]) as client:
        assert [await ask(client, key) for key in ("boss", root, "wrong")] == [200, 503, 401]
        assert (await client.get("/ready")).status == 200
        assert (await client.post(KEYS, json=FIRST, headers=using("boss"))).status == 503
        assert file.read_bytes() == damage
        file.write_bytes(whole_file)
        await comes_to(200, client, root)


async def test_deleting_the_keys_opens_no_running_gateway(gateway, tmp_path):
    async with gateway(allow_keyless=True) as client:
        root = await make(client, None, **FIRST)
        (tmp_path / "keys.json").unlink()
        await comes_to(503, client, root)
        assert await ask(client, None) == 503


async def test_the_ollama_command_is_told_that_it_needs_a_key(gateway):
    async with gateway(api_keys=[BOSS]) as client:
        told = await client.get("/api/tags", headers={"User-Agent": "ollama/0.12.0 (amd64 linux)"})
        assert told.status == 403 and "API key" in (await told.json())["error"]


async def test_without_a_state_no_key_is_made(gateway):
    async with gateway(state="off") as client:
        assert "`state: off`" in await (await client.post(KEYS, json=FIRST)).text()
        assert not (await (await client.get(KEYS)).json())["can_add"] and await ask(client, None) == 200


async def test_keys_outlast_a_short_absence_of_valkey_and_a_long_one_closes(gateway, tmp_path, monkeypatch):
    valkey = Valkey(tmp_path)
    async with gateway(state=valkey.url) as client:
        assert await ask(client, None) == 503
        with valkey:
            await comes_to(200, client, None)
            root = await make(client, None, **FIRST)
        assert (await client.post(KEYS, json={"name": "ann"}, headers=using(root))).status == 503
        assert (await ask(client, root), await ask(client, None)) == (200, 401)
        monkeypatch.setattr(key_store, "GRACE_SECONDS", 0)
        await comes_to(503, client, root)
        with valkey:
            await comes_to(200, client, root)


async def test_beyond_loopback_a_store_that_returns_empty_opens_nothing(gateway, tmp_path):
    valkey = Valkey(tmp_path)
    async with gateway(host="0.0.0.0", state=valkey.url) as client:
        assert await ask(client, None) == 503
        with valkey:
            await comes_to(401, client, None)
            assert (await ask(client, None), (await client.post(KEYS, json=FIRST)).status) == (401, 401)


async def test_a_valkey_that_was_emptied_between_two_starts_opens_nothing(gateway, tmp_path, capsys):
    """On loopback, where a proxy may be bringing in the whole network."""
    with Valkey(tmp_path) as valkey:
        async with gateway(state=valkey.url) as client:
            root = await make(client, None, **FIRST)
        Redis.from_url(valkey.url).flushall()
        for url in (valkey.url, valkey.url.replace("redis:", "valkey:").removesuffix("/0") + "/1"):
            async with gateway(state=url) as client:
                assert (await ask(client, None), await ask(client, root)) == (503, 503)
                assert (await client.post(KEYS, json=FIRST)).status == 503
        async with gateway(state=valkey.url, api_keys=[BOSS]) as client:
            listing = await (await client.get(KEYS, headers=using(BOSS["key"]))).json()
            assert "the made keys are gone" in listing["loss"] and listing["can_add"]
        (config := tmp_path / "gateway.yaml").write_text(f"state: {valkey.url}\nport: 9\n")
        assert await asyncio.to_thread(main, ["keys", "list", "--config", str(config)]) == 1
        assert capsys.readouterr().err.splitlines()[-1].startswith("the made keys are gone")
        (default_folder() / "valkey-keys-v1").unlink()
        async with gateway(state=valkey.url) as client:
            assert await ask(client, None) == 200


async def test_gateways_that_write_at_once_lose_no_key(gateway):
    async with gateway(api_keys=[BOSS]) as one, gateway(api_keys=[BOSS]) as other:
        made = await asyncio.gather(*(make((one, other)[n % 2], name=f"k{n}") for n in range(20)))
        for key in made:
            await comes_to(200, one, key)


def test_a_key_made_on_one_front_works_on_another_until_it_is_revoked(tmp_path):
    def status(front, key):
        return front.post(CHAT, chat(model="chat"), headers=using(key)).status_code

    with (
        Valkey(tmp_path) as valkey,
        Served({"models": {"chat": puppet_model()}, "cluster_secret": SECRET}) as node,
    ):
        config = front_config([node.url], state=valkey.url)
        with Served(config) as one, Served(config) as other:
            root = using(one.post(KEYS, FIRST).json()["key"])
            ann = one.post(KEYS, {"name": "ann"}, headers=root).json()["key"]
            until(lambda: status(other, ann) == 200)
            assert (status(other, None), status(node, ann)) == (401, 401)
            assert one.http.delete(f"{KEYS}/ann", headers=root).status_code == 200
            time.sleep(2 - key_store.SPREAD_SECONDS)  # the answer has taken the rest of the two seconds
            assert (status(other, ann), status(one, ann)) == (401, 401)
            assert ann not in one.log + other.log


def test_a_kill_loses_no_change_that_was_acknowledged(tmp_path):
    expected, numbers = {}, itertools.count()

    def churn(served):
        with contextlib.suppress(httpx.TransportError):
            for number in numbers:
                key = served.post(KEYS, {"name": f"k{number}"}).json()["key"]
                if number % 2:
                    served.http.delete(f"{KEYS}/k{number}").raise_for_status()
                expected[key] = 401 if number % 2 else 200

    for goal in (10, 30, 50, None):
        with Served({"state": str(tmp_path), "api_keys": [BOSS]}, key="boss") as served:
            found = {key: served.http.get("/v1/models", headers=using(key)).status_code for key in expected}
            assert found == expected
            writers = [threading.Thread(target=churn, args=[served]) for _ in range(3 if goal else 0)]
            for each in writers:
                each.start()
            until(lambda goal=goal: len(expected) >= (goal or 0))
            served.process.kill()
            for each in writers:
                each.join()


def test_the_command_works_before_the_first_start_and_beside_a_running_gateway(tmp_path, capsys, monkeypatch):
    def keys(*words, code=0):
        assert main(["keys", *words, "--config", str(file)]) == code
        said = capsys.readouterr()
        return said.err if code else said.out.strip()

    def status(key):
        return served.http.get("/v1/models", headers=using(key)).status_code

    file, config = tmp_path / "gateway.yaml", {"host": "0.0.0.0", "port": 0, "state": str(tmp_path)}
    file.write_text(json.dumps(config))
    assert main(["check-config", str(file)]) == 1
    assert "must be an admin's" in keys("add", "ann", "--models", "chat", code=1)
    root = keys("add", "root")
    assert main(["check-config", str(file)]) == 0
    with Served(config) as served:
        capsys.readouterr()
        config["port"] = httpx.URL(served.url).port
        served.http.post("/admin/reload", headers=using(root)).raise_for_status()
        file.write_text(json.dumps(config | {"state": "elsewhere"}))
        assert "keeps its keys elsewhere" in keys("add", "lost", code=1)
        assert not (tmp_path / "elsewhere" / "keys.json").exists()
        file.write_text(json.dumps(config))
        ann = keys("add", "ann", "--models", "a,b", "--tokens", "5k/day")
        assert (status(None), status(root), status(ann)) == (401, 200, 200)
        assert " ".join(keys("list").split()).endswith("ann state - a,b tokens=5000/day normal -")
        with monkeypatch.context() as patch:
            patch.setenv("LLAMA_GATEWAY_KEY", root)
            bob = keys("add", "bob", "--url", served.url)
            assert [key["admin"] for key in json.loads(keys("list", "--json"))["keys"]] == [
                True,
                False,
                False,
            ]
            assert (status(bob), keys("remove", "bob"), status(bob)) == (200, "", 401)
        assert "no key `bob`" in keys("remove", "bob", code=1)
        keys("remove", "ann")
        assert keys("list") and main(["status", "--config", str(file)]) == 1
        assert capsys.readouterr().err.endswith("set LLAMA_GATEWAY_KEY\n")
        assert main(["keys", "remove", "root", "--config", str(file)]) == 0
        assert "No admin's key is left" in capsys.readouterr().err
        until(lambda: status(root) == 401)
    with Served(config | {"host": "127.0.0.1", "port": 0}) as served:
        assert status(None) == 401 and "no key is left" in served.log
