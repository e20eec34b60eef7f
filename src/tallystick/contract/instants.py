"""Times as whole nanoseconds since 1970 UTC, so that they compare as instants and never as text."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

MILLISECOND = 10**6
SECOND = 10**9
HOUR = 3600 * SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_DAY = _EPOCH.toordinal()
_DAYS_IN_400_YEARS = 146_097


def parse(text: str) -> int:
    """The instant of an RFC 3339 time that a schema has accepted.

    `datetime` would drop nanoseconds, and refuses the leap second and year 0 that RFC 3339 allows.
    """
    zone = len(text) - (1 if text[-1] in "Zz" else 6)
    return _minute(text[:16], text[zone:]) + int(text[17:19] + text[20:zone][:9].ljust(9, "0"))


@lru_cache(maxsize=1024)
def _minute(text: str, offset: str) -> int:
    cycles, year = divmod(int(text[:4]), 400)
    day = date(400 + year, int(text[5:7]), int(text[8:10])).toordinal() + (cycles - 1) * _DAYS_IN_400_YEARS
    minutes = (day - _EPOCH_DAY) * 1440 + int(text[11:13]) * 60 + int(text[14:16])
    if len(offset) > 1:
        minutes -= int(offset[0] + "1") * (int(offset[1:3]) * 60 + int(offset[4:6]))
    return minutes * 60 * SECOND


def from_datetime(moment: datetime) -> int:
    """A time without a zone is taken as UTC."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1) * 1000


_EARLIEST, _LATEST = (from_datetime(edge.replace(tzinfo=UTC)) for edge in (datetime.min, datetime.max))  # noqa: DTZ901


def moment(text: str, now: datetime) -> datetime:
    """An ISO 8601 date or time, or an age such as 24h. Raises `ValueError`."""
    try:
        if ago := re.fullmatch(r"(\d+)([mhdw])", text):
            unit = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}[ago[2]]
            return now - timedelta(**{unit: int(ago[1])})
        return datetime.fromisoformat(text.upper())
    except (ValueError, OverflowError):
        raise ValueError("give a date or time such as 2027-01-31T09:00Z, or an age such as 24h") from None


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=min(max(instant, _EARLIEST), _LATEST) // 1000)


def to_text(instant: int) -> str:
    """To the millisecond."""
    minutes, milliseconds = divmod(instant // MILLISECOND, 60_000)
    return f"{_minute_text(minutes)}:{milliseconds // 1000:02}.{milliseconds % 1000:03}Z"


def to_words(instant: int) -> str:
    """To the second, for people."""
    return to_text(instant)[:19].replace("T", " ") + " UTC"


@lru_cache(maxsize=1024)
def _minute_text(minutes: int) -> str:
    return to_datetime(minutes * 60 * SECOND).isoformat()[:16]
