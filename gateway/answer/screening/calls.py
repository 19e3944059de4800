"""Reads tool calls from text, in the template's own syntax or in another that models fall back on.

The text may be unfinished, so besides calls and `Mismatch` there is a third outcome, `Unfinished`.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gateway.answer.screening.arguments import are_declared, branches_of, encoded, typed
from gateway.core.call_syntax import TAG, CallSyntax, Parameters
from gateway.core.types import Json


def _untyped(before_key: str, before: str, after: str) -> Parameters:
    return Parameters(before_key, (before, after), (before, after))


# What models have learned from other models' transcripts.
FOREIGN = (
    CallSyntax(),
    CallSyntax("<function=", ">", _untyped("<parameter=", ">\n", "\n</parameter>"), "</function>"),
    CallSyntax("<function=", ">", None, "</function>"),
    CallSyntax('<invoke name="', '">', _untyped('<parameter name="', '">', "</parameter>"), "</invoke>"),
    CallSyntax("", "", _untyped("<arg_key>", "</arg_key><arg_value>", "</arg_value>"), "</tool_call>"),
    CallSyntax("call:", "{", Parameters(",", (':<|"|>', '<|"|>'), (":", "")), "}"),
    CallSyntax("[", "(", Parameters(",", ('="', '"'), ("=", "")), ")]"),
    CallSyntax("[", "(", Parameters(",", ("='", "'"), ("=", "")), ")]"),
    CallSyntax("", "<｜tool▁sep｜>"),
    CallSyntax("", "[ARGS]"),
    CallSyntax("functions.", ":0<|tool_call_argument_begin|>"),
    CallSyntax("to=functions.", "<|channel|>commentary json<|message|>"),
    CallSyntax("<|channel|>commentary to=functions.", "<|constrain|>json<|message|>"),
)
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name", "tool"), ("arguments", "parameters", "args", "input")
_FIRST_KEYS = tuple(f'{key}"' for key in (*_NAME_KEYS, "arguments", "function", "type", "id", "tool_call_id"))
_SINGLE_QUOTED = re.compile(r"'(?:[^'\\]++|\\.)*+'", re.S)
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.S)
_WRAPPER = re.compile(
    r"(?i)\W+(?:\w+:)?(?:(?:tool|function|call|python|tag|use|code|section|begin|end)s?[\W_]*)+"
)
_TAG, _HALF_TAG = re.compile(TAG), re.compile(r"(?:<[^<>\s\"]{0,40}|\[/?[A-Z_]{0,24})\Z")
_SPACE, _KEY = re.compile(r"\s*"), re.compile(r"[\w.$@-]{0,128}")
_FENCES = ("```json", "```JSON", "```xml", "```tool_call", "```tool_code", "```")
_JSON = json.JSONDecoder(strict=False)  # models leave line breaks in strings
MOST_CALLS, _MOST_WRAPPERS = 128, 6  # in an answer, and around one call
_LONGEST_TOKEN = 6  # of JSON, apart from strings: a text that fails this near its end may be unfinished


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Found(NamedTuple):
    calls: list[Call]
    tagged: bool  # there was markup, and not only JSON


class Mismatch(Exception):
    """It is no call, whatever follows. The text up to `at` has been ruled out."""

    def __init__(self, at: int) -> None:
        self.at = at


class Unfinished(Exception):
    """More text may make it a call."""


class CallReader:
    """Reads calls to one request's tools, given by name with their schemas. A recursive descent."""

    def __init__(self, tools: Mapping[str, Any], own: CallSyntax | None) -> None:
        self._tools, self._own = tools, own
        self._wrappers = (*own.opening, *own.closing) if own else ()
        self._text, self._at, self._is_whole = "", 0, False

    @property
    def initials(self) -> str:
        """The letters that a call in the template's syntax may begin with, if it lacks its opening tag."""
        lead = self._own and self._own.before_name
        words = self._tools if lead == "" else [(lead or "").strip()]
        return "".join(word[0] for word in words if word[:1].isalpha())

    def read(self, text: str, at: int, may_fence: bool, is_whole: bool = False) -> Found:
        """The calls that the text holds from `at` to its end, with nothing else but their wrappers."""
        self._text, self._at, self._is_whole = text, at, is_whole
        fenced = may_fence and text[at] == "`" and self._one_of(_FENCES)
        calls, tagged, steps = list[Call](), False, 0
        while not (calls and _SPACE.fullmatch(text, self._at)):
            if (steps := steps + 1) > _MOST_WRAPPERS * (len(calls) + 1) or len(calls) >= MOST_CALLS:
                raise Mismatch(self._at)
            marks = ("]", ",", *(("```",) if fenced else ())) if calls else ()
            ways = [partial(self._call, each) for each in self._syntaxes(tagged)]
            match self._first(*ways, self._wrapper, partial(self._one_of, ("[", *marks))):
                case (Call() as call, is_tagged):
                    calls.append(call)
                    tagged |= is_tagged
                case None:
                    tagged = True
        return Found(calls, tagged)

    def _syntaxes(self, wrapped: bool) -> list[CallSyntax]:
        """Another family's call must open with more than a tool's name, or ordinary text would wait."""
        foreign = [each for each in FOREIGN if wrapped or each.before_name != ""]
        return [self._own, *foreign] if self._own else foreign

    def _first(self, *ways: Callable[[], Any]) -> Any:
        """The result of the first way that reads what comes next."""
        start = furthest = self._at
        for way in ways:
            self._at = start
            try:
                return way()
            except Mismatch as mismatch:
                furthest = max(furthest, mismatch.at)
            except Unfinished:
                if not self._is_whole:
                    raise
        raise Mismatch(furthest)

    def _wrapper(self) -> None:
        self._skip_space()
        tag = _TAG.match(self._text, self._at)
        if tag and _WRAPPER.fullmatch(tag[0]):
            self._at = tag.end()
        elif _HALF_TAG.match(self._text, self._at):
            raise Unfinished
        else:
            self._one_of(each for each in self._wrappers if not re.search("response|result", each, re.I))

    def _call(self, syntax: CallSyntax) -> tuple[Call, bool]:
        if syntax.before_name is None:
            name, arguments = self._envelope()
        else:
            self._markup(syntax.before_name)
            name = self._name()
            self._markup(syntax.after_name)
            if syntax.parameters:
                arguments = self._parameters(name, syntax.parameters, syntax.end)
            else:
                arguments = self._json()
                self._markup(syntax.end)
        with suppress(ValueError, RecursionError):
            if isinstance(arguments, dict) and are_declared(self._tools[name], arguments):
                return Call(name, encoded(arguments)), syntax.before_name is not None
        raise Mismatch(self._at)

    def _envelope(self) -> tuple[str, Any]:
        """Its first keys rule out other JSON before it is whole."""
        start = self._at
        self._markup('{"')
        while (key := self._one_of(_FIRST_KEYS)[:-1]) not in ("arguments", "function"):
            self._markup(':"')
            if key in _NAME_KEYS:
                self._name()
                break
            self._one_of(("function", "tool_use", "tool_call")) if key == "type" else self._word()
            self._markup('","')
        self._at = start
        given = self._json()
        given = given["function"] if isinstance(given.get("function"), dict) else given
        match [given[key] for key in (*_NAME_KEYS, *_ARGUMENT_KEYS) if key in given]:
            case [str(name), arguments] if name in self._tools and "description" not in given:
                return name, typed(arguments, [{"type": ["object"]}]) if type(arguments) is str else arguments
        raise Mismatch(self._at)

    def _parameters(self, name: str, markup: Parameters, end: str) -> Json:
        arguments: Json = {}

        def parameter() -> bool:
            if arguments or markup.before_key.strip() != ",":
                self._markup(markup.before_key)
            key = self._key()
            if markup.are_untyped:
                arguments[key] = typed(self._between(*markup.string), branches_of(self._tools[name], key))
            else:
                arguments[key] = self._first(partial(self._between, *markup.string), other)
            return True

        def other() -> Any:
            self._markup(markup.other[0])
            value = self._value(markup.string[1])
            self._markup(markup.other[1])
            return value

        while self._first(partial(self._markup, end), parameter):
            pass
        return arguments

    def _value(self, quote: str, depth: int = 0) -> Any:
        """JSON, in which keys may be bare and strings have the syntax's own quotes."""
        if depth > 32:
            raise Mismatch(self._at)
        opener = self._first(partial(self._one_of, ("[", "{", quote)), str)
        if opener not in ("[", "{"):
            self._at -= len(opener)
            return self._between(quote, quote) if opener else self._json()
        items, closer = list[tuple[str, Any]](), "]" if opener == "[" else "}"
        while self._first(partial(self._one_of, (closer, ",")), str) != closer:
            key = ""
            if opener == "{":
                key = self._first(partial(self._between, quote, quote), self._key)
                self._markup(":")
            items.append((key, self._value(quote, depth + 1)))
        return dict(items) if opener == "{" else [value for _, value in items]

    def _between(self, before: str, after: str) -> str:
        """A string. Of the white space around it, only what the template puts there is left out."""
        self._markup(before)
        if after == '"':
            self._at -= 1
            return str(self._json())
        text, closer = self._text, after.strip()
        if after == "'":
            if not (quoted := _SINGLE_QUOTED.match(text, self._at - 1)):
                raise Unfinished
            self._at = quoted.end()
            with suppress(ValueError, SyntaxError):
                return str(ast.literal_eval(quoted[0].replace("\n", "\\n")))
            raise Mismatch(self._at)
        if (end := text.find(closer, self._at)) < 0:
            raise Unfinished
        value, self._at = text[self._at : end], end + len(closer)
        value = value.removeprefix(before[len(before.rstrip()) :]).removesuffix(after.partition(closer)[0])
        return wrapped[1] if (wrapped := _CDATA.fullmatch(value)) else value

    def _json(self) -> Any:
        self._skip_space()
        try:
            value, self._at = _JSON.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN:
                raise Unfinished from None
            raise Mismatch(error.pos) from None
        except (ValueError, RecursionError):
            raise Mismatch(len(self._text)) from None
        if self._text[self._at : self._at + 3].lower() in (".", "e", "e+", "e-"):
            raise Unfinished
        return value

    def _name(self) -> str:
        start, name = self._at, self._word()
        if self._at == len(self._text) and any(each.startswith(name) for each in self._tools):
            raise Unfinished
        if name not in self._tools:
            raise Mismatch(start)
        return name

    def _key(self) -> str:
        if not (key := self._word()):
            raise Mismatch(self._at)
        return key

    def _word(self) -> str:
        self._skip_space()
        word = _KEY.match(self._text, self._at)
        assert word is not None
        self._at = word.end()
        return word[0]

    def _markup(self, markup: str) -> None:
        """Passes over it, whatever the white space. A digit stands for any, as it may number the call."""
        for wanted in "".join(markup.split()):
            self._skip_space()
            found = self._text[self._at]
            if found != wanted and not (found.isdigit() and wanted.isdigit()):
                raise Mismatch(self._at)
            self._at += 1

    def _one_of(self, words: Iterable[str]) -> str:
        self._skip_space()
        for word in words:
            if (found := self._text[self._at : self._at + len(word)]) == word:
                self._at += len(word)
                return word
            if word.startswith(found):
                raise Unfinished
        raise Mismatch(self._at)

    def _skip_space(self) -> None:
        space = _SPACE.match(self._text, self._at)
        if space is None or space.end() == len(self._text):
            raise Unfinished
        self._at = space.end()
