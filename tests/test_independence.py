"""Verdicts that rest on the agent's own keys, and `require_independent`."""

import json
from functools import partial

import pytest

from tallystick import Action, Retention, Trust, verify, verify_file, verify_folder

from payments import Payments, attempt
from proofs import WHO, read
from support import checks, tallystick, write_lines
from traffic import Run

QUALIFICATION = "; it rests on the agent's own keys"


def write_evidence(log, run, directory, resource):
    """Write a proof, a bundle and a receipt of `run`, and return their paths by kind."""
    return {
        "proof": log.prove(resource, tenant="shop-1", out=directory / "proof").path,
        "bundle": write_lines(directory / "bundle.json", [log.bundle(run.id)]),
        "receipt": write_lines(directory / "receipt.json", log.show(run.id).receipts),
    }


def get_first_lines(output):
    return [line for line in output.splitlines() if line.startswith(("OK", "FAIL"))]


def create_in_process_action():
    target = Payments()
    return Action("notify", commit=target.commit, observe=target.observe, policy=lambda _: True)


def test_first_line_and_json_say_that_a_verdict_rests_on_the_agents_keys(recorder, own_log, payments, tmp_path):
    paths = write_evidence(own_log, attempt(recorder, payments.action())[0], tmp_path, "order-1")
    arguments = ("verify", *paths.values(), "--home", own_log.home)
    first_lines = get_first_lines(tallystick(*arguments).out)
    assert [line.split(": ")[1] for line in first_lines] == [f"the {kind} is verified{QUALIFICATION}" for kind in paths]
    assert [json.loads(line)["self_attested"] for line in tallystick(*arguments, "--json").out.splitlines()] == [
        True
    ] * 3


def test_prove_and_its_report_say_that_the_verdict_rests_on_the_agents_keys(recorder, own_log, payments, tmp_path):
    attempt(recorder, payments.action())
    output = tallystick("prove", "order-1", "--tenant", "shop-1", "--out", tmp_path / "p", "--home", own_log.home).out
    assert output.splitlines()[0].endswith(f"the proof is verified{QUALIFICATION}")
    banner = (tmp_path / "p/report.html").read_text().split('class="verdict warn"')[1].split("</h2>")[0]
    assert "Verified; it rests on the agent&#39;s own keys" in banner


def test_require_independent_fails_self_attested_evidence(recorder, own_log, payments, tmp_path):
    paths = write_evidence(own_log, attempt(recorder, payments.action())[0], tmp_path, "order-1")
    output = tallystick("verify", *paths.values(), "--home", own_log.home, "--require-independent", code=1).out
    assert [line[:4] for line in get_first_lines(output)] == ["FAIL"] * 3
    assert output.count("[not_independent]") == 3


def test_python_api_takes_require_independent(recorder, own_log, payments, tmp_path):
    paths = write_evidence(own_log, attempt(recorder, payments.action())[0], tmp_path, "order-1")
    verdicts = (
        verify(read(paths["receipt"]), own_log.trust, require_independent=True),
        next(verify_file(paths["bundle"], own_log.trust, require_independent=True))[1],
        verify_folder(paths["proof"], own_log.trust, require_independent=True),
    )
    assert [checks(verdict.findings) for verdict in verdicts] == [["not_independent"]] * 3


def test_require_independent_passes_a_services_evidence(deployment, tmp_path):
    paths = write_evidence(deployment.log, deployment.refund(), tmp_path, "order-123")
    output = tallystick("verify", *paths.values(), "--trust", deployment.trust, "--require-independent").out
    assert [line.split(": ")[1] for line in get_first_lines(output)] == [f"the {kind} is verified" for kind in paths]


@pytest.mark.parametrize("withhold", [False, True])
def test_one_in_process_effect_on_the_resource_makes_a_proof_self_attested(deployment, withhold):
    deployment.refund()
    attempt(deployment.recorder, create_in_process_action(), resource="order-123")
    verdict = verify_folder(deployment.prove(withhold=withhold), deployment.log.trust, require_independent=True)
    assert (verdict.self_attested, checks(verdict.findings)) == (True, ["not_independent"])


def test_in_process_effect_on_another_resource_qualifies_the_bundle_but_not_the_proof(deployment):
    approve = partial(deployment.approver.approve, by="lead-2")
    with deployment.recorder.run("refunds", **WHO) as run:
        run.effect(deployment.action, resource="order-123", proposal={"cents": 1}, approval=approve)
        run.effect(create_in_process_action(), resource="mailbox-1", proposal={"cents": 1})
    assert verify_folder(deployment.prove(), deployment.log.trust, require_independent=True).ok
    assert verify(deployment.log.bundle(run.id), deployment.log.trust).self_attested


def test_self_attested_verification_qualifies_a_bundle(log, shop):
    run = shop.refund()
    run.verification("accepted")
    log.append(*run.records)
    bundle, keys = log.bundle(run.id), log.trust.document["keys"]
    assert not verify(bundle, log.trust).self_attested
    trust = Trust({"keys": [key | {"self_attested": key.get("issuer") == "quality-review"} for key in keys]})
    assert verify(bundle, trust).self_attested


def test_require_independent_fails_a_bundle_whose_signed_records_are_hidden(recorder, own_log, payments):
    run, _ = attempt(recorder, payments.action(), who=WHO)
    withheld = verify(own_log.bundle(run.id, withhold="all"), own_log.trust)
    assert "not_independent" in checks(withheld.require_independent().findings)
    Retention(own_log).erase(WHO["subject"], tenant=WHO["tenant"], request="DSR-1")
    erased = verify(own_log.bundle(run.id), own_log.trust)
    assert erased.ok
    assert checks(erased.require_independent().findings) == ["not_independent"]


def test_require_independent_fails_a_document_whose_signature_was_waived(shop):
    verdict = verify(Run(shop).end("completed").records[0], Trust(), allow_unsigned=True)
    assert verdict.ok
    assert checks(verdict.require_independent().findings) == ["not_independent"]
