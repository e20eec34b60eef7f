"""The monitor, in a process of its own that gives way to ingest, and that starts only once something needs it."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import loky

from tallystick.collector.refusals import Refusal, cause_of
from tallystick.collector.workers import Readers
from tallystick.log.api import Log
from tallystick.monitor.monitor import FAILING, Alerts, Monitor
from tallystick.monitor.webhook import Webhook

P = ParamSpec("P")
T = TypeVar("T")

_NICENESS = 10  # A tenth of a contested core. Any less, and a page would wait for seconds while ingest is busy.
_STEP_RUNS = 100  # A question waits for the step that is under way.
_CATCH_UP_SECONDS = 0.5
_PAUSE_SECONDS = 2
_INTEREST_SECONDS = 900
_LAST_STEP_SECONDS = 3

_logger = logging.getLogger("tallystick")


class Watch:
    """It follows the log for as long as there is a webhook, and otherwise for a while after each question."""

    def __init__(self, home: Path, webhook: Webhook | None = None) -> None:
        self._worker, self._webhook = Readers(home, 1, _give_way), webhook
        self._wanted_until = math.inf if webhook else 0.0
        self._wanted, self._stopping = asyncio.Event(), asyncio.Event()
        self._last_cause: str | None = None

    def want(self) -> None:
        self._wanted_until = max(self._wanted_until, time.monotonic() + _INTEREST_SECONDS)
        self._wanted.set()

    async def ask(self, question: Callable[Concatenate[Monitor, P], T], /, *arguments: P.args, **named: P.kwargs) -> T:
        """The monitor is brought up to date first, if that is quickly done. It says when it is not."""
        self.want()
        return await self._worker.read(_answer, question, arguments, named)

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            self._stopping.set()
            self._wanted.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(task, _LAST_STEP_SECONDS)

    def close(self) -> None:
        self._worker.close()

    async def _follow(self) -> None:
        while not self._stopping.is_set():
            if time.monotonic() >= self._wanted_until:
                self._wanted.clear()
                await self._wanted.wait()
            elif not await self._has_more_after_a_step():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _PAUSE_SECONDS)

    async def _has_more_after_a_step(self) -> bool:
        try:
            alerts, cause = await self._worker.read(_step)
        except Refusal:  # Many questions are waiting, and each of them takes a step.
            return False
        except Exception as error:  # A worker that died is replaced, and the next reads the log from the start.
            alerts, cause = Alerts([FAILING], False), cause_of(error)
        try:
            if self._webhook:
                await asyncio.to_thread(self._webhook.notify, alerts)
        except Exception as error:
            cause = cause_of(error)
        if cause and cause != self._last_cause:
            _logger.error("The monitor failed, and will try again: %s", cause)
        self._last_cause = cause
        return not (alerts.complete or cause)


def _give_way() -> None:
    os.nice(_NICENESS)
    # The pool replaces a worker that has grown by 300 MB. This one grows with the log, and would never finish it.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf


_monitor = cache(Monitor)


def _refresh(monitor: Monitor) -> str | None:
    """Why it failed, if it did. The monitor remembers that, and its answers say so."""
    try:
        monitor.refresh(_STEP_RUNS)
    except Exception as error:
        return cause_of(error)
    return None


def _step(log: Log) -> tuple[Alerts, str | None]:
    cause = _refresh(_monitor(log))
    return _monitor(log).alerts(), cause


def _answer(log: Log, question: Callable[..., T], arguments: tuple[Any, ...], named: dict[str, Any]) -> T:
    monitor, until = _monitor(log), time.monotonic() + _CATCH_UP_SECONDS
    while not _refresh(monitor) and not monitor.complete and time.monotonic() < until:
        pass
    return question(monitor, *arguments, **named)
