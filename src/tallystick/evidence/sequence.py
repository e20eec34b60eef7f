"""The set of sequence numbers that a run's events have used. A repeated number adds nothing, so it hides no gap."""

from bisect import bisect_left, bisect_right

from msgspec import Struct


class SequenceNumbers(Struct, array_like=True, gc=False):
    """Stored as ranges, so a run without a gap takes two integers. Any order of additions gives equal values."""

    bounds: list[int] = []
    """The start and the exclusive end of each range, ascending. Ranges neither overlap nor touch."""
    unknown_count: int = 0
    """The events whose numbers were lost, because they were erased whole before summaries kept numbers."""

    def add_range(self, start: int, end: int) -> None:
        bounds = self.bounds
        if bounds and bounds[-1] == start:
            bounds[-1] = end
            return
        low, high = bisect_left(bounds, start), bisect_right(bounds, end)
        # An odd index is inside an existing range, whose bound then stays.
        bounds[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)

    def merge(self, other: "SequenceNumbers") -> None:
        bounds = other.bounds
        for index in range(0, len(bounds), 2):
            self.add_range(bounds[index], bounds[index + 1])
        self.unknown_count += other.unknown_count

    def count_missing(self, last_number: int) -> int:
        """Return how many of the numbers from 1 to `last_number` no event can have used."""
        ranges = zip(self.bounds[::2], self.bounds[1::2], strict=False)
        used_count = sum(max(0, min(end, last_number + 1) - max(start, 1)) for start, end in ranges)
        return max(0, last_number - used_count - self.unknown_count)
