"""What an operator does about open effects: `--not-committed`, and mismatches in `reconcile`."""

import getpass
import shutil
from contextlib import closing

import pytest
from deployments import MixedDeployment
from served import Served

from tallystick import PENDING, Done, Mismatch, Recorder, TallystickError, Unknown, verify_folder
from tallystick.service.desk import Desk
from tallystick.testing import FaultyService

from payments import ORDER, WHO, answers, assert_sound, attempt, raising, shift_clock
from support import tallystick


def list_overrides(log, run):
    return [each for each in log.show(run.id).statements if each["record_type"] == "operator_override"]


def leave_in_doubt(recorder, payments):
    run, _ = attempt(recorder, payments.action(commit=raising(TimeoutError)))
    (doubt,) = recorder.reconcile(payments.action(), older_than=0)
    return run, doubt.operation_id


def test_override_is_signed_logged_and_shown_in_the_proof(recorder, own_log, payments, tmp_path):
    run, operation_id = leave_in_doubt(recorder, payments)
    recorder.reconcile(payments.action(), older_than=0, not_committed=[operation_id], by="oncall-3", reason="OPS-1042")
    assert type(attempt(recorder, payments.action())[1]) is Done
    (override,) = list_overrides(own_log, run)
    assert override["operator_hash"] == own_log.pseudonyms.of("principal", "oncall-3", tenant=WHO["tenant"])
    assert_sound(own_log, run)
    own_log.prove(ORDER["resource"], tenant=WHO["tenant"], out=tmp_path / "proof", disclose=True)
    verdict = verify_folder(tmp_path / "proof", own_log.trust)
    assert verdict.ok
    assert any("oncall-3" in line and "OPS-1042" in line for line in verdict.account.summary)


def test_override_names_the_os_user_by_default(recorder, own_log, payments, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    run, operation_id = leave_in_doubt(recorder, payments)
    recorder.reconcile(payments.action(), not_committed=[operation_id])
    (override,) = list_overrides(own_log, run)
    expected_hash = own_log.pseudonyms.of("principal", getpass.getuser(), tenant=WHO["tenant"])
    assert (override["operator_hash"], override["reason_code"]) == (expected_hash, "UNSPECIFIED")


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ({}, {"reason": "asked Ann at the bank"}, "must be a code"),
        ({}, {"reason": "ann@bank.example"}, "must be a code"),
        ({}, {"by": ""}, "by must be"),
        ({"observe": raising(OSError)}, {}, "`observe` raised"),
        ({"observe": lambda request: request.proposal}, {}, "the target shows it"),
    ],
)
def test_refused_override_changes_nothing(recorder, own_log, payments, callbacks, options, message):
    run, operation_id = leave_in_doubt(recorder, payments)
    with pytest.raises(TallystickError, match=message):
        recorder.reconcile(payments.action(**callbacks), not_committed=[operation_id], **options)
    assert (list_overrides(own_log, run), type(attempt(recorder, payments.action())[1])) == ([], Unknown)


@pytest.mark.sqlite
@pytest.mark.parametrize(("was_paid", "expected"), [(False, Done), (True, Unknown)])
def test_override_frees_an_intent_whose_claims_were_lost(own_log, payments, was_paid, expected):
    def commit(request):
        if was_paid:
            payments.commit(request)
        raise KeyboardInterrupt

    with Recorder(own_log.home) as recorder, pytest.raises(KeyboardInterrupt):
        attempt(recorder, payments.action(commit=commit))
    shutil.rmtree(own_log.home / "effects")
    with Recorder(own_log.home) as recorder:
        (doubt,) = recorder.reconcile(payments.action(), older_than=0)
        (resolved,) = recorder.reconcile(payments.action(), older_than=0, not_committed=[doubt.operation_id])
        assert (doubt.outcome, resolved.outcome) == ("open", "not committed")
        assert [each["record_type"] for each in own_log.show(doubt.run_id).statements].count("operator_override") == 1
        assert (type(attempt(recorder, payments.action())[1]), len(payments.paid)) == (expected, 1)


def test_override_of_a_served_action_is_signed_by_the_service(tmp_path):
    served = Served(tmp_path)
    with served.running(), Recorder(served.home) as recorder:
        run, _ = attempt(recorder, served.action, proposal={"cents": 1, "unreachable": True})
        (operation_id,) = served.log.show(run.id).verdict.unresolved.values()
        command = ("service", f"{tmp_path}/target.py:refund", "--issuer", "payments", "--state", served.state)
        assert "no --not-committed" in tallystick(*command, "--by", "oncall-3", "--home", served.home, code=2).err
        tallystick(
            *command, "--not-committed", operation_id, "--by", "oncall-3", "--reason", "OPS-7", "--home", served.home
        )
        (override,) = list_overrides(served.log, run)
        assert (override["attestation"]["issuer"], override["reason_code"]) == ("payments", "OPS-7")
        assert [each.outcome for each in recorder.reconcile(served.action, older_than=0)] == ["not committed"]
    assert_sound(served.log, run)


def test_mismatch_is_listed_by_every_reconcile_until_the_target_is_corrected(recorder, own_log, payments):
    action = payments.action(commit=lambda request: payments.paid.append((request.idempotency_key, {"cents": 1})))
    run, outcome = attempt(recorder, action)
    assert type(outcome) is Mismatch
    checkpoint = own_log.checkpoint()
    for actions in ([action], [action], [], [FaultyService(recorder, action).deny_readback().action]):
        assert [each.outcome for each in recorder.reconcile(*actions)] == ["mismatched"]
    assert own_log.checkpoint() == checkpoint
    payments.paid[0] = payments.paid[0][0], ORDER["proposal"]
    assert [[each.outcome for each in recorder.reconcile(action)] for _ in range(2)] == [["committed"], []]
    assert_sound(own_log, run)


def test_compensated_mismatch_is_not_listed(recorder, payments):
    action = payments.action(
        commit=lambda request: payments.paid.append((request.idempotency_key, {"cents": 1})),
        compensate=lambda _: payments.paid.clear(),
    )
    assert attempt(recorder, action)[1].compensation
    assert recorder.reconcile(action) == []


@pytest.mark.parametrize("invalid_id", ["order-1", "0" * 64, None])
def test_invalid_operation_id_is_not_repeated_and_stops_every_override(recorder, own_log, payments, invalid_id):
    run, operation_id = leave_in_doubt(recorder, payments)
    with pytest.raises(TallystickError, match=r"not_committed\[1\] must be an operation id") as raised:
        recorder.reconcile(payments.action(), not_committed=[operation_id, invalid_id])
    assert (str(invalid_id) in str(raised.value), list_overrides(own_log, run)) == (False, [])


@pytest.mark.parametrize("build_argument", [str, lambda operation_id: [operation_id] * 2])
def test_operation_id_given_alone_or_twice_is_overridden_once(recorder, own_log, payments, build_argument):
    run, operation_id = leave_in_doubt(recorder, payments)
    (result,) = recorder.reconcile(payments.action(), older_than=0, not_committed=build_argument(operation_id))
    assert (result.outcome, len(list_overrides(own_log, run))) == ("not committed", 1)


def test_mismatch_is_not_listed_by_the_reconcile_that_confirms_its_compensation(recorder, payments):
    action = payments.action(
        commit=lambda request: payments.paid.append((request.idempotency_key, {"cents": 1})),
        compensate=raising(TimeoutError),
    )
    assert attempt(recorder, action)[1].compensation is None
    payments.paid.clear()
    results = recorder.reconcile(action, older_than=0)
    assert [(each.action, each.outcome) for each in results] == [("refund_compensation", "committed")]


def test_claim_made_under_a_clock_that_was_ahead_can_be_overridden(recorder, payments, monkeypatch):
    with monkeypatch.context() as patch:
        shift_clock(patch, 86_400)
        patch.setattr(Desk, "_send_to_target", raising(KeyboardInterrupt))  # The claim stays busy, as in a crash.
        run = recorder.run("refunds", **WHO)
        with pytest.raises(KeyboardInterrupt), run:
            run.effect(payments.action(), **ORDER)
    (doubt,) = recorder.reconcile(payments.action())
    recorder.reconcile(payments.action(), not_committed=[doubt.operation_id])
    assert type(attempt(recorder, payments.action())[1]) is Done


@pytest.mark.parametrize("is_corrected_first", [True, False])
def test_mismatch_that_only_a_retry_read_back_completes_the_first_run(recorder, own_log, payments, is_corrected_first):
    action = payments.action(commit=lambda request: payments.paid.append((request.idempotency_key, {"cents": 1})))
    unreachable = FaultyService(recorder, action).lose_reply(times=3).lose_reply("settle")
    run, outcome = attempt(recorder, unreachable.action)
    assert (type(outcome), type(attempt(recorder, action)[1])) == (Unknown, Mismatch)
    if not is_corrected_first:
        assert [each.outcome for each in recorder.reconcile(action, older_than=0)] == ["mismatched"]
    payments.paid[0] = payments.paid[0][0], ORDER["proposal"]
    assert [each.outcome for each in recorder.reconcile(action, older_than=0)] == ["committed"]
    assert not assert_sound(own_log, run).open_mismatches


def test_override_in_process_is_refused_for_a_served_action_with_a_database(tmp_path):
    with closing(MixedDeployment(tmp_path)) as deployment:
        deployment.payments.commit = raising(TimeoutError)
        deployment.payments.observe = answers(*[None] * 4, PENDING, None)  # It is in doubt after its failure.
        deployment.start_service(deployment.state)
        assert type(deployment.run_effect("served_sql")) is Unknown
        (run,) = deployment.log.runs()
        with Recorder(deployment.log.home) as recorder, pytest.raises(TallystickError, match="not in doubt in any"):
            recorder.reconcile(deployment.create_action("served_sql"), not_committed=run.unresolved.values())
        assert deployment.log.show(run.run_id).verdict.overrides == []


def test_override_under_a_misspelled_issuer_is_refused(tmp_path):
    served = Served(tmp_path)
    with served.running(), Recorder(served.home) as recorder:
        run, _ = attempt(recorder, served.action, proposal={"cents": 1, "unreachable": True})
        (operation_id,) = served.log.show(run.id).verdict.unresolved.values()
        command = ("service", f"{tmp_path}/target.py:refund", "--issuer", "payment", "--state", served.state)
        assert (
            "not in doubt" in tallystick(*command, "--not-committed", operation_id, "--home", served.home, code=2).err
        )
        assert list_overrides(served.log, run) == []
