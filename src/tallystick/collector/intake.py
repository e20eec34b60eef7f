"""Takes spans and records to the log, and returns only once they are durable."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import loky

from tallystick.collector.refusals import Refusal
from tallystick.collector.workers import Workers
from tallystick.contract import limits
from tallystick.contract.extent import measure_value
from tallystick.contract.findings import Finding, Invalid, Json
from tallystick.contract.framing import frame
from tallystick.log.api import Log
from tallystick.otel import prices
from tallystick.otel.requests import encoding_of, shares_of

T = TypeVar("T")

_THREADS = 64  # Each mostly waits for the commit that it shares with the others.
_WORKERS = 4  # As many as the one writer can keep up with.
_WORTH_SENDING = 32  # Spans.
_RECORD_AS_SENT = 4 * limits.RECORD_BYTES


class Intake:
    """Most of the work on a span needs no lock, so other processes do it for any request that is worth sending them."""

    def __init__(self, log: Log) -> None:
        self._log, self._threads = log, ThreadPoolExecutor(_THREADS, "tallystick")
        cores = min(loky.cpu_count(), _WORKERS)
        self._workers = Workers(cores, prices.load) if cores > 1 else None
        self._under_way = 0
        prices.load()

    def warm_up(self) -> bool:
        return self._workers is not None and self._workers.are_ready()

    async def spans(self, body: bytes, tenant: str | None, *, in_protobuf: bool) -> bytes:
        """The OTLP response."""
        self._under_way += 1
        try:
            return await self.in_a_thread(self._spans, body, tenant, in_protobuf)
        finally:
            self._under_way -= 1

    async def records(self, body: bytes, tenant: str | None) -> Json:
        return await self.in_a_thread(self._records, body, tenant)

    async def in_a_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def close(self) -> None:
        self._threads.shutdown()
        if self._workers:
            self._workers.close()

    def _spans(self, body: bytes, tenant: str | None, in_protobuf: bool) -> bytes:
        try:
            shares = shares_of(body, in_protobuf=in_protobuf)
        except Invalid as error:
            finding = error.findings[0]
            raise Refusal(413 if finding.check == "limit" else 400, f"the body {finding.message}") from None
        first = list(islice(shares, 2))
        is_worth_it = len(first) > 1 or (self._under_way > 1 and first[0].size >= _WORTH_SENDING)
        submit = self._workers.submit if self._workers and is_worth_it and self.warm_up() else None
        result = self._log.offer(chain(first, shares), tenant, submit)
        reasons = dict.fromkeys(f"a span {each.findings[0].message}" for each in result.rejections)
        reply: bytes = encoding_of(in_protobuf).response(result.rejected, "; ".join(islice(reasons, 5)))
        return reply

    def _records(self, body: bytes, tenant: str | None) -> Json:
        documents = []
        blocks = (body[offset : offset + limits.MIB] for offset in range(0, len(body), limits.MIB))
        for _, text in frame(blocks, _RECORD_AS_SENT):
            documents.append(text)
            if len(documents) > limits.REQUEST_RECORDS:
                raise Refusal(413, f"the body holds more than {limits.REQUEST_RECORDS:,} records")
            if isinstance(text, Finding) or measure_value(memoryview(text)).status != "complete":
                break  # It is not valid JSON, so `append` stores nothing.
        return self._log.append(*documents, tenant=tenant).to_json()
