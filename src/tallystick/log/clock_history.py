"""The times at which the log was in use, by which retention tells elapsed time from a clock jump.

The log is in use when it receives a record and when retention runs. Times are merged into spans by value, and not by
order of arrival, so a restart under the same wrong clock, or two hosts that disagree, add no elapsed time.

A time that is far behind an earlier one sets a floor: no later leaf counts as received before that earlier time.

The spans and the floors are rows of the table `cursors`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, pairwise

from tallystick.contract import catalog, instants, limits
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import MIN_CLOCK_GAP, Age, ClockGap
from tallystick.log.store import Store

ROW_PREFIX = "clock "

_LAST_CHUNK_ROW = f"{ROW_PREFIX}last chunk"
_SPAN_ROW_PREFIX = f"{ROW_PREFIX}span from "
_FLOOR_ROW_PREFIX = f"{ROW_PREFIX}floor at "
_MIN_GAP_MS = MIN_CLOCK_GAP // instants.MILLISECOND
_SKEW_MS = limits.CLOCK_SKEW_SECONDS * 1000

Span = tuple[int, int]
"""The first and the last time, in milliseconds."""


@dataclass(frozen=True)
class ClockHistory:
    spans: tuple[Span, ...]
    """Sorted, and more than `MIN_CLOCK_GAP` apart."""
    floors: dict[int, int]
    """For each floor, in milliseconds, the first leaf to which it applies."""
    last_chunk: int
    """The first leaf of the last chunk whose time of receipt is in `spans`."""

    def add_time(self, now: int, *, is_confirmed: bool = False) -> "ClockHistory":
        """Return the history with `now`. If `is_confirmed`, all time before `now` counts as elapsed."""
        now_ms = now // instants.MILLISECOND
        spans = _merge_spans([*self.spans, (0 if is_confirmed else now_ms, now_ms)])
        return replace(self, spans=spans, floors=_remove_approached_floors(self.floors, now_ms))

    def list_gaps(self, now: int) -> tuple[ClockGap, ...]:
        """Return the intervals up to `now` in which the log was not in use."""
        return _list_gaps(self.spans, now)

    def correct_age(self, age: Age, leaf: int, now: int) -> Age:
        """Return `age` with the gaps, and starting no earlier than the floors of `leaf` that are not in the future."""
        floors = (floor_ms * instants.MILLISECOND for floor_ms, first_leaf in self.floors.items() if first_leaf <= leaf)
        since = max([age.since, *(floor for floor in floors if not is_in_the_future(floor, now))])
        return Age(age.retention, since, self.list_gaps(now))

    def compute_age(self, leaves: Leaves, now: int) -> Age:
        last_leaf = max(leaf for leaf, entry in leaves if entry.type != catalog.ERASURE.name)
        return self.correct_age(Age.of(leaves), last_leaf, now)


def is_in_the_future(instant: int, now: int) -> bool:
    return instant > now + _SKEW_MS * instants.MILLISECOND


def read_clock_history(store: Store, now: int) -> ClockHistory:
    """Return the stored history, extended by the chunks that were appended since it was stored."""
    stored = _read_stored_history(store)
    last_chunk, floors, hours = stored.last_chunk, stored.floors, dict[int, Span]()
    # The latest time may itself be from a clock that was ahead, so the latest that is not in the future counts too.
    present_ms = now // instants.MILLISECOND + _SKEW_MS
    latest_ms = max((end_ms for _, end_ms in stored.spans), default=0)
    latest_past_ms = max((end_ms for _, end_ms in stored.spans if end_ms <= present_ms), default=0)
    query = "SELECT leaf, received_ms FROM chunks WHERE leaf > ? ORDER BY leaf"
    for last_chunk, received_ms in store.database.stream(query, stored.last_chunk):
        start_ms, end_ms = hours.get(hour := received_ms // 3_600_000, (received_ms, received_ms))
        hours[hour] = min(start_ms, received_ms), max(end_ms, received_ms)
        if floors:
            floors = _remove_approached_floors(floors, received_ms)
        for floor_ms in (latest_ms, latest_past_ms):
            if floor_ms - received_ms > _MIN_GAP_MS and not any(0 <= floor_ms - each < _MIN_GAP_MS for each in floors):
                floors = floors | {floor_ms: last_chunk}
        latest_ms = max(latest_ms, received_ms)
        if latest_past_ms < received_ms <= present_ms:
            latest_past_ms = received_ms
    return ClockHistory(_merge_spans(chain(stored.spans, hours.values())), floors, last_chunk)


def write_clock_history(store: Store, history: ClockHistory) -> None:
    """Merge `history` into the stored one, which another process may have extended. It needs a write transaction."""
    stored = _read_stored_history(store)
    newer = history if history.last_chunk >= stored.last_chunk else stored
    merged = replace(newer, spans=_merge_spans(stored.spans + history.spans))
    old_rows, new_rows = _build_rows(stored), _build_rows(merged)
    for name, _ in old_rows - new_rows:
        store.database.execute("DELETE FROM cursors WHERE rule = ?", name)
    store.database.insert({"INSERT INTO cursors (rule, leaf) VALUES (?, ?)": list(new_rows - old_rows)})


@lru_cache(maxsize=1)  # A step asks once for each chunk.
def _list_gaps(spans: tuple[Span, ...], now: int) -> tuple[ClockGap, ...]:
    now_ms = now // instants.MILLISECOND
    bounds = ((end_ms, start_ms) for (_, end_ms), (start_ms, _) in pairwise(_merge_spans([*spans, (now_ms, now_ms)])))
    gaps = (ClockGap(start * instants.MILLISECOND, end * instants.MILLISECOND) for start, end in bounds)
    return tuple(gap for gap in gaps if gap.end <= now)


def _remove_approached_floors(floors: dict[int, int], time_ms: int) -> dict[int, int]:
    """A clock that reaches a floor without a jump was not behind: the floor came from a clock that was ahead."""
    return {floor_ms: leaf for floor_ms, leaf in floors.items() if not _SKEW_MS < floor_ms - time_ms <= _MIN_GAP_MS}


def _read_stored_history(store: Store) -> ClockHistory:
    rows = dict(store.database.rows("SELECT rule, leaf FROM cursors WHERE rule LIKE ?", f"{ROW_PREFIX}%"))

    def select_rows(prefix: str) -> dict[int, int]:
        return {int(name.removeprefix(prefix)): value for name, value in rows.items() if name.startswith(prefix)}

    spans = tuple(sorted(select_rows(_SPAN_ROW_PREFIX).items()))
    return ClockHistory(spans, select_rows(_FLOOR_ROW_PREFIX), rows.get(_LAST_CHUNK_ROW, -1))


def _build_rows(history: ClockHistory) -> set[tuple[str, int]]:
    rows = {(f"{_SPAN_ROW_PREFIX}{start_ms}", end_ms) for start_ms, end_ms in history.spans}
    rows |= {(f"{_FLOOR_ROW_PREFIX}{floor_ms}", leaf) for floor_ms, leaf in history.floors.items()}
    return rows | ({(_LAST_CHUNK_ROW, history.last_chunk)} if history.last_chunk >= 0 else set())


def _merge_spans(spans: Iterable[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for start_ms, end_ms in sorted(spans):
        if merged and start_ms - merged[-1][1] <= _MIN_GAP_MS:
            merged[-1] = merged[-1][0], max(merged[-1][1], end_ms)
        else:
            merged.append((start_ms, end_ms))
    return tuple(merged)
