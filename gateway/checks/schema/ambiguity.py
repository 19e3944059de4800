"""Keeps overlapping alternatives from multiplying.

The backend holds one parse stack for each way of reading the text so far. Two objects that begin alike
double the stacks at every level, so a recursive union hangs it after some twenty brackets. Where that can
happen, the alternatives are merged into one that admits them all, and verification tells them apart.
"""

import json
from collections import Counter, defaultdict, deque
from itertools import chain

from gateway.checks.schema.branches import Expander, identity
from gateway.checks.schema.constants import MAX_ENUM
from gateway.checks.schema.shapes import Anything, Array, Form, Object, Scalar, Shape, Tuple, Values, children

MAX_WIDTH = 48
STACKS_PER_UNIT = 16  # Stacks that part after a character or two cost less than those that live on.
MAX_RISES = 12  # A width that keeps rising is going round a cycle.


def simplify(shape: Shape, expander: Expander) -> None:
    """Drops forms that others cover, and replaces a crowd of scalars by their types."""
    if len(shape.forms) < 2:
        return
    if anything := [form for form in shape.forms if isinstance(form, Anything)]:
        shape.forms = [anything[0]]
        return
    stacks = sum(form.stacks for form in shape.forms if isinstance(form, Scalar))
    if crowded := stacks > MAX_WIDTH * STACKS_PER_UNIT:
        expander.relaxed[shape.place] = None
    few = sum(isinstance(form, Values) for form in shape.forms) <= MAX_WIDTH
    kept: dict[object, Form] = {}
    for form in shape.forms:
        if isinstance(form, Scalar):
            plain = Scalar({"type": form.schema["type"]}) if crowded else form
            kept.setdefault(json.dumps(plain.schema), plain)
        elif isinstance(form, Values):
            notes = form.notes if few else {}
            merged = kept.setdefault(("values", json.dumps(notes)), Values([], notes=notes))
            assert isinstance(merged, Values)
            merged.values += form.values
        else:
            kept[form] = form
    shape.forms = list(kept.values())


def disambiguate(root: Shape, expander: Expander) -> None:
    merger, wide = _Merger(expander), _too_wide(root.reachable(), expander)
    for shape, merged in [(shape, merger.merge(shape)) for shape in wide]:
        expander.relaxed[shape.place] = None
        shape.forms = merged.forms


def as_one_object(root: Shape, expander: Expander) -> Shape:
    """Chat templates read a tool's parameters as one object with properties."""
    objects = [form for form in root.forms if isinstance(form, Object)]
    if isinstance(root.forms[0], Anything):
        return Shape(root.place, [Object({}, {}, None, notes=root.forms[0].notes)])
    if not objects or len(root.forms) == 1:
        return root
    if len(objects) > 1:
        expander.relax((root.place,), "anyOf", "oneOf", "allOf", "$ref")
    merger = _Merger(expander)
    merged = merger.one_object(objects)
    merger.finish()
    return Shape(root.place, [merged])


def _too_wide(shapes: list[Shape], expander: Expander) -> list[Shape]:
    """Raises each shape's width to a fixed point. One that passes the limit is to be merged."""
    if all(len(group) == 1 for shape in shapes if len(shape.forms) > 1 for group in _rivals(shape.forms)):
        return []
    rivals = {shape: _rivals(shape.forms) for shape in shapes}
    parents = defaultdict(list)
    for shape in shapes:
        for child in dict.fromkeys(chain.from_iterable(map(children, shape.forms))):
            parents[child].append(shape)
    widths = {shape: _own_width(shape) for shape in shapes}
    rises: Counter[Shape] = Counter()
    wide: dict[Shape, None] = {}
    queue, queued = deque(reversed(shapes)), set(shapes)
    while queue:
        queued.remove(shape := queue.popleft())
        if shape in wide:
            continue
        expander.spend(1 + sum(len(children(form)) for form in shape.forms) // 4)
        width = max((_width(group, widths) for group in rivals[shape]), default=0)
        if width <= widths[shape]:
            continue
        rises[shape] += 1
        if any(len(group) > 1 for group in rivals[shape]) and (width > MAX_WIDTH or rises[shape] > MAX_RISES):
            wide[shape] = None
            continue
        widths[shape] = width
        queue.extend(parent for parent in parents[shape] if parent not in queued)
        queued.update(parents[shape])
    return list(wide)


def _own_width(shape: Shape) -> int:
    scalars = sum(form.stacks for form in shape.forms if isinstance(form, Scalar))
    values = sum(len(form.values) for form in shape.forms if isinstance(form, Values))
    return 1 + (scalars + min(values, MAX_ENUM)) // STACKS_PER_UNIT


def _width(group: list[Form], widths: dict[Shape, int]) -> int:
    """Rivals stay alive together inside a child only if they reach it by the same name or index."""
    named: Counter[tuple[str | int, bool]] = Counter()
    anywhere = own = 0
    for form in group:
        own += 1
        if isinstance(form, Array):
            anywhere += widths[form.item]
        elif isinstance(form, Tuple):
            named.update({(i, _is_flat(item)): widths[item] for i, item in enumerate(form.items)})
        elif isinstance(form, Object):
            own += (len(form.properties) - len(form.required)) // STACKS_PER_UNIT
            named.update({(name, _is_flat(child)): widths[child] for name, child in form.properties.items()})
            anywhere += widths[form.extra] if form.extra else 0
    deepest = max(named.values(), default=0)
    return max(own, anywhere + deepest if len(group) > 1 else max(anywhere, deepest))


def _is_flat(shape: Shape) -> bool:
    return all(isinstance(form, Scalar | Values) for form in shape.forms)


def _rivals(forms: list[Form]) -> list[list[Form]]:
    """The containers, grouped so that two groups part before either opens another bracket."""
    arrays: list[Form] = [form for form in forms if isinstance(form, Array | Tuple)]
    objects = [form for form in forms if isinstance(form, Object)]
    return [arrays] * bool(arrays) + [list(group) for group in _part(objects)]


def _part(objects: list[Object]) -> list[list[Object]]:
    if len(objects) < 2:
        return [objects] * len(objects)
    # The backend writes required properties first, in the order of `properties`.
    leads = {form: [name for name in form.properties if name in form.required] for form in objects}
    settled, pending = [], [(objects, 0)]
    for group, position in pending:
        if len(group) == 1 or any(len(leads[form]) <= position for form in group):
            settled.append(group)
            continue
        by_name = defaultdict(list)
        for form in group:
            by_name[leads[form][position]].append(form)
        for name, same in by_name.items():
            if all(_is_flat(form.properties[name]) for form in same):
                pending += [(tagged, position + 1) for tagged in _by_tag(same, name)]
            else:
                settled.append(same)
    return settled


def _by_tag(objects: list[Object], name: str) -> list[list[Object]]:
    by_tag = defaultdict(list)
    for form in objects:
        tags = form.properties[name].forms
        values = [value for tag in tags if isinstance(tag, Values) for value in tag.values]
        if not all(isinstance(tag, Values) for tag in tags) or len(values) > MAX_ENUM:
            return [objects]
        by_tag[frozenset(map(identity, values))].append(form)
    overlapping = sum(map(len, by_tag)) > len(frozenset().union(*by_tag))
    return [objects] if overlapping else list(by_tag.values())


class _Merger:
    """The subset construction, on shapes: what it makes has no rivals at any depth."""

    def __init__(self, expander: Expander) -> None:
        self.expander = expander
        self.unions: dict[frozenset[Shape], Shape] = {}
        self.pending: list[Shape] = []

    def merge(self, shape: Shape) -> Shape:
        merged = self.union([shape])
        self.finish()
        return merged

    def union(self, shapes: list[Shape]) -> Shape:
        self.expander.spend(len(shapes))
        key = frozenset(shapes)
        if key not in self.unions:
            forms = [form for shape in dict.fromkeys(shapes) for form in shape.forms]
            self.expander.spend(4 * len(forms))
            self.unions[key] = Shape(shapes[0].place, forms)
            self.pending.append(self.unions[key])
        return self.unions[key]

    def finish(self) -> None:
        while self.pending:
            shape = self.pending.pop()
            simplify(shape, self.expander)
            forms: list[Form] = [f for f in shape.forms if isinstance(f, Anything | Values | Scalar)]
            objects = [form for form in shape.forms if isinstance(form, Object)]
            forms += [self.one_object(group) for group in _part(objects)]
            if arrays := [form for form in shape.forms if isinstance(form, Array | Tuple)]:
                forms.append(self.one_array(arrays))
            shape.forms = forms

    def one_object(self, objects: list[Object]) -> Object:
        extras = [form.extra for form in objects if form.extra]
        open_objects = [form for form in objects if form.extra]
        named = defaultdict(list)
        for form in objects:
            for name, child in form.properties.items():
                named[name].append(child)
        properties = {
            name: self.union(found + [f.extra for f in open_objects if f.extra and name not in f.properties])
            for name, found in named.items()
        }
        required = {name: None for name in objects[0].required if all(name in f.required for f in objects)}
        return Object(properties, required, self.union(extras) if extras else None, notes=objects[0].notes)

    def one_array(self, arrays: list[Array | Tuple]) -> Array | Tuple:
        tuples = [form for form in arrays if isinstance(form, Tuple)]
        lengths = [len(form.items) for form in tuples]
        if len(tuples) == len(arrays) and len(set(lengths)) == 1:
            columns = zip(*(form.items for form in tuples), strict=True)
            return Tuple([self.union(list(column)) for column in columns], notes=arrays[0].notes)
        lists = [form for form in arrays if isinstance(form, Array)]
        item = self.union([child for form in arrays for child in children(form)])
        least = min(lengths + [form.least for form in lists])
        return Array(item, least, max([*lengths, *(form.most for form in lists)]), notes=arrays[0].notes)
