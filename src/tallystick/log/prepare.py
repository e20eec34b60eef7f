"""The part of ingest that needs no lock: validate, split by classification, hash, summarise and pack."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

from msgspec import Struct

from tallystick.contract import catalog, instants, jsontext, limits
from tallystick.contract.catalog import DocumentType
from tallystick.contract.events import WHOLE_RETENTION
from tallystick.contract.findings import ANOTHERS, Finding, Invalid, Json
from tallystick.crypto.canonical import canonical, digest, is_plain
from tallystick.crypto.leaf import FINGERPRINT_BYTES, NO_RUN, RETENTION_CLASSES, SALT_BYTES, Entry
from tallystick.evidence.summary import Summary, run_of
from tallystick.evidence.verify import verify_document
from tallystick.log.chunk import CHUNK_RECORDS, Chunk
from tallystick.log.dictionary import Dictionary, release_text
from tallystick.log.names import Names, as_uuid, from_uuid
from tallystick.log.settings import Settings
from tallystick.log.tenancy import Tenant

_RETENTION: dict[str, int] = {name: code for code, name in enumerate(RETENTION_CLASSES)}
_TOO_LARGE = Finding("limit", f"is a record of more than {limits.in_words(limits.RECORD_BYTES)}")
_PART_OF_A_BUNDLE = Finding("schema", "is a Weaver artifact, which is taken only inside a bundle", rule="type")
_AT_A_TIME = 64  # Each step takes this many records before the next begins, which keeps its code in the CPU's cache.
_LARGE_DOCUMENT_BYTES = 16 * limits.KIB  # These are parsed one at a time.
_RELEASES_KEPT = 256


class Piece(Struct, gc=False):
    """One chunk of a run, and what it adds to the run."""

    run: bytes
    chunk: Chunk
    names: Names
    release: bytes
    """The text of the dictionary that it is packed with."""
    summary: Summary


class Batch(Struct):
    settings: Settings
    pieces: list[Piece] = []
    bundles: list[Entry] = []
    valid: int = 0
    rejected: dict[int, tuple[Finding, ...]] = {}
    """By position among the documents."""
    tenant: Tenant | None = None
    """The only one to whose runs it may add."""
    is_whole: bool = False
    """Whether it is stored all or not at all."""
    barred: int = 0
    """Records that were for another tenant's runs, as the commit found."""


class _Gathering(Struct, gc=False):
    entries: list[Entry]
    summary: Summary
    names: Names
    release: bytes
    release_is_whole: bool
    """Whether a record has listed the release's components."""


def _gathering(run: bytes) -> _Gathering:
    return _Gathering([], Summary(), Names((as_uuid(run).encode(),), ()), b"", False)


class Intake:
    """Prepares records for one log, under one charter and trust."""

    def __init__(self, settings: Settings, key: bytes, base: bytes) -> None:
        self.settings = settings
        self._arguments = (settings, key, base)
        self._fingerprinter = sha256(key)  # Cut short, a keyed prefix cannot be extended.
        self._dictionary = lru_cache(_RELEASES_KEPT)(lambda release: Dictionary(base, release))
        self._releases: dict[str, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return intake_of, self._arguments

    def prepare(self, documents: Sequence[Any], tenant: Tenant | None = None, *, is_whole: bool = False) -> Batch:
        """A document is JSON text, a parsed value, or the finding that stands for text that could not be read.

        With `is_whole`, the first rejection ends the work, and the batch then has nothing to store.
        """
        batch = Batch(self.settings, tenant=tenant, is_whole=is_whole)
        received_ms = time.time_ns() // instants.MILLISECOND
        runs: dict[bytes, _Gathering] = {}
        seen: set[bytes] = set()
        steps: tuple[Callable[[Any, int], Any], ...] = (_parsed, self._validated, self._sealed)
        has_large = any(type(each) is bytes and len(each) > _LARGE_DOCUMENT_BYTES for each in documents)
        group_size = 1 if has_large else _AT_A_TIME
        for start in range(0, len(documents), group_size):
            items: Iterable[tuple[int, Any]] = enumerate(documents[start : start + group_size], start)
            for step in steps:
                passed = []
                for position, item in items:
                    try:
                        passed.append((position, step(item, received_ms)))
                    except Invalid as error:
                        batch.rejected[position] = error.findings
                items = passed
            for position, (entry, record) in items:
                if tenant and not (record and tenant.may_send(record)):
                    batch.rejected[position] = (ANOTHERS,)
                elif entry.type == catalog.FOREIGN_BUNDLE:
                    batch.bundles.append(entry)
                elif entry.fingerprint not in seen:
                    seen.add(entry.fingerprint)
                    gathering = runs.get(entry.run) or runs.setdefault(entry.run, _gathering(entry.run))
                    self._gather(gathering, entry, record)
                    if len(gathering.entries) == CHUNK_RECORDS:
                        batch.pieces.append(self._piece(runs.pop(entry.run)))
            if is_whole and batch.rejected:
                return Batch(self.settings, rejected=batch.rejected)
        batch.pieces += map(self._piece, runs.values())
        batch.valid = len(documents) - len(batch.rejected)
        return batch

    def only(self, piece: Piece, fingerprints: set[bytes]) -> Piece:
        """The piece with just these of its records, since the log already has the others."""
        entries = piece.chunk.unpack(piece.run, piece.names, self._dictionary(piece.release))
        gathering = _gathering(piece.run)
        for entry in entries:
            if entry.fingerprint in fingerprints:
                self._gather(gathering, entry, entry.record())
        return self._piece(gathering)

    def reassign_run(self, piece: Piece, tenant: Tenant | None, *, only_trace: bool) -> Piece | None:
        """Return the piece under an alternate run id, or None if a record's run id cannot be changed.

        That of a signed record cannot. With `only_trace`, only that of a span whose run id derives from its trace can.
        The alternate id is stable for each `tenant`, and no sender can predict it: it needs the fingerprint key.
        """
        fingerprinter = self._fingerprinter.copy()
        fingerprinter.update(b"alternate run id" + piece.run + (tenant.as_owner if tenant else b""))
        run = fingerprinter.digest()[: len(piece.run)]
        gathering = _gathering(run)
        for entry in piece.chunk.unpack(piece.run, piece.names, self._dictionary(piece.release)):
            record: Json = entry.record() | {"run_id": as_uuid(run)}
            is_from_trace = entry.type == catalog.SPAN.name and "joined" not in record
            if entry.is_signed or "attestation" in record or (only_trace and not is_from_trace):
                return None
            if "agent.run.id" in record.get("telemetry", ()):
                record["telemetry"]["agent.run.id"] = record["run_id"]
            self._gather(gathering, *self._sealed(self._validated(record, entry.received_ms), entry.received_ms))
        return self._piece(gathering)

    def renamed(self, piece: Piece, names: Names) -> Chunk:
        """The piece's chunk for a run that already has other names."""
        dictionary = self._dictionary(piece.release)
        return Chunk.pack(piece.chunk.unpack(piece.run, piece.names, dictionary), names, dictionary)

    def own_entry(self, kind: str, body: Json, confidential: Json, identity: bytes, received_ms: int) -> Entry:
        """One of the log's own records. Two with the same `identity` are one."""
        parts = canonical(body), canonical(confidential)
        return self._entry(kind, WHOLE_RETENTION, received_ms, NO_RUN, identity, *parts)

    def _validated(self, record: Any, _: int) -> tuple[DocumentType, Json]:
        kind = self.settings.charter.catalog.identify(record)
        kind.schema.require(record)
        if kind in catalog.ARTIFACTS:
            raise Invalid(_PART_OF_A_BUNDLE)
        return kind, record

    def _sealed(self, valid: tuple[DocumentType, Json], received_ms: int) -> tuple[Entry, Json]:
        kind, record = valid
        if kind is catalog.BUNDLE:
            return self._foreign_bundle(record, received_ms), {}
        parts, plain = kind.split(record), is_plain(kind.numbers(record))
        body, confidential = canonical(parts[0], is_known_plain=plain), canonical(parts[1], is_known_plain=plain)
        if len(body) + len(confidential) > limits.RECORD_BYTES:
            raise Invalid(_TOO_LARGE)
        run = from_uuid(run_of(kind.name, record))
        retention = record.get("retention_class", WHOLE_RETENTION)
        # A span that is sent again is the same span, though prices or pseudonyms have changed since.
        identity = body if kind is catalog.SPAN else body + confidential
        return self._entry(kind.name, retention, received_ms, run, identity, body, confidential), record

    def _foreign_bundle(self, bundle: Json, received_ms: int) -> Entry:
        """A bundle is full of free text, so unless the charter opts in, only its digest and verdict are kept."""
        text = canonical(bundle)
        verdict = verify_document(bundle, self.settings.trust, received_ms * instants.MILLISECOND)
        checks = sorted({finding.check for finding in verdict.findings})
        body = {"digest": digest(text), "intact": verdict.intact, "ok": verdict.ok, "checks": checks}
        kept = {"document": text.decode()} if self.settings.charter.keep_foreign_bundles else {}
        return self.own_entry(catalog.FOREIGN_BUNDLE, body, kept, text + (b"kept" if kept else b""), received_ms)

    def _entry(
        self, kind: str, retention: str, received_ms: int, run: bytes, identity: bytes, body: bytes, part: bytes
    ) -> Entry:
        fingerprinter = self._fingerprinter.copy()
        fingerprinter.update(identity)
        fingerprint, salts = fingerprinter.digest()[:FINGERPRINT_BYTES], os.urandom(2 * SALT_BYTES)
        body_salt, salt = salts[:SALT_BYTES], salts[SALT_BYTES:]
        return Entry(kind, _RETENTION[retention], received_ms, run, fingerprint, body_salt, body, salt, part)

    def _gather(self, gathering: _Gathering, entry: Entry, record: Json) -> None:
        """Takes all that is needed from the record, so that it need not be kept."""
        gathering.entries.append(entry)
        gathering.summary.add(entry.type, record, self.settings.trust, entry.received_ms * instants.MILLISECOND)
        signed = entry.is_signed
        if len(gathering.names.open) < 2 or len(gathering.names.confidential) < 2:
            gathering.names = gathering.names.filled_from(record, signed=signed)
        if not gathering.release_is_whole and not signed and entry.type != catalog.SPAN.name:
            release = record["release_digest"]
            if release not in self._releases and "component_versions" in record:
                if len(self._releases) >= _RELEASES_KEPT:
                    self._releases.clear()
                self._releases[release] = release_text(record, gathering.names)
            whole = self._releases.get(release)
            gathering.release, gathering.release_is_whole = whole or release.encode(), bool(whole)

    def _piece(self, gathering: _Gathering) -> Piece:
        entries, names, release = gathering.entries, gathering.names, gathering.release
        chunk = Chunk.pack(entries, names, self._dictionary(release))
        return Piece(entries[0].run, chunk, names, release, gathering.summary)


@lru_cache(maxsize=4)
def intake_of(settings: Settings, key: bytes, base: bytes) -> Intake:
    """The same object for each batch that a worker is sent."""
    return Intake(settings, key, base)


def _parsed(document: Any, _: int) -> Any:
    if isinstance(document, Finding):
        raise Invalid(document)
    return jsontext.parse_document(document) if isinstance(document, bytes) else document
