"""A request's constraints once they have passed: what the backend gets, and what the answer must obey."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from gateway.checks.grammars import GrammarTarget
from gateway.checks.schema import Rewrite
from gateway.dialects.constraints import SchemaSite


@dataclass(frozen=True, slots=True)
class CheckedSchema:
    site: SchemaSite
    original: bytes  # as its user wrote it
    rewrite: Rewrite

    def narrowed(self) -> Self:
        if not (self.site.strict and self.rewrite.narrowed):
            return self
        return replace(self, rewrite=replace(self.rewrite, schema=self.rewrite.narrowed))


@dataclass(frozen=True, slots=True)
class Contract:
    target: GrammarTarget
    grammar: str | None = None  # as its user wrote it, if it holds for the whole answer
    backend_grammar: str | None = None
    banned: tuple[int, ...] = ()  # tokens
    output: CheckedSchema | None = None
    tools: Mapping[str, CheckedSchema] = field(default_factory=dict)
    must_call: bool = False

    @property
    def schemas(self) -> list[CheckedSchema]:
        return list(filter(None, (self.output, *self.tools.values())))

    @property
    def relaxed(self) -> list[str]:
        """Keywords that decoding leaves out: pointers, behind the tool's name for a tool."""
        of_tools = [f"{name}#{at}" for name, tool in self.tools.items() for at in tool.rewrite.relaxed]
        return [*(self.output.rewrite.relaxed if self.output else ()), *of_tools]

    def narrowed(self) -> Self:
        """For a retry: with schemas that meet more keywords, and admit fewer valid values."""
        tools = {name: tool.narrowed() for name, tool in self.tools.items()}
        return replace(self, output=self.output and self.output.narrowed(), tools=tools)
