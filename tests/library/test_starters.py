"""The converted starters on the real llama-server, against the original checkpoints.

The starters come from the user's cache: after a change to the converter, remove them there first.
The expected values come from transformers 5.27.1 on torch 2.13.0, in float32. Tolerances allow for Q8_0.
"""

import asyncio
import tempfile
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL

import aiohttp
import pytest

from gateway.core.model import Kind
from gateway.library.models.header import read_card
from gateway.library.store import Store

CHAT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANK = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)

both_builds = pytest.mark.parametrize("build", [None, 9222])


@asynccontextmanager
async def serving(build, source, *flags):
    engine, model = await Store().engine(build), await Store().fetch(source)
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/s.sock"
        arguments = ["--model", model, "--host", socket, "--ctx-size", "512", "--threads", "1", *flags]
        server = await asyncio.create_subprocess_exec(engine.server, *arguments, stdout=DEVNULL)
        connector = aiohttp.UnixConnector(socket, force_close=True)
        try:
            async with aiohttp.ClientSession(
                "http://backend", connector=connector, raise_for_status=True
            ) as http:

                async def post(path, **body):
                    async with http.post(path, json=body) as response:
                        return await response.json()

                while True:
                    assert server.returncode is None
                    with suppress(aiohttp.ClientError):
                        async with http.get("/health"):
                            break
                    await asyncio.sleep(0.05)
                yield post
        finally:
            with suppress(ProcessLookupError):
                server.kill()
            await server.wait()


@both_builds
async def test_the_chat_model_tokenizes_and_predicts_like_the_original(build):
    async with serving(build, CHAT, "--jinja") as post:
        text = "In 1984, naïve cafés cost $12.50 — 你好!\n\n  it's"
        tokens = (await post("/tokenize", content=text, add_special=True))["tokens"]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        rendered = (await post("/apply-template", messages=question))["prompt"]
        answer = await post("/completion", prompt=PROMPT, temperature=0, n_predict=7, n_probs=1)
    assert tokens == [
        788, 216, 33, 41, 40, 36, 28, 15486, 46494, 20879, 17842, 1708, 1885, 33, 34, 30, 37, 32,
        1841, 216, 18645, 250, 48392, 138, 17, 8866, 357, 506,
    ]  # fmt: skip
    assert rendered == PROMPT
    assert (answer["tokens_evaluated"], answer["content"]) == (37, "The capital of France is Paris.")
    logprobs = [token["logprob"] for token in answer["completion_probabilities"]]
    assert logprobs == pytest.approx([-0.185, -0.003, -0.014, -0.001, -0.035, -0.013, -0.254], abs=0.08)


@both_builds
async def test_the_embedding_model_tokenizes_and_embeds_like_the_original(build):
    async with serving(build, EMBED, "--embeddings") as post:
        tokens = (await post("/tokenize", content="Unaffable cafés cost $12.50, 你好!", add_special=True))[
            "tokens"
        ]
        answer = await post("/v1/embeddings", input="This is an example sentence")
    assert tokens == [101, 14477, 20961, 3468, 23812, 3465, 1002, 2260, 1012, 2753, 1010, 100, 100, 999, 102]
    every_24th = [
        0.0677, -0.0569, 0.0483, -0.0349, -0.0483, 0.0245, -0.0644, -0.0002,
        -0.0316, -0.0368, 0.124, -0.0002, 0.1147, -0.0025, 0.0294, 0.001,
    ]  # fmt: skip
    assert answer["data"][0]["embedding"][::24] == pytest.approx(every_24th, abs=0.006)


@pytest.mark.parametrize(
    ("source", "facts"),
    [
        (CHAT, (Kind.CHAT, 8192, 49_152, 23_040)),
        (EMBED, (Kind.EMBEDDING, 512, 30_522, 0)),
        (RERANK, (Kind.RERANK, 512, 30_522, 0)),
    ],
)
async def test_the_starters_describe_themselves(source, facts):
    card = read_card(await Store().fetch(source))
    assert (card.kind, card.trained_context, card.n_vocab, card.kv_bytes_per_token) == facts
