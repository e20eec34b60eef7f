"""OTLP in protobuf.

The generated classes would build every prompt, event and link as objects, in up to a hundred times the memory of the
bytes. These messages have the same wire format, but leave a value as bytes until the allowlist asks for it.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tallystick.contract import limits
from tallystick.contract.findings import Finding, Invalid
from tallystick.otel import dialects
from tallystick.otel.span import (
    FAILED,
    MALFORMED,
    REMOTE_PARENT,
    TOO_LARGE,
    TOO_MANY,
    TOO_MANY_ATTRIBUTES,
    Group,
    Span,
    text_of,
)

_NOT_A_REQUEST = Finding("otlp", "is not an OTLP trace request in protobuf, or is cut short")
_RETIRED = 1000
_UNCOUNTED_BYTES = 4 * limits.MIB  # Up to this size, a count in Python costs more than the library's decoding.
_WIDTHS = {1: 8, 5: 4}  # By wire type.

_MESSAGES = {
    "Value": {"text": (1, "bytes"), "whole": (3, "int64"), "real": (4, "double")},
    "KeyValue": {"key": (1, "string"), "value": (2, "bytes")},
    "Resource": {"entries": (1, "list")},
    "ResourceMap": {"attributes": (1, "map")},
    "Scope": {"name": (1, "bytes")},
    "Event": {"entries": (3, "list")},
    "EventMap": {"attributes": (3, "map")},
    "SpanStatus": {"code": (3, "int32")},
    "Span": {
        "trace_id": (1, "bytes"),
        "span_id": (2, "bytes"),
        "parent_span_id": (4, "bytes"),
        "start": (7, "fixed64"),
        "end": (8, "fixed64"),
        "entries": (9, "list"),
        "last_event": (11, "bytes"),
        "status": (15, "SpanStatus"),
        "flags": (16, "fixed32"),
    },
    "SpanMap": {"attributes": (9, "map")},
    "PartialSuccess": {"rejected_spans": (1, "int64"), "error_message": (2, "string")},
    "Response": {"partial_success": (1, "PartialSuccess")},
    "Status": {"code": (1, "int32"), "message": (2, "string")},
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="otlp.proto")
    field = descriptor_pb2.FieldDescriptorProto
    for name, members in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for member, (number, kind) in members.items():
            added = message.field.add(name=member, number=number, label=field.LABEL_OPTIONAL)
            if kind == "map":  # A list of KeyValue is a map on the wire.
                entry = message.nested_type.add(name="AttributesEntry", options={"map_entry": True})
                entry.field.add(name="key", number=1, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL)
                entry.field.add(name="value", number=2, type=field.TYPE_BYTES, label=field.LABEL_OPTIONAL)
                added.label, added.type_name = field.LABEL_REPEATED, entry.name
            elif kind == "list":
                added.label, added.type = field.LABEL_REPEATED, field.TYPE_BYTES
            elif kind in _MESSAGES:
                added.type_name = kind
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()
_Span, _Value, _KeyValue = _CLASSES["Span"], _CLASSES["Value"], _CLASSES["KeyValue"]


def groups(body: bytes) -> list[Group]:
    parts, found = _Parts(), []
    try:
        for resource_spans in parts.of(memoryview(body))[1]:
            inside = parts.of(resource_spans)
            resource = dialects.texts_of(_attributes_of("Resource", _joined(inside[1])), _text)
            if inside[_RETIRED] and not inside[2]:  # To skip them would be to acknowledge spans and lose them.
                raise Invalid(Finding("otlp", "is in a version of OTLP from before 0.15"))
            for scope_spans in map(parts.of, inside[2]):
                scope = _CLASSES["Scope"].FromString(_joined(scope_spans[1])).name.decode(errors="replace")
                found.append((dialects.origin_of(scope, resource, str), scope_spans[2]))
    except (IndexError, DecodeError, UnicodeError):
        raise Invalid(_NOT_A_REQUEST) from None
    return found


def span(encoded: bytes) -> Span:
    try:
        _require_attribute_count("Span", encoded)
        given = _Span.FromString(encoded)
        code, exception = given.status.code, ""
        if code == FAILED:
            exception = _text(_attributes_of("Event", given.last_event).get(dialects.EXCEPTION, b""))
        ids = given.trace_id.hex(), given.span_id.hex(), given.parent_span_id.hex()
        fields = dialects.fields_of(_attributes("SpanMap", encoded, given.entries), _text)
        return Span(*ids, given.start, given.end, code, bool(given.flags & REMOTE_PARENT), fields, exception)
    except (IndexError, DecodeError, UnicodeError):
        raise Invalid(MALFORMED) from None


def response(rejected: int, message: str) -> bytes:
    partial = {"rejected_spans": rejected, "error_message": message} if rejected else None
    encoded: bytes = _CLASSES["Response"](partial_success=partial).SerializeToString()
    return encoded


def status(code: int, message: str) -> bytes:
    encoded: bytes = _CLASSES["Status"](code=code, message=message).SerializeToString()
    return encoded


class _Parts:
    """Cuts up the three levels above a span, and stops at a count. The library cannot be told to."""

    def __init__(self) -> None:
        self._left = limits.REQUEST_RECORDS * 7  # A span may have a resource and a scope to itself.

    def of(
        self, message: memoryview, numbers: tuple[int, ...] = (1, 2), too_many: Finding = TOO_MANY
    ) -> dict[int, list[memoryview]]:
        """The values of the fields with these `numbers`. `too_many` is raised for one that is repeated too often."""
        found: dict[int, list[memoryview]] = {number: [] for number in (*numbers, _RETIRED)}
        at = 0
        while at < len(message):
            tag, at = _varint(message, at)
            number, wire_type = divmod(tag, 8)
            if number and wire_type == 2:
                length, at = _varint(message, at)
                (values := found.get(number, [])).append(message[at : at + length])
                if len(values) > limits.REQUEST_RECORDS:
                    raise Invalid(too_many)
                at += length
            elif number and number not in numbers and wire_type in (0, *_WIDTHS):
                at = at + _WIDTHS[wire_type] if wire_type else _varint(message, at)[1]
            else:
                raise DecodeError
            if at > len(message):
                raise DecodeError
            self._left -= 1
            if self._left < 0:
                raise Invalid(TOO_MANY)
        return found


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = message[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError


def _joined(parts: list[memoryview]) -> bytes:
    """A message may come in parts, which protobuf merges."""
    if sum(map(len, parts)) > limits.SPAN_BYTES:
        raise Invalid(TOO_LARGE)
    return b"".join(parts)


def _require_attribute_count(kind: str, encoded: bytes) -> None:
    """Count a large message's attributes before the library builds them all, at 16 times the size of empty ones."""
    if len(encoded) > _UNCOUNTED_BYTES:
        _Parts().of(memoryview(encoded), (_MESSAGES[kind]["entries"][0],), TOO_MANY_ATTRIBUTES)


def _attributes_of(kind: str, encoded: bytes) -> Mapping[str, bytes]:
    _require_attribute_count(kind, encoded)
    return _attributes(f"{kind}Map", encoded, _CLASSES[kind].FromString(encoded).entries)


def _attributes(kind: str, encoded: bytes, entries: list[bytes]) -> Mapping[str, bytes]:
    """A map is quick, but the library leaves out of it an entry with an unknown field, which OTLP says to ignore."""
    if (count := len(entries)) > limits.SPAN_ATTRIBUTES:
        raise Invalid(TOO_MANY_ATTRIBUTES)
    mapped: Mapping[str, bytes] = _CLASSES[kind].FromString(encoded).attributes
    if len(mapped) == count:
        return mapped
    last_occurrences = reversed(dict.fromkeys(reversed(entries)))
    return {each.key: each.value for each in map(_KeyValue.FromString, last_occurrences)}


class _Texts(dict[bytes, str]):
    """Most values are those of the span before."""

    def __missing__(self, encoded: bytes) -> str:
        value = _Value.FromString(encoded)
        if given := value.text:
            text = text_of(given.decode(errors="replace"))
        else:
            text = text_of(next((number for _, number in value.ListFields()), None))
        if len(self) >= 8192:
            self.clear()
        if len(encoded) < 256:
            self[encoded] = text
        return text


_text = _Texts().__getitem__
