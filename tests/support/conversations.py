"""Long conversations, and what the gateway says that it reused of each turn."""

import os
import random
import signal
from types import SimpleNamespace

from tests.support.apis import ask
from tests.support.served import until

_WORDS = "the herd crossed a high plain before winter while traders counted wool and salt near an old bridge"


def filler(tokens, seed):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=tokens)) + "."


class Conversation:
    def __init__(self, seed, model="chat", tokens=2000, api="chat", key=None):
        self.messages = [{"role": "system", "content": filler(tokens, seed)}]
        self.model, self.api, self.key = model, api, key

    def turn(self, served, text="Go on.", **fields):
        """Its `read` is the share of the prompt that was not reused."""
        self.messages.append({"role": "user", "content": text})
        body = {"model": self.model, "messages": self.messages, "temperature": 0, "max_tokens": 8} | fields
        said = ask(
            served, self.api, body, headers={"Authorization": f"Bearer {self.key}"} if self.key else None
        )
        assert said.status == 200 and not said.error, said.error
        self.messages.append({"role": "assistant", "content": said.text})
        return reuse_of(served, said.headers, text=said.text)


def reuse_of(served, headers, **more):
    def ended():
        record = served.http.get(f"/requests/{headers['x-request-id']}").json()
        return record["code"] != "running" and record

    record = until(ended)
    prompt = record["usage"]["prompt_tokens"]
    read = 1 - record["usage"]["cached_tokens"] / prompt
    return SimpleNamespace(**record["cache"], prompt=prompt, read=read, replica=record["replica"], **more)


def saves(served):
    return served.metric("prompt_cache_operations_total", operation="save", outcome="ok")


def unload(served, model="chat"):
    served.post("/admin/unload", {"model": model}).raise_for_status()
    until(lambda: not any(each["pid"] for each in served.model(model)["replicas"]))


def kill(served, model="chat"):
    pids = served.pids(model)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not set(pids) & set(served.pids(model)))
