"""What the pages ask of the monitor. Each function runs in its process, and sees one state of it."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple, TypedDict

from tallystick.evidence.alerts import Alert
from tallystick.evidence.objectives import Counts
from tallystick.log.tenancy import Tenant
from tallystick.monitor.monitor import Monitor, Page
from tallystick.pages.charts import Bucket
from tallystick.pages.levels import Level, levels

PAGE_RUNS = 50
ALL = "all"
_LISTED = 5


class Window(NamedTuple):
    words: str
    step: timedelta
    steps: int

    def edges(self, now: datetime) -> list[datetime]:
        """On whole steps, with the present in the last."""
        end = now + self.step - (now - datetime.fromtimestamp(0, UTC)) % self.step
        return [end - self.step * back for back in range(self.steps, -1, -1)]


WINDOWS = {
    "1h": Window("hour", timedelta(minutes=2), 30),
    "24h": Window("24 hours", timedelta(hours=1), 24),
    "7d": Window("7 days", timedelta(hours=6), 28),
    "30d": Window("30 days", timedelta(days=1), 30),
    "1y": Window("year", timedelta(days=14), 26),
}
_BY_DEFAULT = ("1h", "24h", "7d", "30d")


class Scope(TypedDict):
    workflow: str | None
    tenant: Tenant | None
    only: str | None


@dataclass(frozen=True)
class Reading:
    """How far the monitor has got, and what it has seen."""

    complete: bool
    has_failed: bool
    workflows: list[str]
    is_empty: bool


@dataclass(frozen=True)
class Survey:
    reading: Reading
    window: str
    charted: Window
    since: datetime | None
    until: datetime | None
    counts: Counts
    levels: list[Level]
    buckets: dict[str | None, list[Bucket]]
    """Under None those of all the runs, and then those of each workflow that has a row of its own."""
    by_workflow: dict[str, Counts]
    ever: Counts
    """What is still open does not close by growing older than the window."""
    unresolved: list[str]
    latest: list[str]
    alerts: list[Alert]


@dataclass(frozen=True)
class Listing:
    reading: Reading
    page: Page
    counts: Counts


def survey(monitor: Monitor, scope: Scope, window: str | None) -> Survey:
    now = datetime.now(UTC)

    def shortest(names: tuple[str, ...]) -> str:
        """That holds every run, if any does."""
        holding = (name for name in names if not monitor.counts(until=WINDOWS[name].edges(now)[0], **scope).get("runs"))
        return next(holding, names[-1])

    if window is None:
        window = shortest(_BY_DEFAULT)
        if not monitor.runs("runs", since=WINDOWS[window].edges(now)[0], limit=1, **scope).run_ids:
            window = ALL
    charted = WINDOWS[shortest(tuple(WINDOWS)) if window == ALL else window]
    edges, reading = charted.edges(now), _reading(monitor, scope)
    since, until = (None, None) if window == ALL else (edges[0], edges[-1])
    named = [name for name in reading.workflows if scope["workflow"] in (None, name)]

    def counts(start: datetime | None, end: datetime | None, workflow: str | None = None) -> Counts:
        workflow = workflow or scope["workflow"]
        return monitor.counts(since=start, until=end, workflow=workflow, tenant=scope["tenant"], only=scope["only"])

    total = counts(since, until)
    rows = list(levels(total, monitor.sli(since=since, until=until, **scope)["objectives"]))
    return Survey(
        reading,
        window,
        charted,
        since,
        until,
        total,
        rows,
        {
            name: [Bucket(start, end, counts(start, end, name)) for start, end in pairwise(edges)]
            for name in {row.workflow for row in rows}
        },
        {name: counts(since, until, name) for name in named},
        monitor.counts(**scope),
        monitor.runs("unresolved_effects", limit=_LISTED, **scope).run_ids,
        monitor.runs("runs", since=since, until=until, limit=_LISTED, **scope).run_ids,
        [] if scope["only"] else monitor.alerts().firing,  # They are over all tenants.
    )


def listing(
    monitor: Monitor, scope: Scope, figure: str, since: datetime | None, until: datetime | None, after: str | None
) -> Listing:
    page = monitor.runs(figure, since=since, until=until, after=after, limit=PAGE_RUNS, **scope)
    return Listing(_reading(monitor, scope), page, monitor.counts(since=since, until=until, **scope))


def may_have_runs(monitor: Monitor, scope: Scope) -> bool:
    return not monitor.complete or bool(monitor.counts(**scope).get("runs"))


def _reading(monitor: Monitor, scope: Scope) -> Reading:
    is_empty = monitor.complete and not monitor.runs("runs", only=scope["only"], limit=1).run_ids
    return Reading(monitor.complete, monitor.has_failed, monitor.workflows(only=scope["only"]), is_empty)
