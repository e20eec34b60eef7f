"""A service's claims in PostgreSQL: in a schema of their own, or beside the tables that an action changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from tallystick.contract.findings import TallystickError
from tallystick.log.claim_tables import Tables
from tallystick.log.migrator import Migration
from tallystick.log.postgres import upkeep
from tallystick.log.postgres.connections import SILENCE_SECONDS, WAIT_SECONDS, explained, pool
from tallystick.log.postgres.session import Session
from tallystick.log.server import Server

_MIGRATING = int.from_bytes(b"TalyClai")
_ACTION_SECONDS = 300  # For which an action's callback may say nothing to its database, while it has the lock.
# LOCK takes no snapshot, so at any level of isolation the reads that follow see the last writer's rows.
_LOCK_ALL_WRITERS = "LOCK TABLE tallystick_format IN SHARE ROW EXCLUSIVE MODE"
_WAIT_FOR_TABLE_LOCK = "LOCK TABLE tallystick_format IN ROW EXCLUSIVE MODE"
_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '{}s'"
_COMMIT_DURABLY = (
    "SELECT set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
)
# A commit runs a held cursor to its end, and so fails while this one is open.
_LATCH = "DECLARE tallystick_latch CURSOR WITH HOLD FOR SELECT current_setting('an action must not commit')"
# Wherever on the search path they already are, since a schema that is made later can come before it. Never in a log's.
_WHERE_CLAIMS_GO = """SELECT name::text FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (name, position)
    WHERE NOT EXISTS (SELECT FROM pg_indexes WHERE schemaname = name AND indexname = 'mentions_by_run')
    ORDER BY EXISTS (SELECT FROM pg_tables WHERE schemaname = name AND tablename = 'tallystick_claims') DESC,
        position"""


class _InPostgres(Tables):
    _session: Session
    _schema: str
    _FORMAT_1_ADDITIONS = """ALTER TABLE tallystick_openings ADD rowid BIGINT GENERATED ALWAYS AS IDENTITY UNIQUE,
        ALTER subject SET STATISTICS 0, ALTER sealed SET STATISTICS 0"""

    @contextmanager
    def _using(self) -> Iterator[Session]:
        with explained(self.name):
            yield self._session

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self._using() as session:
            return list(session.rows(sql, *values))

    def stream(self, sql: str) -> Iterator[Any]:
        return self._session.stream(sql)

    def run_for_each(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        with self._using() as session:
            session.run_for_each(sql, rows)

    def has(self, table: str) -> bool:
        with self._using() as session:
            return upkeep.has_table(session, self._schema, table)

    def read_server_time(self) -> int:
        return int(self.rows("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint")[0][0]) * 1000

    def scrub(self) -> bool:
        with self._using() as session:
            return upkeep.vacuum(session, self._schema, ["tallystick_openings"])

    def _list_migrations(self) -> list[Migration]:
        first_step, *later_steps = super()._list_migrations()
        return [f"{first_step}; {self._FORMAT_1_ADDITIONS}", *later_steps]

    def run_migration_sql(self, sql: str) -> None:
        with self._using() as session:
            session.execute(sql.replace("BLOB", "BYTEA"))

    @contextmanager
    def lock_for_migration(self) -> Iterator[None]:
        """It takes an advisory lock first, because the table that writers lock may not exist yet."""
        with self._using() as session:
            self._is_in_transaction = True
            try:
                session.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_MIGRATING})")
                upkeep.make_schema(session, self._schema)
                session.execute(f"SET LOCAL search_path = {upkeep.quoted(self._schema)}")
                if self.has("tallystick_format"):
                    session.execute(_LOCK_ALL_WRITERS)
                yield
                session.commit()
            except BaseException:
                session.try_or_hang_up("ROLLBACK")
                raise
            finally:
                self._is_in_transaction = False

    def _make_durable(self) -> None:
        """Do nothing: `synchronous_commit` is set for each pooled connection, and for each transaction in a target."""

    def _has_begun(self) -> bool:
        return self._session.connection.info.transaction_status != TransactionStatus.IDLE

    def _commit(self) -> None:
        with self._using() as session:
            session.commit()


class _UnpreparedSession(Session):
    """Prepares no statement, because a transaction pooler would leave it on another client's connection."""

    def _run(self, sql: str, values: Sequence[Any] | None = None, **how: bool | None) -> psycopg.RawCursor[Any]:
        return super()._run(sql, values, **how | {"prepare": False})


class InATarget(_InPostgres):
    """If an action rolls our transaction back, the next that psycopg begins for it is read-only.

    That is set on the client, since a setting of the session could reach other clients of a pooler.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._session = _UnpreparedSession(connection)

    def prepare(self) -> None:
        with explained(self.name):
            self.connection.commit()  # Whatever set it up.
            self.connection.autocommit = True
            if not (found := self._session.row(_WHERE_CLAIMS_GO)):
                raise TallystickError(f"{self.name}: its search path has no schema that claims can go in")
            self._schema = found[0]
            super().prepare()
            self.connection.autocommit = False

    def rows(self, sql: str, *values: Any) -> list[Any]:
        if not self._is_in_transaction:
            with explained(self.name):
                self.connection.rollback()  # A callback's reads have begun one, and may have failed in it.
        found = super().rows(sql, *values)
        if not self._is_in_transaction:
            with explained(self.name):
                self.connection.commit()
        return found

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        try:
            with super().transaction(write=write):
                yield
        finally:
            if not self._is_in_transaction:
                with suppress(psycopg.Error):  # It has been closed.
                    self.connection.read_only = None

    @contextmanager
    def latched(self) -> Iterator[None]:
        with self._using() as session:
            session.execute(_LATCH)
        yield
        with self._using() as session:
            session.execute("CLOSE tallystick_latch")

    def _is_still_ours(self) -> bool:
        return self._has_begun() and self.rows("SELECT current_setting('transaction_read_only')") == [("off",)]

    def _begin(self, write: bool) -> None:
        with self._using() as session:
            self.connection.rollback()  # A callback's reads have begun one.
            self.connection.read_only = True
            (isolation_level,) = session.row("SHOW transaction_isolation")
            # At a stricter level, the statement that waits for an advisory lock would fix a snapshot from before it.
            if self.lock_names is None or isolation_level != "read committed":
                locks = [_LOCK_ALL_WRITERS]
            else:
                lock_ids = sorted(int.from_bytes(sha256(name.encode()).digest()[:7]) for name in self.lock_names)
                locks = [_WAIT_FOR_TABLE_LOCK, *(f"SELECT pg_advisory_xact_lock({each})" for each in lock_ids)]
            timeouts = f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'", _IDLE_TIMEOUT.format(_ACTION_SECONDS)
            session.execute("; ".join(["SET TRANSACTION READ WRITE", *timeouts, *locks, _COMMIT_DURABLY]))


class OnAServer(_InPostgres):
    """It has one of the pool's connections only for a statement or a transaction, and so not while a target is slow."""

    _FORMAT_1_ADDITIONS = f"""{_InPostgres._FORMAT_1_ADDITIONS};
        CREATE TABLE tallystick_store (id TEXT NOT NULL, owner TEXT NOT NULL)"""

    def __init__(self, server: Server) -> None:
        super().__init__(None, server)
        self._server, self._schema, self._has_one = server, server.schema, False

    @contextmanager
    def _using(self) -> Iterator[Session]:
        if self._has_one:
            with explained(self.name):
                yield self._session
            return
        connection = pool.take(self._server)
        self._session, self._has_one = Session(connection), True
        try:
            with explained(self.name):
                yield self._session
        finally:
            self._has_one = False
            pool.give_back(self._server, connection)

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        with self._using(), super().transaction(write=write):
            yield

    def _begin(self, write: bool) -> None:
        with self._using() as session:
            reading = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
            session.execute(
                f"BEGIN; {_IDLE_TIMEOUT.format(SILENCE_SECONDS)}; {_LOCK_ALL_WRITERS}" if write else reading
            )
