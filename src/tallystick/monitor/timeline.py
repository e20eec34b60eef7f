"""Runs in order of time, in a tree whose nodes hold the sum of their runs' counts.

A sum over any window reads a few nodes and, at its two edges, a few runs. So it is exact to the microsecond, and
costs about the same however many runs there are, inside the window or outside it.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias

from tallystick.evidence.objectives import Counts

Key = tuple[int, bytes]
"""A time, and a run's id to break a tie. An empty id comes before every run of that time."""

LEAF_RUNS = 256
BRANCHES = 16


class Source(Protocol):
    """What is known of each run, by its number. It must not change while the run is in a timeline."""

    def sum(self, numbers: Sequence[int]) -> dict[str, int]: ...

    def has(self, number: int, name: str) -> bool: ...


def add(total: dict[str, int], counts: Counts, times: int = 1) -> None:
    for name, count in counts.items():
        total[name] = total.get(name, 0) + count * times


class _Branch:
    __slots__ = ("bounds", "children", "totals")

    def __init__(self, children: list["_Node"], totals: list[dict[str, int]], bounds: list[Key]) -> None:
        self.children, self.totals = children, totals
        self.bounds = bounds
        """The least key of each child but the first."""


_Node: TypeAlias = "_Branch | array[int]"


class Timeline:
    __slots__ = ("_key", "_root", "_source")

    def __init__(self, source: Source, key: Callable[[int], Key]) -> None:
        self._source, self._key = source, key
        self._root: _Node = array("I")

    def insert(self, number: int, counts: Counts) -> None:
        path, leaf = self._descend(number, counts, 1)
        insort(leaf, number, key=self._key)
        node: _Node = leaf
        while len(node.children) > BRANCHES if isinstance(node, _Branch) else len(node) > LEAF_RUNS:
            left, bound, right = self._halves(node)
            totals = [self._total(left), self._total(right)]
            if not path:
                self._root = _Branch([left, right], totals, [bound])
                return
            parent, at = path.pop()
            parent.children[at : at + 1], parent.totals[at : at + 1] = [left, right], totals
            parent.bounds.insert(at, bound)
            node = parent

    def remove(self, number: int, counts: Counts) -> None:
        """Nodes are not joined again: a run is only ever removed to be put back, and seldom far away."""
        self._descend(number, counts, -1)[1].remove(number)

    def add_to(self, total: dict[str, int], low: Key, high: Key) -> None:
        """Adds the counts of the runs from `low` up to, and without, `high`."""
        self._add(total, self._root, low, high)

    def latest(self, name: str, low: Key, high: Key) -> Iterator[int]:
        """Those of them that add to one count, latest first."""
        stack = [self._root]
        while stack:
            node = stack.pop()
            if isinstance(node, _Branch):
                within = range(bisect_right(node.bounds, low), bisect_left(node.bounds, high) + 1)
                stack += (node.children[at] for at in within if node.totals[at].get(name))
            else:
                yield from (n for n in reversed(self._slice(node, low, high)) if self._source.has(n, name))

    def _descend(self, number: int, counts: Counts, times: int) -> tuple[list[tuple[_Branch, int]], "array[int]"]:
        key, node, path = self._key(number), self._root, []
        while isinstance(node, _Branch):
            at = bisect_right(node.bounds, key)
            add(node.totals[at], counts, times)
            path.append((node, at))
            node = node.children[at]
        return path, node

    def _add(self, total: dict[str, int], node: _Node, low: Key | None, high: Key | None) -> None:
        """An edge is None where the window goes on beyond the node."""
        if not isinstance(node, _Branch):
            add(total, self._source.sum(self._slice(node, low, high)))
            return
        first = bisect_right(node.bounds, low) if low else 0
        last = bisect_left(node.bounds, high) if high else len(node.bounds)
        for at in range(first, last + 1):
            edges = low if at == first else None, high if at == last else None
            if any(edges):
                self._add(total, node.children[at], *edges)
            else:
                add(total, node.totals[at])

    def _slice(self, leaf: "array[int]", low: Key | None, high: Key | None) -> "array[int]":
        start = bisect_left(leaf, low, key=self._key) if low else 0
        return leaf[start : bisect_left(leaf, high, key=self._key) if high else None]

    def _halves(self, node: _Node) -> tuple[_Node, Key, _Node]:
        if not isinstance(node, _Branch):
            half = len(node) // 2
            return node[:half], self._key(node[half]), node[half:]
        half = len(node.children) // 2
        left = _Branch(node.children[:half], node.totals[:half], node.bounds[: half - 1])
        return left, node.bounds[half - 1], _Branch(node.children[half:], node.totals[half:], node.bounds[half:])

    def _total(self, node: _Node) -> dict[str, int]:
        total: dict[str, int] = {}
        self._add(total, node, None, None)
        return total
