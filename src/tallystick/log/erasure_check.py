"""The part of an audit that tells a lawful erasure from a cover-up."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

from tallystick.contract import catalog
from tallystick.contract.findings import Finding, Json
from tallystick.contract.retention import Period
from tallystick.contract.text import plural
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import Grounds, judge_erasure, uncovered
from tallystick.evidence.summary import Summary
from tallystick.log.chunk import UNREADABLE
from tallystick.log.erasing import summary_of
from tallystick.log.holds import holds_of, read_holds
from tallystick.log.settings import BUNDLES, HOLDS
from tallystick.log.store import Run, Store, Unreadable


@dataclass
class Erasures:
    """How many there were: by reason, by request, and that today's charter would not allow."""

    by_reason: Counter[str] = field(default_factory=Counter)
    by_request: Counter[str] = field(default_factory=Counter)
    early: list[int] = field(default_factory=list)
    """The leaves of the first few."""
    early_count: int = 0
    future_count: int = 0
    """Those that are dated in the future."""

    def merge(self, other: "Erasures") -> None:
        self.by_reason += other.by_reason
        self.by_request += other.by_request
        self.future_count += other.future_count
        self.early, self.early_count = sorted(self.early + other.early)[:10], self.early_count + other.early_count

    def notes(self) -> Iterator[Finding]:
        if self.early_count:
            message = (
                f"today's charter would not have allowed {plural(self.early_count, 'erasure')}: "
                "it has been changed since, or was loosened for the purpose"
            )
            yield Finding("erasure", message, f"leaf {', '.join(map(str, self.early))}")
        if self.future_count:
            erasures = plural(self.future_count, "erasure")
            yield Finding("erasure", f"the log has {erasures} dated in the future, judged as of now; check the clocks")

    def to_json(self) -> Json:
        return {"by_reason": dict(self.by_reason), "by_request": dict(self.by_request), "early": self.early_count}


class ErasureCheck:
    def __init__(self, store: Store, minimum: Period | None, tally: Erasures) -> None:
        self._store, self._minimum, self._tally = store, minimum, tally

    def of_a_run(self, run: Run, summary: Summary) -> Iterator[Finding]:
        leaves = list(self._store.entries(run))
        if gaps := list(uncovered(leaves)):
            yield from gaps
        elif summary.records != len(leaves):
            yield Finding("erasure", "its erasures do not summarise as many records as they took", run.place)
        else:
            for position, (_, entry) in enumerate(leaves):
                if entry.type == catalog.ERASURE.name:
                    yield from self._judged(run, leaves[: position + 1])

    def of_a_stream(self, stream: Run) -> Iterator[Finding]:
        """A hold loses its pseudonyms when it is released, and a foreign bundle its text. Nothing else may go."""
        leaves = list(self._store.entries(stream))
        if stream.id == HOLDS and not any(entry.is_gone for _, entry in leaves):
            released = {hold.placed for hold in read_holds(self._store) if hold.released is not None}
            leaves = [pair for pair in leaves if pair[0] not in released]
        yield from (gaps := list(uncovered(leaves)))
        entries = dict(leaves)
        for leaf, entry in leaves if stream.id == BUNDLES and not gaps else ():
            if entry.type == catalog.ERASURE.name:
                taken = [(each, entries[each]) for each in entry.record()["confidential"]]
                yield from self._judged(stream, [*taken, (leaf, entry)])

    def _judged(self, run: Run, leaves: Leaves) -> Iterator[Finding]:
        leaf, entry = leaves[-1]
        place = f"leaf {leaf} ({run.place})"
        try:
            catalog.ERASURE.schema.require(entry.record())
            judged = judge_erasure(run.run_id, leaves, partial(summary_of, self._store, leaves), self._grounds)
        except UNREADABLE:
            raise Unreadable(place, "is not an erasure record of this run") from None
        yield from (Finding("erasure", objection, place) for objection in judged.objections)
        self._tally.by_reason[judged.record["reason"]] += 1
        self._tally.future_count += judged.is_dated_in_the_future
        if request := judged.record.get("request"):
            self._tally.by_request[request] += 1
        if not judged.is_within_todays_charter:
            self._tally.merge(Erasures(early=[leaf], early_count=1))

    @cached_property
    def _grounds(self) -> Grounds:
        store = self._store
        return Grounds(
            lambda leaf: store.settings(before=leaf).charter.retention,
            store.settings().charter.retention,
            holds_of(store),
            self._minimum,
            time.time_ns(),
        )
