"""Admits a request's constraints before generation, and holds the answer to them afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import orjson

from gateway.checks import schema as schemas
from gateway.checks.gbnf.samples import has_tokens
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.verdict import Rewrite
from gateway.dialects.answer import Choice
from gateway.dialects.constraints import Constraints, Site, conflict
from gateway.preflight.cache import VerdictCache
from gateway.preflight.grammars import Grammars, Target
from gateway.preflight.sandbox import Sandbox, SandboxExceeded

MAX_TOOLS = 1024


@dataclass(frozen=True, slots=True)
class Held:
    """A schema as its user wrote it, and what the backend got in its place."""

    site: Site
    original: bytes
    rewrite: Rewrite


@dataclass(frozen=True, slots=True)
class Promise:
    """What a finished answer must obey."""

    target: Target
    grammar: str | None = None
    output: Held | None = None
    tools: dict[str, Held] = field(default_factory=dict)
    must_call: bool = False

    @property
    def relaxed(self) -> list[str]:
        """Keywords that decoding leaves out: pointers, behind the tool's name for a tool."""
        of_tools = [f"{name}#{at}" for name, held in self.tools.items() for at in held.rewrite.relaxed]
        return [*(self.output.rewrite.relaxed if self.output else ()), *of_tools]

    def narrow(self) -> None:
        """For a retry: puts schemas in the body that meet more keywords, and admit fewer valid values."""
        for held in filter(None, (self.output, *self.tools.values())):
            if held.site.strict and held.rewrite.narrowed:
                held.site.holder[held.site.key] = orjson.Fragment(held.rewrite.narrowed)


class Judge:
    def __init__(self, sandbox: Sandbox, cache: VerdictCache) -> None:
        self._sandbox, self._cache = sandbox, cache
        self.grammars = Grammars(sandbox, cache)

    async def admit(self, body: Json, found: Constraints, target: Target, limit: int) -> Promise:
        """Checks every constraint, and puts in the body what the backend is to get."""
        if body.get("ignore_eos") and found:
            # Where the constraint is complete only the end token may follow, and banning it is fatal.
            raise conflict("`ignore_eos`", "a grammar, a schema or tools", "ignore_eos")
        if len(found.tools) > MAX_TOOLS:
            raise GatewayError(Code.REQUEST_TOO_LARGE, f"more than {MAX_TOOLS} tools", param="tools")
        grammar = found.grammar
        if grammar:
            _check_size(len(grammar.encode()), limit, "grammar")
            body["grammar"] = await self.grammars.check(grammar, target)
            await self.grammars.ban_hidden_tokens(body, target)
        await self.grammars.check_triggers(body, target)
        if body.get("grammar_lazy"):
            if found.output:
                raise conflict("`grammar_lazy`", "a schema", "grammar_lazy")
            grammar = None  # it holds only from its trigger on
        output = await self._hold(found.output, limit, tool=False) if found.output else None
        tools, left = {}, limit
        for name, site in found.tools.items():
            tools[name] = await self._hold(site, left, tool=True)
            left -= len(tools[name].original)
        return Promise(target, grammar, output, tools, found.must_call)

    async def verify(self, promise: Promise, choice: Choice, cut: bool, prefill: str, stops: bool) -> bool:
        """Raises `output_violates_schema`, or says whether the answer is to be reported as cut."""
        if promise.must_call and not choice.calls:
            cause = (
                "ran out of `max_tokens` before it called a tool"
                if cut
                else "answered without calling a tool"
            )
            raise _violation(f"the model {cause}", param="tool_choice")
        for call in choice.calls[:-1] if cut else choice.calls:
            held = promise.tools.get(call.name)
            if held is None:
                raise _violation(
                    f"the model called '{call.name[:100]}', which is not on offer", param="tools"
                )
            await self._conforms(held.original if held.site.strict else None, call.arguments, held.site.param)
        if cut or choice.calls:
            return cut
        if promise.output:
            if stops and _breaks_off(prefill + choice.text):
                return True
            await self._any_conforms(
                promise.output, [prefill + choice.text, choice.text] if prefill else [choice.text]
            )
        # A reasoning model's thoughts are under the grammar too, but are taken out of the text.
        elif promise.grammar and not choice.reasoned:
            return await self._was_cut_short(promise, choice.text, stops)
        return False

    async def test_samples(self, promise: Promise, grammar: str | None, samples: list[str]) -> list[Json]:
        if grammar:
            return await self.grammars.match(grammar, samples, promise.target)
        assert promise.output is not None
        results: list[Json] = []
        for sample in samples:
            try:
                await self._conforms(promise.output.original, sample, "samples")
                results.append({"valid": True})
            except GatewayError as error:
                if error.code is not Code.OUTPUT_VIOLATES_SCHEMA:
                    raise
                results.append(
                    {"valid": False, "message": error.message, "pointer": error.details.get("pointer")}
                )
        return results

    async def _hold(self, site: Site, limit: int, tool: bool) -> Held:
        # A copy, since what orjson returns holds at least 4 KiB, and the cache would keep it.
        original = bytes(memoryview(orjson.dumps(site.holder[site.key])))
        _check_size(len(original), limit, "tools" if tool else site.param)

        async def prepare() -> Rewrite:
            try:
                return await self._sandbox.run(schemas.prepare, original, tool)
            except SandboxExceeded as error:
                code = Code.MODEL_UNAVAILABLE if error.transient else Code.UNSUPPORTED_SCHEMA
                raise GatewayError(code, f"the check of the schema {error.reason}") from error

        try:
            rewrite = await self._cache.get(("schema", tool, original), len(original), prepare)
        except GatewayError as error:
            raise error.with_details(param=site.param) from None
        site.holder[site.key] = orjson.Fragment(rewrite.schema)
        return Held(site, original, rewrite)

    async def _any_conforms(self, held: Held, readings: Sequence[str]) -> None:
        """Builds differ on whether a prefill is part of the constrained text."""
        try:
            await self._conforms(held.original, readings[0], held.site.param)
        except GatewayError:
            if len(readings) == 1:
                raise
            await self._any_conforms(held, readings[1:])

    async def _conforms(self, schema: bytes | None, text: str, param: str) -> None:
        """With no schema, the text need only be JSON."""
        try:
            if schema is None:
                orjson.loads(text or "{}")
            else:
                await self._sandbox.run(schemas.verify, schema, text)
        except orjson.JSONDecodeError:
            raise _violation("the arguments of a tool call are not JSON", param=param, pointer="") from None
        except SandboxExceeded as error:
            raise _violation(
                f"the answer could not be verified: the check {error.reason}", param=param
            ) from None
        except GatewayError as error:
            raise error.with_details(param=param) from None

    async def _was_cut_short(self, promise: Promise, text: str, stops: bool) -> bool:
        """A stop string may end an answer in mid-grammar, and the backend calls that a natural end."""
        assert promise.grammar is not None
        if "<" in promise.grammar and await self._sandbox.run(has_tokens, promise.grammar):
            return False  # special tokens are left out of the text, so it cannot be matched
        try:
            (result,) = await self.grammars.match(promise.grammar, [text], promise.target)
        except GatewayError as error:
            if error.code is Code.REQUEST_TOO_LARGE:
                return False  # too costly to match; the backend's own parser has accepted the grammar
            raise
        if result["valid"] or (stops and result["position"] == len(text)):
            return not result["valid"]
        raise _violation(f"the answer does not obey the grammar: {result['message']}", param="grammar")


def _breaks_off(text: str) -> bool:
    """Whether it is the start of a JSON text, and no more."""
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return error.pos >= len(text.rstrip()) > 0
    return False


def _check_size(size: int, limit: int, param: str) -> None:
    if size > limit:
        raise GatewayError(
            Code.REQUEST_TOO_LARGE, f"`{param}` is larger than `limits.constraint`", param=param
        )


def _violation(message: str, **details: object) -> GatewayError:
    return GatewayError(Code.OUTPUT_VIOLATES_SCHEMA, message, **details)
