"""The form of a string: its pattern or format, together with its length."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from gateway.checks.regex import TooComplex
from gateway.checks.schema.branches import Branch, Expander
from gateway.checks.schema.drafts import defines_format
from gateway.checks.schema.limits import MAX_REPEAT
from gateway.checks.schema.references import Place
from gateway.checks.schema.shapes import Conflict, Scalar, Schema
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text import formats, lengths, patterns, regex
from gateway.checks.schema.text.expressions import Node
from gateway.checks.schema.text.spelling import spell

MAX_EFFORT = 200_000  # About in characters of pattern read and written.
MAX_SPELLING = 50_000
MAX_SPELLING_IN_PROMPT = 400


@dataclass(frozen=True)
class BackendPattern:
    pattern: str
    stacks: int
    exact: bool
    holds_lengths: bool
    narrowed: str | None


def string_form(expander: Expander, branch: Branch) -> Scalar:
    least, most = expander.counts(branch, "Length")
    if least > most:
        raise Conflict(f"minLength {least} is above maxLength {most}")
    if not (expander.find(branch, "pattern") or expander.find(branch, "format")):
        return _plain(expander, branch, least, most)
    formatted = [part for part in expander.find(branch, "format") if part.value["format"] in formats.VERIFIED]
    sources = [(part / "pattern", part.value["pattern"]) for part in expander.find(branch, "pattern")]
    sources += [(part / "format", formats.PATTERNS.get(part.value["format"])) for part in formatted]

    form, held, holds_lengths = None, None, False
    for place, source in sources:
        if place.step == "format" and expander.tool and place.value not in formats.UUIDS:
            # A model reads the name better than a long pattern.
            if place.value in formats.BUILT_IN:
                form, held = Scalar({"type": "string", "format": place.value}), source
                break
        elif source is not None and (found := _affordable(expander, place, source, least, most)):
            narrowed = {"type": "string", "pattern": found.narrowed} if found.narrowed else None
            form = Scalar({"type": "string", "pattern": found.pattern}, narrowed, found.stacks)
            held, holds_lengths = source if found.exact else None, found.holds_lengths
            break
    expander.relaxed.update({place: None for place, source in sources if held is None or source != held})
    if form is None:
        return _plain(expander, branch, least, most)
    if not holds_lengths:
        expander.relax(branch, "minLength", "maxLength")
    return form


def _plain(expander: Expander, branch: Branch, least: int, most: float) -> Scalar:
    schema: Schema = {"type": "string"}
    if least:
        schema["minLength"] = min(least, MAX_REPEAT)
    if least > MAX_REPEAT:
        expander.relax(branch, "minLength")
    if most <= MAX_REPEAT:
        return Scalar(schema | {"maxLength": most})
    expander.relax(branch, "maxLength")
    narrowed = schema | {"maxLength": MAX_REPEAT} if least <= MAX_REPEAT and most != inf else None
    return Scalar(schema, narrowed)


def _affordable(
    expander: Expander, place: Place, source: str, least: int, most: float
) -> BackendPattern | None:
    """A schema with thousands of patterns keeps the later ones, or their lengths, for verification."""
    bounded = least > 0 or most < inf
    if expander.effort > MAX_EFFORT:
        return None
    if bounded and expander.effort > MAX_EFFORT // 2:
        found = _affordable(expander, place, source, 0, inf)
        return found and replace(found, holds_lengths=False)
    try:
        found = translate(source, least, most)
    except Conflict:
        if place.step == "format" and not defines_format(expander.resolver.draft, place.value):
            return None
        raise
    if (source, least, most) not in expander.translated:
        expander.translated.add((source, least, most))
        expander.effort += len(source) * (1 + 10 * bounded) + (len(found.pattern) // 4 if found else 0)
        expander.effort += 500 * bool(found and not found.holds_lengths)
    limit = MAX_SPELLING_IN_PROMPT + len(source) if expander.tool else MAX_SPELLING
    return found if found and len(found.pattern) <= limit else None


@lru_cache(maxsize=128)
def translate(source: str, least: int, most: float) -> BackendPattern | None:
    """The backend's pattern for a user's, or None where there is no safe one."""
    try:
        parsed, tamer = regex.parse(source), patterns.Sanitizer()
        tree = tamer.tame(patterns.whole(parsed.tree))
        if tree is ex.NOTHING or tree.shortest > most or tree.longest < least:
            raise Conflict("no string of an allowed length matches the pattern or format")
        exact = parsed.exact and tamer.exact
        with suppress(TooComplex):
            fitted = lengths.fit(tree, least, most)
            if fitted is ex.NOTHING:
                raise Conflict("no string of an allowed length matches the pattern or format")
            fitted = (tamer := patterns.Sanitizer()).tame(fitted)
            stacks = patterns.stacks(fitted)
            return BackendPattern(spell(fitted), stacks, exact, tamer.exact, None)
        stacks = patterns.stacks(tree)
        return BackendPattern(spell(tree), stacks, exact, False, _narrowed(tree, least, most))
    except TooComplex:
        return None


def _narrowed(tree: Node, least: int, most: float) -> str | None:
    with suppress(TooComplex):
        tree = patterns.Sanitizer().tame(lengths.squeeze(tree, least, most))
        if tree is not ex.NOTHING and patterns.stacks(tree):
            return spell(tree)
    return None
