"""Runs tasks on every core, in order, with only a few in flight."""

import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, nullcontext
from itertools import chain, islice, takewhile
from typing import Any, TypeVar

from tallystick.contract.findings import TallystickError

T = TypeVar("T")
Submit = Callable[..., Future[Any]]
Task = tuple[Any, ...]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_WORTH_A_POOL = 6  # Tasks. Starting the workers takes as long as a few of them.
_WITH_AN_EXECUTOR = 1000  # Tasks in flight. It does not say how many workers it has.


def in_order(
    work: Callable[..., T], tasks: Iterable[Task | None], workers: Executor | int | None
) -> Iterator[tuple[tuple[Any, ...], T]]:
    """Each task's arguments and result. `workers` of None means a process for each core.

    At a task of None, the results of all earlier tasks are yielded before the next task is asked for.
    """
    remaining = iter(tasks)
    if workers is not None and not isinstance(workers, int):
        yield from ahead(workers.submit, work, remaining, _WITH_AN_EXECUTOR)
        return
    for first in filter(None, remaining):
        burst = [first, *filter(None, takewhile(bool, islice(remaining, 0 if workers == 1 else _WORTH_A_POOL - 1)))]
        if len(burst) == _WORTH_A_POOL:
            yield from _pooled(work, chain(burst, remaining), workers)
        else:
            yield from ((task, work(*task)) for task in burst)


def pool_of(workers: int, begin: Callable[..., object] = bool, *arguments: object) -> Any:
    """Not multiprocessing's pool, which either forks an open database or runs the user's script again."""
    import loky

    return loky.ProcessPoolExecutor(workers, initializer=_serve, initargs=(os.getpid(), begin, arguments))


def _pooled(
    work: Callable[..., T], pending: Iterator[Task | None], workers: int | None
) -> Iterator[tuple[tuple[Any, ...], T]]:
    import loky

    workers = workers or loky.cpu_count()
    pool = pool_of(workers)
    is_finished = False
    try:
        yield from ahead(pool.submit, work, pending, 2 * workers + 1)
        is_finished = True
    except BrokenExecutor:
        raise TallystickError("a worker process died, perhaps for lack of memory; try --workers 1") from None
    finally:
        pool.shutdown(kill_workers=not is_finished)


def ahead(
    submit: Submit, work: Callable[..., T], pending: Iterator[Task | None], most: int
) -> Iterator[tuple[tuple[Any, ...], T]]:
    flying: deque[tuple[tuple[Any, ...], Future[T]]] = deque()
    is_own_pool = most != _WITH_AN_EXECUTOR
    try:
        for task in chain(pending, [None]):
            if task:
                with _interrupts_held() if is_own_pool else nullcontext():  # A worker keeps the mask for life.
                    flying.append((task, submit(work, *task)))
            while len(flying) >= (most if task else 1):
                oldest_task, future = flying.popleft()
                yield oldest_task, future.result()
    finally:
        for _, future in () if is_own_pool else flying:  # Our own pools are shut down instead.
            future.cancel()


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Workers start on a submission and inherit the mask, so a group's signal cannot reach one while it imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(parent: int, begin: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """A worker leaves Ctrl-C and SIGTERM to its parent, which may have work to finish, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    gc.set_threshold(100_000)  # The work makes many objects, and no cycles.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    begin(*arguments)
