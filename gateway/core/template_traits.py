"""What a replica's chat template supports, as learned by rendering probes through it."""

from dataclasses import dataclass

from gateway.core.call_syntax import CallSyntax


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a chat template can render, and how it reasons. The defaults are for one that needs no help."""

    template: str = ""  # a digest of the template that these are about
    edits: frozenset[str] = frozenset()  # that a history needs, by their names in dialects/history_edits
    edits_with_tools: frozenset[str] = frozenset()
    takes_tools: bool = True
    takes_type_lists: bool = True  # in a tool's schema
    continues_text: bool = True  # from a prefill
    continues_reasoning: bool = False
    calls_after_text: bool = True  # from a prefill. Else that is a final answer, which ends the turn
    calls: CallSyntax | None = None  # how it spells a call
    thought_start: str = ""  # the last tag before its reasoning
    thought_end: str = ""  # what it writes between reasoning and content; empty if it knows no reasoning
    switch: str | None = "enable_thinking"  # the argument that turns its reasoning on and off
    efforts: tuple[str, ...] = ("low", "medium", "high")  # the values of `reasoning_effort` that it takes

    def continues(self, reasoning: bool) -> bool:
        return self.continues_reasoning if reasoning else self.continues_text
