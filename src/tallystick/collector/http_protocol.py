"""uvicorn's HTTP protocol, with bounds on what it buffers before the application has seen a token."""

import asyncio
from typing import Any

from uvicorn import Server
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tallystick.contract import limits
from tallystick.service.connections import Connection


class BoundedHttpProtocol(HttpToolsProtocol):
    """An exception in a parser callback makes uvicorn answer 400 and close the connection."""

    def __init__(self, server: Server, connection: Connection) -> None:
        super().__init__(server.config, server.server_state, server.lifespan.state)
        self.closed = asyncio.Event()
        self._header_bytes = 0
        application = self.app

        async def run_request(*arguments: Any) -> None:
            with connection.track_request():
                await application(*arguments)
                await self.flow.drain()  # A large response to a slow client is still in the transport's buffer.

        self.app = run_request

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {limits.in_words(limits.HEADER_BYTES)}.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADER_COUNT:
            raise ValueError("the request has more headers than HEADER_COUNT")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= limits.PIPELINED_REQUESTS:
            raise ValueError("the connection has more queued requests than PIPELINED_REQUESTS")
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)
