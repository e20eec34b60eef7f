"""Finds where a JSON value ends, at the speed of a native parser and without building the value."""

import re
from typing import Literal, NamedTuple

import msgspec

_skip_value = msgspec.json.Decoder(msgspec.Raw).decode
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)\Z")


class Extent(NamedTuple):
    status: Literal["complete", "truncated", "malformed", "too_deep"]
    length: int
    """Of the value if it is complete, and otherwise of the text that was examined."""


def measure_value(text: memoryview) -> Extent:
    """Return the extent of the object or array that `text` starts with. Other text may follow it."""
    try:
        return Extent("complete", len(_skip_value(text)))
    except RecursionError:
        return Extent("too_deep", len(text))
    except msgspec.DecodeError as error:
        reason = str(error)
    offset = int(found[1]) if (found := _BYTE_OFFSET.search(reason)) else len(text)
    if "trailing characters" in reason:
        return Extent("complete", len(_skip_value(text[: offset - 1])))
    if "surrogate" in reason or "hex escape" in reason:  # Half a surrogate pair is for the parser to judge.
        return _measure_without_unicode_escapes(text, offset)
    return Extent("truncated" if offset >= len(text) else "malformed", offset)


def _measure_without_unicode_escapes(text: memoryview, length: int) -> Extent:
    """Copy a growing prefix of `text`, so that the cost follows the value's length and not the text's."""
    while True:
        length *= 4
        extent = measure_value(memoryview(bytes(text[:length]).replace(b"\\u", b"\\t")))
        if extent.status != "truncated" or length >= len(text):
            return extent
