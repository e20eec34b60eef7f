"""A span as the projection sees it, whatever encoding it came in."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tallystick.contract import limits
from tallystick.contract.findings import Finding

REMOTE_PARENT = 0x200
FAILED = 2

MALFORMED = Finding("otlp", "is not an OTLP span")
TOO_LARGE = Finding("limit", f"is a span of more than {limits.in_words(limits.SPAN_BYTES)}")
TOO_MANY = Finding("limit", f"holds more than {limits.REQUEST_RECORDS:,} spans, or as many other parts")
TOO_MANY_ATTRIBUTES = Finding("limit", f"has more than {limits.SPAN_ATTRIBUTES:,} attributes in one place")

_LONGEST = 1024


class Origin(Struct, frozen=True, cache_hash=True, gc=False):
    """What is read of a span's instrumentation scope and resource."""

    scope: str
    service: str
    version: str
    tenant: str


class Span(Struct, gc=False):
    """It holds no attribute that `dialects` does not list, and neither a name nor a message."""

    trace_id: str
    span_id: str
    parent_span_id: str
    start: int
    end: int
    status: int
    has_remote_parent: bool
    fields: Mapping[str, str]
    exception: str
    """The type of the last exception, if the span failed."""


Group = tuple[Origin, list[Any]]
"""Spans that are still encoded."""


def text_of(value: object) -> str:
    """An attribute's value. It is empty for anything but a string or a number."""
    if isinstance(value, str):
        return str.encode(value[:_LONGEST], errors="replace").decode()
    return repr(value) if type(value) in (int, float) else ""
