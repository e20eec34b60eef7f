"""Signing and verifying, with Ed25519 or es256. Either signature is 64 bytes."""

import hashlib
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import nacl.bindings
import nacl.exceptions

from tallystick.crypto.encoding import from_base64url

Algorithm = Literal["ed25519", "es256"]


@dataclass(frozen=True)
class PublicKey:
    """32 raw bytes for Ed25519, an SEC 1 point for es256. Anything else raises `ValueError`."""

    algorithm: Algorithm
    raw: bytes

    def __post_init__(self) -> None:
        if self.algorithm == "es256":
            from tallystick.crypto import es256

            es256.load(self.raw)
        elif len(self.raw) != 32 or not nacl.bindings.crypto_core_ed25519_is_valid_point(self.raw):
            raise ValueError("not an Ed25519 public key")

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.raw).hexdigest()[:32]

    def verifies(self, message: bytes, signature: bytes) -> bool:
        if len(signature) != 64:
            return False
        if self.algorithm == "es256":
            from tallystick.crypto import es256

            return es256.verifies(self.raw, message, signature)
        try:
            nacl.bindings.crypto_sign_open(signature + message, self.raw)
        except nacl.exceptions.BadSignatureError:
            return False
        return True

    def verifies_base64url(self, message: bytes, signature: str) -> bool:
        try:
            raw = from_base64url(signature)
        except ValueError:
            return False
        return self.verifies(message, raw)


class Signer(Protocol):
    """Anything that signs: a key in memory, or one in a KMS."""

    @property
    def key_id(self) -> str: ...

    @property
    def public_key(self) -> PublicKey: ...

    def sign(self, message: bytes) -> bytes: ...


class PrivateKey:
    """A key in memory: a new one, or the one that 32 stored bytes give."""

    def __init__(
        self, algorithm: Algorithm = "ed25519", seed: bytes | None = None, *, key_id: str | None = None
    ) -> None:
        self.seed = secrets.token_bytes(32) if seed is None else seed
        if algorithm == "es256":
            from tallystick.crypto import es256

            public = es256.public_point(self.seed)
        else:
            public, self._expanded = nacl.bindings.crypto_sign_seed_keypair(self.seed)
        self.public_key = PublicKey(algorithm, public)
        self.key_id = key_id or f"{algorithm}-{self.public_key.fingerprint[:16]}"

    def sign(self, message: bytes) -> bytes:
        if self.public_key.algorithm == "es256":
            from tallystick.crypto import es256

            return es256.sign(self.seed, message)
        return nacl.bindings.crypto_sign(message, self._expanded)[:64]
