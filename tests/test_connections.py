"""Connections with no token neither keep out a client that has one nor fill the error log."""

import asyncio
import re
import selectors
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
import uvicorn

from tallystick import Action, Done, Log, Recorder
from tallystick.collector import listener
from tallystick.contract import limits
from tallystick.service import connections

from databases import place_if_new
from payments import attempt
from serving import PROTOBUF, Collector, bearer
from spans import AGENT, Trace
from support import tls_options

DESCRIPTOR_LIMIT = 200
WITH_DESCRIPTOR_LIMIT = ("sh", "-c", f'ulimit -n {DESCRIPTOR_LIMIT} && exec "$@"', "sh")
FLOOD_PAYLOADS = (
    b"",
    b"\x16\x03\x01\x02\x00\x01",  # The start of a TLS ClientHello.
    b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nX-Slow: ",
    b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{",
    b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x00\x04\x00\x00\x00\x00\x00",
)
SLOW_ACTION = """
import time, tallystick
paid = {}
def commit(request):
    time.sleep(1.5)  # Longer than an unauthenticated connection lasts in a flood.
    paid[request.idempotency_key] = request.proposal
refund = tallystick.Action("refund", commit=commit, observe=lambda r: paid.get(r.idempotency_key), policy=bool)
"""


@contextmanager
def flood_port(port, payloads=FLOOD_PAYLOADS):
    """Hold more connections than the server has descriptors, and replace each one that it closes."""
    selector, stop = selectors.DefaultSelector(), threading.Event()

    def connect(payload):
        client = socket.create_connection(("127.0.0.1", port), timeout=10)
        client.sendall(payload)
        selector.register(client, selectors.EVENT_READ, payload)

    def renew_connections():
        while not stop.wait(0.05):
            for key, _ in selector.select(0):
                with suppress(ConnectionError):
                    if key.fileobj.recv(limits.MIB):
                        continue
                selector.unregister(key.fileobj).fileobj.close()
                connect(key.data)

    with selector, ThreadPoolExecutor(1) as executor:
        for index in range(2 * DESCRIPTOR_LIMIT):
            connect(payloads[index % len(payloads)])
        renewal = executor.submit(renew_connections)
        try:
            yield
        finally:
            stop.set()
            renewal.result()
            for key in selector.get_map().values():
                key.fileobj.close()


def create_body():
    trace = Trace()
    trace.add(AGENT)
    return trace.body()


def read_until_closed(client):
    received = b""
    with suppress(ConnectionError):
        while block := client.recv(limits.MIB):
            received += block
    return received


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("collector")).running(before=WITH_DESCRIPTOR_LIMIT) as running:
        yield running


@pytest.mark.parametrize("uses_tls", [False, True])
def test_collector_serves_token_holder_on_both_ports_during_flood(uses_tls, tmp_path):
    options = tls_options(tmp_path) if uses_tls else ()
    verify = ssl.create_default_context(cafile=tmp_path / "cert.pem") if uses_tls else True
    with Collector(tmp_path).running(*options, "--grpc-port", 0, before=WITH_DESCRIPTOR_LIMIT, verify=verify) as server:
        grpc_url = urlsplit(re.search(r"endpoint (\S+)", server.announced)[1])
        channel_options = [("grpc.enable_http_proxy", 0)]
        if uses_tls:
            credentials = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
            channel = grpc.secure_channel(grpc_url.netloc, credentials, channel_options)
        else:
            channel = grpc.insecure_channel(grpc_url.netloc, channel_options)

        def send_slowly():
            threading.Event().wait(1.5)
            yield create_body()

        with channel, flood_port(int(server.port)), flood_port(grpc_url.port):
            assert server.export(send_slowly()).status_code == 200
            export = channel.stream_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
            assert export(send_slowly(), metadata=list(bearer(server.ingest).items()), timeout=30) == b""
    assert (len(list(server.log.runs())), server.errors()) == (2, "")


def test_service_completes_slow_commit_during_flood(tmp_path):
    (tmp_path / "target.py").write_text(SLOW_ACTION)
    state = tmp_path / "state"
    place_if_new(state)
    with Log.init(tmp_path / "home") as log, (tmp_path / "stderr").open("w") as errors:
        command = [
            *WITH_DESCRIPTOR_LIMIT,
            sys.executable,
            "-m",
            "tallystick",
            "service",
            f"{tmp_path}/target.py:refund",
        ]
        command += ["--issuer", "payments", "--state", state, "--port", "0", "--home", log.home]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            try:
                url = re.search(r"http\S+", process.stdout.readline())[0]
                log.add_trust(state / "trust.json")
                action = Action("refund", url=url, token=(state / "agent.token").read_text())
                with flood_port(urlsplit(url).port), Recorder(log.home) as recorder:
                    run, outcome = attempt(recorder, action)
            finally:
                process.terminate()
    assert (type(outcome), run.stop_reason, (tmp_path / "stderr").read_text()) == (Done, "completed", "")


def test_idle_authenticated_connections_make_room_for_new_one(collector):
    request = f"GET /v1/settings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {collector.ingest}\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(DESCRIPTOR_LIMIT):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", collector.port), timeout=10))
            client.sendall(request.encode())
            assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET /healthz HTTP/1.1\r\nX-Long: " + b"a" * limits.HEADER_BYTES,
        b"GET /healthz HTTP/1.1\r\n" + b"a: b\r\n" * (limits.HEADER_COUNT + 2),
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * (limits.PIPELINED_REQUESTS + 2),
    ],
    ids=["header_bytes", "header_count", "pipelined_requests"],
)
def test_request_past_header_or_pipeline_limit_is_refused(request_bytes, collector):
    with socket.create_connection(("127.0.0.1", collector.port), timeout=10) as client:
        client.sendall(request_bytes)
        assert b"HTTP/1.1 400" in read_until_closed(client)
    assert collector.errors() == ""


def test_large_body_with_invalid_token_still_gets_401(collector):
    headers = bearer("tst_unknown") | {"content-type": PROTOBUF}
    reply = httpx.post(f"{collector.url}/v1/traces", content=bytes(8 * limits.MIB), headers=headers, trust_env=False)
    assert reply.status_code == 401


def test_connection_is_closed_at_header_timeout_unless_request_is_in_progress(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)

    async def echo_request(connection):
        reader, writer = await asyncio.open_connection(sock=connection.socket)
        if await reader.read(1):
            with connection.track_request():
                writer.write(await reader.read(1))
        writer.close()

    async def run_clients():
        listening_socket = socket.create_server(("127.0.0.1", 0))
        pool = connections.ConnectionPool(listening_socket, 10, echo_request)
        busy_reader, busy_writer = await asyncio.open_connection(*listening_socket.getsockname())
        busy_writer.write(b"a")
        idle_reader, idle_writer = await asyncio.open_connection(*listening_socket.getsockname())
        assert await asyncio.wait_for(idle_reader.read(), 10) == b""
        busy_writer.write(b"b")
        assert await busy_reader.read() == b"b"
        busy_writer.close()
        idle_writer.close()
        await pool.stop_accepting()

    asyncio.run(run_clients())


def test_response_that_is_still_being_sent_outlasts_the_idle_timeout(monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_SECONDS", -connections.HEADER_TIMEOUT_SECONDS)
    large_body = bytes(32 * limits.MIB)

    async def send_response(scope, receive, send):
        connections.mark_authenticated()
        body = large_body if scope["path"] == "/large" else b""
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    async def run_clients():
        listening_socket = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(send_response, lifespan="off", log_config=None, ws="none", timeout_keep_alive=600)
        server = listener._PooledServer(config, listening_socket, 10)
        serving = asyncio.create_task(server.serve(sockets=[]))
        streams = []
        for path in (b"/large", b"/empty"):
            reader, writer = await asyncio.open_connection(*listening_socket.getsockname())
            writer.write(b"GET %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path)
            await reader.readuntil(b"\r\n\r\n")
            streams.append((reader, writer))
        bodies = [await asyncio.wait_for(reader.read(), 60) for reader, _ in reversed(streams)]
        for _, writer in streams:
            writer.close()
        server.should_exit = True
        await serving
        return list(map(len, bodies))

    assert asyncio.run(run_clients()) == [0, len(large_body)]
