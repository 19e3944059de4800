"""The Vercel AI SDK and openai-agents each hold a conversation with a tool, on their default settings."""

import json
import os

import agents
import aiohttp
import openai
import pytest
from aiohttp import web

from tests.clients.test_agents import run
from tests.support.served import Served
from tests.support.services.npm import installed
from tests.support.templates import OWN, SHOW_PROMPTS, last_prompt, model_with

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
ANSWER = "It is mild there."
SAYS = {"caller": f"I will look.\n</think>\n\n{CALL}", "closer": f"Now I know.\n</think>\n\n{ANSWER}"}
WHOLE = [
    part for turn in "123" for part in (f"Question {turn}", "<function=weather>", f"Reading {turn}", ANSWER)
]
VERCEL = """
import { generateText, stepCountIs, streamText, tool } from "AI/ai/dist/index.js";
import { z } from "AI/zod/index.js";
import { openai } from "OPENAI/@ai-sdk/openai/dist/index.js";

let readings = 0;
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: () => `Reading ${++readings}` });
const [model, messages] = [openai("caller"), []];
for (const [turn, ask] of [generateText, streamText, generateText].entries()) {
  messages.push({ role: "user", content: `Question ${turn + 1}` });
  const result = await ask({ model, tools: { weather }, messages, stopWhen: stepCountIs(2) });
  console.log(await result.text);
  messages.push(...(await result.responseMessages));
}
"""


@pytest.fixture(scope="module")
def served(fetched):
    models = {name: model_with(OWN / "xml-thinking.jinja", says) for name, says in SAYS.items()}
    with Served({"models": models, "open": ["slots"]}, env=SHOW_PROMPTS) as served:
        yield served


@pytest.fixture
async def switch(served, aiohttp_raw_server):
    """A puppet would call for ever, so this passes a request that ends in a tool's result to another."""

    async def handle(request):
        server.bodies.append(body := await request.json())
        body |= {"model": "closer"} if body["input"][-1].get("type") == "function_call_output" else {}
        async with aiohttp.request("POST", served.url + request.path, json=body) as answer:
            return web.Response(
                status=answer.status, body=await answer.read(), content_type=answer.content_type
            )

    server = await aiohttp_raw_server(handle)
    server.bodies = []
    return server


def check_last_prompt(served):
    rest = last_prompt(served, "closer")
    for part in WHOLE[:-1]:
        _, found, rest = rest.partition(part)
        assert found, part


async def test_the_vercel_ai_sdk(served, switch, tmp_path):
    script = VERCEL.replace('"AI/', f'"{installed("ai", "7.1.5")}/')
    (tmp_path / "talk.mjs").write_text(
        script.replace('"OPENAI/', f'"{installed("@ai-sdk/openai", "4.0.133")}/')
    )
    env = {"PATH": os.environ["PATH"], "OPENAI_BASE_URL": str(switch.make_url("/v1")), "OPENAI_API_KEY": "-"}
    assert (await run("node talk.mjs", env=env, cwd=tmp_path)).splitlines() == [ANSWER] * 3
    assert "item_reference" in json.dumps(switch.bodies[-1])
    check_last_prompt(served)


@pytest.mark.parametrize("chained", [False, True], ids=["whole history", "previous_response_id"])
async def test_openai_agents(served, switch, chained):
    readings, history, previous = iter("123"), [], None

    @agents.function_tool
    def weather(city: str) -> str:
        return f"Reading {next(readings)}"

    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    async with openai.AsyncOpenAI(base_url=str(switch.make_url("/v1")), api_key="-") as client:
        agents.set_default_openai_client(client, use_for_tracing=False)
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", model="caller", tools=[weather])
        for turn in "123":
            said = [*history, {"role": "user", "content": f"Question {turn}"}]
            if turn == "2":
                result = agents.Runner.run_streamed(agent, said, previous_response_id=previous)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, said, previous_response_id=previous)
            assert result.final_output == ANSWER
            history, previous = ([], result.last_response_id) if chained else (result.to_input_list(), None)
    check_last_prompt(served)
