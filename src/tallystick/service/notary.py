"""Builds and signs what a party vouches for."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tallystick.contract import instants
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.statements import APPROVED_TERMS
from tallystick.crypto.attestation import attest, holds, own_subject
from tallystick.crypto.keys import Signer
from tallystick.evidence.receipt import readback_subject


@dataclass(frozen=True)
class Notary:
    signer: Signer
    issuer: str
    former: Signer | None = None
    """The key before a rotation, whose decisions may still be on their way back."""

    def __post_init__(self) -> None:
        """Whatever would make a signed record malformed is found now, and not after a commit."""
        if self.signer.public_key.algorithm != "ed25519":
            raise TallystickError("the telemetry contract admits only Ed25519 keys for receipts and approvals")
        if not all(
            re.fullmatch(r"[A-Za-z0-9][\w.:@/-]{0,127}", s, re.ASCII) for s in (self.issuer, self.signer.key_id)
        ):
            raise TallystickError("an issuer and a key id are up to 128 letters, digits and ._:@/-")

    def signed(self, record: Json) -> Json:
        return record | {"attestation": attest(record, self.signer, self.issuer)}

    def has_signed(self, record: Json) -> bool:
        block = record["attestation"]
        signers = (each for each in (self.signer, self.former) if each and each.key_id == block["key_id"])
        return any(holds(block, own_subject(record), each.public_key) for each in signers)

    def statement(self, record_type: str, terms: Mapping[str, str], policy_revision: str, **fields: Any) -> Json:
        stated = {name: terms[name] for name in (*APPROVED_TERMS, "run_id")}
        common = {"schema_version": "1.0.0", "record_type": record_type, "policy_revision": policy_revision}
        return self.signed(common | stated | {"occurred_at": instants.to_text(time.time_ns())} | fields)

    def service_receipt(self, subject: Json) -> Json:
        dated = subject | {"receipt_id": str(uuid.uuid4()), "committed_at": instants.to_text(time.time_ns())}
        return {**attest(dated, self.signer, self.issuer), "subject": dated}

    def readback(self, subject: Json, asked: Json, revision: str, observed: str) -> Json:
        # Clocks differ and step back, and the contract wants these three in order.
        earliest = max(instants.parse(asked["requested_at"]), instants.parse(subject["committed_at"]))
        readback = asked | {
            "status": "matched" if observed == subject["expected_postcondition_digest"] else "mismatched",
            "source": self.issuer,
            "revision": revision,
            "verified_at": instants.to_text(max(time.time_ns(), earliest + instants.MILLISECOND - 1)),
            "verifier": self.issuer,
            "expected_postcondition_digest": subject["expected_postcondition_digest"],
            "observed_postcondition_digest": observed,
        }
        return readback | {"attestation": attest(readback_subject(subject, readback), self.signer, self.issuer)}
