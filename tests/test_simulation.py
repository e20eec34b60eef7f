from collections import Counter

import pytest

from tallystick.service import desk, target
from tallystick.service.claims import Session
from tallystick.service.desk import Desk
from tallystick.service.target import Target

from simulation import simulate, simulate_state_loss


def find_violation(seed):
    try:
        simulate_state_loss(seed)
    except AssertionError as error:
        return str(error)
    return ""


def answer_without_observing(self, message, terms, stop_reason):
    return self._answer_intent(message.intent_id, terms, stop_reason, message.ask.secret_version)


def reload_any_claim(self, claim):
    return self._find_claim("operation = ? AND generation = ?", claim.operation, claim.generation)


def test_a_subset_of_the_schedules_keeps_every_invariant(tmp_path):
    seen = sum((simulate(seed, None if seed % 50 else tmp_path / str(seed)) for seed in range(400)), Counter())
    for happened in (
        *("done", "Refused", "Unknown", "Commit late", "Commit repeated", "target request late", "declined"),
        *("agent crashed awaiting Commit", "service crashed after the target", "service crashed inside a transaction"),
    ):
        assert seen[happened], happened


def test_no_schedule_with_state_loss_sends_an_effect_that_the_target_shows():
    seen = sum(map(simulate_state_loss, range(300)), Counter())
    losses = [f"{part} {how}" for part in ("claims", "log", "home") for how in ("deleted", "rolled back")]
    retries = [f"retried after a payment in generation {generation}" for generation in range(3)]
    for happened in (*losses, *retries, "cause found_at_target", "cause claims_lost", "declined", "voided", "failover"):
        assert seen[happened], happened


@pytest.mark.parametrize(
    ("owner", "name", "broken", "invariant"),
    [
        (desk, "may_resend", lambda claim, *_: claim.state == "doubt", "a second effect"),
        (Session, "tombstone", lambda *_: None, "refused, yet it happened|the log and the target differ|unresolved"),
        (Desk, "_confirm", lambda *_: 1 / 0, "the log and the target differ"),
    ],
)
def test_it_notices_a_safeguard_that_is_taken_out(monkeypatch, owner, name, broken, invariant):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=invariant):
        list(map(simulate, range(1, 3000)))


@pytest.mark.parametrize(
    ("owner", "name", "broken", "invariant"),
    [
        (Target, "shows_any_effect", lambda *_: False, "sent again"),
        (target, "LATER_GENERATIONS", 0, "sent again"),
        (Desk, "_search_for_lost_claim", lambda *_: None, "reconciled as not committed"),
        (Desk, "_answer_commit", answer_without_observing, "refused, though"),
        (Session, "again", reload_any_claim, "signed an invalid record"),
    ],
)
def test_state_loss_simulation_fails_without_a_safeguard(monkeypatch, owner, name, broken, invariant):
    monkeypatch.setattr(owner, name, broken)
    assert any(invariant in find_violation(seed) for seed in range(1000))
