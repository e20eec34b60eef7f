"""Which run, and which tool in it, the code that is running now belongs to.

A wrong run could mean another tenant's payment, so wherever it is in doubt the answer is None.
"""

import inspect
import itertools
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

from tallystick.agent.jobs import clear_in_new_threads, is_job_context, walk_stack
from tallystick.service.threads import is_in_a_loop

P = ParamSpec("P")
T = TypeVar("T")

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_POOLS = ("concurrent.futures.process", "multiprocessing.pool")

_serials = itertools.count()


class Scope:
    """An open `with` block. Closing marks it, and resets nothing: a generator may be closed from another context."""

    __slots__ = ("frame", "in_generator", "outer", "run", "serial", "span", "task", "thread")

    def __init__(self, run: Any, span: str, frame: FrameType | None = None) -> None:
        """`frame` is that of the code which entered a run. A tool's scope has none."""
        self.run, self.span, self.frame, self.in_generator = run, span, frame, False
        self.thread = threading.current_thread()
        self.outer = _get_innermost_scope(self.thread)
        _scope.set(self)
        if frame:
            self.frame = frame = _with_statement(frame)
            self.serial, self.in_generator = next(_serials), bool(frame.f_code.co_flags & _GENERATOR)
            if self.in_generator:
                self.task = _task()
                _generators[frame] = [*_generators.get(frame, ()), self]

    def close(self) -> None:
        frame, self.frame, self.run, self.outer = self.frame, None, None, _first_open(self.outer)
        if (
            frame
            and self.in_generator
            and (others := [each for each in _generators.pop(frame, ()) if each is not self])
        ):
            _generators[frame] = others


_scope: ContextVar[Scope | None] = ContextVar("tallystick", default=None)
_generators: dict[FrameType, list[Scope]] = {}
"""The runs that are open in generators, which have no context but that of whoever advances them."""


def _first_open(scope: Scope | None) -> Scope | None:
    while scope and (scope.run is None or scope.run.has_been_left):
        scope = scope.outer
    return scope


def _get_innermost_scope(thread: threading.Thread) -> Scope | None:
    """Returns the innermost open scope, or None if the current thread, `thread`, inherited it."""
    latest = _scope.get()
    scope = _first_open(latest)
    if latest and scope and latest.thread is not thread and not is_job_context(_scope):
        _scope.set(None)  # So that a job which this thread submits does not receive the scope either.
        return None
    return scope


def _open_scopes() -> Iterator[Scope]:
    scope = _get_innermost_scope(threading.current_thread())
    while scope:
        yield scope
        scope = _first_open(scope.outer)


def _with_statement(frame: FrameType) -> FrameType:
    """Past `contextlib`, and the generators that it drives, whose block is their caller's."""
    while (caller := frame.f_back) and (
        _module(frame) == "contextlib" or (frame.f_code.co_flags & _GENERATOR and _module(caller) == "contextlib")
    ):
        frame = caller
    return frame


def _module(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


def _task() -> int:
    return id(sys.modules["asyncio"].current_task()) if is_in_a_loop() else threading.get_ident()


def current() -> Any:
    runs = [scope for scope in _open_scopes() if scope.frame and (run := scope.run) and not run._trail.has_owner_left]
    if _generators:
        depths = {frame: depth for depth, frame in enumerate(walk_stack(sys._getframe()))}
        for frame, depth in depths.items():
            if opened := _generators.get(frame):  # It is running now. Only a run entered from within it is nearer.
                newer = (each for each in runs if not each.in_generator and each.serial > opened[-1].serial)
                return next((each for each in newer if depths.get(each.frame or frame, 0) < depth), opened[-1]).run
        # So any generator here is paused. Its consumer is outside it; a new task may have come from either of them.
        runs = [each for each in runs if not (each.in_generator and each.task == _task())]
        if len(runs) > 1 and runs[0].in_generator:
            return None
    return runs[0].run if runs else None


def enclosing(run_id: str) -> Any:
    """The run with this id, if this code is inside its block, however many other runs are nearer."""
    return next((run for scope in _open_scopes() if (run := scope.run) and run.id == run_id), None)


def span_in(run: Any) -> str | None:
    """The innermost open span of this run."""
    scope = _scope.get()
    while scope and scope.run is not run:
        scope = scope.outer
    return scope.span if scope else None


def carrying(run: Any, span: str, function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def carried(*arguments: P.args, **named: P.kwargs) -> T:
        scope = Scope(run, span, sys._getframe())
        try:
            return function(*arguments, **named)
        finally:
            scope.close()

    @wraps(function)
    async def await_in_scope(*arguments: P.args, **named: P.kwargs) -> Any:
        scope = Scope(run, span, sys._getframe())
        try:
            return await cast("Awaitable[Any]", function(*arguments, **named))
        finally:
            scope.close()

    return cast("Callable[P, T]", await_in_scope) if inspect.iscoroutinefunction(function) else carried


def _leave_runs_to_the_parent() -> None:
    """A pool's worker is forked during whichever run first needs it, and then serves all the others."""
    if any(_module(frame) in _POOLS for frame in walk_stack(sys._getframe())):
        _scope.set(None)
        _generators.clear()


os.register_at_fork(after_in_child=_leave_runs_to_the_parent)
if getattr(sys.flags, "thread_inherit_context", False):
    clear_in_new_threads(_scope)


@cache
def patch_executor_submit() -> None:
    """Binds each job of every `ThreadPoolExecutor` to the run that submits it. The worker threads get no run."""
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(submit)
    def submit_bound_job(pool: ThreadPoolExecutor, function: Any, /, *arguments: Any, **named: Any) -> Any:
        run = current()
        return submit(pool, run.bind(function) if run else function, *arguments, **named)

    ThreadPoolExecutor.submit = submit_bound_job  # type: ignore[method-assign,assignment]


def can_await(frame: FrameType) -> bool:
    """Whether the code that made a call is async, as a plain function that is called on a loop's thread is not."""
    while frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back  # A comprehension or a lambda.
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
