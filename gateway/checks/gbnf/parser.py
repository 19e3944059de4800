"""Parses GBNF as llama.cpp does, without recursion, and says where and why it fails.

It takes what any build takes. Syntax that builds disagree on is recorded as a doubt, which explains the
refusal if the backend's own library says no.
"""

import difflib
import re
from dataclasses import dataclass
from itertools import islice

from gateway.checks.charsets import EVERYTHING
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.model import Chars, Flaw, Grammar, Item, Literal, Ref, Rule, Token, invalid, unsafe

MAX_NESTING = 1000  # llama.cpp's parser recurses on parentheses
MAX_EXPANSION = 2_000_000  # it also writes every repetition out
_REPETITION_THRESHOLD = 2000  # llama.cpp rejects a repetition that makes this many rules

NOT_IN_C_STRING = re.compile("[\0\ud800-\udfff]")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_STRAYS = {
    "_": "a rule name holds only letters, digits and '-'. Write '-' in place of '_'.",
    '"': "this string is never closed. Add the missing '\"', here or earlier in the rule.",
    "[": "this character class is never closed. Add ']'.",
    "{": "a count is written {2}, {2,} or {2,5}. To match a brace, put it in double quotes.",
    "'": "strings take double quotes.",
    "<": "a token is written <name> or <[123]>. To match '<', put it in double quotes.",
    "!": "'!' goes only before a token, as in !<name>. To exclude characters, write [^...].",
    ")": "this ')' closes nothing. Remove it, or add '(' before it.",
    "::=": "a rule starts on a line of its own. Look for an open '(' or a trailing '|' before it.",
    "/": "comments start with '#', and alternatives are separated by '|'.",
    ";": "a rule ends at the end of its line. Remove the ';'.",
    "\\": "escapes go inside a string or a character class.",
}


def parse(text: str) -> Grammar:
    """Raises `invalid_grammar`, or `unsafe_grammar` for what llama.cpp would not survive parsing."""
    return _Parser(text).parse()


@dataclass(slots=True)
class _Group:
    """A rule's body or an open parenthesis."""

    at: int
    symbols_before: int
    alternatives: list[list[Item]]


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.words = lexer.WORD.finditer(text)
        self.rules: list[Rule] = []
        self.ids: dict[str, int] = {}
        self.doubts: list[Flaw] = []
        self.name = ""  # of the rule being read
        self.groups: list[_Group] = []
        self.expansion = 0
        self.symbols = 0  # rules that llama.cpp has made so far
        # Of the last item: its length in llama.cpp's elements (0: nothing to repeat), and its rules.
        self.last_length = 0
        self.last_rules = 1

    def parse(self) -> Grammar:
        if stray := NOT_IN_C_STRING.search(self.text):
            problem = f"llama.cpp cannot read the character U+{ord(stray[0]):04X}. Remove it."
            raise invalid(self.text, stray.start(), problem)
        for word in self.words:
            kind = word.lastgroup or ""
            if kind == "name":
                self._read_rule(word["name"], word.start(kind))
            elif word[kind] == "|" and self.name:
                self._continue_rule(word.start(kind))
            elif kind != "newline" and word[kind]:
                problem = "expected a rule, as in: root ::= ... To span lines, put a rule's body in ( )."
                raise invalid(self.text, word.start(kind), _STRAYS.get(word[kind], problem))
        self._check_names()
        return Grammar(self.text, self.rules, self.ids["root"], self.doubts)

    def _read_rule(self, name: str, at: int) -> None:
        word = next(self.words)
        if word["mark"] != "::=":
            problem = _STRAYS["_"] if word["mark"] == "_" else "expected '::=' after the rule's name."
            raise invalid(self.text, word.start(word.lastgroup or 0), problem)
        self.name = name
        rule = self._id(name, at)
        body = _Group(at, self.symbols, [[]])
        self.rules[rule] = Rule(at, name, body.alternatives)  # as in llama.cpp, the last definition wins
        self.groups = [body]
        self._read_body()

    def _continue_rule(self, at: int) -> None:
        self._doubt(at, "a line cannot start with '|'. Move it to the end of the line before.")
        self.groups[0].alternatives.append([])
        self._read_body()

    def _read_body(self) -> None:
        self.last_length = 0
        continues = True  # a line break after '::=' or '|' does not end the rule
        for word in self.words:
            kind = word.lastgroup or ""
            at, source = word.start(kind), word[kind]
            if kind == "name":
                self._add(Ref(at, self._id(source, at)))
            elif kind in ("string", "chars"):
                self._read_text(at, source)
            elif kind == "newline":
                if continues or len(self.groups) > 1:
                    continue
                return
            elif kind == "count":
                self._read_count(at, word)
            elif kind == "token":
                self._add(Token(at, lexer.read_token(source), source[0] == "!"))
            elif source:
                self._read_mark(at, source)
            continues = source == "|"
        if len(self.groups) > 1:
            raise invalid(self.text, self.groups[-1].at, "this '(' is never closed. Add ')'.")

    def _read_text(self, at: int, source: str) -> None:
        if "\\" in source:
            self._check_escapes(at, source)
        if source in ('""', "[]", "[^]"):  # llama.cpp emits nothing for these
            self.last_length = 0
        elif source[0] == '"':
            text = lexer.read_string(source)
            self._add(Literal(at, text), len(text))
        else:
            self._add(Chars(at, lexer.read_class(source)), len(source) - 2)

    def _read_mark(self, at: int, mark: str) -> None:
        if mark == "|":
            self.groups[-1].alternatives.append([])
            self.last_length = 0
        elif mark in _COUNTS:
            self._repeat(at, *_COUNTS[mark])
        elif mark == "(":
            if len(self.groups) > MAX_NESTING:
                problem = f"parentheses nest over {MAX_NESTING} deep, which can overflow llama.cpp's stack."
                raise unsafe(self.text, self.name, at, problem)
            self.groups.append(_Group(at, self.symbols, [[]]))
            self.symbols += 1
            self.last_length = 0
        elif mark == ")" and len(self.groups) > 1:
            group = self.groups.pop()
            self.rules.append(Rule(group.at, self.name, group.alternatives))
            self._add(Ref(group.at, len(self.rules) - 1))
            self.last_rules = self.symbols - group.symbols_before
        elif mark == ".":
            self._add(Chars(at, EVERYTHING))
        else:
            problem = f"unexpected {mark!r}. To match it, put it in double quotes."
            raise invalid(self.text, at, _STRAYS.get(mark, problem))

    def _read_count(self, at: int, word: re.Match[str]) -> None:
        if len(self.groups) == 1 and ("\n" in word["count"] or "\r" in word["count"]):
            raise invalid(self.text, at, "a count is written on one line.")
        least = lexer.read_number(word["least"])
        if word["comma"]:
            self._repeat(at, least, lexer.read_number(word["most"]) if word["most"] else None)
        else:
            self._repeat(at, least, least)

    def _repeat(self, at: int, least: int, most: int | None) -> None:
        if not self.last_length:
            raise invalid(self.text, at, "nothing to repeat. Put a string, a class or a rule before it.")
        if most is not None and most < least:
            problem = f"the count runs backwards, and llama.cpp would never finish. Write {{{most},{least}}}."
            raise unsafe(self.text, self.name, at, problem)
        optional = 1 if most is None else most - least
        self.symbols += optional
        self.last_rules *= most or least or 1
        if self.last_rules >= _REPETITION_THRESHOLD:
            problem = f"this build of llama.cpp keeps a repetition under {_REPETITION_THRESHOLD} rules."
            self._doubt(at, f"{problem} Lower the count, use * or +, or name the repeated group as a rule.")
        self.expansion += self.last_length * least + (self.last_length + 3) * optional
        if self.expansion > MAX_EXPANSION:
            problem = f"repetitions expand to over {MAX_EXPANSION:,} elements. Lower the counts, or use *."
            raise unsafe(self.text, self.name, at, problem)
        self.last_length = self.last_length * least + bool(optional)

        sequence = self.groups[-1].alternatives[-1]
        item = sequence.pop()
        if most != 0:
            self.rules.append(Rule(item.at, self.name, [[item]], least, most))
            sequence.append(Ref(item.at, len(self.rules) - 1))

    def _add(self, item: Item, length: int = 1) -> None:
        self.groups[-1].alternatives[-1].append(item)
        self.last_length, self.last_rules = length, 1

    def _id(self, name: str, at: int) -> int:
        if name not in self.ids:
            self.ids[name] = len(self.rules)
            self.rules.append(Rule(at, name, []))  # no alternatives until it is defined
            self.symbols += 1
        return self.ids[name]

    def _doubt(self, at: int, problem: str) -> None:
        self.doubts.append(Flaw(at, problem))

    def _check_escapes(self, at: int, source: str) -> None:
        for escape in lexer.ESCAPE.finditer(source):
            letter = escape[0][1:]
            if letter == "-":
                self._doubt(at + escape.start(), "unknown escape '\\-'. Write \\x2D, or put '-' last.")
            elif len(letter) == 1 and letter not in lexer.SHORT_ESCAPES:
                raise invalid(self.text, at + escape.start(), _escape_problem(letter))

    def _check_names(self) -> None:
        for name, rule in self.ids.items():
            if not self.rules[rule].alternatives:
                defined = (other[:60] for other, i in self.ids.items() if self.rules[i].alternatives)
                near = difflib.get_close_matches(name[:60], list(islice(defined, 1000)), n=1)
                fix = f"Did you mean '{near[0]}'?" if near else "Define it, or put it in double quotes."
                raise invalid(self.text, self.rules[rule].at, f"rule '{name[:60]}' is not defined. {fix}")
        if "root" not in self.ids:
            first = self.rules[0] if self.rules else Rule(0, "...", [])
            problem = f"there is no rule 'root' to start from. Add: root ::= {first.name[:60]}"
            raise invalid(self.text, first.at, problem)


def _escape_problem(letter: str) -> str:
    if digits := {"x": 2, "u": 4, "U": 8}.get(letter):
        return f"'\\{letter}' takes exactly {digits} hexadecimal digits."
    if spelled := {"d": "[0-9]", "w": "[a-zA-Z0-9_]", "s": "[ \\t\\r\\n]"}.get(letter):
        return f"GBNF has no '\\{letter}'. Write {spelled}."
    return "unknown escape. Remove the backslash, or double it to match one."
