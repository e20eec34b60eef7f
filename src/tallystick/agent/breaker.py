"""A circuit breaker for each tool, model and action."""

import time


class Breaker:
    """After `failures` in a row, calls by that name are refused for `seconds`. Then one is let through to try."""

    def __init__(self, failures: int = 5, seconds: float = 30) -> None:
        self._failures, self._seconds = failures, seconds
        self._failing: dict[str, tuple[int, float]] = {}

    def admits(self, name: str) -> bool:
        # No lock: a race costs one more call, or one count.
        count, since = self._failing.get(name, (0, 0))
        if count < self._failures:
            return True
        if time.monotonic() - since < self._seconds:
            return False
        self._failing[name] = count, time.monotonic()
        return True

    def note(self, name: str, *, failed: bool) -> None:
        if failed:
            self._failing[name] = self._failing.get(name, (0, 0))[0] + 1, time.monotonic()
        else:
            self._failing.pop(name, None)
