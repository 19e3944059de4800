"""The graph that a schema is reduced to: each shape is a choice among forms that the backend can compile."""

import difflib
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any

from gateway.checks.graphs import breadth_first, completable
from gateway.checks.schema.limits import excerpt
from gateway.checks.schema.references import Place

Schema = dict[str, Any]
_FOR_OTHER_NAMES = ("additionalProperties", "patternProperties")


@dataclass(eq=False)
class Shape:
    """The values allowed at one place: a choice among forms. It may contain itself."""

    place: Place
    forms: list["Form"] = field(default_factory=list)
    untyped: bool = False  # Its type was inferred from its keywords, so other values are valid too.
    conflict: str = ""  # Why a form was ruled out.

    def reachable(self) -> list["Shape"]:
        return list(breadth_first([self], lambda shape: chain.from_iterable(map(children, shape.forms))))


@dataclass(eq=False, kw_only=True)
class BaseForm:
    notes: Schema = field(default_factory=dict)  # Keywords for the prompt, which the backend ignores.


@dataclass(eq=False)
class Anything(BaseForm):
    pass


@dataclass(eq=False)
class Values(BaseForm):
    values: list[Any]


@dataclass(eq=False)
class Scalar(BaseForm):
    schema: Schema
    narrowed: Schema | None = None
    stacks: int = 1


@dataclass(eq=False)
class Array(BaseForm):
    item: Shape
    least: int = 0
    most: float = inf


@dataclass(eq=False)
class Tuple(BaseForm):
    items: list[Shape]


@dataclass(eq=False)
class Object(BaseForm):
    properties: dict[str, Shape]
    required: dict[str, None]  # An ordered set.
    extra: Shape | None  # The value of any other property, if one may be generated.


Form = Anything | Values | Scalar | Array | Tuple | Object


def children(form: Form) -> list[Shape]:
    if type(form) is Object:
        return [*form.properties.values(), *([form.extra] if form.extra else [])]
    if type(form) is Array:
        return [form.item]
    return form.items if type(form) is Tuple else []


def needs(form: Form) -> list[Shape]:
    """The children that every value of the form contains."""
    if isinstance(form, Object):
        return [form.properties[name] for name in form.required]
    return [] if isinstance(form, Array) and not form.least else children(form)


def inhabited(shapes: list[Shape]) -> set[Shape]:
    """The shapes that some finite value fits."""
    return set(completable((shape, needs(form)) for shape in shapes for form in shape.forms))


def prune(shapes: list[Shape], alive: set[Shape]) -> None:
    """Removes every way into a shape that nothing fits: the backend would enter it and never come out."""
    for shape in shapes:
        shape.forms = [form for form in shape.forms if alive.issuperset(needs(form))]
        for index, form in enumerate(shape.forms):
            if isinstance(form, Array) and form.item not in alive:
                shape.forms[index] = Tuple([], notes=form.notes)
            elif isinstance(form, Object):
                form.properties = {name: child for name, child in form.properties.items() if child in alive}
                form.extra = form.extra if form.extra in alive else None


def blame(root: Shape, alive: set[Shape]) -> tuple[str, str]:
    """The reason that nothing fits `root`, and a pointer to where it lies."""
    shape, seen, name = root, set(), None
    while shape.forms and shape not in seen:
        seen.add(shape)
        form = shape.forms[0]
        at, shape = next((at, child) for at, child in enumerate(needs(form)) if child not in alive)
        name = list(form.required)[at] if isinstance(form, Object) else None
    if name is not None and not shape.forms and (found := _undeclared(name, shape.place)):
        return found
    reason = "it requires itself, without end" if shape.forms else shape.conflict or "it allows no value"
    return reason, shape.place.pointer


def _undeclared(name: str, place: Place) -> tuple[str, str] | None:
    """Where a keyword for all other names rules a required one out, the name is the likely mistake."""
    member = place if place.step == "additionalProperties" else place.parent
    if member is None or (holder := member.parent) is None:
        return None
    keyword = member.step
    if keyword not in _FOR_OTHER_NAMES or (holder.step == "properties" and keyword == name):
        return None
    reason = f"it requires the property '{excerpt(name)}', which {keyword} rules out"
    listed = holder.keywords.get("required")
    required = listed if isinstance(listed, list) else []
    spare = [
        excerpt(each) for each in holder.keywords.get("properties", ()) if each not in (name, *required[:100])
    ]
    if near := difflib.get_close_matches(excerpt(name), spare[:100], n=1):
        reason += f"; the nearest in properties is '{near[0]}'"
    return reason, (holder / "required" / required.index(name) if name in required else holder).pointer


class Conflict(Exception):
    """No value of one type meets the keywords. The argument says why."""
