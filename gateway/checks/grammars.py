"""Decides whether a grammar may be sent to a backend, asking the backend what only it can know."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from gateway.checks import triggers
from gateway.checks.cache import Unanswered, VerdictCache
from gateway.checks.charsets import contains
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.hazards import Questions, Vocabulary
from gateway.checks.gbnf.model import unsafe
from gateway.checks.gbnf.remainder import remainder
from gateway.checks.gbnf.samples import alphabet, has_tokens, match_samples, spell_tokens, token_ids
from gateway.checks.gbnf.seams import check_seams
from gateway.checks.sandbox import libllama
from gateway.checks.sandbox.sandbox import Sandbox, SandboxExceeded
from gateway.checks.vocabulary import read_hidden, read_pieces, split_pieces
from gateway.core.errors import Code, GatewayError, Unexplained
from gateway.core.types import Json
from gateway.dialects.base import AskBackend

T = TypeVar("T")
PROBE_TRIES = 2  # a 500 is no verdict on a grammar


@dataclass(frozen=True)
class GrammarTarget:
    """The backend that a grammar is checked for, and the key that sent the grammar."""

    identity: str  # of the build and the vocabulary
    library: Path | None  # None where libllama is out of reach, so that the backend is probed
    n_vocab: int | None
    ask: AskBackend
    owner: str = ""  # verdicts are kept by it, or a quick one would show what another key has sent

    async def learn(self, path: str, body: Json) -> Json:
        """Asks a question that the gateway wrote, so that no error in return is the client's fault."""
        try:
            return await self.ask(path, body)
        except GatewayError as error:
            raise _unanswered(error) from None


async def _ask_nobody(path: str, body: Json) -> Json:
    raise GatewayError(Code.INVALID_REQUEST, "`model` is required to check triggers", param="model")


NO_BACKEND = GrammarTarget("", None, None, _ask_nobody)  # a schema needs none


class Grammars:
    """Runs the checks of grammars and triggers in the sandbox, and caches their verdicts."""

    def __init__(self, sandbox: Sandbox, cache: VerdictCache) -> None:
        self._sandbox = sandbox
        self._cache = cache

    async def check(self, text: str, target: GrammarTarget) -> str:
        """The text to forward, or raises `invalid_grammar` or `unsafe_grammar`."""
        if not text:  # llama-server's way to say that there is no grammar
            return text
        key = ("grammar", target.owner, target.identity, text)
        return await self._cache.get(key, sys.getsizeof(text), lambda: self._admit(text, target)) or text

    async def check_triggers(self, body: Json, target: GrammarTarget) -> list[int]:
        """Checks grammar_lazy, grammar_triggers and preserved_tokens, also against the body's grammar.

        Returns the tokens to ban, which would abort the backend by running past a trigger.
        """
        active = triggers.read_triggers(body, target.n_vocab)
        if not active:
            return []
        grammar = body.get("grammar")
        text = grammar if isinstance(grammar, str) else ""

        async def compute() -> str:
            """The tokens to ban, as text: the cache charges for the length of that."""
            spelled = [await self._spell_trigger(trigger, target) for trigger in active]
            by_token = tuple(trigger for trigger in spelled if trigger.token is not None)
            by_text = tuple(trigger for trigger in spelled if trigger.token is None)
            await self._run(triggers.check_triggers, by_token, await self._spell_grammar(text, target))
            openings = await self._run(triggers.check_triggers, by_text, lexer.clean(text))
            if not (openings and text):
                return ""
            pieces = split_pieces(await self._vocabulary(target))
            return " ".join(map(str, await self._run(triggers.overruns, openings, lexer.clean(text), pieces)))

        size = sys.getsizeof(text) + sum(2 * sys.getsizeof(trigger.value) for trigger in active)
        key = ("triggers", target.owner, target.identity, text, active)
        return _tokens(await self._cache.get(key, size, compute))

    async def hidden_tokens(self, text: str, target: GrammarTarget) -> list[int]:
        """The control tokens with which a model could meet the grammar, though no answer would show them."""
        if target.library is None:
            return []

        async def read() -> dict[int, str]:
            return await read_hidden(target.learn, await self._vocabulary(target))

        async def compute() -> str:
            ranges = await self._run(alphabet, text)

            def spells(piece: str) -> bool:
                return all(contains(ranges, ord(char)) for char in piece)

            if not (spells("<>") or spells("[]")):
                return ""
            hidden = await self._cache.get(("hidden", target.identity), 0, read)
            return " ".join(str(token) for token, piece in hidden.items() if spells(piece))

        key = ("bans", target.owner, target.identity, text)
        return _tokens(await self._cache.get(key, sys.getsizeof(text), compute))

    async def match(
        self, text: str, samples: list[str], target: GrammarTarget, ahead: bool = False
    ) -> list[Json]:
        """For each sample, whether the grammar takes it, and if not, where it stops and why."""
        spelled = await self._spell_grammar(text, target)
        return await self._sandbox.check(match_samples, spelled, samples, overrun=_too_costly, ahead=ahead)

    async def remainder(self, grammar: str, text: str) -> str | None:
        """The grammar of what may follow `text`, if that can be worked out."""
        try:
            return await self._sandbox.run(remainder, grammar, text, ahead=True)
        except (SandboxExceeded, GatewayError):
            return None

    async def has_tokens(self, text: str) -> bool:
        return "<" in text and await self._run(has_tokens, text)

    async def _admit(self, original: str, target: GrammarTarget) -> str | None:
        """The text to forward, if it differs: the cache then holds one copy of a grammar, not two."""
        text = lexer.clean(original)
        verdict = await self._run(libllama.admit, text, target.library, Vocabulary(target.n_vocab), False)
        if isinstance(verdict, Questions):
            vocabulary = await self._look_up(verdict, target)
            names_tokens = bool(verdict.tokens)
            verdict = await self._run(libllama.admit, text, target.library, vocabulary, True)
            if names_tokens:
                await self._run(check_seams, text, await self._pieces(text, target))
        assert not isinstance(verdict, Questions)
        if verdict.probe:
            answer = await _generate(target, verdict.probe, n_predict=len(libllama.SENTINEL) + 1)
            # Some builds answer a grammar that they reject with a 200 and unconstrained text.
            if answer.get("content") != libllama.SENTINEL:
                raise verdict.if_rejected
        return verdict.rewritten or (text if text != original else None)

    async def _run(self, fn: Callable[..., T], *args: object) -> T:
        return await self._sandbox.check(fn, *args, overrun=_too_hard)

    async def _look_up(self, questions: Questions, target: GrammarTarget) -> Vocabulary:
        ids: dict[str, int] = {}
        lacks: set[int | str] = set()
        for name, produced in questions.tokens.items():
            if isinstance(name, str):
                found = (await target.learn("/tokenize", {"content": name}))["tokens"]
                if len(found) != 1:
                    continue
                ids[name] = found[0]
            token = ids[name] if isinstance(name, str) else name
            if produced and token < (target.n_vocab or 2**31) and not await self._produces(token, target):
                lacks.add(token)
        for char in questions.characters:
            answer = await target.learn("/tokenize", {"content": char, "with_pieces": True})
            pieces = (token["piece"] for token in answer["tokens"])
            if char.encode() not in b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces):
                lacks.add(char)
        return Vocabulary(target.n_vocab, ids, frozenset(lacks))

    async def _produces(self, token: int, target: GrammarTarget) -> bool:
        """Whether the backend gives a token when pressed for it. No route lists those that end generation."""

        async def compute() -> bool:
            grammar = f'root ::= <[{token}]> | "~"'  # the second alternative keeps the backend alive
            answer = await _generate(target, grammar, n_predict=1, logit_bias=[[token, 1000]])
            return answer.get("tokens") == [token]

        return await self._cache.get(("token", target.owner, target.identity, token), 0, compute)

    async def _spell_grammar(self, text: str, target: GrammarTarget) -> str:
        await self.check(text, target)
        text = lexer.clean(text)
        if "<" not in text:
            return text
        return await self._run(spell_tokens, text, await self._pieces(text, target))

    async def _pieces(self, text: str, target: GrammarTarget) -> dict[int, str]:
        return {token: await _piece(token, target) for token in await self._run(token_ids, text)}

    async def _vocabulary(self, target: GrammarTarget) -> str:
        read = partial(read_pieces, target.learn, target.n_vocab or 0)
        return await self._cache.get(("vocabulary", target.identity), 0, read)

    async def _spell_trigger(self, trigger: triggers.Trigger, target: GrammarTarget) -> triggers.Trigger:
        """A word that is one token fires on that token alone."""
        if trigger.kind is triggers.TriggerKind.WORD:
            tokens = (await target.learn("/tokenize", {"content": trigger.value}))["tokens"]
            trigger = replace(trigger, token=tokens[0]) if len(tokens) == 1 else trigger
        if trigger.token is None:
            return trigger
        return triggers.Trigger(trigger.kind, await _piece(trigger.token, target), trigger.token)


async def _piece(token: int, target: GrammarTarget) -> str:
    if token >= (target.n_vocab or 2**31):  # only in an unused rule
        return ""
    return str((await target.learn("/detokenize", {"tokens": [token]}))["content"])


async def _generate(target: GrammarTarget, grammar: str, **options: object) -> Json:
    """The backend's answer under a grammar; empty if it refuses the grammar."""
    body = {"prompt": "Hi", "temperature": 0, "return_tokens": True}
    probe, control = {**body, "grammar": grammar, **options}, {**body, "n_predict": 1}
    for tries_left in reversed(range(PROBE_TRIES)):
        try:
            return await target.ask("/completion", probe)
        except GatewayError as error:
            if error.code is Code.INVALID_REQUEST and not isinstance(error, Unexplained):
                break
            if not (tries_left and _may_pass(error)):
                raise _unanswered(error) from None
    await target.learn("/completion", control)  # raises if it generates nothing at all
    return {}


def _may_pass(error: GatewayError) -> bool:
    return isinstance(error, Unexplained) or error.code is Code.GENERATION_FAILED


def _unanswered(error: GatewayError) -> Unanswered:
    if _may_pass(error):
        return Unanswered(Code.BACKEND_FAILED, f"the backend failed while a grammar was checked: {error}")
    return Unanswered(error.code, error.message, **error.details)


def _tokens(text: str) -> list[int]:
    return list(map(int, text.split()))


def _too_hard(reason: str) -> GatewayError:
    return unsafe("", "root", 0, f"its check {reason}. Make it smaller or simpler.")


def _too_costly(reason: str) -> GatewayError:
    message = f"Matching the samples {reason}. Send fewer or shorter ones."
    return GatewayError(Code.REQUEST_TOO_LARGE, message, param="samples")
