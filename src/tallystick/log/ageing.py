"""Finds the runs that have come of age under a rule, and no others.

Chunks are in the order of their arrival, so each rule keeps a cursor on the first that was still too young. A run is
looked at when one of its chunks passes the cursor, and the last of them finds it due.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from tallystick.contract import catalog, instants
from tallystick.contract.retention import Period, Policy
from tallystick.contract.vocabulary import RetentionClass
from tallystick.crypto.leaf import RETENTION_CLASSES
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import Age, ClockGap, Hold, Order, naming
from tallystick.log.chunk import ERASURE_HEAD, UNREADABLE, Chunk, confidential_text
from tallystick.log.clock_history import ROW_PREFIX, ClockHistory, is_in_the_future
from tallystick.log.names import from_uuid
from tallystick.log.settings import BUNDLES
from tallystick.log.store import CHUNK_COLUMNS, RUN_COLUMNS, Run, Store, Unreadable

_CHUNKS_IN_A_STEP = 2000
_SKIPPED_SUFFIX = " skipped"


@dataclass(frozen=True)
class Rule:
    name: str
    """Changes with whatever could make a run due that was passed over, so that the cursor starts again."""
    retention: RetentionClass
    period: Period


def rules_of(policy: Policy, holds: list[Hold]) -> list[Rule]:
    released = max((hold.released or 0 for hold in holds), default=0)
    rules = [
        Rule(f"{name} {part} {period.text} {released}", name, period) for (name, part), period in policy.periods.items()
    ]
    if sampling := policy.sampling:
        name = f"sampling {sampling.keep} {sampling.after.text} {sorted(sampling.read_only_tools)} {released}"
        rules.append(Rule(name, "standard", sampling.after))
    return rules


def cursor_of(store: Store, rule: Rule, now: int) -> int:
    """Return -1, to start again, once a chunk that was skipped as dated in the future has become old enough."""
    skipped_ms = _read_row(store, rule.name + _SKIPPED_SUFFIX)
    if skipped_ms is not None and rule.period.has_passed(skipped_ms * instants.MILLISECOND, now):
        return -1
    return -1 if (leaf := _read_row(store, rule.name)) is None else leaf


def move_cursor(store: Store, rule: Rule, start: int, end: int, rules: list[Rule], now: int) -> None:
    """Move it from the leaf `start` to `end`, and keep the earliest time among the chunks that it has skipped."""
    database, skipped_name = store.database, rule.name + _SKIPPED_SUFFIX
    query = "SELECT min(received_ms) FROM chunks WHERE leaf > ? AND leaf <= ? AND received_ms > ?"
    (skipped_ms,) = database.row(query, start, end, now // instants.MILLISECOND)
    earlier_ms = _read_row(store, skipped_name) if start >= 0 else None
    rows = [(rule.name, end)]
    if skipped_times := [each for each in (skipped_ms, earlier_ms) if each is not None]:
        rows.append((skipped_name, min(skipped_times)))
    other_names = {each.name for each in rules} - {rule.name}
    for (name,) in list(database.rows("SELECT rule FROM cursors WHERE rule NOT LIKE ?", f"{ROW_PREFIX}%")):
        if name.removesuffix(_SKIPPED_SUFFIX) not in other_names:
            database.execute("DELETE FROM cursors WHERE rule = ?", name)
    database.insert({"INSERT INTO cursors (rule, leaf) VALUES (?, ?)": rows})


def _read_row(store: Store, name: str) -> int | None:
    row = store.database.row("SELECT leaf FROM cursors WHERE rule = ?", name)
    return int(row[0]) if row else None


def find_deferring_gap(store: Store, rule: Rule, cursor: int, now: int, history: ClockHistory) -> ClockGap | None:
    """Return the gap because of which the chunk after `cursor` is not yet old enough for `rule`, if there is one."""
    row = store.database.row("SELECT leaf, received_ms FROM chunks WHERE leaf > ? ORDER BY leaf LIMIT 1", cursor)
    if not row:
        return None
    age = history.correct_age(Age(rule.retention, row[1] * instants.MILLISECOND), row[0], now)
    return age.find_deferring_gap(rule.period, now)


def come_of_age(
    store: Store, rule: Rule, after: int, now: int, history: ClockHistory
) -> Iterator[tuple[int, tuple[Run, Leaves] | None]]:
    """The next chunks that are old enough, each with its run if it is the run's last, and the rule the run's."""
    listing = """SELECT leaf, run, received_ms, substr(heads, 1, 1) FROM chunks
        WHERE leaf > ? AND leaf <= ? ORDER BY leaf LIMIT ?"""
    rows = list(store.database.rows(listing, after, history.last_chunk, _CHUNKS_IN_A_STEP))
    for leaf, number, received_ms, head in rows:
        received = received_ms * instants.MILLISECOND
        # One from a clock that was far ahead must not hold up all that came after it.
        if is_in_the_future(received, now) or head == ERASURE_HEAD:
            yield leaf, None
        elif not history.correct_age(Age(rule.retention, received), leaf, now).has_reached(rule.period, now):
            return
        else:
            yield leaf, _due(store, rule, number, leaf)


def _due(store: Store, rule: Rule, number: int, leaf: int) -> tuple[Run, Leaves] | None:
    database = store.database
    if number == BUNDLES:  # Each is kept by itself.
        row = database.row(f"SELECT {CHUNK_COLUMNS} FROM chunks WHERE leaf = ?", leaf)
        leaves = [(leaf, store.open_chunk(Run.stream(number), row)[0])]
        return (Run.stream(number), leaves) if Age.of(leaves).retention == rule.retention else None
    later = "SELECT 1 FROM chunks WHERE run = ? AND leaf > ? AND substr(heads, 1, 1) != ? LIMIT 1"
    if number < 0 or database.row(later, number, leaf, ERASURE_HEAD):
        return None
    highest = max(
        Chunk.retention_of(heads) for (heads,) in database.rows("SELECT heads FROM chunks WHERE run = ?", number)
    )
    return whole_run(store, number) if RETENTION_CLASSES[highest] == rule.retention else None


def whole_run(store: Store, number: int) -> tuple[Run, Leaves]:
    run = Run.from_row(store.database.row(f"SELECT {RUN_COLUMNS} FROM runs WHERE id = ?", number))
    return run, list(store.entries(run))


def left_for(store: Store, order: Order) -> Iterator[tuple[Run, Leaves]]:
    """Its run, or each foreign bundle, from which an order would still take something."""
    if found := store.run(from_uuid(order.run_id)):
        meant = [whole_run(store, found.id)]
    else:
        stream = Run.stream(BUNDLES)
        meant = [(stream, [pair]) for pair in (store.entries(stream) if order.run_id == stream.run_id else ())]
    return ((run, leaves) for run, leaves in meant if order.cut(leaves).size)


def runs_naming(store: Store, pseudonyms: list[str]) -> Iterator[Run]:
    """It reads every confidential part: an index of people would itself have to be erased, and slow every append."""
    wanted = re.compile("|".join(map(re.escape, pseudonyms)).encode())
    parts = f"""SELECT {RUN_COLUMNS}, dictionary, length(hashes) / 32, confidential
        FROM runs JOIN chunks ON run = runs.id ORDER BY runs.id"""
    for row, chunks in groupby(store.database.stream(parts), itemgetter(slice(5))):
        run = Run.from_row(row)
        try:
            texts = [confidential_text(part, count, run.names, store.dictionary(n)) for *_, n, count, part in chunks]
        except UNREADABLE:
            raise Unreadable(run.place, "cannot be read") from None
        if any(map(wanted.search, texts)):
            yield run


def bundles_naming(store: Store, texts: list[str]) -> Leaves:
    kept = (pair for pair in store.entries(Run.stream(BUNDLES)) if pair[1].type == catalog.FOREIGN_BUNDLE)
    return [pair for pair in kept if any(naming([pair], texts))]
