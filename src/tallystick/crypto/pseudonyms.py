"""Keyed pseudonyms that can be opened one at a time.

    m = canonical JSON of {"kind", "tenant" (if any), "value"}
    salt = HMAC-SHA256(secret, m)
    pseudonym = "sha256:" + hex(SHA-256(salt || m))

Without the secret a value cannot be guessed. One salt proves one value and says nothing of any other.
Each rotation gives the secret a new version, and the earlier ones are kept to look up what they named.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tallystick.contract.findings import TallystickError
from tallystick.crypto.canonical import canonical, digest

# These stay under the first version. A retry holds an earlier run's receipt, which a verifier with no secret must see
# to be its own tenant's; and a charter lists workflows and releases by their hidden names.
_LASTING = ("tenant", "name")


@dataclass(frozen=True)
class Opening:
    """What an auditor needs to confirm the value behind one pseudonym. A plain pseudonym has no salt."""

    kind: str
    value: Any
    tenant: Any = None
    salt: bytes | None = None

    @property
    def text(self) -> str:
        """The value as it is typed: a string as it is, and anything else as its canonical JSON."""
        return self.value if isinstance(self.value, str) else canonical(self.value).decode()

    @property
    def pseudonym(self) -> str:
        if self.salt is None:
            return digest(canonical(self.value))
        # The length is fixed so that no bytes can move between the salt and the message.
        if len(self.salt) != 32:
            raise TallystickError("the salt of an opening is 32 bytes")
        return digest(self.salt + _message(self.kind, self.value, self.tenant))


class Pseudonyms:
    def __init__(self, secret: bytes | None, operation_key: bytes | None = None, earlier: Sequence[bytes] = ()) -> None:
        """A secret of None gives the plain form, SHA-256 of the value, which other implementations use.

        `earlier` are the secret's earlier versions, oldest first.
        """
        if secret is not None and len(secret) < 16:
            raise TallystickError("a pseudonym secret needs at least 16 bytes")
        self._secret, self._operation_key = secret, operation_key or secret
        self._lasting = dict.fromkeys(_LASTING, earlier[0]) if earlier else {}
        self._earlier: list[Pseudonyms] = []
        if earlier:
            self._earlier = Pseudonyms(earlier[-1], operation_key, earlier[:-1]).versions
        self.version = len(earlier) + 1

    @property
    def versions(self) -> list["Pseudonyms"]:
        """This one, and then each earlier one."""
        return [self, *self._earlier]

    def at(self, version: int) -> "Pseudonyms":
        if not 1 <= version <= self.version:
            raise TallystickError(
                f"version {version} of the secret is needed, and this process has version {self.version}; "
                "give it what `tallystick keys secret` prints now"
            )
        return self.versions[self.version - version]

    def opening(self, kind: str, value: Any, *, tenant: Any = None) -> Opening:
        if self._secret is None:
            return Opening(kind, value, tenant)
        secret = self._lasting.get(kind, self._secret)
        return Opening(kind, value, tenant, hmac.digest(secret, _message(kind, value, tenant), "sha256"))

    def of(self, kind: str, value: Any, *, tenant: Any = None) -> str:
        if self._secret is None:
            return Opening(kind, value).pseudonym
        message = _message(kind, value, tenant)
        return digest(hmac.digest(self._lasting.get(kind, self._secret), message, "sha256") + message)

    def operation(self, tenant: str, action: str, key: str) -> str:
        """An effect's operation id. Its own key lets the secret rotate without a retry paying twice."""
        return Pseudonyms(self._operation_key).of("operation", [tenant, action, key])

    def derived_key(self, use: str) -> bytes:
        """A key for something else that must outlast a rotation."""
        if self._operation_key is None:
            raise TallystickError("plain pseudonyms have no secret to derive a key from")
        return hmac.digest(self._operation_key, b"derive " + use.encode(), "sha256")


def _message(kind: str, value: Any, tenant: Any) -> bytes:
    return canonical({"kind": kind, "value": value} | ({} if tenant is None else {"tenant": tenant}))
