"""Logs: readable on a terminal, one JSON object a line elsewhere."""

import logging
import sys
from datetime import UTC, datetime

import orjson
import structlog
from structlog.typing import EventDict, Processor, WrappedLogger


def configure_logs(level: str) -> None:
    factory: structlog.PrintLoggerFactory | structlog.BytesLoggerFactory
    render: list[Processor]
    if sys.stderr.isatty():
        # The default traceback shows local variables, which hold prompts and keys.
        console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        render = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), console]
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        render = [structlog.processors.format_exc_info, _as_json]
        factory = structlog.BytesLoggerFactory(sys.stderr.buffer)
    structlog.configure(
        processors=render,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)


def _as_json(logger: WrappedLogger, method: str, event: EventDict) -> bytes:
    """Stamps and renders in one step, since every request pays for a line."""
    event["level"], event["timestamp"] = "error" if method == "exception" else method, datetime.now(UTC)
    return orjson.dumps(event, default=repr, option=orjson.OPT_UTC_Z)


class _Libraries(logging.Handler):
    """Passes on what libraries log. aiohttp's exceptions quote request headers, so only the type is kept."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = type(record.exc_info[1]).__name__ if record.exc_info else None
        structlog.get_logger().warning(record.getMessage().splitlines()[0], logger=record.name, cause=cause)
