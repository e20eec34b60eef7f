"""What a charter says of how long records are kept. Nothing is erased unless it says so."""

import calendar
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, NotRequired, TypedDict, get_args

from tallystick.contract import instants
from tallystick.contract.fields import Reference, Rule
from tallystick.contract.findings import Finding, Invalid, json_path
from tallystick.contract.vocabulary import RetentionClass

Part = Literal["confidential", "internal", "signed"]
"""The confidential fields of events; all the rest of them; and signed documents, each whole."""

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
_MONTHS = {"month": 1, "year": 12}
_PERIOD = re.compile(rf"([0-9]{{1,9}}) ?({'|'.join(_SECONDS | _MONTHS)})s?")
_LONGEST_YEARS = 200
# Every length that a number of months can have starts on one of these.
_STARTS = [instants.from_datetime(datetime(2000 + month // 12, month % 12 + 1, 1, tzinfo=UTC)) for month in range(48)]


class ClassRules(TypedDict, total=False):
    confidential: str
    internal: str
    signed: str
    minimum: str


class RetentionRules(TypedDict, total=False):
    standard: ClassRules
    write_audit: ClassRules
    security_incident: ClassRules
    legal_hold: ClassRules


class SamplingRules(TypedDict):
    keep: Annotated[float, Rule(minimum=0, maximum=1)]
    after: NotRequired[str]
    read_only_tools: NotRequired[list[Reference]]


@dataclass(frozen=True)
class Period:
    """In calendar units, in UTC: six months after 31 August is the last of February."""

    text: str
    months: int
    seconds: int

    @classmethod
    def parse(cls, text: str, *place: str) -> "Period":
        count, unit = found.groups() if (found := _PERIOD.fullmatch(text)) else ("0", "")
        period = cls(text, int(count) * _MONTHS.get(unit, 0), int(count) * _SECONDS.get(unit, 0))
        if not 0 < period.months / 12 + period.seconds / (365 * 86_400) <= _LONGEST_YEARS:
            message = f'must be a period such as "30 days" or "6 months", from a second to {_LONGEST_YEARS} years'
            raise Invalid(Finding("schema", message, json_path(place), "pattern"))
        return period

    def after(self, instant: int) -> int:
        if not self.months:
            return instant + self.seconds * instants.SECOND
        start = instants.to_datetime(instant)
        years, month = divmod(start.month - 1 + self.months, 12)
        year = min(start.year + years, 9999)
        end = start.replace(year, month + 1, min(start.day, calendar.monthrange(year, month + 1)[1]))
        return instant + (end - start) // timedelta(days=1) * 24 * instants.HOUR

    def has_passed(self, since: int, now: int) -> bool:
        return self.after(since) <= now

    def can_exceed(self, other: "Period") -> bool:
        return any(self.after(start) > other.after(start) for start in _STARTS)


@dataclass(frozen=True)
class Sampling:
    keep: float
    after: Period
    read_only_tools: frozenset[str]


class Policy:
    """Raises `Invalid`, naming the key, for a period that cannot be or that contradicts another."""

    def __init__(self, rules: RetentionRules, sampling: SamplingRules | None) -> None:
        self.periods: dict[tuple[RetentionClass, Part], Period] = {}
        self.minimums: dict[RetentionClass, Period] = {}
        for name in get_args(RetentionClass):
            stated: dict[str, str] = rules.get(name, {})  # type: ignore[assignment]
            given = {key: Period.parse(text, "retention", name, key) for key, text in stated.items()}
            for shorter, longer in (*(("minimum", part) for part in get_args(Part)), ("confidential", "internal")):
                if shorter in given and longer in given and given[shorter].can_exceed(given[longer]):
                    place = json_path(("retention", name, longer))
                    raise Invalid(Finding("schema", f"must never be shorter than `{shorter}`", place, "minimum"))
            if "minimum" in given:
                self.minimums[name] = given["minimum"]
            self.periods |= {(name, part): given[part] for part in get_args(Part) if part in given}
        self.sampling = None if sampling is None else self._sampling(sampling)

    def _sampling(self, rules: SamplingRules) -> Sampling:
        if rules["keep"] != rules["keep"]:  # TOML has `nan`, which passes every bound.
            raise Invalid(Finding("schema", "must be a number", "$.sampling.keep", "type"))
        after, minimum = Period.parse(rules.get("after", "1 hour"), "sampling", "after"), self.minimums.get("standard")
        if minimum and minimum.can_exceed(after):
            message = "must never be shorter than `retention.standard.minimum`"
            raise Invalid(Finding("schema", message, "$.sampling.after", "minimum"))
        return Sampling(rules["keep"], after, frozenset(rules.get("read_only_tools", ())))
