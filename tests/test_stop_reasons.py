"""Each of the contract's 25 stop reasons, from its real cause."""

import time
from contextlib import suppress

import pytest

from tallystick import Breaker, Charter, Decision, Log, Mismatch, Recorder, Refused, Stopped, Unknown
from tallystick.contract.vocabulary import STOP_REASONS
from tallystick.testing import FaultyService

from payments import ORDER, WHO, answers, assert_sound, raising, shift_clock


class Causes:
    """A method for each stop reason. It runs inside the run's block."""

    def __init__(self, recorder, payments, approver, monkeypatch):
        self.recorder, self.payments, self.approver, self.monkeypatch = recorder, payments, approver, monkeypatch

    def refund(self, run, effect=None, **action):
        return run.effect(self.payments.action(**action), **ORDER | (effect or {}))

    def faulty(self):
        return FaultyService(self.recorder, self.payments.action())

    def approved(self, run, answer):
        self.refund(run, {"approval": answer}, approval=True, approval_lifetime=3600)

    def completed(self, run):
        self.refund(run)

    def completed_after_timeout_recovery(self, run):
        def pay_then_time_out(request):
            self.payments.commit(request)
            raise TimeoutError

        self.refund(run, commit=pay_then_time_out)

    def tenant_mismatch(self, run):
        self.refund(run, owner=lambda _: "shop-2")

    def stale_source_revision(self, run):
        self.refund(run, {"revision": 41}, revision=answers(41, 41, 42))

    def stale_policy(self, run):
        self.refund(run, policy=answers(*(Decision(True, version=v) for v in ("1.0.0", "1.0.0", "1.0.1"))))

    def context_load_failed(self, run):
        with run.context():
            raise OSError

    def validation_failed(self, run):
        self.refund(run, {"proposal": {"cents": float("nan")}})

    def policy_denied(self, run):
        self.refund(run, policy=answers(False))

    def policy_denied_before_commit(self, run):
        self.refund(run, policy=answers(True, False))

    def policy_denied_at_commit(self, run):
        self.refund(run, policy=answers(True, True, False))

    def idempotency_conflict(self, run):
        self.refund(run)
        self.refund(run, {"proposal": {"cents": 2000}})

    def approval_rejected(self, run):
        self.approved(run, lambda request: self.approver.reject(request, by="lead"))

    def approval_expired(self, run):
        def answer_and_wait(request):
            approval = self.approver.approve(request, by="lead")
            shift_clock(self.monkeypatch, 3601)
            return approval

        self.approved(run, answer_and_wait)

    def approval_time_invalid(self, run):
        def answer_by_a_fast_clock(request):
            with self.monkeypatch.context() as patch:
                shift_clock(patch, 1800)
                return self.approver.approve(request, by="lead")

        self.approved(run, answer_by_a_fast_clock)

    def approval_identity_invalid(self, run):
        self.approved(run, lambda request: self.approver.approve(request, by=WHO["caller"]))

    def approval_digest_mismatch(self, run):
        self.approved(run, lambda request: self.approver.approve(request | {"proposal": {"cents": 1}}, by="lead"))

    def release_not_admitted(self, run):
        Log.init(self.recorder._log.home, charter=Charter({"workflows": {"refunds": {"releases": []}}}))
        self.refund(run)

    def service_receipt_invalid(self, run):
        run.effect(self.faulty().forge_receipt().action, **ORDER)

    def readback_denied(self, run):
        self.refund(run, observe=self.payments.observe_after_payment(raising(PermissionError)))

    def readback_mismatch(self, run):
        self.refund(run, observe=self.payments.observe_after_payment(lambda _: {"cents": 1}))

    def budget_exhausted(self, run):
        with run.inference("model") as call:
            call.usage(cost_usd=1.5)
        self.refund(run)

    def timeout_exhausted(self, run):
        self.refund(run, commit=raising(TimeoutError))

    def cancelled(self, run):
        self.refund(run, policy=lambda _: run.cancel() or True)

    def circuit_breaker(self, run):
        for _ in range(3):
            with suppress(ConnectionError), run.tool("lookup"):
                raise ConnectionError

    def internal_error(self, run):
        raise RuntimeError


PAID = {"completed", "completed_after_timeout_recovery", "idempotency_conflict"}
IN_DOUBT = {"service_receipt_invalid", "readback_denied", "timeout_exhausted"}


@pytest.mark.parametrize("stop_reason", STOP_REASONS)
def test_a_stop_reason_from_its_cause(own_log, payments, approver, monkeypatch, stop_reason):
    raised = None
    with Recorder(own_log.home, breaker=Breaker(failures=2)) as recorder:
        try:
            with recorder.run("refunds", **WHO, budgets={"cost_usd": 1}) as run:
                getattr(Causes(recorder, payments, approver, monkeypatch), stop_reason)(run)
        except (Stopped, OSError, RuntimeError) as error:
            raised = error

    verdict = assert_sound(own_log, run)
    assert (run.stop_reason, verdict.stop_reason) == (stop_reason, stop_reason)
    assert verdict.accepted == stop_reason.startswith("completed")
    assert len(verdict.unresolved) == (stop_reason in IN_DOUBT)
    assert len(payments.paid) == (stop_reason in {*PAID, *IN_DOUBT, "readback_mismatch"} - {"timeout_exhausted"})
    if isinstance(raised, Stopped):
        kind = Unknown if stop_reason in IN_DOUBT else Mismatch if stop_reason == "readback_mismatch" else Refused
        assert type(raised) is kind


@pytest.mark.parametrize(
    ("budgets", "stop_reason"), [({"steps": 2}, "budget_exhausted"), ({"seconds": 0.2}, "timeout_exhausted")]
)
def test_the_budgets_for_steps_and_time(recorder, own_log, budgets, stop_reason):
    def work(run):
        for _ in range(3):
            with run.tool("wait"):
                time.sleep(0.11)

    with pytest.raises(Refused, match=stop_reason), recorder.run("refunds", budgets=budgets) as run:
        work(run)
    assert 1 <= assert_sound(own_log, run).tool_calls <= 2


def test_a_run_can_tighten_the_charters_budget_and_cannot_loosen_it(own_log):
    Log.init(own_log.home, charter=Charter({"workflows": {"refunds": {"budgets": {"steps": 1}}}}))
    with Recorder(own_log.home) as recorder, recorder.run("refunds", budgets={"steps": 9}) as run:
        with run.tool("first"):
            pass
        with pytest.raises(Refused, match="budget_exhausted"), run.tool("second"):
            pass


def test_an_open_breaker_lets_one_call_through_after_its_time():
    breaker = Breaker(failures=1, seconds=0.2)
    breaker.note("tool", failed=True)
    assert (breaker.admits("tool"), breaker.admits("other")) == (False, True)
    time.sleep(0.2)
    assert (breaker.admits("tool"), breaker.admits("tool")) == (True, False)
    breaker.note("tool", failed=False)
    assert breaker.admits("tool")
