"""OTLP in JSON. Only the members named here are decoded; the rest is skipped."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from tallystick.contract import limits
from tallystick.contract.findings import Finding, Invalid
from tallystick.otel import counting, dialects
from tallystick.otel.span import FAILED, MALFORMED, REMOTE_PARENT, TOO_MANY, Group, Span, text_of

T = TypeVar("T")

_NOT_A_REQUEST = Finding("otlp", "is not an OTLP trace request in JSON, or is cut short")
_COMMAS = 40 * limits.REQUEST_RECORDS  # Each may be an item of an array, which takes 60 bytes to hold.
_CODES = {"STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": FAILED}
_TO_HALF_A_PAIR = re.compile(
    rb"(?:[^\\]++|\\[^u]|\\u(?![dD][89a-fA-F])|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F])*+\\u(\w{4})"
)
_MISSPELT = Finding("otlp", "must have its spans under resourceSpans and scopeSpans, spelt so")
_NULL = Raw(b"null")


class _Value(Struct, rename="camel"):
    string_value: str | None = None
    int_value: int | float | str | None = None
    double_value: float | str | None = None


class _Attribute(Struct, gc=False):
    key: str | None = None
    value: Raw = _NULL


class _Described(Struct, gc=False):
    attributes: list[_Attribute] | None = None


class _Status(Struct, gc=False):
    code: int | str | None = None


class _Span(_Described, rename="camel"):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    flags: int | str | None = None
    start_time_unix_nano: int | float | str | None = None
    end_time_unix_nano: int | float | str | None = None
    status: _Status | None = None
    events: Raw = _NULL


class _Scope(Struct, gc=False):
    name: str | None = None


class _ScopeSpans(Struct, gc=False):
    scope: _Scope | None = None
    spans: list[Raw] | None = None


class _ResourceSpans(Struct, gc=False, rename="camel"):
    resource: _Described | None = None
    scope_spans: list[_ScopeSpans] | None = None
    misspelt: Raw = msgspec.field(default=Raw(), name="scope_spans")
    instrumentation_library_spans: Raw = Raw()


class _Request(Struct, rename="camel"):
    resource_spans: list[_ResourceSpans] | None = None
    batches: Raw = Raw()
    misspelt: Raw = msgspec.field(default=Raw(), name="resource_spans")


class _Claim(Struct, rename="camel"):
    resource_spans: Raw = Raw()
    misspelt: Raw = msgspec.field(default=Raw(), name="resource_spans")


_request, _span_of = msgspec.json.Decoder(_Request).decode, msgspec.json.Decoder(_Span).decode
_value_of, _events_of = msgspec.json.Decoder(_Value | None).decode, msgspec.json.Decoder(list[_Described] | None).decode
_claim = msgspec.json.Decoder(_Claim).decode
_BAD = (ValueError, OverflowError, RecursionError, msgspec.DecodeError)


def is_a_request(document: bytes) -> bool:
    if b'"event_name":' in document or b'pans"' not in document:  # The first spares reading to the end of a record.
        return False
    try:
        return _decoded(_claim, document) != _Claim()
    except _BAD:
        return False


def groups(body: bytes) -> list[Group]:
    if (comma_count := body.count(b",")) > _COMMAS:
        raise Invalid(Finding("limit", f"holds more than {_COMMAS:,} commas; send it in parts, or as protobuf"))
    found: list[Group] = []
    try:
        if comma_count > limits.REQUEST_RECORDS:
            _decoded(counting.check_request, body)
        request = _decoded(_request, body or b"{}")
        resources = request.resource_spans or ()
        if max(len(resources), sum(len(each.scope_spans or ()) for each in resources)) > limits.REQUEST_RECORDS:
            raise Invalid(TOO_MANY)
        for each in resources:
            resource = dialects.texts_of(_attributes(each.resource), _text)
            for inner in each.scope_spans or ():
                if inner.spans:
                    scope = (inner.scope and inner.scope.name) or ""
                    found.append((dialects.origin_of(scope, resource, str), inner.spans))
    except _BAD:
        raise Invalid(_NOT_A_REQUEST) from None
    # To ignore these, as unknown fields, would be to acknowledge spans and lose them.
    unread = (each for each in resources if not each.scope_spans)
    if (not found and (request.misspelt or request.batches)) or any(
        each.misspelt or each.instrumentation_library_spans for each in unread
    ):
        raise Invalid(_MISSPELT)
    return found


def span(encoded: bytes) -> Span:
    try:
        if is_large := len(encoded) > limits.SPAN_ATTRIBUTES:
            counting.check_span(encoded)
        given = _span_of(encoded)
        code = (given.status and given.status.code) or 0
        code, exception = _CODES.get(code, 0) if isinstance(code, str) and not code.isdigit() else int(code), ""
        if code == FAILED and is_large:
            counting.check_events(given.events)
        if code == FAILED and (events := _events_of(given.events)):
            exception = _text(_attributes(events[-1]).get(dialects.EXCEPTION, _NULL))
        return Span(
            (given.trace_id or "").lower(),
            (given.span_id or "").lower(),
            (given.parent_span_id or "").lower(),
            int(given.start_time_unix_nano or 0),
            int(given.end_time_unix_nano or 0),
            code,
            bool(int(given.flags or 0) & REMOTE_PARENT),
            dialects.fields_of(_attributes(given), _text),
            exception,
        )
    except _BAD:
        raise Invalid(MALFORMED) from None


def response(rejected: int, message: str) -> bytes:
    partial = {"rejectedSpans": str(rejected), "errorMessage": message}
    return msgspec.json.encode({"partialSuccess": partial} if rejected else {})


def status(code: int, message: str) -> bytes:
    return msgspec.json.encode({"code": code, "message": message})


def _decoded(decode: Callable[[bytes | bytearray], T], body: bytes) -> T:
    """JavaScript writes half a surrogate pair where a string was cut inside an emoji. That costs no request."""
    body = body.removeprefix(BOM_UTF8)
    try:
        return decode(body)
    except msgspec.DecodeError:
        mended, at = bytearray(body), 0
    for _ in range(limits.REQUEST_RECORDS):
        if not (half := _TO_HALF_A_PAIR.match(body, at)):
            break
        at = half.end()
        mended[at - 4 : at] = b"fffd"
    return decode(mended)


def _attributes(described: _Described | None) -> dict[str, Raw]:
    return {each.key or "": each.value for each in (described and described.attributes) or ()}


def _text(encoded: Raw) -> str:
    """An odd value costs its attribute, and not its span."""
    try:
        value = _value_of(encoded) or _Value()
        if value.int_value is not None:
            return str(int(value.int_value))
        return text_of(value.string_value if value.double_value is None else float(value.double_value))
    except _BAD:
        return ""
