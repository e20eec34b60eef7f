import json

import pytest

from tallystick import Trust, verify

from support import at, changed, checks, nudged, paths, read_lines

UNSIGNED = {("readback", "verifier"), ("compensation", "reference")}


def test_the_reference_cases(conformance):
    cases = read_lines(conformance / "receipts/cases.jsonl")
    assert len(cases) == 24
    for case in cases:
        verdict = verify(case["receipt"], conformance / "invoice-runs/trust.json")
        assert verdict.ok == case["complete"], case["case"]
        assert case["complete"] or case["fails"] in checks(verdict.findings), case["case"]


def test_changing_any_signed_field_fails(shop):
    receipt, trust = shop.refund().receipts[0], Trust(shop.trust)
    assert verify(receipt, trust)
    passed = {path for path in paths(receipt) if verify(changed(receipt, path, nudged(at(receipt, path))), trust)}
    assert passed == UNSIGNED


def test_the_status_can_fail_a_receipt_and_cannot_save_one(shop):
    good, wrong = shop.refund().receipts[0], shop.refund(observed={"cents": 1}).receipts[0]
    for receipt, status in ((good, "mismatched"), (good, "unknown"), (wrong, "matched")):
        verdict = verify(changed(receipt, ("readback", "status"), status), Trust(shop.trust))
        assert checks(verdict.findings) == ["postcondition"]
        assert not verdict.proven


def test_a_key_that_may_commit_may_not_therefore_read_back(shop):
    trust = Trust(changed(shop.trust, ("keys", 0, "purposes"), ["commit"]))
    (finding,) = verify(shop.refund().receipts[0], trust).findings
    assert (finding.check, finding.place) == ("key", "$.readback.attestation.key_id")


def test_a_self_attested_key_is_said_to_be_one(shop):
    verdict = verify(shop.refund().receipts[0], Trust(changed(shop.trust, ("keys", 0, "self_attested"), True)))
    assert verdict.ok
    assert all("signed by the agent itself" in statement for statement in verdict.proven)


def test_a_repeated_key_fails_even_if_the_last_one_is_the_signed_one(shop):
    text = json.dumps(shop.refund().receipts[0])
    assert verify(text, Trust(shop.trust))
    assert checks(verify('{"action": "donate", ' + text[1:], Trust(shop.trust)).findings) == ["duplicate_key"]


@pytest.mark.parametrize("nothing", [None, {}, [], "", b"", "null", {"service_receipt": {1, 2}}])
def test_nothing_is_not_a_pass(nothing):
    assert not verify(nothing, Trust(), allow_unsigned=True)


def test_an_event_passes_only_if_signed_or_if_that_is_waived(shop):
    run, trust = shop.refund(), Trust(shop.trust)
    assert checks(verify(run.records[0], trust).findings) == ["unsigned"]
    assert verify(run.records[0], trust, allow_unsigned=True)
    ruling = run.verification("rejected")
    assert verify(ruling, trust)
    assert checks(verify(ruling | {"verdict": "accepted"}, trust, allow_unsigned=True).findings) == ["signature"]
