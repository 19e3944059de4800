"""From a user's schema to the backend's: check, reduce, prune, disambiguate, write."""

import hashlib

from gateway.checks.schema import ambiguity, shapes
from gateway.checks.schema.branches import Expander
from gateway.checks.schema.document import load
from gateway.checks.schema.emit import Emitter
from gateway.checks.schema.limits import Budget, too_deep, unsatisfiable
from gateway.checks.schema.reduction import Reducer
from gateway.checks.schema.shapes import Scalar, Shape
from gateway.core.verdict import Rewrite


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
    _keep_inhabited(root)
    for shape in shapes.reachable(root):
        ambiguity.simplify(shape, expander)
    if tool:
        root = ambiguity.as_one_object(root, expander)
    ambiguity.disambiguate(root, expander)

    tag = hashlib.blake2b(repr(document.resolver.root.value).encode(), digest_size=4).hexdigest()
    text = Emitter(expander, tag, narrow=False).document(root)
    relaxed = tuple(dict.fromkeys([*document.forgiven, *(place.pointer for place in expander.relaxed)]))
    forms = (form for shape in shapes.reachable(root) for form in shape.forms)
    if tool or not any(isinstance(form, Scalar) and form.narrowed for form in forms):
        return Rewrite(text, relaxed)
    expander.budget = Budget()
    return Rewrite(text, relaxed, Emitter(expander, tag, narrow=True).document(root))


def _keep_inhabited(root: Shape) -> None:
    everything = shapes.reachable(root)
    alive = shapes.inhabited(everything)
    if spare := [shape for shape in everything if shape.untyped and shape not in alive]:
        for shape in spare:
            shape.forms.append(Scalar({"type": "null"}))
        alive = shapes.inhabited(everything)
    if root not in alive:
        raise unsatisfiable(*shapes.blame(root, alive))
    shapes.prune(everything, alive)
