"""Applies the charter's retention while the collector serves."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from tallystick.collector.refusals import cause_of
from tallystick.collector.workers import Readers
from tallystick.log.api import Log
from tallystick.retention.api import Retention
from tallystick.retention.report import Report
from tallystick.retention.retaining import update_clock_history

_EVERY_SECONDS = 600
_PAUSE_SECONDS = 0.05  # Between steps, so that ingest gets the lock.

_logger = logging.getLogger("tallystick")


@asynccontextmanager
async def retaining(log: Log) -> AsyncIterator[None]:
    """A pass that is cut short at the end is finished by the next."""
    task = asyncio.create_task(_now_and_then(log))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _now_and_then(log: Log) -> None:
    while True:
        try:
            policy = await asyncio.to_thread(lambda: log.charter.retention)
            if policy.periods or policy.sampling:
                with closing(Readers(log.home, 1)) as worker:
                    report = await worker.read(_retain)
                for file in report.lingering:
                    _logger.warning("An open reader keeps erased bytes in %s until a later pass.", file)
                if report.clock_gap:
                    _logger.warning("Retention is deferred: %s", report.clock_gap)
            elif policy.minimums:
                await asyncio.to_thread(update_clock_history, log)
        except Exception as error:
            _logger.error("Retention failed, and will be tried again: %s", cause_of(error))
        await asyncio.sleep(_EVERY_SECONDS)


def _retain(log: Log) -> Report:
    with log:
        return Retention(log).retain(go_on=_after_a_pause)


def _after_a_pause() -> bool:
    time.sleep(_PAUSE_SECONDS)
    return True
