"""What a reader is told, and not shown, when the log can no longer give the whole answer."""

from datetime import UTC, datetime, timedelta

import pytest

from tallystick import Retention
from tallystick.contract.findings import NoMatch
from tallystick.demo.traffic import Run
from tallystick.monitor.monitor import Monitor

from forgetting import Clock, a_run, erase, set_charter
from payments import Payments, attempt
from support import named


def test_a_proof_says_when_an_effect_may_have_been_erased_from_it(own_log, recorder, tmp_path):
    a_run(own_log.home, "order-1")
    attempt(recorder, Payments().action(policy=lambda _: False), who={"tenant": "shop-1"}, resource="order-1", key="2")
    own_keys = "; it rests on the agent's own keys"
    assert own_log.prove("order-1", tenant="shop-1", out=tmp_path / "before").verdict.heading == f"verified{own_keys}"
    erase(own_log)
    verdict = own_log.prove("order-1", tenant="shop-1", out=tmp_path / "after").verdict
    assert (verdict.heading, verdict.has_reservations) == ("verified as far as it is shown", True)
    assert "there may be more" in verdict.account.summary[-1]
    assert own_log.audit(workers=1).findings == []


def test_it_does_not_while_the_receipts_still_name_their_resources(own_log, tmp_path, monkeypatch):
    set_charter(own_log, retention={"write_audit": {"confidential": "1 day"}})
    a_run(own_log.home, "order-1"), Clock(monkeypatch).skip(2)
    assert Retention(own_log).retain().runs == 1
    assert own_log.prove("order-1", tenant="shop-1", out=tmp_path / "proof").verdict.account.unsearched == []


def test_a_proof_by_pseudonym_says_that_there_are_other_secrets(own_log, tmp_path):
    a_run(own_log.home, "order-1")
    name = own_log.pseudonyms.of("resource", "order-1", tenant="shop-1")
    own_log.rotate("secret")
    for resource, unsearched in (("order-1", []), (name, ["other_secrets"])):
        proof = own_log.prove(resource, tenant="shop-1", out=tmp_path / str(len(resource)))
        assert proof.verdict.account.unsearched == unsearched


def test_a_write_with_no_receipt_is_in_doubt(log, shop, tmp_path):
    shop.names = log.pseudonyms
    run = Run(shop, tenant="shop-1", order="order-1")
    run.state("received"), run.decide(run.tool("refund", writes=True)), run.end("completed"), log.append(*run.records)
    account = log.prove("order-1", tenant="shop-1", out=tmp_path / "proof").verdict.account
    assert (account.is_settled, account.attempts[0].did) == (False, "wrote through a tool that left no receipt")
    assert "no effect was committed" not in str(account.summary)


def test_an_effect_that_its_signer_admits_to_be_unauthorised_is_told_so(log, shop, tmp_path):
    shop.names = log.pseudonyms
    run = Run(shop, tenant="shop-1", order="order-1")
    run.state("received"), run.effect(), run.end("completed")
    named(run, "agent.policy.decision")[0]["resource_hash"] = shop.digest()
    log.append(*run.records)
    verdict = log.prove("order-1", tenant="shop-1", out=tmp_path / "proof", withhold=True).verdict
    assert (verdict.ok, "NOT AUTHORISED" in verdict.account.summary[0]) == (False, True)


def test_a_run_of_two_tenants_does_not_become_the_one_whose_name_is_left(log, shop, monkeypatch):
    shop.names = log.pseudonyms
    theirs, run = shop.refund(tenant="shop-1"), Run(shop, tenant="shop-2")
    run.state("received"), run.effect(earlier=theirs.receipts[0]), run.end("completed")
    log.append(*theirs.records, *run.records)
    set_charter(log, retention={"write_audit": {"confidential": "1 day"}}), Clock(monkeypatch).skip(2)
    assert Retention(log).retain().runs == 2
    assert log.show(theirs.id, only="shop-1")
    with pytest.raises(NoMatch):
        log.show(run.id, only="shop-1")


def test_sampling_old_runs_does_not_silence_a_page(log, shop, monkeypatch):
    set_charter(log, sampling={"keep": 0, "after": "1 second"}, objectives={"trace_completeness": {"min": 0.99}})
    for number in range(212):
        is_bad = number >= 200
        shop.clock = datetime.now(UTC) - (timedelta(minutes=2) if is_bad else timedelta(days=30))
        run = Run(shop)
        run.state("received"), run.inference(), run.end("internal_error" if is_bad else "completed")
        log.append(*(each | {"retention_class": "standard"} for each in run.records[is_bad:]))
    Clock(monkeypatch).skip(2 / 86_400)

    def firing():
        (monitor := Monitor(log)).refresh(1000)
        return {alert.name for alert in monitor.alerts().firing}

    before = firing()
    assert (Retention(log).retain().sampled, "fast_burn" in before, firing()) == (200, True, before)
