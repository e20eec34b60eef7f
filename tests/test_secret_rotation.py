"""After the shared secret is rotated, look-ups find every run, and nothing is paid twice."""

import time
from dataclasses import replace
from functools import partial

import pytest

from tallystick import (
    Action,
    Agent,
    Approver,
    Done,
    EffectService,
    Log,
    Recorder,
    Refused,
    Retention,
    TallystickError,
    Trust,
    Unknown,
)
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.secret import Secret
from tallystick.service.messages import Commit, Unreachable

from payments import ORDER, WHO, assert_sound, attempt, raising
from proofs import ANSWER
from serving import Collector
from support import tallystick


def test_every_version_is_kept_and_travels_in_the_text(own_log, monkeypatch):
    first = own_log.secrets.shared
    monkeypatch.setenv("TALLYSTICK_SECRET", first.to_text())
    own_log.rotate("secret")
    assert "keys retire" in tallystick("keys", "rotate", "secret", "--home", own_log.home).out
    every = own_log.secrets.all_pseudonyms
    subjects = [names.of("subject", "customer-5", tenant="shop-1") for names in every]
    assert (every[0], len(set(subjects))) == (own_log.pseudonyms, 3)
    assert subjects[-1] == first.pseudonyms.of("subject", "customer-5", tenant="shop-1")
    assert len({(names.of("tenant", "shop-1"), names.operation("shop-1", "refund", "a")) for names in every}) == 1
    told = Secret.from_text(tallystick("keys", "secret", "--home", own_log.home).out.strip())
    assert (told, told.versions[-1]) == (own_log.secrets.shared, first)
    assert len({each.own_key("commit").key_id for each in told.versions}) == 3


def test_a_retry_gets_its_first_receipt_and_verifies(own_log, recorder, payments):
    first, done = attempt(recorder, payments.action())
    for _ in range(2):
        own_log.rotate("secret")
        retry, again = attempt(recorder, payments.action())
        assert (again.repeated, again.receipt["service_receipt"]) == (True, done.receipt["service_receipt"])
        assert assert_sound(own_log, retry).accepted
    conflict = attempt(recorder, payments.action(), proposal={"cents": 1})[1]
    assert (type(conflict), conflict.stop_reason, len(payments.paid)) == (Refused, "idempotency_conflict", 1)
    fresh = attempt(recorder, payments.action(), key="second")[1]
    assert fresh.receipt["resource_hash"] != done.receipt["resource_hash"]
    assert_sound(own_log, first)
    assert len(list(own_log.runs(tenant="shop-1"))) == 5
    assert own_log.audit().ok


def test_a_proof_has_the_runs_and_openings_of_every_version(deployment):
    runs = [deployment.refund()]
    deployment.log.rotate("secret")
    runs.append(deployment.refund())
    assert deployment.verify(deployment.prove()).to_json()["summary"] == [ANSWER]
    runs += [deployment.refund(cents=500, key="second", by="lead-3"), deployment.refund(cents=9999, key="denied")]
    verdict = deployment.verify(proof := deployment.prove())
    assert verdict.ok
    assert {file.stem[-36:] for file in proof.glob("proof-run-*")} == {run.id for run in runs}
    said = " ".join(verdict.to_json()["summary"])
    assert "1999, approved by lead-2, committed once" in said
    assert "500, approved by lead-3, committed once" in said


@pytest.mark.parametrize("signed", ["before", "after"])
@pytest.mark.parametrize("resumed", [True, False])
def test_a_pending_approval_holds(own_log, recorder, approver, payments, signed, resumed):
    action = payments.action(approval=True)
    run, waiting = attempt(recorder, action)
    approval = approver.approve(waiting.request, by="lead-2")
    own_log.rotate("secret")
    if signed == "after":
        approval = approver.approve(waiting.request, by="lead-2")
    if resumed:
        with recorder.resume(waiting.request, approval) as again:
            again.effect(action, **ORDER)
        assert again.id == run.id
    else:
        again, _ = attempt(recorder, action, approval=approval)
    assert assert_sound(own_log, again).accepted
    assert len(payments.paid) == 1


def test_a_no_outweighs_an_earlier_yes_under_another_version(own_log, recorder, approver, payments):
    action = payments.action(approval=True)
    yes = approver.approve(attempt(recorder, action)[1].request, by="lead-2")
    own_log.rotate("secret")
    for approval in (partial(approver.reject, by="lead-3"), yes):
        assert attempt(recorder, action, approval=approval)[1].stop_reason == "approval_rejected"
    assert not payments.paid


@pytest.mark.parametrize("retried", [False, True])
def test_a_doubt_from_before_is_reconciled(own_log, recorder, payments, retried):
    def pays_and_fails(request):
        if not payments.paid:
            payments.commit(request)
        raise TimeoutError

    blind = payments.action(
        commit=pays_and_fails, observe=payments.observe_after_payment(raising(OSError())), key_lifetime=3600
    )
    outcomes = [attempt(recorder, blind)[1]]
    own_log.rotate("secret")
    outcomes += [attempt(recorder, blind)[1]] if retried else []
    assert {type(outcome) for outcome in outcomes} == {Unknown}
    assert {each.outcome for each in recorder.reconcile(payments.action(), older_than=0)} == {"committed"}
    assert [(run.unresolved, run.findings) for run in own_log.runs()] == [({}, [])] * len(outcomes)


@pytest.mark.parametrize("commit_is_lost", [False, True])
def test_the_loser_of_a_race_across_a_rotation_is_not_told_that_nothing_happened(
    own_log, recorder, payments, commit_is_lost
):
    port, raced = recorder._port_of(payments.action()), []

    def overtaken(message):
        if isinstance(message, Commit):
            if not raced:
                own_log.rotate("secret")
                raced.append(attempt(recorder, payments.action())[1])
            if commit_is_lost:
                raise Unreachable
        return port(message)

    with recorder.run("refunds", **WHO) as run:
        with pytest.raises(Unknown):
            run.effect(payments.action(port=overtaken), **ORDER)
        assert run.effect(payments.action(), **ORDER).repeated
    assert (type(raced[0]), len(payments.paid)) == (Done, 1)


def test_a_stolen_secret_takes_the_keys_of_every_version_with_it(own_log, recorder, payments):
    first, _ = attempt(recorder, payments.action())
    own_log.rotate("secret")
    own_log.rotate("secret", revoke=True)
    assert [key.standing for key in own_log.list_keys()].count("revoked") == 4
    assert not own_log.show(first.id).verdict.accepted
    assert (type(attempt(recorder, payments.action())[1]), len(payments.paid)) == (Unknown, 1)
    assert_sound(own_log, attempt(recorder, payments.action(), resource="order-2")[0])


def test_those_behind_a_collector_with_the_older_secret(tmp_path, payments, monkeypatch):
    collector, agent = Collector(tmp_path), Agent("agent", "t" * 16)
    log, older, bound = collector.log, collector.secret, collector.token("ingest", "read", tenant="shop-1")
    with collector.running(), collector.recorder(token=bound) as recorder:
        waiting = attempt(recorder, payments.action(approval=True), resource="order-0")[1]
    with collector.recorder(token=bound) as recorder, recorder.run("refunds", **WHO) as spooled:
        pass
    assert list((tmp_path / "agent/spool").rglob("*.json"))
    log.rotate("secret")
    collector.secret = log.secrets.shared.to_text()

    with collector.running():
        for name, value in {"URL": collector.url, "TOKEN": collector.ingest, "SECRET": older}.items():
            monkeypatch.setenv(f"TALLYSTICK_{name}", value)
        parties = {"signer": PrivateKey(), "issuer": "payments", "agents": [agent]}
        credit = replace(payments.action(), name="credit")
        service = EffectService([credit], state=tmp_path / "state", home=tmp_path / "service", **parties)
        log.add_trust(Trust(service.trust))
        served = Action("credit", url="http://127.0.0.1", port=partial(service.office.handle, agent))

        with collector.recorder(token=bound) as new, Recorder(tmp_path / "agent", token=bound) as old:
            with new.resume(waiting.request, Approver().approve(waiting.request, by="lead-2")) as resumed:
                resumed.effect(payments.action(approval=True), resource="order-0", proposal=ORDER["proposal"])
            assert_sound(log, resumed)
            assert_sound(log, spooled)
            assert_sound(log, attempt(old, payments.action())[0])
            assert attempt(new, payments.action())[1].repeated
            assert_sound(log, attempt(new, payments.action(), resource="order-2")[0])
            assert_sound(log, attempt(old, served, resource="order-3")[0])
            assert len(payments.paid) == 4

            stale = attempt(old, payments.action(), resource="order-2")[1]
            assert (type(stale), "keys secret" in str(stale)) == (Unknown, True)
            assert "service has an older secret" in str(attempt(new, served, resource="order-4")[1])
            with pytest.raises(TallystickError, match="keys secret"):
                Approver().approve(attempt(new, payments.action(approval=True), resource="order-5")[1].request, by="x")
            log.retire(Secret.from_text(older).own_key("commit").key_id)
            time.sleep(0.002)  # Signed times are in milliseconds.
            run, refused = attempt(old, payments.action(), resource="order-6")
            assert (type(refused), "retired" in str(refused), len(payments.paid)) == (Refused, True, 4)
            assert log.show(run.id).verdict.status == "ended"
        assert len(collector.get("/v1/runs", bound).json()["runs"]) == len(list(log.runs())) == 10
        assert collector.get("/v1/runs", collector.token("read", tenant="shop-2")).json()["runs"] == []


def test_a_hold_on_a_person_is_named_since_it_must_be_placed_again(own_log):
    person, tenant = (Retention(own_log).hold(tenant="shop-1", subject=who) for who in ("customer-5", None))
    said = tallystick("keys", "rotate", "secret", "--home", own_log.home).err
    assert (person.id in said, tenant.id in said) == (True, False)
    assert own_log.pseudonyms.of("tenant", "shop-1") in tenant.pseudonyms


def test_a_log_can_be_made_with_a_secret_that_was_rotated(own_log, tmp_path, monkeypatch):
    own_log.rotate("secret")
    monkeypatch.setenv("TALLYSTICK_SECRET", own_log.secrets.shared.to_text())
    with Log.init(tmp_path / "another") as another:
        assert another.secrets.shared == own_log.secrets.shared
        assert [key.standing for key in another.list_keys()].count("replaced") == 2
