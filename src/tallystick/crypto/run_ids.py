"""Run ids that commit to a tenant, so that no other tenant can claim one by sending it first.

    id = nonce || HMAC(key, nonce)[:3] || HMAC(key, nonce || tenant pseudonym)[:3]

The nonce is the first 10 bytes of a version 8 UUID. The first MAC marks the id as one of this log's tenant-bound ids,
and the second names the tenant. Both are keyed, because a run id is public and its tenant is confidential. They can be
short, because a sender cannot choose another tenant's id and so has no second guess.
"""

import hmac
import secrets
from dataclasses import dataclass
from typing import Self
from uuid import UUID

from tallystick.crypto.pseudonyms import Pseudonyms

_NONCE_BYTES = 10
_MAC_BYTES = 3
_UUID_VERSION = 8


@dataclass(frozen=True, repr=False)
class RunIdKey:
    key: bytes

    @classmethod
    def from_pseudonyms(cls, pseudonyms: Pseudonyms) -> Self:
        """The key is the same under every version of the secret."""
        return cls(pseudonyms.derived_key("run ids"))

    def generate_id(self, tenant_hash: str) -> str:
        """Return a new run id for the tenant whose pseudonym is `tenant_hash`."""
        nonce = bytearray(secrets.token_bytes(_NONCE_BYTES))
        nonce[6] = _UUID_VERSION << 4 | nonce[6] & 0x0F
        nonce[8] = 0x80 | nonce[8] & 0x3F  # The RFC 9562 variant.
        marker, tag = self._compute_mac(bytes(nonce)), self._compute_mac(bytes(nonce) + tenant_hash.encode())
        return str(UUID(bytes=bytes(nonce) + marker + tag))

    def is_for_other_tenant(self, run_id: bytes, tenant_hash: str) -> bool:
        """Return whether `run_id` commits to a tenant other than `tenant_hash`. An ordinary UUID commits to none."""
        nonce, marker, tag = run_id[:_NONCE_BYTES], run_id[_NONCE_BYTES:-_MAC_BYTES], run_id[-_MAC_BYTES:]
        return (
            nonce[6] >> 4 == _UUID_VERSION
            and marker == self._compute_mac(nonce)
            and tag != self._compute_mac(nonce + tenant_hash.encode())
        )

    def _compute_mac(self, message: bytes) -> bytes:
        return hmac.digest(self.key, message, "sha256")[:_MAC_BYTES]
