"""The real Ollama as an `api: openai` backend, reached by the SDK of each API."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
from typing import Literal

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from pydantic import BaseModel

from gateway.library import conda
from gateway.library.store import Store
from tests.support.apis import APIS, ask, tool
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.served import CHAT, EMBED, Served, until

HELLO = [{"role": "user", "content": "Name a country."}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
THOUGHT = (
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"  # Ollama holds a schema back until its end
)
TEMPLATE = """{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
THOUGHT{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


class Country(BaseModel):
    country: Literal["France", "Italy"]


class Ollama:
    def __init__(self, home):
        prefix = Store().root / "tools" / "ollama"
        asyncio.run(conda.install(["ollama 0.24.* cpu*"], prefix))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.program, self.home = prefix / "bin" / "ollama", home
        self.env = {"HOME": str(home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        self.env |= {"OLLAMA_MAX_LOADED_MODELS": "5", "OLLAMA_CONTEXT_LENGTH": "1024"}

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(
            [self.program, "serve"], env=self.env, start_new_session=True, **quiet
        )
        until(lambda: subprocess.run([self.program, "list"], env=self.env, **quiet).returncode == 0)

    def create(self, name, file):
        recipe, template = self.home / "Modelfile", TEMPLATE.replace("THOUGHT", THOUGHT * ("caller" in name))
        recipe.write_text(f'FROM {file}\nPARAMETER num_thread 1\nTEMPLATE """{template}"""')
        subprocess.run(
            [self.program, "create", name, "-f", recipe], env=self.env, check=True, capture_output=True
        )

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def remote(fetched, tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    server.start()
    try:
        files = {"talker": puppet(SMALL_TALK), "caller": puppet(f"<think>Rain, perhaps.</think>{CALL}")}
        files |= {"chat": Store().cached(CHAT), "embed": Store().cached(EMBED)}
        for name, file in files.items():
            server.create(f"their-{name}", file)
        common = {"api": "openai", "urls": [f"{server.url}/v1"], "api_key_env": "THEIR_KEY"}
        models = {name: common | {"remote_model": f"their-{name}"} for name in (*files, "missing")}
        models |= {"mistaken": {"urls": [server.url]}, "own": puppet_model()}
        with Served({"models": models}, env={"THEIR_KEY": "only-for-ollama"}) as served:
            served.ollama = server
            yield served
    finally:
        server.kill()


@pytest.fixture
def client(remote):
    with openai.OpenAI(base_url=f"{remote.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_openais_sdk_chats_and_embeds(client):
    plain = client.chat.completions.create(model="talker", messages=HELLO)
    with client.chat.completions.stream(model="talker", messages=HELLO, max_completion_tokens=500) as stream:
        assert stream.get_final_completion().choices[0].message.content == SMALL_TALK
    assert (plain.model, plain.choices[0].message.content) == ("talker", SMALL_TALK)
    assert (
        client.chat.completions.parse(model="chat", messages=HELLO, response_format=Country)
        .choices[0]
        .message.parsed
    )
    assert client.completions.create(model="talker", prompt="Go").choices[0].text == SMALL_TALK
    vectors = client.embeddings.create(model="embed", input=["cat", "dog"], dimensions=8)
    assert [(len(each.embedding), round(math.hypot(*each.embedding), 3)) for each in vectors.data] == [
        (8, 1)
    ] * 2
    assert vectors.usage.prompt_tokens == 6


def test_openais_sdk_gets_responses(client):
    with client.responses.stream(model="talker", input="Hi", store=False) as stream:
        assert stream.get_final_response().output_text == SMALL_TALK
    assert client.responses.parse(model="chat", input="Name a country.", text_format=Country).output_parsed


def test_anthropics_sdk(remote):
    with anthropic.Anthropic(base_url=remote.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(model="talker", messages=HELLO, max_tokens=3) as stream:
            cut = stream.get_final_message()
        stopped = client.messages.create(
            model="talker", messages=HELLO, max_tokens=99, stop_sequences=[" I am"]
        )
        assert client.messages.parse(
            model="chat", messages=HELLO, max_tokens=99, output_format=Country
        ).parsed_output
    direct = {"model": "their-talker", "messages": HELLO}
    counted = httpx.post(f"{remote.ollama.url}/v1/chat/completions", json=direct, trust_env=False).json()[
        "usage"
    ]
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    assert cut.usage.input_tokens == counted["prompt_tokens"]
    assert (stopped.content[0].text, stopped.stop_sequence) == ("Hello there!", " I am")


def test_ollamas_sdk(remote):
    with ollama.Client(remote.url) as client:
        assert (
            "".join(each.message.content for each in client.chat("talker", HELLO, stream=True)) == SMALL_TALK
        )
        assert client.generate("talker", "Hi").response == SMALL_TALK
        Country.model_validate_json(
            client.chat("chat", HELLO, format=Country.model_json_schema()).message.content
        )
        assert len(client.embed("embed", "cat").embeddings[0]) == 384
        assert "talker" in {each.model.removesuffix(":latest") for each in client.list().models}


def test_ollamas_command_and_an_admin_can_load_it(remote):
    server = remote.ollama
    env = server.env | {"OLLAMA_HOST": remote.url}
    command = [server.program, "run", "--nowordwrap", "talker", "Hi"]
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=60)
    assert SMALL_TALK in done.stdout, done.stderr
    assert remote.post("/api/generate", {"model": "talker"}).json()["done_reason"] == "load"
    assert remote.post("/admin/load", {"model": "talker"}).json()["status"] == "loaded"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_and_calls(remote, api, stream):
    body = {"model": "caller", "messages": HELLO, "tools": [tool("weather", city={"type": "string"})]}
    said = ask(remote, api, body | {"stream": stream, "reasoning_effort": "low"})
    assert [(name, json.loads(given)) for name, given in said.calls] == [("weather", {"city": "Paris"})], said
    assert (said.reasoning, said.cut) == ("Rain, perhaps.", False)


def test_mistakes_in_the_config_are_named(remote):
    for model, advice in (("mistaken", "`api: openai`"), ("missing", "`remote_model`")):
        assert advice in ask(remote, "chat", {"model": model, "messages": HELLO}).error["message"]


def test_its_key_is_not_in_the_environment_of_our_own_backends(remote):
    ask(remote, "chat", {"model": "own", "messages": HELLO})
    environment = psutil.Process(remote.pids("own")[0]).environ()
    assert "PATH" in environment and "THEIR_KEY" not in environment


@pytest.mark.parametrize(
    ("api", "whom"), list(zip(APIS, ("runner", "server", "runner", "server"), strict=True))
)
def test_a_kill_in_mid_stream_ends_in_an_error(remote, api, whom):
    server, killed = remote.ollama, []

    def kill(said):
        if said.text and not killed:
            killed.extend(psutil.Process(server.process.pid).children())
            for each in killed if whom == "runner" else ():
                each.kill()
            if whom == "server":
                server.kill()

    story = [{"role": "user", "content": "Write a long story about the sea."}]
    said = ask(remote, api, {"model": "chat", "messages": story, "stream": True, "temperature": 0}, kill)
    if whom == "server":
        server.start()
    assert (bool(said.text), bool(said.error), said.cut) == (True, True, None)
    until(lambda: ask(remote, api, {"model": "chat", "messages": story, "max_tokens": 2}).cut)


def test_what_ollamas_v1_would_pass_over_is_refused_or_named(remote):
    sampled = remote.post("/api/chat", {"model": "talker", "messages": HELLO, "options": {"top_k": 1}})
    assert (sampled.status_code, sampled.headers["X-Gateway-Ignored"]) == (200, "top_k")
    raw = remote.post("/api/generate", {"model": "talker", "prompt": "Go", "raw": True})
    assert (raw.status_code, "`raw`" in raw.text) == (400, True)
    for path in ("/v1/embeddings", "/api/embed"):
        uncut = remote.post(path, {"model": "embed", "input": "cat", "truncate": False})
        assert (uncut.status_code, "`truncate`" in uncut.text) == (400, True)
