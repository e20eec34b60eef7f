"""The one object that a long-lived process keeps over a log."""

import heapq
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from hashlib import blake2b
from itertools import groupby, islice

from tallystick.contract import instants
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.objectives import Objective
from tallystick.environment import require_extra
from tallystick.evidence import alerts, sli
from tallystick.evidence.alerts import Alert, Spending
from tallystick.evidence.objectives import Counts, standing
from tallystick.log.api import Log
from tallystick.log.names import as_uuid
from tallystick.log.tenancy import Tenant
from tallystick.monitor.follower import Follower
from tallystick.monitor.tallies import EARLIEST, LATEST, Clock, Selection, Tallies
from tallystick.monitor.timeline import Key, add

STEP_RUNS = 250
PAGE_RUNS = 1000
_MARKED_RUNS = 100
_NAMED_RUNS = 10

FAILING = Alert(
    "monitor_failing", "page", "the log cannot be read, so other alerts may be missed; try `tallystick audit`"
)


@dataclass(frozen=True, slots=True)
class Page:
    run_ids: list[str]
    next: str | None
    """What to pass as `after` for the following page, if there is one."""
    complete: bool


@dataclass(frozen=True, slots=True)
class Alerts:
    firing: list[Alert]
    complete: bool
    """Until it is, an alert that is absent cannot be taken as resolved."""


@dataclass
class _State:
    tallies: Tallies = field(default_factory=Tallies)
    charter: Charter = field(default_factory=Charter)
    unread_until: int | None = LATEST[0]
    is_behind: bool = False
    has_failed: bool = False
    refreshed_at: int = 0


class Monitor:
    """Figures and alerts as of the last `refresh`, which is the only method that reads the log.

    `only` is for a reader who is bound to a tenant, as in `Log.runs`. Threads may share one.
    Every argument and result can be pickled.
    """

    def __init__(self, log: Log) -> None:
        self._log, self._state = log, _State()
        self._follower: Follower | None = None
        self._refreshing = threading.Lock()
        self._lock = threading.RLock()  # Over the state. It is not held while runs are read and judged.

    def refresh(self, limit: int = STEP_RUNS) -> bool:
        """One step: up to `limit` runs that have changed, and as many not read yet, newest first.

        True once nothing is left to do.
        """
        if limit < 1:
            raise TallystickError("a refresh must be allowed at least one run")
        with self._refreshing:
            try:
                self._step(limit)
            except Exception:
                self._state.has_failed = True
                raise
            return self.complete

    @property
    def complete(self) -> bool:
        return self._covers(EARLIEST)

    @property
    def has_failed(self) -> bool:
        """The last refresh raised."""
        return self._state.has_failed

    def sli(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        workflow: str | None = None,
        tenant: str | Tenant | None = None,
        only: str | None = None,
    ) -> Json:
        """What `Log.sli` gives, less `by_operation`, and whether it is `complete` for this window."""
        selection = self._selection(since, until, workflow, tenant, only)
        with self._lock:
            tallies, total = self._state.tallies, self._state.tallies.counts(selection)
            objectives = [
                standing(each, tallies.counts(selection._replace(judged_as=each.workflow)) if each.workflow else total)
                for each in self._state.charter.objectives(workflow)
            ]
            return sli.figures(total) | {"objectives": objectives, "complete": self._covers(selection.low)}

    def counts(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        workflow: str | None = None,
        tenant: str | Tenant | None = None,
        only: str | None = None,
    ) -> Counts:
        """The sum of `sli.counts_of` and `count_open_effects` over the runs, so far as they have been read."""
        selection = self._selection(since, until, workflow, tenant, only)
        with self._lock:
            return self._state.tallies.counts(selection)

    def workflows(self, *, only: str | None = None) -> list[str]:
        """Those that have a run, in order."""
        selection = self._selection(None, None, None, None, only)
        with self._lock:
            tallies = self._state.tallies
            return sorted(w for w in tallies.workflows if any(tallies.latest("runs", selection._replace(workflow=w))))

    def runs(
        self,
        figure: str,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        workflow: str | None = None,
        tenant: str | Tenant | None = None,
        only: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page:
        """The runs behind a figure, as `sli.behind` picks them, newest first."""
        name, selection = sli.count_behind(figure), self._selection(since, until, workflow, tenant, only)
        if not 1 <= limit <= PAGE_RUNS:
            raise TallystickError(f"a page has from 1 to {PAGE_RUNS} runs")
        if after is not None:
            if not (cursor := re.fullmatch(r"(-?[0-9]{1,19})\.([0-9a-f]{32})", after)):
                raise TallystickError("`after` must be the `next` of an earlier page")
            selection = selection._replace(high=min(selection.high, (int(cursor[1]), bytes.fromhex(cursor[2]))))
        with self._lock:
            keys = [key for key, _ in islice(self._state.tallies.latest(name, selection), limit + 1)]
            following = f"{keys[-2][0]}.{keys[-2][1].hex()}" if len(keys) > limit else None
            return Page([as_uuid(run) for _, run in keys[:limit]], following, self._covers(selection.low))

    def alerts(self) -> Alerts:
        """Over all tenants. Burn rates wait until the whole log has been read, since a part of it could mislead."""
        now = time.time_ns()
        with self._lock:
            firing = [*self._offence_alerts(now), *self._build_open_effect_alerts()]
            if self._state.unread_until is None:
                for objective in self._state.charter.objectives():
                    firing += alerts.burning(objective, partial(self._spending, objective, now))
            if self._state.has_failed:
                firing.append(FAILING)
            return Alerts(firing, self.complete)

    def metrics(self) -> str:
        """Prometheus's text format, over all tenants. A figure is left out until the whole log has been read."""
        require_extra("collector", "Prometheus's format", "prometheus_client")
        from tallystick.monitor.metrics import Scrape, exposition, other_label

        now = time.time_ns()
        with self._lock:
            state, objectives = self._state, self._state.charter.objectives()
            scrape = Scrape(self.complete, state.refreshed_at / instants.SECOND, objectives, self.alerts().firing)
            other = other_label(state.charter)
            for workflow, counts in self._by_workflow(_recently("noticed", now, alerts.OFFENCE_WINDOW)):
                scrape.offences[workflow or other] = {name: alerts.offences(name, counts) for name in alerts.OFFENCES}
            total_counts = state.tallies.summed(Selection())
            for name, alert in alerts.OPEN_EFFECT_ALERTS.items():
                # A zero from a partial reading would resolve the alert in Prometheus.
                if (run_count := total_counts.get(alert.run_count_key, 0)) or self.complete:
                    scrape.open_effect_runs[name] = run_count
            if state.unread_until is None:
                scrape.figures = {name or other: sli.figures(each) for name, each in self._by_workflow(Selection())}
                scrape.unresolved = state.tallies.unresolved
                scrape.spending = {
                    (each, window): self._spending(each, now, window)
                    for each in objectives
                    for window in alerts.WINDOWS
                }
        return exposition(scrape)

    def _step(self, limit: int) -> None:
        with self._log.snapshot() as store:
            now = time.time_ns()
            if not self._follower or not self._follower.can_follow(store, now):
                charter = store.settings().charter
                with self._lock:
                    self._follower, self._state = Follower(store), _State(charter=charter)
            step = self._follower.step(store, now, limit)
        with self._lock:
            follower, self._follower = self._follower, None  # If the step is only half applied, all starts again.
            for number, row in step.rows.items():
                self._state.tallies.put(number, row)
            self._state = _State(self._state.tallies, step.charter, step.unread_until, step.is_behind, False, now)
            self._follower = follower

    def _covers(self, low: Key) -> bool:
        state = self._state
        return not (state.is_behind or state.has_failed) and (state.unread_until is None or state.unread_until < low[0])

    def _selection(
        self,
        since: datetime | None,
        until: datetime | None,
        workflow: str | None,
        tenant: str | Tenant | None,
        only: str | None,
    ) -> Selection:
        low = (instants.from_datetime(since) // 1000, b"") if since else EARLIEST
        high = (instants.from_datetime(until) // 1000, b"") if until else LATEST
        if low > high:
            raise TallystickError("the window ends before it starts")
        whose, sole = (self._log.tenant(each) if isinstance(each, str) else each for each in (tenant, only))
        return Selection(
            low,
            high,
            workflow=workflow,
            tenants=whose.pseudonyms if whose else None,
            only=sole.pseudonyms if sole else None,
        )

    def _by_workflow(self, selection: Selection) -> Iterator[tuple[str | None, dict[str, int]]]:
        """The counts of each workflow in the charter and then, under None, those of all other runs."""
        others = self._state.tallies.summed(selection)
        for workflow in self._state.charter.workflows:
            counts = self._state.tallies.summed(selection._replace(judged_as=workflow))
            add(others, counts, -1)
            yield workflow, counts
        yield None, others

    def _spending(self, objective: Objective, now: int, window: str) -> Spending:
        selection = _recently("settled", now, alerts.WINDOWS[window])._replace(judged_as=objective.workflow)
        return Spending.of(objective.sli, self._state.tallies.summed(selection))

    def _offence_alerts(self, now: int) -> Iterator[Alert]:
        tallies, selection = self._state.tallies, _recently("noticed", now, alerts.OFFENCE_WINDOW)
        total = tallies.summed(selection)
        for name, counted in alerts.OFFENCES.items():
            if count := alerts.offences(name, total):
                merged = heapq.merge(*(tallies.latest(each, selection) for each in counted), reverse=True)
                latest = [(key[1], number) for (key, number), _ in islice(groupby(merged), _MARKED_RUNS)]
                marks = frozenset(
                    blake2b(b"%b%d" % (run, alerts.offences(name, tallies.sum([number]))), digest_size=8).hexdigest()
                    for run, number in latest
                )
                runs = tuple(as_uuid(run) for run, _ in latest[:_NAMED_RUNS])
                yield Alert(name, "page", alerts.offence_summary(name, count), runs=runs, marks=marks)

    def _build_open_effect_alerts(self) -> Iterator[Alert]:
        tallies = self._state.tallies
        total_counts = tallies.summed(Selection())
        for name, alert in alerts.OPEN_EFFECT_ALERTS.items():
            if run_count := total_counts.get(alert.run_count_key):
                latest_runs = list(islice(tallies.latest(alert.run_count_key, Selection()), _MARKED_RUNS))
                # One mark for each effect, so that resolving one of a run's effects adds no new mark.
                marks = frozenset(
                    blake2b(b"%b%d" % (run, index), digest_size=8).hexdigest()
                    for (_, run), number in latest_runs
                    for index in range(tallies.sum([number])[alert.effect_count_key])
                )
                run_ids = tuple(as_uuid(run) for (_, run), _ in latest_runs[:_NAMED_RUNS])
                yield Alert(name, "page", alert.format_summary(run_count), runs=run_ids, marks=marks)


def _recently(clock: Clock, now: int, length: int) -> Selection:
    return Selection(((now - length) // 1000, b""), clock=clock)
