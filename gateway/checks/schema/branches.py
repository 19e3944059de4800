"""Multiplies out $ref, allOf, anyOf and oneOf, into a choice of branches whose parts all apply."""

import json
from collections.abc import Iterable
from itertools import chain
from math import inf
from typing import Any

from gateway.checks.schema.limits import MAX_STEPS, unsupported
from gateway.checks.schema.references import REFERENCES, Place, Resolver

Branch = tuple[Place, ...]
Branches = tuple[Branch, ...]

ANYTHING: Branches = ((),)
MAX_BRANCHES = 512
MAX_PRODUCT = 64

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
    ),
    "string": ("minLength", "maxLength", "pattern"),
    "number": _BOUNDS,
}
ASSERTIONS = frozenset(chain(("type", "enum", "const", "format", "not", "if"), *KEYWORDS.values()))
ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")
_COMBINING = frozenset({*REFERENCES, "allOf", "anyOf", "oneOf"})
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), 2019),
    "prefixItems": 2020,
}
_SORTED = json.JSONEncoder(sort_keys=True)


class Expander:
    """Expands a schema into branches. It also keeps one rewrite's budget, and the keywords it has relaxed."""

    def __init__(self, resolver: Resolver, tool: bool) -> None:
        self.resolver = resolver
        self.tool = tool
        self.steps = 0
        self.relaxed: dict[Place, None] = {}
        self.translated: set[tuple[str, int, float]] = set()
        self.effort = 0  # Spent on those translations of patterns.
        self._telling = ASSERTIONS.union(ANNOTATIONS) if tool else ASSERTIONS
        self._unknown = {keyword for keyword, draft in _SINCE.items() if draft > resolver.draft}
        self._expanded: dict[Place, Branches] = {}

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            problem = f"expanding it takes more than {MAX_STEPS:,} steps"
            raise unsupported(f"{problem}; split it, or nest fewer unions")

    def find(self, branch: Branch, keyword: str) -> list[Place]:
        """The parts of a branch that have the keyword, if their draft knows it."""
        return [part for part in branch if keyword in part.keywords and keyword not in self._unknown]

    def values(self, branch: Branch, keyword: str) -> list[Any]:
        known = () if keyword in self._unknown else branch
        return [part.keywords[keyword] for part in known if keyword in part.keywords]

    def counts(self, branch: Branch, noun: str) -> tuple[int, float]:
        lows, highs = self.values(branch, f"min{noun}"), self.values(branch, f"max{noun}")
        return int(max(lows)) if lows else 0, int(min(highs)) if highs else inf

    def relax(self, branch: Branch, *keywords: str) -> None:
        for keyword in keywords:
            for part in self.find(branch, keyword):
                self.relaxed[part / keyword] = None

    def types(self, branch: Branch) -> list[str] | None:
        """The types that all parts allow, or None if no part names any."""
        allowed = None
        for named in self.values(branch, "type"):
            names = [named] if isinstance(named, str) else list(named)
            names += ["integer"] * ("number" in names and "integer" not in names)
            allowed = names if allowed is None else [name for name in allowed if name in names]
        return allowed

    def all_of(self, places: Iterable[Place]) -> Branches:
        branches = ANYTHING
        for place in places:
            branches = self._product(branches, self.expand(place), place)
        return branches

    def any_of(self, choices: Iterable[Branches]) -> Branches:
        branches = tuple(dict.fromkeys(chain.from_iterable(choices)))
        self.spend(len(branches))
        return branches

    def expand(self, place: Place) -> Branches:
        if place not in self._expanded:
            self._expanded[place] = self._expand(place)
        return self._expanded[place]

    def _expand(self, place: Place) -> Branches:
        if isinstance(place.value, bool):
            return ANYTHING if place.value else ()
        branches = ANYTHING if self._telling.isdisjoint(place.value) else ((place,),)
        if _COMBINING.isdisjoint(place.value):
            return branches
        targets = self.resolver.targets(place)
        if self.resolver.is_bare_reference(place):
            return self.all_of(targets)
        for part in targets + place.members("allOf"):
            branches = self._product(branches, self.expand(part), part)
        for keyword in ("anyOf", "oneOf"):
            if keyword in place.value:
                choices = [self.expand(member) for member in place.members(keyword)]
                if keyword == "oneOf" and not self._exclusive(list(chain(*choices)), place):
                    self.relax((place,), keyword)
                branches = self._product(branches, self.any_of(choices), place / keyword)
        return branches

    def _product(self, left: Branches, right: Branches, source: Place) -> Branches:
        if left is ANYTHING and len(right) <= 1:
            return right
        limit = MAX_PRODUCT if len(left) > 1 and len(right) > 1 else MAX_BRANCHES
        constants = len(left) == 1 and all(self.constants(branch) is not None for branch in right)
        if len(right) > 1 and len(left) * len(right) > limit and not constants:
            self.relaxed[source] = None
            shared = set(right[0]).intersection(*right)
            right = (tuple(part for part in right[0] if part in shared),)
        branches = [tuple(dict.fromkeys(one + other)) for one in left for other in right]
        self.spend(sum(1 + len(branch) // 16 for branch in branches))
        return tuple(dict.fromkeys(branches))

    def listings(self, branch: Branch) -> list[list[Any]]:
        """Each const and enum, as a list of values."""
        consts, enums = self.values(branch, "const"), self.values(branch, "enum")
        return [[value] for value in consts] + enums if consts else enums

    def constants(self, branch: Branch) -> list[str] | None:
        lists = self.listings(branch)
        return [identity(value) for value in lists[0]] if lists else None

    def _exclusive(self, branches: list[Branch], place: Place) -> bool:
        """Whether types, constants or a tag plainly keep the branches of a oneOf apart."""
        if _distinct([self.types(branch) for branch in branches]):
            return True
        if _distinct([self.constants(branch) for branch in branches]):
            return True
        names = chain.from_iterable(self.values((place, *branches[0]), "required"))
        return any(_distinct([self._tag((place, *branch), name) for branch in branches]) for name in names)

    def _tag(self, branch: Branch, name: str) -> list[str] | None:
        self.spend(1)
        if not any(name in required for required in self.values(branch, "required")):
            return None
        holders = [part / "properties" for part in self.find(branch, "properties")]
        return self.constants(tuple(h / name for h in holders if name in h.value and (h / name).keywords))


def _distinct(groups: list[list[str] | None]) -> bool:
    members = [member for group in groups for member in group or ()]
    return None not in groups and len(members) == len(set(members))


def identity(value: Any) -> str:
    """Equal for JSON values that are equal: 1 is 1.0 but not true."""
    return _SORTED.encode(int(value) if isinstance(value, float) and value.is_integer() else value)
