"""Relays connections to a server on a Unix socket, so that a `ConnectionPool` can stand in front of gRPC's own."""

import asyncio
import itertools
import os
import socket
from contextlib import suppress
from pathlib import Path

from tallystick.contract import limits
from tallystick.service.connections import Connection

_BLOCK_BYTES = 256 * limits.KIB


class Relay:
    DESCRIPTORS_PER_CONNECTION = 3

    def __init__(self, private_directory: Path) -> None:
        self.server_path = private_directory / "server"
        self._connections: dict[str, Connection] = {}
        self._names = map(str, itertools.count())

    def get_connection(self, peer: str) -> Connection | None:
        """Return the connection that the server knows by the address `peer`, unless it has closed."""
        return self._connections.get(peer.rpartition("/")[2])

    async def relay_connection(self, connection: Connection) -> None:
        loop, name = asyncio.get_running_loop(), next(self._names)
        with connection.socket as client, socket.socket(socket.AF_UNIX) as upstream:
            if not (first_block := await loop.sock_recv(client, _BLOCK_BYTES)):
                return
            path = self.server_path.with_name(name)
            upstream.setblocking(False)
            upstream.bind(os.fspath(path))
            path.unlink()  # The socket keeps its address.
            await loop.sock_connect(upstream, os.fspath(self.server_path))
            self._connections[name] = connection
            try:
                await asyncio.gather(_copy_stream(client, upstream, first_block), _copy_stream(upstream, client, b""))
            finally:
                del self._connections[name]


async def _copy_stream(source: socket.socket, destination: socket.socket, block: bytes) -> None:
    """Copy `block` and then `source` to `destination`. At the end, shut both down, which ends the other direction."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        await loop.sock_sendall(destination, block)
        while block := await loop.sock_recv(source, _BLOCK_BYTES):
            await loop.sock_sendall(destination, block)
            await asyncio.sleep(0)  # Neither call yields while its socket is ready.
    for each in (source, destination):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
