"""A conversation is not read twice, on real backends; and what must never be reused is not."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from tests.support.answers import RECITAL, chat, stream
from tests.support.apis import APIS
from tests.support.cluster import SECRET, front_config
from tests.support.conversations import Conversation, filler, kill, reuse_of, saves, unload
from tests.support.models.hollow import hollow_model
from tests.support.models.hybrid import hybrid
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.models.vision import png_url, vision_model
from tests.support.served import ONE_THREAD, TOOLS_TEMPLATE, Served, chat_model, until

KEYS = [{"name": "ann", "key": "ann", "admin": True}, {"name": "bob", "key": "bob"}]
CHAT = "/v1/chat/completions"


def cached_in(folder, **more):
    return {"prompt_cache": {"size": "1GiB", "dir": str(folder)} | more}


def roomy(**changes):
    return puppet_model(**{"context": 8192} | changes)


def assert_restored(turn):
    assert (turn.source, turn.reason) == ("disk", None) and turn.read <= 0.05, turn


def test_the_starter_goes_on_after_each_disturbance_as_if_there_had_been_none(fetched, tmp_path):
    """The opening is read once. The second gateway begins with what the first had saved of it."""
    models = {"chat": chat_model(context=2048, slots=1), "other": puppet_model()}
    config = {"models": models, "max_loaded": 1, "timeouts": {"stall": 240}}
    first, conversation = Conversation(1, tokens=1500), Conversation(1)

    def next_turn(served, of=conversation):
        """On the CPU, attention takes several times longer for a batch of under 64 tokens."""
        return of.turn(served, f"Here is your next task, which is easy. {RECITAL}", max_tokens=6)

    with Served(config | cached_in(tmp_path / "first")) as served:
        served.http.timeout = 280
        assert first.turn(served).prompt > 1500
        until(lambda: saves(served))
        shutil.copytree(tmp_path / "first", tmp_path / "second")
        conversation.messages = list(first.messages)
        undisturbed = [next_turn(served, first) for _ in range(4)]
    assert all(turn.source == "memory" and turn.text for turn in undisturbed)

    with Served(config | cached_in(tmp_path / "second")) as served:
        turns = [next_turn(served)]
        served.post(CHAT, chat(model="other", max_tokens=1)).raise_for_status()
        assert not served.pids("chat")
        turns.append(next_turn(served))
        until(lambda: saves(served) == 2)
        kill(served)
        turns.append(next_turn(served))

        served.reconfigure(served.config | {"models": models | {"chat": models["chat"] | {"replicas": 2}}})
        until(lambda: len(served.pids("chat")) == 2 and saves(served) == 3)
        again = {"model": "chat", "messages": conversation.messages[:-1], "max_tokens": 1}
        home = reuse_of(served, served.post(CHAT, again).headers).replica
        pid = next(each["pid"] for each in served.model("chat")["replicas"] if each["id"] == home)
        with ThreadPoolExecutor() as threads:
            os.kill(pid, signal.SIGSTOP)  # so that this request keeps its only slot
            try:
                threads.submit(served.post, CHAT, again)
                until(lambda: served.model("chat")["busy"])
                turns.append(next_turn(served))
            finally:
                os.kill(pid, signal.SIGCONT)
        assert turns[-1].replica != home
    for turn in turns:
        assert_restored(turn)
    assert [turn.text for turn in turns] == [turn.text for turn in undisturbed]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@pytest.fixture(scope="module")
def running(fetched, folder):
    models = {
        "chat": roomy(),
        "shared": roomy(shared_kv=True, slots=4),
        "cramped": roomy(slots=1, args=[*ONE_THREAD, "--cache-ram", "0"]),
        "pair": roomy(slots=1, replicas=2),
        # That build saves no checkpoints, so these two cannot go back in a restored state.
        "recurrent": hollow_model("mamba-tiny", context=4096, slots=1, llama_build=9222),
        "windowed": hollow_model("gemma3-tiny", context=4096, slots=1, llama_build=9222),
    }
    with Served(
        {"models": models, "api_keys": KEYS, "open": ["slots"]} | cached_in(folder), key="ann"
    ) as served:
        yield served


@pytest.fixture
def served(running):
    running.post("/admin/clear-cache", {}).raise_for_status()
    return running


def stored(served, conversation):
    """Has its first turn, and leaves it on disk alone."""
    before = saves(served)
    conversation.turn(served)
    unload(served, conversation.model)
    until(lambda: saves(served) > before)
    return conversation


def test_every_api_and_a_raw_prompt_are_restored_to_a_shared_cache(served):
    conversations = [Conversation(api, "shared", api=api) for api in APIS]
    raw = {"model": "shared", "prompt": filler(2000, "raw"), "max_tokens": 1}
    for count, each in enumerate(conversations, int(saves(served)) + 1):
        assert each.turn(served, each.api).reason == "a new conversation"
        until(lambda: saves(served) == count)  # noqa: B023
    served.post("/v1/completions", raw)
    unload(served, "shared")
    for each in conversations:
        assert_restored(each.turn(served, stream=True))
    assert_restored(
        reuse_of(served, served.post("/v1/completions", raw | {"prompt": raw["prompt"] + " So"}).headers)
    )
    # Each restore moved the others to memory.
    again = [each.turn(served) for each in conversations]
    assert all(turn.source == "memory" and turn.read <= 0.05 for turn in again), again
    assert served.metric("prompt_cache_restored_tokens_total") > 9000 and served.metric("prompt_cache_bytes")


def test_a_conversation_is_saved_before_its_slot_goes_to_another(served):
    first, second = Conversation(2, "cramped"), Conversation(3, "cramped")
    first.turn(served)
    second.turn(served)
    assert_restored(first.turn(served))


def test_a_new_conversation_reuses_a_long_system_prompt(served):
    stored(served, Conversation(4))
    assert_restored(Conversation(4).turn(served, "Something else."))


def test_a_replica_hands_over_what_it_has_not_saved(served):
    served.post(CHAT, chat(model="pair"))
    until(lambda: len(served.pids("pair")) == 2)
    home = Conversation(5, "pair").turn(served).replica
    moved = Conversation(5, "pair").turn(served, "Something else.")
    assert moved.replica != home
    assert (moved.source, moved.reason) == ("memory", None) and moved.read <= 0.05


def test_an_answer_whose_backend_dies_goes_on_from_the_saved_state(served):
    conversation = stored(served, Conversation(6))
    messages = [*conversation.messages, {"role": "user", "content": "Go on."}]
    body = chat(messages=messages, max_tokens=300, grammar='root ::= "ab"{50}')
    served.post(CHAT, chat())
    (pid,) = served.pids("chat")
    before = served.metric("prompt_cache_operations_total", operation="restore", outcome="ok")
    answer = stream(served, CHAT, body, after=4, then=lambda: os.kill(pid, signal.SIGKILL))
    assert answer.text == "ab" * 50
    assert served.metric("prompt_cache_operations_total", operation="restore", outcome="ok") == before + 2


def test_a_paused_answer_goes_on_from_its_saved_state(served):
    messages = [*Conversation(15).messages, {"role": "user", "content": "Go on."}]
    body = chat(
        model="cramped", messages=messages, max_tokens=300, grammar='root ::= "ab"{50}', service_tier="flex"
    )
    before = served.metric("prompt_cache_restored_tokens_total")
    unload(served, "cramped")
    answer = stream(
        served, CHAT, body, after=4, then=lambda: served.post(CHAT, chat(model="cramped", max_tokens=1))
    )
    assert answer.text == "ab" * 50 and served.metric("pauses_total") == 1
    assert served.metric("prompt_cache_restored_tokens_total") > before + 2000


def flip(state):
    data = bytearray(state.read_bytes())
    data[-100] ^= 1
    state.write_bytes(data)


DAMAGE = {
    "truncated": lambda state: os.truncate(state, 5000),
    "one bit": flip,
    "foreign": lambda state: state.write_bytes(b"GGUF".ljust(state.stat().st_size)),
    "removed folder": lambda state: shutil.rmtree(state.parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_a_miss_and_a_log_line(served, folder, damage):
    """It is long, or a puppet would read it faster than a restore, and the damage would go unseen."""
    conversation, logged = stored(served, Conversation(damage, tokens=6000)), len(served.log)
    served.post(CHAT, chat())
    pids, before = served.pids("chat"), saves(served)
    DAMAGE[damage](*folder.glob("*/*.state"))
    turn = conversation.turn(served)
    assert turn.read > 0.9 and turn.reason and SMALL_TALK.startswith(turn.text)
    assert "prompt cache" in served.log[logged:] and served.pids("chat") == pids
    until(lambda: saves(served) > before)


def test_keys_do_not_share_and_each_can_be_cleared(served, folder):
    ann = stored(served, Conversation(7))
    bob = Conversation(7, key="bob")
    assert bob.turn(served).source == "none"
    assert served.post("/admin/clear-cache", {}, headers={"Authorization": "Bearer bob"}).status_code == 403
    assert served.post("/admin/clear-cache", {"keys": "bob"}).status_code == 400
    served.post("/admin/clear-cache", {"key": "bob"}).raise_for_status()
    unload(served)  # which must not write again what was cleared
    assert [each.stat().st_mode & 0o777 for each in folder.glob("*/*")] == [0o600, 0o600]
    assert_restored(ann.turn(served))
    served.http.post("/admin/clear-cache").raise_for_status()
    assert not list(folder.glob("*/*"))


def test_a_client_cannot_reach_the_folder_through_the_slot_routes(served, folder):
    refused = served.post("/slots/0?action=save&model=chat", {"filename": "mine"})
    assert refused.json()["error"]["reason"] == "unsupported_by_backend" and not list(folder.glob("*/mine"))


def test_a_sliding_window_goes_on_from_the_end_and_stops_trying_from_further_back(served):
    conversation = Conversation(8, "windowed", 250)
    conversation.messages += [
        {"role": "user", "content": filler(200, 0)},
        {"role": "assistant", "content": "So."},
    ]
    stored(served, conversation)
    assert_restored(conversation.turn(served))
    unload(served, "windowed")
    restores = []
    for text in ("One.", "Two."):
        served.post(CHAT, chat(filler(10, text), model="windowed", max_tokens=1))
        turn = Conversation(8, "windowed", 250).turn(served, text)
        restores.append(served.metric("prompt_cache_operations_total", model="windowed", operation="restore"))
    assert restores == [2, 2] and turn.source != "disk"


def test_a_recurrent_state_goes_on_from_its_end_and_is_tried_once_from_further_back(served):
    conversation, says = Conversation(16, "recurrent", 300), {"logit_bias": [[1, 100]]}
    conversation.turn(served, **says)
    unload(served, "recurrent")
    assert_restored(conversation.turn(served, **says))
    unload(served, "recurrent")
    for text in ("One.", "Two."):
        served.post(CHAT, chat(filler(10, text), model="recurrent", max_tokens=1))
        turn = Conversation(16, "recurrent", 300).turn(served, text, **says)
        assert turn.source != "disk" and turn.text == "ab" * 8
        assert served.metric("prompt_cache_operations_total", model="recurrent", operation="restore") == 2


@pytest.mark.parametrize("kind", ["hybrid", "mtp", "draft"])
def test_a_turn_after_a_swap_reads_a_tenth_at_most(fetched, tmp_path, kind):
    """The template drops the thought that it opened, so the model must go back to a checkpoint."""
    source = {"hybrid": hybrid(), "mtp": hybrid("qwen35", mtp=True), "draft": puppet(SMALL_TALK)}[kind]
    args = [*ONE_THREAD, "--chat-template-file", str(TOOLS_TEMPLATE.parent / "templates/xml-thinking.jinja")]
    args += ["--model-draft", str(source), "--spec-type", "draft-simple"] * (kind == "draft")
    models = {"chat": {"source": str(source), "context": 2048, "args": args}, "other": puppet_model()}
    with Served({"models": models, "max_loaded": 1} | cached_in(tmp_path)) as served:
        conversation = Conversation(18, tokens=1000)
        conversation.turn(served, grammar='root ::= "Yes."')
        served.post(CHAT, chat(model="other", max_tokens=1)).raise_for_status()
        turn = conversation.turn(served, grammar='root ::= "No."')
        assert (turn.source, turn.text) == ("disk", "No.") and turn.read <= 0.1, turn


def test_a_conversation_with_an_image_is_restored(fetched, tmp_path):
    image = {"type": "image_url", "image_url": {"url": png_url("red")}}
    with Served(
        {"models": {"chat": vision_model(tmp_path) | {"context": 512}}} | cached_in(tmp_path / "prompts")
    ) as served:
        conversation = Conversation(19, tokens=300)
        conversation.messages += [
            {"role": "user", "content": [image]},
            {"role": "assistant", "content": "So."},
        ]
        turn = stored(served, conversation).turn(served)
        assert turn.source == "disk" and turn.read <= 0.1, turn


def write_adapter(path, alpha):
    """Of the puppet, whose words it leaves as they are."""
    tensor = next(each for each in gguf.GGUFReader(puppet(SMALL_TALK)).tensors if "attn_q" in each.name)
    out, (inputs, outputs) = gguf.GGUFWriter(path, "llama"), map(int, tensor.shape)
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", alpha)
    out.add_tensor(f"{tensor.name}.lora_a", np.zeros((1, inputs), np.float32))
    out.add_tensor(f"{tensor.name}.lora_b", np.zeros((outputs, 1), np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def test_a_state_is_tied_to_its_adapter_and_not_kept_while_callers_may_scale_that(fetched, tmp_path):
    write_adapter(adapter := tmp_path / "adapter.gguf", 1)
    model = roomy(slots=1, args=[*ONE_THREAD, "--lora-scaled", f"{adapter}:0.5"])
    with Served({"models": {"chat": model}} | cached_in(tmp_path / "prompts")) as served:
        conversation = stored(served, Conversation(17, tokens=1000))
        assert_restored(conversation.turn(served))
        unload(served)
        write_adapter(adapter, 2)
        assert conversation.turn(served).source == "none"
        unload(served)
        served.reconfigure(served.config | {"open": ["lora"]})
        assert conversation.turn(served).source == "none" and "`lora` is open" in served.log


def test_other_weights_builds_files_or_cache_settings_get_no_state(fetched, tmp_path):
    weights, extra = tmp_path / "weights.gguf", tmp_path / "template.jinja"
    shutil.copy(puppet(SMALL_TALK), weights)
    shutil.copy(chat_model()["args"][-1], extra)
    model = {
        "source": str(weights),
        "context": 2048,
        "slots": 1,
        "args": [*ONE_THREAD, "--chat-template-file", str(extra)],
    }
    config = {"models": {"chat": model}} | cached_in(tmp_path / "prompts")
    with Served(config) as served:
        conversation = stored(served, Conversation(9, tokens=1000))

        def source(change=None, **top):
            served.reconfigure(config | top | {"models": {"chat": model | (change or {})}})
            turn = conversation.turn(served)
            unload(served)
            return turn.source

        assert source({"context": 4096}) == "disk"
        assert source({"args": [*model["args"], "--cache-type-k", "f32"]}) == "none"
        assert [source(llama_build=9222), source(llama_build=9222)] == ["none", "disk"]
        extra.write_bytes(extra.read_bytes())  # any file that `args` name
        assert source() == "none"
        times = weights.stat()
        flip(weights)
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert source() == "none"
        assert not served.metric("prompt_cache_operations_total", outcome="error")


def test_a_write_that_fails_costs_a_miss_and_a_log_line(fetched, tmp_path):
    """A limit on the size of files stands in for a full disk."""
    server = tmp_path / "llama-server"
    server.write_text(f'#!/bin/sh\nulimit -f 20\nexec "{fetched[9222].server}" "$@"\n')
    server.chmod(0o700)
    with Served(
        {"models": {"chat": roomy()}, "llama_server": str(server)} | cached_in(tmp_path / "prompts")
    ) as served:
        conversation = Conversation(10, tokens=1000)
        conversation.turn(served)
        until(lambda: "prompt cache save failed" in served.log and not list(tmp_path.glob("prompts/*/*")))
        assert conversation.turn(served).source == "memory"
        unload(served)
        assert conversation.turn(served).reason == "evicted"


def test_a_backend_that_cannot_save_holds_up_a_swap_for_a_bounded_time(fetched, tmp_path):
    config = {"models": {"chat": roomy(), "other": roomy()}, "max_loaded": 1} | cached_in(
        tmp_path, max_wait=0.2
    )
    with Served(config) as served:
        served.post(CHAT, chat())
        (pid,) = served.pids("chat")
        served.post(CHAT, chat(filler(1000, 11))).raise_for_status()
        os.kill(pid, signal.SIGSTOP)
        served.post(CHAT, chat(model="other")).raise_for_status()
        assert "save failed" not in served.log  # it was given up, long before it could time out


def test_a_front_sends_a_conversation_to_its_state_where_the_model_is_not_loaded(fetched, tmp_path):
    def node(name):
        config = {
            "models": {"chat": roomy(defaults={"reasoning_effort": "none"})},
            "cluster_secret": SECRET,
            "api_keys": KEYS,
        }
        return Served(config | cached_in(tmp_path / name, share=True), key=SECRET)

    with (
        node("a") as one,
        node("b") as other,
        Served(
            front_config([one.url, other.url], api_keys=KEYS, prompt_cache={"share": True}), key="ann"
        ) as front,
    ):
        conversation = Conversation(12)
        home, elsewhere = (
            (one, other) if conversation.turn(front).replica.startswith(one.url + "/") else (other, one)
        )
        unload(home)
        until(lambda: home.http.get("/status").json()["saved"])
        assert "saved" not in home.http.get("/status", headers={"Authorization": "Bearer bob"}).json()
        elsewhere.post(CHAT, chat())
        until(
            lambda: (
                [
                    each["id"].startswith(elsewhere.url)
                    for each in front.model("chat")["replicas"]
                    if each["pid"]
                ]
                == [True]
            )
        )
        front.post(
            "/admin/clear-cache", {"model": "absent"}
        ).raise_for_status()  # after which it polls each node
        conversation.key = "bob"  # `share` lets him go on
        turn = conversation.turn(front)
        assert_restored(turn)
        assert turn.replica.startswith(home.url)
        front.post("/admin/clear-cache", {}).raise_for_status()
        assert not list(tmp_path.glob("*/*/*"))
        Conversation(14, tokens=1000).turn(home)
        home.process.terminate()
        assert (
            home.process.wait(60) == 0 and len(list(tmp_path.glob("*/*/*.state"))) == 1
        )  # saved on its way out


def test_without_the_key_nothing_is_saved_and_misses_are_still_explained(puppet_gateway):
    conversation = Conversation(13, tokens=300)

    def reason(**fields):
        return conversation.turn(puppet_gateway, **fields).reason

    assert [reason(text="A question of its own."), reason()] == ["a new conversation", None]
    conversation.messages[0] = {
        "role": "system",
        "content": "It is 12:01. " + conversation.messages[0]["content"],
    }
    assert reason() == "the system prompt changed"
    assert reason(cache_prompt=False) == "the request has `cache_prompt: false`"
    assert not saves(puppet_gateway) and not puppet_gateway.metric("prompt_cache_bytes")
    assert puppet_gateway.metric("prompt_cache_misses_total", reason="system") >= 1
