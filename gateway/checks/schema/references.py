"""Places in a schema document, and where its references lead. Nothing is ever fetched."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urljoin

from gateway.checks.schema.limits import MAX_DEPTH, MAX_STEPS, excerpt, invalid, too_deep, unsupported

BASE_URI = "https://schema.invalid/"  # Of a document that names none.
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IN_PLACE = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}
)
_DEFINITIONS = frozenset({"$defs", "definitions"})
_BY_NAME = _DEFINITIONS | {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_HOLDERS = (
    _IN_PLACE
    | _BY_NAME
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)


def pointer_to(*path: str | int) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


@dataclass(eq=False, slots=True)
class Place:
    """A value in the document. There is one Place for each, so they compare by identity."""

    value: Any
    parent: "Place | None" = None
    step: str | int = ""
    children: dict[str | int, "Place"] = field(default_factory=dict)

    def __truediv__(self, step: str | int) -> "Place":
        if step not in self.children:
            self.children[step] = Place(self.value[step], self, step)
        return self.children[step]

    @property
    def pointer(self) -> str:
        return self.parent.pointer + pointer_to(self.step) if self.parent else ""

    @property
    def keywords(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}

    def members(self, keyword: str) -> list["Place"]:
        """The schemas that a keyword holds, whether one, a list or a map."""
        if keyword not in self.keywords:
            return []
        holder = self / keyword
        if isinstance(holder.value, list):
            found = [holder / index for index in range(len(holder.value))]
        else:
            found = [holder / name for name in holder.keywords] if keyword in _BY_NAME else [holder]
        return [place for place in found if isinstance(place.value, dict | bool)]

    def subschemas(self) -> Iterator[tuple[str, "Place"]]:
        for keyword in self.keywords:
            if keyword in _HOLDERS:
                yield from ((keyword, member) for member in self.members(keyword))


class Resolver:
    def __init__(self, root: Place, draft: int) -> None:
        self.root = root
        self.draft = draft
        self.bases: dict[Place, str] = {}
        self.named: dict[str, Place] = {BASE_URI: root}
        self._index(root, BASE_URI)
        for place, base in self.bases.items():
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
        for _, member in place.subschemas():
            self._index(member, base)

    def _rebase(self, place: Place, base: str) -> None:
        """Authors forget that an inner id moves "#". The validator is told what they meant."""
        reference = place.keywords.get("$ref")
        if base != self.bases[self.root] and isinstance(reference, str) and reference.startswith("#/"):
            pointer = unquote(reference[1:])
            if not _descend(self.named[base], pointer) and _descend(self.root, pointer):
                place.value["$ref"] = self.bases[self.root] + reference

    def is_bare_reference(self, place: Place) -> bool:
        """Up to draft 7, whatever stands beside $ref is ignored."""
        return self.draft <= 7 and "$ref" in place.keywords

    def targets(self, place: Place) -> list[Place]:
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
        if target is None or not isinstance(target.value, dict | bool):
            raise invalid(f"{excerpt(reference)!r} points to no schema", (place / keyword).pointer)
        if target not in self.bases:
            self._index(target, base)
        address, _, pointer = reference.partition("#")
        if pointer.startswith("/"):  # Generators write names such as List[Item] there without encoding them.
            place.value[keyword] = f"{address}#{quote(unquote(pointer), safe='/~$')}"
        return target

    def reachable(self) -> list[Place]:
        """Every schema that can apply to some part of a value."""
        found, seen = [self.root], {self.root}
        for place in found:
            for other in self.targets(place) + [member for _, member in self._applied(place)]:
                if other not in seen:
                    seen.add(other)
                    found.append(other)
        return found

    def _applied(self, place: Place) -> list[tuple[str, Place]]:
        if self.is_bare_reference(place):
            return []
        return [(keyword, member) for keyword, member in place.subschemas() if keyword not in _DEFINITIONS]

    def refuse_circles(self, places: list[Place]) -> None:
        """A schema that applies itself to the same value means nothing; one that doubles never ends."""
        measures: dict[Place, tuple[int, int]] = {}
        path: set[Place] = set()

        def measure(place: Place) -> tuple[int, int]:
            if place in measures:
                return measures[place]
            if place in path:
                reason = "references go round in a circle without passing through a property or an item"
                raise invalid(reason, place.pointer)
            if len(path) > MAX_DEPTH:
                raise too_deep(place.pointer)
            path.add(place)
            applied = [member for keyword, member in self._applied(place) if keyword in _IN_PLACE]
            inner = [measure(other) for other in self.targets(place) + applied]
            path.remove(place)
            size, depth = (
                1 + sum(size for size, _ in inner),
                1 + max((depth for _, depth in inner), default=0),
            )
            if depth > MAX_DEPTH:
                raise too_deep(place.pointer)
            if size > MAX_STEPS:
                raise unsupported(f"it expands to more than {MAX_STEPS:,} schemas", place.pointer)
            measures[place] = size, depth
            return size, depth

        for place in places:
            measure(place)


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
