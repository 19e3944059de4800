"""Grammars against real builds of llama.cpp: their libraries, and servers that have to stay alive."""

import asyncio
import itertools
import random
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import pytest_asyncio

from gateway.checks.cache import VerdictCache
from gateway.checks.gbnf import lexer, matches
from gateway.checks.gbnf.hazards import check_structure
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.checks.grammars import Grammars, GrammarTarget
from gateway.checks.sandbox.libllama import accepts
from gateway.checks.sandbox.sandbox import Sandbox
from gateway.core.errors import Code, GatewayError, invalid
from gateway.library.store import Store
from tests.support.grammars import damaged, hazardous, ladder

pytestmark = pytest.mark.asyncio(loop_scope="module")


@asynccontextmanager
async def backend(build: int | None):
    engine = await Store().engine(build)
    model = await Store().fetch("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        socket = str(Path(folder, "llama.sock"))
        command = [engine.server, "-m", model, "--host", socket, "--threads", "1", "-c", "512", "-np", "1"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        connector = aiohttp.UnixConnector(socket, force_close=True)
        session = aiohttp.ClientSession(
            "http://llama", connector=connector, timeout=aiohttp.ClientTimeout(30)
        )

        async def ask(path, body):
            async with session.post(path, json=body) as response:
                if response.status != 200:
                    raise invalid(await response.text())
                return await response.json()

        try:
            while process.poll() is None:
                with suppress(aiohttp.ClientError, GatewayError):
                    await ask("/tokenize", {"content": "up"})
                    break
                await asyncio.sleep(0.1)
            yield GrammarTarget(str(build), engine.library, 49152, ask)
        finally:
            await session.close()
            process.kill()
            process.wait()


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=[None, 9222])
async def target(request):
    async with backend(request.param) as running:
        yield running


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox(target):  # one for each build, since a process loads only one set of libraries
    pool = Sandbox()
    yield pool
    await pool.close()


@pytest.fixture
def grammars(sandbox):
    return Grammars(sandbox, VerdictCache(1 << 24, lambda _: None))


@pytest.fixture(params=["library", "probe"])
def asked(request, target):
    return target if request.param == "library" else replace(target, library=None, n_vocab=None)


async def generate(target: GrammarTarget, grammar: str, n_predict: int = 40) -> str:
    body = {"prompt": "Hello", "grammar": grammar, "n_predict": n_predict, "temperature": 0}
    return (await target.ask("/completion", body))["content"]


async def refusal(call) -> GatewayError:
    with pytest.raises(GatewayError) as caught:
        await call
    return caught.value


async def test_a_file_from_any_editor_is_served(grammars, asked):
    text = await grammars.check('\ufeff# answer\r\nroot ::= word\r\nword ::= "yes" | "no"\r\n', asked)
    assert await generate(asked, text) in ("yes", "no")


async def test_the_builds_own_no_is_final_and_explained(grammars, asked):
    error = await refusal(grammars.check('root ::= "yes"\n  | "no"', asked))
    assert (error.code, error.details["line"], error.details["column"]) == (Code.INVALID_GRAMMAR, 2, 3)


async def test_a_token_terminal_is_taken_and_a_long_repetition_is_not(grammars, asked):
    assert await grammars.check(token := 'root ::= <|im_start|> "a"', asked) == token
    assert (await refusal(grammars.check('root ::= "a"{2500}', asked))).code is Code.INVALID_GRAMMAR


@pytest.mark.parametrize(
    "body", [r'"\x04"', r'"\U00050000"', '"a" <|im_end|>', "<[0]>", "<[99999]>", "<think>"]
)
async def test_what_this_vocabulary_cannot_produce_is_refused(grammars, asked, body):
    assert (await refusal(grammars.check(f"root ::= {body}", asked))).status in (400, 422)


async def test_an_uncommon_character_that_the_vocabulary_has_is_served(grammars, target):
    assert await generate(target, await grammars.check(r'root ::= "\x01"', target)) == "\x01"


async def test_a_grammar_that_would_hang_is_served_rewritten(grammars, target):
    text = ladder(26, '{next} "a" | {next} "b"')
    assert matches(text, await generate(target, await grammars.check(text, target)))


async def test_hazardous_grammars_are_refused_or_do_no_harm(grammars, target):
    outcomes = set()
    for seed in range(24):
        try:
            text = await grammars.check(hazardous(random.Random(seed)), target)
        except GatewayError as error:
            outcomes.add(error.status)
            continue
        output = await generate(target, text, n_predict=3)
        (result,) = await grammars.match(text, [output], target)
        assert result["valid"] or result["position"] == len(output), text
        outcomes.add(200)
    assert {200, 422} <= outcomes <= {200, 400, 422}


async def test_our_parser_and_the_library_agree(sandbox, target):
    verdicts = []
    for seed in range(1200):
        text = lexer.clean(damaged(random.Random(seed)))
        # The library stops reading at a NUL, and overlooks an undefined rule that is repeated 0 times.
        if "\0" in text or "{0}" in text:
            continue
        try:
            grammar = parse(text)
            check_structure(Outline(grammar))
        except GatewayError as error:
            if error.code is Code.UNSAFE_GRAMMAR:
                continue
            grammar = None
        if not (grammar and grammar.doubts):
            verdicts.append(grammar is not None)
            assert await sandbox.run(accepts, target.library, text) == verdicts[-1], text
    assert min(verdicts.count(True), verdicts.count(False)) > 100


async def test_a_verdict_is_asked_for_once(grammars, target):
    questions = itertools.count()

    async def ask(path, body):
        next(questions)
        return await target.ask(path, body)

    remote = replace(target, library=None, ask=ask)
    await asyncio.gather(*(grammars.check('root ::= "once"', remote) for _ in range(3)))
    await grammars.check('root ::= "once"', remote)
    assert next(questions) == 1


async def test_triggers_are_checked_against_the_grammar_and_the_vocabulary(grammars, target):
    body = {"grammar": 'root ::= "<|im_start|>" [a-z]+', "grammar_lazy": True}
    await grammars.check_triggers(
        body | {"grammar_triggers": [{"type": 0, "value": "x", "token": 1}]}, target
    )
    for trigger in ({"type": 0, "value": "x", "token": 500}, {"type": 2, "value": "(["}):
        error = await refusal(grammars.check_triggers(body | {"grammar_triggers": [trigger]}, target))
        assert error.details["param"] == "grammar_triggers"
