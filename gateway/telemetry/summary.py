"""What the log, `/requests` and traces say about a request. Never a prompt or an answer."""

import re
import time
from typing import NamedTuple

from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.telemetry.observer import CLIENT_CLOSED, OK, RUNNING, Record

MAX_MESSAGE = 4000
_USAGE_FIELDS = ("prompt_tokens", "cached_tokens", "generated_tokens")
_STATUS = {OK: 200, CLIENT_CLOSED: 499}  # the second as in nginx's log
# The words after which a message, ours or llama-server's, goes on to quote the conversation.
_QUOTES = re.compile(
    r"violates the schema|obey the grammar:|the model called(?= ')|after accepting piece:"
    r"|parse input at pos \d+:|Invalid diff:|last read:|in message:|; messages =|refused the request:"
)


class Stages(NamedTuple):
    """Where a request's time went. They add up to the whole."""

    prepare: float
    load: float
    queue: float
    prompt: float
    generation: float
    stalled: float = 0


def stages(record: Record, seconds: float) -> Stages:
    load, queue = record.load_wait, record.queue_wait - record.load_wait
    rest = max(seconds - record.queue_wait, 0)
    if record.waiting_since is not None:
        waiting = min(record.arrived + seconds - record.waiting_since, rest)
        queue, rest = queue + waiting, rest - waiting
    if not record.attempts:
        return Stages(rest, load, queue, 0, 0)
    work = max(rest - record.preparation - record.stalled, 0)
    if record.before_output is not None:
        prompt = min(record.before_output, work)
    else:  # it has no output, or that came in one piece
        prompt = min(record.usage.prompt_seconds or work, work) if record.usage else work
    return Stages(record.preparation, load, queue, prompt, work - prompt, record.stalled)


def status_of(record: Record) -> int | None:
    """Of its outcome, even where a stream had begun under a 200."""
    return record.error.status if record.error else _STATUS.get(record.outcome)


def message_of(error: GatewayError) -> str:
    message = error.message[:MAX_MESSAGE]
    quoting = _QUOTES.search(message)
    return f"{message[: quoting.end()]} [left out: it quotes the conversation]" if quoting else message


def describe(record: Record) -> Json:
    age, usage = time.monotonic() - record.arrived, record.usage
    if any(record.total) and not (usage and usage.prompt):  # it has not ended, or no backend reported on it
        usage = record.total
    seconds = age if record.outcome == RUNNING else record.seconds
    return {
        "id": record.id,
        "time": round(time.time() - age, 3),
        "api": record.api,
        "route": record.route,
        "model": record.model,
        "key": record.key,
        "client": record.client,
        "forwarded_for": record.forwarded_for,
        "status": status_of(record),
        "code": record.outcome,
        "message": record.error and message_of(record.error),
        "seconds": round(seconds, 4),
        **{f"{name}_seconds": round(each, 4) for name, each in stages(record, seconds)._asdict().items()},
        "attempts": record.attempts,
        "incidents": [incident._asdict() for incident in record.incidents],
        "replica": record.replica,
        "usage": usage and dict(zip(_USAGE_FIELDS, usage, strict=False)),
        "cache": record.cache._asdict(),
        **({"repaired": list(record.repaired)} if record.repaired else {}),
    }
