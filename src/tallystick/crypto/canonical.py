"""RFC 8785 canonical JSON.

A sorting encoder already gives the canonical bytes for strings, literals and structure. It differs on
some numbers, and on the order of keys outside the BMP. Those two cases are detected, never assumed away.
"""

import hashlib
import math
import re
from typing import Any

import msgspec
import rfc8785

from tallystick.contract.findings import Finding, Invalid
from tallystick.contract.jsontext import TOO_DEEP
from tallystick.contract.schema import NOT_JSON

_EXACT = 2**53
_OUTSIDE_BMP = re.compile(rb"[\xf0-\xf4]")
_INEXACT = Finding("number", "holds a number that a 64-bit float cannot carry, so it cannot be signed")
_sorted = msgspec.json.Encoder(order="sorted").encode


def canonical(value: Any, *, is_known_plain: bool = False) -> bytes:
    """Raises `Invalid` for what RFC 8785 cannot express.

    Where a closed schema has vouched for the value, `is_plain` of the members that can hold a number spares the walk.
    """
    try:
        if is_known_plain or is_plain([value]):
            text = _sorted(value)
            if text.isascii() or not _OUTSIDE_BMP.search(text):
                return text
        return msgspec.json.encode(_respelt(value))
    except RecursionError:
        finding = TOO_DEEP
    except (TypeError, UnicodeError):
        finding = NOT_JSON
    raise Invalid(finding)


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def is_plain(values: Any) -> bool:
    """Whether all values are of JSON's exact types, with numbers that both spell alike."""
    for value in values:
        kind = type(value)
        if kind is str or value is None:
            continue
        if kind is dict:
            plain = is_plain(value.values())
        elif kind is int:
            plain = -_EXACT < value < _EXACT
        elif kind is list:
            plain = is_plain(value)
        elif kind is float:  # In this range both write the shortest digits, with no exponent.
            plain = 1e-4 <= abs(value) < _EXACT and not value.is_integer()
        else:
            plain = kind is bool
        if not plain:
            return False
    return True


def _respelt(value: Any) -> Any:
    """A copy with keys in UTF-16 order and numbers as ECMAScript writes them."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: str.encode(name, "utf-16-be"))
        return {str.__str__(name): _respelt(value[name]) for name in names}
    if isinstance(value, list | tuple):
        return [_respelt(item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return msgspec.Raw(_number(value))
    raise TypeError


def _number(value: float) -> bytes:
    if abs(value) < _EXACT and value == int(value):
        return b"%d" % value
    if type(value) is float and (1e-4 <= abs(value) < _EXACT or abs(value) < 1e-9 or 1e21 <= abs(value) < math.inf):
        return repr(value).encode()  # In these ranges Python and ECMAScript write the same digits and exponent.
    try:
        text = rfc8785.dumps(float(value))
    except (OverflowError, rfc8785.FloatDomainError):
        raise Invalid(_INEXACT) from None
    # 1e16 is written 10000000000000000 and read back as an integer, which must canonicalise again.
    # Any other integer that rounds to the same float is refused, or one signature would cover both.
    if isinstance(value, int) and text != b"%d" % value:
        raise Invalid(_INEXACT)
    return text
