"""From a user's schema to the backend's: check, reduce, prune, disambiguate, write."""

import hashlib
from dataclasses import dataclass

from gateway.checks.schema import ambiguity, shapes
from gateway.checks.schema.branches import Expander
from gateway.checks.schema.document import load
from gateway.checks.schema.emit import Emitter
from gateway.checks.schema.limits import invalid, too_deep, unsatisfiable
from gateway.checks.schema.reduction import Reducer
from gateway.checks.schema.shapes import Anything, Form, Object, Scalar, Shape, Values


@dataclass(frozen=True)
class Rewrite:
    """A user's JSON Schema, restated in the subset that llama-server compiles faithfully."""

    schema: bytes  # JSON for the backend, with the order of properties kept
    relaxed: tuple[str, ...]  # pointers to the keywords that decoding leaves out, and only verification holds
    narrowed: bytes | None = None  # for a retry: meets more of those keywords, but shuts out valid values


def prepare(schema: bytes, tool: bool = False) -> Rewrite:
    """Raises `invalid_schema`, `unsatisfiable_schema` or `unsupported_schema`, each with a pointer.

    A tool's schema is also shown to the model, so it keeps its annotations and its natural shape, and
    malformed keywords in it are relaxed rather than refused.
    """
    try:
        return _prepare(schema, tool)
    except RecursionError:  # Each limit on depth fits the stack, but several at once may not.
        raise too_deep() from None


def _prepare(schema: bytes, tool: bool) -> Rewrite:
    document = load(schema, lenient=tool)
    expander = Expander(document.resolver, tool)
    root = Reducer(expander).reduce(document.resolver.root)
    for shape in _keep_inhabited(root):
        ambiguity.simplify(shape, expander)
    objects = [form for form in root.forms if isinstance(form, Object)]
    if tool:
        if not (root.untyped or any(map(_admits_an_object, root.forms))):
            raise invalid("a tool's parameters must describe an object; make this one of its properties", "")
        root = ambiguity.as_one_object(root, expander)
    ambiguity.disambiguate(root, expander)

    tag = hashlib.blake2b(repr(document.resolver.root.value).encode(), digest_size=4).hexdigest()
    text = Emitter(expander, tag, narrow=False).document(root)
    relaxed = tuple(dict.fromkeys([*document.forgiven, *(place.pointer for place in expander.relaxed)]))
    expander.steps = 0  # The schema for a retry has a budget of its own.
    if tool and len(objects) > 1:
        # Merged, the alternatives may require nothing. A retry gets the first alone.
        first = Shape(root.place, [objects[0]])
        ambiguity.disambiguate(first, expander)
        return Rewrite(text, relaxed, Emitter(expander, tag, narrow=False).document(first))
    forms = (form for shape in root.reachable() for form in shape.forms)
    if tool or not any(isinstance(form, Scalar) and form.narrowed for form in forms):
        return Rewrite(text, relaxed)
    return Rewrite(text, relaxed, Emitter(expander, tag, narrow=True).document(root))


def _admits_an_object(form: Form) -> bool:
    if isinstance(form, Values):
        return any(isinstance(value, dict) for value in form.values)
    return isinstance(form, Object | Anything)


def _keep_inhabited(root: Shape) -> list[Shape]:
    """Prunes the shapes that nothing fits, and returns those that are left."""
    everything = root.reachable()
    alive = shapes.inhabited(everything)
    if len(alive) == len(everything):
        return everything
    if spare := [shape for shape in everything if shape.untyped and shape not in alive]:
        for shape in spare:
            shape.forms.append(Scalar({"type": "null"}))
        alive = shapes.inhabited(everything)
    if root not in alive:
        raise unsatisfiable(*shapes.blame(root, alive))
    shapes.prune(everything, alive)
    return root.reachable()
