"""A chunk: consecutive leaves of one run that arrived together, packed as one row."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import msgspec
import zstandard

from tallystick.contract.findings import Invalid
from tallystick.crypto.leaf import FINGERPRINT_BYTES, SALT_BYTES, Entry
from tallystick.log.dictionary import Dictionary
from tallystick.log.names import Names

CHUNK_RECORDS = 128

UNREADABLE = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError),
    *(Invalid, struct.error, zstandard.ZstdError, msgspec.DecodeError),
)
"""What reading bytes that were tampered with can raise."""

# A type is stored as its place here, so this list is part of the format. Codes from 128 are own types.
_TYPES = (
    "agent.state.transition",
    "effect_receipt",
    "agent.run",
    "agent.context.build",
    "gen_ai.inference",
    "agent.tool.call",
    "agent.policy.decision",
    "agent.external.effect",
    "agent.postcondition.readback",
    "agent.human.interaction",
    "agent.verification",
    "tallystick.charter",
    "tallystick.trust",
    "tallystick.bundle",
    "service_decision",
    "service_commit",
    "approval",
    "otel.span",
    "tallystick.erasure",
    "tallystick.incident",
    "tallystick.hold",
    "tallystick.epoch",
    "operator_override",
)
_CODES = {name: code for code, name in enumerate(_TYPES)}
ERASURE_HEAD = bytes([_CODES["tallystick.erasure"]])
INCIDENT_HEAD = bytes([_CODES["tallystick.incident"]])
"""How the heads of such a record's chunk begin. It has that chunk to itself."""
_FIRST_OWN = 128
_HEAD = struct.Struct(f"BB{FINGERPRINT_BYTES}s")
_FEW = 4  # In a longer chunk, compression finds the repeated names for less than it costs to mark them.


class Chunk(msgspec.Struct, gc=False):
    """Each part of the records is in one column with its salts, so that it can be erased on its own."""

    received_ms: int
    hashes: bytes
    heads: bytes
    own_types: str
    body: bytes
    confidential: bytes

    @classmethod
    def pack(cls, entries: Sequence[Entry], names: Names, dictionary: Dictionary) -> "Chunk":
        own: list[str] = []
        hashes, heads, body_salts, bodies, salts, parts = b"", b"", b"", [], b"", []
        for entry in entries:
            if (code := _CODES.get(entry.type)) is None:
                own += () if entry.type in own else (entry.type,)
                code = _FIRST_OWN + own.index(entry.type)
            hashes += entry.hash()
            heads += _HEAD.pack(code, entry.retention, entry.fingerprint)
            body_salts += entry.body_salt
            bodies.append(entry.body)
            salts += entry.confidential_salt
            parts.append(entry.confidential)
        body = b"\n".join(bodies)  # Canonical JSON has no raw newline.
        if len(entries) <= _FEW:
            body = names.shorten(body, confidential=False)
        confidential = b"\n".join(parts)
        pack = _packed_again if len(confidential) < 400 else _packed
        columns = body_salts + dictionary.pack(body), salts + pack(confidential, names, dictionary)
        return cls(entries[0].received_ms, hashes, heads, " ".join(own), *columns)

    def unpack(self, run: bytes, names: Names, dictionary: Dictionary) -> list[Entry]:
        """Raises one of `UNREADABLE` if the columns do not fit together. The hashes are not checked here."""
        own, salts = self.own_types.split(" ") if self.own_types else [], len(self.hashes) // 32 * SALT_BYTES
        columns = (
            _HEAD.iter_unpack(self.heads),
            cut(self.body[:salts], SALT_BYTES),
            names.restore(dictionary.unpack(self.body[salts:]), confidential=False).split(b"\n"),
            cut(self.confidential[:salts], SALT_BYTES),
            confidential_text(self.confidential, len(self.hashes) // 32, names, dictionary).split(b"\n"),
        )
        entries = [
            Entry(
                _TYPES[code] if code < _FIRST_OWN else own[code - _FIRST_OWN],
                retention,
                self.received_ms,
                run,
                fingerprint,
                body_salt,
                body,
                salt,
                part,
            )
            for (code, retention, fingerprint), body_salt, body, salt, part in zip(*columns, strict=True)
        ]
        if own and own != list(dict.fromkeys(entry.type for entry in entries if entry.type not in _CODES)):
            raise ValueError("names a type that it does not hold")
        return entries

    @staticmethod
    def retention_of(heads: bytes) -> int:
        """The highest class among its records, without unpacking them."""
        return max(heads[1 :: _HEAD.size])

    def fingerprints(self) -> list[bytes]:
        return [fingerprint for _, _, fingerprint in _HEAD.iter_unpack(self.heads)]


def confidential_text(column: bytes, records: int, names: Names, dictionary: Dictionary) -> bytes:
    """A line for each record."""
    return names.restore(dictionary.unpack(column[records * SALT_BYTES :]), confidential=True)


def _packed(confidential: bytes, names: Names, dictionary: Dictionary) -> bytes:
    return dictionary.pack(names.shorten(confidential, confidential=True))


_packed_again = lru_cache(maxsize=512)(_packed)  # One record's confidential part is usually that of the run's last.


def cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
