"""Authenticated encryption of stored values, under keys that the agents' secret does not yield."""

import hmac
from collections.abc import Iterable
from contextlib import suppress

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

HEADER = b"tally-2\0"
"""Starts each ciphertext. A legacy one, which release 0.1.0 encrypted under the secret, starts with a random nonce."""


class Cipher:
    """Encrypts under the first of `keys`, and decrypts under any of them.

    Args:
        purpose: Separates the uses of one key.
        legacy_key: Decrypts ciphertext that has no `HEADER`.
    """

    def __init__(self, purpose: str, keys: Iterable[bytes], legacy_key: bytes | None = None) -> None:
        self._boxes = [SecretBox(hmac.digest(key, purpose.encode(), "sha256")) for key in keys]
        self._legacy_boxes = [SecretBox(legacy_key)] if legacy_key else []

    def encrypt(self, plaintext: bytes) -> bytes:
        return HEADER + self._boxes[0].encrypt(plaintext)

    def decrypt(self, ciphertext: bytes) -> bytes | None:
        """Return None if `ciphertext` is damaged or under another key."""
        match = self._find_box(ciphertext)
        return match[1] if match else None

    def replace_plaintext(self, ciphertext: bytes, plaintext: bytes) -> bytes:
        """Encrypt `plaintext` under the key of `ciphertext`, so that whoever stored that can still decrypt it."""
        match = self._find_box(ciphertext)
        assert match
        return HEADER * ciphertext.startswith(HEADER) + match[0].encrypt(plaintext)

    def reencrypt_legacy(self, ciphertext: bytes) -> bytes | None:
        """Return None unless `ciphertext` is under `legacy_key`."""
        plaintext = None if ciphertext.startswith(HEADER) else self.decrypt(ciphertext)
        return None if plaintext is None else self.encrypt(plaintext)

    def _find_box(self, ciphertext: bytes) -> tuple[SecretBox, bytes] | None:
        for box in self._boxes if ciphertext.startswith(HEADER) else self._legacy_boxes:
            with suppress(CryptoError):
                return box, box.decrypt(ciphertext.removeprefix(HEADER))
        return None
