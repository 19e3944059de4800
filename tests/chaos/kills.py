"""Kills the backend under streams of every API, at seeded points, and checks what their clients got.

python -m tests.chaos.kills --seed 1 --streams 100
"""

import argparse
import contextlib
import json
import os
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import jsonschema_rs

from gateway.checks.gbnf import matches
from tests.support.answers import chat
from tests.support.apis import APIS, ask, tool
from tests.support.served import ONE_THREAD, Served, chat_model, until
from tests.support.templates import OWN

TOKENS = 30  # that every answer is likely to have
WORDS = {
    "type": "array",
    "items": {"enum": ["red fox", "grey owl", "brown hare"]},
    "minItems": 8,
    "maxItems": 8,
}
REPORT = {
    "type": "object",
    "properties": {"seen": WORDS},
    "required": ["seen"],
    "additionalProperties": False,
}
GRAMMAR = 'root ::= item (", " item){9} "."\nitem ::= ("red" | "grey" | "brown") " " ("fox" | "owl" | "hare")'
STORY = "Tell a long story about a fox."
KINDS = {
    "text": chat(STORY, max_tokens=TOKENS + 10, tools=[tool("clock")], model="plain"),
    "reasoning": chat(STORY, max_tokens=TOKENS + 10, model="thinker"),
    "call": chat(
        "Call the report tool.", tools=[tool("report", seen=WORDS)], parallel_tool_calls=False, max_tokens=200
    ),
    "schema": chat("List animals.", schema=REPORT, max_tokens=200),
    "grammar": chat("List animals.", grammar=GRAMMAR, max_tokens=200),
}


def gateway():
    def model(template):
        return chat_model(slots=len(APIS), args=[*ONE_THREAD, "--chat-template-file", str(OWN / template)])

    thinker, plain = model("xml-thinking.jinja"), model("xml-calls.jinja")
    return Served({"models": {"chat": chat_model(slots=len(APIS)), "plain": plain, "thinker": thinker}})


def fault_of(kind, body, said, before):
    """What is wrong with an answer, of which the client had `before` when its backend was killed."""
    whole = said.reasoning + said.text
    if said.error or said.cut is None:
        return f"did not finish: {said.error}"
    if len(before) > 20 and before in whole[len(before) :] and kind in ("text", "reasoning"):
        return f"repeats itself: {whole!r}"
    if said.generated > body["max_tokens"]:
        return f"has {said.generated} tokens"
    if kind == "reasoning" and not said.reasoning.startswith(before[:20]):
        return f"lost its reasoning: {said}"
    if kind == "grammar" and not matches(GRAMMAR, said.text):
        return f"breaks its grammar: {said.text!r}"
    for text in [said.text] if kind == "schema" else [call[1] for call in said.calls if kind == "call"]:
        with contextlib.suppress(ValueError):
            if jsonschema_rs.is_valid(REPORT, json.loads(text)):
                continue
        return f"breaks its schema: {text!r}"
    return None


def kill_once(served, kind, draw):
    """One stream in each API. Returns how many of them the kill hit, and their faults."""
    bodies = [KINDS[kind] | {"stream": True, "temperature": 0.8, "seed": draw.getrandbits(30)} for _ in APIS]
    model, so_far = bodies[0]["model"], dict.fromkeys(APIS, "")

    def run(api, body):
        return ask(served, api, body, lambda said: so_far.update({api: said.reasoning + said.text}))

    def disturbed():
        return served.metric("resumes_total") + served.metric("retries_total", reason="backend")

    with ThreadPoolExecutor(len(APIS)) as threads:
        list(threads.map(run, APIS, [body | {"max_tokens": 1} for body in bodies]))  # warms the caches
        so_far.update(dict.fromkeys(APIS, ""))
        (pid,), hit = served.pids(model), disturbed()
        point = served.metric("generated_tokens_total") + draw.randrange(2, TOKENS - 5) * len(APIS)
        answers = [threads.submit(run, api, body) for api, body in zip(APIS, bodies, strict=True)]
        until(
            lambda: served.metric("generated_tokens_total") >= point or all(each.done() for each in answers)
        )
        os.kill(pid, signal.SIGKILL)
        before = dict(so_far)
    found = {
        api: fault_of(kind, bodies[0], each.result(), before[api])
        for api, each in zip(APIS, answers, strict=True)
    }
    return int(disturbed() - hit), [f"{kind} on {api} {fault}" for api, fault in found.items() if fault]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--streams", type=int, default=100)
    options = parser.parse_args()
    draw, kinds, killed, faults = random.Random(options.seed), cycle(KINDS), Counter(), []
    with gateway() as served:
        while killed.total() < options.streams:
            hit, found = kill_once(served, kind := next(kinds), draw)
            killed[kind] += hit
            faults += found
        methods = {each: served.metric("resumes_total", method=each) for each in ("prefill", "replay")}
    print(
        *faults,
        f"{killed.total()} streams killed {dict(killed)}, resumed by {methods}: {len(faults)} faults",
        sep="\n",
    )
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
