"""Applies the charter's retention and sampling."""

import time
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial

from tallystick.contract import instants
from tallystick.contract.findings import TallystickError
from tallystick.evidence import retention
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import Age, Hold, Order
from tallystick.evidence.run import judge
from tallystick.log import ageing, holds, query
from tallystick.log.ageing import Rule
from tallystick.log.api import Log
from tallystick.log.clock_history import ClockHistory, is_in_the_future, read_clock_history, write_clock_history
from tallystick.log.names import from_uuid
from tallystick.log.openings import Kept
from tallystick.log.store import Run, Store
from tallystick.retention.eraser import Eraser, Step
from tallystick.retention.people import Person, of_a_tenant


def retain(eraser: Eraser, go_on: Callable[[], bool], confirm_date: date | None = None) -> None:
    """`go_on` is asked between steps. `confirm_date` is as for `update_clock_history`."""
    history = update_clock_history(eraser.log, dry_run=eraser.report.dry_run, confirm_date=confirm_date)
    with eraser.log.snapshot() as store:
        rules = ageing.rules_of(store.settings().charter.retention, holds.holds_of(store))
        cursors = [ageing.cursor_of(store, rule, time.time_ns()) for rule in rules]
    deferring_gap = None
    counted: set[int] = set()  # Runs that a dry run, or a hold, would otherwise report once for each rule.
    for rule, cursor in zip(rules, cursors, strict=True):
        while go_on() and (moved := eraser.step(partial(_advance, rule, cursor, counted, history))) != cursor:
            cursor = moved
        with eraser.log.snapshot() as store:
            deferring_gap = deferring_gap or ageing.find_deferring_gap(store, rule, cursor, time.time_ns(), history)
    if deferring_gap:
        eraser.report.clock_gap = deferring_gap.describe()
        eraser.report.keep("records that are due by the clock", eraser.report.clock_gap)
    _drop_openings(eraser, history)


def update_clock_history(log: Log, *, dry_run: bool = False, confirm_date: date | None = None) -> ClockHistory:
    """Return the log's clock history with the current time, and store it unless `dry_run`.

    `confirm_date` is today's date from a source other than this host's clock. With it, all earlier gaps count as
    elapsed time. Raises `TallystickError` if it differs from the clock's UTC date by more than a day.
    """
    now = time.time_ns()
    clock_date = instants.to_datetime(now).date()
    if confirm_date and abs((clock_date - confirm_date).days) > 1:
        raise TallystickError(f"the confirmed date is {confirm_date}, but this host's clock has {clock_date} (UTC)")
    with log.snapshot() as store:  # Outside the write lock, since the first call reads the time of every chunk.
        history = read_clock_history(store, now).add_time(now, is_confirmed=confirm_date is not None)
    if not dry_run:
        log._writer.change(lambda appender, _: write_clock_history(appender.store, history))
    return history


def _advance(rule: Rule, cursor: int, counted: set[int], history: ClockHistory, step: Step) -> int:
    rules = ageing.rules_of(step.policy, holds.holds_of(step.store))
    if rule not in rules:  # The charter has just been changed. The next `retain` goes by the new one.
        return cursor
    moved = cursor
    for moved, due in ageing.come_of_age(step.store, rule, cursor, step.now, history):  # noqa: B007
        if due and (first := due[1][0][0]) not in counted:
            is_done = step.carry_out(*due, _orders(step, *due, history))
            counted.update([first] * (not is_done or not step.is_real))
            if step.is_full:
                break
    if step.is_real and moved != cursor:
        ageing.move_cursor(step.store, rule, cursor, moved, rules, step.now)
    return moved


def _orders(step: Step, run: Run, leaves: Leaves, history: ClockHistory) -> Iterator[Order]:
    age, now_ms = history.compute_age(leaves, step.now), step.now // instants.MILLISECOND
    only = None if run.id > 0 else frozenset(entry.fingerprint for _, entry in leaves)
    if parts := retention.expired(step.policy, age, step.now):
        yield Order(run.run_id, "retention", parts, now_ms, only=only)
    if run.id > 0 and _is_to_be_sampled(step, run, age):
        yield Order(run.run_id, "sampling", frozenset(["internal"]), now_ms)


def _is_to_be_sampled(step: Step, run: Run, age: Age) -> bool:
    """A run with a finding is kept too, whatever else it is."""
    store, now = step.store, step.now
    if not retention.may_sample(step.policy, run.run_id, age, lambda: store.summaries([run.id])[run.run_id][1], now):
        return False
    settings = store.settings()
    summary, effects = query.effects_around(store, run, settings.trust, now)
    return judge(run.run_id, summary, effects, settings.charter, settings.trust, now).ok


def _drop_openings(eraser: Eraser, history: ClockHistory) -> None:
    """An effect's raw values go once its run's confidential fields have."""
    with eraser.log.snapshot() as store, eraser.shelves() as shelves:
        periods = store.settings().charter.retention.periods.items()
        taking = [(name, period) for (name, part), period in periods if part != "signed" and name != "standard"]
        standing, now = holds.standing(store), time.time_ns()
        for shelf in shelves:
            for kept in shelf.iter_all_rows():
                if is_in_the_future(kept.first_sent, now):  # It must not hold up the later ones.
                    continue
                if not any(period.has_passed(kept.first_sent, now) for _, period in taking):
                    break
                if not kept.is_in_doubt and _is_due(store, eraser.log, kept, standing, now, history):
                    eraser.report.openings += 1
                    if not eraser.report.dry_run:
                        shelf.delete(kept)


def _is_due(store: Store, log: Log, kept: Kept, standing: list[Hold], now: int, history: ClockHistory) -> bool:
    if found := store.run(from_uuid(kept.terms["run_id"])):
        run, leaves = ageing.whole_run(store, found.id)
        age, is_held = history.compute_age(leaves, now), any(hold.covers(run.run_id, leaves) for hold in standing)
    elif not kept.opening:  # It is under a key that is not held, and may be another log's.
        return False
    else:  # A restore lost its run.
        ask, secrets = kept.opening["ask"], log.secrets.all_pseudonyms
        parties = ask["subject"], ask["caller"], kept.opening.get("approver"), kept.opening.get("operator")
        named = set(of_a_tenant(secrets, ask["tenant"]))
        named.update(*(Person.of(secrets, each, ask["tenant"]).pseudonyms for each in parties if each))
        is_held = any(ask["run_id"] in hold.runs or named.intersection(hold.pseudonyms) for hold in standing)
        age = Age("write_audit", kept.first_sent, history.list_gaps(now))
    return not is_held and bool(retention.expired(store.settings().charter.retention, age, now) - {"signed"})
