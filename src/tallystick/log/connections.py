"""SQLite connections, at `fork` and at exit.

A child that inherits an open connection believes that it holds its parent's locks, even on a new connection to
that file, and can lose commits. So whoever keeps a connection closes it for the fork, and a child refuses a
file that was open all the same.

Nothing is closed by the garbage collector, which can run while the same thread holds the very lock that closing needs.
"""

import atexit
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import apsw

from tallystick.contract.findings import TallystickError


class _Busy(threading.local):
    """Set while this thread holds a lock on the way to the log.

    A signal handler, or a generator that is being collected, can run just then, and must not wait for that lock.
    """

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


busy = _Busy()


class Keeper(Protocol):
    def close(self) -> None: ...

    def before_fork(self) -> None: ...

    def after_fork(self, *, in_child: bool) -> None: ...


_open: weakref.WeakKeyDictionary[apsw.Connection, Path] = weakref.WeakKeyDictionary()
_inherited: dict[Path, list[apsw.Connection]] = {}
_aware: weakref.WeakSet[Keeper] = weakref.WeakSet()
_paused: list[Keeper] = []
_finalizers: dict[int, Callable[[], bool]] = {}
_forking = threading.Lock()


def connect(path: Path, *, frozen: bool = False, memory: bool = False) -> apsw.Connection:
    if path in _inherited:
        raise TallystickError(f"{path}: was being read when this process was forked, so it cannot be used here")
    uri = path.absolute().as_uri() + ("?mode=ro&immutable=1" if frozen else "?vfs=memdb" if memory else "")
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
    connection = apsw.Connection(uri, flags=flags | apsw.SQLITE_OPEN_CREATE * memory)
    if not memory:
        _open[connection] = path
    connection.set_busy_timeout(30_000)
    return connection


def disconnect(connection: apsw.Connection) -> None:
    connection.close(force=True)
    _open.pop(connection, None)


def look_after(keeper: Keeper) -> None:
    """Pauses it for each fork, and closes it at exit."""
    _aware.add(keeper)


def close_in_workers() -> None:
    """A worker of `multiprocessing` leaves without running exit handlers, but does run its own finalizers."""
    if (util := sys.modules.get("multiprocessing.util")) and not _finalizers.get(os.getpid(), bool)():
        _finalizers[os.getpid()] = util.Finalize(None, _close_all, exitpriority=0).still_active


def _before() -> None:
    busy.depth += 1
    _forking.acquire()
    for keeper in list(_aware):
        keeper.before_fork()
        _paused.append(keeper)


def _after(*, in_child: bool) -> None:
    if in_child:
        for connection, path in _open.items():
            _inherited.setdefault(path, []).append(connection)  # Kept, since closing it could harm the parent's.
    paused, _paused[:] = list(_paused), []
    for keeper in paused:
        keeper.after_fork(in_child=in_child)
    _forking.release()
    busy.depth -= 1


def close_or_report(close: Callable[[], None]) -> None:
    """For where a failure must not reach the program that is being recorded."""
    try:
        close()
    except TallystickError as error:
        logging.getLogger("tallystick").error("The log's checkpoint could not be brought up to date: %s", error)


@atexit.register
def _close_all() -> None:
    for keeper in list(_aware):
        close_or_report(keeper.close)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(in_child=False), after_in_child=lambda: _after(in_child=True)
    )
