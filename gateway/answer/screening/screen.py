"""Keeps back the text of an answer that may be a misplaced tool call, and drops a stray end of thought."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from time import monotonic
from typing import Any, NamedTuple

from gateway.answer.screening.calls import Call, CallReader, Mismatch, Unfinished
from gateway.answer.screening.retyping import Retyper
from gateway.answer.skipping import Patterns, usual_event
from gateway.core.edits import without
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json
from gateway.dialects.chat import Chat

THOUGHT, TEXT = "reasoning_content", "content"
PATIENCE = 120  # seconds. Then what was kept back is sent as text after all, or the client would give up
LONGEST_CALL = 2**20  # characters
_STARTS = re.compile(r"(?<=\n)\S|[<\[{]")
_NOT_SPACE = re.compile(r"\S")
_QUOTES = "\"'“‘"


class Unmarked(Exception):
    """Text has begun where any brace would begin a call, so the backend is to write it without its parser."""


class Suspect(NamedTuple):
    """The end of an answer, which looked like a call."""

    field: str  # THOUGHT or TEXT
    sent: str
    held: str
    calls: list[Call]  # if it is one, in a place where one is believed
    is_closed: bool  # by the tag that ends the template's own calls


class Screen:
    """Takes a chat's events, and gives those that go on. While `asleep`, it needs only notable ones.

    A suspect is kept back from where a call could begin: at the start of a line or at a tag, and outside
    backticks. It is let go as soon as it cannot be a call, or something follows it.
    """

    def __init__(
        self,
        traits: TemplateTraits,
        tools: Mapping[str, Any],
        given: Callable[[], Iterable[str]],
        note: Callable[[str], None],
        sifts: bool = True,
    ) -> None:
        """`given` are the texts that the model may be quoting. Unless it `sifts`, it only mends arguments."""
        self._own, self._tools, self._given, self._note = traits.calls, tools, given, note
        self._reader = CallReader(tools, traits.calls) if tools and sifts else None
        self._initials = self._reader.initials if self._reader else ""
        self._thought_tags = (traits.thought_start, traits.thought_end) if sifts else ("", "")
        self._retyper: Retyper | None = None
        self.awaits_text = False  # to raise Unmarked
        self._head: Json = {}  # the latest event
        self._index = 0  # of the latest call
        self._before, self._quoted = "", False
        self._begin(THOUGHT)

    def _begin(self, field: str) -> None:
        self._field = field
        self._quoted &= self._before == "`"  # newer builds end a thought at a call's tag, even a quoted one
        self._before, self._blank = "\n", True  # of the text before the suspect
        self._suspect, self._sent, self._due = "", 0, 0  # how much of it is sent, and when it is read again
        self._since = 0.0

    @property
    def asleep(self) -> bool:
        return not (self._suspect or self._blank or (self._initials and self._before == "\n"))

    @property
    def patterns(self) -> Patterns:
        """They make notable, besides, the events that wake it."""
        if not self._reader:
            return _patterns(self._field, rb"`<\[" if self._field == TEXT else b"", False)
        return _patterns(self._field, b"`" if self._quoted else rb"`<\[{", bool(self._initials))

    def recall(self, events: Iterable[Json]) -> None:
        """Takes note of events that have gone to the client without it."""
        for event in events:
            self._head, delta = event, (event.get("choices") or [{}])[0].get("delta") or {}
            for field in filter(delta.get, (THOUGHT, TEXT)):
                if field != self._field:
                    self._begin(field)
                self._follow(delta[field])

    def _follow(self, text: str) -> None:
        self._before, self._blank = text[-1:] or self._before, self._blank and not text.strip()
        self._quoted ^= text.count("`") % 2 == 1

    def take(self, event: Json) -> Iterator[Json]:
        if not event.get("choices"):
            yield event
            return
        self._head, choice = event, event["choices"][0]
        delta = given = choice.get("delta") or {}
        for field in (THOUGHT, TEXT):
            if (text := given.get(field)) and field != self._field and (text.strip() or not self._suspect):
                yield from self._let_go()
                self._begin(field)
            if text and field == TEXT and self.awaits_text:
                raise Unmarked
            if text and field == self._field and (passed := self._sift(text)) != text:
                delta = delta | {field: passed} if passed else without(delta, field)
        calls = given.get("tool_calls") or ()
        if calls:
            yield from self._let_go()
            self._reader, self.awaits_text = None, False
        if choice.get("finish_reason") or any(each.get("index", 0) != self._index for each in calls):
            yield from self._end_call()
        if calls and (retyped := [self._retyped(each) for each in calls]) != calls:
            delta = delta | {"tool_calls": retyped}
        if delta is given:
            yield event
        elif delta or choice.get("finish_reason"):
            yield event | {"choices": [choice | {"delta": delta}]}

    def finish(self) -> Suspect:
        """What is still kept back, once the answer has ended."""
        text, calls = self._suspect, []
        try:
            if self._reader and text:
                found = self._reader.read(text, 0, self._blank, is_whole=True)
                is_own = self._own is not None and self._own.is_bare
                calls = found.calls if found.tagged or self._blank or self._field == THOUGHT or is_own else []
        except (Mismatch, Unfinished):
            pass
        is_closed = any(
            tag in text for tag in (self._own.closing if self._own else ()) if "call" in tag.lower()
        )
        sent, self._suspect, self._sent, self._due = self._sent, "", 0, 0
        return Suspect(self._field, text[:sent], text[sent:], calls, is_closed)

    def event(self, delta: Json) -> Json:
        """Another event of this answer."""
        choice = {"index": 0, "finish_reason": None, "delta": delta}
        return without(self._head, "usage", "timings") | {"choices": [choice]}

    def _let_go(self) -> Iterator[Json]:
        if self._suspect and (suspect := self.finish()).held:
            yield self.event({suspect.field: suspect.held})

    def _sift(self, more: str) -> str:
        """What may go to the client now."""
        is_new, passed = not self._suspect, ""
        self._suspect += more
        if len(self._suspect) >= self._due:
            passed, self._suspect = self._split(self._suspect)
            size = len(self._suspect)
            self._due = size + size // 16 if size > 1024 else 0  # a long one is not read at each token
        if is_new or passed:
            self._since = monotonic()
        ready = passed + self._suspect if monotonic() - self._since >= PATIENCE else passed
        unsent, self._sent = ready[self._sent :], max(self._sent, len(ready)) - len(passed)
        return unsent

    def _split(self, text: str) -> tuple[str, str]:
        """Into what passes, and the new suspect."""
        text, parts = self._before + text, list[str]()
        done = at = 1

        def let_pass(end: int) -> None:
            parts.append(text[done:end])
            self._follow(parts[-1])

        while found := (_NOT_SPACE if self._blank and at == done else _STARTS).search(text, at):
            let_pass(start := found.start())
            done, at = start, start + 1
            try:
                if self._quoted:
                    continue
                if end := self._stray_end(text, start):
                    done = at = end
                    self._note("stray_tag")
                elif self._reader and self._may_open(text[start]) and len(text) - start < LONGEST_CALL:
                    self._reader.read(text, start, self._blank)
                    return "".join(parts), text[start:]
            except Unfinished:
                return "".join(parts), text[start:]
            except Mismatch as mismatch:
                at = max(at, mismatch.at)
        let_pass(len(text))
        return "".join(parts), ""

    def _may_open(self, first: str) -> bool:
        """In mid-line, JSON is only talk about a call, unless that is how the template's calls begin."""
        if self._blank or self._before == "\n":
            return self._blank or first in "<[{" + self._initials
        return self._before not in _QUOTES and (first != "{" or bool(self._own and self._own.is_bare))

    def _stray_end(self, text: str, at: int) -> int:
        """Where an end of thought at this place ends, unless the text is about that tag."""
        start, end = self._thought_tags
        if self._field != TEXT or not end or self._sent:
            return 0
        if start and text.startswith(start, at):
            self._thought_tags = "", ""  # a whole thought is shown on purpose
        elif any(
            tag.startswith(text[at : at + len(tag)]) and len(text) < at + len(tag) for tag in (start, end)
        ):
            raise Unfinished
        elif text.startswith(end, at) and (self._blank or self._before in "\n.!\N{IDEOGRAPHIC FULL STOP}"):
            if not any(end in each for each in self._given()):
                return at + len(end)
            self._thought_tags = "", ""
        return 0

    def _retyped(self, call: Json) -> Json:
        function, own = call.get("function") or {}, self._own
        if (name := function.get("name")) and own and own.parameters and own.parameters.are_untyped:
            self._retyper = Retyper(self._tools.get(name))
        self._index = call.get("index", 0)
        if not (self._retyper and function.get("arguments")):
            return call
        return call | {"function": function | {"arguments": self._retyper.feed(function["arguments"])}}

    def _end_call(self) -> Iterator[Json]:
        retyper, self._retyper = self._retyper, None
        if retyper and retyper.changed:
            self._note("argument_type")
        if retyper and retyper.held:
            yield self.event(
                {"tool_calls": [{"index": self._index, "function": {"arguments": retyper.held}}]}
            )


@cache
def _patterns(field: str, marks: bytes, by_line: bool) -> Patterns:
    """For text that has none of the `marks`. A numeric escape may spell any, so it is one too."""
    text = rb'"(?:[^"\\%b]++|\\[^u%b])*+' % (marks, b"n" if by_line else b"")
    notable = Chat.notable.pattern.removesuffix(b")") + rb'|(?<=content":) ?%b[^"]' % text
    notable += rb'|(?<="content":) ?"' if field == THOUGHT else b""
    return Patterns(usual_event(b'%b":%b"' % (field.encode(), text)), re.compile(notable + b")"))
