import asyncio
import itertools
import json
import subprocess
import sys
import uuid
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from tallystick import (
    PENDING,
    Action,
    Charter,
    Decision,
    Declined,
    Log,
    Mismatch,
    Recorder,
    Refused,
    TallystickError,
    Unknown,
    verify,
)
from tallystick.testing import FaultyService, MemoryRecorder

from databases import out_of_reach
from payments import ORDER, WHO, answers, assert_sound, attempt, raising
from support import fractions


def stopped(outcome):
    return type(outcome), outcome.stop_reason


def test_an_effect_with_no_set_up_is_signed_by_the_agent_itself(tmp_path, payments):
    with Recorder(tmp_path / "new") as recorder:
        run, done = attempt(recorder, payments.action())
    assert (done.result, done.repeated) == ({"refund": 1}, False)
    log = recorder._log
    assert not assert_sound(log, run).accepted  # No charter names a verifier.
    for verdict in (verify(done.receipt, log.trust), verify(log.bundle(run.id), log.trust)):
        assert verdict.ok
        assert all("signed by the agent itself" in said for said in verdict.proven if "effect" in said)


def test_a_retry_gets_the_first_receipt_though_the_policy_would_now_deny(recorder, own_log, payments):
    first_run, first = attempt(recorder, payments.action(), resource=123)
    run, again = attempt(recorder, payments.action(policy=answers(False), approval=True), resource="123")
    assert (again.repeated, again.result, len(payments.paid)) == (True, {"refund": 1}, 1)
    assert again.receipt["service_receipt"] == first.receipt["service_receipt"]
    assert (again.receipt["run_id"], again.receipt["readback"]["run_id"]) == (first_run.id, run.id)
    assert assert_sound(own_log, run).accepted
    assert fractions(own_log.sli())["duplicate_effect_rate"] == (0, 1)
    assert own_log.sli()["by_operation"]["accepted_outcome_rate"]["denominator"] == 1


def test_one_effect_for_each_tenant_action_and_key(recorder, own_log, payments):
    refund = payments.action()
    with recorder.run("refunds", **WHO) as run:
        done = [
            run.effect(refund, **ORDER | more).repeated for more in ({}, {"resource": "order-2"}, {}, {"key": "second"})
        ]
    assert done == [False, False, True, False]
    assert len(assert_sound(own_log, run).effects) == 3
    assert not attempt(recorder, refund, who=WHO | {"tenant": "shop-2"})[1].repeated
    assert stopped(attempt(recorder, refund, who=WHO | {"caller": "clerk-2"})[1]) == (Refused, "idempotency_conflict")
    assert len(payments.paid) == 4


@pytest.mark.parametrize(
    "bad",
    [
        *({"proposal": {"cents": value}} for value in (float("inf"), {1}, Decimal("19.99"), b"x", 2**63 + 1)),
        *({"proposal": None}, {"proposal": "x" * 2**20}, {"proposal": json.loads("[" * 199 + "1" + "]" * 199)}),
        *({"resource": value} for value in (None, "", object(), 1.5, True, "\ud800")),
        *({"key": object()}, {"revision": 1.5}, {"who": {"tenant": None}}, {"who": {"tenant": object()}}),
    ],
)
def test_what_cannot_be_named_exactly_is_refused_before_anything_happens(recorder, own_log, payments, bad):
    run, outcome = attempt(recorder, payments.action(policy=raising(SystemError)), **bad)
    assert (stopped(outcome), payments.paid) == ((Refused, "validation_failed"), [])
    assert_sound(own_log, run)


def test_a_result_too_deep_to_keep_does_not_put_its_commit_in_doubt(recorder, payments):
    deep = json.loads("[" * 220 + "]" * 220)
    run, done = attempt(recorder, payments.action(commit=lambda request: payments.commit(request) and deep))
    assert (run.stop_reason, done.result) == ("completed", deep)


def test_no_callback_can_change_the_proposal_that_another_sees(recorder, payments):
    def meddling(request):
        request.proposal["cents"] = 1
        return True

    attempt(recorder, payments.action(policy=meddling, approval=lambda request: not meddling(request)))
    assert payments.paid[0][1] == {"cents": 1999}


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (answers("allow"), "POLICY_ERROR"),
        (answers(None), "POLICY_ERROR"),
        (answers(Decision("no")), "POLICY_ERROR"),
        (answers(Decision(True, "in words")), "POLICY_ERROR"),
        (raising(KeyError), "POLICY_ERROR"),
        (answers(Decision(True, obligations=["notify_legal"])), "UNKNOWN_OBLIGATION"),
    ],
)
def test_a_policy_that_does_not_plainly_allow_denies(recorder, payments, policy, reason):
    assert str(attempt(recorder, payments.action(policy=policy))[1]) == f"policy_denied: {reason}"
    assert not payments.paid


@pytest.mark.parametrize(("obligation", "paid"), [(answers(True), 1), (answers(False), 0), (raising(OSError), 0)])
def test_an_obligation_is_enforced_before_the_commit(recorder, own_log, payments, obligation, paid):
    policy = answers(Decision(True, obligations=["notify_legal", "postcondition_readback"]))
    run, _ = attempt(recorder, payments.action(policy=policy, obligations={"notify_legal": obligation}))
    assert (len(payments.paid), run.stop_reason) == (paid, "completed" if paid else "policy_denied_at_commit")
    assert_sound(own_log, run)


def test_a_caught_refusal_does_not_end_the_run(recorder, own_log, payments):
    with recorder.run("refunds", **WHO) as run, run.tool("handle"):
        with pytest.raises(Refused):
            run.effect(payments.action(policy=answers(False)), **ORDER)
        run.effect(payments.action(), **ORDER)
    assert assert_sound(own_log, run).accepted


@pytest.mark.parametrize(("lost_at", "said"), [(0, "nothing was committed"), (1, "cannot take the intent")])
def test_if_the_log_cannot_take_the_intent_nothing_is_committed(recorder, own_log, payments, lost_at, said):
    asked = itertools.count()

    def policy(_):
        if next(asked) == lost_at:
            lose_the_log()
        return True

    with out_of_reach(own_log.home) as lose_the_log:
        run, outcome = attempt(recorder, payments.action(policy=policy))
    assert (stopped(outcome), payments.paid) == ((Refused, "internal_error"), [])
    assert said in str(outcome)
    recorder.flush()
    assert not assert_sound(own_log, run).unresolved


@pytest.mark.parametrize(
    ("plan", "stop_reason"),
    [
        (lambda faulty: faulty.lose_request(), "completed_after_timeout_recovery"),
        (lambda faulty: faulty.lose_reply(times=3), "completed_after_timeout_recovery"),
        (lambda faulty: faulty.repeat().lose_reply("decide").lose_request("read_back", 2), "completed"),
    ],
)
def test_lost_and_repeated_messages_pay_once(recorder, own_log, payments, plan, stop_reason):
    run, done = attempt(recorder, plan(FaultyService(recorder, payments.action())).action)
    assert (run.stop_reason, done.result, done.repeated, len(payments.paid)) == (stop_reason, {"refund": 1}, False, 1)
    assert assert_sound(own_log, run).accepted


def test_not_committed_is_said_only_when_a_late_commit_cannot_pass(recorder, payments):
    service, late = recorder._port_of(payments.action()), []
    faulty = FaultyService(recorder, payments.action()).lose_request(times=3)
    action = payments.action(port=lambda message: late.append(message) or faulty(message))
    assert stopped(attempt(recorder, action)[1]) == (Refused, "timeout_exhausted")
    assert [service(message).state for message in late[2:5]] == ["refused"] * 3
    assert not payments.paid


def test_seeing_nothing_permits_no_resend_unless_the_target_honours_the_key(recorder, own_log, payments):
    def pay_then_time_out(request):
        payments.commit(request)
        raise TimeoutError

    lagging = payments.action(commit=pay_then_time_out, observe=answers(None))
    runs = [
        attempt(recorder, action)
        for action in (lagging, lagging, payments.action(observe=answers(None), policy=answers(False)))
    ]
    assert [type(outcome) for _, outcome in runs] == [Unknown] * 3  # The denial too: it may have happened.
    assert [each.outcome for each in recorder.reconcile(lagging, older_than=0)] == ["open", "open"]
    assert [each.outcome for each in recorder.reconcile(payments.action())] == ["open", "open"]  # Too recent.
    assert [each.outcome for each in recorder.reconcile(payments.action(), older_than=0)] == ["committed"] * 2
    assert (len(payments.paid), own_log.sli()["unresolved_effects"]) == (1, 0)
    for run, _ in runs:
        assert_sound(own_log, run)


def test_an_operation_is_free_again_only_on_the_targets_promise_or_an_operators(recorder, own_log, payments):
    dead = {"commit": raising(ConnectionError)}
    assert stopped(attempt(recorder, payments.action(**dead, void=answers(True)))[1]) == (Refused, "timeout_exhausted")
    assert stopped(attempt(recorder, payments.action(commit=raising(Declined)))[1]) == (Refused, "validation_failed")
    assert stopped(attempt(recorder, payments.action(**dead, void=answers(False)))[1]) == (Unknown, "timeout_exhausted")
    (doubt,) = recorder.reconcile(payments.action(), older_than=0)
    (settled,) = recorder.reconcile(payments.action(), older_than=0, not_committed=[doubt.operation_id])
    assert (doubt.outcome, settled.outcome) == ("open", "not committed")

    run, done = attempt(recorder, payments.action())
    assert (done.repeated, payments.paid[0][0][-2:]) == (False, "-3")  # Under a key that no earlier try had.
    assert assert_sound(own_log, run).accepted
    with pytest.raises(TallystickError, match="not in doubt"):
        recorder.reconcile(payments.action(), not_committed=[doubt.operation_id])


def test_a_result_is_given_its_settling_time(recorder, payments):
    observe = payments.observe_after_payment(answers(None, PENDING, {"cents": 0}, {"cents": 1999}))
    assert not attempt(recorder, payments.action(observe=observe, settle=30, compensate=raising(SystemError)))[
        1
    ].repeated


def test_a_result_that_stays_pending_is_unknown_and_is_not_compensated(recorder, own_log, payments):
    run, outcome = attempt(
        recorder,
        payments.action(
            observe=payments.observe_after_payment(answers(PENDING)), compensate=lambda _: payments.paid.clear()
        ),
    )
    assert (stopped(outcome), len(payments.paid)) == ((Unknown, "timeout_exhausted"), 1)
    assert [each.outcome for each in recorder.reconcile(payments.action(), older_than=0)] == ["committed"]
    assert not assert_sound(own_log, run).unresolved


def pays_too_much(payments):
    return lambda request: payments.paid.append((request.idempotency_key, {"cents": 9999}))


def test_a_mismatch_is_compensated_by_an_effect_of_its_own_even_with_no_budget_left(recorder, own_log, payments):
    action = payments.action(commit=pays_too_much(payments), compensate=lambda _: payments.paid.clear())
    run, mismatch = attempt(recorder, action, who=WHO | {"budgets": {"steps": 1}})
    assert (stopped(mismatch), payments.paid) == ((Mismatch, "readback_mismatch"), [])
    assert mismatch.receipt["compensation"] == {"status": "requested", "reference": "refund_compensation"}
    assert verify(mismatch.compensation.receipt, own_log.trust)
    assert len(assert_sound(own_log, run).effects) == 2
    assert fractions(own_log.sli())["postcondition_failure_rate"] == (1, 2)


def test_a_compensation_that_is_an_action_and_one_that_fails(recorder, payments):
    undone = {}
    reverse = Action(
        "reverse",
        commit=lambda request: undone.setdefault(request.idempotency_key, request.compensates.idempotency_key),
        observe=lambda request: request.proposal if request.idempotency_key in undone else None,
        policy=lambda request: request.resource == "order-1",
    )
    action = payments.action(commit=pays_too_much(payments), compensate=reverse)
    assert attempt(recorder, action)[1].compensation.result == payments.paid[0][0]
    failed = attempt(recorder, action, resource="order-2")[1]
    assert (failed.compensation, len(undone)) == (None, 1)
    assert "policy_denied, so a person has to look" in str(failed)


def test_what_a_later_retry_sees_or_what_cannot_be_verified_is_never_compensated(recorder, payments):
    undone = []
    attempt(recorder, payments.action(compensate=undone.append))
    changed = payments.action(observe=payments.observe_after_payment(answers({"cents": 1})), compensate=undone.append)
    assert stopped(attempt(recorder, changed)[1]) == (Mismatch, "readback_mismatch")
    forging = FaultyService(recorder, changed).forge_receipt()
    assert stopped(attempt(recorder, forging.action, resource="order-2")[1]) == (Unknown, "service_receipt_invalid")
    assert not undone


def tampering(recorder, action, step, change):
    service = recorder._port_of(action)

    def port(message):
        reply = service(message)
        if type(message).__name__ == step:
            change(reply)
        return reply

    return Action("refund", port=port)


def test_a_readback_replayed_from_an_earlier_run_is_refused(recorder, own_log, payments):
    faulty = FaultyService(recorder, payments.action())
    attempt(recorder, faulty.action)
    run, outcome = attempt(recorder, faulty.replay_readback().action)
    assert str(outcome) == "service_receipt_invalid: the readback answers another request"
    assert not assert_sound(own_log, run).accepted


def test_a_mismatch_relabelled_as_a_match_and_the_reverse_are_neither(recorder, payments):
    for order, seen, status in (("order-1", {"cents": 1}, "matched"), ("order-2", {"cents": 1999}, "mismatched")):
        action = payments.action(observe=payments.observe_after_payment(answers(seen)), compensate=raising(SystemError))
        lying = tampering(
            recorder, action, "ReadBack", lambda reply, status=status: reply.readback.update(status=status)
        )
        assert stopped(attempt(recorder, lying, resource=order)[1]) == (Unknown, "service_receipt_invalid")


def test_the_authentic_receipt_of_another_effect_is_refused(recorder, payments):
    other = attempt(recorder, payments.action(), resource="order-other")[1].receipt["service_receipt"]
    swapping = tampering(recorder, payments.action(), "Commit", lambda reply: setattr(reply, "service_receipt", other))
    assert str(attempt(recorder, swapping)[1]) == "service_receipt_invalid: it is the receipt of another effect"


def test_a_receipt_in_this_runs_name_must_match_one_of_its_intents(recorder, payments):
    service = recorder._port_of(payments.action())

    def port(message):
        if type(message).__name__ == "Commit":  # Someone commits in the run's name, on a decision of their own.
            own = service(first[0])
            message = type(message)(message.ask, str(uuid.uuid4()), own.decision, own.approval)
        first.append(message)
        return service(message)

    first = []
    assert "matches none of its intents" in str(attempt(recorder, Action("refund", port=port))[1])


def test_async_callbacks_run_on_the_callers_loop_which_is_not_blocked(recorder, own_log, payments):
    async def main():
        loop, both = asyncio.get_running_loop(), asyncio.Barrier(2)

        async def commit(request):
            assert asyncio.get_running_loop() is loop
            await both.wait()
            return payments.commit(request)

        async with recorder.run("refunds", **WHO) as run:
            effects = (run.effect(payments.action(commit=commit), **ORDER | {"resource": n}) for n in (1, 2))
            done = await asyncio.wait_for(asyncio.gather(*effects), 30)
            done.append(await asyncio.to_thread(run.effect, payments.action(), **ORDER))  # A sync tool in an async run.
        return run, done

    run, done = asyncio.run(main())
    assert sorted(each.result["refund"] for each in done) == [1, 2, 3]
    assert assert_sound(own_log, run).accepted


def test_async_callbacks_and_await_work_in_a_sync_run(recorder, payments):
    async def commit(request):
        return payments.commit(request)

    async def tool(run):
        return await run.effect(payments.action(commit=commit), **ORDER)

    with recorder.run("refunds", **WHO) as run:
        assert not asyncio.run(tool(run)).repeated
        assert not run.effect(payments.action(commit=commit), **ORDER | {"resource": 2}).repeated


@pytest.mark.parametrize(("during", "paid"), [("policy", 0), ("commit", 1)])
def test_a_cancelled_task_commits_nothing_new_and_sees_through_what_it_began(recorder, own_log, payments, during, paid):
    run = recorder.run("refunds", **WHO)

    async def main():
        task = asyncio.current_task()

        async def cancelling(request):
            task.cancel()
            await asyncio.sleep(0.05)
            return during == "policy" or payments.commit(request)

        async with run:
            await run.effect(payments.action(**{during: cancelling}), **ORDER)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    verdict = assert_sound(own_log, run)
    assert (verdict.stop_reason, len(payments.paid), len(verdict.effects), verdict.unresolved) == (
        "cancelled",
        paid,
        paid,
        {},
    )


def test_a_task_that_anyio_cancels_waits_for_its_commit_without_spinning(recorder, payments, monkeypatch):
    waits, wait = [], asyncio.wait
    monkeypatch.setattr(asyncio, "wait", lambda futures: waits.append(1) or wait(futures))

    async def main():
        async def commit(request):
            scope.cancel()
            for _ in range(100):
                await asyncio.sleep(0)
            return payments.commit(request)

        async with recorder.run("refunds", **WHO) as run:
            with anyio.CancelScope() as scope:
                await run.effect(payments.action(commit=commit), **ORDER)
        return scope.cancelled_caught

    assert (asyncio.run(main()), len(payments.paid)) == (True, 1)
    assert len(waits) < 10


@pytest.mark.sqlite
def test_a_blocking_agent_with_a_home_loads_no_loop_and_no_network_client(tmp_path):
    program = """
import sys, tallystick
paid = []
action = tallystick.Action("refund", commit=paid.append, observe=lambda _: len(paid), policy=lambda _: True)
with tallystick.Recorder(sys.argv[1]).run("refunds") as run:
    run.effect(action, resource=1, proposal=1)
print(*{"asyncio", "http.client", "ssl"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "home"], text=True).split() == []


def test_the_memory_recorder_touches_no_disk(tmp_path, payments):
    recorder = MemoryRecorder()
    faulty = FaultyService(recorder, payments.action(approval=True)).lose_reply()
    attempt(recorder, faulty.action, approval=lambda request: recorder.approver.approve(request, by="lead"))
    attempt(recorder, faulty.deny_readback().action)
    assert [(run.stop_reason, run.complete) for run in recorder.runs()] == [
        ("readback_denied", True),
        ("completed_after_timeout_recovery", True),
    ]
    assert fractions(recorder.sli())["intervention_rate"] == (1, 2)
    assert any("service_receipt" in record for record in recorder.records)
    assert (len(payments.paid), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"name": "Refund"}, "lower-case"),
        ({"policy": None}, "needs policy"),
        ({"effect_class": "final"}, "one of"),
        ({"timeout": None}, "seconds"),
        ({"settle": float("nan")}, "seconds"),
    ],
)
def test_an_action_that_could_not_give_a_valid_receipt_is_not_made(given, cause):
    with pytest.raises(TallystickError, match=cause):
        Action(**{"name": "refund", "commit": print, "observe": print, "policy": print} | given)


def test_a_retry_of_what_may_have_happened_is_never_told_that_nothing_did(recorder, payments):
    attempt(recorder, payments.action(), resource="done")
    attempt(recorder, payments.action(commit=raising(TimeoutError)), resource="in doubt")
    unreachable = FaultyService(recorder, payments.action()).lose_request("decide", times=99).action
    for resource, kind in (("done", Unknown), ("in doubt", Unknown), ("new", Refused)):
        for action, who in (
            (unreachable, WHO),
            (payments.action(owner=raising(OSError)), WHO),
            (payments.action(), WHO | {"budgets": {"seconds": 1e-9}}),
        ):
            assert type(attempt(recorder, action, who=who, resource=resource)[1]) is kind


def test_an_agent_that_disagrees_with_the_service_is_not_told_that_a_commit_never_happened(recorder, payments):
    attempt(recorder, payments.action())
    changed = payments.action(expect=lambda _: {"cents": 1}, port=recorder._port_of(payments.action()))
    assert stopped(attempt(recorder, changed)[1]) == (Unknown, "validation_failed")
    assert stopped(attempt(recorder, changed, resource="new")[1]) == (Refused, "validation_failed")


def test_a_retry_of_what_is_committed_reads_no_run_from_the_log(recorder, payments, monkeypatch):
    with recorder.run("refunds", **WHO) as run:
        run.effect(payments.action(), **ORDER)
        for method in ("history", "show"):
            monkeypatch.setattr(recorder._log, method, raising(AssertionError))
        assert run.effect(payments.action(), **ORDER).repeated
    assert attempt(recorder, payments.action())[1].repeated


def test_a_commit_between_the_services_answer_and_the_logs_is_no_conflict(recorder, payments):
    service = recorder._port_of(payments.action())

    def overtaken(message):
        reply = service(message)
        if not payments.paid:
            attempt(recorder, payments.action())
        return reply

    assert (attempt(recorder, payments.action(port=overtaken))[1].repeated, len(payments.paid)) == (True, 1)


def test_seeing_nothing_or_an_empty_list_proves_neither_a_commit_nor_its_undoing(recorder, payments):
    undone = []
    assert attempt(recorder, payments.action(observe=answers(None), compensate=undone.append))[1].compensation is None
    empty = payments.action(commit=raising(ConnectionError), observe=answers([]), compensate=undone.append)
    assert (stopped(attempt(recorder, empty, resource=2)[1]), undone) == ((Unknown, "timeout_exhausted"), [])


def test_a_declared_actions_compensation_is_declared_too(own_log, payments):
    Log.init(own_log.home, charter=Charter({"workflows": {"refunds": {"actions": ["refund"]}}}))
    action = payments.action(commit=pays_too_much(payments), compensate=lambda _: payments.paid.clear())
    with Recorder(own_log.home) as recorder:
        assert len(assert_sound(own_log, attempt(recorder, action)[0]).effects) == 2
        assert "does not list the action" in str(attempt(recorder, replace(action, name="donate"))[1])
