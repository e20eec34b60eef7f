"""Counts the parts of OTLP in JSON, and stops at a limit. A decoder would build them all before any was counted."""

from collections import Counter
from contextvars import ContextVar
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from tallystick.contract import limits
from tallystick.contract.findings import Finding, Invalid
from tallystick.otel.span import TOO_MANY, TOO_MANY_ATTRIBUTES

_counts: ContextVar[Counter[type]] = ContextVar("tallystick part counts")


class _Part(Struct, gc=False, rename="camel"):
    """Each subclass has its own count."""

    limit: ClassVar[int] = limits.REQUEST_RECORDS
    finding: ClassVar[Finding] = TOO_MANY

    def __post_init__(self) -> None:
        counts, kind = _counts.get(), type(self)
        counts[kind] += 1
        if counts[kind] > self.limit:
            raise Invalid(self.finding)


class _SpanAttribute(_Part):
    limit: ClassVar[int] = limits.SPAN_ATTRIBUTES
    finding: ClassVar[Finding] = TOO_MANY_ATTRIBUTES


class _Attribute(_Part):
    limit: ClassVar[int] = limits.JSON_ATTRIBUTES
    finding: ClassVar[Finding] = Finding("limit", f"has more than {limit:,} attributes of resources or events")


class _Span(_Part):
    pass


class _SpanAttributes(Struct):
    attributes: list[_SpanAttribute] | None = None


class _ResourceOrEvent(_Part):
    attributes: list[_Attribute] | None = None


class _ScopeSpans(_Part):
    spans: list[_Span] | None = None


class _ResourceSpans(_Part):
    resource: _ResourceOrEvent | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _Request(_Part):
    resource_spans: list[_ResourceSpans] | None = None


def check_request(body: bytes | bytearray) -> None:
    """Raise `Invalid` if `body` has too many resources, scopes, spans or resource attributes."""
    _count_parts(body, _Request)


def check_span(encoded: bytes) -> None:
    """Raise `Invalid` if the span has too many attributes."""
    _count_parts(encoded, _SpanAttributes)


def check_events(encoded: msgspec.Raw) -> None:
    """Raise `Invalid` if a span's array of events has too many events or attributes."""
    _count_parts(encoded, list[_ResourceOrEvent] | None)


def _count_parts(text: bytes | bytearray | msgspec.Raw, schema: Any) -> None:
    _counts.set(Counter())
    msgspec.json.decode(text, type=schema)
