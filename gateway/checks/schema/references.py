"""Places in a schema document, and where its references lead. Nothing is ever fetched."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import quote, unquote, urljoin

from gateway.checks.graphs import breadth_first
from gateway.checks.schema.limits import MAX_DEPTH, MAX_STEPS, excerpt, invalid, too_deep, unsupported

BASE_URI = "https://schema.invalid/"  # Of a document that names none.
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IN_PLACE = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}
)
_DEFINITIONS = frozenset({"$defs", "definitions"})
_BY_NAME = _DEFINITIONS | {"properties", "patternProperties", "dependentSchemas", "dependencies"}
HOLDERS = (
    _IN_PLACE
    | _BY_NAME
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)
_APPLIED = HOLDERS - _DEFINITIONS
_SCHEMA = (dict, bool)


def pointer_to(*path: str | int) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class Place:
    """A value in the document. There is one Place for each, so they compare by identity."""

    __slots__ = ("children", "keywords", "parent", "step", "value")

    def __init__(self, value: Any, parent: "Place | None" = None, step: str | int = "") -> None:
        self.value, self.parent, self.step = value, parent, step
        self.keywords: dict[str, Any] = value if isinstance(value, dict) else {}
        self.children: dict[str | int, Place] = {}

    def __truediv__(self, step: str | int) -> "Place":
        if step not in self.children:
            self.children[step] = Place(self.value[step], self, step)
        return self.children[step]

    @property
    def pointer(self) -> str:
        return self.parent.pointer + pointer_to(self.step) if self.parent else ""

    def members(self, keyword: str) -> list["Place"]:
        """The schemas that a keyword holds, whether one, a list or a map."""
        if keyword not in self.keywords:
            return []
        holder = self / keyword
        if isinstance(holder.value, list):
            steps: Iterable[str | int] = range(len(holder.value))
        elif keyword in _BY_NAME:
            steps = holder.keywords
        else:
            return [holder] if isinstance(holder.value, _SCHEMA) else []
        return [place for step in steps if isinstance((place := holder / step).value, _SCHEMA)]

    def subschemas(self) -> list[tuple[str, "Place"]]:
        if HOLDERS.isdisjoint(self.keywords):
            return []
        return [(key, member) for key in self.keywords if key in HOLDERS for member in self.members(key)]


class Resolver:
    """Indexes a document's ids and anchors, and finds what each reference points to."""

    def __init__(self, root: Place, draft: int) -> None:
        self.root = root
        self.draft = draft
        self.bases: dict[Place, str] = {}
        self.named: dict[str, Place] = {BASE_URI: root}
        self.subschemas: dict[Place, list[tuple[str, Place]]] = {}
        self._index(root, BASE_URI)
        for place, base in self.bases.items():
            if base != self.bases[root]:
                self._rebase(place, base)

    def _index(self, place: Place, base: str) -> None:
        keywords = place.keywords
        keywords.pop("$schema", None)  # One draft holds throughout, for the validator as for the rewrite.
        name = keywords.get("id" if self.draft == 4 else "$id")
        if isinstance(name, str) and not self.is_bare_reference(place):
            base, fragment = _join(base, name, place)
            self.named.setdefault(base, place)
            self.named.setdefault(f"{base}#{fragment}", place)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in keywords:
                self.named.setdefault(f"{base}#{keywords[keyword]}", place)
        self.bases[place] = base
        self.subschemas[place] = place.subschemas()
        for _, member in self.subschemas[place]:
            self._index(member, base)

    def _rebase(self, place: Place, base: str) -> None:
        """Authors forget that an inner id moves "#". The validator is told what they meant."""
        reference = place.keywords.get("$ref")
        if isinstance(reference, str) and reference.startswith("#/"):
            pointer = unquote(reference[1:])
            if not _descend(self.named[base], pointer) and _descend(self.root, pointer):
                place.value["$ref"] = self.bases[self.root] + reference

    def is_bare_reference(self, place: Place) -> bool:
        """Up to draft 7, whatever stands beside $ref is ignored."""
        return self.draft <= 7 and "$ref" in place.keywords

    def targets(self, place: Place) -> list[Place]:
        if place.keywords.keys().isdisjoint(REFERENCES):
            return []
        known = REFERENCES[:1] if self.draft <= 7 else REFERENCES
        return [self._target(place, key) for key in known if isinstance(place.keywords.get(key), str)]

    def _target(self, place: Place, keyword: str) -> Place:
        reference = place.value[keyword]
        base, fragment = _join(self.bases[place], reference, place)
        if base not in self.named:
            reason = f"{excerpt(reference)!r} is in another document, which is never fetched; put it in $defs"
            raise unsupported(reason, (place / keyword).pointer)
        if fragment[:1] in ("", "/"):
            target = _descend(self.named[base], unquote(fragment))
        else:
            target = self.named.get(f"{base}#{fragment}")
        if target is None or not isinstance(target.value, _SCHEMA):
            raise invalid(f"{excerpt(reference)!r} points to no schema", (place / keyword).pointer)
        if target not in self.bases:
            self._index(target, base)
        address, _, pointer = reference.partition("#")
        if pointer.startswith("/"):  # Generators write names such as List[Item] there without encoding them.
            place.value[keyword] = f"{address}#{quote(unquote(pointer), safe='/~$')}"
        return target

    def reachable(self) -> list[Place]:
        """Every schema that can apply to some part of a value."""
        return list(breadth_first([self.root], lambda place: self._applied(place, _APPLIED)))

    def _applied(self, place: Place, keywords: frozenset[str]) -> list[Place]:
        """What a schema refers to, and its subschemas under some keywords."""
        found = self.targets(place)
        if self.subschemas[place] and not self.is_bare_reference(place):
            found += [member for keyword, member in self.subschemas[place] if keyword in keywords]
        return found

    def refuse_circles(self, places: list[Place]) -> None:
        """A schema that applies itself to the same value means nothing; one that doubles never ends."""
        inner = {place: others for place in places if (others := self._applied(place, _IN_PLACE))}
        try:
            order = list(TopologicalSorter(inner).static_order())
        except CycleError as circle:
            reason = "references go round in a circle without passing through a property or an item"
            raise invalid(reason, circle.args[1][0].pointer) from None
        sizes, depths = dict.fromkeys(order, 1), dict.fromkeys(order, 1)
        for place in filter(inner.__contains__, order):
            sizes[place] += sum(sizes[other] for other in inner[place])
            depths[place] += max(depths[other] for other in inner[place])
            if depths[place] > MAX_DEPTH:
                raise too_deep(place.pointer)
            if sizes[place] > MAX_STEPS:
                raise unsupported(f"it expands to more than {MAX_STEPS:,} schemas", place.pointer)


def _join(base: str, reference: str, place: Place) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    try:
        return (urljoin(base, address) if address else base), fragment
    except ValueError:
        raise invalid(f"{excerpt(reference)!r} is not a URI", place.pointer) from None


def _descend(place: Place, pointer: str) -> Place | None:
    for token in pointer.split("/")[1:]:
        step = token.replace("~1", "/").replace("~0", "~")
        if step in place.keywords:
            place /= step
        elif isinstance(place.value, list) and step.isdecimal() and int(step[:9]) < len(place.value):
            place /= int(step[:9])
        else:
            return None
    return place
