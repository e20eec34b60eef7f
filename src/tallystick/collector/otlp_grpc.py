"""OTLP/gRPC, on the same event loop, tokens and intake as HTTP."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc

from tallystick.collector.app import Collector
from tallystick.collector.listener import DRAIN_SECONDS, Listener
from tallystick.collector.relay import Relay
from tallystick.contract import limits
from tallystick.contract.findings import TallystickError
from tallystick.service.connections import KEEP_ALIVE_SECONDS, ConnectionPool

_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_OPTIONS = (
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),  # It holds after decompression too.
    ("grpc.max_connection_idle_ms", KEEP_ALIVE_SECONDS * 1000),  # Sends GOAWAY before the pool's deadline.
    ("grpc.max_concurrent_streams", 128),
)


@asynccontextmanager
async def serving(collector: Collector, listener: Listener, port: int) -> AsyncIterator[str]:
    """Yields its URL."""
    with (
        listener.bind_port(port, " for gRPC") as listening_socket,
        TemporaryDirectory(prefix="tallystick-") as directory,
    ):
        relay = Relay(Path(directory))
        server = _create_server(collector, listener, relay)
        await server.start()
        capacity = listener.descriptor_limit // 4 // Relay.DESCRIPTORS_PER_CONNECTION
        pool = ConnectionPool(listening_socket, capacity, relay.relay_connection)

        async def drain() -> None:
            while not listener.is_stopping():
                await asyncio.sleep(0.05)
            await pool.stop_accepting()
            await server.stop(DRAIN_SECONDS)
            await pool.wait_closed(timeout_seconds=1)  # The last replies may still be in the relay.

        draining = asyncio.create_task(drain())
        try:
            yield listener.url_of(listening_socket.getsockname()[1])
            await draining
        finally:
            await pool.stop_accepting()
            await server.stop(None)


def _create_server(collector: Collector, listener: Listener, relay: Relay) -> grpc.aio.Server:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # By default it logs every failed TLS handshake.
    reading = asyncio.Semaphore(2)  # The size of a message is known only once gRPC has all of it in memory.

    # Declared as a stream, so that nothing is read before the token has been checked.
    async def export(messages: AsyncIterator[bytes], context: Any) -> bytes:
        connection = relay.get_connection(context.peer())
        try:
            with connection.track_request() if connection else nullcontext():
                metadata = {name: value for name, value in context.invocation_metadata() if isinstance(value, str)}
                grant = await collector.access.grant(metadata, "ingest")
                async with collector.room.place() as place:
                    async with reading:
                        body = await place.read(messages, patient=False)
                    return await collector.intake.spans(body, grant.tenant, in_protobuf=True)
        except Exception as error:
            refusal = collector.faults.refusal(error)
        await context.abort(_STATUSES[refusal.code], refusal.message)
        raise AssertionError

    handler = grpc.method_handlers_generic_handler(_SERVICE, {"Export": grpc.stream_unary_rpc_method_handler(export)})
    server, address = grpc.aio.server(handlers=[handler], options=_OPTIONS), f"unix:{relay.server_path}"
    try:
        if listener.cert:
            pair = (listener.key or listener.cert).read_bytes(), listener.cert.read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise TallystickError(f"cannot listen on {address} for gRPC; set TMPDIR to a shorter path") from None
    return server
