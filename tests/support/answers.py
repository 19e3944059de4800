"""Reads an answer of the OpenAI or llama.cpp routes, streamed or not, into one form."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.support.served import until

# For tests that compare two answers. Rounding differs with the CPU, the batch and the prompt cache, so
# a near tie between two tokens may fall either way at temperature 0. This answer's first 40 have none.
RECITAL = "Repeat exactly: " + "one two three four five six seven eight nine ten " * 4 + "one two three"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@dataclass
class Answer:
    status: int
    text: str = ""
    calls: dict = field(default_factory=dict)  # by index: [name, arguments]
    finish: str | None = None
    error: dict | None = None
    usage: dict | None = None
    ids: set = field(default_factory=set)
    done: bool = False  # the terminal event came
    events: list = field(default_factory=list)

    @property
    def code(self):
        return self.error and self.error.get("reason", self.error["code"])

    def take_line(self, line):
        if line == "data: [DONE]":
            self.done = True
        elif line.startswith("data: "):
            assert not self.error, "an event follows the error"
            self.take(json.loads(line[6:]))

    def take(self, event):
        self.events.append(event)
        self.error = event.get("error")
        self.usage = event.get("usage") or self.usage
        self.ids |= {event["id"]} if "id" in event else set()
        self.text += event.get("content") or ""
        if event.get("stop"):
            self.finish, self.done = "length" if event["stop_type"] == "limit" else "stop", True
        for choice in event.get("choices", ()):
            delta = choice.get("delta") or choice.get("message") or {}
            self.text += choice.get("text") or delta.get("content") or ""
            self.finish = choice.get("finish_reason") or self.finish
            for at, call in enumerate(delta.get("tool_calls") or ()):
                whole = self.calls.setdefault(call.get("index", at), ["", ""])
                whole[0] += call["function"].get("name", "")
                whole[1] += call["function"].get("arguments", "")


def read(response):
    answer = Answer(response.status_code)
    if response.headers["content-type"].startswith("text/event-stream"):
        for line in response.text.split("\n"):
            answer.take_line(line)
    else:
        answer.take(response.json())
        answer.done = True
    return answer


def stream(served, path, body, after=0, then=None):
    """Streams a request, and calls `then` once the text is `after` characters long."""
    with served.http.stream("POST", path, json=body | {"stream": True}) as response:
        if response.status_code != 200:
            response.read()
            return read(response)
        answer, pending = Answer(200), ""
        for chunk in response.iter_text():
            *lines, pending = (pending + chunk).split("\n")
            for line in lines:
                answer.take_line(line)
            if then and len(answer.text) + sum(len(call[1]) for call in answer.calls.values()) >= after:
                then, _ = None, then()
        assert then is None, "the answer ended too early to be disturbed"
    return answer


def together(served, bodies):
    """Completions of one model, whose backend is frozen until all of them are on it."""
    name = bodies[0]["model"]
    served.post("/v1/completions", {"model": name, "prompt": "Hi", "max_tokens": 1}).raise_for_status()
    (pid,) = served.pids(name)
    with ThreadPoolExecutor(len(bodies)) as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            answers = [threads.submit(served.post, "/v1/completions", body) for body in bodies]
            until(lambda: served.model(name)["busy"] == len(bodies))
        finally:
            os.kill(pid, signal.SIGCONT)
    return [read(each.result()) for each in answers]


def chat(text="Say hello.", **fields):
    return {"model": "chat", "messages": [{"role": "user", "content": text}], "temperature": 0} | fields
