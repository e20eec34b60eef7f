"""Rows to values and back. No record is handed out unless it gives the hash stored beside it."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import groupby, islice
from typing import Any

import msgspec
import zstandard

from tallystick.contract.findings import Damaged
from tallystick.crypto.leaf import NO_RUN, Entry
from tallystick.crypto.trust import Trust
from tallystick.evidence.erasure import fold
from tallystick.evidence.sequence import SequenceNumbers
from tallystick.evidence.summary import Summary
from tallystick.home import Home
from tallystick.log.chunk import UNREADABLE, Chunk, cut
from tallystick.log.database import Database, Place, open_database, place_of
from tallystick.log.dictionary import Dictionary
from tallystick.log.names import NO_NAMES, Names, as_uuid
from tallystick.log.settings import CHARTERS, STREAMS, TRUSTS, Settings, settings_of

RUN_COLUMNS = "runs.id, run_id, started_us, names, confidential_names"
CHUNK_COLUMNS = "leaf, dictionary, received_ms, hashes, heads, own_types, body, confidential"
PART_COLUMNS = "last_chunk, dictionary, facts"
ADD_MENTION = "INSERT INTO mentions (name, run) VALUES (?, ?) ON CONFLICT DO NOTHING"
BASE_DICTIONARY = 1

_WAITING_RECORDS = 12
_NO_TRUST = Trust()
_SUMMARY = msgspec.json.Decoder(Summary)


class Unreadable(Damaged):
    """Stored bytes that are not what was written."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)
        self.place, self.problem = place, problem

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}; `tallystick audit` shows how far the damage goes"


class Run(msgspec.Struct, gc=False):
    id: int
    run: bytes
    started_us: int
    names: Names

    @classmethod
    def from_row(cls, row: Any) -> "Run":
        number, run, started_us, names, confidential = row[:5]
        run_id = as_uuid(run)
        try:
            return cls(number, run, started_us, Names.from_columns(run_id, names, confidential))
        except UNREADABLE:
            raise Unreadable(f"run {run_id}", "its row cannot be read") from None

    @classmethod
    def stream(cls, number: int) -> "Run":
        return cls(number, NO_RUN, 0, NO_NAMES)

    @property
    def run_id(self) -> str:
        return as_uuid(self.run)

    @property
    def place(self) -> str:
        return STREAMS.get(self.id) or f"run {self.run_id}"


def mention(name: str) -> int:
    """An identifier's key in the index. A collision only loads a summary that was not needed."""
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)


def may_wait(added: Summary, records: int) -> bool:
    """Whether a run's latest records may stay out of its stored summary, for readers to fold in.

    It spares most small appends a rewrite. An ending brings the summary up to date.
    """
    signed = added.receipts or added.statements or added.verifications
    return records <= _WAITING_RECORDS and not (added.endings or signed)


@contextmanager
def snapshot(log: Home | Place) -> Iterator["Store"]:
    """The log as it is now, on a connection of its own, so that readers wait for nobody."""
    with closing(open_database(place_of(log) if isinstance(log, Home) else log)) as database, database.transaction():
        yield Store(database)


class Dictionaries:
    def __init__(self, database: Database) -> None:
        self._database = database

    @cached_property
    def base(self) -> bytes:
        return self.text(BASE_DICTIONARY)

    def text(self, number: int) -> bytes:
        try:
            digest, content = self._database.row("SELECT digest, content FROM dictionaries WHERE id = ?", number)
            text = zstandard.ZstdDecompressor().decompress(content, allow_extra_data=False)
            if _digest(text) == digest:
                return text
        except UNREADABLE:
            pass
        raise Unreadable(f"dictionary {number}", "is missing or was changed")

    def open(self, number: int) -> Dictionary:
        return Dictionary(self.base, b"" if number == BASE_DICTIONARY else self.text(number))

    def number(self, text: bytes) -> int:
        """Stores the text if it is new. The first to be stored is the base."""
        if not text:
            return BASE_DICTIONARY
        if row := self._database.row("SELECT id FROM dictionaries WHERE digest = ?", _digest(text)):
            return int(row[0])
        (number,) = self._database.row("SELECT coalesce(max(id), 0) + 1 FROM dictionaries")
        self._database.execute(
            "INSERT INTO dictionaries VALUES (?, ?, ?)", number, _digest(text), zstandard.compress(text)
        )
        return int(number)


class Store:
    """It must be in no reference cycle: its dictionaries hold megabytes that the garbage collector does not count."""

    def __init__(self, database: Database) -> None:
        self.database, self.dictionaries = database, Dictionaries(database)
        self.dictionary = lru_cache(maxsize=256)(self.dictionaries.open)
        self.dictionary_id = lru_cache(maxsize=256)(self.dictionaries.number)

    def size(self) -> int:
        last = self.database.row("SELECT leaf + length(hashes) / 32 FROM chunks ORDER BY leaf DESC LIMIT 1")
        return int(last[0]) if last else 0

    def run(self, run: bytes) -> Run | None:
        row = self.database.row(f"SELECT {RUN_COLUMNS} FROM runs WHERE run_id = ?", run)
        return Run.from_row(row) if row else None

    def entries(self, run: Run, after: int = -1) -> Iterator[tuple[int, Entry]]:
        """Each record of a run, or of its chunks after one, with its leaf's index."""
        query = f"SELECT {CHUNK_COLUMNS} FROM chunks WHERE run = ? AND leaf > ? ORDER BY leaf"
        for row in self.database.rows(query, run.id, after):
            yield from enumerate(self.open_chunk(run, row), row[0])

    def latest(self, stream: int, before: int = 2**62) -> tuple[int, Entry] | None:
        """The change of charter or trust that was in force at a leaf."""
        query = f"SELECT {CHUNK_COLUMNS} FROM chunks WHERE run = ? AND leaf < ? ORDER BY leaf DESC LIMIT 1"
        row = self.database.row(query, stream, before)
        return (row[0], self.open_chunk(Run.stream(stream), row)[0]) if row else None

    def settings(self, before: int = 2**62) -> Settings:
        charter, trust = self.latest(CHARTERS, before), self.latest(TRUSTS, before)
        if not charter or not trust:
            raise Unreadable("the log", "has no charter or no trust, so it was emptied or its `init` did not finish")
        return settings_of(charter[1].body, trust[1].body)

    def summaries(self, numbers: Iterable[int], *, naming: bytes = b"") -> dict[str, tuple[Run, Summary]]:
        """The whole summaries of runs, by run id. With `naming`, the parts that lack this text may be left out."""
        found = {}
        query = f"""SELECT {RUN_COLUMNS}, (SELECT max(leaf) FROM chunks WHERE run = runs.id), {PART_COLUMNS}
            FROM runs LEFT JOIN summaries ON run = runs.id WHERE runs.id IN ({{}}) ORDER BY runs.id, summaries.id"""
        for row, parts in groupby(self.database.rows_in(query, numbers), lambda row: row[:6]):
            run = Run.from_row(row)
            found[run.run_id] = run, self.whole_summary(run, [part[6:] for part in parts], row[5], naming)
        return found

    def whole_summary(self, run: Run, parts: list[Any], last_chunk: int, naming: bytes = b"") -> Summary:
        """Stored parts merged, with the few records that a run under way may have had since (see `may_wait`)."""
        if not parts or parts[0][0] is None:
            raise Unreadable(run.place, "its summary is missing")
        opened = (self.open_part(run, number, facts, naming * (len(parts) > 1)) for _, number, facts in parts)
        summary, *later = [part for part in opened if part] or [Summary()]
        for part in later:
            summary.merge(part)
        numbers = summary.sequence_numbers
        if not (numbers.bounds or numbers.unknown_count or naming) and (summary.sequence or summary.states):
            summary.sequence_numbers = self.derive_sequence_numbers(run)  # A read-only log, which was not migrated.
        if parts[-1][0] != last_chunk:
            waiting = Summary()
            for _, entry in islice(self.entries(run, after=parts[-1][0]), _WAITING_RECORDS + 1):
                waiting.add(entry.type, entry.record(), _NO_TRUST, 0)
            if not waiting.records or not may_wait(waiting, waiting.records):
                raise Unreadable(run.place, "its summary does not end where its records do")
            summary.merge(waiting)
        return summary

    def derive_sequence_numbers(self, run: Run) -> SequenceNumbers:
        """Return the sequence numbers of `run` from its records, for a summary that was stored without them."""
        derived = Summary()
        for leaf, entry in self.entries(run):
            try:
                if not entry.is_signed:  # No signed record is in the run's sequence.
                    fold(derived, entry, _NO_TRUST)
            except UNREADABLE:
                raise Unreadable(f"leaf {leaf} ({run.place})", "is not a record of this run") from None
        return derived.sequence_numbers

    def open_chunk(self, run: Run, row: Any) -> list[Entry]:
        leaf, chunk = row[0], Chunk(*row[2:])
        try:
            entries = chunk.unpack(run.run, run.names, self.dictionary(row[1]))
            hashes = b"".join(map(Entry.hash, entries))
        except UNREADABLE:
            raise Unreadable(
                f"{leaves(leaf, leaf + len(chunk.hashes) // 32)} ({run.place})", "cannot be read"
            ) from None
        if hashes != chunk.hashes:
            pairs = zip(cut(hashes, 32), cut(chunk.hashes, 32), strict=False)
            changed = next((index for index, (found, kept) in enumerate(pairs, leaf) if found != kept), leaf)
            raise Unreadable(f"leaf {changed} ({run.place})", "is not the record that was logged")
        return entries

    def open_part(self, run: Run, number: int, facts: bytes, naming: bytes = b"") -> Summary | None:
        try:
            text = run.names.restore(self.dictionary(number).unpack(facts), confidential=True)
            return _SUMMARY.decode(text) if naming in text else None
        except UNREADABLE:
            raise Unreadable(run.place, "its summary cannot be read") from None

    def pack_summary(self, run: Run, number: int, summary: Summary) -> bytes:
        return self.dictionary(number).pack(run.names.shorten(msgspec.json.encode(summary), confidential=True))


def _digest(text: bytes) -> bytes:
    return blake2b(text, digest_size=16).digest()


def leaves(start: int, end: int) -> str:
    return f"leaf {start}" if end <= start + 1 else f"leaves {start} to {end - 1}"
