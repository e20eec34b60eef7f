"""Behind PgBouncer, the log works in session mode, refuses the other modes, and leaves no session state behind."""

import threading
import uuid
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from tallystick import Action, Done, Log, TallystickError
from tallystick.log.postgres.connections import connect, pool
from tallystick.log.server import Server

from databases import free_port
from forgetting import a_run, erase
from payments import attempt
from pgbouncer import run_pgbouncer
from support import tallystick

POOL_SIZE = 3
SESSION_STATE = """SELECT name || ' = ' || setting FROM pg_settings
        WHERE source = 'session' AND name != 'transaction_read_only'  -- Every transaction resets that one.
    UNION ALL SELECT 'prepared ' || name FROM pg_prepared_statements
    UNION ALL SELECT 'cursor ' || name FROM pg_cursors WHERE is_holdable
    UNION ALL SELECT 'lock ' || objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""


def add_schema(url):
    return f"{url}?schema=s{uuid.uuid4().hex}"


def read_session_state(url):
    """Return the settings, prepared statements, cursors and locks that other clients of the pool would get."""
    with ExitStack() as stack:  # Each open transaction pins another backend.
        clients = [stack.enter_context(psycopg.connect(url, application_name="other")) for _ in range(POOL_SIZE)]
        return {row[0] for client in clients for row in client.execute(SESSION_STATE)} - {"application_name = other"}


@contextmanager
def run_other_clients(url, client_count):
    stop, errors = threading.Event(), []

    def run_queries():
        try:
            with psycopg.connect(url, autocommit=True, prepare_threshold=None) as client:
                while not stop.is_set():
                    client.execute("SELECT pg_sleep(random() / 500) FROM other_clients_table")
        except psycopg.Error as error:
            errors.append(error)

    threads = [threading.Thread(target=run_queries) for _ in range(client_count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert errors == []


@pytest.fixture(autouse=True)
def _create_other_clients_table(postgres):
    postgres.sql("CREATE TABLE IF NOT EXISTS public.other_clients_table AS SELECT 1")
    yield
    pool.close()


@pytest.mark.parametrize("client_count", [0, 1, 6])
@pytest.mark.parametrize("round_robin", [0, 1])
def test_transaction_mode_is_refused_and_leaks_nothing(postgres, tmp_path, monkeypatch, round_robin, client_count):
    with run_pgbouncer(postgres, "transaction", default_pool_size=POOL_SIZE, server_round_robin=round_robin) as url:
        assert read_session_state(url) == set()
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", add_schema(url))
        with run_other_clients(url, client_count):
            for _ in range(20):
                with pytest.raises(TallystickError, match="pool_mode = session"):
                    Log.init(tmp_path / "home")
        assert read_session_state(url) == set()


@pytest.mark.parametrize("pool_mode", ["transaction", "statement"])
def test_collector_refuses_to_start_behind_a_shared_pool(postgres, tmp_path, monkeypatch, pool_mode):
    with run_pgbouncer(postgres, pool_mode, default_pool_size=1) as url:
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", add_schema(url))
        assert "connection pooler" in tallystick("serve", "--port", 0, "--home", tmp_path / "home", code=2).err


def test_session_mode_works_beside_other_clients(postgres, tmp_path, monkeypatch):
    with run_pgbouncer(postgres, "session") as url, run_other_clients(url, 2):
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", add_schema(url))
        with Log.init(tmp_path / "home") as log:
            assert isinstance(a_run(log.home, "order-1")[1], Done)
            assert erase(log).runs == 1
            assert log.audit(workers=1).findings == []
        pool.close()
        assert read_session_state(url) == set()


@pytest.mark.parametrize("client_count", [0, 4])
def test_action_database_works_in_transaction_mode_and_leaks_nothing(postgres, recorder, client_count):
    table = f"refunds_{uuid.uuid4().hex}"
    postgres.sql(f"CREATE TABLE public.{table} (key text, cents int)")

    def commit(request):
        request.db.execute(f"INSERT INTO {table} VALUES (%s, %s)", [request.idempotency_key, 1999])

    def observe(request):
        row = request.db.execute(f"SELECT cents FROM {table} WHERE key = %s", [request.idempotency_key]).fetchone()
        return row and {"cents": row[0]}

    with run_pgbouncer(postgres, "transaction", default_pool_size=POOL_SIZE, server_round_robin=1) as url:
        callbacks = {"commit": commit, "observe": observe, "policy": lambda _: True}
        action = Action("refund", database=lambda: psycopg.connect(url), **callbacks)
        with run_other_clients(url, client_count):
            outcomes = [attempt(recorder, action, resource=f"{table}-{index % 8}")[1] for index in range(16)]
        assert [getattr(outcome, "repeated", outcome) for outcome in outcomes] == [False] * 8 + [True] * 8
        assert read_session_state(url) == set()
    assert postgres.sql(f"SELECT count(*) FROM public.{table}") == [(8,)]


def test_pooler_that_restarts_in_transaction_mode_is_refused(postgres):
    port = free_port()
    with run_pgbouncer(postgres, "session", port=port) as url:
        server = Server.parse(add_schema(url), "url")
        pool.give_back(server, pool.take(server))
    with run_pgbouncer(postgres, "transaction", port=port), pytest.raises(TallystickError, match="connection pooler"):
        pool.take(server)


def test_direct_connection_opens_no_second_connection(postgres, monkeypatch):
    monkeypatch.delattr(psycopg, "connect")
    connect(Server.parse(f"{postgres.url}?application_name={uuid.uuid4().hex}", "url")).close()
