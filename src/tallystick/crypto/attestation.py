"""The signature block of receipts, readbacks and verifications: Ed25519 over a subject's canonical bytes."""

from collections.abc import Mapping
from typing import Any

from tallystick.contract.findings import TallystickError
from tallystick.contract.receipt import Attestation
from tallystick.crypto.canonical import canonical, digest
from tallystick.crypto.encoding import to_base64url
from tallystick.crypto.keys import PublicKey, Signer


def attest(subject: Mapping[str, Any], signer: Signer, issuer: str) -> Attestation:
    if signer.public_key.algorithm != "ed25519":
        raise TallystickError("the telemetry contract admits only Ed25519 keys for attestations")
    message = canonical(subject)
    return {
        "algorithm": "Ed25519",
        "key_id": signer.key_id,
        "issuer": issuer,
        "subject_digest": digest(message),
        "signature": to_base64url(signer.sign(message)),
    }


def own_subject(record: Mapping[str, Any]) -> bytes:
    """What is signed of a record that carries its own `attestation`."""
    return canonical({name: value for name, value in record.items() if name != "attestation"})


def holds(attestation: Mapping[str, Any], message: bytes, key: PublicKey) -> bool:
    return (
        key.algorithm == "ed25519"
        and attestation["subject_digest"] == digest(message)
        and key.verifies_base64url(message, attestation["signature"])
    )
