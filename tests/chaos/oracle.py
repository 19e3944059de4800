"""Judges an answer against its grammar or schema, with none of the gateway's code or libraries for that."""

import json
import re
import sys
from functools import cache

import jsonschema
import pydantic_core

_CHAR = r"\\x..|\\u.{4}|\\U.{8}|\\.|."
_WORD = re.compile(
    r"\s+|\#[^\r\n]*|"
    r"""([\w-]+[ \t]*::=|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|!?<[^>]*>|.)""",
    re.DOTALL,
)
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_META = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA)
_DEPTH = 50_000  # a rule that calls a rule is a few Python frames


class Unjudged(Exception):
    """The constraint is beyond this judge."""


def obeys_grammar(grammar, text, finished):
    """Whether the text is a sentence of the grammar or, if it was cut, the start of one."""
    rules = _read_rules(grammar.lstrip("\ufeff"))
    beyond = len(text) + 1  # where a reading stands once it has asked for more text than there is

    @cache
    def ends(name, at):
        if at == beyond:
            return {beyond}
        found = set()
        for sequence in rules[name]:
            places = {at}
            for atom, least, most in sequence:
                places = repeat(atom, least, most, places)
            found |= places
        return found

    def repeat(atom, least, most, places):
        reached = set()
        for rounds in range((least + beyond + 1 if most is None else most) + 1):
            reached |= places if rounds >= least else set()
            following = {end for at in places for end in step(atom, at)}
            if following == places:
                return reached | places
            places = following
        return reached

    def step(atom, at):
        if not callable(atom):
            return ends(atom, at)
        return {beyond} if at >= len(text) else {at + 1} if atom(ord(text[at])) else ()

    _allow_deep_recursion()
    return len(text) in ends("root", 0) or (not finished and beyond in ends("root", 0))


def obeys_schema(schema, text, finished):
    """Whether the text is a valid instance or, if it was cut, the start of some JSON."""
    if not finished:
        try:
            pydantic_core.from_json(text)
        except ValueError as error:
            return any(sign in str(error) for sign in ("EOF while", "out of range", "escape"))
        return True
    try:
        instance = json.loads(text)
    except ValueError:
        return False
    _allow_deep_recursion()
    if not _META.is_valid(schema):
        raise Unjudged  # a tool's malformed keywords are forgiven
    try:
        errors = list(jsonschema.Draft202012Validator(schema).iter_errors(instance))
    except (re.error, OverflowError) as error:
        raise Unjudged from error
    # Python's \w, \d and \s are not ECMA-262's outside ASCII, and its floats make 0.07 no multiple of 0.01.
    if errors and (
        "multipleOf" in str(errors) or ("pattern" in str(errors) and not ascii(instance) == repr(instance))
    ):
        raise Unjudged
    return not errors


def _allow_deep_recursion():
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEPTH))


def _read_rules(grammar):
    """Rules by name: alternatives, each a list of [rule or test of a character, least, most]."""
    rules, open_rules = {}, []

    def add(alternatives):
        open_rules[-1][-1].append([len(rules), 1, 1])
        rules[len(rules)] = alternatives

    for word in filter(None, _WORD.findall(grammar)):
        if word.endswith("::="):
            open_rules = [[[]]]
            rules[len(rules)] = rules[word[:-3].strip()] = open_rules[0]
        elif word == "|":
            open_rules[-1].append([])
        elif word == "(":
            add(group := [[]])
            open_rules.append(group)
        elif word == ")":
            open_rules.pop()
        elif word in _SIGNS or word[0] == "{":
            add([[open_rules[-1][-1].pop()]])
            open_rules[-1][-1][-1][1:] = _SIGNS.get(word) or _read_count(word)
        elif word[0] == '"':
            add([[[_code(char).__eq__, 1, 1] for char in re.findall(_CHAR, word[1:-1], re.DOTALL)]])
        elif word in ("[]", "[^]"):  # llama.cpp reads these as the empty text
            add([[]])
        elif word[0] in "<!":
            raise Unjudged  # the text does not show which tokens made it
        else:
            atom = _read_class(word if word != "." else "[^]") if word[0] in "[." else word
            open_rules[-1][-1].append([atom, 1, 1])
    return rules


def _read_count(word):
    least, comma, most = (part.strip() for part in word[1:-1].partition(","))
    return int(least), int(most or least) if most or not comma else None


def _read_class(word):
    negated = word[1] == "^"
    members = re.findall(f"({_CHAR})(?:-({_CHAR}))?", word[1 + negated : -1], re.DOTALL)
    spans = [(_code(low), _code(high or low)) for low, high in members]
    return lambda code: any(low <= code <= high for low, high in spans) != negated


def _code(char):
    if len(char) > 2:
        return int(char[2:], 16)
    return ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(char, char[-1]))
