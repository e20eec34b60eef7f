"""Adds prepared records to the tables. It runs inside a write transaction, and is dropped if that fails."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import astuple

from tallystick.contract.findings import Damaged
from tallystick.crypto.leaf import Entry
from tallystick.crypto.merkle import Frontier
from tallystick.evidence.effects import mentions
from tallystick.evidence.summary import Summary
from tallystick.log.chunk import Chunk, cut
from tallystick.log.database import Database
from tallystick.log.names import NO_NAMES
from tallystick.log.prepare import Batch, Intake, Piece
from tallystick.log.settings import BUNDLES, CHARTERS, TRUSTS
from tallystick.log.store import (
    ADD_MENTION,
    BASE_DICTIONARY,
    CHUNK_COLUMNS,
    PART_COLUMNS,
    RUN_COLUMNS,
    Run,
    Store,
    Unreadable,
    leaves,
    may_wait,
    mention,
)
from tallystick.log.tenancy import ADD_OWNER, Tenant, encode_owner
from tallystick.log.tree import STORED_FROM, Tree, node_id

# A run's summary is kept in parts that merge. Only the last is rewritten, and only while it is small,
# so that an append costs the same however long the run has become.
_SUMMARY_PART_BYTES = 600
_RUNS_KEPT = 1024
_FINGERPRINTS_KEPT = 64
_FOLLOWED_LEAVES = 4096  # Past this many of others' leaves, a proof is quicker than hashing them all.

_ADD_CHUNK = f"INSERT INTO chunks (run, {CHUNK_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_ADD_FINGERPRINT = "INSERT INTO fingerprints (run, fingerprint) VALUES (?, ?)"
_ADD_NODE = "INSERT INTO nodes (id, hash) VALUES (?, ?)"
_PUT_RUN = """INSERT INTO runs (id, run_id, started_us, names, confidential_names) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE
    SET started_us = excluded.started_us, names = excluded.names, confidential_names = excluded.confidential_names"""
_PUT_PART = f"""INSERT INTO summaries (id, run, {PART_COLUMNS}) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET last_chunk = excluded.last_chunk, dictionary = excluded.dictionary, facts = excluded.facts"""
_HELD = "SELECT run, fingerprint FROM fingerprints WHERE run = ? AND fingerprint = ?"
_STORED = f"""SELECT {RUN_COLUMNS}, (SELECT tenant FROM owners WHERE run = runs.id),
        summaries.id, (SELECT max(leaf) FROM chunks WHERE run = runs.id), {PART_COLUMNS}
    FROM runs LEFT JOIN summaries ON summaries.id = (SELECT max(id) FROM summaries WHERE run = runs.id)
    WHERE run_id IN ({{}})"""


@dataclass(slots=True)
class _Recent:
    run: Run
    part_id: int | None = None
    """The row of the last part of its summary."""
    part: Summary = field(default_factory=Summary)
    part_is_full: bool = False
    waiting: list[Summary] | None = None
    """What is not in that part yet. None until this writer has written the part itself."""
    waiting_records: int = 0
    fingerprints: set[bytes] | None = None
    """All that it has, while it is short and no other writer has added to it. Otherwise the log is asked."""
    tenants: set[str] | None = None
    """Those that its records name, once a sender who is bound to one has made that matter."""
    owner: bytes | None = None
    """The tenant of the sender who began the run, if that sender was bound to one."""


class Appender:
    """It asks what it needs for all the records together, and writes their rows together, since a server is far."""

    def __init__(self, database: Database) -> None:
        self.store = Store(database)
        self._database = database
        self._recent: dict[bytes, _Recent] = {}
        self._last_ids: dict[str, int] = {}
        self._rows: defaultdict[str, list[Sequence[Any]]] = defaultdict(list)
        self._replaced: defaultdict[str, dict[int, Sequence[Any]]] = defaultdict(dict)
        self.head: Frontier = Tree(database, self.store.size()).frontier()

    def catch_up(self) -> bool:
        """Takes in what other writers have added, and says whether the charter or the trust may have changed."""
        size = self.store.size()
        if size == self.head.size:
            return False
        if size < self.head.size:
            raise Damaged("the log has shrunk while it was open")
        self._last_ids.clear()
        if size - self.head.size > _FOLLOWED_LEAVES:
            tree = Tree(self._database, size)
            head = tree.frontier()
            tree.require_extends(head.root, self.head.root, self.head.size)
            self.head, self._recent = head, {}
            return True
        added = list(
            self._database.rows("SELECT run, hashes FROM chunks WHERE leaf >= ? ORDER BY leaf", self.head.size)
        )
        hashes = cut(b"".join(hashes for _, hashes in added), 32)
        if len(hashes) != size - self.head.size:
            raise Unreadable(leaves(self.head.size, size), "some are missing")
        self.head.extend(hashes)
        changed = {number for number, _ in added}  # An erasure, too, adds a record to its run.
        self._recent = {run: recent for run, recent in self._recent.items() if recent.run.id not in changed}
        return not changed.isdisjoint((CHARTERS, TRUSTS))

    def add(self, batches: Sequence[Batch], intake: Intake) -> list[int]:
        """How many of each batch's records were new."""
        held = self._look_up([piece for batch in batches for piece in batch.pieces])
        counts = [self._add_batch(batch, intake, held) for batch in batches]
        self._write()
        while len(self._recent) > _RUNS_KEPT:
            del self._recent[next(iter(self._recent))]
        return counts

    def add_own(self, stream: int, entry: Entry) -> None:
        self._write()
        if not self._database.row(_HELD, stream, entry.fingerprint):
            self._rows[_ADD_FINGERPRINT].append((stream, entry.fingerprint))
            self._add_chunk(
                stream, BASE_DICTIONARY, Chunk.pack([entry], NO_NAMES, self.store.dictionary(BASE_DICTIONARY))
            )
            self._write()

    def replace_summary(self, run: Run, last_chunk: int, summary: Summary) -> None:
        """And the index of mentions, for a run whose rows have been rewritten."""
        self._recent.pop(run.run, None)
        for table in ("summaries", "mentions"):
            self._database.execute(f"DELETE FROM {table} WHERE run = ?", run.id)
        self._mention(run, summary)
        self._put_part(self._new_id("summaries"), run, last_chunk, BASE_DICTIONARY, summary)
        self._write()

    def _look_up(self, pieces: list[Piece]) -> set[tuple[int, bytes]]:
        """Loads those of the runs that the log has, and returns those of the fingerprints, each with its run."""
        if unknown := {piece.run for piece in pieces if piece.run not in self._recent}:
            for row in list(self._database.rows_in(_STORED, unknown)):
                run, (owner, number, last_chunk, *part) = Run.from_row(row), row[5:]
                summary = self.store.whole_summary(run, [part], last_chunk)
                is_full = part[0] == last_chunk and len(part[2]) >= _SUMMARY_PART_BYTES
                self._recent[run.run] = _Recent(run, number, summary, is_full, owner=owner)
        asked = []
        for piece in pieces:
            recent = self._recent.get(piece.run)
            if recent and (recent.fingerprints is None or len(recent.fingerprints) > _FINGERPRINTS_KEPT):
                recent.fingerprints = None
                asked += [(recent.run.id, each) for each in piece.chunk.fingerprints()]
        return set(self._database.rows_for(_HELD, asked)) if asked else set()

    def _add_batch(self, batch: Batch, intake: Intake, held: set[tuple[int, bytes]]) -> int:
        before, tenant = self.head.size, batch.tenant
        pieces = [self._avoid_collision(piece, tenant, intake, held) for piece in batch.pieces]
        if tenant:
            pieces = [piece for piece in pieces if self._is_open_to(tenant, piece.run)]
            batch.barred = sum(piece.summary.records for piece in batch.pieces) - sum(p.summary.records for p in pieces)
            if batch.barred and batch.is_whole:
                return 0
        for piece in pieces:
            self._add_piece(piece, intake, tenant, held)
        for entry in batch.bundles:
            self.add_own(BUNDLES, entry)
        return self.head.size - before

    def _avoid_collision(
        self, piece: Piece, tenant: Tenant | None, intake: Intake, held: set[tuple[int, bytes]]
    ) -> Piece:
        """Return `piece`, under an alternate run id if its own is another tenant's and can be changed.

        Only a trace is moved away from a stored run. Any other record names that run on purpose, and is refused.
        """
        recent = self._recent.get(piece.run)
        if recent and not piece.summary.spans:
            return piece
        if tenant:
            has_collision = not self._is_open_to(tenant, piece.run)
        elif recent and recent.owner:
            has_collision = set(map(encode_owner, piece.summary.named_tenants())) != {recent.owner}
        else:
            return piece
        if not (has_collision and (reassigned := intake.reassign_run(piece, tenant, only_trace=bool(recent)))):
            return piece
        self._write()
        held.update(self._look_up([reassigned]))
        return reassigned

    def _is_open_to(self, tenant: Tenant, run_id: bytes) -> bool:
        if not (recent := self._recent.get(run_id)):
            return tenant.may_use_run_id(run_id)
        if recent.tenants is None:
            self._write()
            recent.tenants = self.store.summaries([recent.run.id])[recent.run.run_id][1].named_tenants()
        return tenant.may_add_to(recent.tenants, recent.owner)

    def _add_piece(self, piece: Piece, intake: Intake, tenant: Tenant | None, held: set[tuple[int, bytes]]) -> None:
        recent = self._recent.pop(piece.run, None) or self._begun(piece, tenant)
        self._recent[piece.run], number = recent, recent.run.id
        own = recent.fingerprints or ()
        new = [key for each in piece.chunk.fingerprints() if each not in own and (key := (number, each)) not in held]
        if not new:
            return
        if recent.fingerprints is None:
            held.update(new)
        else:
            recent.fingerprints.update([fingerprint for _, fingerprint in new])
        self._rows[_ADD_FINGERPRINT] += new
        if len(new) < piece.summary.records:
            piece = intake.only(piece, {fingerprint for _, fingerprint in new})
        recent.run = self._updated(recent.run, piece)
        if recent.tenants is not None:
            recent.tenants |= piece.summary.named_tenants()
        run, dictionary = recent.run, self.store.dictionary_id(piece.release)
        chunk = piece.chunk if run.names.begins_with(piece.names) else intake.renamed(piece, run.names)
        self._mention(run, piece.summary)
        self._fold(recent, self.head.size, dictionary, piece.summary)
        self._add_chunk(number, dictionary, chunk)

    def _begun(self, piece: Piece, tenant: Tenant | None) -> _Recent:
        run = self._put_run(Run(self._new_id("runs"), piece.run, piece.summary.started // 1000, piece.names))
        if not tenant:
            return _Recent(run, fingerprints=set())
        self._rows[ADD_OWNER].append((run.id, tenant.as_owner))
        return _Recent(run, fingerprints=set(), tenants=set(), owner=tenant.as_owner)

    def _updated(self, run: Run, piece: Piece) -> Run:
        # As `Summary.started` has it: a run's own events outrank signed documents. Only they give it a second name.
        starts = (
            (len(run.names.open) < 2, run.started_us),
            (not piece.summary.has_events, piece.summary.started // 1000),
        )
        started_us = min(starts)[1]
        names = run.names if run.names == piece.names else run.names.extended(piece.names)
        if started_us == run.started_us and names == run.names:
            return run
        return self._put_run(Run(run.id, run.run, started_us, names))

    def _put_run(self, run: Run) -> Run:
        self._replaced[_PUT_RUN][run.id] = run.id, run.run, run.started_us, *run.names.columns()
        return run

    def _put_part(self, number: int, run: Run, last_chunk: int, dictionary: int, part: Summary) -> bool:
        """Whether it is full."""
        facts = self.store.pack_summary(run, dictionary, part)
        self._replaced[_PUT_PART][number] = number, run.id, last_chunk, dictionary, facts
        return len(facts) >= _SUMMARY_PART_BYTES

    def _mention(self, run: Run, summary: Summary) -> None:
        if names := mentions(summary):
            self._rows[ADD_MENTION] += [(mention(name), run.id) for name in names]

    def _add_chunk(self, run: int, dictionary: int, chunk: Chunk) -> None:
        self._rows[_ADD_CHUNK].append((run, self.head.size, dictionary, *astuple(chunk)))
        if nodes := self.head.extend(cut(chunk.hashes, 32), STORED_FROM):
            self._rows[_ADD_NODE] += [(node_id(level, index), node) for level, index, node in nodes]

    def _new_id(self, table: str) -> int:
        last = self._last_ids.get(table) or self._database.row(f"SELECT max(id) FROM {table}")[0] or 0
        self._last_ids[table] = number = int(last) + 1
        return number

    def _write(self) -> None:
        for statement, rows in self._replaced.items():
            self._rows[statement] += rows.values()
        self._database.insert(self._rows)
        self._rows.clear()
        self._replaced.clear()

    def _fold(self, recent: _Recent, leaf: int, dictionary: int, added: Summary) -> None:
        if recent.waiting is not None:
            recent.waiting.append(added)
            recent.waiting_records += added.records
            if may_wait(added, recent.waiting_records) and not recent.part.endings:
                return
            added, *later = recent.waiting
            for each in later:
                added.merge(each)
        if recent.part_id is None or recent.part_is_full:
            recent.part_id, recent.part = self._new_id("summaries"), added
        else:
            recent.part.merge(added)
        recent.part_is_full = self._put_part(recent.part_id, recent.run, leaf, dictionary, recent.part)
        recent.waiting, recent.waiting_records = [], 0
