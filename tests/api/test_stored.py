"""Stored responses and threads: whose they are, where they are kept, and when they go."""

import asyncio
import contextlib
import json
import random
import re
import sqlite3

import pytest

from gateway.api.stored.stores import SqliteEntries, ValkeyEntries
from gateway.config.settings import ResponsesSettings
from gateway.wire import sse
from tests.support.scripted import CUT, Scripted, metric, text, whole
from tests.support.services.valkey import Valkey

KEYS = {"api_keys": [{"name": name, "key": f"{name}-secret-key"} for name in ("ada", "bob")]}
ADA, BOB = ({"Authorization": f"Bearer {name}-secret-key"} for name in ("ada", "bob"))
BOUNDS = ResponsesSettings(size=1000)


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(params=["sqlite", "valkey"])
async def store(request, valkey):
    store = SqliteEntries() if request.param == "sqlite" else ValkeyEntries(valkey.url)
    yield store
    await store.apply("read", "", {}, BOUNDS.model_copy(update={"size": 0}))
    await store.close()


async def test_a_store_drops_the_oldest_entry_of_the_key_that_holds_most(store):
    chance, held = random.Random(1), {"a": {}, "b:c": {}, "é": {}}  # each key's entries, the oldest first

    def size(owner):
        return sum(len(each.encode()) for each in held[owner].values())

    for step in range(400):
        owner, action = chance.choice(list(held)), chance.choice(["write", "write", "use", "read", "delete"])
        own, value = held[owner], "é" * chance.randrange(1, 120)
        name = f"n{step}" if action == "write" else f"n{chance.randrange(max(step - 12, 0), step + 1)}"
        expected = (
            own.get(name) if action in ("use", "read") else "" if name in own or action == "write" else None
        )
        if action == "write" or (action == "use" and name in own):
            own[name] = own.pop(name, value)
        elif action == "delete":
            own.pop(name, None)
        while sum(map(size, held)) > BOUNDS.size:
            largest = held[max(held, key=size)]
            del largest[next(iter(largest))]
        assert await store.apply(action, owner, {name: value}, BOUNDS) == ([expected], sum(map(size, held)))


async def test_an_entry_goes_with_age(store):
    await store.apply("write", "a", {"old": "x"}, BOUNDS)
    await asyncio.sleep(0.01)
    assert await store.apply("use", "a", {"old": ""}, BOUNDS.model_copy(update={"max_age": 0.005})) == (
        [None],
        0,
    )


async def respond(client, headers=ADA, **fields):
    response = await client.post(
        "/v1/responses", json={"model": "chat", "input": "Hi"} | fields, headers=headers
    )
    if fields.get("stream") and response.ok:
        return sse.decode_all(await response.read())[-1]["response"]
    return await response.json()


def heard(backend):
    return [each["content"] for each in backend.bodies[-1]["messages"]]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_can_be_continued_referred_to_read_and_deleted_by_its_key_alone(fronted, stream):
    async with fronted(backend := Scripted(whole("One."), whole("Two.")), **KEYS) as client:
        first = await respond(client, instructions="Only this once.", stream=stream)
        path, chained = f"/v1/responses/{first['id']}", {"previous_response_id": first["id"]}
        referring = {"input": [{"type": "item_reference", "id": first["output"][0]["id"]}]}
        referring["input"].append({"role": "user", "content": "And?"})

        async def outcomes(headers):
            codes = [(await respond(client, headers, **each)).get("error") for each in (chained, referring)]
            asked = [await client.request(method, path, headers=headers) for method in ("GET", "DELETE")]
            return [each and each["code"] for each in codes] + [each.status for each in asked]

        gone = ["previous_response_not_found", "response_not_found", 404, 404]
        assert await outcomes(BOB) == gone
        assert await (await client.get(path, headers=ADA)).json() == first
        second = await respond(client, input="More", stream=stream, **chained)
        await respond(client, input="Last", previous_response_id=second["id"])
        assert heard(backend) == ["Hi", "One.", "More", "Two.", "Last"]
        await respond(client, **referring)
        assert heard(backend) == ["One.", "And?"]
        assert await outcomes(ADA) == [None, None, 200, 200]
        assert await outcomes(ADA) == gone
        error = (await respond(client, previous_response_id=second["id"]))["error"]
        assert error["code"] == gone[0] and "An earlier turn" in error["message"]


async def test_nothing_is_kept_unasked_or_too_large_or_after_an_error(fronted):
    backend = Scripted(
        whole("a"), whole("a"), [*text("a"), b'data: {"error": {"code": 400}}\n\n', CUT], n_ctx=10**6
    )
    async with fronted(backend, responses={"size": 4000}) as client:
        assert (await respond(client, store=False))["store"] is False
        assert (await respond(client, input="x" * 2000, stream=True))["store"] is False
        assert (await respond(client, stream=True))["status"] == "failed"
        assert await metric(client, "stored_response_bytes") == 0


async def test_a_chain_takes_room_in_proportion_and_counts_as_a_body(fronted):
    async with fronted(Scripted(whole("a"), n_ctx=10**6), limits={"body": 100_000}) as client:
        last, sizes = {"id": None}, []
        while "error" not in last:
            last = await respond(client, input="x" * 5000, previous_response_id=last["id"])
            sizes.append(await metric(client, "stored_response_bytes"))
        assert last["error"]["code"] == "request_too_large"
        assert len(sizes) > 15 and sizes[14] < 15.2 * sizes[0]
        assert await metric(client, "body_bytes") == 0


@pytest.mark.parametrize("place", ["folder", "valkey"])
@pytest.mark.parametrize("store", ["memory", "state"])
async def test_gateways_share_responses_only_in_the_state(fronted, valkey, tmp_path, place, store):
    config = {"state": str(tmp_path) if place == "folder" else valkey.url, "responses": {"store": store}}
    async with fronted(Scripted(whole("One.")), **config) as one:
        first = await respond(one)
    async with fronted(Scripted(whole("Two.")), **config) as other:
        second = await respond(other, previous_response_id=first["id"])
    assert ("error" not in second) == (store == "state")
    assert (tmp_path / "responses.sqlite").exists() == ((place, store) == ("folder", "state"))


async def test_a_store_that_cannot_be_read_costs_no_answer_and_is_not_taken_for_empty(fronted, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "responses.sqlite")) as later:
        later.execute("PRAGMA user_version = 2")
    async with fronted(Scripted(whole("One.")), state=str(tmp_path), responses={"store": "state"}) as client:
        first = await respond(client)
        assert (first["status"], first["store"]) == ("completed", False)
        assert (await respond(client, previous_response_id=first["id"]))["error"][
            "code"
        ] == "store_unavailable"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_thread_holds_its_messages_and_its_system_prompt(fronted, stream):
    async with fronted(backend := Scripted(whole("One."), whole("Two."))) as client:

        async def say(words, previous=None, **fields):
            thread = {"type": "continue", "previous_message_id": previous} if previous else {"type": "create"}
            body = {"model": "chat", "messages": [{"role": "user", "content": words}], "thread": thread}
            response = await client.post("/v1/messages", json=body | {"stream": stream} | fields)
            return re.search(r'"(msg_\w+|not_found_error)"', await response.text())[1]

        await say("Last", await say("More", await say("Hi", system="Be brief.")))
        assert heard(backend) == ["Be brief.", "Hi", "One.", "More", "Two.", "Last"]
        assert await say("Hi", "msg_" + "0" * 32) == "not_found_error"


async def test_a_compacted_conversation_goes_on_from_its_summary(fronted):
    scripts = whole("Oak."), whole("They chose oak."), whole("Oak."), whole("They", finish="length")
    async with fronted(backend := Scripted(*scripts)) as client:
        said = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Pick a wood."}]
        body = {"model": "chat", "previous_response_id": (await respond(client, input=said))["id"]}
        compacted = await (await client.post("/v1/responses/compact", json=body)).json()
        assert heard(backend)[:3] == ["Be brief.", "Pick a wood.", "Oak."]
        await respond(client, input=[*compacted["output"], {"role": "user", "content": "Which?"}])
        assert re.fullmatch(r'\["Be brief.", "[^"]*They chose oak.", "Which\?"\]', json.dumps(heard(backend)))
        assert (await client.post("/v1/responses/compact", json=body)).status == 422  # never half a summary
