"""Follows a log, and judges again only the runs whose verdict can have changed.

A verdict changes with a record of its run or of a related one, with a deadline that passes or a signed time that
arrives, and with the charter or the trust. The last two bear on every run, and start the reading of the log anew.
"""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tallystick.contract import instants, limits
from tallystick.contract.charter import Charter
from tallystick.evidence import alerts
from tallystick.evidence.run import RunVerdict, deadline
from tallystick.evidence.sli import counts_of
from tallystick.evidence.summary import Summary
from tallystick.log import changes, query
from tallystick.log.settings import Settings
from tallystick.log.store import Run, Store
from tallystick.monitor.open_effects import count_open_effects
from tallystick.monitor.tallies import Clock, Row, Tenancy

_START = (query.NOT_A_RUN, 0)
_CHUNKS_A_RUN = 8
_SKEW = limits.CLOCK_SKEW_SECONDS * instants.SECOND
_LONGEST = max(alerts.WINDOWS.values())


class Step(NamedTuple):
    rows: dict[int, Row | None]
    """By run number. None for what is not a run."""
    charter: Charter
    unread_until: int | None
    """Runs that started up to this microsecond may not have been judged under this charter and trust."""
    is_behind: bool
    """Some changes are still waiting."""


class Follower:
    """A step that fails loses nothing: what it had taken on stays to be done."""

    def __init__(self, store: Store) -> None:
        self._place = changes.head(store)
        self._settings = store.settings()
        self._read_to: tuple[int, int] | None = _START
        self._stale: dict[int, None] = {}  # A queue with no repeats.
        self._due: list[tuple[int, int]] = []
        self._due_at: dict[int, int] = {}
        self._citing: dict[int, tuple[int, ...]] = {}
        self._now = 0

    def can_follow(self, store: Store, now: int) -> bool:
        """Not if the log or the clock was put back."""
        return changes.has(store, self._place) and now > self._now - _SKEW

    def step(self, store: Store, now: int, limit: int) -> Step:
        """Judges at most `limit` runs that have changed, and as many of those not read yet."""
        self._now, settings = now, store.settings()
        arrived = changes.arrivals(store, self._place, limit * _CHUNKS_A_RUN)
        if arrived.bear_on_all or settings.bodies != self._settings.bodies:
            self._settings, self._read_to = settings, _START
        affected = changes.affected(store, arrived.runs, lambda name: self._citing.get(name, ()))
        self._stale |= dict.fromkeys(affected)
        self._place = arrived.last
        while self._due and self._due[0][0] <= now:
            at, number = heapq.heappop(self._due)
            if self._due_at.get(number) == at:
                del self._due_at[number]
                self._stale[number] = None

        unread = changes.earlier_runs(store, self._read_to, limit) if self._read_to else []
        numbers = {*islice(self._stale, limit), *(number for _, number in unread)}
        rows: dict[int, Row | None] = dict.fromkeys(changes.not_runs(store, numbers))
        rows.update(self._rows(store, numbers - rows.keys(), settings))
        for number in numbers:
            self._stale.pop(number, None)
        self._read_to = unread[-1] if len(unread) == limit else None
        is_behind = bool(self._stale) or not arrived.is_all
        return Step(rows, settings.charter, self._read_to[0] if self._read_to else None, is_behind)

    def _rows(self, store: Store, numbers: set[int], settings: Settings) -> Iterator[tuple[int, Row]]:
        received = changes.last_received(store, numbers)
        trusts = list(changes.trust_changes(store, self._now - alerts.OFFENCE_WINDOW))
        for run, summary, verdict in query.judged(store, iter(numbers), lambda _: True, settings, self._now):
            open_effects = count_open_effects(store, run, summary, verdict, self._now)
            self._watch(run.id, summary, verdict, open_effects.next_due)
            counts = counts_of(verdict) | open_effects.counts
            times: dict[Clock, int] = {"started": run.started_us}
            if (settled := self._settled(store, run, summary, verdict, received[run.id])) is not None:
                times["settled"] = settled // 1000
            if any(alerts.offences(name, counts) for name in alerts.OFFENCES):
                times["noticed"] = self._noticed(store, run, summary, verdict, trusts) // 1000
            workflows = tuple(sorted(summary.all_workflows()))
            tenants = Tenancy(tuple(sorted(summary.all_tenants())), tuple(sorted(summary.named_tenants())))
            yield run.id, Row(run.run, workflows, tenants, counts, tuple(verdict.unresolved), times)

    def _watch(self, number: int, summary: Summary, verdict: RunVerdict, alert_due: int | None) -> None:
        cited, due = changes.awaited(summary, verdict, self._settings.charter, self._now)
        due = min(filter(None, (due, alert_due)), default=None)
        for name in cited:
            if number not in (citing := self._citing.get(name, ())):
                self._citing[name] = (*citing, number)
        if due is None:
            self._due_at.pop(number, None)
        elif self._due_at.get(number) != due:
            self._due_at[number] = due
            heapq.heappush(self._due, (due, number))

    def _deadline(self, summary: Summary, verdict: RunVerdict) -> int:
        return deadline(summary, self._settings.charter.workflow(verdict.workflow))[1]

    def _settled(self, store: Store, run: Run, summary: Summary, verdict: RunVerdict, received: int) -> int | None:
        """When the run counts towards a burn rate, if it can.

        Not when it started: a run that takes ten minutes to fail would never be in a window of five.
        Nor when it arrived: the import of last month's failures is no outage.
        """
        # What can settle it with no record of its own: its deadline, and a mismatch found by the run that recovers it.
        later = [self._deadline(summary, verdict)] if verdict.status == "overdue" else []
        for effect in verdict.effects:
            if effect.mismatched and effect.counted_in == verdict.run_id:
                mismatches = (facts for facts in effect.receipts if facts.differs or facts.status == "mismatched")
                later.append(min(min(facts.read_at, facts.received) for facts in mismatches))
        has_objectives = any(each.workflow in (None, verdict.workflow) for each in self._settings.charter.objectives())
        if not has_objectives or max([received, *later]) < self._now - _LONGEST:
            return None
        if verdict.status in ("running", "suspended"):
            return max([received, *later])
        occurred = changes.last_occurred(store, run) or summary.started  # Its start outlasts its events.
        return max([min(occurred, received), *later])

    def _noticed(
        self, store: Store, run: Run, summary: Summary, verdict: RunVerdict, trusts: list[tuple[int, Settings]]
    ) -> int:
        """When the log can last have learnt of the run's offences. It follows from the log, so a restart keeps it."""
        received = changes.last_related(store, run, summary)
        for at, before in (change for change in trusts if change[0] > received):
            ((_, _, then),) = query.judged(store, iter([run.id]), lambda _: True, before, self._now)
            if _offences(verdict) - _offences(then):
                return at
        return received


def _offences(verdict: RunVerdict) -> set[tuple[str, str]]:
    return {(finding.check, finding.place) for finding in verdict.findings if finding.check in alerts.OFFENCES}
