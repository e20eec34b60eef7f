"""Other processes, for work that would otherwise make the writer wait for the GIL at every statement."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from tallystick.collector.refusals import overloaded
from tallystick.log.api import Log
from tallystick.log.parallel import pool_of

P = ParamSpec("P")
T = TypeVar("T")

_READS_WAITING = 64


class Workers:
    """They start when they are first needed, and again after one has died."""

    def __init__(self, count: int, prepare: Callable[[], object] = bool) -> None:
        self._count, self._prepare, self._lock = count, prepare, threading.Lock()
        self._pool: Any = None
        self._started: Future[object] = Future()

    def submit(self, work: Callable[..., T], *arguments: Any) -> "Future[T]":
        with self._lock:
            with suppress(BrokenExecutor):
                return self._running().submit(work, *arguments)  # type: ignore[no-any-return]
            self._pool = None
            return self._running().submit(work, *arguments)  # type: ignore[no-any-return]

    def are_ready(self) -> bool:
        with self._lock:
            self._running()
            return self._started.done()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)

    def _running(self) -> Any:
        if not self._pool:
            self._pool = pool_of(self._count, self._prepare)
            self._started = self._pool.submit(bool)
        return self._pool


class Readers(Workers):
    """Each keeps a `Log` of its own."""

    def __init__(self, home: Path, count: int, prepare: Callable[[], object] = bool) -> None:
        super().__init__(count, prepare)
        self._home, self._waiting = home, 0

    async def read(self, work: Callable[Concatenate[Log, P], T], /, *arguments: P.args, **named: P.kwargs) -> T:
        if self._waiting >= _READS_WAITING:
            raise overloaded()
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self.submit(_read, self._home, work, arguments, named))
        finally:
            self._waiting -= 1


def _read(home: Path, work: Callable[..., T], arguments: tuple[Any, ...], named: dict[str, Any]) -> T:
    return work(_log(home), *arguments, **named)


_log = cache(Log)
