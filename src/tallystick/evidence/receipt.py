"""When an effect is complete. All six checks must hold:

1. schema: the receipt fits its closed schema.
2. key: each of the two keys is trusted for its purpose, its issuer and the action, at the signed time.
3. signature: both digests and both signatures hold.
4. binding: the repeated fields equal the signed ones, and the readback expected the same postcondition.
5. time: committed <= verified, requested <= verified, and verified <= now.
6. postcondition: what was observed is what was expected, and the status says so.

`examine` takes from a receipt what these need, and `check` applies them. The log keeps the facts in
between, so a receipt in a file and one in a run's summary meet the same rule.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from msgspec import Struct

from tallystick.contract import instants, jsontext, limits
from tallystick.contract.findings import Finding, Json
from tallystick.contract.receipt import BOUND_FIELDS
from tallystick.crypto.canonical import canonical
from tallystick.crypto.trust import Trust
from tallystick.evidence.signed import Signed
from tallystick.evidence.statement import terms_of

COMMIT = "$.service_receipt"
READBACK = "$.readback.attestation"

_bound = itemgetter(*BOUND_FIELDS)


class ReceiptFacts(Struct, array_like=True, frozen=True):
    """Identifiers come from the signed subject, never from their unsigned copies."""

    effect_id: str
    run_id: str
    operation: str
    action: str
    tenant: str
    resource: str
    terms: str
    decision_id: str
    approval_id: str
    subject_digest: str
    commit: Signed
    received: int
    document: str | None
    """The record itself while a signature has not held, since its key may be trusted later."""
    read_by: str
    readback: Signed | None = None
    """None for a `service_commit`, which is the service's half alone, and is filed under the run that committed."""
    request_id: str = ""
    requested_at: int = 0
    unbound: tuple[str, ...] = ()
    differs: bool = False
    status: str = "unknown"

    def under(self, trust: Trust) -> "ReceiptFacts":
        if self.document is None:
            return self
        return examine(jsontext.parse(self.document.encode()), trust, self.received)

    @property
    def read_at(self) -> int:
        return (self.readback or self.commit).at


def check(facts: ReceiptFacts, trust: Trust, now: int) -> list[Finding]:
    """Each failure of checks 2 to 6. Check 1 comes before `examine`, at ingest and in `verify`."""
    commit, readback = facts.commit, facts.readback
    found = list(commit.findings(trust, "commit", facts.action, COMMIT))
    if readback is None:
        return [*found, Finding("postcondition", "the commit has no readback")]
    found += readback.findings(trust, "readback", facts.action, READBACK)
    if readback.is_self_attested(trust) and not commit.is_self_attested(trust):
        found.append(Finding("key", "the agent's own key cannot read back for a service", f"{READBACK}.key_id"))

    found += [Finding("binding", "differs from what the service signed", f"$.{name}") for name in facts.unbound]

    # The request may be stamped before the commit: the two come from different clocks.
    for is_wrong, message in (
        (readback.at < commit.at, "is before the commit"),
        (readback.at < facts.requested_at, "is before the readback was requested"),
        (readback.at > now + limits.CLOCK_SKEW_SECONDS * instants.SECOND, "is in the future"),
    ):
        if is_wrong:
            found.append(Finding("time", message, "$.readback.verified_at"))

    # The status is not signed, so it can fail a receipt and can never save one.
    if facts.differs:
        place = "$.readback.observed_postcondition_digest"
        found.append(Finding("postcondition", "is not the expected postcondition", place))
    elif facts.status != "matched":
        found.append(Finding("postcondition", f"is {facts.status}, not matched", "$.readback.status"))
    return found


def examine(receipt: Json, trust: Trust, received: int) -> ReceiptFacts:
    """The facts of a receipt, or of a `service_commit`, that fits its schema."""
    service = receipt["service_receipt"]
    subject = service["subject"]
    commit = Signed.examine(
        service, canonical(subject, is_known_plain=True), instants.parse(subject["committed_at"]), trust
    )
    read = _examine_readback(receipt, trust) if "readback" in receipt else {"read_by": subject["run_id"].lower()}
    held = commit.held_under and read.get("readback", commit).held_under
    return ReceiptFacts(
        effect_id=subject["effect_id"].lower(),
        run_id=subject["run_id"].lower(),
        operation=subject["operation_id"],
        action=subject["action"],
        tenant=subject["tenant_hash"],
        resource=subject["resource_hash"],
        terms=terms_of(subject),
        decision_id=subject["policy_decision_id"].lower(),
        approval_id=subject["approval_id"].lower(),
        subject_digest=service["subject_digest"],
        commit=commit,
        received=received,
        document=None if held else canonical(receipt).decode(),
        **read,
    )


def _examine_readback(receipt: Json, trust: Trust) -> Json:
    subject, readback = receipt["service_receipt"]["subject"], receipt["readback"]
    unbound = [] if _bound(receipt) == _bound(subject) else [n for n in BOUND_FIELDS if receipt[n] != subject[n]]
    if readback["expected_postcondition_digest"] != subject["expected_postcondition_digest"]:
        unbound.append("readback.expected_postcondition_digest")
    message = canonical(readback_subject(receipt, readback), is_known_plain=True)
    return {
        "read_by": readback["run_id"].lower(),
        "readback": Signed.examine(readback["attestation"], message, instants.parse(readback["verified_at"]), trust),
        "request_id": readback["readback_request_id"].lower(),
        "requested_at": instants.parse(readback["requested_at"]),
        "unbound": tuple(unbound),
        "differs": readback["observed_postcondition_digest"] != readback["expected_postcondition_digest"],
        "status": readback["status"],
    }


def readback_subject(effect: Mapping[str, Any], readback: Mapping[str, Any]) -> Json:
    """What a readback's attestation signs. A receipt does not carry it, so it is put together again."""
    return {
        "run_id": readback["run_id"],
        "readback_request_id": readback["readback_request_id"],
        "requested_at": readback["requested_at"],
        "effect_id": effect["effect_id"],
        "operation_id": effect["operation_id"],
        "resource_hash": effect["resource_hash"],
        "source": readback["source"],
        "source_revision": readback["revision"],
        "expected_postcondition_digest": readback["expected_postcondition_digest"],
        "observed_postcondition_digest": readback["observed_postcondition_digest"],
        "verified_at": readback["verified_at"],
    }
