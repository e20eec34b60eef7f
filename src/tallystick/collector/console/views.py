"""Each page, from the log and from what the monitor said. These run in the processes that serve reads."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from tallystick.collector.console import search
from tallystick.collector.console.questions import ALL, PAGE_RUNS, WINDOWS, Listing, Survey
from tallystick.collector.console.search import Found
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.evidence.run import RunVerdict
from tallystick.home import Home
from tallystick.log import last_audit, query
from tallystick.log.anchor import own_trust, read_anchor
from tallystick.log.api import Log
from tallystick.log.last_audit import LastAudit
from tallystick.log.names import from_uuid
from tallystick.log.store import Store
from tallystick.pages import signatures
from tallystick.pages.console import Link, Visitor, render
from tallystick.pages.waterfall import waterfall

_BUNDLES = 20


@dataclass
class _Integrity:
    size: int
    checkpoint: Checkpoint | None = None
    """None if the home's cannot be read, or does not verify."""
    signed_at: int = 0
    audit: LastAudit | None = None
    is_audit_unreadable: bool = False

    @property
    def is_in_doubt(self) -> bool:
        if self.audit and (self.audit.failed or self.audit.size > self.size):
            return True
        return not self.checkpoint or self.checkpoint.size > self.size


def overview(log: Log, visitor: Visitor, found: Found, asked: Json, survey: Survey) -> str:
    integrity = _integrity(log)
    if survey.reading.is_empty and not integrity.is_in_doubt:
        return render("empty", visitor)
    with log.snapshot() as store:
        unresolved, latest = (
            _verdicts(log, store, _numbers(store, ids), visitor) for ids in (survey.unresolved, survey.latest)
        )
    scope = {"workflow": asked["workflow"], "of": asked["of"]}
    return render(
        "overview",
        visitor,
        survey=survey,
        found=found,
        windows=[*WINDOWS, ALL],
        here=Link("", scope | {"window": asked["window"]}),
        behind=Link("/runs", scope | {"since": survey.since, "until": survey.until}),
        ever=Link("/runs", scope),
        unresolved=unresolved,
        latest=latest,
        integrity=integrity,
    )


def runs(log: Log, visitor: Visitor, found: Found, asked: dict[str, str | datetime | None], listing: Listing) -> str:
    if listing.reading.is_empty:
        return render("empty", visitor, section="runs")
    with log.snapshot() as store:
        verdicts = _verdicts(log, store, _numbers(store, listing.page.run_ids), visitor)
    return render("runs", visitor, listing=listing, found=found, runs=verdicts, here=Link("/runs", asked))


def resource(log: Log, visitor: Visitor, found: Found, sealed: str, page: int) -> str:
    with log.snapshot() as store:
        touching = (run for run, _ in search.runs_of(log, store, found, visitor.tenant).values())
        numbers = [run.id for run in sorted(touching, key=lambda run: (run.started_us, run.run), reverse=True)]
        verdicts = _verdicts(log, store, numbers[page * PAGE_RUNS :][:PAGE_RUNS], visitor)
    return render(
        "resource",
        visitor,
        found=found,
        runs=verdicts,
        total=len(numbers),
        page=page,
        has_more=len(numbers) > (page + 1) * PAGE_RUNS,
        here=Link("/resource", {"of": sealed}),
    )


def run(log: Log, visitor: Visitor, run_id: str) -> str:
    trace, now = log.show(run_id, only=visitor.tenant), time.time_ns()
    with log.snapshot() as store:
        trust = store.settings().trust
    tenant = trace.verdict.tenant
    return render(
        "run",
        visitor,
        trace=trace,
        run=trace.verdict,
        waterfall=waterfall(trace.events),
        receipts=signatures.receipts(trace.receipts, trace.statements, trust, now),
        statements=signatures.statements(trace.statements, trust, now),
        of_tenant=Link("/runs", {"of": Found((tenant,)).sealed(log) if tenant else None}),
    )


def the_log(log: Log, visitor: Visitor) -> str:
    with log.snapshot() as store:
        keys = list(store.settings().trust.keys.values())
    bundles = () if visitor.tenant else deque(log.foreign_bundles(), _BUNDLES)  # They name no tenant.
    return render("log", visitor, integrity=_integrity(log), keys=keys, bundles=list(reversed(bundles)))


def _numbers(store: Store, run_ids: Iterable[str]) -> list[int]:
    return [run.id for run_id in run_ids if (run := store.run(from_uuid(run_id)))]


def _verdicts(log: Log, store: Store, numbers: list[int], visitor: Visitor) -> list[RunVerdict]:
    """Whose a run is gets asked again here, since a record may have reached it after the monitor answered."""
    judged = query.judged(
        store, iter(numbers), lambda each: search.may_see(log, each, visitor.tenant), store.settings(), time.time_ns()
    )
    return [verdict for _, _, verdict in judged]


def _integrity(log: Log) -> _Integrity:
    """Both files are read before the log's size, so a sound log is never found shorter than either."""
    home, found = Home(log.home), _Integrity(0)
    try:
        found.signed_at, found.checkpoint = home.checkpoint.stat().st_mtime_ns, read_anchor(home, own_trust(home))
    except (TallystickError, OSError):
        found.checkpoint = None
    try:
        found.audit = last_audit.read(log.home)
    except TallystickError:
        found.is_audit_unreadable = True
    found.size = log.size
    return found
