"""A refusal costs little memory, and no step in Python for each tiny item of the input."""

import gzip
import io
import json
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from tallystick import Action, Charter, Finding, Invalid, Log, Recorder, Trust, files, verify
from tallystick.collector.intake import Intake
from tallystick.contract import framing, jsontext, limits
from tallystick.contract.extent import measure_value
from tallystick.folder import verify_folder
from tallystick.otel import binary, textual

EMPTY_ARRAYS = b"[]," * 1_000_000
VALID_LINE = b'{"a":1}'


@contextmanager
def limit_peak_memory(byte_count):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < byte_count
    finally:
        tracemalloc.stop()


@pytest.fixture
def scan_steps(monkeypatch):
    steps, match = [], framing._TO_BRACKET.match
    monkeypatch.setattr(framing, "_TO_BRACKET", SimpleNamespace(match=lambda *at: steps.append(1) or match(*at)))
    return steps


def encode_field(number, value):
    length, varint = len(value), b""
    while length > 127:
        length, varint = length >> 7, varint + bytes([length & 127 | 128])
    return bytes([number << 3 | 2]) + varint + bytes([length]) + value


@pytest.mark.parametrize(
    ("start", "end", "is_complete"),
    [
        (b' {"a":[', b"0]}", True),
        (b' {"b":"\\ud800 and more","a":[', b"0]}", True),
        (b' {"a":[', b"x]}", False),
        (b' {"a":[', b'"', False),
        (b'{\n "a":[\n' + b"  [],\n" * 500_000 + b"  ", b"0]}", False),
    ],
    ids=["valid", "half_surrogate", "malformed", "truncated", "pretty_and_too_large"],
)
def test_document_of_empty_arrays_is_framed_without_scanning_each(start, end, is_complete, scan_steps):
    text = start + EMPTY_ARRAYS + end
    first, second = (each for _, each in framing.frame([text + b"\n" + VALID_LINE], 4 * limits.MIB))
    assert (first == text.strip(), isinstance(first, Finding), second) == (is_complete, not is_complete, VALID_LINE)
    assert len(scan_steps) < 3000


JSON_VALUES = st.recursive(st.text(max_size=3) | st.floats(-1e30, 1e30) | st.booleans(), st.lists, max_leaves=8)


@settings(max_examples=200)
@given(st.lists(JSON_VALUES), st.sampled_from([b"", b" \n", b",1", b"  {}", b"]"]))
def test_extent_is_exact_for_whole_value_and_truncated_for_each_prefix(value, suffix):
    text = json.dumps(value).encode()
    assert measure_value(memoryview(text + suffix)) == ("complete", len(text))
    assert {measure_value(memoryview(text)[:length]).status for length in range(1, len(text))} == {"truncated"}


@pytest.mark.parametrize("items", [EMPTY_ARRAYS, b"0," * 2_000_000], ids=["arrays", "numbers"])
def test_dense_document_is_refused_before_it_is_parsed(items, log):
    text = b'{"bundle_id":"a","trace_events":[' + items + b"0]}"
    with limit_peak_memory(4 * len(text)):
        (rejection,) = log.ingest(io.BytesIO(text)).rejections
        assert verify(text, Trust()).findings == list(rejection.findings)
    assert rejection.findings[0].check == "limit"


def test_own_bundle_of_dense_records_still_verifies(tmp_path):
    rows = {"type": "array", "maxItems": 20_000, "items": {"type": "array", "maxItems": 0, "items": {"type": "null"}}}
    schema = {"type": "object", "additionalProperties": False, "properties": {"rows": rows}}
    charter = Charter({"event_types": [{"name": "shop.rows", "version": "1.0.0", "schema": schema}]})
    with Log.init(tmp_path / "home", charter=charter) as log:
        with Recorder(log.home) as recorder, recorder.run("refunds") as run:
            for _ in range(20):
                run.event("shop.rows", "1.0.0", {"rows": [[]] * 20_000})
        text = json.dumps(log.bundle(run.id), separators=(",", ":")).encode()
        assert text.count(b"[") > limits.OPENING_BRACKETS + len(text) // 16
        assert verify(text, log.trust).intact


def test_document_past_its_limit_is_held_only_once():
    archive = gzip.compress(b'{"a":"') + gzip.compress(b"a" * limits.MIB) * 40 + gzip.compress(b'"}\n' + VALID_LINE)
    with limit_peak_memory(42 * limits.MIB):
        first, second = (text for _, text in files.documents(io.BytesIO(archive), 32 * limits.MIB))
    assert (first.check, second) == ("limit", VALID_LINE)


@pytest.mark.parametrize("end", [b"0]}", b"x]}"], ids=["invalid_record", "invalid_json"])
def test_request_of_records_is_parsed_only_up_to_first_bad_one(end, log, monkeypatch, scan_steps):
    intake, parsed, parse = Intake(log), [], jsontext.parse

    monkeypatch.setattr(jsontext, "parse", lambda text: parsed.append(len(text)) or parse(text))
    with pytest.raises(Invalid):
        intake._records(b"[" + b",".join([b'{"a":[' + b"[]," * 10_000 + end] * 100) + b"]", None)
    intake.close()
    assert sum(length > 30_000 for length in parsed) <= 1
    assert len(scan_steps) < 3000


@pytest.mark.parametrize(
    ("template", "item"),
    [
        (b"%b", b'{"scopeSpans":[{}]},'),
        (b'{"scopeSpans":[%b]}', b"{},"),
        (b'{"scopeSpans":[{"spans":[%b]}]}', b"{},"),
    ],
    ids=["resources", "scopes", "spans"],
)
def test_json_request_with_too_many_parts_is_refused_before_they_are_built(template, item):
    body = b'{"resourceSpans":[%b]}' % (template % (item * 1_000_000 + b"{}"))
    with limit_peak_memory(20 * limits.MIB), pytest.raises(Invalid, match="holds more than"):
        textual.groups(body)


@pytest.mark.parametrize("member", [b"attributes", b"events"])
def test_json_span_with_too_many_parts_is_refused_before_they_are_built(member):
    encoded = b'{"status":{"code":2},"%b":[%b{}]}' % (member, b"{}," * 1_000_000)
    with limit_peak_memory(10 * limits.MIB), pytest.raises(Invalid, match="more than 100,000"):
        textual.span(encoded)


def test_protobuf_request_with_too_many_scopes_is_refused_at_the_limit():
    body = encode_field(1, b"\x12\x00" * 600_000)
    with limit_peak_memory(30 * limits.MIB), pytest.raises(Invalid, match="holds more than"):
        binary.groups(body)


def test_protobuf_span_with_too_many_attributes_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(binary, "_Span", None)
    with pytest.raises(Invalid, match="attributes"):
        binary.span(b"\x4a\x00" * 3_000_000)


def test_repeated_protobuf_attribute_is_decoded_once_and_the_last_value_wins(monkeypatch):
    decoded, decode = [], binary._KeyValue.FromString
    monkeypatch.setattr(binary, "_KeyValue", SimpleNamespace(FromString=lambda e: decoded.append(e) or decode(e)))
    pairs = (encode_field(1, encode_field(1, b"key") + encode_field(2, value)) for value in (b"1", b"2", b"1"))
    attributes = binary._attributes_of("Resource", b"\x0a\x00" * 90_000 + b"".join(pairs))
    assert (attributes["key"], len(decoded)) == (b"1", 3)


@pytest.mark.parametrize("name", ["proof.json", f"proof-run-{'0' * 36}.json"])
def test_dense_file_of_a_proof_is_refused_before_it_is_parsed(name, tmp_path):
    (tmp_path / "proof.json").write_bytes(VALID_LINE)
    (tmp_path / name).write_bytes(b'{"a":[' + EMPTY_ARRAYS + b"0]}")
    assert [finding.check for finding in verify_folder(tmp_path, Trust()).findings] == ["limit"]


def test_own_proof_that_discloses_a_dense_proposal_still_verifies(own_log, recorder, tmp_path):
    paid = {}
    action = Action(
        "refund",
        commit=lambda request: paid.update({request.idempotency_key: request.proposal}),
        observe=lambda request: paid.get(request.idempotency_key),
        policy=lambda request: True,
    )
    with recorder.run("refunds", tenant="shop") as run:
        run.effect(action, resource="order-1", proposal={"text": "[" * 900_000})
    own_log.prove("order-1", tenant="shop", out=tmp_path / "proof", disclose=True)
    assert (tmp_path / "proof" / "proof.json").read_bytes().count(b"[") > 900_000
    assert verify_folder(tmp_path / "proof", own_log.trust).ok
