"""A verifier's signed word on a run's outcome."""

from msgspec import Struct

from tallystick.contract import instants, jsontext, limits
from tallystick.contract.findings import Finding, Json
from tallystick.crypto.attestation import own_subject
from tallystick.crypto.canonical import canonical
from tallystick.crypto.trust import Trust
from tallystick.evidence.signed import Signed


class VerificationFacts(Struct, array_like=True, frozen=True):
    span: str
    accepted: bool
    tenant: str
    signed: Signed
    received: int
    document: str | None
    """The event itself while its signature has not held, since its key may be trusted later."""

    def under(self, trust: Trust) -> "VerificationFacts":
        if self.document is None:
            return self
        return examine(jsontext.parse(self.document.encode()), trust, self.received)


def examine(event: Json, trust: Trust, received: int) -> VerificationFacts:
    """The facts of a verification event that fits its schema and has an attestation."""
    signed = Signed.examine(event["attestation"], own_subject(event), instants.parse(event["occurred_at"]), trust)
    document = None if signed.held_under else canonical(event).decode()
    accepted = event["verdict"] == "accepted"
    return VerificationFacts(event["span_id"], accepted, event["tenant_hash"], signed, received, document)


def check(facts: VerificationFacts, trust: Trust) -> list[Finding]:
    found = list(facts.signed.findings(trust, "verify", None, "$.attestation"))
    # The latest verification wins, so an acceptance dated ahead would outrank every correction until then.
    if facts.accepted and facts.signed.at > facts.received + limits.CLOCK_SKEW_SECONDS * instants.SECOND:
        found.append(Finding("time", "was in the future when it arrived", "$.occurred_at"))
    return found
