"""Writes the reference's config keys, commands, error codes and metrics from the code.

Run `python docs/reference/generate.py`. In the pages beside it, it replaces what lies between each
`<!-- begin NAME -->` and `<!-- end -->`.
"""

import argparse
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from gateway.app import _NEED_RESTART
from gateway.cli.main import build_parser
from gateway.config import settings
from gateway.config.keys import KeyLimits
from gateway.config.units import parse_duration, parse_size
from gateway.core.errors import Code
from gateway.core.status import FleetStatus
from gateway.telemetry.metrics import PREFIX, Metrics

FOLDER = Path(__file__).parent
BLOCK = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end -->)", re.S)
UNITS = {
    parse_duration: {"d": 86400, "h": 3600, "m": 60, "s": 1},
    parse_size: {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "": 1},
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row).rstrip() for row in (head, *rows)]
    return "\n".join([lines[0], "|".join(["---"] * len(head)), *lines[1:]])


def comment(owner: type, name: str) -> str:
    """The comment at the end of an attribute's line, or else on the line above it."""
    pattern = rf"^    {name}(?::| =).*?  # (.+)$|^    # (.+)\n    {name}(?::| =)"
    for each in owner.__mro__:
        if each.__module__ == owner.__module__ and (
            found := re.search(pattern, inspect.getsource(each), re.M)
        ):
            return found[1] or found[2]
    raise LookupError(f"{owner.__name__}.{name} needs a comment that describes it")


def default(field: FieldInfo) -> str:
    """A key's default as a user would write it, if it is a plain value."""
    value = field.default
    if not isinstance(value, int | float | str):
        return ""
    for validator in field.metadata:
        for unit, size in UNITS.get(getattr(validator, "func", None), {}).items():
            if value % size == 0:
                return f"`{value // size}{unit}`"
    return f"`{str(value).lower()}`"


def keys(section: type[BaseModel]) -> str:
    rows = []
    for name, field in section.model_fields.items():
        restart = " Needs a restart." if section is settings.Settings and name in _NEED_RESTART else ""
        rows.append((f"`{field.alias or name}`", default(field), comment(section, name) + restart))
    return table(("Key", "Default", "Meaning"), rows)


def subcommands(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not groups:
        yield parser.prog.partition(" ")[2], parser
    for group in groups:
        for each in group.choices.values():
            yield from subcommands(each)


def commands() -> str:
    lines = []
    for _, parser in subcommands(build_parser()):
        usage = [word for word in parser.format_usage().split()[2:] if word != "[-h]"]
        lines.append(f"- `{' '.join(usage)}`: {parser.description}")
    return "\n".join(lines)


def arguments() -> str:
    users = defaultdict(list)
    for name, parser in subcommands(build_parser()):
        for action in parser._actions:
            if action.help and action.dest != "help":
                users[(*action.option_strings, action.metavar)[0], action.help].append(name)
    rows = [(f"`{flag}`", ", ".join(names), text) for (flag, text), names in sorted(users.items())]
    return table(("Argument", "Of", "Meaning"), rows)


def errors() -> str:
    rows = [(str(code.status), f"`{code}`", comment(Code, code.name)) for code in Code]
    return table(("Status", "Code", "When"), rows)


def metrics() -> str:
    declared = Metrics()
    declared.watch(lambda: FleetStatus("node", True))
    rows = []
    # A family without samples shows its labels only in private attributes.
    for collector in declared.registry._collector_to_names:
        for family in collector.collect():
            name = family.name.removeprefix(f"{PREFIX}_") + ("_total" if family.type == "counter" else "")
            labels = getattr(collector, "_labelnames", ()) or getattr(family, "_labelnames", ())
            if not name.startswith("process_"):
                series = f"{name}{{{','.join(labels)}}}" if labels else name
                rows.append((f"`{series}`", family.type, family.documentation))
    return table(("Name and labels", "Type", "Meaning"), sorted(rows))


def block(name: str) -> str:
    writers = {each.__name__: each for each in (commands, arguments, errors, metrics)}
    return writers[name]() if name in writers else keys((vars(settings) | {"KeyLimits": KeyLimits})[name])


def generate() -> dict[Path, str]:
    """Each page, as it should be."""
    return {
        page: BLOCK.sub(lambda found: f"{found[1]}\n{block(found[2])}\n\n{found[3]}", page.read_text())
        for page in FOLDER.glob("*.md")
    }


if __name__ == "__main__":
    for page, text in generate().items():
        page.write_text(text)
