"""Raw identifiers as text, so that order 123 and order "123" are one order."""

import enum
from typing import Any
from uuid import UUID

from tallystick.contract.findings import TallystickError
from tallystick.crypto.canonical import canonical

_LONGEST = 1024


def identifier(value: Any, what: str) -> str:
    """Anything whose text could differ from one process to the next is refused, since a retry would pay again."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, tuple | list) and value:
        text = canonical([identifier(part, what) for part in value]).decode()
    elif isinstance(value, str | UUID) or (
        isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 3000
    ):
        text = str.__str__(value) if isinstance(value, str) else str(value)
    else:
        raise TallystickError(f"{what} must be a string, an integer, a UUID, or a tuple of those")
    if not 0 < len(text) <= _LONGEST or text != text.encode(errors="replace").decode():
        raise TallystickError(f"{what} must be valid text of 1 to {_LONGEST} characters")
    return text


def raw_text(value: Any) -> str:
    """For what is only recorded, where any value will do."""
    try:
        return identifier(value, "it")
    except TallystickError:
        return spelt(value)[:_LONGEST]


def spelt(value: Any) -> str:
    try:
        return ascii(value)
    except Exception:  # Such as a database row whose session has gone.
        return f"an unprintable {type(value).__name__}"
