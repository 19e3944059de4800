"""The whole analysis of a grammar, from its text to the text that is safe to run."""

from dataclasses import dataclass

from gateway.checks.gbnf import hazards, lexer
from gateway.checks.gbnf.ambiguity import find_explosion, is_proven_tame
from gateway.checks.gbnf.factoring import factor
from gateway.checks.gbnf.hazards import Questions, Vocabulary
from gateway.checks.gbnf.model import Flaw, Grammar, Token, invalid, unsafe
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.core.errors import GatewayError


@dataclass(frozen=True, slots=True)
class Approval:
    """The verdict on a grammar without hazards. Whether the backend's build parses it is still open."""

    rewritten: str | None  # to be sent in place of the text, if that is too ambiguous as written
    if_rejected: GatewayError  # the best explanation, should the build say no
    probe: str | None = None  # a grammar to try on the backend, where no library could be asked


def review(text: str, vocabulary: Vocabulary, *, answered: bool = False) -> Approval | Questions:
    """Raises for a grammar that is invalid or unsafe. After `Questions`, call again with the answers."""
    outline = Outline(parse(text))
    hazards.check_structure(outline)
    rare = list(hazards.rare_terminals(outline))
    if not answered:
        questions = hazards.questions(text, rare)
        if questions.tokens or questions.characters:
            return questions
    hazards.check_terminals(text, rare, vocabulary)
    if vocabulary.ids:
        _resolve_names(outline.grammar, vocabulary)
    doubts = outline.grammar.doubts or [Flaw(0, "this build of llama.cpp rejects it.")]
    return Approval(_tame(outline), invalid(text, *doubts[0]))


def with_token_ids(text: str, vocabulary: Vocabulary) -> str:
    """The grammar with `<[7]>` in place of each named token, for a library that has no vocabulary."""

    def by_id(word: str) -> str:
        name = word.removeprefix("!")
        return word.replace(name, f"<[{vocabulary.ids[name]}]>") if name in vocabulary.ids else word

    return lexer.substitute(text, "token", by_id) if vocabulary.ids else text


def as_probe(text: str, sentinel: str) -> str:
    """A grammar that parses exactly when `text` does, and can only produce the sentinel."""
    renamed = lexer.substitute(text, "name", lambda name: f"x{name}")
    return f"root ::= {lexer.write_string(sentinel)}\n{renamed}"


def _resolve_names(grammar: Grammar, vocabulary: Vocabulary) -> None:
    for items in (items for rule in grammar.rules for items in rule.alternatives):
        for index, item in enumerate(items):
            if type(item) is Token and isinstance(item.token, str):
                items[index] = item._replace(token=vocabulary.ids[item.token])


def _tame(outline: Outline) -> str | None:
    explosion = find_explosion(outline)
    if explosion is None:
        return None
    for tails in (False, True):
        rewritten = factor(outline, tails=tails)
        if rewritten and _is_tame(rewritten):
            return rewritten
    explosion = find_explosion(outline, excuse_prose=True)
    if explosion is None:
        return None
    rule = outline.rules[explosion.rule]
    problem = (
        f"it is too ambiguous for llama.cpp: {explosion.problem}. Give alternatives different beginnings,"
        " and put a separator between repetitions."
    )
    raise unsafe(outline.grammar.text, rule.name, rule.at, problem)


def _is_tame(text: str) -> bool:
    try:
        outline = Outline(parse(text))
        hazards.check_structure(outline)
    except GatewayError:
        return False
    return is_proven_tame(outline)
