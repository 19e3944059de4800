"""Measures the gateway beside its peers, and holds each figure against its target."""

import argparse
import gc
import resource
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import report
from benchmarks.client import Broken
from benchmarks.figures import Result, Scale, against_targets
from benchmarks.sections import (
    accounting,
    constraints,
    conversation,
    growth,
    keys,
    model,
    overhead,
    replicas,
    saving,
    speed,
    streams,
    swaps,
)

SECTIONS: dict[str, Callable[[Scale], Coroutine[None, None, Result]]] = {
    "speed": speed.measure,
    "overhead": overhead.measure,
    "accounting": accounting.measure,
    "model": model.measure,
    "conversation": conversation.measure,
    "streams": streams.measure,
    "growth": growth.measure,
    "replicas": replicas.measure,
    "swaps": swaps.measure,
    "keys": keys.measure,
    "saving": saving.measure,
    "constraints": constraints.measure,
}


def main() -> None:
    options = _parse()
    root = options.record_in or (
        Path(__file__).parents[1] if options.scale == 1 and not options.model else None
    )
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # thousands of streams
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    gc.freeze()  # a collection in the client would look like a pause in the proxy
    sections = SECTIONS | {"speed": partial(speed.measure, model=options.model)}
    for name in options.sections or SECTIONS:
        started = time.monotonic()
        try:
            result = uvloop.run(sections[name](Scale(options.scale)))
        except Broken as error:
            sys.exit(f"{name}: {error}")
        heading = f"## {name} ({time.monotonic() - started:.0f} s)"
        print(heading, *result.tables, against_targets(result.figures), sep="\n\n", end="\n\n", flush=True)
        if root:
            run = report.Run(result=result, setting=report.describe_setting(options.scale))
            report.record(root, name, run, list(SECTIONS))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a quick run that is not recorded")
    parser.add_argument("--record-in", type=Path, metavar="CHECKOUT", help="record there, at any scale")
    parser.add_argument(
        "--model", type=Path, metavar="GGUF", help="for `speed`, in a run that is not recorded"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if options.record_in and not (options.record_in / report.PAGE).is_file():
        parser.error(f"--record-in needs a folder that holds {report.PAGE}")
    return options


if __name__ == "__main__":
    main()
