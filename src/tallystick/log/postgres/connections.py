"""Connections to a server: how each is set up, the pool that they wait in, and their errors in our words."""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import Int8BinaryDumper
from psycopg.types.string import StrBinaryDumper

from tallystick.contract.findings import Damaged, TallystickError, Unavailable
from tallystick.log.connections import look_after
from tallystick.log.postgres.pooler import is_session_shared
from tallystick.log.postgres.statements import ARRAY_DUMPERS
from tallystick.log.server import Server

WAIT_SECONDS = 30
"""For a lock, or for one of the pool's connections."""
SILENCE_SECONDS = 20
"""The server hangs up on a process that holds a lock and says nothing for this long, so that the others go on."""

_POOLED = 16
_UNLESS_IN_THE_URL = {
    "application_name": "tallystick",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# Every query has an index made for it. Left to choose, the planner would keep a plan that it made for empty tables.
_SETTINGS = f"""
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET plan_cache_mode = force_generic_plan; SET jit = off; SET max_parallel_workers_per_gather = 0;
    SET lock_timeout = '{WAIT_SECONDS}s'; SET tcp_keepalives_idle = 30;
    SET default_transaction_isolation = 'read committed';
    SET row_security = off;  -- A policy then gives an error, and not fewer rows.
"""
# Set even when it is already on, or a reload of the server's settings would turn it off.
DURABLY = (
    """SELECT set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"""
)
_DUMPERS: dict[Any, Any] = {int: Int8BinaryDumper, str: StrBinaryDumper, **ARRAY_DUMPERS}
_DAMAGE = (
    *(errors.UndefinedTable, errors.UndefinedColumn, errors.UndefinedFunction, errors.DatatypeMismatch),
    *(errors.DuplicateTable, errors.DataCorrupted, errors.IndexCorrupted, errors.IntegrityError),
)
_silent_until: dict[Server, float] = {}
_session_mode_urls: set[str] = set()
"""Those that passed the pooler check since a connection was last lost, when a pooler may have been reconfigured."""


class Connection(psycopg.Connection[Any]):
    is_checked = False
    """The format of its schema has been found to be ours."""
    process = 0

    @property
    def is_lost(self) -> bool:
        """Between statements the server says nothing, unless it is hanging up."""
        if self.closed:
            return True
        waiting = select.poll()
        waiting.register(self.fileno(), select.POLLIN)
        return bool(waiting.poll(0))

    def __del__(self, *_: object) -> None:
        """Without a warning, since nobody has to close a log. libpq's handle closes itself."""

    def close(self) -> None:
        if self.process == os.getpid():  # A forked child would say goodbye for its parent.
            if self.is_lost:
                _session_mode_urls.clear()
            super().close()


def connect(server: Server) -> Connection:
    try:
        options: Any = _UNLESS_IN_THE_URL | conninfo_to_dict(server.url) | {"client_encoding": "utf8"}
    except (psycopg.ProgrammingError, UnicodeError):  # Its text can quote the password.
        raise TallystickError(f"{server}: is not a URL that libpq can read; a % in a value is written %25") from None
    if time.monotonic() < _silent_until.get(server, 0):
        raise Unavailable(f"{server}: connection timeout expired")
    with explained(server):
        try:
            connection = Connection.connect(**options, autocommit=True, prepare_threshold=1)
        except errors.ConnectionTimeout:  # Those who were waiting their turn do not each wait as long again.
            _silent_until[server] = time.monotonic() + 1
            raise
        connection.process = os.getpid()
        try:
            if connection.info.server_version < 140000:
                raise TallystickError(f"{server}: is older than PostgreSQL 14")
            _require_session_mode(server, connection, options)
            connection.execute(f'SET search_path = "{server.schema}"; {_SETTINGS} {DURABLY}')
        except BaseException:
            connection.close()
            raise
    for kind, dumper in _DUMPERS.items():
        connection.adapters.register_dumper(kind, dumper)
    return connection


def _require_session_mode(server: Server, connection: Connection, options: Any) -> None:
    if server.url in _session_mode_urls:
        return
    if is_session_shared(connection, lambda: psycopg.connect(**options, autocommit=True)):
        raise TallystickError(
            f"{server}: is behind a connection pooler in transaction or statement mode, and Tallystick needs session "
            "locks and settings; connect to PostgreSQL directly, or through a pool with pool_mode = session"
        )
    _session_mode_urls.add(server.url)


class _Pool:
    """It takes no lock, since the garbage collector can hand back the connection of a query that was left unread.

    Not psycopg_pool, whose threads do not outlive a fork, and which reports a wrong password as a timeout.
    """

    def __init__(self) -> None:
        self._idle: deque[tuple[Server, Connection]] = deque()
        self._open_the_doors()
        look_after(self)

    def _open_the_doors(self) -> None:
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(_POOLED):
            self._tickets.put(None)

    def take(self, server: Server) -> Connection:
        try:
            self._tickets.get(timeout=WAIT_SECONDS)
        except Empty:
            raise Unavailable(f"{server}: all {_POOLED} of this process's connections are in use") from None
        try:
            return self._reused(server) or connect(server)
        except BaseException:
            self._tickets.put(None)
            raise

    def _reused(self, server: Server) -> Connection | None:
        for waiting in reversed(self._idle.copy()):
            if waiting[0] == server:
                with suppress(ValueError, RuntimeError, IndexError):  # Another thread was quicker.
                    self._idle.remove(waiting)
                    if not waiting[1].is_lost:
                        return waiting[1]
                    waiting[1].close()
        return None

    def give_back(self, server: Server, connection: Connection) -> None:
        if connection.process != os.getpid():
            return
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._idle.append((server, connection))
        else:
            connection.close()
        self._tickets.put(None)
        self.close(keep=_POOLED)

    def close(self, keep: int = 0) -> None:
        with suppress(IndexError):
            while len(self._idle) > keep:
                self._idle.popleft()[1].close()

    def before_fork(self) -> None:
        self.close()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._idle.clear()
            self._open_the_doors()


pool = _Pool()


def explain(name: object, error: BaseException) -> BaseException:
    """The first line only: the detail can quote a row."""
    if not isinstance(error, psycopg.Error):
        return error
    said = error.diag.message_primary or str(error).strip().partition("\n")[0]
    return (Damaged if isinstance(error, _DAMAGE) else Unavailable)(f"{name}: {said}")


@contextmanager
def explained(name: object) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise explain(name, error) from None
