"""The worker process: `python -m gateway.library.worker JOB SCRATCH ARGUMENTS`.

A job is named as `module:function`, so that it pays only for its own imports.
Each line on stdout is a JSON object: a `Progress`, `{"result": text}` or `{"error": message}`.
"""

import dataclasses
import json
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

from gateway.core.errors import GatewayError
from gateway.core.model import Progress
from gateway.core.types import Json
from gateway.library.failure import writing_to

_SECONDS_BETWEEN_REPORTS = 0.1


class _Events:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.Lock()  # downloads report from several threads
        self._due = 0.0

    def send(self, event: Json) -> None:
        with self._lock:
            print(json.dumps(event), file=self._stream, flush=True)

    def progress(self, step: Progress) -> None:
        if step.done in (0, step.total) or time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self.send(dataclasses.asdict(step))


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(job: str, scratch: Path, arguments: Json) -> int:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    events = _Events(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # what a library prints is no event
    try:
        with writing_to(scratch.parent):
            result = pkgutil.resolve_name(f"gateway.library.{job}")(scratch, events.progress, **arguments)
            events.send({"result": result or ""})
    except GatewayError as error:
        events.send({"error": error.message[:4000], "code": error.code})
        return 1
    return 0


if __name__ == "__main__":
    # No clean shutdown: the work is on disk, and native threads can crash an interpreter that is ending.
    os._exit(main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])))
