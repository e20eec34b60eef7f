import json

import pytest

from tallystick import Charter, Log, Recorder, TallystickError, verify
from tallystick.crypto.canonical import canonical
from tallystick.crypto.encoding import from_base64, to_base64
from tallystick.crypto.leaf import commitment
from tallystick.evidence.bundle import sign_bundle
from tallystick.pages.report import report

from proofs import ANSWER, bundle_of, text_of
from support import at, changed, charter, checks, named, nudged, paths, records_of, tallystick
from traffic import Run

EVIDENCE = ("metadata", "tallystick")
RECORDS = (*EVIDENCE, "records")


def signed_again(log, bundle):
    return sign_bundle(bundle, log.secrets.signers["bundle"])


def confidential_values(bundle, *, signed):
    parts = [each for each in at(bundle, RECORDS) if (each["body"]["fields"] == {}) == signed]
    found = (at(each["confidential"], path) for each in parts for path in paths(each["confidential"]))
    return {str(value) for value in found if isinstance(value, float) or str(value).startswith("sha256:")} | {
        each["confidential"]["salt"] for each in parts if each["confidential"]["fields"]
    }


def test_what_is_withheld_is_nowhere_in_the_bundle_and_the_proofs_hold(log, shop, weaver_schema):
    run = shop.refund(approver="lead-2")
    log.append(*run.records)
    whole = log.bundle(run.id)
    of_events, of_documents = (confidential_values(whole, signed=signed) for signed in (False, True))
    in_bodies = json.dumps([each["body"] for each in at(whole, RECORDS)])
    for flag, gone, code, said in (
        ("--withhold", of_events - of_documents, 0, "is verified as far as it is shown"),
        ("--withhold-all", {each for each in of_events | of_documents if each not in in_bodies}, 1, "is intact, but"),
    ):
        text = tallystick("bundle", run.id, flag, "--home", log.home).out
        assert len(gone) > 10
        assert [value for value in gone if value in text] == []
        assert weaver_schema.is_valid(json.loads(text))
        assert said in tallystick("verify", "-", "--home", log.home, stdin=text.encode(), code=code).out
        verdict = verify(text, log.trust)
        assert (verdict.intact, verdict.to_json()["withheld"] > 0) == (True, True)
        assert "withheld" in checks(verdict.findings if code else verdict.notes)
        assert any("was committed" in each for each in verdict.proven) == (not code)


def test_withholding_never_changes_whether_a_run_passes(log, shop):
    Log.init(log.home, charter=charter(budgets={"cost_usd": 1}))
    first = shop.refund()
    elsewhere, costly, two_tenants, other_proposal, defiant, crashed, forged, reviewed = (Run(shop) for _ in range(8))
    for run in (elsewhere, costly, two_tenants, other_proposal, reviewed):
        run.effect()
    named(elsewhere, "agent.policy.decision")[0]["resource_hash"] = shop.digest()
    named(other_proposal, "agent.external.effect")[0]["proposal_digest"] = shop.digest()
    two_tenants.state("working")["telemetry"]["agent.tenant.hash"] = shop.digest()
    costly.cost = 2.0
    defiant.decide(defiant.tool("lookup_order"), "deny")
    crashed.receipts.append(crashed.commit(crashed.intend()[0]["policy_decision_id"]))
    forged.effect()["readback"]["revision"] = "43"
    reviewed.verification("accepted")
    # For each: what fails, and what still does when the signer admits nothing.
    expected = {
        first: ([], []),
        shop.retry(first): ([], []),
        shop.refund(decision="deny"): ([], []),
        shop.refund(observed=1): ([], []),
        crashed: ([], []),
        shop.retry(crashed): ([], []),
        reviewed.end("completed", accepted=True): ([], []),
        shop.refund(tenant=first.tenant, order=first.order): (["duplicate_effect"],) * 2,
        shop.transitions(): (["unauthorized_effect"],) * 2,
        defiant: (["unauthorized_effect"],) * 2,
        forged: (["signature"],) * 2,
        elsewhere.end("completed"): (["unauthorized_effect"], []),
        costly.end("completed"): (["budget"], []),
        two_tenants.end("completed"): (["binding", "correlation"], []),
        other_proposal.end("completed"): (["binding"], []),
    }
    log.append(*records_of(*expected))
    for run, (found, found_unaided) in expected.items():
        bundle = log.bundle(run.id, withhold=True)
        assert checks(log.show(run.id).verdict.findings) == checks(verify(bundle, log.trust).findings) == found
        denying = verify(signed_again(log, changed(bundle, (*EVIDENCE, "fails"), [])), log.trust)
        assert (denying.intact, checks(denying.findings)) == (True, found_unaided)
        assert "withheld" in checks(denying.notes)
        assert not any("allowed" in each for each in denying.proven)


def test_changing_any_field_of_the_evidence_fails_though_it_is_signed_again(log, shop):
    run = Run(shop)
    run.decide(run.tool("lookup_order"))
    log.append(*run.end("completed").records)
    bundle, trust = log.bundle(run.id, withhold=True), log.trust
    assert verify(bundle, trust)
    for path in paths(at(bundle, EVIDENCE), EVIDENCE):
        assert not verify(signed_again(log, changed(bundle, path, nudged(at(bundle, path)))), trust).intact, path
    assert not verify(signed_again(log, changed(bundle, (*EVIDENCE, "format"), 1)), trust).intact


@pytest.mark.parametrize("absent", ["withheld", "erased"])
def test_a_record_that_is_hidden_whole_never_passes(log, shop, absent):
    run = shop.refund()
    run.verification("rejected")["attestation"]["signature"] = "A" * 86
    log.append(*run.records[:-1])
    without = log.bundle(run.id, withhold=True)
    log.append(run.records[-1])
    bundle = log.bundle(run.id, withhold=True)
    assert "signature" in checks(verify(bundle, log.trust).findings)

    bundle |= {name: without[name] for name in ("trace_events", "frames", "handles")}
    rejection = at(bundle, RECORDS)[-1]
    for name in ("confidential", "body"):
        hidden = commitment(from_base64(rejection[name]["salt"]), canonical(rejection[name]["fields"]))
        rejection[name] = {"commitment": to_base64(hidden), "absent": absent}
        verdict = verify(signed_again(log, bundle), log.trust)
        if absent == "erased":
            assert (verdict.intact, "no erasure record covers that" in str(verdict.findings)) == (False, True)
        else:
            assert (verdict.intact, checks(verdict.findings)) == (True, ["withheld"])


def test_a_run_of_signed_documents_alone(log, shop):
    run = Run(shop)
    log.append(run.read_back(run.commit(shop.uuid())))
    assert at(log.bundle(run.id, withhold=True), EVIDENCE)["format"] == 1
    with pytest.raises(TallystickError, match="would leave nothing"):
        log.bundle(run.id, withhold="all")


def test_a_proof_still_answers_and_says_what_it_no_longer_shows(deployment):
    denied = deployment.refund(cents=9000)
    deployment.refund()
    customer = deployment.log.pseudonyms.of("subject", "customer-5", tenant="shop-1")
    whole, folder = deployment.prove(), deployment.prove(withhold=True)
    assert (customer in text_of(whole), customer in text_of(folder)) == (True, False)
    verdict = deployment.verify(folder)
    assert (verdict.ok, verdict.heading, verdict.account.summary) == (True, "verified as far as it is shown", [ANSWER])
    assert sum(f"that run {denied.id} concerned this resource" in each for each in verdict.asserted) == 1
    assert "are withheld, and the verdict does not cover them" in (folder / "report.html").read_text()


def test_a_proof_that_hides_its_receipts_does_not_say_that_nothing_was_committed(deployment):
    run = deployment.refund()
    folder = deployment.prove(disclose=False, openings=[])
    bundle_of(folder, run).write_text(json.dumps(deployment.log.bundle(run.id, withhold="all")))
    deployment.sign_again(folder, lambda manifest: manifest.update(effects=[]))
    verdict = deployment.verify(folder)
    assert (verdict.intact, checks(verdict.findings)) == (True, ["withheld"])
    assert verdict.account.summary == ["order-123: records are hidden whole, so what happened cannot be told"]
    assert "0 committed" not in report(verdict)


def test_a_deployments_own_confidential_attribute_is_withheld(own_log):
    score = {"type": "number", "x-classification": "confidential"}
    schema = {"type": "object", "additionalProperties": False, "required": ["score"], "properties": {"score": score}}
    Log.init(
        own_log.home, charter=Charter({"event_types": [{"name": "shop.risk", "version": "1.0.0", "schema": schema}]})
    )
    with Recorder(own_log.home) as recorder, recorder.run("refunds") as run:
        run.event("shop.risk", "1.0.0", {"score": 0.987654})
    whole, withheld = (own_log.bundle(run.id, withhold=withhold) for withhold in (False, True))
    assert ("0.987654" in json.dumps(whole), "0.987654" in json.dumps(withheld)) == (True, False)
    assert verify(withheld, own_log.trust).ok
