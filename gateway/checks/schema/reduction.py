"""Reduces a schema to shapes, merging the parts of each branch keyword by keyword."""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from math import inf

from gateway.checks.schema.branches import ANNOTATIONS, ANYTHING, KEYWORDS, TYPES, Branch, Branches, Expander
from gateway.checks.schema.constants import listed_names, values_form
from gateway.checks.schema.drafts import compile_validator
from gateway.checks.schema.limits import MAX_OPTIONAL, MAX_REPEAT, excerpt
from gateway.checks.schema.numbers import number_form
from gateway.checks.schema.references import Place
from gateway.checks.schema.shapes import Anything, Array, Conflict, Form, Object, Scalar, Schema, Shape, Tuple
from gateway.checks.schema.text import formats
from gateway.checks.schema.text.strings import string_form

MAX_TUPLE_LENGTHS = 12

# The backend ignores these wherever the rewrite has not set them itself, and they tell the model something.
_HINTS = {
    "string": ("format",),
    "number": (*KEYWORDS["number"], "format"),
    "integer": ("multipleOf", "format"),
    "array": ("uniqueItems",),
    "object": ("minProperties", "maxProperties"),
}


class Reducer:
    def __init__(self, expander: Expander) -> None:
        self.expander = expander
        self._shapes: dict[Branches, Shape] = {}
        self._pending: list[tuple[Shape, Branches]] = []

    def reduce(self, root: Place) -> Shape:
        top = self._shape(self.expander.expand(root), root)
        for shape, branches in self._pending:
            for branch in branches:
                self.expander.spend(2 + len(branch))
                shape.forms += self._forms(shape, branch)
        return top

    def _shape(self, branches: Branches, place: Place) -> Shape:
        if not branches:
            return Shape(place)
        if branches not in self._shapes:
            self._shapes[branches] = Shape(place)
            self._pending.append((self._shapes[branches], branches))
        return self._shapes[branches]

    def _all_of(self, places: list[Place], holder: Place) -> Shape:
        blamed = min(places, key=lambda place: place.value is not False, default=holder)
        return self._shape(self.expander.all_of(places), blamed)

    def _forms(self, shape: Shape, branch: Branch) -> list[Form]:
        forms: list[Form] = []
        try:
            if values := values_form(self.expander, branch):
                values.notes = self._notes(branch, "")
                return [values]
            kinds = self._kinds(shape, branch)
        except Conflict as conflict:
            shape.conflict = str(conflict)
            return []
        if kinds is None:
            return [Anything(notes=self._notes(branch, ""))]
        for kind in kinds:
            try:
                for form in self._typed(kind, branch, shape.place):
                    form.notes = self._notes(branch, kind)
                    forms.append(form)
            except Conflict as conflict:
                shape.conflict = str(conflict)
        return forms

    def _kinds(self, shape: Shape, branch: Branch) -> list[str] | None:
        """The types to generate, or None for any value."""
        expander = self.expander
        expander.relax(branch, "if")
        kinds = expander.types(branch)
        if kinds is None:
            # {"properties": ...} also admits every string, but nobody who writes it wants one.
            present = set(chain.from_iterable(part.value for part in branch))
            kinds = [kind for kind, keywords in KEYWORDS.items() if present.intersection(keywords)]
            if not kinds and formats.VERIFIED.intersection(expander.values(branch, "format")):
                kinds = ["string"]
            shape.untyped |= bool(kinds) and "not" not in present
            if not kinds and "not" not in present:
                return None
            kinds = kinds or list(TYPES)
        for part in expander.find(branch, "not"):
            negated = part / "not"
            if negated.value in (True, {}):
                raise Conflict("its `not` rules out every value")
            excluded = expander.types((negated,)) if list(negated.keywords) == ["type"] else None
            kinds = [kind for kind in kinds if kind not in (excluded or ())]
            if excluded is None or ("integer" in excluded and "number" in kinds):
                expander.relax((part,), "not")
        if not kinds:
            raise Conflict("its parts have no type in common")
        return [kind for kind in kinds if kind != "integer"] if "number" in kinds else kinds

    def _typed(self, kind: str, branch: Branch, place: Place) -> list[Form]:
        match kind:
            case "object":
                return [self._object(branch, place)]
            case "array":
                return self._arrays(branch, place)
            case "string":
                return [string_form(self.expander, branch)]
            case "number" | "integer":
                return [number_form(self.expander, branch, kind == "integer")]
        return [Scalar({"type": kind})]

    def _notes(self, branch: Branch, kind: str) -> Schema:
        if not self.expander.tool:
            return {}
        notes: Schema = {}
        for part in branch:
            for keyword in (*ANNOTATIONS, *_HINTS.get(kind, ())):
                value = part.value.get(keyword, ...)
                if value is not ... and not _mentions_reference(value):
                    notes.setdefault(keyword, value)
        for part in self.expander.find(branch, "pattern") if kind == "string" else ():
            if part / "pattern" in self.expander.relaxed:
                described = f"{notes.get('description', '')} Pattern: {part.value['pattern']}"
                notes["description"] = described.strip()
        if kind == "object" and False in self.expander.values(branch, "additionalProperties"):
            notes["additionalProperties"] = False
        return notes

    def _arrays(self, branch: Branch, place: Place) -> list[Form]:
        expander = self.expander
        least, most = expander.counts(branch, "Items")
        if least > most:
            raise Conflict(f"minItems {least} is above maxItems {most}")
        if most > 1:
            expander.relax(tuple(part for part in branch if part.value.get("uniqueItems")), "uniqueItems")
        expander.relax(branch, "contains", "minContains", "maxContains", "unevaluatedItems")

        layouts = [self._layout(part) for part in branch]
        tails = [tail for _, rest in layouts for tail in rest]
        fixed = max((len(prefix) for prefix, _ in layouts), default=0)
        items = [
            expander.all_of(chain.from_iterable(prefix[i : i + 1] or rest for prefix, rest in layouts))
            for i in range(fixed)
        ]
        expander.spend(fixed * len(layouts))
        tail = expander.all_of(tails)
        if not fixed and any(expander.values(branch, "uniqueItems")):
            most = self._distinct_items(tail, least, most)
        if fixed and (not tail or not tails):
            most = min(most, max(fixed, least))
        if fixed and most <= min(fixed + MAX_TUPLE_LENGTHS, MAX_REPEAT):
            # The backend's tuples have one length each.
            shapes = [self._shape(item, place) for item in items + [tail] * (int(most) - fixed)]
            counts = range(least, int(most) + 1)
            return [Tuple(shapes[:n]) for n in counts if n == least or most - n < MAX_TUPLE_LENGTHS]
        if fixed:
            expander.relax(branch, "prefixItems", "items", "additionalItems")
        if least > MAX_REPEAT:
            expander.relax(branch, "minItems")
        if most > MAX_REPEAT:
            expander.relax(branch, "maxItems")
        item = self._shape(expander.any_of([*items, tail]), tails[0] if tails else place)
        return [Array(item, min(least, MAX_REPEAT), most if most <= MAX_REPEAT else inf)]

    def _distinct_items(self, items: Branches, least: int, most: float) -> float:
        """Unique items from a list of values can be no more than the values."""
        count = 0
        for branch in items:
            values = self.expander.constants(branch)
            if values is None and self.expander.types(branch) != ["boolean"]:
                return most
            count += 2 if values is None else len(values)
        if count < least:
            raise Conflict(f"{least} unique items cannot be drawn from {count} values")
        return min(most, count)

    def _layout(self, part: Place) -> tuple[list[Place], list[Place]]:
        """The schemas of the leading items, and the one for the rest if there is one."""
        if isinstance(part.value.get("items"), list):
            return part.members("items"), part.members("additionalItems")
        prefix = part.members("prefixItems") if self.expander.find((part,), "prefixItems") else []
        return prefix, part.members("items")

    def _object(self, branch: Branch, place: Place) -> Object:
        expander = self.expander
        required = dict.fromkeys(chain.from_iterable(expander.values(branch, "required")))
        dependents = expander.values(branch, "dependentRequired") + expander.values(branch, "dependencies")
        for name, others in chain.from_iterable(entry.items() for entry in dependents):
            if name in required and isinstance(others, list):
                required.update(dict.fromkeys(others))
        least, most = expander.counts(branch, "Properties")
        if max(least, len(required)) > most:
            raise Conflict(f"it needs more properties than maxProperties {most}")

        names = dict.fromkeys(chain(*expander.values(branch, "properties"), required))
        hinted = {name: hints for name, hints in self._conditional(branch).items() if name not in names}
        names |= dict.fromkeys(hinted)
        if (listed := listed_names(expander, branch)) is not None and len(listed) <= MAX_OPTIONAL:
            if barred := [excerpt(name) for name in required if name not in listed]:
                raise Conflict(f"it requires the property '{barred[0]}', which propertyNames rules out")
            names, closed = {name: None for name in names | listed if name in listed}, True
        else:
            expander.relax(branch, "propertyNames")
            closed = False
        properties = {}
        for name in names:
            places = [found for part in branch for found in self._applying(part, name)]
            properties[name] = self._all_of(places or hinted.get(name, [])[:1], place)
        bare = not properties and not expander.find(branch, "properties")
        wanted = bare or len(properties) < max(least, not expander.tool)
        extra = None if closed else self._extra(branch, place, wanted)
        if extra is None and least > len(properties):
            raise Conflict(f"it allows fewer properties than minProperties {least}")

        expander.relax(branch, "dependencies", "dependentRequired", "dependentSchemas")
        if extra:
            expander.relax(branch, "patternProperties")
        for part in expander.find(branch, "unevaluatedProperties"):
            if extra or any(name not in part.value.get("properties", ()) for name in properties):
                expander.relax((part,), "unevaluatedProperties")
        if least > len(required):
            expander.relax(branch, "minProperties")
        if most == len(required):
            return Object({name: properties[name] for name in properties if name in required}, required, None)
        if extra or most < len(properties):
            expander.relax(branch, "maxProperties")
        return Object(properties, required, extra)

    def _applying(self, part: Place, name: str) -> list[Place]:
        """The schemas of one part that apply to a property."""
        found = [part / "properties" / name] if name in part.value.get("properties", ()) else []
        patterns = part.value.get("patternProperties", ())
        self.expander.spend(1 + len(patterns))
        if patterns:
            found += [part / "patternProperties" / source for source in patterns if _matcher(source)(name)]
        return found or part.members("additionalProperties")

    def _conditional(self, branch: Branch) -> dict[str, list[Place]]:
        """Properties that only a relaxed keyword names. A valid value may need them."""
        found: dict[str, list[Place]] = {}
        for part in branch:
            for keyword in ("then", "else", "dependentSchemas", "dependencies"):
                for member in part.members(keyword):
                    inner = tuple(chain.from_iterable(self.expander.expand(member)))
                    for declared in chain.from_iterable(holder.members("properties") for holder in inner):
                        found.setdefault(str(declared.step), []).append(declared)
                    for name in chain.from_iterable(self.expander.values(inner, "required")):
                        found.setdefault(name, [])
        self.expander.spend(len(found))
        return found

    def _extra(self, branch: Branch, place: Place, wanted: bool) -> Shape | None:
        """Like the backend, generates undeclared properties only where the schema asks for some."""
        expander = self.expander
        patterned = [member for part in branch for member in part.members("patternProperties")]
        general = [member for part in branch for member in part.members("additionalProperties")]
        closed = [part for part in branch if part.value.get("additionalProperties") is False]
        if any(not part.value.get("patternProperties") for part in closed):
            return None
        if not general:
            keyword = "unevaluatedProperties"
            general = [part / keyword for part in expander.find(branch, keyword)]
        choices = [expander.expand(member) for member in patterned]
        if general or (wanted and not patterned):
            choices.append(expander.all_of(general) if general else ANYTHING)
        branches = expander.any_of(choices)
        return self._shape(branches, place) if branches else None


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], bool]:
    return compile_validator({"pattern": pattern}, 2020).is_valid


def _mentions_reference(value: object) -> bool:
    """The converter takes any "$ref" for a reference, even one in a default."""
    if isinstance(value, dict):
        return "$ref" in value or any(map(_mentions_reference, value.values()))
    return isinstance(value, list) and any(map(_mentions_reference, value))
