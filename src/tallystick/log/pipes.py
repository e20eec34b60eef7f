"""Reads a pipe so that what has arrived can be stored before more is awaited. What was read cannot be read again."""

import io
import os
import select
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, cast

from tallystick import files
from tallystick.contract.framing import PAUSE
from tallystick.log.parallel import STOP_SIGNALS

_PAUSE_SECONDS = 0.2  # Of waiting in all, so that a steady trickle pauses too, and a fast pipe does not.
_HEAD_BYTES = 256  # Enough to tell JSON from gzip, protobuf and UTF-16.


def is_pipe(source: files.Source) -> bool:
    """Return whether `source` is a pipe, a socket or a terminal, as a path or as `open(..., "rb")` gives it."""
    if isinstance(source, str | os.PathLike):
        mode = os.stat(source).st_mode  # noqa: PTH116
    elif isinstance(raw := getattr(source, "raw", source), io.FileIO):
        mode = os.fstat(raw.fileno()).st_mode
    else:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISCHR(mode)


class PipeReader(io.BufferedIOBase):
    """`read` returns `PAUSE` when the pipe has kept it waiting, and end of file once a stop signal has come."""

    def __init__(self, stream: files.Stream) -> None:
        self.stop_signal: int | None = None
        self.name = files.name_of(stream)
        self._read_available = cast(io.BufferedReader, stream).read1 if hasattr(stream, "read1") else stream.read
        self._poller = select.poll()
        self._poller.register(stream, select.POLLIN)
        self._waited_seconds = 0.0
        self._has_read = self._has_ended = False

    @contextmanager
    def stop_on_signal(self) -> Iterator[Self]:
        """Inside it, SIGINT and SIGTERM only set `stop_signal`. A signal that the process ignores stays ignored."""

        def record_signal(number: int, _: object) -> None:
            self.stop_signal = self.stop_signal or number

        numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def read(self, size: int | None = None, /) -> bytes:
        if not size or size < 0:
            raise io.UnsupportedOperation("size must be positive")
        block = bytearray()
        while not self._has_ended and len(block) < size:
            if self._waited_seconds >= _PAUSE_SECONDS and self._can_identify(block):
                if block:
                    break
                self._waited_seconds = 0
                return PAUSE
            self._has_ended = self.stop_signal is not None  # One last read takes what the pipe still holds.
            if self._wait_readable(0 if self._has_ended else _PAUSE_SECONDS):
                available = self._read_available(size)
                block += available
                self._has_ended |= not available
        self._has_read = True
        return bytes(block)

    def _can_identify(self, block: bytearray) -> bool:
        return self._has_read or len(block) >= _HEAD_BYTES or b"}\n" in block

    def _wait_readable(self, timeout_seconds: float) -> bool:
        started = time.monotonic()
        is_readable = bool(self._poller.poll(timeout_seconds * 1000))
        self._waited_seconds += time.monotonic() - started
        return is_readable
