"""A service's signed decision, a signed approval, or a signed operator override."""

from collections.abc import Mapping
from hashlib import sha256
from operator import itemgetter
from typing import Any

from msgspec import Struct

from tallystick.contract import instants, jsontext
from tallystick.contract.findings import Finding, Json
from tallystick.crypto.attestation import own_subject
from tallystick.crypto.canonical import canonical
from tallystick.crypto.trust import Trust
from tallystick.evidence.signed import Signed

_terms = itemgetter("operation_id", "action", "tenant_hash", "resource_hash", "proposal_digest")


class OverrideFacts(Struct, array_like=True, frozen=True):
    """The members that only an `operator_override` has. An erasure blanks `operator` and `reason_code`."""

    run_id: str
    intent_id: str
    operation: str
    operator: str
    reason_code: str


class StatementFacts(Struct, array_like=True, frozen=True):
    is_approval: bool
    id: str
    assents: bool
    automatic: bool
    action: str
    tenant: str
    resource: str
    terms: str
    signed: Signed
    document: str | None
    """The record itself while its signature has not held, since its key may be trusted later."""
    override: OverrideFacts | None = None

    def under(self, trust: Trust) -> "StatementFacts":
        return self if self.document is None else examine(jsontext.parse(self.document.encode()), trust)

    @property
    def place(self) -> str:
        return f"{'override' if self.override else 'approval' if self.is_approval else 'decision'} {self.id}"


def terms_of(record: Mapping[str, Any]) -> str:
    """One short value for what an effect is to do, by which intent, approval and receipt are held together."""
    return sha256(" ".join(_terms(record)).encode()).hexdigest()[:32]


def examine(record: Json, trust: Trust) -> StatementFacts:
    """The facts of a record that fits its schema."""
    at = instants.parse(record["occurred_at"])
    signed = Signed.examine(record["attestation"], own_subject(record), at, trust)
    override = _extract_override(record) if "override_id" in record else None
    return StatementFacts(
        is_approval="approval_id" in record,
        id=(record.get("approval_id") or record.get("override_id") or record["decision_id"]).lower(),
        assents=record.get("decision") in ("allow", "approved"),
        automatic=record.get("automatic", False),
        action=record["action"],
        tenant=record["tenant_hash"],
        resource=record["resource_hash"],
        terms="" if override else terms_of(record),
        signed=signed,
        document=None if signed.held_under else canonical(record).decode(),
        override=override,
    )


def _extract_override(record: Json) -> OverrideFacts:
    run_id, intent_id = record["run_id"].lower(), record["intent_id"].lower()
    return OverrideFacts(run_id, intent_id, record["operation_id"], record["operator_hash"], record["reason_code"])


def check(facts: StatementFacts, trust: Trust) -> list[Finding]:
    by_a_person = facts.is_approval and not facts.automatic
    return list(facts.signed.findings(trust, "approve" if by_a_person else "commit", facts.action, "$.attestation"))
