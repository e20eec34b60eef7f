"""All that is particular to SQLite: opening, transactions, the format version, its errors."""

import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import apsw

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.home import explained, private, sync
from tallystick.log.connections import connect, disconnect
from tallystick.log.migrations import MIGRATIONS, OLDEST_READ_ONLY_FORMAT
from tallystick.log.migrator import apply_migrations
from tallystick.log.scrubbing import scrub

_APPLICATION_ID = int.from_bytes(b"Taly")
_SETTINGS = """
    PRAGMA synchronous = FULL;  -- A commit returns only once it is on disk.
    PRAGMA fullfsync = ON;      -- On macOS a plain fsync does not mean that.
    PRAGMA secure_delete = ON;  -- Else old copies of rewritten rows would outlast an erasure.
    PRAGMA trusted_schema = OFF;
    PRAGMA cache_size = -16384;
    PRAGMA journal_size_limit = 16777216;
"""
_ROWS_AT_ONCE = 32  # Each statement lets go of the GIL, and must then wait for it.
_NO_LOCK = nullcontext()
_SCHEMA = "SELECT type, name, sql FROM sqlite_schema"
_OF_ANALYZE = {
    ("table", "sqlite_stat1", "CREATE TABLE sqlite_stat1(tbl,idx,stat)"),
    ("table", "sqlite_stat4", "CREATE TABLE sqlite_stat4(tbl,idx,neq,nlt,ndlt,sample)"),
}


class SQLite:
    """`log.database` says what each method does."""

    is_lost = False

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.place, self._wal = path, path.with_name(path.name + "-wal")
        self._has_moved = array("i", [0])  # For SQLite to write its answer into.
        if not self.place.exists():
            if not create:
                raise Damaged(f"{self.place}: the log is missing")
            with explained(self.place):
                os.close(private(self.place, os.O_CREAT))
        # SQLite cannot open a WAL database in a folder that it cannot write to, unless told that it is frozen.
        frozen = not os.access(self.place.parent, os.W_OK) and not self._wal.exists()
        try:
            self._connection = connect(self.place, frozen=frozen)
        except apsw.Error as error:
            raise self._explain(error) from None
        try:
            self._prepare(create)
        except BaseException as error:
            self.close()
            raise self._explain(error) from None

    def _prepare(self, create: bool) -> None:
        self._connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)  # The format has none.
        self._connection.config(apsw.SQLITE_DBCONFIG_ENABLE_VIEW, 0)
        self._connection.execute(_SETTINGS).fetchall()
        version = self.read_format_version()
        if create and not version:
            # Small pages, since a commit writes each page that it touches whole.
            self._connection.pragma("page_size", 2048)
        elif version < 1 or self._connection.pragma("application_id") != _APPLICATION_ID:
            raise Damaged(f"{self.place}: holds no log; it was emptied or replaced")
        if not self._connection.readonly("main"):  # Each time, since a copy made by SQLite has lost the mode.
            use_wal(self._connection, self.place)
        elif OLDEST_READ_ONLY_FORMAT <= version <= len(MIGRATIONS):
            return
        if apply_migrations(self, MIGRATIONS, self.place):
            with explained(self.place.parent):
                sync(self.place.parent)  # A new file's name.

    def read_format_version(self) -> int:
        return int(self._connection.pragma("user_version"))

    def lock_for_migration(self) -> "_Transaction":
        return self.transaction(write=True)

    def run_migration_sql(self, sql: str) -> None:
        self._connection.execute(sql).fetchall()

    def write_format_version(self, version: int) -> None:
        self._connection.pragma("application_id", _APPLICATION_ID)
        self._connection.pragma("user_version", version)

    def lock(self) -> AbstractContextManager[object]:
        """The file has one home."""
        return _NO_LOCK

    def transaction(self, *, write: bool = False) -> "_Transaction":
        return _Transaction(self._connection, self._explain, "BEGIN IMMEDIATE" if write else "BEGIN")

    def rows(self, sql: str, *values: Any) -> Iterator[Any]:
        return self._connection.execute(sql, values)

    stream = rows

    def row(self, sql: str, *values: Any) -> Any:
        found = self._connection.execute(sql, values).fetchall()
        return found[0] if found else None

    def rows_in(self, sql: str, values: Iterable[Any], *before: Any) -> Iterator[Any]:
        listed = list(values)
        for start in range(0, len(listed), 500):
            some = listed[start : start + 500]
            yield from self.rows(sql.format(",".join("?" * len(some))), *before, *some)

    def rows_for(self, sql: str, given: Sequence[Sequence[Any]]) -> Iterator[Any]:
        return self._connection.executemany(sql, given) if given else iter(())

    def execute(self, sql: str, *values: Any) -> int:
        self._connection.execute(sql, values)
        return self._connection.changes()

    def insert(self, rows: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        for sql, some in rows.items():
            whole = len(some) - len(some) % _ROWS_AT_ONCE
            for start in range(0, whole, _ROWS_AT_ONCE):
                self._connection.execute(_for_many(sql), [*chain(*some[start : start + _ROWS_AT_ONCE])])
            if whole < len(some):
                self._connection.executemany(sql, some[whole:])

    def version(self) -> int:
        return self._connection.data_version()

    def require_in_place(self) -> None:
        """A connection goes on writing to a file that was deleted or replaced, where nobody would find it."""
        self._connection.file_control("main", apsw.SQLITE_FCNTL_HAS_MOVED, self._has_moved.buffer_info()[0])
        if self._has_moved[0]:
            raise Damaged(f"{self.place}: was removed or replaced while it was open")

    def settle(self) -> None:
        """A writer killed before its fsync can leave a commit that SQLite recovers, but that is not on disk."""
        with explained(self.place), suppress(FileNotFoundError):
            sync(self._wal)

    def keep_no_journal(self) -> None:
        """For a copy, which is of no use until it is whole. The next to open it goes back to a write-ahead log."""
        self._connection.pragma("journal_mode", "off")

    def scrub(self) -> bool:
        try:
            return scrub(self._connection)
        except apsw.Error as error:
            raise self._explain(error) from None

    def altered(self) -> list[str]:
        with closing(apsw.Connection(":memory:")) as model:
            model.execute("".join(step for step in MIGRATIONS if isinstance(step, str))).fetchall()
            differing = set(model.execute(_SCHEMA)) ^ (set(self._connection.execute(_SCHEMA)) - _OF_ANALYZE)
        return sorted({f"{kind} {name}" for kind, name, _ in differing})

    def corruption(self) -> list[str]:
        return [message for (message,) in self.rows("PRAGMA integrity_check(10)") if message != "ok"]

    def close(self) -> None:
        disconnect(self._connection)

    def _explain(self, error: BaseException) -> BaseException:
        if isinstance(error, apsw.CorruptError | apsw.NotADBError | apsw.SQLError | apsw.ConstraintError):
            return Damaged(f"{self.place}: {error}")
        if isinstance(error, UnicodeDecodeError):
            return Damaged(f"{self.place}: holds text that is not UTF-8")
        return TallystickError(f"{self.place}: {error}") if isinstance(error, apsw.Error) else error


@dataclass(slots=True)
class _Transaction:
    connection: apsw.Connection
    explain: Callable[[BaseException], BaseException]
    begin: str

    def __enter__(self) -> None:
        try:
            self.connection.execute(self.begin)
        except apsw.Error as error:
            raise self.explain(error) from None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error:
                raise error
            self.connection.execute("COMMIT")
        except BaseException as failure:
            with suppress(apsw.Error):  # SQLite has already rolled back after some errors.
                self.connection.execute("ROLLBACK")
            raise self.explain(failure) from None


@lru_cache(maxsize=64)
def _for_many(insert: str) -> str:
    return re.sub(r"(?<=VALUES )\([?, ]+\)", lambda row: ", ".join([row[0]] * _ROWS_AT_ONCE), insert)


def use_wal(connection: apsw.Connection, path: Path) -> None:
    """SQLite keeps the old mode, without an error, where it cannot. A commit would then not be durable."""
    if connection.pragma("journal_mode", "wal") != "wal":
        raise TallystickError(f"{path}: cannot have a write-ahead log; put it on a local disk")


def remove(path: Path, *, only_beside: bool = False) -> None:
    """A database's file, and those that SQLite keeps beside it."""
    with explained(path):
        for suffix in ("", "-wal", "-shm", "-journal")[only_beside:]:
            path.with_name(path.name + suffix).unlink(missing_ok=True)


def leave_wal_mode(path: Path) -> None:
    """Makes a database one file, which SQLite does only if nobody has it open. One that is damaged is left as it is."""
    try:
        with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)) as connection:
            connection.set_busy_timeout(2000)
            connection.pragma("journal_mode", "delete")
    except (apsw.BusyError, apsw.LockedError):
        raise TallystickError(f"{path}: is in use; stop the collector and whatever else has it open") from None
    except (apsw.CantOpenError, apsw.CorruptError, apsw.NotADBError, apsw.SQLError):
        return
