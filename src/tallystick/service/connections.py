"""Accepts a server's connections, and bounds their number and their idle time.

Invariant: peers with no token cannot keep out a peer that has one. When the pool is full, a new connection replaces the
oldest that has not authenticated. A connection with an authenticated request in progress is never closed.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger("tallystick")

KEEP_ALIVE_SECONDS = 75  # Longer than a load balancer's, so that it never sends on a connection that we are closing.
HEADER_TIMEOUT_SECONDS = 10
"""For the TLS handshake and the first request's headers together."""

_MAX_UNAUTHENTICATED = 512  # Each may hold a TLS buffer and a request's headers.
_EVICTIONS_PER_SECOND = 1024  # Leaves a new connection time to authenticate, and still drains the listen backlog.
_MIN_GRACE_SECONDS = 0.2
_POLL_SECONDS = 0.02

_current_connection: ContextVar["Connection | None"] = ContextVar("tallystick connection", default=None)


def mark_authenticated() -> None:
    """Record that the current request has a valid token. It has no effect under another ASGI server."""
    if connection := _current_connection.get():
        connection.pool.unauthenticated.pop(connection, None)


class Connection:
    def __init__(self, pool: "ConnectionPool", peer_socket: socket.socket) -> None:
        self.pool, self.socket = pool, peer_socket
        self.accepted_at = time.monotonic()
        self.deadline = self.accepted_at + HEADER_TIMEOUT_SECONDS
        """When the connection is closed, unless a request is in progress."""
        self.request_count = 0

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Suspend the deadline, and make this the connection that `mark_authenticated` applies to."""
        _current_connection.set(self)
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1
            self.deadline = time.monotonic() + KEEP_ALIVE_SECONDS + HEADER_TIMEOUT_SECONDS


ConnectionHandler = Callable[[Connection], Coroutine[Any, Any, None]]
"""Serves a connection until its socket reports end of file or an error, and closes that socket."""


class ConnectionPool:
    """The connections of one listening socket. It starts accepting when it is created, on the running event loop."""

    def __init__(self, listening_socket: socket.socket, capacity: int, handler: ConnectionHandler) -> None:
        self._listening_socket, self._capacity, self._handler = listening_socket, capacity, handler
        self._connections: set[Connection] = set()
        self.unauthenticated: dict[Connection, None] = {}
        """Oldest first."""
        self._handler_tasks: set[asyncio.Task[None]] = set()
        listening_socket.setblocking(False)
        self._accept_task = asyncio.create_task(self._accept_connections())
        self._expiry_task = asyncio.create_task(self._close_expired_connections())

    async def stop_accepting(self) -> None:
        """Close the listening socket, and each unauthenticated connection that has no request in progress."""
        self._accept_task.cancel()
        await asyncio.wait([self._accept_task])
        self._listening_socket.close()
        for connection in [each for each in self.unauthenticated if not each.request_count]:
            self._close_connection(connection)

    async def wait_closed(self, timeout_seconds: float) -> None:
        """Wait until every handler has returned, or for `timeout_seconds`."""
        if self._handler_tasks:
            await asyncio.wait(self._handler_tasks, timeout=timeout_seconds)

    async def _accept_connections(self) -> None:
        loop, has_logged_error = asyncio.get_running_loop(), False
        while True:
            try:
                peer_socket, _ = await loop.sock_accept(self._listening_socket)
            except ConnectionError:
                continue
            except OSError as error:  # Such as EMFILE, which recurs at every attempt.
                if not has_logged_error:
                    logger.error("A connection could not be accepted: %s. This is logged once.", error.strerror)
                has_logged_error = True
                self._evict_connection()
                await asyncio.sleep(_POLL_SECONDS)
                continue
            while self._is_full() and not self._evict_connection():
                await asyncio.sleep(_POLL_SECONDS)
            connection = Connection(self, peer_socket)
            self._connections.add(connection)
            self.unauthenticated[connection] = None
            self._handler_tasks.add(task := asyncio.create_task(self._serve_connection(connection)))
            task.add_done_callback(self._handler_tasks.discard)
            await asyncio.sleep(0)  # `sock_accept` does not yield while the backlog is not empty.

    def _is_full(self) -> bool:
        return len(self._connections) >= self._capacity or len(self.unauthenticated) >= _MAX_UNAUTHENTICATED

    def _evict_connection(self) -> bool:
        """Close one connection, and return False if none may be closed yet."""
        count = len(self.unauthenticated)
        if count < min(self._capacity // 4, _MAX_UNAUTHENTICATED):  # Token holders have filled the pool.
            idle = (each for each in self._connections if not each.request_count and each not in self.unauthenticated)
            if connection := min(idle, key=lambda each: each.deadline, default=None):
                self._close_connection(connection)
                return True
        oldest = next(iter(self.unauthenticated), None)
        grace_seconds = max(count / _EVICTIONS_PER_SECOND, _MIN_GRACE_SECONDS)
        if oldest and time.monotonic() - oldest.accepted_at >= grace_seconds:
            self._close_connection(oldest)
            return True
        return False

    async def _close_expired_connections(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection in [each for each in self._connections if each.deadline < now and not each.request_count]:
                self._close_connection(connection)

    async def _serve_connection(self, connection: Connection) -> None:
        try:
            with suppress(OSError):  # A reset or a failed TLS handshake, with which any peer could fill the log.
                await self._handler(connection)
        finally:
            self._remove_connection(connection)

    def _close_connection(self, connection: Connection) -> None:
        """The handler sees end of file and closes the descriptor, which the event loop may still be polling."""
        self._remove_connection(connection)
        with suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)

    def _remove_connection(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self.unauthenticated.pop(connection, None)
