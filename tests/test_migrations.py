"""The migration mechanism on the PostgreSQL log and on claim stores. `test_log` covers the SQLite log."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg
import pytest

from tallystick import Log, Recorder, TallystickError
from tallystick.log import claim_locations, claim_tables
from tallystick.log.connections import disconnect
from tallystick.log.database import open_database
from tallystick.log.postgres import schema
from tallystick.log.postgres.connections import pool
from tallystick.log.server import Server

from databases import sql_on
from payments import attempt


@pytest.fixture
def server(postgres):
    return Server.parse(postgres.new_url(), "url")


@pytest.fixture(params=["directory", "sqlite target", "server", "postgres target"])
def open_claims(request, tmp_path):
    """Return a context manager that opens and migrates one claim store."""
    kind = request.param
    server = request.getfixturevalue("server") if kind in ("server", "postgres target") else None
    if kind == "postgres target":
        sql_on(server, f"CREATE SCHEMA {server.schema}")

    @contextmanager
    def open_store():
        if kind == "directory":
            tables = claim_locations.in_a_folder(tmp_path / "state")
            yield tables
            disconnect(tables.connection)
        elif kind == "server":
            (tables := claim_locations.on_a_server(server)).prepare()
            yield tables
        else:
            options = f"-c search_path={server.schema}" if server else None
            connection = (
                psycopg.connect(server.url, options=options) if server else sqlite3.connect(tmp_path / "db", 30)
            )
            with closing(connection):
                (tables := claim_locations.in_a_target(connection)).prepare()
                yield tables

    return open_store


def test_claims_migration_is_applied_once_and_whole_or_not_at_all(open_claims, monkeypatch):
    current_steps, fill_calls = claim_tables.MIGRATIONS, []
    step = "ALTER TABLE tallystick_tombstones ADD extra BIGINT"

    def fill_extra(tables):
        fill_calls.append(1)
        tables.rows("UPDATE tallystick_tombstones SET extra = 7")

    def read_tombstones(_=None):
        with open_claims() as tables:
            return tables.rows("SELECT * FROM tallystick_tombstones")

    with open_claims() as tables, tables.transaction():
        tables.rows("INSERT INTO tallystick_tombstones VALUES ('intent', 'cancelled')")
    monkeypatch.setattr(claim_tables, "MIGRATIONS", [*current_steps, step, lambda _: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        read_tombstones()
    monkeypatch.setattr(claim_tables, "MIGRATIONS", current_steps)
    assert read_tombstones() == [("intent", "cancelled")]

    monkeypatch.setattr(claim_tables, "MIGRATIONS", [*current_steps, step, fill_extra])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read_tombstones, range(4))) == [[("intent", "cancelled", 7)]] * 4
    assert len(fill_calls) == 1

    monkeypatch.setattr(claim_tables, "MIGRATIONS", current_steps)
    with pytest.raises(TallystickError, match=f"is in format {len(current_steps) + 2}.*upgrade"):
        read_tombstones()


def test_postgres_log_migration_is_applied_once_and_whole_or_not_at_all(server, monkeypatch):
    open_database(server, "create").close()
    current_steps, fill_calls, step = schema.MIGRATIONS, [], "ALTER TABLE cursors ADD extra bigint"

    def open_with(steps):
        monkeypatch.setattr(schema, "MIGRATIONS", steps)
        pool.close()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda use: open_database(server, use).close(), ["read", "write"] * 2))
        return sql_on(server, "SELECT version FROM format")

    with pytest.raises(ZeroDivisionError):
        open_with([*current_steps, step, lambda _: 1 / 0])
    assert open_with(current_steps) == [(len(current_steps),)]
    assert open_with([*current_steps, step, fill_calls.append]) == [(len(current_steps) + 2,)]
    assert (len(fill_calls), sql_on(server, "SELECT extra FROM cursors")) == (1, [])
    with pytest.raises(TallystickError, match="upgrade it"):
        open_with(current_steps)


def test_postgres_log_is_not_migrated_under_a_connected_writer(server, monkeypatch):
    with closing(open_database(server, "create")):
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "ALTER TABLE cursors ADD extra bigint"])
        with pytest.raises(TallystickError, match="while an earlier release has it open"):
            open_database(server, "write")


def test_claims_that_are_copied_to_a_backup_still_refuse_another_spelling(tmp_path, payments):
    with Log.init(tmp_path / "home") as log, Recorder(log.home) as recorder:
        attempt(recorder, payments.action())
        log.backup(tmp_path / "backup")
    with Recorder(shutil.copytree(tmp_path / "backup", tmp_path / "copy")) as recorder:
        assert attempt(recorder, payments.action(), resource="ORDER-1")[1].cause == "ambiguous_id"
