"""Buffers records, and gets each to the log or else to a spool on disk. It never drops one, and is never silent.

A record stays in the buffer until it is durable, and the log ignores a duplicate. So any thread, or a signal handler,
can make the buffer durable without waiting for a write that is in progress. The lock only prevents redundant writes.
"""

import atexit
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tallystick.contract.findings import Forbidden, Invalid, Json, TallystickError
from tallystick.delivery import sigterm
from tallystick.delivery.destination import Destination
from tallystick.delivery.spool import Spool
from tallystick.log.connections import busy

_LINGER_SECONDS = 0.2
_FULL = 2000
_STALL_SECONDS = 2
"""Once a request to a collector has taken this long, other threads stop waiting for it."""

logger = logging.getLogger("tallystick")
_couriers: "weakref.WeakSet[Courier]" = weakref.WeakSet()


class Courier:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._start_afresh()
        _couriers.add(self)
        self._install_sigterm_handler()
        if self._spool.waiting():
            self._flush_soon()
        spools = destination.home.glob("spool/**/*.json") if destination.home else ()
        for other in sorted({file.parent for file in spools} - {destination.spool}):
            logger.warning("%s has records for another log or another secret, which this process leaves there.", other)

    def _start_afresh(self) -> None:
        self._buffer: dict[int, Json] = {}
        self._record_ids = itertools.count()
        self._spool = Spool(self._destination.spool)
        self._lock = threading.Lock()
        self._locked_at: float | None = None
        self._is_due = False
        self._full = _FULL
        self._look_at_spool = 0.0
        self._failing = False
        self._spool_error: TallystickError | None = None

    @property
    def _is_stranded(self) -> bool:
        """Records are in memory alone, since the spool failed as well as the log."""
        return self._full != _FULL

    def send(self, record: Json) -> None:
        """Returns at once, unless the buffer is full or SIGTERM could lose it: then the caller empties it."""
        self._buffer[next(self._record_ids)] = record
        if len(self._buffer) >= self._full:
            self.flush()
        elif sigterm.state.is_buffering_unsafe or not self._is_due:
            self._install_sigterm_handler()  # The program may have replaced it.
            if sigterm.state.is_buffering_unsafe and not self._is_stranded:
                self.flush()
            elif not self._is_due:
                self._flush_soon()

    def flush(self, *, patient: bool = False) -> bool:
        """Waits until all that was sent is durable, in the log or the spool. False if it is still only in memory.

        Unless it is `patient`, it does not wait for a collector that is down, or for a backlog to reach one.
        """
        pending = self._buffer.copy()
        if busy.depth:  # Called from within this thread's own write, which holds the log's locks.
            return self._move_to_spool(pending)
        with _mark_thread_busy():
            if self._destination.is_remote and self._failing and not self._is_stranded:
                self._keep(pending, None)
            elif pending:
                with self._lock_unless_stalled() as is_locked:
                    if is_locked or not self._move_to_spool(self._buffer.copy()):
                        self._deliver(())
            if patient or not self._destination.is_remote:
                self._empty_spool()
        return pending.keys().isdisjoint(self._buffer.copy())

    def require(self, records: Sequence[Json]) -> None:
        """These must reach the log itself, together. If they cannot, it raises, and they are not kept."""
        if busy.depth:
            raise TallystickError("it was asked for in the middle of another write, as by a signal handler")
        with _mark_thread_busy(), self._lock_unless_stalled():
            if error := self._deliver(records):
                raise error

    def catch_up(self) -> bool:
        """Before reading the log: also what waits in the spool is tried now. Returns what `flush` returns."""
        self._look_at_spool = 0
        return self.flush(patient=True)

    def close(self) -> bool:
        """Flushes for the last time. Returns False, and logs an error, if records are still only in memory."""
        # What is in the spool is safe, and another try of a silent collector would outlast a grace period.
        is_durable = self.flush() if self._failing and self._destination.is_silent else self.catch_up()
        if not is_durable:
            logger.error("%s", self.describe_failure())
        return is_durable

    def describe_failure(self) -> str:
        """Returns the error message for a `flush` that returned False."""
        return (
            f"{len(self._buffer)} records are only in memory, and are lost if the process exits: "
            f"the log did not store them, and the write to the spool failed ({self._spool_error})"
        )

    def _install_sigterm_handler(self) -> None:
        if self._destination.spool:  # A log without one is in memory.
            sigterm.install_handler(_flush_all, _spool_all)

    @contextmanager
    def _lock_unless_stalled(self) -> Iterator[bool]:
        """Yields True with the lock held, or False if its holder has waited `_STALL_SECONDS` for a collector."""
        if not self._destination.is_remote:
            with self._lock:
                yield True
            return
        while not self._lock.acquire(timeout=_STALL_SECONDS - self._get_lock_age()):
            if self._get_lock_age() == _STALL_SECONDS:
                yield False
                return
        try:
            self._locked_at = time.monotonic()
            yield True
        finally:
            self._locked_at = None
            self._lock.release()

    def _get_lock_age(self) -> float:
        """Returns the seconds for which the lock has been held, up to `_STALL_SECONDS`."""
        locked_at = self._locked_at
        return 0 if locked_at is None else min(time.monotonic() - locked_at, _STALL_SECONDS)

    def _flush_soon(self) -> None:
        self._is_due = True
        timer = threading.Timer(_LINGER_SECONDS * (10 if self._failing else 1), self._flush_when_due)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # The interpreter is shutting down, or has no thread to spare.
            atexit.register(self.close)

    def _flush_when_due(self) -> None:
        self._is_due = False
        self.flush(patient=True)

    def _deliver(self, required: Sequence[Json]) -> TallystickError | None:
        buffered = self._buffer.copy()
        try:
            try:
                if buffered or required:
                    self._destination.append(*buffered.values(), *required)
            except Invalid:
                self._append_the_valid(list(buffered.values()))
                self._remove_from_buffer(buffered)
                buffered = {}
                self._destination.append(*required)
        except Exception as error:
            cause = _cause(error)
            self._keep(buffered, cause)
            return cause if required else None
        self._remove_from_buffer(buffered)
        return None

    def _remove_from_buffer(self, records: dict[int, Json]) -> None:
        for record_id in records:
            self._buffer.pop(record_id, None)
        self._full = _FULL

    def _append_the_valid(self, records: Sequence[Json]) -> None:
        if forbidden := self._sift(records):
            self._spool.put(forbidden, for_another=True)
            logger.error("%d records are not of this token's tenant, and wait in the spool", len(forbidden))

    def _sift(self, records: Sequence[Json]) -> list[Json]:
        """By halves, so that one bad record among thousands takes few requests. Returns those that are forbidden."""
        try:
            if records:
                self._destination.append(*records)
        except Invalid as error:
            if len(records) > 1:
                return self._sift(records[: len(records) // 2]) + self._sift(records[len(records) // 2 :])
            if isinstance(error, Forbidden):
                return list(records)
            logger.error("A record breaks its schema, and cannot be logged: %s", error)
        return []

    def _move_to_spool(self, records: dict[int, Json]) -> bool:
        """Returns whether `records` are durable. It takes no lock, so a signal handler may call it."""
        if records:
            try:
                self._spool.put(list(records.values()))
            except TallystickError as error:
                self._spool_error = error
                return False
            finally:
                self._look_at_spool = 0
                if not self._is_due:
                    self._flush_soon()
            self._remove_from_buffer(records)
        return True

    def _keep(self, records: dict[int, Json], cause: TallystickError | None) -> None:
        where = "they wait in the spool"
        if not self._move_to_spool(records):
            where = f"they wait in memory, since the spool fails too ({self._spool_error})"
            self._full = 2 * len(self._buffer) + _FULL + 1  # So that not every step tries again.
            self._failing = False  # Worse than before, so say so again.
        self._fail(where, cause)

    def _fail(self, where: str, cause: TallystickError | None) -> None:
        if not self._failing:
            logger.error("The log cannot take records, so %s: %s", where, cause or "it is still down")
        self._failing = True
        if not self._is_due:
            self._flush_soon()

    def _empty_spool(self) -> None:
        """Not under the lock, so that recording goes on meanwhile. Another process may have left records there."""
        if time.monotonic() < self._look_at_spool:
            return
        try:
            self._spool.empty(self._append_the_valid)
        except Exception as error:
            self._fail("they wait in the spool", _cause(error))
            return
        if self._failing and not self._is_stranded:
            self._failing = False
            logger.warning("The log takes records again.")
        self._look_at_spool = time.monotonic() + 5  # Set first, so that a concurrent write to the spool resets it.
        if self._spool.waiting():
            self._look_at_spool = 0
            if not self._is_due:
                self._flush_soon()


@contextmanager
def _mark_thread_busy() -> Iterator[None]:
    """Marks this thread as busy. A fatal SIGTERM that arrives meanwhile takes effect at the end of the block."""
    try:
        with busy:
            yield
    finally:
        sigterm.raise_deferred_signal()


def _cause(error: Exception) -> TallystickError:
    return error if isinstance(error, TallystickError) else TallystickError(type(error).__name__)


def _flush_all() -> None:
    """On SIGTERM, and before a fork, since a parent that makes a daemon leaves without running its exit handlers."""
    for courier in list(_couriers):
        if courier._buffer:
            courier.flush()


def _spool_all() -> None:
    for courier in list(_couriers):
        if not courier._move_to_spool(courier._buffer.copy()) and courier._destination.spool:
            logger.error("%s", courier.describe_failure())


def _forget_the_parents() -> None:
    for courier in list(_couriers):
        courier._start_afresh()


def _close_all() -> None:
    sigterm.raise_deferred_signal()
    for courier in list(_couriers):
        if courier._buffer or courier._lock.locked() or courier._is_due:
            courier.close()


# Registered after the log's own hooks, so that these run first. A courier with records is kept alive by its timer.
atexit.register(_close_all)
os.register_at_fork(before=_flush_all, after_in_child=_forget_the_parents)
