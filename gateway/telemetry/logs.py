"""Logs: readable on a terminal, one JSON object a line elsewhere."""

import logging
import sys

import orjson
import structlog
from structlog.typing import Processor


def configure_logs(level: str) -> None:
    stamp: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    factory: structlog.PrintLoggerFactory | structlog.BytesLoggerFactory
    render: list[Processor]
    if sys.stderr.isatty():
        # The default traceback shows local variables, which hold prompts and keys.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        factory = structlog.PrintLoggerFactory(sys.stderr)
    else:
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer(orjson.dumps)]
        factory = structlog.BytesLoggerFactory(sys.stderr.buffer)
    structlog.configure(
        processors=[*stamp, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)


class _Libraries(logging.Handler):
    """Passes on what libraries log. aiohttp's exceptions quote request headers, so only the type is kept."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = type(record.exc_info[1]).__name__ if record.exc_info else None
        structlog.get_logger().warning(record.getMessage().splitlines()[0], logger=record.name, cause=cause)
