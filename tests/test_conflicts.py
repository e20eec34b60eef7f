"""Operations that resemble or compete with one another: spellings of an id, one resource, and another caller."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from hypothesis import given, strategies

from tallystick import Declined, Done, Log, Recorder, Refused, Trust, Unknown
from tallystick.contract import instants
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import key_entry
from tallystick.hooks.results import result_of
from tallystick.log.server import Server
from tallystick.service.identity import fold_identifier

from databases import sql_on
from payments import ORDER, WHO, answers, assert_sound, assert_stopped, attempt, raising

SPELLINGS = [
    ("order-1", "Order-1"),
    ("ORDER-1", "order-1"),
    ("order-1", " order-1\t\n"),
    ("order-1", "order-1\u00a0"),
    *(("order-1", f"order{dash}1") for dash in "\u2010\u2011\u2013\u2014\u2212\uff0d\u207b"),
    ("order-1", "\uff4f\uff52\uff44\uff45\uff52-\uff11"),
    ("order-1", "\ufefforder-1\u200b"),
    ("caf\u00e9", "cafe\u0301"),
    ("stra\u00dfe", "STRASSE"),
    (123, "123 "),
    (("eu", "order-1"), ("EU ", "order-1\n")),
]


@pytest.mark.parametrize(("first", "second"), SPELLINGS, ids=ascii)
def test_later_spelling_of_a_resource_is_refused(recorder, own_log, payments, first, second):
    attempt(recorder, payments.action(), resource=first)
    run, outcome = attempt(recorder, payments.action(), resource=second)
    assert_stopped(outcome, Refused, "ambiguous_id")
    assert (len(payments.paid), assert_sound(own_log, run).unresolved) == (1, {})
    assert attempt(recorder, payments.action(), resource=first)[1].repeated


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"key": "a"}, {"key": "A", "resource": "order-2"}),
        ({"key": "a"}, {"key": "b", "resource": "Order-1"}),
        ({}, {"who": WHO | {"tenant": "Shop-1"}}),
    ],
)
def test_later_spelling_of_a_key_or_tenant_is_refused(recorder, payments, first, second):
    attempt(recorder, payments.action(), **first)
    assert_stopped(attempt(recorder, payments.action(), **second)[1], Refused, "ambiguous_id")


@pytest.mark.parametrize("resource", ["order 1", "order_1", "order1", "#order-1", "order-01", "\u00f6rder-1"])
def test_different_ids_are_separate_operations(recorder, payments, resource):
    assert [attempt(recorder, payments.action(), resource=each)[1].repeated for each in ("order-1", resource)] == [
        False
    ] * 2


@pytest.mark.parametrize("is_first_exact", [True, False])
def test_exact_keys_make_spellings_separate_operations(recorder, payments, is_first_exact):
    attempt(recorder, payments.action(exact_keys=is_first_exact), resource="Order-1")
    assert not attempt(recorder, payments.action(exact_keys=True), resource="order-1")[1].repeated
    assert attempt(recorder, payments.action(exact_keys=True), resource="Order-1")[1].repeated
    assert len({key for key, _ in payments.paid}) == 2


def test_declined_spelling_does_not_block_the_right_one(recorder, payments):
    attempt(recorder, payments.action(commit=raising(Declined)), resource="Order-1")
    attempt(recorder, payments.action(policy=answers(True, True, False)), resource="ORDER-1")
    assert type(attempt(recorder, payments.action())[1]) is Done


def test_racing_spellings_pay_once(recorder, payments):
    spellings = ["order-1", "Order-1", "ORDER-1", "order-1 "]
    action = payments.action(observe_before_commit=False)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda each: attempt(recorder, action, resource=each)[1], spellings))
    assert (sorted(type(each).__name__ for each in outcomes), len(payments.paid)) == (["Done", *["Refused"] * 3], 1)


@pytest.mark.sqlite
def test_spelling_of_an_operation_that_a_release_committed_is_refused(tmp_path, payments):
    with Recorder(shutil.copytree(Path(__file__).parent / "formats/4/home", tmp_path / "home")) as recorder:
        assert_stopped(attempt(recorder, payments.action(), resource="Order-1")[1], Refused, "ambiguous_id")


@given(strategies.text(strategies.characters(codec="utf-8")))
def test_folding_ignores_surrounding_white_space_and_ascii_case(text):
    assert fold_identifier(f"\u2003A{text}z\n") == fold_identifier(f"a{text}Z")


def test_concurrent_keys_on_one_resource_stay_within_the_policy_total(recorder, own_log, payments):
    barrier, policy_calls = threading.Barrier(4), threading.local()

    def policy(request):
        is_allowed = sum(proposal["cents"] for _, proposal in payments.paid) + request.proposal["cents"] <= 1000
        policy_calls.count = getattr(policy_calls, "count", 0) + 1
        if policy_calls.count == 2:
            barrier.wait(30)
        time.sleep(0.02)
        return is_allowed

    def commit(request):
        time.sleep(0.05)
        return payments.commit(request)

    action = payments.action(policy=policy, commit=commit)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda key: attempt(recorder, action, key=key, proposal={"cents": 400})[0], range(4)))
    assert sorted(run.stop_reason for run in runs) == ["completed"] * 2 + ["policy_denied_at_commit"] * 2
    assert len(payments.paid) == 2
    for run in runs:
        assert not assert_sound(own_log, run).unresolved


def assert_only_the_same_resource_waits(recorder, build_action, payments):
    has_started, may_finish = threading.Event(), threading.Event()

    def commit_slowly(request):
        has_started.set()
        assert may_finish.wait(20)
        return payments.commit(request)

    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(attempt, recorder, build_action(commit=commit_slowly))
        assert has_started.wait(20)
        queued = pool.submit(attempt, recorder, build_action(), key="second")
        assert type(attempt(recorder, build_action(), resource="order-2")[1]) is Done
        assert type(attempt(recorder, build_action(), who=WHO | {"tenant": "shop-2"})[1]) is Done
        time.sleep(0.2)
        assert (slow.done(), queued.done(), len(payments.paid)) == (False, False, 2)
        may_finish.set()
        assert [each.result()[0].stop_reason for each in (slow, queued)] == ["completed"] * 2


def test_only_the_same_resource_waits_for_a_slow_commit(recorder, payments):
    assert_only_the_same_resource_waits(recorder, payments.action, payments)


@pytest.fixture
def connect_to_target(postgres):
    server = Server.parse(postgres.new_url(), "url")
    sql_on(server, f"CREATE SCHEMA {server.schema}; CREATE TABLE {server.schema}.paid (key TEXT, cents INT)")
    return lambda: psycopg.connect(server.url, options=f"-c search_path={server.schema}")


def test_only_the_same_resource_waits_in_a_postgres_target(recorder, payments, connect_to_target):
    def build_action(**callbacks):
        return payments.action(database=connect_to_target, **callbacks)

    assert_only_the_same_resource_waits(recorder, build_action, payments)


@pytest.mark.parametrize("isolation_level", [None, *list(psycopg.IsolationLevel)[2:]])
def test_policy_total_holds_in_a_postgres_target(recorder, payments, connect_to_target, isolation_level):
    def connect():
        connection = connect_to_target()
        connection.isolation_level = isolation_level
        return connection

    def policy(request):
        return request.db.execute("SELECT count(*) FROM paid").fetchone()[0] < 2

    def commit(request):
        request.db.execute("INSERT INTO paid SELECT %s, 1 FROM pg_sleep(0.05)", [request.idempotency_key])

    def observe(request):
        return (
            request.db.execute("SELECT FROM paid WHERE key = %s", [request.idempotency_key]).rowcount
            and ORDER["proposal"]
        )

    action = payments.action(database=connect, policy=policy, commit=commit, observe=observe)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda key: type(attempt(recorder, action, key=key)[1]).__name__, range(4)))
    with closing(connect()) as connection:
        row_count = connection.execute("SELECT count(*) FROM paid").fetchone()[0]
    assert (sorted(outcomes), row_count) == (["Done", "Done", "Refused", "Refused"], 2)


def test_operation_that_waits_past_its_timeout_is_refused(recorder, payments):
    outcomes = []

    def commit(request):
        outcomes.append(attempt(recorder, payments.action(timeout=0.1), key="second")[1])
        return payments.commit(request)

    attempt(recorder, payments.action(commit=commit))
    assert_stopped(outcomes[0], Refused, "resource_busy")
    assert len(payments.paid) == 1


def test_doubt_refuses_other_operations_on_the_resource_until_it_is_resolved(recorder, payments):
    sent = []
    attempt(recorder, payments.action(commit=lambda request: sent.append(request) or raising(TimeoutError)()))
    assert_stopped(attempt(recorder, payments.action(), key="second")[1], Refused, "resource_in_doubt")
    assert type(attempt(recorder, payments.action(), resource="order-2")[1]) is Done
    payments.commit(sent[0])
    assert type(attempt(recorder, payments.action(), key="second")[1]) is Done


@pytest.mark.parametrize(
    "change", [{"who": WHO | {"caller": "clerk-2"}}, {"who": {"tenant": "shop-1"}}, {"proposal": 5}]
)
def test_retry_with_other_terms_says_what_became_of_the_operation(recorder, payments, change):
    attempt(recorder, payments.action())
    outcome = attempt(recorder, payments.action(), **change)[1]
    assert_stopped(outcome, Refused, "already_committed")
    assert "already committed" in str(outcome)
    assert "already committed" in result_of(outcome)["message"]
    attempt(recorder, payments.action(commit=raising(TimeoutError)), resource="order-2")
    assert type(attempt(recorder, payments.action(), resource="order-2", **change)[1]) is Unknown


@pytest.mark.parametrize(
    ("entry", "is_refused"),
    [
        ({"actions": ["refund"]}, True),
        ({"actions": ["refund"], "not_after": instants.to_text(2**62)}, True),
        ({"actions": ["refund"], "not_after": "2020-01-01T00:00:00Z"}, False),
        ({"actions": ["refund"], "revoked": True}, False),
        ({"actions": ["payout"]}, False),
        ({}, False),
    ],
)
def test_action_that_a_service_key_lists_is_not_committed_in_process(tmp_path, payments, entry, is_refused):
    trust = Trust({"keys": [key_entry(PrivateKey(), "payments", ["commit", "readback"]) | entry]})
    with Log.init(tmp_path / "home", trust=trust) as log, Recorder(log.home) as recorder:
        run, outcome = attempt(recorder, payments.action(approval=is_refused))
        assert_sound(log, run)
    assert len(payments.paid) == (not is_refused)
    if is_refused:
        assert_stopped(outcome, Refused, "served_elsewhere")
