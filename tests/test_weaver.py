import hashlib
import json

import pytest

from tallystick import Charter, Log, verify
from tallystick.evidence.bundle import signed_bytes

from support import changed, checks


@pytest.fixture
def weaver(conformance):
    return conformance / "weaver"


@pytest.fixture
def keyring(weaver):
    return weaver / "keyring/test_keyring.json"


@pytest.fixture
def unsigned(weaver):
    return json.loads((weaver / "valid/trace_bundle.json").read_text())


def test_the_reference_verdicts(weaver, keyring):
    expected = json.loads((weaver / "expected.json").read_text())
    assert len(expected) == 21
    for name, case in expected.items():
        text = (weaver / name).read_bytes()
        strict, lenient = verify(text, keyring), verify(text, keyring, allow_unsigned=True)
        assert strict.kind == case["contract"], name
        if case["verdict"] == "valid":
            assert hashlib.sha256(signed_bytes(json.loads(text))).hexdigest() == case["jcs_sha256_without_signature"]
            failing = {"verified": ([], []), "unsigned": (["unsigned"], []), "unknown_kid": (["key"], ["key"])}
            assert (checks(strict.findings), checks(lenient.findings)) == failing[case["signature"]], name
        elif case["by"] == "invariant":
            assert case["invariant"] in checks(lenient.findings), name
            assert lenient.intact is False
        else:
            place = "$" + case["pointer"].replace("/", ".")
            assert (case["keyword"], place) in [(f.rule, f.place) for f in lenient.findings], name


def test_the_chain_that_weavers_own_checks_let_through_fails(weaver, keyring):
    verdict = verify(
        (weaver / "broken-chain/execution_without_decision.json").read_bytes(), keyring, allow_unsigned=True
    )
    assert checks(verdict.findings) == ["reference", "unauthorized_effect"]
    assert verdict.intact is False


@pytest.mark.parametrize(
    ("path", "value", "check", "intact"),
    [
        (("frames", 0, "raw"), None, "I-01", False),
        (("frames", 0, "raw_result"), "", "I-01", False),
        (("handles",), [], "reference", False),
        (("trace_events", 0, "frame_id"), "other", "reference", False),
        (("trace_events", 0, "event_type"), "capability_denied", "reference", False),
        (("routing_decision", "selected_item_id"), "other", "reference", False),
        (("routing_decision", "selected_card_id"), "other", "reference", False),
        (("routing_decision", "choice_cards", 0, "items", 1, "id"), "search-docs", "duplicate_id", False),
        (("policy_decisions", 0, "decision"), "deny", "unauthorized_effect", True),
        (("policy_decisions", 0, "capability_id"), "other", "unauthorized_effect", True),
        (("policy_decisions", 0, "principal"), "other", "unauthorized_effect", True),
        (("metadata", "tallystick"), "anything", "schema", False),
    ],
)
def test_breaks_in_a_chain(unsigned, keyring, path, value, check, intact):
    verdict = verify(changed(unsigned, path, value), keyring, allow_unsigned=True)
    assert (checks(verdict.findings), verdict.intact) == ([check], intact)


@pytest.mark.parametrize("member", ["policy_decisions", "frames", "handles", "trace_events"])
def test_a_repeated_id_fails(unsigned, keyring, member):
    verdict = verify(unsigned | {member: unsigned[member] * 2}, keyring, allow_unsigned=True)
    assert checks(verdict.findings) == ["duplicate_id"]


def test_of_an_ingested_bundle_only_digest_and_verdict_are_kept_unless_the_charter_opts_in(tmp_path, weaver, keyring):
    good, broken = (
        weaver / "valid/trace_bundle_signed_valid.json",
        weaver / "broken-chain/execution_without_decision.json",
    )
    with Log.init(tmp_path / "home", trust=keyring) as log:
        assert log.ingest(good, broken, good).to_json() == {"accepted": 2, "duplicate": 1, "rejected": 0}
        kept = list(log.foreign_bundles())
        assert [(each["ok"], each["checks"]) for each in kept] == [
            (True, []),
            (False, ["reference", "unauthorized_effect", "unsigned"]),
        ]
        assert all(each.keys() == {"leaf", "received_at", "digest", "intact", "ok", "checks"} for each in kept)

        Log.init(log.home, charter=Charter({"keep_foreign_bundles": True}))
        assert log.ingest(good).accepted == 1
        assert verify(list(log.foreign_bundles())[-1]["document"], keyring)
        assert log.audit()


@pytest.mark.parametrize("member", ["readback", "event_name", "record_type"])
def test_a_bundle_may_have_any_other_member(unsigned, keyring, member):
    assert verify(unsigned | {member: "approval"}, keyring, allow_unsigned=True).intact
