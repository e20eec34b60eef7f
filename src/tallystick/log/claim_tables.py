"""The tables that a service keeps its claims in, and their transactions. `service.claims` says what the rows mean."""

import re
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from tallystick.contract.findings import Damaged
from tallystick.log.claim_schema import MIGRATIONS
from tallystick.log.migrator import Migration, apply_migrations
from tallystick.log.scrubbing import scrub

_COMMITS = re.compile(r"\s*(COMMIT|END)\b", re.IGNORECASE)


class TriedToEndTheTransaction(Exception):
    """Its name is what the service's warning says of such an action."""


class Tables:
    """On any DB-API connection to SQLite. `postgres.claims` has what differs there."""

    def __init__(self, connection: Any, name: object = "the action's database") -> None:
        self.connection, self.name = connection, name
        self._is_in_transaction = False
        self.lock_names: Collection[str] | None = None
        """A write transaction excludes at least the writers that share one of these names. None excludes all."""

    def read_server_time(self) -> int | None:
        """Return the database server's clock in nanoseconds, or None if the database has no server."""
        return None

    def rows(self, sql: str, *values: Any) -> list[Any]:
        return list(self.connection.execute(sql, values).fetchall())

    def stream(self, sql: str) -> Iterator[Any]:
        """Inside a transaction."""
        yield from self.connection.execute(sql)

    def run_for_each(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        self.connection.executemany(sql, rows)

    def has(self, table: str) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", table))

    def scrub(self) -> bool:
        return scrub(self.connection)

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """Exclude other writers as `lock_names` says, or else read one snapshot. A nested one joins the outer one."""
        if self._is_in_transaction:
            if not self._is_still_ours():  # A policy or another check has committed, as `with db:` does.
                self._begin(write)
            yield
            return
        self._is_in_transaction = True
        try:
            self._begin(write)
            yield
            if self._has_begun():  # A check may have committed, with nothing written since.
                self._commit()
        except BaseException:
            with suppress(Exception):
                self.rows("ROLLBACK")
            raise
        finally:
            self._is_in_transaction = False

    @contextmanager
    def latched(self) -> Iterator[None]:
        """Meanwhile the transaction cannot be committed, and if it is rolled back, no more can be written.

        Not by an authorizer, which would take the place of one that guards the target.
        """
        has_stopped = False

        def watch(statement: str) -> None:
            nonlocal has_stopped
            if not self._has_begun() or _COMMITS.match(statement):
                has_stopped = True
                self.connection.interrupt()

        self.connection.set_trace_callback(watch)
        try:
            yield
        except sqlite3.OperationalError as error:
            raise TriedToEndTheTransaction if has_stopped else error from None
        finally:
            with suppress(sqlite3.ProgrammingError):  # It has been closed.
                self.connection.set_trace_callback(None)

    def mark(self) -> None:
        self.rows("SAVEPOINT tallystick_mark")

    def keep_since_the_mark(self) -> None:
        """Raises if the transaction that it was in has ended."""
        self.rows("RELEASE tallystick_mark")

    def go_back_to_the_mark(self) -> bool:
        """False if the transaction that it was in has ended."""
        with suppress(Exception):
            self.rows("ROLLBACK TO tallystick_mark")
            return True
        return False

    def prepare(self) -> None:
        self._make_durable()
        apply_migrations(self, self._list_migrations(), self.name)

    def read_format_version(self) -> int:
        """The earliest stores of format 1 lack `tallystick_custody`. Step 1 adds only the tables that are missing."""
        if not self.has("tallystick_custody"):
            return 0
        if not (version := self.rows("SELECT max(version) FROM tallystick_format")[0][0]):
            raise Damaged(f"{self.name}: the table tallystick_format is empty")
        return int(version)

    def lock_for_migration(self) -> AbstractContextManager[None]:
        return self.transaction()

    def run_migration_sql(self, sql: str) -> None:
        for statement in sql.split(";"):
            self.rows(statement)

    def write_format_version(self, version: int) -> None:
        self.run_migration_sql(f"DELETE FROM tallystick_format; INSERT INTO tallystick_format VALUES ({version})")

    def _list_migrations(self) -> list[Migration]:
        return MIGRATIONS

    def _make_durable(self) -> None:
        self.rows("PRAGMA synchronous = FULL")

    def _begin(self, write: bool) -> None:
        self.rows("BEGIN IMMEDIATE" if write else "BEGIN")

    def _has_begun(self) -> bool:
        return bool(self.connection.in_transaction)

    def _is_still_ours(self) -> bool:
        return self._has_begun()

    def _commit(self) -> None:
        self.rows("COMMIT")
