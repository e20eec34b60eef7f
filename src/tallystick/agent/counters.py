"""Counters that a process shares with the children that it forks.

They are a plain list until the first fork, and anonymous shared memory after it, so a run that never forks makes no
system call for them.
"""

import fcntl
import math
import mmap
import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

_thread_lock = threading.RLock()  # Reentrant, since a signal handler or a finalizer can record a step.
_unshared: "weakref.WeakSet[Counters]" = weakref.WeakSet()


class Counters:
    def __init__(self, count: int, before_sharing: Callable[[], object] | None = None) -> None:
        """`before_sharing` is called before the first fork, to add any amount that is computed lazily."""
        self._before_sharing = before_sharing
        self.values: Any = [0.0] * count
        """Read by index. Only `add` writes to it."""
        self.is_detached = False
        """True in a forked child whose copy is private, because the parent could not allocate shared memory."""
        self._lock_descriptor: int | None = None
        with _thread_lock:
            _unshared.add(self)

    @property
    def is_shared(self) -> bool:
        return self._lock_descriptor is not None

    def add(self, index: int, amount: float, limit: float = math.inf) -> float:
        """Atomically adds `amount` to the value at `index` if that is below `limit`. Returns the previous value."""
        with _thread_lock:
            if (descriptor := self._lock_descriptor) is not None:
                _set_file_lock(descriptor, fcntl.LOCK_EX)
            try:
                previous: float = self.values[index]
                if previous < limit:
                    self.values[index] = previous + amount
                return previous
            finally:
                if descriptor is not None:
                    _set_file_lock(descriptor, fcntl.LOCK_UN)

    def exclude_from_forks(self) -> None:
        """Keeps later forks from allocating shared memory for these counters."""
        with _thread_lock:
            _unshared.discard(self)
            self._before_sharing = None

    def _move_to_shared_memory(self) -> None:
        descriptor, memory = _open_lock_file(), mmap.mmap(-1, len(self.values) * array("d").itemsize)
        if self._before_sharing:
            self._before_sharing()
        memory.write(array("d", self.values))
        self.values, self._lock_descriptor = memoryview(memory).cast("d"), descriptor


@cache
def _open_lock_file() -> int:
    """Returns a descriptor for `lockf`. Unlike a semaphore, that lock is released when its holder is killed."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _set_file_lock(descriptor: int, operation: int) -> None:
    with suppress(OSError):  # A daemon closes every descriptor. It still shares the memory.
        fcntl.lockf(descriptor, operation)


def _share_counters() -> None:
    with _thread_lock, suppress(OSError):  # The child detaches those that remain unshared.
        for counters in list(_unshared):
            counters._move_to_shared_memory()
            counters.exclude_from_forks()


def _reset_in_child() -> None:
    global _thread_lock
    _thread_lock = threading.RLock()
    for counters in _unshared:
        counters.is_detached = True


os.register_at_fork(before=_share_counters, after_in_child=_reset_in_child)
