"""A connection to a backend on this machine, opened and written to in one step.

Every answer takes a new connection. Here that completes at once, and an asyncio transport would spend two
more turns of the loop and five system calls on finding that out.
"""

import asyncio
import socket
from collections.abc import Callable

MAX_REQUEST = 64 * 1024  # which any socket's buffer takes whole
_READ_BYTES = 64 * 1024
Address = str | tuple[str, int]


class LocalTransport(asyncio.Transport):
    """As much of a transport as an exchange needs once its request is sent."""

    __slots__ = ("_loop", "_protocol", "_received", "_socket")

    def __init__(self, connected: socket.SocketType, protocol: asyncio.Protocol) -> None:
        self._socket, self._protocol, self._loop = connected, protocol, asyncio.get_running_loop()
        self._received: Callable[[bytes], None] = protocol.data_received
        self._loop.add_reader(connected.fileno(), self._read)
        protocol.connection_made(self)

    def is_closing(self) -> bool:
        return self._socket.fileno() < 0

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        if (descriptor := self._socket.fileno()) >= 0:
            self._loop.remove_reader(descriptor)
            self._socket.close()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._protocol.connection_lost(error)
            return
        if data:
            self._received(data)
        else:
            self._protocol.connection_lost(None)


def send_at_once(family: int, address: Address, request: bytes, protocol: asyncio.Protocol) -> bool:
    """False if that could not be done, for whatever reason. The backend then has no whole request."""
    connection = None
    try:
        connection = socket.SocketType(family)
        connection.setblocking(False)
        connection.connect_ex(address)
        if connection.send(request) == len(request):
            LocalTransport(connection, protocol)
            return True
    except OSError:
        pass
    if connection:
        connection.close()
    return False
