"""The secret that agents, services and the log share. It gives the pseudonyms, and the keys marked self-attested."""

import hmac
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from tallystick.contract.findings import TallystickError
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import Purpose

KeyScheme = Literal["keyed", "portable"]
"""How an idempotency key is derived: from the operation id, and so from the secret, or from raw identifiers alone."""

RELEASED_KEY_SCHEMES: tuple[KeyScheme, ...] = ("keyed", "portable")
GENERATED_KEY_SCHEMES: tuple[KeyScheme, ...] = ("portable",)
_PASSPHRASE_KEY_SCHEMES: tuple[KeyScheme, ...] = ("portable", "keyed")  # Release 0.1.0 may have used the passphrase.
_PREFIXES = {
    RELEASED_KEY_SCHEMES: "tallystick-secret-1.",
    GENERATED_KEY_SCHEMES: "tallystick-secret-2.",
    _PASSPHRASE_KEY_SCHEMES: "tallystick-secret-3.",
}
_SHORTEST = 16


@dataclass(frozen=True, repr=False)
class Secret:
    pseudonym_secret: bytes
    operation_key: bytes
    earlier: tuple[bytes, ...] = ()
    """The pseudonym secrets that it has replaced, oldest first."""
    key_schemes: tuple[KeyScheme, ...] = field(default=RELEASED_KEY_SCHEMES, compare=False)
    """A new operation is sent under the first scheme, after the target was observed under all of them."""

    @classmethod
    def from_text(cls, text: str) -> "Secret":
        """What `to_text` gave, or any other long random string."""
        key_schemes = next((schemes for schemes, prefix in _PREFIXES.items() if text.startswith(prefix)), None)
        if key_schemes is None:
            if len(text) < _SHORTEST:
                raise TallystickError(f"the secret must be at least {_SHORTEST} random characters")
            material = text.encode(errors="surrogateescape")
            return cls(material, hmac.digest(material, b"operation key", "sha256"), (), _PASSPHRASE_KEY_SCHEMES)
        try:
            *earlier, pseudonym_secret, operation_key = map(bytes.fromhex, text.split(".")[1:])
        except ValueError:
            pseudonym_secret = operation_key = b""
        if len(operation_key) != 32:
            raise TallystickError("the secret is cut short or damaged; `tallystick keys secret` prints it")
        return cls(pseudonym_secret, operation_key, tuple(earlier), key_schemes)

    def to_text(self) -> str:
        parts = (*self.earlier, self.pseudonym_secret, self.operation_key)
        return _PREFIXES[self.key_schemes] + ".".join(part.hex() for part in parts)

    def followed_by(self, pseudonym_secret: bytes) -> "Secret":
        return replace(self, pseudonym_secret=pseudonym_secret, earlier=(*self.earlier, self.pseudonym_secret))

    @property
    def versions(self) -> list["Secret"]:
        """This one, and then each earlier one."""
        return [self, *self._before]

    @cached_property
    def _before(self) -> list["Secret"]:
        if not self.earlier:
            return []
        return replace(self, pseudonym_secret=self.earlier[-1], earlier=self.earlier[:-1]).versions

    def is_shown_by(self, proof: str) -> bool:
        """An earlier version will do, so that a sender which has yet to be given this one loses no records."""
        return any(hmac.compare_digest(proof.encode(), each.proof.encode()) for each in self.versions)

    @cached_property
    def pseudonyms(self) -> Pseudonyms:
        return Pseudonyms(self.pseudonym_secret, self.operation_key, self.earlier)

    @cached_property
    def proof(self) -> str:
        """Shows a collector that the sender has this secret, and gives nothing of it away."""
        return hmac.digest(
            self.operation_key, b"".join((b"proof ", *self.earlier, self.pseudonym_secret)), "sha256"
        ).hex()

    def own_key(self, purpose: Purpose) -> PrivateKey:
        """Each version has its own, which the holder of an earlier one cannot derive."""
        use = f"key {purpose} {self.pseudonym_secret.hex()}" if self.earlier else f"key {purpose}"
        return PrivateKey("ed25519", self.pseudonyms.derived_key(use))
