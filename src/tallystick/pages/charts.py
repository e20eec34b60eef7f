"""The geometry of charts, in percent of the plot, so that the page can stretch one without stretching its text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from tallystick.contract.objectives import COST
from tallystick.evidence.objectives import Counts, amount, ratio
from tallystick.pages import words

_LABELS = 5


@dataclass(frozen=True)
class Bucket:
    since: datetime
    until: datetime
    counts: Counts

    @property
    def label(self) -> str:
        is_within_a_day = self.until - self.since < timedelta(hours=6)
        return f"{self.since:%H:%M}" if is_within_a_day else f"{self.since.day} {self.since:%b}"

    @cached_property
    def query(self) -> str:
        return f"since={words.in_a_form(self.since)}&until={words.in_a_form(self.until)}"

    @cached_property
    def period(self) -> str:
        if self.until - self.since == timedelta(days=1):
            return self.label
        return f"{self.since.day} {self.since:%b %H:%M} to {self.until.day} {self.until:%b %H:%M}"


class Part(NamedTuple):
    name: str
    amount: float
    top: float
    height: float


@dataclass(frozen=True)
class Column:
    bucket: Bucket
    left: float
    width: float
    parts: list[Part]
    is_labelled: bool


@dataclass(frozen=True)
class Bars:
    columns: list[Column]
    ticks: list[tuple[float, float]]
    """Each line of the grid: its distance from the top, and its value."""


class Point(NamedTuple):
    query: str
    title: str
    left: float
    """Where its step begins."""
    x: float
    y: float


@dataclass(frozen=True)
class Trend:
    lines: list[list[Point]]
    """A step with no value is a gap, and not a zero."""
    target: float | None
    step: float

    @property
    def path(self) -> str:
        return "".join("M" + " ".join(f"{each.x},{each.y}" for each in line) for line in self.lines)


def bars(buckets: Sequence[Bucket], names: Sequence[str]) -> Bars:
    """The named counts, stacked from the bottom."""
    stacks = [[float(amount(bucket.counts, name)) for name in names] for bucket in buckets]
    half = _round_up(max(map(sum, stacks)) / 2)
    top, width = 2 * (half if "cost" in names else math.ceil(half)), 100 / len(buckets)
    every, columns = math.ceil(len(buckets) / _LABELS), []
    for position, (bucket, stack) in enumerate(zip(buckets, stacks, strict=True)):
        parts = [
            Part(name, size, round(100 - 100 * sum(stack[: level + 1]) / top, 2), round(100 * size / top, 2))
            for level, (name, size) in enumerate(zip(names, stack, strict=True))
            if size
        ]
        columns.append(Column(bucket, round(position * width, 3), round(width, 3), parts, position % every == 2))
    return Bars(columns, [(0, top), (50, top / 2), (100, 0)])


def trend(buckets: Sequence[Bucket], sli: str, target: float | None) -> Trend:
    values: list[float | None] = [ratio(sli, bucket.counts)["value"] for bucket in buckets]
    height, step = _scale([each for each in (*values, target) if each is not None], sli), 100 / len(buckets)

    def point(position: int, value: float) -> Point:
        bucket, left = buckets[position], position * step
        title = f"{bucket.period}: {words.value(value, sli)}"
        return Point(bucket.query, title, round(left, 2), round(left + step / 2, 2), height(value))

    points = (None if each is None else point(position, each) for position, each in enumerate(values))
    lines = [list(filter(None, run)) for has_value, run in groupby(points, bool) if has_value]
    return Trend(lines, None if target is None else height(target), round(step, 2))


def _scale(values: list[float], sli: str) -> Callable[[float], float]:
    """A flat line lies at the bottom if it is zero, and otherwise at the top."""
    low, high = min(values, default=0), max(values, default=0)
    if low == high or sli == COST:
        low, high = 0, high or 1
    return lambda value: round(88 - 76 * (value - low) / (high - low), 2)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 20) if each * power >= value)
