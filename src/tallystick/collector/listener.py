"""A port, with or without TLS, and uvicorn on it."""

import asyncio
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

import uvicorn

from tallystick.collector.http_protocol import BoundedHttpProtocol
from tallystick.contract.findings import TallystickError
from tallystick.delivery.endpoint import require_private
from tallystick.service.connections import KEEP_ALIVE_SECONDS, Connection, ConnectionPool

DRAIN_SECONDS = 25  # Kubernetes kills a pod 30 seconds after SIGTERM.
_BACKLOG = 4096
_DESCRIPTOR_LIMIT = 10_240  # The most that macOS grants by default.


class Listener:
    """Bound from the start, so that a port in use or a bad certificate stops the command before anything is made."""

    def __init__(self, host: str, port: int, cert: Path | None, key: Path | None) -> None:
        if key and not cert:
            raise TallystickError("--tls-key needs --tls-cert")
        require_private(host, is_encrypted=cert is not None)
        self._host, self.cert, self.key = host, cert, key
        self.is_stopping: Callable[[], bool] = bool
        self.address = f"[{host}]" if ":" in host else host
        try:
            if cert:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
        except OSError as error:
            cause = "they are not a certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else None
            raise TallystickError(f"the files for TLS cannot be used: {cause or error.strerror}") from None
        self.descriptor_limit = _raise_descriptor_limit()
        self._socket = self.bind_port(port)
        self.url = self.url_of(self._socket.getsockname()[1])

    def bind_port(self, port: int, purpose: str = "") -> socket.socket:
        """Return a socket that listens on `port`. `purpose` follows the address in the error message."""
        try:
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            listening_socket = socket.create_server((self._host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
            raise TallystickError(f"cannot listen on {self.address}:{port}{purpose}: {cause}") from None
        listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a reply waits 40 ms for its body.
        return listening_socket

    def url_of(self, port: int) -> str:
        is_any = self.address in ("0.0.0.0", "[::]")
        return f"{'https' if self.cert else 'http'}://{socket.gethostname() if is_any else self.address}:{port}"

    def serve(self, app: Any, beside: Callable[[], AbstractAsyncContextManager[object]] = nullcontext) -> None:
        """Until SIGTERM or Ctrl-C. Then it takes no more requests, finishes those that it has, and returns.

        `beside` is entered on the event loop before the first request, and left after the last.
        """
        config = uvicorn.Config(
            app,
            log_level="error",  # An access log would hold whatever a client put in a URL.
            access_log=False,
            lifespan="on",
            ws="none",
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            ssl_certfile=self.cert and os.fspath(self.cert),
            ssl_keyfile=self.key and os.fspath(self.key),
        )
        server = _PooledServer(config, self._socket, self.descriptor_limit // 2)
        self.is_stopping = lambda: server.should_exit
        for number in (signal.SIGTERM, signal.SIGINT):  # Once it has drained, uvicorn raises the signal again.
            signal.signal(number, server.handle_exit)

        async def run() -> None:
            async with beside():
                await server.serve(sockets=[])

        asyncio.run(run())


class _PooledServer(uvicorn.Server):
    """Takes its connections from a `ConnectionPool`, since asyncio's own server accepts without a limit."""

    def __init__(self, config: uvicorn.Config, listening_socket: socket.socket, capacity: int) -> None:
        super().__init__(config)
        self._listening_socket, self._capacity = listening_socket, capacity

    async def main_loop(self) -> None:
        self._pool = ConnectionPool(self._listening_socket, self._capacity, self._serve_connection)
        try:
            await super().main_loop()
        finally:
            await self._pool.stop_accepting()

    async def _serve_connection(self, connection: Connection) -> None:
        protocol = BoundedHttpProtocol(self, connection)
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: protocol, connection.socket, ssl=self.config.ssl)
        await protocol.closed.wait()


def _raise_descriptor_limit() -> int:
    """Raise the soft limit on open files towards `_DESCRIPTOR_LIMIT`, and return it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < (raised := min(hard, _DESCRIPTOR_LIMIT)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, limits[1]))
    return max(soft, raised)
