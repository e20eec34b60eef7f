"""Keeps apart the processes that share a folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType

from tallystick.contract.findings import TallystickError
from tallystick.home import explained, private


def import_fcntl() -> ModuleType:
    """Import it late, so that a platform without it can still read a log's keys for `verify`."""
    try:
        import fcntl
    except ImportError:
        raise TallystickError(
            "this needs POSIX file locks (fcntl), which this platform lacks; on Windows, use WSL"
        ) from None
    return fcntl


class FileLock:
    """Its waiters sleep in the kernel. SQLite's own busy handler polls, and stalls for up to a second."""

    _descriptor = -1

    def __init__(self, path: Path) -> None:
        self._fcntl = import_fcntl()
        with explained(path):
            self._descriptor = private(path, os.O_RDWR | os.O_CREAT)

    def __enter__(self) -> None:
        self._fcntl.flock(self._descriptor, self._fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self._fcntl.flock(self._descriptor, self._fcntl.LOCK_UN)

    def close(self, close: Callable[[int], None] = os.close) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = close


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with closing(FileLock(path)) as lock, lock:
        yield
