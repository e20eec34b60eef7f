"""Carries out orders, a few runs to a transaction, so that other writers are never kept waiting for long."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import TypeVar

from tallystick.contract.retention import Policy
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import Order
from tallystick.files import PathLike
from tallystick.log import erasing, holds, sharing
from tallystick.log.api import Log
from tallystick.log.appender import Appender
from tallystick.log.clock_history import ClockHistory, read_clock_history
from tallystick.log.database import open_database, place_of
from tallystick.log.openings import Shelf, create_cipher_for_stores, places_of, shelf_of, stores_of
from tallystick.log.prepare import Intake
from tallystick.log.server import Server
from tallystick.log.store import Run, Store
from tallystick.retention import journal
from tallystick.retention.report import Report

T = TypeVar("T")

_RECORDS_IN_A_STEP = 1000


class Step:
    """One transaction, or in a dry run one snapshot. The charter and the holds are those in force in it."""

    def __init__(self, store: Store, report: Report, writing: tuple[Appender, Intake] | None) -> None:
        self.store, self.report, self._writing = store, report, writing
        self.now, self.is_real = time.time_ns(), writing is not None
        self.policy: Policy = store.settings().charter.retention
        self.orders: list[Order] = []
        self._holds, self._records = holds.standing(store), 0

    @property
    def is_full(self) -> bool:
        return self._records >= _RECORDS_IN_A_STEP

    @cached_property
    def clock_history(self) -> ClockHistory:
        return read_clock_history(self.store, self.now)

    def hold_on(self, run: Run, leaves: Leaves) -> str | None:
        return next((f"the hold {hold.id}" for hold in self._holds if hold.covers(run.run_id, leaves)), None)

    def carry_out(
        self, run: Run, leaves: Leaves, orders: Iterable[Order], *, unless: str | None = None, repeated: bool = False
    ) -> bool:
        """False if something was to go, and a hold or the reason in `unless` keeps it."""
        self._records += len(leaves)
        due = [(order, cut) for order in orders if (cut := order.cut(leaves)).size]
        if due and (why := self.hold_on(run, leaves) or unless):
            self.report.keep(run.place, why)
            return False
        self.report.add(due)
        for order, _ in due:
            if self._writing and order.cut(leaves).size:
                run, leaves = erasing.erase(*self._writing, run, leaves, order, self.now, repeated=repeated)
                self.orders += [order] * (not repeated)
        return True


class Eraser:
    def __init__(self, log: Log, *, dry_run: bool, openings: Iterable[PathLike | Server] = ()) -> None:
        self.log, self.report = log, Report(dry_run)
        named = places_of(openings)
        self._places, self._cipher = stores_of(log._home, named), create_cipher_for_stores(log._home, named)
        with self.shelves():  # A mistyped place stops the work before any of it is done.
            pass

    def step(self, work: Callable[[Step], T]) -> T:
        if self.report.dry_run:
            with self.log.snapshot() as store:
                return work(Step(store, self.report, None))

        def change(appender: Appender, intake: Intake) -> T:
            step = Step(appender.store, self.report, (appender, intake))
            result = work(step)
            journal.note(self.log._home.erasures, step.orders)
            sharing.share_erasures(appender.store.database, journal.lines_of(step.orders))
            return result

        return self.log._writer.change(change)

    def in_steps(self, items: Iterable[T], work: Callable[[Step, T], object]) -> None:
        remaining = iter(items)

        def some(step: Step) -> bool:
            for item in remaining:
                work(step, item)
                if step.is_full:
                    return True
            return False

        while self.step(some):
            pass

    @contextmanager
    def shelves(self) -> Iterator[list[Shelf]]:
        with ExitStack() as stack:
            yield [stack.enter_context(shelf_of(place, self._cipher)) for place in self._places]

    def finish(self) -> Report:
        """Also when nothing was erased now, since an earlier attempt may have left bytes behind."""
        if not self.report.dry_run:
            home = self.log._home
            if home.staging.exists():  # A restore that crashed has left its copy of a backup.
                self.log._writer.change(lambda *_: shutil.rmtree(home.staging, ignore_errors=True))
            with closing(open_database(place_of(home))) as database, self.shelves() as shelves:
                self.report.on_a_server = sharing.is_shared(database)
                self.report.lingering += [] if database.scrub() else [str(database.place)]
                self.report.lingering += [shelf.name for shelf in shelves if not shelf.scrub()]
        return self.report
