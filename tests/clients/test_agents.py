"""The real Codex and Claude Code commands, set up with what `connect` prints and nothing else."""

import asyncio
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import pytest
from aiohttp import web

from tests.support.served import Served
from tests.support.services.npm import installed
from tests.support.templates import OWN, REAL, SHOW_PROMPTS, model_with

KEY = "agents-key"
TASK, FAREWELL = "Work out the product.", "The product is written down."
COMMAND, OUTPUT = "expr 1234 \\* 5678 | tee product.txt", "7006652"


class Format(NamedTuple):
    template: Path
    call: Callable[[str, str], str]
    answer: str


FORMATS = {
    "qwen3.5": Format(
        REAL.get("Qwen3.5-4B", OWN / "xml-thinking.jinja"),
        lambda tool, name: (
            f"A shell can do that.\n</think>\n\n<tool_call>\n<function={tool}>\n"
            f"<parameter={name}>\n{COMMAND}\n</parameter>\n</function>\n</tool_call>"
        ),
        f"That has worked.\n</think>\n\n{FAREWELL}",
    ),
    "gpt-oss": Format(
        REAL.get("openai-gpt-oss-120b", OWN / "channels.jinja"),
        lambda tool, name: (
            "<|channel|>analysis<|message|>A shell can do that.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.{tool} <|constrain|>json<|message|>"
            f"{json.dumps({name: COMMAND})}"
        ),
        f"<|channel|>final<|message|>{FAREWELL}",
    ),
    "misplaced": Format(  # the call is JSON, and ends the thought
        REAL.get("Qwen3.5-4B", OWN / "xml-thinking.jinja"),
        lambda tool, name: (
            f"A shell can do that.\n{json.dumps({'name': tool, 'arguments': {name: COMMAND}})}"
        ),
        f"That has worked.\n</think>\n\n{FAREWELL}",
    ),
}
SHELLS = {"codex": ("exec_command", "cmd"), "claude": ("Bash", "command")}


def codex(settings, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(settings)
    program = installed("@openai/codex", "0.177.3") / ".bin" / "codex"
    return shlex.join([str(program), "exec", "--skip-git-repo-check", "-s", "workspace-write", TASK])


def claude(settings, home):
    (program, *_) = installed("@anthropic-ai/claude-code", "2.1.358").glob("@*/claude-code-*/claude")
    return settings + shlex.join([str(program), "-p", TASK, "--allowedTools", "Bash", "--max-turns", "3"])


@pytest.fixture(scope="module", params=FORMATS)
def served(request):
    form = FORMATS[request.param]
    texts = {agent: form.call(*shell) for agent, shell in SHELLS.items()} | {"closer": form.answer}
    models = {name: model_with(form.template, text, context=65536) for name, text in texts.items()}
    for model in models.values():
        model["args"] += ["--flash-attn", "off", "-ub", "64", "-ctk", "f32", "-ctv", "f32"]  # reads faster
    config = {"models": models, "api_keys": [KEY]}
    with Served(config, env=SHOW_PROMPTS, key=KEY) as served:
        yield served


class Switch:
    """A puppet would call for ever, so this passes a request that holds the tool's output to another.

    It is the agent's proxy too, and so sees and refuses whatever is meant for another host.
    """

    def __init__(self, gateway):
        self.gateway, self.turns, self.strays = gateway, [], []

    async def handle(self, request):
        if not request.raw_path.startswith("/"):
            self.strays.append(request.raw_path)
            return web.Response(status=403)
        body = await request.json() if request.can_read_body else None
        if body and body.get("tools"):
            self.turns.append(body)
            if OUTPUT in json.dumps(body):
                body = body | {"model": "closer"}
        headers = {name: value for name, value in request.headers.items() if name.lower() != "content-length"}
        url = self.gateway + request.raw_path
        async with aiohttp.request(request.method, url, json=body, headers=headers) as answer:
            return web.Response(
                status=answer.status, body=await answer.read(), content_type=answer.content_type
            )


async def run(line, **options):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_shell(
        line, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True, **options
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), 240)
    finally:
        if process.returncode is None:
            os.killpg(process.pid, 9)
    assert process.returncode == 0, (output + errors).decode()[-3000:]
    return output.decode()


def instructions(body):
    """The texts of a request that are addressed to the model as its system or developer."""
    history = body.get("messages") or body["input"]
    said = [each["content"] for each in history if each.get("role") in ("system", "developer")]
    for content in filter(None, [body.get("system"), body.get("instructions"), *said]):
        for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
            if not text.startswith("x-anthropic-billing-header"):
                yield text.strip()


@pytest.mark.parametrize("agent", [codex, claude])
async def test_an_agent_runs_a_tool_and_the_model_gets_all_its_instructions(
    served, agent, aiohttp_raw_server, tmp_path
):
    switch, home, work = Switch(served.url), tmp_path / "home", tmp_path / "work"
    url = str((await aiohttp_raw_server(switch.handle)).make_url(""))
    for folder in (home, work):
        folder.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "LLAMA_GATEWAY_KEY": KEY}
    env |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
    connect = [sys.executable, "-m", "gateway", "connect", agent.__name__, "--model", agent.__name__]
    settings = await run(shlex.join([*connect, "--url", url]), env=env)
    assert "65536" in settings and KEY not in settings

    assert FAREWELL in await run(agent(settings, home), env=env, cwd=work)
    assert (work / "product.txt").read_text().strip() == OUTPUT
    assert (len(switch.turns), switch.strays) == (2, [])
    with served.backend("closer") as backend:
        prompt = backend.get("/slots").json()[0]["prompt"]
    given = list(instructions(switch.turns[-1]))
    assert len(given) > 1
    assert [text[:80] for text in (*given, TASK, OUTPUT) if text not in prompt] == []
    assert "billing-header" not in prompt
