"""What each run adds to the figures, kept small, and summed by time, workflow and tenant."""

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from tallystick.evidence.objectives import Counts
from tallystick.monitor.timeline import Key, Timeline

Clock = Literal["started", "settled", "noticed"]
"""SLIs go by when a run started, burn rates by when it settled, and offences by when the log learnt of them."""

Names = tuple[str, ...]


class Tenancy(NamedTuple):
    own: Names
    """The tenants whose run it is, which a filter goes by."""
    named: Names
    """Those, and any other that a record of it names. A reader who is bound to a tenant goes by these."""


Scope = tuple[Names | None, Tenancy | None]
"""The runs that name exactly these workflows and these tenants, in order. None stands for any."""

EARLIEST: Key = (-(2**63), b"")
LATEST: Key = (2**63 - 1, b"")

_ABSENT = -(2**63)
_CLOCKS: tuple[Clock, ...] = ("started", "settled", "noticed")
T = TypeVar("T", bound=Hashable)


class Row(NamedTuple):
    run: bytes
    workflows: Names
    tenants: Tenancy
    counts: Counts
    unresolved: Collection[str]
    times: dict[Clock, int]
    """In microseconds. A run is left out of the sums by a clock on which it has no time."""


class Selection(NamedTuple):
    low: Key = EARLIEST
    high: Key = LATEST
    clock: Clock = "started"
    workflow: str | None = None
    """Among those that a run names."""
    judged_as: str | None = None
    """The one whose part of the charter a run is held to."""
    tenants: Collection[str] | None = None
    """Only by the clock `started`, as is `only`."""
    only: Collection[str] | None = None
    """The runs that name a tenant, and none but these."""


class _Shared(Generic[T]):
    """Most runs have the same counts and scope as many others, so each keeps only a number for them."""

    def __init__(self, nothing: T) -> None:
        self.values, self._numbers = [nothing], {nothing: 0}

    def number(self, value: T) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self.values)
            self.values.append(value)
        return self._numbers[value]


class Tallies:
    """Runs are known by their numbers in the log, which index the arrays. Not for several threads at once."""

    def __init__(self) -> None:
        self._ids = bytearray()
        self._costs, self._profile, self._scope = array("q"), array("I"), array("I")
        self._times = {clock: array("q") for clock in _CLOCKS}
        self._keys = {clock: self._key_by(times) for clock, times in self._times.items()}
        self._profiles: _Shared[tuple[tuple[str, int], ...]] = _Shared(())
        self._scopes: _Shared[tuple[Names, Tenancy]] = _Shared(((), Tenancy((), ())))
        self._timelines: dict[Clock, dict[Scope, Timeline]] = {clock: {} for clock in _CLOCKS}
        self._with_workflow: defaultdict[str, set[Names]] = defaultdict(set)
        self._with_tenant: defaultdict[str, set[Tenancy]] = defaultdict(set)
        self._places: dict[int, tuple[str, ...]] = {}
        self._told_by: dict[str, list[int]] = {}
        # The runs that tell, or have told, of an unresolved effect that another tells of.
        self._sharing: set[int] = set()
        self._sharing_by_start = Timeline(self, self._keys["started"])

    def put(self, number: int, row: Row | None) -> None:
        """Replaces whatever the run added before."""
        self._make_room(number)
        if self._profile[number]:
            self._remove(number)
        if row is None:
            return
        cost = row.counts.get("cost", 0)
        apart = self._costs[number] = cost if cost < 2**63 else 0
        profile = tuple(pair for pair in row.counts.items() if pair[0] != "cost" or not apart)
        self._profile[number] = self._profiles.number(profile)
        self._scope[number] = self._scopes.number((row.workflows, row.tenants))
        self._ids[16 * number : 16 * number + 16] = row.run
        for name in row.workflows:
            self._with_workflow[name].add(row.workflows)
        for name in row.tenants.named:
            self._with_tenant[name].add(row.tenants)
        for clock, times in self._times.items():
            times[number] = row.times.get(clock, _ABSENT)
        for timeline in self._holding(number):
            timeline.insert(number, row.counts)
        if row.unresolved:
            self._places[number] = tuple(row.unresolved)
        for place in row.unresolved:
            tellers = self._told_by.setdefault(place, [])
            tellers.append(number)
            for teller in (tellers[0], number) if len(tellers) > 1 else ():
                if teller not in self._sharing:
                    self._sharing.add(teller)
                    self._sharing_by_start.insert(teller, self.sum([teller]))

    @property
    def unresolved(self) -> int:
        return len(self._told_by)

    @property
    def workflows(self) -> Collection[str]:
        """Every one that a run names, or once did."""
        return self._with_workflow.keys()

    def summed(self, selection: Selection) -> dict[str, int]:
        """Here an unresolved effect counts once for each run that tells of it."""
        total: dict[str, int] = {}
        for timeline in self._selected(selection):
            timeline.add_to(total, selection.low, selection.high)
        return total

    def counts(self, selection: Selection) -> dict[str, int]:
        """As `sli.figures` takes them. Only by the clock `started`."""
        total = self.summed(selection)
        if total.get("unresolved", 0) > 1:
            selected, timelines = set(self._selected(selection)), self._timelines["started"]
            places = [
                place
                for number in self._sharing_by_start.latest("runs", selection.low, selection.high)
                if any(timelines[scope] in selected for scope in self._scopes_of(number, "started"))
                for place in self._places[number]
            ]
            total["unresolved"] -= len(places) - len(set(places))
        return total

    def latest(self, name: str, selection: Selection) -> Iterator[tuple[Key, int]]:
        """The key and number of each run that adds to one count, latest first."""
        key = self._keys[selection.clock]
        each = (timeline.latest(name, selection.low, selection.high) for timeline in self._selected(selection))
        return ((key(number), number) for number in heapq.merge(*each, key=key, reverse=True))

    def sum(self, numbers: Sequence[int]) -> dict[str, int]:
        total = {"cost": sum(map(self._costs.__getitem__, numbers))}
        for profile, times in Counter(map(self._profile.__getitem__, numbers)).items():
            for name, count in self._profiles.values[profile]:
                total[name] = total.get(name, 0) + count * times
        return total

    def has(self, number: int, name: str) -> bool:
        if name == "cost" and self._costs[number]:
            return True
        return any(name == each for each, _ in self._profiles.values[self._profile[number]])

    def _remove(self, number: int) -> None:
        counts = self.sum([number])
        for timeline in self._holding(number):
            timeline.remove(number, counts)
        if number in self._sharing:
            self._sharing.remove(number)
            self._sharing_by_start.remove(number, counts)
        self._profile[number] = 0
        for place in self._places.pop(number, ()):
            self._told_by[place].remove(number)
            if not self._told_by[place]:
                del self._told_by[place]

    def _scopes_of(self, number: int, clock: Clock) -> list[Scope]:
        workflows, tenants = self._scopes.values[self._scope[number]]
        of_any_tenant: list[Scope] = [(None, None), (workflows, None)]
        return [*of_any_tenant, (None, tenants), (workflows, tenants)] if clock == "started" else of_any_tenant

    def _holding(self, number: int) -> Iterator[Timeline]:
        for clock, timelines in self._timelines.items():
            for scope in self._scopes_of(number, clock) if self._times[clock][number] != _ABSENT else ():
                if scope not in timelines:
                    timelines[scope] = Timeline(self, self._keys[clock])
                yield timelines[scope]

    def _selected(self, selection: Selection) -> list[Timeline]:
        """No run is in two of them, even if it names several workflows or tenants."""
        workflows: Collection[Names | None] = [None]
        tenants: Collection[Tenancy | None] = [None]
        if selection.workflow is not None or selection.judged_as is not None:
            named = selection.judged_as if selection.workflow is None else selection.workflow
            workflows = [n for n in self._with_workflow.get(named or "", ()) if selection.judged_as in (None, n[0])]
        if selection.tenants is not None or selection.only is not None:
            tenants = {
                each
                for tenant in selection.only or selection.tenants or ()
                for each in self._with_tenant.get(tenant, ())
                if (selection.tenants is None or any(name in selection.tenants for name in each.own))
                and (selection.only is None or all(name in selection.only for name in each.named))
            }
        timelines = self._timelines[selection.clock]
        return [timelines[w, t] for w in workflows for t in tenants if (w, t) in timelines]

    def _make_room(self, number: int) -> None:
        if (lacking := number + 1 - len(self._profile)) > 0:
            self._ids += bytes(16 * lacking)
            for column in (self._costs, self._profile, self._scope, *self._times.values()):
                column.frombytes(bytes(column.itemsize * lacking))

    def _key_by(self, times: "array[int]") -> Callable[[int], Key]:
        ids = self._ids
        return lambda number: (times[number], bytes(ids[16 * number : 16 * number + 16]))
