"""Writes shapes as a JSON Schema that every supported build of llama.cpp compiles alike."""

import json
import re
from collections import Counter, defaultdict
from math import inf
from typing import Any

from gateway.checks.schema import constants, shapes
from gateway.checks.schema.branches import ANNOTATIONS, Expander, identity
from gateway.checks.schema.limits import MAX_DEPTH, MAX_OPTIONAL, too_deep, unsupported
from gateway.checks.schema.shapes import Anything, Array, Form, Object, Scalar, Schema, Shape, Tuple, Values

MAX_PATH = 200  # A rule's name spells its whole path, until a definition starts a new one.
LEVEL = 10  # What a level adds to the path, besides a property's name.
MAX_INLINED = 2000
MAX_NAME = 256
MAX_NAME_TRIE = 800  # The rule for "any other name" counts against the repetition limit.
MAX_PAIRS = 500_000
MAX_RULES = 500_000
MAX_COPIED = 100_000_000  # The converter copies the whole schema for each definition.

# To the backend {} means any object.
_ANY_TYPE = ("string", "number", "boolean", "null", "object", "array")
_TRIE_SAFE = re.compile(r"[ !#-\[_-~]*")
# At the top, a property's rule takes its bare name, and these could displace the converter's own rules.
_SHADOWING = re.compile(r"|(decimal|integral).*", re.DOTALL)
_NOT_IN_RULE_NAMES = re.compile(r"[^a-zA-Z0-9-]+")
_COUNT = re.compile(r"\{(?:\d+,)?(\d+),?\}")


class Emitter:
    """Writes one graph of shapes as JSON Schema. With `narrow`, it writes the stricter one for a retry."""

    def __init__(self, expander: Expander, tag: str, narrow: bool) -> None:
        self.expander = expander
        self.tag = tag  # All tools of a request share one namespace of definitions.
        self.narrow = narrow
        self.shared: set[Shape] = set()
        self.names: dict[Shape, str] = {}
        self.pending: list[Shape] = []
        self.rules = self.pairs = 0

    def document(self, root: Shape) -> bytes:
        self.shared = _worth_defining(root, self.expander.tool)
        # The root is never a $ref, since the converter does not look for references beside one.
        schema = self._body(root, 0)
        if not self.expander.tool and any(map(_SHADOWING.fullmatch, schema.get("properties", ()))):
            schema = {"anyOf": [schema]}
        if definitions := {self.names[shape]: self._body(shape, 0) for shape in self.pending}:
            schema["$defs"] = definitions
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode()
        if self.rules > MAX_RULES or len(text) * len(definitions) > MAX_COPIED:
            raise unsupported("its grammar would take the backend too long to build; split the schema")
        return text

    def _schema(self, shape: Shape, path: int) -> Schema:
        if shape not in self.shared and (path < MAX_PATH or not any(map(shapes.children, shape.forms))):
            return self._body(shape, path + LEVEL)
        if shape not in self.names:
            self.names[shape] = f"d{len(self.names)}-{self.tag}"
            self.pending.append(shape)
        return {"$ref": f"#/$defs/{self.names[shape]}"}

    def _body(self, shape: Shape, path: int) -> Schema:
        self.expander.spend(len(shape.forms))
        return _union([_noted(self._form(form, shape, path), form.notes) for form in shape.forms])

    def _form(self, form: Form, shape: Shape, path: int) -> Schema:
        match form:
            case Scalar():
                return self._scalar(form.narrowed if self.narrow and form.narrowed else form.schema, shape)
            case Object():
                return self._object(form, shape, path)
            case Values():
                return self._values(form.values, shape)
            case Array():
                schema: Schema = {"type": "array", "items": self._schema(form.item, path)}
                schema |= {"minItems": form.least} if form.least else {}
                schema |= {"maxItems": form.most} if form.most < inf else {}
                return self._counted(schema, "minItems", "maxItems", shape)
            case Tuple():
                return _tuple([self._schema(item, path) for item in form.items])
            case Anything():
                return {"type": list(_ANY_TYPE)}

    def _scalar(self, schema: Schema, shape: Shape) -> Schema:
        if pattern := schema.get("pattern"):
            self.rules += len(pattern) // 8 + sum(map(int, _COUNT.findall(pattern)))
        return self._counted(dict(schema), "minLength", "maxLength", shape)

    def _counted(self, schema: Schema, least: str, most: str, shape: Shape) -> Schema:
        """A repetition is a rule for each count. Past half of the allowance, upper bounds are let go."""
        if self.rules > MAX_RULES // 2 and schema.pop(most, None) is not None:
            self.expander.relaxed[shape.place] = None
        self.rules += max(schema.get(least, 0), schema.get(most, 0))
        return schema

    def _values(self, values: list[Any], shape: Shape) -> Schema:
        values = list({identity(value): value for value in values}.values())
        many = len(values) > constants.MAX_ENUM
        strings: list[str] = []
        others: list[Any] = []
        for value in values:
            needs_pattern = isinstance(value, str) and (many or not constants.is_literal(value))
            (strings if needs_pattern else others).append(value)
        choices = [self._scalar(constants.strings_pattern(strings), shape)] if strings else []
        if len(others) > constants.MAX_ENUM:
            self.expander.relaxed[shape.place] = None
            types = dict.fromkeys(map(constants.type_of, others))
            return _union(choices + [{"type": kind} for kind in types])
        choices += [self._container(value, shape) for value in others if not constants.is_safe(value)]
        if listed := list(filter(constants.is_safe, others)):
            kinds = set(map(constants.type_of, listed))
            choices.insert(0, ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": listed})
        return _union(choices)

    def _container(self, value: list[Any] | dict[str, Any], shape: Shape) -> Schema:
        if isinstance(value, list):
            return _tuple([self._values([item], shape) for item in value])
        properties = {name: Shape(shape.place, [Values([member])]) for name, member in value.items()}
        return self._object(Object(properties, dict.fromkeys(value), None), shape, 0)

    def _object(self, form: Object, shape: Shape, path: int) -> Schema:
        names = [name for name in form.properties if _can_name(name)]
        optional = [name for name in names if name not in form.required]
        if len(optional) > MAX_OPTIONAL or not self._afford(names, len(optional), path):
            names = [name for name in names if name in form.required]
            names = names if self._afford(names, 0, path) else []
        self.rules += 2 * len(names)

        extra: Schema | bool | None = None
        if len(names) < len(form.properties):
            self.expander.relaxed[shape.place] = None
            extra = True
        elif form.extra:
            extra = isinstance(form.extra.forms[0], Anything) or self._schema(form.extra, path)
        required = [name for name in names if name in form.required]
        if extra and not _can_exclude(names):
            if len(required) < len(form.required):
                return {"type": "object"}
            extra = None
        if extra is True and not names:
            return {"type": "object"}

        schema: Schema = {"type": "object"}
        if names or not extra:
            schema["properties"] = {
                name: self._schema(form.properties[name], path + len(name)) for name in names
            }
        if required:
            schema["required"] = required
        return schema | ({"additionalProperties": extra} if extra else {})

    def _afford(self, names: list[str], optional: int, path: int) -> bool:
        """The converter names a rule for each pair of optional properties, trying until a name is free."""
        clashes = max(Counter(_NOT_IN_RULE_NAMES.sub("-", name) for name in names).values(), default=0)
        length = path + max(map(len, names), default=0)
        pairs = (optional**2 * (1 + clashes // 25) + clashes**2 // 20) * (1 + length // 30)
        if len(names) > 8 and pairs and self.pairs + pairs > MAX_PAIRS:
            return False
        self.pairs += pairs
        return True


def _can_name(name: str) -> bool:
    return constants.is_literal(name) and name != "$ref" and len(name) <= MAX_NAME


def _can_exclude(names: list[str]) -> bool:
    """The converter's rule for "any other name" puts each byte of the known ones in a class, unescaped."""
    spellable = all(map(_TRIE_SAFE.fullmatch, names)) and "*" not in names and "" not in names
    return spellable and sum(map(len, names)) <= MAX_NAME_TRIE


def _tuple(items: list[Schema]) -> Schema:
    if not items:
        return {"type": "array", "items": {"type": "null"}, "maxItems": 0}
    return {"type": "array", "prefixItems": items}


def _noted(schema: Schema, notes: Schema) -> Schema:
    if not notes:
        return schema
    kept = {key: note for key, note in notes.items() if key not in schema}
    if "properties" not in schema:  # or the note would close the object
        kept.pop("additionalProperties", None)
    return schema | kept


def _union(choices: list[Schema]) -> Schema:
    if len(choices) == 1:
        return choices[0]
    common = {
        key: choices[0][key]
        for key in ANNOTATIONS
        if all(key in choice and choice[key] == choices[0][key] for choice in choices)
    }
    choices = [{key: value for key, value in choice.items() if key not in common} for choice in choices]
    if all(list(choice) == ["type"] and isinstance(choice["type"], str) for choice in choices):
        return {"type": list(dict.fromkeys(choice["type"] for choice in choices))} | common
    return {"anyOf": choices} | common


def _worth_defining(root: Shape, tool: bool) -> set[Shape]:
    """The shapes that go to $defs. A tool has as few as can be: some chat formats never resolve them."""
    uses = defaultdict(int, {root: 1})
    own_sizes: list[int] = []
    sizes: dict[Shape, int] = {}
    path: set[Shape] = set()
    recursive: set[Shape] = set()

    def measure(shape: Shape) -> int:
        if shape in path:
            recursive.add(shape)
            return 1
        if shape not in sizes:
            if len(path) > MAX_DEPTH:
                raise too_deep(shape.place.pointer)
            path.add(shape)
            size = 0
            for form in shape.forms:
                own_sizes.append(_own_size(form))
                size += own_sizes[-1]
                for child in shapes.children(form):
                    uses[child] += 1
                    size += measure(child)
            sizes[shape] = size
            path.remove(shape)
        return sizes[shape]

    measure(root)
    repeated = {shape for shape, count in uses.items() if count > 1 and sizes[shape] > 2}
    inlined = sizes[root] - sum(own_sizes)
    return recursive if tool and inlined <= MAX_INLINED else recursive | repeated


def _own_size(form: Form) -> int:
    """Roughly, in lines of schema."""
    size = 1 + (len(json.dumps(form.notes)) // 100 if form.notes else 0)
    if isinstance(form, Values):
        return size + len(json.dumps(form.values)) // 100
    return size + (len(form.schema.get("pattern", "")) // 50 if isinstance(form, Scalar) else 0)
