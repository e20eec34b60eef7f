"""Open work that release 0.1.0 stored in claims of format 1. The keys in the fixture's home protect nothing."""

import json
import shutil
import time
from pathlib import Path

import pytest

from tallystick import Approver, Done, Recorder, Refused, Unknown
from tallystick.contract import instants

import sql_refunds
from payments import ORDER, assert_sound, assert_stopped, attempt, shift_clock

FIXTURE = Path(__file__).parent / "formats/claims-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    """The clock shows one hour after the fixture was made."""
    shutil.copytree(FIXTURE, tmp_path / "stored")
    shift_clock(monkeypatch, (instants.parse(EXPECTED["request"]["expires_at"]) - time.time_ns()) / 1e9 - 23 * 3600)
    with Recorder(tmp_path / "stored/home") as opened:
        yield opened


@pytest.mark.parametrize(("key_lifetime", "expected"), [(7200, Done), (1800, Unknown)])
def test_doubt_is_resent_under_its_key_only_within_the_key_lifetime(recorder, payments, key_lifetime, expected):
    outcome = attempt(recorder, payments.action(key_lifetime=key_lifetime), resource="in-doubt")[1]
    expected_keys = [EXPECTED["idempotency_keys"]["in-doubt"]] * (expected is Done)
    assert (type(outcome), [key for key, _ in payments.paid]) == (expected, expected_keys)


def test_doubt_blocks_its_resource_until_reconcile_observes_it(recorder, payments):
    outcome = attempt(recorder, payments.action(), resource="in-doubt", key="second")[1]
    assert_stopped(outcome, Refused, "resource_in_doubt")
    payments.paid.append((EXPECTED["idempotency_keys"]["in-doubt"], ORDER["proposal"]))
    assert [each.outcome for each in recorder.reconcile(payments.action())] == ["committed"]


def test_declined_operation_goes_on_under_the_next_generation(recorder, payments):
    attempt(recorder, payments.action(), resource="declined")
    assert [key for key, _ in payments.paid] == [EXPECTED["idempotency_keys"]["declined"].removesuffix("-0") + "-1"]


def test_pending_approval_can_be_answered_and_resumed(recorder, payments):
    approval = Approver(home=recorder._log.home).approve(EXPECTED["request"], by="lead-2")
    with recorder.resume(EXPECTED["request"], approval) as run:
        run.effect(payments.action(approval=True), **ORDER | {"resource": "awaiting"})
    assert (run.id, len(assert_sound(recorder._log, run).effects)) == (EXPECTED["request"]["run_id"], 1)


def test_claim_in_the_targets_database_still_stops_a_second_payment(recorder, tmp_path):
    action = sql_refunds.refund_action(tmp_path / "stored/shop.db")
    done = attempt(recorder, action)[1]
    assert (done.repeated, done.result) == (True, {"left": 7001})
    with Recorder(tmp_path / "another home") as other_recorder:
        assert_stopped(attempt(other_recorder, action)[1], Unknown, "claimed_under_another_secret")
