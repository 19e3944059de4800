"""Large plain responses. They are sent in pieces, so that a client which does not read can be dropped."""

import asyncio

from aiohttp import web

from gateway.api.door.call import Call
from gateway.core.share import FairShare

PIECE = 64 * 1024  # aiohttp writes this much without waiting for the client
PROMPT_SECONDS = 1  # a response that takes longer to leave counts as unread


class LargeResponses:
    def __init__(self) -> None:
        self._unread = FairShare(0)

    async def send(self, call: Call, whole: web.Response, body: bytes) -> web.StreamResponse:
        """Hangs up on a client that reads nothing for `timeouts.client`, or whose key has too much unread."""
        request, key, self._unread.size = call.request, call.sender.key, call.settings.limits.bodies
        if (transport := request.transport) is None:
            return whole
        response = web.StreamResponse(status=whole.status, headers=whole.headers)
        response.content_length, held = len(body), 0

        def count_as_unread() -> None:
            nonlocal held
            if self._unread.try_take(key, len(body)):
                held = len(body)
            else:
                transport.abort()  # which cancels the handler

        timer = asyncio.get_running_loop().call_later(PROMPT_SECONDS, count_as_unread)
        try:
            await response.prepare(request)
            for at in range(0, len(body), PIECE):
                async with asyncio.timeout(call.settings.timeouts.client):
                    await response.write(body[at : at + PIECE])
                    await request.writer.drain()
        except (ConnectionError, TimeoutError, asyncio.CancelledError):
            transport.abort()  # it is too late for an error
            raise asyncio.CancelledError from None  # as for any client that has gone
        finally:
            timer.cancel()
            self._unread.give_back(key, held)
        return response
