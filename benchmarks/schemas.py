"""How many real-world schemas a llama-server enforces, as written and as rewritten.

    python -m benchmarks.schemas CORPUS.jsonl.gz [--build NUMBER]

Each line of the corpus has `id`, `schema`, and the lists `valid` and `invalid`.
"""

import argparse
import gzip
import json
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jsonschema_rs

from gateway.checks.gbnf.matcher import Matcher
from gateway.checks.gbnf.parser import parse
from gateway.checks.schema import prepare, verify
from gateway.core.errors import GatewayError
from tests.support.bare_server import Refused, bare_server


class Backend:
    """A bare server that is started again whenever a schema takes it down."""

    def __init__(self, build: int | None, stack: ExitStack) -> None:
        self.build = build
        self.stack = stack
        self.server = stack.enter_context(bare_server(build))

    def try_schema(self, schema: Any, case: dict[str, Any], rewritten: bool = False) -> Counter[str]:
        try:
            grammar = self.server.compile(schema)
        except Refused:
            return Counter(["schemas refused"])
        except OSError:
            self.stack.close()
            self.server = self.stack.enter_context(bare_server(self.build))
            return Counter(["schemas that killed or hung the server"])
        if not self.server.enforces(grammar):
            return Counter(
                ["schemas dropped in silence", *["invalid instances possible"] * len(case["invalid"])]
            )
        matcher = Matcher(parse(grammar))
        counts = Counter(["schemas in force"])
        for kind in ("valid", "invalid"):
            texts = (json.dumps(instance, ensure_ascii=False) for instance in case[kind])
            counts[f"{kind} instances possible"] = sum(matcher.mismatch(text) is None for text in texts)
        for value in case["valid"] if rewritten else ():
            for row, trim in (("in the grammar's order", False), ("and with declared names only", True)):
                text = json.dumps(arrange(value, schema, schema, trim), ensure_ascii=False)
                counts[f"valid, {row}"] += matcher.mismatch(text) is None
        return counts


def arrange(value: Any, schema: Any, root: dict[str, Any], trim: bool) -> Any:
    """The value with its properties in the one order that the grammar of a rewritten schema has."""
    if not isinstance(value, dict | list) or not isinstance(schema, dict):
        return value
    if "$ref" in schema:
        return arrange(value, root["$defs"][schema["$ref"].rpartition("/")[2]], root, trim)
    if "anyOf" in schema:
        definitions = {"$defs": root.get("$defs", {})}
        fitting = [s for s in schema["anyOf"] if jsonschema_rs.is_valid(s | definitions, value, offline=True)]
        best = max(
            fitting, key=lambda s: sum(name in value for name in s.get("properties", ())), default=None
        )
        return arrange(value, best, root, trim)
    if isinstance(value, list):
        items = schema.get("prefixItems", []) + [schema.get("items")] * len(value)
        return [arrange(item, inner, root, trim) for item, inner in zip(value, items, strict=False)]
    declared, extra = schema.get("properties", {}), schema.get("additionalProperties")
    undeclared = () if trim and "properties" in schema and not extra else value
    names = dict.fromkeys([*schema.get("required", ()), *declared, *undeclared])
    return {
        name: arrange(value[name], declared.get(name, extra), root, trim) for name in names if name in value
    }


def passes(schema: bytes, instance: Any) -> bool:
    try:
        verify(schema, json.dumps(instance))
    except GatewayError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--build", type=int, help="conda-forge's; by default the gateway's engine")
    arguments = parser.parse_args()
    with gzip.open(arguments.corpus) as lines:
        cases = [json.loads(line) for line in lines]

    bare: Counter[str] = Counter()
    ours: Counter[str] = Counter()
    seconds = []
    with ExitStack() as stack:
        backend = Backend(arguments.build, stack)
        for case in cases:
            bare += backend.try_schema(case["schema"], case)
            schema, started = json.dumps(case["schema"]).encode(), time.process_time()
            try:
                rewrite = prepare(schema)
            except GatewayError:
                ours["schemas refused"] += 1
                continue
            seconds.append(time.process_time() - started)
            ours += backend.try_schema(rewritten := json.loads(rewrite.schema), case, rewritten=True)
            ours["schemas with a relaxed keyword"] += bool(rewrite.relaxed)
            validator = jsonschema_rs.validator_for(rewritten, offline=True)
            ours["valid instances valid under the rewrite"] += sum(map(validator.is_valid, case["valid"]))
            ours["valid instances verified"] += sum(passes(schema, value) for value in case["valid"])
            ours["invalid instances verified"] += sum(passes(schema, value) for value in case["invalid"])

    valid, invalid = (sum(len(case[kind]) for case in cases) for kind in ("valid", "invalid"))
    print(f"{len(cases)} schemas, {valid} valid and {invalid} invalid instances")
    print(f"{'':42}{'bare':>8}{'gateway':>8}")
    for row in sorted({*bare, *ours}):
        print(f"{row:42}{bare.get(row, '-'):>8}{ours.get(row, '-'):>8}")
    percentiles = statistics.quantiles(seconds, n=100)
    print(
        f"cold rewrite: median {percentiles[49] * 1e3:.1f} ms, 99th percentile {percentiles[98] * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    main()
