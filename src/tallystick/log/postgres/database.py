"""The log's database on a server that the writers of many homes share. `log.database` says what each method does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import TYPE_CHECKING

import psycopg

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.log.migrator import apply_migrations
from tallystick.log.postgres import schema, upkeep
from tallystick.log.postgres.connections import SILENCE_SECONDS, connect, explain, explained, pool
from tallystick.log.postgres.session import Session
from tallystick.log.server import Server

if TYPE_CHECKING:
    from tallystick.log.database import Use


class Postgres(Session):
    _is_open = False

    def __init__(self, server: Server, use: "Use") -> None:
        self.place, self._is_pooled = server, use == "read"
        self._connection = pool.take(server) if self._is_pooled else connect(server)
        super().__init__(self._connection)
        self._is_open = True
        digest = sha256(f"tallystick {server.schema}".encode()).digest()
        self._write_lock, self._open_lock = int.from_bytes(digest[:7]), int.from_bytes(digest[7:14])
        try:
            with explained(server):
                if not self._connection.is_checked:
                    self._prepare(create=use == "create")
                if not self._is_pooled:  # After `_prepare`, since a migration is refused while this lock is held.
                    self.execute(f"SELECT pg_advisory_lock_shared({self._open_lock})")
        except BaseException:
            self.close()
            raise

    def _prepare(self, *, create: bool) -> None:
        if not (create or upkeep.has_table(self, self.place.schema, "format")):
            raise Damaged(f"{self.place}: the log is missing")
        apply_migrations(self, schema.MIGRATIONS, self.place)
        self._connection.is_checked = True

    def read_format_version(self) -> int:
        if not upkeep.has_table(self, self.place.schema, "format"):
            return 0
        (version,) = self.row(f'SELECT max(version) FROM "{self.place.schema}".format')
        if not version:
            raise Damaged(f"{self.place}: holds no log; it was emptied or replaced")
        return int(version)

    @contextmanager
    def lock_for_migration(self) -> Iterator[None]:
        """A writer checks the format only when it connects, so one of an earlier release must not be connected."""
        with self.lock(), self.transaction(write=True):
            self.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            version = self.read_format_version()
            is_outdated = 0 < version < len(schema.MIGRATIONS)
            if is_outdated and not self.row("SELECT has_table_privilege('format', 'DELETE')")[0]:
                raise TallystickError(
                    f"{self.place}: is in format {version}, and this role may not upgrade it; open it once with the "
                    "role that owns it"
                )
            if is_outdated and not self.row(f"SELECT pg_try_advisory_xact_lock({self._open_lock})")[0]:
                raise TallystickError(
                    f"{self.place}: cannot be upgraded from format {version} while an earlier release has it open; "
                    "stop the collectors and whatever else writes to it"
                )
            upkeep.make_schema(self, self.place.schema)
            yield

    def run_migration_sql(self, sql: str) -> None:
        self.execute(sql)

    def write_format_version(self, version: int) -> None:
        self.execute(f"DELETE FROM format; INSERT INTO format VALUES ({version})")

    @property
    def is_lost(self) -> bool:
        return self._connection.is_lost

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The session's own, so that a connection which has lost the lock cannot write either."""
        silence = "set_config('idle_session_timeout', '{0}s', false), "
        silence += "set_config('idle_in_transaction_session_timeout', '{0}s', false)"
        try:
            with explained(self.place):
                self.execute(f"SELECT pg_advisory_lock({self._write_lock}), {silence.format(SILENCE_SECONDS)}")
            yield
        finally:
            self.try_or_hang_up(f"SELECT pg_advisory_unlock({self._write_lock}), {silence.format(0)}")

    def require_alone(self) -> None:
        """Until this one is closed, no other writer can open the log."""
        with explained(self.place):
            if not self.row(f"SELECT pg_try_advisory_lock({self._open_lock})")[0]:
                raise TallystickError(f"{self.place}: is in use; stop the collectors and whatever else writes to it")

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        try:
            self.execute("BEGIN" if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
            self.commit()
        except BaseException as error:
            self.try_or_hang_up("ROLLBACK")
            raise explain(self.place, error) from None

    def version(self) -> object:
        """Finding out would cost as much as catching up."""
        return object()

    def require_in_place(self) -> None:
        """The server does not let a database go while it is open."""

    def settle(self) -> None:
        """A commit whose wait for a standby was cut short can be read. The next one that writes waits for both."""
        self.execute("UPDATE format SET version = version")

    def scrub(self) -> bool:
        with explained(self.place):
            return upkeep.vacuum(self, self.place.schema, schema.REWRITTEN)

    def altered(self) -> list[str]:
        return schema.altered(self)

    def corruption(self) -> list[str]:
        return schema.corruption(self)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            if self._is_pooled:
                pool.give_back(self.place, self._connection)
            else:
                with suppress(psycopg.Error):  # The server would let go only a moment after the close.
                    self.execute("SELECT pg_advisory_unlock_all()")
                self._connection.close()

    def __del__(self) -> None:
        if self._is_open and self._is_pooled:
            self.close()
