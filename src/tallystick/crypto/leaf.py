"""What the Merkle tree holds for one record. docs/formats.md has the bytes.

A leaf commits to the record's body and to its confidential part separately, each under its own random
salt. Either part can later go, with its salt, and leave a commitment that reveals nothing.
"""

import struct
from hashlib import sha256
from typing import get_args

import jiter
from msgspec import Struct

from tallystick.contract.catalog import join
from tallystick.contract.findings import Json
from tallystick.contract.vocabulary import RetentionClass
from tallystick.crypto.merkle import leaf_hash

SALT_BYTES = 16
FINGERPRINT_BYTES = 12
NO_RUN = bytes(16)
RETENTION_CLASSES: tuple[RetentionClass, ...] = get_args(RetentionClass)

_VERSION = 1
_ERASED = ord("!")
_LEAF = struct.Struct(f">BQB16s{FINGERPRINT_BYTES}s32s32s")


def commitment(salt: bytes, part: bytes) -> bytes:
    return salt + bytes.fromhex(part[1:].decode()) if part[0] == _ERASED else sha256(salt + part).digest()


def _without(salt: bytes, part: bytes) -> tuple[bytes, bytes]:
    """An erased part is its commitment: half where the salt was, and half, after a mark, where the text was."""
    left = commitment(salt, part)
    return left[:SALT_BYTES], b"%c%b" % (_ERASED, left[SALT_BYTES:].hex().encode())


class Entry(Struct, gc=False):
    """A record as the log holds it."""

    type: str
    retention: int
    """An index into `RETENTION_CLASSES`."""
    received_ms: int
    run: bytes
    fingerprint: bytes
    """A keyed hash of the record, by which a repeat is known even after an erasure."""
    body_salt: bytes
    body: bytes
    confidential_salt: bytes
    confidential: bytes

    @property
    def is_signed(self) -> bool:
        """A signed document is confidential whole, so it has an empty body."""
        return self.body == b"{}"

    @property
    def lacks_confidential(self) -> bool:
        return self.confidential[0] == _ERASED

    @property
    def has_confidential(self) -> bool:
        return self.confidential != b"{}" and not self.lacks_confidential

    @property
    def lacks_body(self) -> bool:
        return self.body[0] == _ERASED

    @property
    def is_gone(self) -> bool:
        return self.body[0] == _ERASED or (self.confidential[0] == _ERASED and self.is_signed)

    def erased(self, *, whole: bool) -> "Entry":
        """With the same hash."""
        body = _without(self.body_salt, self.body) if whole and not self.is_signed else (self.body_salt, self.body)
        confidential = _without(self.confidential_salt, self.confidential)
        return Entry(self.type, self.retention, self.received_ms, self.run, self.fingerprint, *body, *confidential)

    def hash(self, body: bytes = b"", confidential: bytes = b"") -> bytes:
        """For a part that is not here, its commitment is given."""
        body = body or commitment(self.body_salt, self.body)
        confidential = confidential or commitment(self.confidential_salt, self.confidential)
        fixed = _LEAF.pack(_VERSION, self.received_ms, self.retention, self.run, self.fingerprint, body, confidential)
        return leaf_hash(fixed + self.type.encode())

    def record(self) -> Json:
        """What is left of one that is not gone. It is canonical, so no key repeats."""
        return join(jiter.from_json(self.body), {} if self.lacks_confidential else jiter.from_json(self.confidential))
