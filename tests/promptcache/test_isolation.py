"""No key benefits from another's prompt, and each key's own conversations stay warm. On real backends."""

import operator
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

from tests.support.bare_server import bare_server
from tests.support.cluster import SECRET, front_config
from tests.support.conversations import Conversation, filler, kill, unload
from tests.support.models.hybrid import hybrid
from tests.support.models.puppet import puppet_model
from tests.support.served import ONE_THREAD, Served, until

KEYS = ("ann", "bob")
ANN, BOB, CY = ({"name": name, "key": name, "admin": True} for name in ("ann", "bob", "cy"))


def common(ours, theirs):
    return sum(1 for _ in takewhile(bool, map(operator.eq, ours, theirs)))


class Key:
    """Knows every token that it has sent or been sent."""

    def __init__(self, served, name):
        self.served, self.headers, self.known = served, {"Authorization": f"Bearer {name}"}, []
        self.conversations = {}  # the text so far and the tokens of the last turn, by opening

    def complete(self, prompts, **fields):
        """Holds each choice to what this key could have known. Returns the tokens that the first reused."""
        asked = [self.served.post("/tokenize", {"model": "chat", "content": each}) for each in prompts]
        tokens = [each.json()["tokens"] for each in asked]
        body = {"model": "chat", "prompt": prompts if prompts[1:] else prompts[0], "n_predict": 3} | fields
        response = self.served.post("/completion", body | {"return_tokens": True}, headers=self.headers)
        assert response.status_code == 200, response.text
        choices = answer if isinstance(answer := response.json(), list) else [answer]
        for at, choice in enumerate(choices):
            own = tokens[at] if prompts[1:] else tokens[0]
            sent = [*self.known, *(each for each in tokens if each is not own)]
            allowed = max((common(own, each) for each in sent), default=0)
            if prompts[1:] or not at:  # a further choice begins with the state of the first
                assert choice["timings"]["cache_n"] <= allowed
            self.known.append(own + choice["tokens"])
        return choices[0]["timings"]["cache_n"], len(tokens[0])

    def turn(self, opening, words, **fields):
        text, before = self.conversations.get(opening, (opening, 0))
        reused, tokens = self.complete([text := f"{text} {words}"], **fields)
        self.conversations[opening] = text, tokens
        return reused / before if before else 1


@pytest.mark.parametrize(
    ("build", "given", "disk"),
    [(None, {"shared_kv": True, "slots": 3}, True), (None, {"slots": 1}, False), (9222, {"slots": 2}, False)],
)
def test_three_keys_over_overlapping_prompts(fetched, tmp_path, build, given, disk):
    chance = random.Random(f"{build}{given}")
    openings = [filler(300, "common") + filler(150, each) for each in range(2)]
    config = {
        "models": {"chat": puppet_model(context=4096, **given)},
        "llama_build": build,
        "api_keys": [ANN],
    }
    if disk:  # in small batches, or on an idle machine the puppet reads faster than a restore
        config["prompt_cache"] = {"size": "1GiB", "dir": str(tmp_path)}
        config["models"]["chat"]["args"] += ["--ubatch-size", "2"]
    with Served(config, key="ann") as served, ThreadPoolExecutor() as threads:
        keys, may_be_cold = [Key(served, "ann")], set()

        def turn(key, opening, words, **fields):
            assert key.turn(opening, words, **fields) >= 0.9 or (key, opening) in may_be_cold, served.log[
                -3000:
            ]
            may_be_cold.discard((key, opening))

        for step in range(70):
            if step in (4, 25):
                served.reconfigure(config | {"api_keys": [ANN, BOB, CY][: len(keys) + 1]})
                keys.append(Key(served, ("bob", "cy")[len(keys) - 1]))
            key, opening, words = chance.choice(keys), chance.choice(openings), filler(20, step)
            theirs = [text for each in keys for text, _ in each.conversations.values()] or openings
            event = chance.choices(
                ["turn", "all at once", "copy", "choices", "list", "slot", "swap", "crash"],
                [10, 4, 4, 2, 2, 2, 1, 1],
            )[0]
            if event == "turn":
                turn(key, opening, words)
            elif event == "all at once":
                list(threads.map(lambda each: turn(each, opening, words), keys))  # noqa: B023
            elif event == "copy":
                key.complete([chance.choice(theirs)])
            elif event == "choices":
                key.complete([chance.choice(theirs)], n_cmpl=given["slots"])
            elif event == "list":
                key.complete(chance.choices(theirs, k=3))
            elif event == "slot":
                turn(key, opening, words, id_slot=chance.randrange(given["slots"]))
            else:
                (unload if event == "swap" else kill)(served)
                if event == "crash" or not disk:
                    may_be_cold |= {(each, opening) for each in keys for opening in openings}


def test_keys_are_kept_apart_through_a_front_and_nothing_is_written(fetched, tmp_path):
    config = {"models": {"chat": puppet_model(context=4096, slots=1)}, "cluster_secret": SECRET}
    keys = [ANN, {"name": "zoë", "key": "zoe"}]
    with (
        Served(config, key=SECRET, env={"TMPDIR": str(tmp_path)}) as node,
        Served(front_config([node.url], api_keys=keys), key="ann") as front,
    ):
        ann, zoe = Conversation(1, tokens=500), Conversation(1, tokens=500, key="zoe")
        assert [each.turn(front).tokens for each in (ann, zoe)] == [0, 0]
        assert all(each.turn(front).read < 0.1 for each in (ann, zoe, ann))
        assert node.metric("prompt_cache_memory_bytes") and not any(map(Path.is_file, tmp_path.rglob("*")))
        assert front.post("/admin/clear-cache", {"key": "zoë"}).json()["conversations"] == 1
        assert front.post("/admin/clear-cache", {"key": "zoe"}).status_code == 400
        assert zoe.turn(front).tokens == 0 and ann.turn(front).read < 0.1
        front.post("/admin/clear-cache", {"key": "ann"}).raise_for_status()  # whose chat is in the slot now
        assert ann.turn(front).tokens == 0


def test_the_servers_own_cache_is_bounded_and_counted_and_goes_when_a_second_key_comes(fetched):
    model = {"source": str(hybrid()), "context": 2048, "args": [*ONE_THREAD, "--spec-default"]}
    config = {"models": {"chat": model}, "memory": {"CPU": "1GiB"}, "api_keys": [ANN]}

    def flags():
        return " ".join(psutil.Process(served.pids("chat")[0]).cmdline())

    with Served(config, key="ann") as served:
        Conversation(2, tokens=300).turn(served, grammar='root ::= "a"')
        mebibytes = int(flags().split("--cache-ram ")[1].split()[0])
        assert 0 < mebibytes <= 256 and served.model("chat")["replicas"][0]["memory"]["CPU"] > mebibytes << 20
        served.reconfigure(config | {"api_keys": [ANN, BOB]})
        assert Conversation(2, tokens=300, key="bob").turn(served, grammar='root ::= "a"').tokens == 0
        assert "--cache-ram 0" in flags() and "--spec-default" not in flags()


@pytest.mark.parametrize("share", [False, True])
def test_a_server_behind_urls_reads_every_prompt_anew_unless_keys_may_share(fetched, share):
    with bare_server(None) as server:
        config = {"models": {"chat": {"urls": [f"http://127.0.0.1:{server.port}"]}}, "api_keys": [ANN, BOB]}
        with Served(config | {"prompt_cache": {"share": share}}, key="ann") as served:
            turns = [Conversation(3, tokens=20, key=key).turn(served, max_tokens=1) for key in ("ann", "bob")]
            assert bool(turns[1].tokens) == share != bool(served.model("chat")["cache_note"])


def test_a_causal_embedder_on_9222_reads_another_keys_input_anew(fetched):
    model = puppet_model(kind="embedding", args=["--pooling", "last", "-lv", "4"], llama_build=9222)
    with Served({"models": {"chat": model}, "api_keys": [ANN, BOB]}, key="ann") as served:
        for key in ("ann", "ann", "bob"):
            body, headers = {"input": filler(200, 0)}, {"Authorization": f"Bearer {key}"}
            served.post("/v1/embeddings", body, headers=headers).raise_for_status()

        def reused():  # no route reports that
            return re.findall(r"cached n_tokens = (\d+)", served.http.get("/admin/logs?model=chat").text)

        until(lambda: reused()[-3:] == ["0", "200", "0"], 10)


def test_saved_states_give_way_to_a_model_that_needs_the_memory(fetched):
    config = {"models": {"chat": puppet_model(context=4096, slots=1, preload=True)}}
    with Served(config) as served:
        for seed in range(3):
            Conversation(seed, tokens=1000).turn(served)
        (cpu,), held = (
            served.http.get("/status").json()["devices"],
            served.metric("prompt_cache_memory_bytes"),
        )
        own = served.model("chat")["replicas"][0]["memory"]["CPU"]
        assert cpu["reserved"] == own + held > own
        served.reconfigure(config | {"memory": {"CPU": own + int(1.5 * held)}})
        until(lambda: 0 < served.metric("prompt_cache_memory_bytes") < held)


def test_short_turns_of_two_keys_are_each_read_once():
    config = {"models": {"chat": puppet_model(context=8192, shared_kv=True)}, "api_keys": [ANN, BOB]}
    with Served(config, key="ann") as served:
        histories = {key: [{"role": "system", "content": filler(2000, at)}] for at, key in enumerate(KEYS)}
        before = dict.fromkeys(KEYS, 0)
        for turn in range(5):
            for key, messages in histories.items():
                messages.append({"role": "user", "content": f"Go on to step {turn}."})
                body, headers = {"messages": messages, "max_tokens": 4}, {"Authorization": f"Bearer {key}"}
                answer = served.post("/v1/chat/completions", body, headers=headers).json()
                messages.append(answer["choices"][0]["message"])
                assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= before[key], (key, turn)
                before[key] = answer["usage"]["prompt_tokens"]
