"""Finds the documents in a stream: JSON Lines, pretty-printed JSON, an array, or any of these end to end.

Invariants: a broken document never takes a good one with it, every byte is either white space,
punctuation of a top-level array, part of a document or reported, and memory is bounded by the limit.
Only the extent of a document is settled here. Whether it is valid JSON is for the parser.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from tallystick.contract import limits
from tallystick.contract.extent import measure_value
from tallystick.contract.findings import Finding
from tallystick.contract.jsontext import TOO_DEEP

Framed = tuple[int, bytes | Finding]
"""A document's first line, and its text or why it has none."""

T = TypeVar("T")
_MayPause = Generator[Framed, None, T]


class _Pause(bytes):
    pass


PAUSE = _Pause(b"\0")
"""Among the blocks: the stream has no more bytes for now. Among the documents: all complete ones have been yielded."""

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_SCALAR = rb"(?:%b|-?\d[\d.eE+-]*+|true|false|null)(?=\s*+[,\]])" % _STRING
_GAP = re.compile(rb"(?:[ \t\r\n]++|\xef\xbb\xbf)*+")  # A BOM, also where files were joined.
_ARRAY_OPENING = re.compile(rb"\[\s*+(?:[{\]]|%b)" % _SCALAR)
_ARRAY_SCALAR = re.compile(rb"%b|[\w.+-]++(?=\s*+[,\]])" % _SCALAR)
_FIRST_KEY = re.compile(rb'\{\s*+("\w{1,64}")')
_ONE_LINE_OBJECT = re.compile(rb'\{"[^\n]*\}[ \t\r]*+(?:\n\s*+\{|\s*+\Z)')
_TO_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|%b)*+' % _STRING)
_LONE_OPENER = re.compile(rb"[{\[]\s*\n")
_JOINT = re.compile(rb"\}[ \t\r]*+\{")
_AFTER_A_DOCUMENT = re.compile(rb"[ \t]*+(?:[\r\n{\[\xef]|\Z)")
_NEWLINE = re.compile(rb"\n")
_NEWLINE_BEFORE_BRACKET = rb'\n(?=[ \t\r]{0,%d}+[{\[\]]|[ \t\r]*+(?:\{"|\xef))'  # Up to an indentation.
_LOOKAHEAD = 4096

# The scan costs a microsecond for each bracket, so a document with many is measured by a native parser. If that finds
# an error in a small document, the scan goes on for a while, since it can tell where the next document begins.
_BRACKETS_BEFORE_PARSER = 6
_TOO_DEEP_START = b"[" * (limits.NESTING + 2)  # The scan refuses it at once.
_MAX_SCANNED_BRACKETS = 2000
_MAX_SCANNED_BYTES = 256 * limits.KIB
_FAILED_PARSE_RATIO = 8  # Bytes parsed in vain for each byte read. Nested broken documents would make it quadratic.

_NOT_A_DOCUMENT = Finding("json", "is not a JSON object")
_BROKEN = Finding("json", "is not valid JSON: it is cut short, or a quote or bracket is unmatched")
_TRAILING = Finding("json", "is not valid JSON: other text follows its closing bracket")
_UNCLOSED = Finding("json", "the array that starts here is never closed, so the file may be cut short")


def frame(blocks: Iterable[bytes], limit: int) -> Iterator[Framed]:
    return _Framer(iter(blocks), limit).documents()


def larger_than(limit: int) -> Finding:
    return Finding("limit", f"is larger than {limits.in_words(limit)}")


class _Framer:
    def __init__(self, blocks: Iterator[bytes], limit: int) -> None:
        self._blocks = blocks
        self._limit = limit
        self._too_large = larger_than(limit)
        self._buffer = bytearray()
        self._is_paused = False  # The last read ended at a `PAUSE`, which has not been passed on yet.
        self._failed_parse_bytes = 0
        self._at = 0
        self._dropped = 0  # The bytes of the stream before the buffer.
        self._unclosed: list[int] = []  # In the stream, the brackets left open by the failed scan that got furthest.
        self._scanned = 0  # And how far it got.
        self._line = 1
        self._first_keys: set[bytes] = set()
        self._array_line = 0  # Where the open top-level array began.

    def documents(self) -> Iterator[Framed]:
        while True:
            indent = yield from self._skip_gap()
            if self._at == len(self._buffer):
                break
            if not self._array_line and (not self._at or self._buffer[self._at - 1] in b"\n"):
                yield from self._whole_lines()
            line, first = self._line, self._buffer[self._at]
            if self._array_line and len(self._first_keys) < 16 and (key := _FIRST_KEY.match(self._buffer, self._at)):
                self._first_keys.add(bytes(key[1]))
            if self._array_line and first in b",]":
                self._array_line = self._array_line if first in b"," else 0
                self._at += 1
            elif not self._array_line and _ARRAY_OPENING.match(self._buffer, self._at):
                self._array_line = line
                self._at += 1
            elif self._array_line and (scalar := _ARRAY_SCALAR.match(self._buffer, self._at)):
                self._at = scalar.end()
                yield line, _NOT_A_DOCUMENT
            elif isinstance(length := (yield from self._measure()) if first in b"{[" else _NOT_A_DOCUMENT, int):
                text = bytes(memoryview(self._buffer)[self._at : self._at + length])
                self._advance(length)
                if self._array_line or _AFTER_A_DOCUMENT.match(self._buffer, self._at):
                    yield line, text
                else:
                    yield line, _TRAILING
                    yield from self._skip_line()
            else:
                yield line, length
                yield from self._recover(indent)
        if self._array_line:
            yield self._array_line, _UNCLOSED

    def _whole_lines(self) -> Iterator[Framed]:
        """The usual case, without a scan: a line that ends an object, before a line that starts one."""
        buffer, at = self._buffer, self._at
        while buffer.startswith(b"{", at) and 0 < (end := buffer.find(b"\n", at) + 1) <= at + self._limit:
            text = bytes(buffer[at:end]).rstrip()
            if not (buffer.startswith(b"{", end) and text.endswith(b"}")) or _joined(text):
                return
            yield self._line, text
            self._at = at = end
            self._line += 1

    def _measure(self) -> _MayPause[int | Finding]:
        """The length of the object or array that starts here."""
        here = self._dropped + self._at
        inside, length = [], 0
        if here in self._unclosed:  # Or what is inside a broken document would be scanned again for each level.
            inside, length = self._unclosed[self._unclosed.index(here) :], self._scanned - here
        length, fault = yield from self._scan(inside, length)
        if fault and here + length >= self._scanned:
            self._unclosed, self._scanned = inside, here + length
        return fault or length

    def _scan(self, inside: list[int], length: int) -> _MayPause[tuple[int, Finding | None]]:
        """Goes on from `length`, with these brackets open. Returns the length up to the last sound bracket."""
        bracket_count, is_large, parse_error = 0, False, None
        while True:
            may_parse = self._failed_parse_bytes <= _FAILED_PARSE_RATIO * (self._dropped + len(self._buffer))
            is_long = bracket_count >= _BRACKETS_BEFORE_PARSER and not self._buffer.startswith(
                _TOO_DEEP_START, self._at
            )
            if (is_large or is_long) and may_parse and not parse_error:
                parsed_length, parse_error = yield from self._parse_extent()
                if not parse_error:
                    return parsed_length, None
                self._failed_parse_bytes += parsed_length
                is_large |= parsed_length > _MAX_SCANNED_BYTES and parse_error is not TOO_DEEP
            if parse_error and (is_large or bracket_count > _MAX_SCANNED_BRACKETS):
                return length, parse_error
            buffer, start, end = self._buffer, self._at + length, self._at + self._limit
            at = _TO_BRACKET.match(buffer, start, end).end()  # type: ignore[union-attr]
            if at == end:
                return length, self._too_large
            if at == len(buffer) or buffer[at] in b'"':
                if buffer.find(b"\n", at, end) >= 0:
                    return length, _BROKEN
                held = len(buffer) - self._at
                if held > self._limit:
                    return length, self._too_large
                is_large = held > _MAX_SCANNED_BYTES
                if not (is_large and may_parse) and not (yield from self._read(min(held, self._limit + 1 - held))):
                    return length, _BROKEN
                continue
            if buffer[at] in b"}]":
                inside.pop()
                if not inside:
                    return at + 1 - self._at, None
            elif inside and buffer[inside[-1] - self._dropped] in b"{" and not buffer[start:at].rstrip().endswith(b":"):
                return length, _BROKEN  # A value with no key: this is the next document.
            elif len(inside) > limits.NESTING:
                return length, TOO_DEEP
            elif inside and buffer[start - 1] in b"}]" and buffer[start:at].isspace():
                return length, _BROKEN  # Two values with no comma: likewise.
            else:
                inside.append(self._dropped + at)
            length, bracket_count = at + 1 - self._at, bracket_count + 1

    def _parse_extent(self) -> _MayPause[tuple[int, Finding | None]]:
        """Return the length of the document that starts here, or the length that was examined and the error."""
        while True:
            status, length = measure_value(memoryview(self._buffer)[self._at : self._at + self._limit])
            if status == "complete":
                return length, None
            if status == "too_deep":
                return length, TOO_DEEP
            if status == "malformed":
                return length, Finding("json", f"is not valid JSON: it is malformed near its byte {length:,}")
            if length == self._limit:
                return length, self._too_large
            if not (yield from self._read(min(length, self._limit - length))):
                return length, _BROKEN

    def _recover(self, indent: int) -> _MayPause[None]:
        """Goes on at the next line, or after a pretty-printed document at the next one that is no deeper.

        In an array, also at the next object that begins with the same key as an earlier element.
        """
        pretty = bool(_LONE_OPENER.match(self._buffer, self._at))
        began_on, keys = self._line, b"|".join(map(re.escape, self._first_keys))
        newline = _NEWLINE_BEFORE_BRACKET % indent if pretty else _NEWLINE.pattern
        stop = re.compile(newline + (rb"|,(?=\s*+\{\s*+(?:%b))" % keys if self._array_line and keys else b""))
        while not (yield from self._skip_line(stop)):
            if self._array_line == began_on and not pretty:
                self._array_line = 0
            here = (yield from self._skip_gap()) if pretty else 0
            first = self._buffer[self._at : self._at + 1]
            if not pretty or not first or _ONE_LINE_OBJECT.match(self._buffer, self._at):
                return
            if (first in b"{[" and here <= indent) or (first == b"]" and here < indent):
                return

    def _skip_gap(self) -> _MayPause[int]:
        """Moves to the next token, with some text in view behind it, and returns its indentation."""
        indent = 0
        while True:
            end = _GAP.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            newline = self._buffer.rfind(b"\n", self._at, end)
            indent = indent + end - self._at if newline < 0 else end - newline - 1
            self._advance(end - self._at)
            may_hold_document = self._is_paused and self._buffer.find(b"}", self._at) >= 0
            if len(self._buffer) - self._at >= _LOOKAHEAD or may_hold_document:
                return indent
            if not (yield from self._read(_LOOKAHEAD)):
                return indent

    def _skip_line(self, stop: re.Pattern[bytes] = _NEWLINE) -> _MayPause[bool]:
        """Moves to the next line, or only as far as a comma that `stop` finds first. True if it found one."""
        while True:
            if found := stop.search(self._buffer, self._at):
                is_comma = found[0] == b","
                self._advance(found.end() - is_comma - self._at)
                return is_comma
            self._advance(max(0, len(self._buffer) - _LOOKAHEAD - self._at))
            if not (yield from self._read(1)):
                self._advance(len(self._buffer) - self._at)
                return False

    def _advance(self, length: int) -> None:
        self._line += self._buffer.count(b"\n", self._at, self._at + length)
        self._at += length

    def _read(self, byte_count: int) -> _MayPause[bool]:
        """Adds at least `byte_count` bytes, or as many as come before a pause or the end. False at the end."""
        if self._is_paused:
            yield self._line, PAUSE
        del self._buffer[: self._at]  # In place, so that a large document is held only once.
        self._dropped, self._at, self._is_paused = self._dropped + self._at, 0, False
        initial_length = len(self._buffer)
        for block in self._blocks:
            if block is PAUSE:
                self._is_paused = True
                return True
            self._buffer += block
            if len(self._buffer) >= initial_length + byte_count:
                break
        return len(self._buffer) > initial_length


def _joined(line: bytes) -> bool:
    """Whether a line may hold two documents, as when a file with no last newline is joined to another."""
    return not line.isascii() or _JOINT.search(line) is not None
