"""Admits a request's constraints before generation, and holds the answer to them afterwards."""

from dataclasses import replace
from functools import partial

import orjson

from gateway.checks import lint
from gateway.checks import schema as schemas
from gateway.checks.cache import VerdictCache
from gateway.checks.contract import CheckedSchema, Contract
from gateway.checks.grammars import Grammars, GrammarTarget
from gateway.checks.sandbox.sandbox import Sandbox, SandboxExceeded
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Choice
from gateway.dialects.constraints import Constraints, SchemaSite, conflict

MAX_TOOLS = 1024


class Checker:
    def __init__(self, sandbox: Sandbox, cache: VerdictCache) -> None:
        self._sandbox, self._cache = sandbox, cache
        self.grammars = Grammars(sandbox, cache)

    async def admit(self, body: Json, found: Constraints, target: GrammarTarget, limit: int) -> Contract:
        """Checks every constraint. `limit` is the most bytes of each kind."""
        if body.get("ignore_eos") and found:
            # Where the constraint is complete only the end token may follow, and banning it is fatal.
            raise conflict("`ignore_eos`", "a grammar, a schema or tools", "ignore_eos")
        if len(found.tools) > MAX_TOOLS:
            raise GatewayError(Code.REQUEST_TOO_LARGE, f"more than {MAX_TOOLS} tools", param="tools")
        grammar, for_backend = found.grammar, None
        if grammar:
            _check_size(len(grammar.encode()), limit, "grammar")
            for_backend = await self.grammars.check(grammar, target)
        banned = await self.grammars.check_triggers(body | {"grammar": for_backend}, target)
        if body.get("grammar_lazy"):
            if found.output:
                raise conflict("`grammar_lazy`", "a schema", "grammar_lazy")
            grammar = None  # it holds only from its trigger on
        site = found.output
        output = await self._check_schema(site, target.owner, limit, tool=False) if site else None
        tools, left = {}, limit
        for name, site in found.tools.items():
            try:
                tools[name] = await self._check_schema(site, target.owner, left, tool=True)
            except GatewayError as error:
                raise GatewayError(error.code, f"tool '{name[:100]}': {error}", **error.details) from None
            left -= len(tools[name].original)
        return Contract(target, grammar, for_backend, tuple(banned), output, tools, found.must_call)

    async def ban_hidden_tokens(self, contract: Contract, body: Json) -> Contract:
        """For generation. A lazy grammar, or a list of preserved tokens, shows that they are meant."""
        if not contract.backend_grammar or body.get("grammar_lazy") or body.get("preserved_tokens"):
            return contract
        hidden = await self.grammars.hidden_tokens(contract.backend_grammar, contract.target)
        return replace(contract, banned=(*contract.banned, *hidden))

    async def verify(self, contract: Contract, choice: Choice, cut: bool, prefill: str, stops: bool) -> bool:
        """Raises `output_violates_schema`, or says whether the answer is to be reported as cut."""
        if contract.must_call and not choice.calls:
            cause = "ran out of `max_tokens` before it called" if cut else "answered without calling"
            raise _violation(f"the model {cause} a tool", param="tool_choice")
        for call in choice.calls[:-1] if cut else choice.calls:
            checked = contract.tools.get(call.name)
            if checked is None:
                raise _violation(
                    f"the model called '{call.name[:100]}', which is not on offer", param="tools"
                )
            strict = checked.original if checked.site.strict else None
            if violation := await self._violation_of(strict, call.arguments, checked.site.param):
                raise violation
        if cut or choice.calls:
            return cut
        if contract.output:
            if stops and _breaks_off(prefill + choice.text):
                return True
            schema, param = contract.output.original, contract.output.site.param
            violation = await self._violation_of(schema, prefill + choice.text, param)
            if violation and prefill:  # builds differ on whether a prefill is part of the constrained text
                violation = await self._violation_of(schema, choice.text, param)
            if violation:
                raise violation
        elif contract.grammar:
            return await self._was_cut_short(contract, choice.text, stops)
        elif contract.backend_grammar:
            return stops  # it holds for some other text than the answer's, where a stop string may have hit
        return False

    async def fits(self, contract: Contract, name: str, arguments: str) -> bool:
        """Whether arguments satisfy a tool's schema, strict or not."""
        tool = contract.tools[name]
        return not await self._violation_of(tool.original, arguments, tool.site.param)

    async def test_samples(self, contract: Contract, grammar: str | None, samples: list[str]) -> list[Json]:
        if grammar:
            return await self.grammars.match(grammar, samples, contract.target)
        assert contract.output is not None
        found = [await self._violation_of(contract.output.original, each, "samples") for each in samples]
        return [
            {"valid": False, "message": each.message, "pointer": each.details.get("pointer")}
            if each
            else {"valid": True}
            for each in found
        ]

    async def warnings(self, contract: Contract) -> list[Json]:
        schema = contract.output.original if contract.output else None
        try:
            return await self._sandbox.run(lint.warnings, contract.grammar, schema)
        except SandboxExceeded:
            return []  # the verdict stands without them

    async def _check_schema(self, site: SchemaSite, owner: str, limit: int, tool: bool) -> CheckedSchema:
        # A copy, since what orjson returns holds at least 4 KiB, and the cache would keep it.
        original = bytes(memoryview(orjson.dumps(site.schema)))
        _check_size(len(original), limit, "tools" if tool else site.param)
        prepare = partial(self._sandbox.check, schemas.prepare, original, tool, overrun=_unsupported)
        try:
            rewrite = await self._cache.get(("schema", owner, tool, original), len(original), prepare)
        except GatewayError as error:
            raise error.with_details(param=site.param) from None
        return CheckedSchema(site, original, rewrite)

    async def _violation_of(self, schema: bytes | None, text: str, param: str) -> GatewayError | None:
        """With no schema, the text need only be JSON. A failure of the check itself is raised."""
        try:
            if schema is None:
                orjson.loads(text or "{}")
            else:
                await self._sandbox.check(schemas.verify, schema, text, overrun=_unverified, ahead=True)
        except orjson.JSONDecodeError:
            return _violation("the arguments of a tool call are not JSON", param=param, pointer="")
        except GatewayError as error:
            if error.code is not Code.OUTPUT_VIOLATES_SCHEMA:
                raise error.with_details(param=param) from None
            return error.with_details(param=param)
        return None

    async def _was_cut_short(self, contract: Contract, text: str, stops: bool) -> bool:
        """A stop string may end an answer in mid-grammar, and the backend calls that a natural end."""
        assert contract.grammar is not None
        # Special tokens are left out of the text, so a mismatch proves nothing.
        inexact = await self.grammars.has_tokens(contract.grammar)
        if inexact and not stops:
            return False  # the backend lets a model end only where its grammar may
        try:
            (result,) = await self.grammars.match(contract.grammar, [text], contract.target, ahead=True)
        except GatewayError as error:
            if error.code is Code.REQUEST_TOO_LARGE:
                return True  # too costly to match
            raise
        if result["valid"] or inexact or (stops and result["position"] == len(text)):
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


def _unsupported(reason: str) -> GatewayError:
    return GatewayError(Code.UNSUPPORTED_SCHEMA, f"the check of the schema {reason}")


def _unverified(reason: str) -> GatewayError:
    return _violation(f"the answer could not be verified: the check {reason}")


def _violation(message: str, **details: object) -> GatewayError:
    return GatewayError(Code.OUTPUT_VIOLATES_SCHEMA, message, **details)
