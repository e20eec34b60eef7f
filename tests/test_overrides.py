"""The signed record of an operator's `--not-committed`: in the log, in bundles and in proofs."""

import time
import uuid
from contextlib import closing

import pytest
import second_verifier

from tallystick import Invalid, Retention, verify
from tallystick.collector.console import views
from tallystick.contract import catalog, instants
from tallystick.crypto.keys import PrivateKey
from tallystick.pages.console import Visitor
from tallystick.service.notary import Notary
from tallystick.service.override import Operator

from browsing import words
from forgetting import assert_lawful, found_in
from proofs import Deployment, read, text_of
from support import checks, tallystick

OPERATOR = "operator-9"


@pytest.fixture
def deployment(tmp_path):
    """A deployment whose target loses the first commit request and accepts later ones."""
    lost_requests = []

    def commit(request):
        if not lost_requests:
            lost_requests.append(request)
            raise ConnectionError
        return created.payments.commit(request)

    with closing(Deployment(tmp_path / "deployment", commit=commit, timeout=0.05)) as created:
        yield created


def build_override(deployment, run, signer=None, **fields):
    events = (event for _, event in deployment.log.show(run.id).events)
    intent = next(event for event in events if event.get("phase") == "intent")
    copied = ("run_id", "intent_id", "operation_id", "tenant_hash", "resource_hash", "action")
    record = {name: intent[name] for name in copied} | {
        "schema_version": "1.0.0",
        "record_type": "operator_override",
        "override_id": str(uuid.uuid4()),
        "resolution": "not_committed",
        "operator_hash": deployment.log.pseudonyms.of("principal", OPERATOR, tenant="shop-1"),
        "reason_code": "INC-42",
        "occurred_at": instants.to_text(time.time_ns()),
    }
    return Notary(signer or deployment.service_key, "payments").signed(record | fields)


def override_first_attempt(deployment):
    """Return the run whose attempt was overridden, and the logged override."""
    run = deployment.refund()
    (operation,) = deployment.log.show(run.id).verdict.unresolved.values()
    assert deployment.service.office.declare_not_committed(operation, Operator(OPERATOR, "INC-42"))
    deployment.recorder.reconcile(deployment.action, older_than=0)
    (override,) = (each for each in deployment.log.show(run.id).statements if "override_id" in each)
    return run, override


def test_override_is_filed_under_its_run_and_passes_the_audit(deployment):
    run, override = override_first_attempt(deployment)
    trace = deployment.log.show(run.id)
    assert override in trace.statements
    assert (trace.verdict.ok, trace.verdict.complete) == (True, True)
    (reported,) = trace.to_json()["overrides"]
    assert reported.items() <= override.items()
    assert deployment.log.audit(workers=1).ok


def test_override_verifies_alone_and_fails_when_edited(deployment):
    _, override = override_first_attempt(deployment)
    (statement,) = verify(override, deployment.log.trust).proven
    assert all(part in statement for part in (override["operator_hash"], "NOT COMMITTED", "INC-42", "by payments"))
    assert checks(verify(override | {"reason_code": "INC-43"}, deployment.log.trust).findings) == ["signature"]


def test_override_has_no_field_for_free_text(deployment):
    override = build_override(deployment, deployment.refund())
    for name in (*override, "note"):
        assert catalog.OPERATOR_OVERRIDE.schema.findings(override | {name: "free text"}), name
    with pytest.raises(Invalid, match="reason_code"):
        deployment.log.append(override | {"reason_code": "free text"})


@pytest.mark.parametrize("withhold", [False, True])
def test_bundles_of_the_overridden_run_and_of_its_retry_show_the_override(deployment, withhold):
    first_run, override = override_first_attempt(deployment)
    for run in (first_run, deployment.refund()):
        verdict = verify(deployment.log.bundle(run.id, withhold=withhold), deployment.log.trust)
        assert verdict.ok
        assert [each["override_id"] for each in verdict.to_json()["overrides"]] == [override["override_id"]]
        assert verdict.overrides == deployment.log.show(run.id).verdict.overrides


def test_override_under_an_untrusted_key_is_a_finding(deployment):
    run = deployment.refund()
    deployment.log.append(build_override(deployment, run, signer=PrivateKey()))
    for verdict in (deployment.log.show(run.id).verdict, deployment.verify(deployment.prove())):
        assert (checks(verdict.findings), verdict.overrides) == (["key"], [])


def test_override_with_the_id_of_a_decision_does_not_replace_the_decision(deployment):
    first_run, retry = override_first_attempt(deployment)[0], deployment.refund()
    (effect,) = deployment.log.show(retry.id).verdict.effects
    deployment.log.append(build_override(deployment, first_run, override_id=effect.facts.decision_id))
    assert deployment.log.show(retry.id).verdict.ok


def test_erasure_removes_the_operator_and_keeps_the_fact_of_the_override(deployment):
    run, override = override_first_attempt(deployment)
    assert found_in(deployment.log, [override["operator_hash"]])
    Retention(deployment.log).erase(OPERATOR, tenant="shop-1", request="DSR-1")
    assert not found_in(deployment.log, [override["operator_hash"]])
    (erased,) = deployment.log.show(run.id).verdict.overrides
    assert (erased.override_id, erased.operator, erased.reason_code) == (override["override_id"], None, None)
    assert_lawful(deployment.log)


@pytest.mark.parametrize("withhold", [False, True])
def test_proof_says_who_overrode_an_attempt_when_and_why(deployment, withhold):
    _, override = override_first_attempt(deployment)
    deployment.refund()
    proof_directory = deployment.prove(withhold=withhold)
    occurred_at = instants.to_words(instants.parse(override["occurred_at"]))
    expected = f"operator {OPERATOR} declared an attempt at refund NOT COMMITTED at {occurred_at}, reason INC-42"

    output = tallystick("verify", proof_directory, "--trust", deployment.trust).out
    assert output.splitlines()[0].endswith("; an operator declared an attempt not committed")
    report = (proof_directory / "report.html").read_text()
    assert 'class="verdict warn"' in report
    for text in (output, report):
        assert expected in text
        assert "committed once" not in text
    verdict = deployment.verify(proof_directory).to_json()
    assert (verdict["ok"], verdict["settled"], verdict["summary"][-1]) == (True, False, f"order-123: {expected}")
    assert [(each["operator"], each["reason_code"]) for each in verdict["overrides"]] == [(OPERATOR, "INC-42")]


def test_operator_is_disclosed_only_on_request_even_without_a_commit(deployment):
    override_first_attempt(deployment)
    assert OPERATOR not in text_of(deployment.prove(disclose=["proposal", "approver", "caller"]))
    disclosed_text = text_of(deployment.prove())
    assert (OPERATOR in disclosed_text, "lead-2" in disclosed_text, "cents" in disclosed_text) == (True, False, False)


def test_operator_without_an_opening_stays_a_pseudonym(deployment, tmp_path):
    operator_hash = deployment.log.pseudonyms.of("principal", OPERATOR)
    deployment.log.append(build_override(deployment, deployment.refund(), operator_hash=operator_hash))
    proof = deployment.log.prove(
        "order-123", tenant="shop-1", out=tmp_path / "proof", disclose=True, openings=[deployment.state]
    )
    assert proof.undisclosed == ["operator"]
    assert f"operator [undisclosed {operator_hash[7:15]}] declared" in proof.verdict.account.summary[0]


def test_forged_override_does_not_disclose_the_principal_that_it_names(deployment):
    caller_hash = deployment.log.pseudonyms.of("principal", "clerk-7", tenant="shop-1")
    deployment.log.append(build_override(deployment, deployment.refund(), PrivateKey(), operator_hash=caller_hash))
    assert "clerk-7" not in text_of(deployment.prove())


def test_show_and_the_console_report_the_override_on_both_runs(deployment):
    first_run, override = override_first_attempt(deployment)
    visitor = Visitor("http://localhost", False, True, True, "reader", None)
    for run in (first_run, deployment.refund()):
        output = tallystick("show", run.id, "--home", deployment.log.home).out
        for text in (output, words(views.run(deployment.log, visitor, run.id))):
            assert all(part in text for part in (override["operator_hash"][7:17], "NOT COMMITTED", "reason INC-42"))


def test_second_verifier_checks_and_prints_the_override(deployment):
    run, _ = override_first_attempt(deployment)
    (override,) = second_verifier.effects(deployment.prove(), read(deployment.trust))
    assert (override["operator"], override["reason_code"]) == (OPERATOR, "INC-42")
    deployment.log.append(build_override(deployment, run) | {"reason_code": "EDITED"})
    with pytest.raises(ValueError, match="subject digest"):
        list(second_verifier.effects(deployment.prove(), read(deployment.trust)))
