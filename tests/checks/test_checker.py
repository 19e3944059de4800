"""An answer that the gateway cannot hold to its grammar is not called finished."""

import pytest

from gateway.checks.cache import VerdictCache
from gateway.checks.checker import Checker
from gateway.checks.contract import Contract
from gateway.checks.grammars import GrammarTarget
from gateway.checks.sandbox.sandbox import Caps, Sandbox
from gateway.dialects.answer import Choice


async def is_cut(contract, text, stops, caps=None):
    sandbox = Sandbox(caps)
    try:
        checker = Checker(sandbox, VerdictCache(2**20, lambda _: None))
        return await checker.verify(contract, Choice([text]), False, "", stops)
    finally:
        await sandbox.close()


@pytest.fixture
async def target(fetched):
    return GrammarTarget("build", fetched[None].library, 49152, None)


async def test_a_match_that_overruns_its_cap_is_a_cut(target):
    grammar, text = 'root ::= ("(" root ")")*', "(" * 10**6 + ")" * 10**6
    assert await is_cut(Contract(target, grammar, grammar), text, False, Caps(cpu_seconds=1.5))


@pytest.mark.parametrize("stops", [False, True])
async def test_a_lazy_grammar_may_have_been_cut_by_a_stop_string(target, stops):
    assert await is_cut(Contract(target, None, 'root ::= "<a>b</a>"'), "so <a>", stops) is stops
