"""An action with a `database` that commits or rolls back by itself must not part its change from its claim."""

import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from tallystick import Declined, Done, Refused, Unknown
from tallystick.log.server import Server

from databases import sql_on
from payments import assert_stopped, attempt, raising

ERRORS = sqlite3.Error, psycopg.Error


MODES = {"sqlite": {}, "sqlite with no isolation level": {"isolation_level": None}}
if sys.version_info >= (3, 12):
    MODES |= {f"sqlite with autocommit {each}": {"autocommit": each} for each in (True, False)}
only_on_postgres = pytest.mark.parametrize("connect", ["postgres"], indirect=True)
only_on_sqlite = pytest.mark.parametrize("connect", MODES, indirect=True)


@pytest.fixture(params=[*MODES, "postgres"])
def connect(request, tmp_path):
    if request.param == "postgres":
        books = Server.parse(request.getfixturevalue("postgres").new_url(), "url")
        sql_on(books, f"CREATE SCHEMA {books.schema}")
        return lambda: psycopg.connect(books.url, options=f"-c search_path={books.schema}")
    return lambda: sqlite3.connect(tmp_path / "books.db", **MODES[request.param])


@pytest.fixture
def paid(connect):
    def count():
        with closing(connect()) as db:
            return db.execute("SELECT count(*) FROM paid").fetchone()[0]

    with closing(connect()) as db:
        db.execute("CREATE TABLE paid (key TEXT NOT NULL)"), db.commit()
    return count


@pytest.fixture
def action(payments, connect, paid):
    def observe(request):
        found = request.db.execute(f"SELECT 1 FROM paid WHERE key = '{request.idempotency_key}'").fetchone()
        return found and request.proposal

    def made(steps, **given):
        def commit(request):
            for step in steps:
                step(request)

        return payments.action(commit=commit, **{"observe": observe, "database": connect} | given)

    return made


def pay(request):
    request.db.execute(f"INSERT INTO paid VALUES ('{request.idempotency_key}')")


def commit(request):
    request.db.commit()


def roll_back(request):
    request.db.rollback()


def close(request):
    request.db.close()


def pay_in_a_block(request):
    with request.db:
        pay(request)


def running(statement):
    return lambda request: request.db.execute(statement)


def quietly(step):
    def tried(request):
        with suppress(*ERRORS):
            step(request)

    return tried


ENDINGS = {
    "commits": [pay, commit],
    "commits first": [commit, pay],
    "commits in SQL": [pay, running("END")],
    "uses with": [pay_in_a_block],
    "rolls back": [pay, roll_back],
    "pays after rolling back": [roll_back, pay],
    "repeats a statement after rolling back": [pay, roll_back, pay, commit],
    "rolls back in SQL": [pay, running("ROLLBACK"), pay, commit],
    "begins anew": [roll_back, running("BEGIN"), pay, commit],
    "begins with a savepoint": [roll_back, running("SAVEPOINT s"), pay, running("RELEASE s"), commit],
    "repeats a savepoint": [*(kept := [running("SAVEPOINT s"), pay, running("RELEASE s")]), roll_back, *kept],
    "uses with after rolling back": [roll_back, pay_in_a_block],
}


@pytest.mark.parametrize("steps", ENDINGS.values(), ids=ENDINGS)
def test_one_that_ends_the_transaction_changes_nothing(recorder, action, paid, steps, caplog):
    stop = attempt(recorder, action(steps))[1]
    assert (type(stop), stop.stop_reason, paid()) == (Refused, "internal_error", 0)
    assert "raised TriedToEndTheTransaction" in caplog.text
    assert (attempt(recorder, action([pay]))[1].repeated, paid()) == (False, 1)


@pytest.mark.parametrize("last", [close, raising(Declined), raising(KeyboardInterrupt)])
def test_nor_if_it_hides_the_errors(recorder, action, paid, last):
    steps = [pay, quietly(commit), roll_back, quietly(pay), quietly(commit), last]
    with suppress(KeyboardInterrupt):
        assert type(attempt(recorder, action(steps))[1]) is Refused
    assert paid() == 0
    assert (attempt(recorder, action([pay]))[1].repeated, paid()) == (False, 1)


def test_one_that_hides_a_failed_commit_and_returns_is_told_the_truth(recorder, action, paid):
    """SQLite's transaction goes on, and PostgreSQL's is gone."""
    outcome = attempt(recorder, action([pay, quietly(running("COMMIT"))]))[1]
    assert (type(outcome), paid()) in ((Done, 1), (Refused, 0))


def test_nothing_is_paid_after_a_statement_that_fails_has_ended_it(recorder, action, paid):
    steps = [pay, quietly(running("INSERT OR ROLLBACK INTO paid VALUES (NULL)")), pay]
    assert (type(attempt(recorder, action(steps))[1]), paid()) == (Refused, 0)


def test_those_that_roll_back_do_not_pay_beside_one_that_does_not(recorder, action, paid):
    racers = [action([roll_back, lambda _: time.sleep(0.05), pay, commit])] * 3 + [action([pay])]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: attempt(recorder, racers[number % 4], key=number // 4), range(12)))
    assert paid() == 3


@pytest.mark.parametrize("steps", [[raising(Declined)], *([pay, end, raising(Declined)] for end in (roll_back, close))])
def test_decline_that_leaves_nothing_is_refused(recorder, action, paid, steps):
    stop = attempt(recorder, action(steps))[1]
    assert (type(stop), stop.stop_reason, paid()) == (Refused, "validation_failed", 0)


def test_decline_is_refused_when_resource_already_has_expected_state(recorder, action, paid):
    declining = action([raising(Declined)], observe=lambda request: request.proposal, observe_scope="resource")
    stop = attempt(recorder, declining)[1]
    assert (type(stop), stop.stop_reason, paid()) == (Refused, "validation_failed", 0)


def test_failure_that_leaves_nothing_is_refused(recorder, action, paid):
    stop = attempt(recorder, action([pay, raising(RuntimeError)]))[1]
    assert (type(stop), paid()) == (Refused, 0)


@pytest.mark.parametrize("error", [TimeoutError, Declined])
def test_write_outside_the_transaction_is_observed_after_a_failure(recorder, action, payments, error):
    failing = action([payments.commit, raising(error)], observe=payments.observe)
    assert [attempt(recorder, failing)[1].repeated for _ in range(3)] == [False, True, True]
    assert len(payments.paid) == 1


def test_write_outside_the_transaction_stays_in_doubt_when_observe_reads_state(recorder, action, payments):
    def observe(_):
        return payments.paid[0][1] if payments.paid else {"cents": 0}

    failing = action([payments.commit, raising(TimeoutError)], observe=observe, observe_scope="resource")
    assert [type(attempt(recorder, failing)[1]) for _ in range(2)] == [Unknown, Unknown]
    assert len(payments.paid) == 1


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [({}, Done), ({"observe_before_commit": False}, Done), ({"observe_scope": "resource"}, Unknown)],
)
def test_write_outside_the_transaction_is_observed_when_the_database_rejects_the_commit(
    recorder, action, connect, payments, declaration, expected
):
    def connect_with_foreign_keys():
        connection = connect()
        if isinstance(connection, sqlite3.Connection):
            with suppress(sqlite3.Error):  # The pragma is ignored inside a transaction.
                connection.execute("ROLLBACK")
            connection.execute("PRAGMA foreign_keys = ON")
        return connection

    with closing(connect()) as db:
        db.execute("CREATE TABLE child (id INT PRIMARY KEY, parent INT REFERENCES child DEFERRABLE INITIALLY DEFERRED)")
        db.commit()
    steps = [payments.commit, running("INSERT INTO child VALUES (1, 2)")]
    failing = action(steps, observe=payments.observe, database=connect_with_foreign_keys, **declaration)
    assert [type(attempt(recorder, failing)[1]) for _ in range(2)] == [expected] * 2
    assert len(payments.paid) == 1


def test_write_outside_the_transaction_is_found_after_an_interrupt(recorder, action, payments):
    interrupted = action([payments.commit, raising(KeyboardInterrupt)], observe=payments.observe)
    with pytest.raises(KeyboardInterrupt):
        attempt(recorder, interrupted)
    assert [each.outcome for each in recorder.reconcile(interrupted, older_than=0)] == ["open"]
    assert_stopped(attempt(recorder, interrupted)[1], Unknown, "found_at_target")
    assert len(payments.paid) == 1


def while_reading(*steps):
    def read(request):
        cursor = request.db.execute("SELECT 1 FROM tallystick_claims UNION ALL SELECT 2 UNION ALL SELECT 3")
        for _ in cursor:
            for step in steps:
                step(request)

    return read


def test_a_step_can_fail_inside_a_savepoint(recorder, action, paid):
    failing = quietly(running("INSERT INTO paid VALUES (NULL)"))
    steps = [while_reading(running("SAVEPOINT s"), pay, failing, running("ROLLBACK TO s")), pay]
    assert ([attempt(recorder, action(steps))[1].repeated for _ in range(2)], paid()) == ([False, True], 1)


@pytest.mark.parametrize(
    ("last", "stop_reason"), [(raising(Declined), "validation_failed"), (commit, "internal_error")]
)
def test_an_unfinished_cursor_does_not_hold_up_the_refusal(recorder, action, paid, last, stop_reason):
    assert (attempt(recorder, action([while_reading(pay, last)]))[1].stop_reason, paid()) == (stop_reason, 0)


def test_an_error_that_the_caller_is_handling_keeps_its_frames(recorder, action):
    try:
        raising(earlier := OSError())()
    except OSError:
        attempt(recorder, action([raising(Declined)]))
    assert earlier.__traceback__.tb_next.tb_frame.f_locals["_"] == ()


@pytest.mark.parametrize("end", [commit, roll_back])
def test_a_check_that_ends_the_transaction_lets_no_race_pay_twice(recorder, action, paid, end):
    def policy(request):
        end(request), request.db.execute("SELECT 1").fetchall()
        return True

    with ThreadPoolExecutor(4) as pool:
        done = list(pool.map(lambda n: attempt(recorder, action([pay], policy=policy), key=n // 4)[1], range(12)))
    assert (set(map(type, done)), paid()) == ({Done}, 3)


@only_on_postgres
@pytest.mark.parametrize("way_out", ["ROLLBACK; BEGIN", "ROLLBACK AND CHAIN"])
@pytest.mark.parametrize("then", [[], [close], [raising(RuntimeError)], [raising(Declined)]])
def test_one_that_gets_out_is_not_asked_again(recorder, action, paid, way_out, then):
    steps = [running(way_out), pay, commit, *then]
    assert ([attempt(recorder, action(steps))[1].repeated for _ in range(2)], paid()) == ([False, True], 1)


@only_on_postgres
def test_nor_if_what_it_left_cannot_be_observed(recorder, action, paid):
    steps = [running("ROLLBACK; BEGIN"), pay, commit]
    unobservable = action(steps, observe=lambda request: raising(OSError)() if paid() else None)
    assert type(attempt(recorder, unobservable)[1]) is Unknown
    assert (type(attempt(recorder, action(steps))[1]), paid()) == (Done, 1)


@only_on_sqlite
def test_the_targets_own_authorizer_stays(recorder, action, connect, paid):
    def guarded():
        db = connect()
        db.set_authorizer(lambda what, table, *_: (what, table) == (sqlite3.SQLITE_INSERT, "paid"))
        return db

    assert (type(attempt(recorder, action([pay], database=guarded))[1]), paid()) == (Refused, 0)
