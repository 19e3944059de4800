"""Stored usage is what the backends' own counters say that they did."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from gateway.accounts.store import COUNTS
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.served import EMBED, ONE_THREAD, RERANK, Served, chat_model, until
from tests.support.services.valkey import Valkey

PATH = "/v1/chat/completions"
FIM = ",".join(
    f"tokenizer.ggml.fim_{name}_token_id=int:{at}" for at, name in enumerate(["pre", "suf", "mid"], 7)
)
KEYS = [
    {"name": "boss", "key": "boss", "admin": True},
    {"name": "bob", "key": "bob"},
    {"name": "low", "key": "low", "priority": "low"},
    {"name": "ann", "key": "ann", "limits": {"tokens": "1000/month"}},
]
TEXTS = ["A cat sat on the mat.", "Dogs bark.", "It rained all day, and all night too."]
# It has what any route needs, so that a new route is put to work without a change here.
ANY = chat(TEXTS[0], max_tokens=6, max_output_tokens=16, prompt=TEXTS[0], input=TEXTS[0], query="Who barks?")
ANY |= {"documents": TEXTS, "input_prefix": "def f(", "input_suffix": "):", "stream": False}
VARIANTS = [
    {},
    {"stream": True},
    {"prompt": None},
    {"prompt": None, "stream": True},
    {"prompt": TEXTS, "input": TEXTS},
    {"prompt": TEXTS, "n": 2, "stream": True},
    {"prompt": TEXTS, "stop": ["never"], "cache_prompt": False, "response_fields": ["content"]},
    {"n": 2, "stop": ["never"]},
    {"response_fields": ["content"], "input": None, "content": TEXTS, "documents": None, "texts": TEXTS},
]
KNOWN = """/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/embeddings /v1/rerank
/completion /embeddings /infill /api/chat /api/generate /api/embed /api/embeddings"""


@pytest.fixture(scope="module")
def node(fetched):
    models = {
        "chat": puppet_model(speculate=False),
        "slow": chat_model(slots=1, speculate=False),
        "embed": {"source": EMBED, "args": ONE_THREAD},
        "rerank": {"source": RERANK, "args": ONE_THREAD},
    }
    for model in models.values():
        model["args"] = [*model["args"], "--metrics"]
    models["chat"]["args"] += ["--override-kv", FIM]
    with Served({"models": models, "api_keys": KEYS, "cluster_secret": SECRET}, key="boss") as served:
        yield served


@pytest.fixture(scope="module", params=["directly", "through a front"])
def door(request, node):
    if request.param == "directly":
        yield node
        return
    with Served(front_config([node.url], api_keys=KEYS), key="boss") as front:
        yield front


def as_key(name):
    return {"Authorization": f"Bearer {name}"}


def stored(served, key="boss"):
    """Requests, and prompt, cached and generated tokens."""
    rows = served.http.get("/usage", params={"key": key}).json()["usage"]
    return [sum(row[name] for row in rows) for name in COUNTS]


def done_by(backend):
    """Prompt, cached and generated tokens."""
    found = dict(re.findall(r"^llamacpp:(\w+)_total (\S+)$", backend.get("/metrics").text, re.M))
    read, cached, made = (
        int(float(found[name])) for name in ("prompt_tokens", "prompt_tokens_cached", "tokens_predicted")
    )
    return [read + cached, cached, made]


def minus(after, before):
    return [now - then for now, then in zip(after, before, strict=True)]


@contextlib.contextmanager
def sent(served, body, key):
    """A request whose client leaves at the end of the block."""
    payload, url = json.dumps(body), urlsplit(served.url)
    head = f"POST {PATH} HTTP/1.1\r\nHost: {url.netloc}\r\nX-Api-Key: {key}\r\nContent-Length: {len(payload)}"
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{payload}".encode())
        yield


def test_every_route_is_counted_as_its_backend_counts(node, door):
    paths = door.http.get("/openapi.json").json()["paths"]
    paths = [path for path in paths if "post" in paths[path] and not re.match(r"/admin|/api/pull|.*\{", path)]
    worked, wrong = set(), []
    door.post("/infill", ANY | {"model": "chat"})  # the gateway's own probes are not a key's work
    door.post("/v1/rerank", ANY | {"model": "rerank"})
    for model in ("chat", "embed", "rerank"):
        with node.backend(model) as backend:
            had, did = stored(door), done_by(backend)
            for path, variant in ((path, variant) for path in paths for variant in VARIANTS):
                body = {name: value for name, value in (ANY | variant).items() if value is not None}
                response = door.post(path, body | {"model": model})
                assert "x-gateway-usage" not in response.headers and "tokens_used" not in response.text
                work = minus(now := done_by(backend), did)
                counted, had, did = minus(has := stored(door), had), has, now
                worked |= {path} if any(work) else set()
                wrong += [(path, model, variant, counted, work)] if counted != [any(work), *work] else []
    assert not wrong
    assert worked >= set(KNOWN.split())


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_generated_twice_counts_twice(node, door, stream):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    body = chat(model="chat", tools=[tool], response_format=schema, stream=stream, max_tokens=100)
    door.post(PATH, body)
    with node.backend("chat") as backend:
        had, did = stored(door), done_by(backend)
        response = door.post(PATH, body)
        assert "yes" in response.text and "tokens_used" not in response.text
        assert minus(stored(door), had) == [1, *minus(done_by(backend), did)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_whose_client_leaves_while_it_is_paused_counts(node, door, stream):
    body = chat(f"{door.url} {stream}", model="slow", stream=stream, max_tokens=900, ignore_eos=True)
    prompt = node.post(f"{PATH}/input_tokens", body).json()["input_tokens"]
    had, made, pauses = (
        stored(door, "low"),
        node.metric("generated_tokens_total"),
        node.metric("pauses_total"),
    )
    with contextlib.ExitStack() as urgent:
        with sent(door, body, "low"):
            until(lambda: node.metric("generated_tokens_total") > made + 3)
            urgent.enter_context(sent(door, body, "bob"))
            until(lambda: node.metric("pauses_total") > pauses)
        until(lambda: stored(door, "low")[1] > had[1])
    requests, counted, _, generated = minus(stored(door, "low"), had)
    assert (requests, counted) == (1, prompt) and 3 < generated < 900
    until(lambda: not node.model("slow")["replicas"][0]["busy"])


@pytest.mark.parametrize("words", [3, 600], ids=["short", "long"])
def test_an_abandoned_plain_answer_counts(node, door, words):
    body = chat("word " * words, model="chat", max_tokens=300, ignore_eos=True)
    prompt = node.post(f"{PATH}/input_tokens", body).json()["input_tokens"]
    had, made = stored(door), node.metric("generated_tokens_total")
    with sent(door, body, "boss"):
        until(lambda: node.metric("generated_tokens_total") > made)
    until(lambda: stored(door)[1] > had[1])
    assert minus(stored(door), had)[:2] == [1, prompt]


def test_a_paused_answer_reports_what_was_cached_when_it_began(node, door):
    body = chat(f"{door.url} " * 3, model="slow", max_tokens=30, ignore_eos=True)
    door.post("/admin/unload", {"model": "slow"})
    until(lambda: not node.pids("slow"))
    had, made, pauses = (
        stored(door, "low"),
        node.metric("generated_tokens_total"),
        node.metric("pauses_total"),
    )
    with ThreadPoolExecutor() as threads:
        low = threads.submit(door.post, PATH, body, headers=as_key("low"))
        until(lambda: node.metric("generated_tokens_total") > made + 2)
        door.post(PATH, body | {"max_tokens": 1}, headers=as_key("boss"))
    usage, timings = low.result().json()["usage"], low.result().json()["timings"]
    assert node.metric("pauses_total") == pauses + 1
    assert (usage["prompt_tokens_details"]["cached_tokens"], timings["cache_n"]) == (0, 0)
    assert minus(stored(door, "low"), had) == [1, timings["prompt_n"], 0, 30]
    assert usage["prompt_tokens"] == timings["prompt_n"]


def spend_at_once(doors):
    """What thirty parallel requests use of a budget of 1,000 tokens, and the most that one of them used."""
    body = chat(model="chat", max_tokens=200, ignore_eos=True)
    with ThreadPoolExecutor(30) as threads:
        answers = list(
            threads.map(
                lambda at: doors[at % len(doors)].post(PATH, body, headers=as_key("ann")).json(), range(30)
            )
        )
    assert {each["error"]["code"] for each in answers if "error" in each} == {"budget_exceeded"}
    used = [each["usage"]["total_tokens"] for each in answers if "usage" in each]
    return sum(used), max(used)


def test_parallel_requests_overrun_a_budget_by_less_than_one_of_them(door):
    used, one = spend_at_once([door])
    assert 1000 <= used < 1000 + one


def test_so_do_those_on_several_fronts(node, tmp_path):
    with Valkey(tmp_path) as valkey:
        config = front_config([node.url], api_keys=KEYS, state=valkey.url)
        with Served(config, key="boss") as first, Served(config, key="boss") as second:
            used, one = spend_at_once([first, second])
    assert 1000 <= used < 1000 + one


def test_a_stop_while_valkey_is_down_loses_nothing(node, tmp_path):
    valkey, home = Valkey(tmp_path), {"XDG_STATE_HOME": str(tmp_path / "state")}
    config, used = front_config([node.url], api_keys=KEYS, state=valkey.url), 0
    for _ in range(2):
        with Served(config, home, key="ann") as front:
            used += front.post(PATH, chat(model="chat")).json()["usage"]["total_tokens"]
    files = list(tmp_path.glob("state/llama-gateway/unsent-*/*.json"))
    assert {json.loads(file.read_text())["version"] for file in files} == {1}
    again, later = files[0].with_name("again.json"), files[0].with_name("later.json")
    again.write_text(files[0].read_text())  # as if Valkey had got it after all
    later.write_text('{"version": 2}')
    with valkey, Served(config, home, key="ann") as front:
        requests, prompt, _, generated = stored(front, "ann")
        assert (requests, prompt + generated) == (2, used)
        assert front.http.get("/usage").json()["budgets"][0]["used"] == used
    assert list(later.parent.iterdir()) == [later]
