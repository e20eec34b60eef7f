"""Makes buffered records durable on SIGTERM, and then lets the signal do what it would have done.

The handler wraps the disposition that it finds: it calls the program's handler, or restores the default and raises the
signal again. Python runs it on the main thread between any two bytecodes, so each of its waits has a timeout.
"""

import _signal  # type: ignore[import-not-found]  # Unlike `signal`, it does not convert a handler that is an integer.
import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from tallystick.log.connections import busy

_TIMEOUT_SECONDS = 2
"""How long the handler waits for the log before it writes to the spool instead."""


@dataclass
class _State:
    is_buffering_unsafe: bool = False
    """True if the process could end without the handler running again."""
    was_received: bool = False
    is_deferred: bool = False
    """True from a fatal signal that interrupted a write until that write has finished."""


state = _State()
_fork = threading.local()


@dataclass(eq=False)
class _Handler:
    previous: Any
    flush: Callable[[], object]
    spool: Callable[[], object]
    process_id: int | None = None
    """Of the process that installed it."""

    def __del__(self) -> None:
        """Wraps the handler that has replaced this one. `signal.signal` drops the last reference before it returns."""
        if not sys.is_finalizing() and self.process_id == os.getpid() and not state.was_received:
            install_handler(self.flush, self.spool)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        state.was_received = state.is_buffering_unsafe = True
        is_fatal = self.previous is signal.SIG_DFL
        was_deferred, state.is_deferred = state.is_deferred, False
        if is_fatal and busy.depth and not was_deferred and _start_thread(_resend_after_timeout):
            state.is_deferred = True
            return
        try:
            if not busy.depth:
                _call_with_timeout(self.flush)
            self.spool()
        finally:
            if is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            else:
                self.previous(number, frame)


class _DefaultHandler(_Handler, int):
    """Wraps SIG_DFL and has its integer value, so `signal.getsignal` and `signal.signal` report SIG_DFL in its place.

    Programs test for SIG_DFL to decide whether to install a handler, and whether that handler must end the process.
    """

    def __new__(cls, *_: object) -> Self:
        return int.__new__(cls, signal.SIG_DFL)


def install_handler(flush: Callable[[], object], spool: Callable[[], object]) -> None:
    """Wraps the current disposition of SIGTERM if it is not wrapped, and updates `state.is_buffering_unsafe`.

    Args:
        flush: Writes every buffer to its log. It may block.
        spool: Writes every buffer to its spool. It must take no lock.
    """
    previous, is_unprotected = signal.getsignal(signal.SIGTERM), False
    if _get_installed_handler() is None and previous not in (signal.SIG_IGN, None):  # None is a handler in C.
        handler = (_DefaultHandler if previous is signal.SIG_DFL else _Handler)(previous, flush, spool)
        try:
            _signal.signal(signal.SIGTERM, handler)
            handler.process_id = os.getpid()
        except ValueError:  # Only the main thread can install a handler.
            is_unprotected = previous is signal.SIG_DFL
    state.is_buffering_unsafe = is_unprotected or state.was_received


def _get_installed_handler() -> _Handler | None:
    handler = _signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, _Handler) else None


def raise_deferred_signal() -> None:
    """Raises a SIGTERM that was deferred, once the main thread has finished the write that it interrupted."""
    if state.is_deferred and not busy.depth and threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGTERM)


def _resend_after_timeout() -> None:
    time.sleep(_TIMEOUT_SECONDS)
    if state.is_deferred:
        os.kill(os.getpid(), signal.SIGTERM)


def _call_with_timeout(function: Callable[[], object]) -> None:
    running = threading.Lock()

    def call_and_release() -> None:
        try:
            function()
        finally:
            running.release()

    running.acquire()
    if _start_thread(call_and_release):
        running.acquire(timeout=_TIMEOUT_SECONDS)


def _start_thread(function: Callable[[], object]) -> bool:
    """Returns whether a thread was started. `threading.Thread` takes locks that the interrupted code may hold."""
    with suppress(RuntimeError):  # The interpreter is shutting down, or the thread limit is reached.
        _thread.start_new_thread(function, ())
        return True
    return False


def _block_before_fork() -> None:
    """Python discards a signal that reaches its handler in a new child, as from `terminate()` just after `start()`."""
    is_default = isinstance(_get_installed_handler(), _DefaultHandler)
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if is_default else None


def _unblock_after_fork() -> None:
    if _fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _uninstall_in_child() -> None:
    """The child's buffers are empty. It installs its own handler if it buffers a record."""
    state.is_buffering_unsafe = state.was_received = state.is_deferred = False
    if (handler := _get_installed_handler()) is not None:
        signal.signal(signal.SIGTERM, handler.previous)
    _unblock_after_fork()


os.register_at_fork(before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_uninstall_in_child)
