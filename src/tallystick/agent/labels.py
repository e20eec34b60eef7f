"""The versions and amounts that a developer gives, made fit to record, with a warning where one is not."""

import logging
import re
from functools import lru_cache
from typing import Any

logger = logging.getLogger("tallystick")

_VERSION = re.compile(r"v?([0-9]{1,9})(?:\.([0-9]{1,9}))?(?:\.([0-9]{1,9}))?")


def warn_of_hiding() -> None:
    logger.warning("A name does not look like an identifier, so its pseudonym is recorded in its place.")


@lru_cache(256)
def version(text: str) -> str:
    """MAJOR.MINOR.PATCH, which is all that the contract has room for."""
    found = _VERSION.match(text)
    if not found:
        logger.warning("A version does not start with a number, so 0.0.0 is recorded in its place.")
    return ".".join(found.groups("0")) if found else "0.0.0"


def amount(value: Any, what: str, limit: int) -> float | None:
    """A count or a cost, or None with a warning if it is not one."""
    try:
        if 0 <= (number := float(value)) <= limit:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    if value is not None:
        logger.warning("%s is not a number from 0 to %d, so it is left out of the record.", what, limit)
    return None
