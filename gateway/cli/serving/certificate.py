"""The certificate that new connections get, which follows its files."""

import structlog

from gateway.config.load import ConfigError
from gateway.config.settings import Tls
from gateway.config.tls import server_context
from gateway.config.watch import changes
from gateway.telemetry.journal import Journal

log = structlog.get_logger()


class Certificate:
    def __init__(self, tls: Tls, journal: Journal) -> None:
        self._tls, self._journal = tls, journal
        self.context = server_context(tls)  # None for plain HTTP

    async def follow(self) -> None:
        """Takes up a renewed pair. One that is half written, mismatched or expired changes nothing."""
        if not (files := list(filter(None, (self._tls.cert, self._tls.key)))):
            return
        async for _ in changes(lambda: files):
            try:
                self.context = server_context(self._tls)
                log.info("certificate renewed")
            except ConfigError as error:
                self._journal.note("config", "", "invalid_certificate", f"{error}; the old one stays in use")
                log.error("the old certificate stays in use", reason=str(error))
