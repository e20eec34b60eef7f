"""Claims, logs and homes that are lost or rolled back must not cause a second payment."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tallystick import PENDING, Decision, Declined, Done, Log, Recorder, Refused, TallystickError, Unknown, restore
from tallystick.service.messages import CAUSES, Commit, Unreachable
from tallystick.service.target import LATER_GENERATIONS
from tallystick.testing import FaultyService

import sql_refunds
from payments import ORDER, WHO, Payments, answers, assert_sound, assert_stopped, attempt, raising, shift_clock

RELEASED_HOME = Path(__file__).parent / "formats/4/home"


def attempt_in(home, action, **options):
    with Recorder(home) as recorder:
        return attempt(recorder, action, **options)[1]


def reconcile_in(home, action, **options):
    with Recorder(home) as recorder:
        return recorder.reconcile(action, older_than=0, **options)


def replace_directory(directory, snapshot):
    shutil.rmtree(directory)
    shutil.copytree(snapshot, directory)


def interrupt_after_payment(home, payments):
    def commit(request):
        payments.commit(request)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt_in(home, payments.action(commit=commit))


def test_fresh_homes_send_the_same_idempotency_key(tmp_path, monkeypatch):
    targets = [Payments() for _ in range(3)]
    attempt_in(tmp_path / "a", targets[0].action())
    attempt_in(tmp_path / "b", targets[1].action())
    monkeypatch.setenv("TALLYSTICK_SECRET", "a passphrase of the operator's own")
    attempt_in(tmp_path / "c", targets[2].action())
    assert {target.paid[0][0] for target in targets} == {"tallystick-dcd2bc45b90a4fce131698460406f9ba4b9b4192-0"}


def test_idempotency_key_is_not_stored_in_the_home(tmp_path, payments):
    attempt_in(tmp_path / "home", payments.action())
    key_digest = payments.paid[0][0].split("-")[1]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file())
    assert key_digest.encode() not in stored


def test_effect_at_the_target_is_never_resent_confirmed_voided_or_compensated(tmp_path, payments):
    attempt_in(tmp_path / "old", payments.action())
    undone = []
    action = payments.action(key_lifetime=3600, void=answers(True), compensate=undone.append)
    with Recorder(tmp_path / "new") as recorder:
        for options in ({}, {}, {"proposal": {"cents": 5}}, {"who": WHO | {"caller": "clerk-2"}}):
            run, outcome = attempt(recorder, action, **options)
            assert_stopped(outcome, Unknown, "found_at_target")
            assert not assert_sound(recorder._log, run).effects
        hidden = replace(action, observe=answers(None))
        assert_stopped(attempt(recorder, hidden)[1], Unknown, "found_at_target")
        results = recorder.reconcile(action, older_than=0)
        assert {(each.outcome, each.detail) for each in results} == {("open", CAUSES["found_at_target"])}
        with pytest.raises(TallystickError, match="the target shows it"):
            recorder.reconcile(action, not_committed=[results[0].operation_id])
    assert (len(payments.paid), undone) == (1, [])


def test_respelled_id_is_not_paid_from_a_fresh_home(tmp_path, payments):
    attempt_in(tmp_path / "old", payments.action(), resource="Order-1 ")
    assert_stopped(attempt_in(tmp_path / "new", payments.action()), Unknown, "found_at_target")


@pytest.mark.parametrize("lost_part", ["", "effects"])
def test_rolled_back_snapshot_does_not_pay_again(tmp_path, payments, lost_part):
    home = tmp_path / "home"
    attempt_in(home, payments.action(), resource="earlier")
    shutil.copytree(home, tmp_path / "snapshot")
    attempt_in(home, payments.action())
    replace_directory(home / lost_part, tmp_path / "snapshot" / lost_part)
    assert (type(attempt_in(home, payments.action())), len(payments.paid)) == (Unknown, 2)


def test_restore_into_a_new_home_does_not_pay_again(tmp_path, payments):
    with Log.init(tmp_path / "home") as log:
        log.backup(tmp_path / "backup")
    attempt_in(tmp_path / "home", payments.action())
    restore(tmp_path / "backup", tmp_path / "restored")
    assert_stopped(attempt_in(tmp_path / "restored", payments.action()), Unknown, "found_at_target")
    assert len(payments.paid) == 1


@pytest.mark.parametrize(
    "failure", [{"commit": raising(Declined)}, {"commit": raising(OSError), "void": answers(True)}]
)
@pytest.mark.parametrize("failure_count", range(1, LATER_GENERATIONS + 1))
def test_payment_under_a_later_generation_is_found(tmp_path, payments, failure, failure_count):
    for _ in range(failure_count):
        assert type(attempt_in(tmp_path / "old", payments.action(**failure))) is Refused
    attempt_in(tmp_path / "old", payments.action())
    assert payments.paid[0][0].endswith(f"-{failure_count}")
    assert_stopped(attempt_in(tmp_path / "new", payments.action()), Unknown, "found_at_target")


def test_payment_under_an_earlier_generation_is_found(tmp_path, payments):
    attempt_in(tmp_path / "declined", payments.action(commit=raising(Declined)))
    attempt_in(tmp_path / "paid", payments.action())
    assert_stopped(attempt_in(tmp_path / "declined", payments.action()), Unknown, "found_at_target")


def test_pending_result_counts_as_an_effect(recorder, payments):
    assert_stopped(attempt(recorder, payments.action(observe=answers(PENDING)))[1], Unknown, "found_at_target")
    assert not payments.paid


@pytest.mark.parametrize(
    ("error", "stop_reason"), [(OSError, "context_load_failed"), (PermissionError, "readback_denied")]
)
def test_effect_is_refused_when_observe_raises_before_the_send(recorder, own_log, payments, error, stop_reason):
    run, outcome = attempt(recorder, payments.action(observe=raising(error)))
    assert_stopped(outcome, Refused, "observe_failed")
    assert (outcome.stop_reason, payments.paid, assert_sound(own_log, run).unresolved) == (stop_reason, [], {})
    assert not attempt(recorder, payments.action())[1].repeated


@pytest.mark.parametrize("declaration", [{"observe_before_commit": False}, {"observe_scope": "resource"}])
def test_action_that_opts_out_is_observed_only_after_the_send(recorder, payments, declaration):
    paid_counts = []

    def observe(request):
        paid_counts.append(len(payments.paid))
        return request.proposal

    assert type(attempt(recorder, payments.action(observe=observe, **declaration))[1]) is Done
    assert paid_counts == [1]


def test_resource_state_does_not_resolve_a_doubt(recorder, payments):
    action = payments.action(commit=raising(TimeoutError), observe=answers(ORDER["proposal"]), observe_scope="resource")
    assert type(attempt(recorder, action)[1]) is Unknown
    (doubt,) = recorder.reconcile(action, older_than=0)
    (resolved,) = recorder.reconcile(action, older_than=0, not_committed=[doubt.operation_id])
    assert (doubt.outcome, resolved.outcome) == ("open", "not committed")


def test_reconcile_leaves_an_intent_open_when_its_claims_are_lost(tmp_path, payments):
    home = tmp_path / "home"
    interrupt_after_payment(home, payments)
    shutil.rmtree(home / "effects")
    blind = payments.action(observe=answers(None))
    for action in (payments.action(), blind):
        assert [(each.outcome, each.detail) for each in reconcile_in(home, action)] == [("open", CAUSES["claims_lost"])]
        assert type(attempt_in(home, action)) is Unknown
    assert len(payments.paid) == 1


def test_reconcile_observes_when_claims_are_rolled_back_to_just_before_the_claim(tmp_path, payments):
    home, policy_calls = tmp_path / "home", []

    def snapshot_at_last_check(_):
        policy_calls.append(1)
        if len(policy_calls) == 3:
            shutil.copytree(home / "effects", tmp_path / "snapshot")
        return True

    def commit(request):
        payments.commit(request)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt_in(home, payments.action(commit=commit, policy=snapshot_at_last_check))
    replace_directory(home / "effects", tmp_path / "snapshot")
    (result,) = reconcile_in(home, payments.action())
    assert (result.outcome, result.detail) == ("open", CAUSES["found_at_target"])


def test_commit_is_not_repeated_to_a_store_that_lost_its_decision(tmp_path, payments):
    blind = payments.action(observe=answers(None))
    with Recorder(tmp_path / "home") as recorder:
        shutil.copytree(tmp_path / "home", tmp_path / "copy")
        with Recorder(tmp_path / "copy") as replacement:
            services = [recorder._port_of(blind), replacement._port_of(blind)]

            def lose_claims_after_commit(message):
                reply = services[0](message)
                if isinstance(message, Commit) and len(services) == 2:
                    del services[0]
                    raise Unreachable("the service was replaced")
                return reply

            assert_stopped(attempt(recorder, replace(blind, port=lose_claims_after_commit))[1], Unknown, "claims_lost")
    assert len(payments.paid) == 1


def test_released_home_keeps_its_idempotency_keys_for_new_operations(tmp_path, payments):
    home, payout = shutil.copytree(RELEASED_HOME, tmp_path / "home"), replace(payments.action(), name="payout")
    done = attempt_in(home, payout)
    assert payments.paid[0][0] == f"tallystick-{done.receipt['operation_id'][7:47]}-0"
    replace_directory(home, RELEASED_HOME)
    shutil.rmtree(home / "effects")
    assert_stopped(attempt_in(home, payout), Unknown, "found_at_target")


def test_released_home_finds_what_a_fresh_home_paid(tmp_path, payments):
    home, payout = shutil.copytree(RELEASED_HOME, tmp_path / "home"), replace(payments.action(), name="payout")
    attempt_in(tmp_path / "fresh", payout)
    assert_stopped(attempt_in(home, payout), Unknown, "found_at_target")


def test_doubt_is_not_resent_when_another_generation_was_paid(tmp_path, payments):
    attempt_in(tmp_path / "in doubt", payments.action(commit=raising(TimeoutError)))
    for action in (payments.action(commit=raising(Declined)), payments.action()):
        attempt_in(tmp_path / "paid", action)
    assert_stopped(attempt_in(tmp_path / "in doubt", payments.action(key_lifetime=3600)), Unknown, "found_at_target")


def test_fresh_home_with_a_passphrase_finds_a_payment_under_a_keyed_key(tmp_path, payments, monkeypatch):
    monkeypatch.setenv("TALLYSTICK_SECRET", "a passphrase of the operator's own")
    with Recorder(tmp_path / "home") as recorder:
        operation_id = recorder._names.operation(WHO["tenant"], "refund", ORDER["resource"])
        payments.paid.append((f"tallystick-{operation_id[7:47]}-0", ORDER["proposal"]))
        assert_stopped(attempt(recorder, payments.action())[1], Unknown, "found_at_target")


@pytest.mark.parametrize("declaration", [{}, {"observe_before_commit": False}])
def test_homes_with_different_secrets_pay_once_into_one_database(tmp_path, declaration):
    action = replace(sql_refunds.refund_action(tmp_path / "shop.db"), **declaration)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("INSERT INTO orders VALUES ('order-1', 'shop-1', 90000, 0, 1)"), database.commit()
        barrier = threading.Barrier(4)

        def race(index):
            with Recorder(tmp_path / f"home-{index}") as recorder:
                barrier.wait()
                outcome = attempt(recorder, action)[1]
                own_refund = attempt(recorder, action, key=f"refund-{index}")[1]
                effect_count = sum(len(run.effects) for run in recorder._log.runs())
                return type(outcome).__name__, type(own_refund), effect_count

        with ThreadPoolExecutor(4) as pool:
            outcomes = sorted(pool.map(race, range(4)))
        assert outcomes == [("Done", Done, 2), *[("Unknown", Done, 1)] * 3]
        assert database.execute("SELECT count(*) FROM refunds").fetchall() == [(5,)]


def test_raw_values_are_kept_only_for_a_request_that_may_be_sent(recorder, own_log, payments, monkeypatch):
    def list_stored_resources():
        with recorder._services._claims.session(None) as session:
            return sorted(session.opening(claim).ask.resource for claim in session.list_prepared_with_openings())

    attempt(recorder, payments.action(approval=True), resource="awaiting approval")
    attempt(recorder, payments.action(policy=answers(True, False)), resource="denied")
    changing_policy = answers(Decision(True, version="1.0.0"), Decision(True, version="2.0.0"))
    attempt(recorder, payments.action(policy=changing_policy), resource="no intent")
    unreachable = FaultyService(recorder, payments.action()).lose_request(times=3).lose_request("settle")
    attempt(recorder, unreachable.action, resource="open intent")
    recorder.reconcile(payments.action())
    assert list_stored_resources() == ["no intent", "open intent"]
    shift_clock(monkeypatch, 301)
    recorder.reconcile(payments.action(), older_than=1000)
    assert list_stored_resources() == ["open intent"]
    assert [each.outcome for each in recorder.reconcile(payments.action())] == ["not committed"]


def test_effect_found_at_the_target_does_not_block_its_resource(tmp_path, payments):
    attempt_in(tmp_path / "old", payments.action())
    assert_stopped(attempt_in(tmp_path / "new", payments.action()), Unknown, "found_at_target")
    assert type(attempt_in(tmp_path / "new", payments.action(), key="second")) is Done


@pytest.mark.parametrize("is_observe_available", [True, False])
@pytest.mark.parametrize("error", [None, TimeoutError])
def test_failover_during_a_send_is_unknown_and_leaves_the_outbox_usable(
    recorder, own_log, payments, error, is_observe_available
):
    prepared_claims = []

    def observe(request):
        if not payments.paid:
            with recorder._services._claims.session(None) as session:
                prepared_claims.append(session.find_prepared(request.operation_id))
        elif not is_observe_available:
            raise ConnectionError
        return payments.observe(request)

    def commit(request):
        payments.commit(request)
        with recorder._services._claims.session(None) as session, session.transaction():
            session.keep(prepared_claims[0])  # The standby never received the claim.
        if error:
            raise error

    action = payments.action(commit=commit, observe=observe, policy=lambda _: not payments.paid)
    cause = "found_at_target" if is_observe_available else "observe_failed"
    assert_stopped(attempt(recorder, action)[1], Unknown, cause)
    later_run, _ = attempt(recorder, payments.action(), resource="order-2")
    assert any("service_receipt" in each for each in own_log.show(later_run.id).statements)


def test_delayed_commit_after_a_rollback_is_not_refused_when_the_target_shows_it(recorder, payments):
    action = payments.action(policy=lambda _: not payments.paid)
    service, replies = recorder._port_of(action), []

    def deliver_again_after_rollback(message):
        if not isinstance(message, Commit):
            return service(message)
        with recorder._services._claims.session(None) as session:
            prepared_claim = session.find_prepared(message.decision["operation_id"])
            first_reply = service(message)
            with session.transaction():
                session.keep(prepared_claim)
        replies.append(service(message))
        return first_reply

    attempt(recorder, replace(action, port=deliver_again_after_rollback))
    assert [(reply.state, reply.cause) for reply in replies] == [("unknown", "found_at_target")]
