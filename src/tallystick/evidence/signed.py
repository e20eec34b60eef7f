"""A signature reduced to facts, so that any later trust can be applied without the document.

The costly question, whether the bytes verify, is answered once and remembered with the key that
answered it. Whether that key is trusted is asked again at each reading.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from tallystick.contract.findings import Finding, Json
from tallystick.crypto import attestation
from tallystick.crypto.trust import Purpose, Trust


class Signed(Struct, array_like=True, frozen=True):
    key_id: str
    issuer: str
    at: int
    held_under: str | None
    """The fingerprint of the key under which digest and signature held."""

    @classmethod
    def examine(cls, block: Mapping[str, Any], message: bytes, at: int, trust: Trust) -> "Signed":
        key = trust.keys.get(block["key_id"])
        held = key and attestation.holds(block, message, key.public_key)
        return cls(block["key_id"], block["issuer"], at, key.public_key.fingerprint if key and held else None)

    def findings(self, trust: Trust, purpose: Purpose, action: str | None, place: str) -> Iterator[Finding]:
        if objection := trust.objection(self.key_id, purpose, self.at, self.issuer, action):
            yield Finding("key", f"the signing key {objection}", f"{place}.key_id")
        key = trust.keys.get(self.key_id)
        if key and key.public_key.fingerprint != self.held_under:
            yield Finding("signature", "the digest or the signature does not hold", place)

    def arrived_after_retirement(self, trust: Trust, received: int) -> bool:
        """A retired key still vouches for its own time, but whoever steals it can backdate."""
        key = trust.keys.get(self.key_id)
        return key is not None and key.not_after is not None and self.at <= key.not_after < received

    def is_self_attested(self, trust: Trust) -> bool:
        return has_self_attested_key([self.key_id], trust)

    def signer(self, trust: Trust) -> str:
        """Who signed, in words. Only for a key that is trusted."""
        key = trust.keys[self.key_id]
        return f"{key.owner} (key {key.public_key.fingerprint})"


def get_signing_key_ids(records: Iterable[Json]) -> Iterator[str]:
    """Yield the key id of each attestation in `records`, which must fit their schemas."""
    for record in records:
        readback = record.get("readback", {})
        blocks = record.get("attestation"), record.get("service_receipt"), readback.get("attestation")
        yield from (block["key_id"] for block in blocks if block)


def has_self_attested_key(key_ids: Iterable[str], trust: Trust) -> bool:
    """Return whether `trust` marks one of `key_ids` as a key that the agent holds."""
    return any(key_id in trust.keys and trust.keys[key_id].self_attested for key_id in key_ids)
