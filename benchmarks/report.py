"""Keeps each section's latest result, and writes the main ones between the markers of the benchmarks page."""

import os
import platform
import re
import sysconfig
from datetime import date
from pathlib import Path

import psutil
from pydantic import BaseModel, TypeAdapter

from benchmarks.figures import Result, against_targets

PAGE = Path("docs/benchmarks.md")
RESULTS = Path("benchmarks/results.json")
WITH_TABLES = ("speed", "model", "overhead")
# The page has these figures, all those of `speed`, and any that misses its target.
HEADLINES = (
    "Real model: added time to first token, median",
    "Added to the next turn of 100,000 tokens (5% or 10 ms)",
    "First token after a swap: sooner than Ollama",
    "Two keys that take turns, slower than one",
    "Memory with 2,000 concurrent streams",
)


class Run(BaseModel):
    result: Result
    setting: str


def describe_setting(scale: float) -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    optimized = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    return (
        f"Measured on {date.today()}{'' if scale == 1 else f' at scale {scale:g}'}: "
        f"{found[1] if found else platform.machine()}, {cores} cores, {memory:.0f} GiB, "
        f"Linux, Python {platform.python_version()}{'' if optimized else ' built without PGO'}."
    )


def record(root: Path, section: str, run: Run, order: list[str]) -> None:
    stored, file = TypeAdapter(dict[str, Run]), root / RESULTS
    runs = (stored.validate_json(file.read_bytes()) if file.exists() else {}) | {section: run}
    runs = {name: runs[name] for name in order if name in runs}
    page = (root / PAGE).read_text()
    shown = [
        figure
        for name, each in runs.items()
        for figure in each.result.figures
        if name == "speed" or figure.name in HEADLINES or not figure.met
    ]
    page = _fill(page, "targets", against_targets(shown))
    for name in runs.keys() & WITH_TABLES:
        page = _fill(page, name, "\n\n".join([*runs[name].result.tables, runs[name].setting]))
    file.write_bytes(stored.dump_json(runs, indent=1) + b"\n")
    (root / PAGE).write_text(page)


def _fill(page: str, name: str, content: str) -> str:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if begin not in page or end not in page:
        raise ValueError(f"{PAGE} lacks the lines {begin} and {end}; put them back")
    return f"{page.partition(begin)[0]}{begin}\n{content}\n{end}{page.partition(end)[2]}"
