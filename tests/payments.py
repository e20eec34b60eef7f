"""A target for the guard's tests, and the ways in which they call it."""

import time

from tallystick import Action, AwaitingApproval, Recorder, Stopped, verify

WHO = {"tenant": "shop-1", "caller": "clerk-1"}
ORDER = {"resource": "order-1", "proposal": {"cents": 1999}}


class Payments:
    """It pays whenever it is asked: it does not honour idempotency keys, though it remembers them."""

    def __init__(self):
        self.paid = []

    def commit(self, request):
        self.paid.append((request.idempotency_key, request.proposal))
        return {"refund": len(self.paid)}

    def observe(self, request):
        return next((proposal for key, proposal in self.paid if key == request.idempotency_key), None)

    def observe_after_payment(self, callback):
        """Return an `observe` that shows nothing under an unpaid key, and otherwise what `callback` returns."""
        return lambda request: None if self.observe(request) is None else callback(request)

    def action(self, **given):
        usual = {"commit": self.commit, "observe": self.observe, "policy": lambda _: True, "settle": 0.05}
        return Action("refund", **usual | given)


def raising(error):
    def callback(*_):
        raise error

    return callback


def assert_stopped(outcome, kind, cause):
    assert (type(outcome), outcome.cause) == (kind, cause), outcome


def answers(*values):
    """A callback that gives these in turn, and then the last for ever."""
    left = list(values)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


def attempt(recorder: Recorder, action, *, who=WHO, **given):
    """One run with one effect. Returns the run, and the `Done` or whatever stopped it."""
    run = recorder.run("refunds", **who)
    try:
        with run:
            return run, run.effect(action, **ORDER | given)
    except (Stopped, AwaitingApproval) as stop:
        return run, stop


def assert_sound(log, run, findings=()):
    """The run is a complete trace, and its bundle is intact and says what the log says."""
    verdict = log.show(run.id).verdict
    assert verdict.complete, verdict.notes
    assert sorted({finding.check for finding in verdict.findings}) == list(findings)
    verified = verify(log.bundle(run.id), log.trust)
    assert (verified.intact, verified.findings) == (True, verdict.findings)
    return verdict


def shift_clock(monkeypatch, seconds):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + int(seconds * 10**9))
