"""The collector, through its ports."""

import base64
import gzip
import json
import os
import random
import re
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import jsonschema
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tallystick import verify
from tallystick.contract import limits
from tallystick.crypto import merkle
from tallystick.crypto.checkpoint import open_checkpoint

from serving import JSON, PROTOBUF, Collector, bearer
from span_traffic import as_json
from spans import AGENT, Trace, assert_as_expected, chat, counts
from support import assert_nowhere, records_of, tallystick, tls_options

EXPORTER = """
import importlib, sys
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{sys.argv[1]}.trace_exporter")
provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter()))
tracer = provider.get_tracer("app")
with tracer.start_as_current_span("CANARY", attributes={"gen_ai.operation.name": "invoke_agent"}) as root:
    for _ in range(700):
        tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 2}).end()
print(f"{root.get_span_context().trace_id:032x}")
"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("collector")).running("--grpc-port", 0) as running:
        running.grpc_url = re.search(r"endpoint (\S+)", running.announced)[1]
        yield running


def a_trace():
    trace = Trace()
    trace.add(chat(), trace.add(AGENT))
    return trace


def export_by_grpc(collector, body, token=None, **options):
    with grpc.insecure_channel(collector.grpc_url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        try:
            return call(body, metadata=list(bearer(token or collector.ingest).items()), **options)
        except grpc.RpcError as error:
            return error.code()


def test_every_captured_stack_in_any_order(conformance, tmp_path):
    folders = sorted((conformance / "otlp").iterdir())
    files = [file for folder in folders for file in folder.glob("0*")] * 2
    with Collector(tmp_path).running() as collector:

        def send(numbered):
            number, file = numbered
            body, kind = file.read_bytes(), JSON if file.suffix == ".json" else PROTOBUF
            body, headers = (gzip.compress(body, mtime=0), {"content_encoding": "gzip"}) if number % 2 else (body, {})
            reply = collector.export(iter([body[:99], body[99:]]) if number % 3 else body, kind, **headers)
            return reply.status_code, reply.headers["content-type"] == kind, reply.content.strip(b"{}")

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(send, enumerate(random.Random(1).sample(files, len(files))))) == {(200, True, b"")}
        runs = collector.get("/v1/runs").json()["runs"]
        assert_nowhere("CANARY", collector.log, json.dumps(runs))
    assert len(runs) == 15
    for folder in folders:
        assert_as_expected(folder, [run for run in runs if run["trace_id"] in (folder / "expected.json").read_text()])
    assert (collector.process.returncode, collector.errors(), collector.log.audit().unanchored) == (0, "", 0)


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_stock_exporters_with_the_lines_that_it_prints(protocol, compression, collector):
    lines = [line for line in collector.announced.splitlines() if "export OTEL" in line]
    lines += [f"export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={collector.grpc_url}"] * (protocol == "grpc")
    environment = os.environ | {"OTEL_EXPORTER_OTLP_COMPRESSION": compression, "PROGRAM": EXPORTER, "no_proxy": "*"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    script = "\n".join([*lines, f'python -c "$PROGRAM" {protocol}'])
    if (protocol, compression) == ("grpc", "none"):
        del environment["OTEL_EXPORTER_OTLP_COMPRESSION"]
    done = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    run = collector.log.show(done.stdout.strip()).verdict
    assert (counts(run), run.stop_reason) == ((700, 1400, 0, 0, 0), "completed")


def test_bad_spans_are_a_partial_success(collector):
    trace = a_trace()
    trace.add(chat())
    trace.spans[-1][1].span_id = b"CANARY"
    partial = ExportTraceServiceResponse.FromString(collector.export(trace.body()).content).partial_success
    assert (partial.rejected_spans, "span id" in partial.error_message) == (1, True)
    assert collector.export(as_json(trace.request()), f"{JSON}; charset=utf-8").json() == {
        "partialSuccess": {"rejectedSpans": "1", "errorMessage": partial.error_message}
    }
    assert ExportTraceServiceResponse.FromString(export_by_grpc(collector, trace.body())).partial_success == partial
    assert collector.log.show(trace.id.hex()).verdict.model_calls == 1


@pytest.mark.parametrize(
    ("body", "kind", "encoding", "status"),
    [
        (b"", PROTOBUF, "", 200),
        (b"{}", JSON, "", 200),
        (b"CANARY \xff\xff\xff", PROTOBUF, "", 400),
        (a_trace().body()[:-5], PROTOBUF, "", 400),
        (as_json(a_trace().request()), PROTOBUF, "", 400),
        (b'{"resourceSpans": "CANARY"}', JSON, "", 400),
        (b'{"resource_spans": [{}]}', JSON, "", 400),
        (b'{"resourceSpans": [{"scope_spans": [{}]}]}', JSON, "", 400),
        (b'{"resourceSpans": [{"instrumentationLibrarySpans": [{}]}]}', JSON, "", 400),
        (b'{"batches": [{}]}', JSON, "", 400),
        (b"\x0a\x03\xc2\x3e\x00", PROTOBUF, "", 400),
        (b'{"CANARY": "' + rb"\ud800ab" * 10**6 + b'"}', JSON, "", 400),
        (gzip.compress(b"", mtime=0) * 10**5, PROTOBUF, "gzip", 400),
        (b'{"CANARY": ' + b"[" * 10**6, JSON, "", 400),
        (b"CANARY", PROTOBUF, "gzip", 400),
        (gzip.compress(a_trace().body(), mtime=0)[:-5], PROTOBUF, "gzip", 400),
        (b"", PROTOBUF, "CANARY", 415),
        (b"", "text/CANARY", "", 415),
        (b"\x0a\x00" * 10**6, PROTOBUF, "", 413),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_bad_body_gets_the_status_that_otlp_names(body, kind, encoding, status, collector):
    reply = collector.export(body, kind, content_encoding=encoding)
    assert (reply.status_code, reply.headers["content-type"]) == (status, JSON if kind == JSON else PROTOBUF)
    if status != 200:
        assert reply.json()["message"] if kind == JSON else Status.FromString(reply.content).message
    assert b"CANARY" not in reply.content + collector.errors().encode()


def test_bombs_are_refused_under_a_memory_cap_while_others_are_served(tmp_path):
    block = bytes(limits.MIB)
    bomb = gzip.compress(block) * 4000
    with Collector(tmp_path).running("--grpc-port", 0) as collector, ThreadPoolExecutor(12) as pool:
        collector.grpc_url = re.search(r"endpoint (\S+)", collector.announced)[1]

        def export_with_retries(create_body, **headers):
            """Large bodies are read one at a time, and on a busy machine the wait for a turn ends in 503."""
            replies = (collector.export(create_body(), **headers) for _ in range(5))
            return next(reply for reply in replies if reply.status_code != 503)

        attempts = [pool.submit(export_with_retries, lambda: bomb, content_encoding="gzip") for _ in range(6)]
        attempts += [
            pool.submit(export_with_retries, each) for each in (lambda: iter([block] * 80), lambda: block * 65)
        ]
        by_grpc = pool.submit(export_by_grpc, collector, block * 200, compression=grpc.Compression.Gzip)
        served = 0
        while not all(each.done() for each in (*attempts, by_grpc)):
            assert collector.export(a_trace().body()).status_code == 200
            served += 1
        assert {each.result().status_code for each in attempts} == {413}
        assert by_grpc.result() == grpc.StatusCode.RESOURCE_EXHAUSTED
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{collector.process.pid}/status").read_text())[1]
    assert int(peak) * limits.KIB < 400 * limits.MIB
    assert len(list(collector.log.runs())) == served > 0


def test_it_sheds_load_that_it_has_no_room_for_and_then_recovers(collector):
    head = "POST /v1/traces HTTP/1.1\r\nHost: x\r\nContent-Type: {}\r\n"
    head += "Authorization: Bearer {}\r\nContent-Length: {}\r\n\r\n"
    stalled = []
    while (reply := collector.export(b"")).status_code == 200 and len(stalled) < 60:
        stalled.append(socket.create_connection(("127.0.0.1", collector.port)))
        stalled[-1].sendall(
            head.format(PROTOBUF, collector.ingest, 4 * limits.MIB).encode() + bytes(4 * limits.MIB - 1)
        )
        time.sleep(0.05)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert export_by_grpc(collector, b"") == grpc.StatusCode.UNAVAILABLE
    assert collector.client.get("/healthz").status_code == 200
    for connection in stalled:
        connection.close()
    assert any(collector.export(b"").status_code == 200 for _ in range(500))


def test_our_own_records_are_stored_all_or_none(collector, shop):
    records = shop.refund().records
    refused = collector.export(json.dumps([*records, records[0] | {"state": "CANARY !"}]), JSON, path="/v1/records")
    assert (refused.status_code, refused.json()["findings"][0]["place"]) == (422, "$.state")
    assert "CANARY" not in refused.text
    lines = "\n".join(map(json.dumps, records))
    for accepted in (len(records), 0):
        stored = collector.export(lines, "application/jsonl", path="/v1/records").json()
        assert stored == {"accepted": accepted, "duplicate": len(records) - accepted, "rejected": 0}


def test_the_read_api_says_what_the_log_says(tmp_path, shop):
    with Collector(tmp_path).running() as collector:
        log, get = collector.log, collector.get
        log.append(*records_of(*(shop.refund() for _ in range(3))))
        before = open_checkpoint(get("/v1/checkpoint").text, log.trust)
        log.append(*records_of(*(shop.refund() for _ in range(4))))
        pages = [get("/v1/runs", limit=3).json()]
        while pages[-1]["next"]:
            pages.append(get("/v1/runs", limit=3, after=pages[-1]["next"]).json())
        runs = [run for page in pages for run in page["runs"]]
        assert (len(pages), runs) == (3, [run.to_json() for run in log.runs()])
        assert (
            get("/v1/runs", workflow="other").json()["runs"] == get("/v1/runs", until="2001-01-01").json()["runs"] == []
        )
        assert get(f"/v1/runs/{runs[0]['run_id']}").json() == log.show(runs[0]["run_id"]).to_json()
        assert get("/v1/slis", by=["release", "day"]).json() == log.sli(by=["release", "day"])
        assert verify(get(f"/v1/runs/{runs[0]['run_id']}/bundle").content, log.trust).intact

        now = open_checkpoint(get("/v1/checkpoint").text, log.trust)
        proof = get("/v1/proofs/consistency", old_size=before.size, size=now.size).json()["proof"]
        assert merkle.extends(now.root, now.size, before.root, before.size, list(map(base64.b64decode, proof)))
        found = get("/v1/proofs/inclusion", index=17, size=before.size).json()
        leaf, *path = map(base64.b64decode, (found["leaf_hash"], *found["proof"]))
        assert merkle.includes(before.root, before.size, 17, leaf, path)
        log.close()


@pytest.mark.parametrize(
    ("path", "query", "status"),
    [
        ("/v1/runs", {"limit": "CANARY"}, 400),
        ("/v1/runs", {"CANARY": "1"}, 400),
        ("/v1/runs", {"since": "CANARY"}, 400),
        ("/v1/runs", {"since": "1h", "until": "2h"}, 400),
        ("/v1/runs", {"after": "0" * 32}, 404),
        ("/v1/slis", {"by": "CANARY"}, 400),
        ("/v1/slis", {"by": "workflow\n"}, 400),
        (f"/v1/runs/{'0' * 32}%0A", {}, 400),
        ("/v1/runs/CANARY", {}, 400),
        (f"/v1/runs/{'0' * 32}/bundle", {}, 404),
        ("/v1/proofs/inclusion", {"index": 1}, 400),
        ("/v1/proofs/inclusion", {"index": 1, "size": 10**9}, 404),
        ("/v1/proofs/consistency", {"old_size": 2, "size": 1}, 404),
        ("/CANARY", {}, 404),
        ("/v1/records", {}, 405),
    ],
)
def test_a_bad_question_gets_its_cause(path, query, status, collector):
    reply = collector.get(path, **query)
    assert (reply.status_code, bool(reply.json()["error"])) == (status, True)
    assert "CANARY" not in reply.text + collector.errors()


def test_a_wrong_method_is_told_all_the_right_ones(collector):
    reply = collector.client.put("/v1/tokens")
    assert (reply.status_code, reply.headers["allow"]) == (405, "GET, HEAD, POST")


def test_the_openapi_document_has_every_route_and_each_needs_a_token(collector):
    paths = collector.client.get("/openapi.json").json()["paths"]
    assert {"/v1/traces", "/v1/records", "/v1/runs/{run_id}/bundle", "/v1/slis", "/v1/checkpoint"} < paths.keys()
    for path, methods in paths.items():
        for method, operation in methods.items():
            status = collector.client.request(method, path, headers=bearer("tst_unknown")).status_code
            assert status == (200 if path == "/healthz" else 401)
            assert str(status) in operation["responses"]
            for parameter in operation.get("parameters", ()):
                jsonschema.Draft202012Validator.check_schema(parameter["schema"])
                assert (parameter["in"] == "path") == (f"{{{parameter['name']}}}" in path)
    assert export_by_grpc(collector, b"", "unknown") == grpc.StatusCode.UNAUTHENTICATED
    assert export_by_grpc(collector, b"", collector.read) == grpc.StatusCode.PERMISSION_DENIED
    assert export_by_grpc(collector, b"\xff") == grpc.StatusCode.INVALID_ARGUMENT


def test_over_tls_on_both_ports(tmp_path):
    options = tls_options(tmp_path)
    trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with Collector(tmp_path).running(*options, "--grpc-port", 0, verify=trusting) as collector:
        assert (collector.url[:6], collector.export(a_trace().body()).status_code) == ("https:", 200)
        environment = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": re.search(r"endpoint (\S+)", collector.announced)[1],
            "OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "cert.pem"),
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{collector.ingest}",
            "no_proxy": "*",
        }
        subprocess.run([sys.executable, "-c", EXPORTER, "grpc"], env=environment, check=True, capture_output=True)
    assert sorted(run.model_calls for run in collector.log.runs()) == [1, 700]


def test_without_tokens_it_serves_local_programs_and_no_web_page(tmp_path):
    with Collector(tmp_path).running("--no-tokens") as collector:
        assert collector.client.post("/v1/traces", headers={"content-type": PROTOBUF}).status_code == 200
        assert collector.client.get("/v1/runs").status_code == 200
        assert collector.client.get("/v1/runs", headers={"host": "rebound.example"}).status_code == 401
        assert collector.client.get("/v1/tokens").status_code == 403


def test_it_does_not_start_unsafely_or_on_a_port_in_use(collector, tmp_path):
    for options, cause in (
        (("--host", "0.0.0.0"), "unencrypted"),
        (("--host", "0.0.0.0", "--no-tokens"), "only for loopback"),
        (("--port", collector.port), "already in use"),
        (("--port", 0, "--grpc-port", collector.grpc_url.rpartition(":")[2]), "gRPC"),
        (("--tls-cert", tmp_path / "gone.pem"), "No such file"),
    ):
        assert cause in tallystick("serve", *options, "--home", tmp_path / "home", code=2, timeout=30).err
