"""Tells a context that was copied for one job from a context that a thread inherited.

A thread can outlive the request that started it and serve other tenants, so an inherited context must not supply a run.
A context that an executor or an event loop enters for one job belongs to the code that submitted the job.
Python has no API that distinguishes the two, so this module inspects the stack. An unrecognised case is not a job.
"""

import gc
import sys
from collections.abc import Iterator
from contextvars import Context, ContextVar
from functools import partial
from types import BuiltinMethodType, FrameType
from typing import Any

from tallystick.service import threads

_JOB_RUNNERS = {
    threads.__name__: "_start.",
    "anyio._backends._asyncio": "WorkerThread.",
    "trio._threads": "to_thread_run_sync.",
}
"""By module, the qualified name prefix of code that runs each job in a copy of the submitter's context."""

_probe: ContextVar[None] = ContextVar("tallystick probe")


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields `frame` and then its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def is_job_context(variable: ContextVar[Any]) -> bool:
    """Returns whether the value of `variable`, which another thread set, reached this thread with a job."""
    callee = sys._getframe()
    for frame in walk_stack(callee):
        module = frame.f_globals.get("__name__")
        if module in _JOB_RUNNERS and frame.f_code.co_qualname.startswith(_JOB_RUNNERS[module]):
            return True
        if module != "concurrent.futures.thread":
            callee = frame
        elif frame.f_code.co_qualname == "_WorkItem.run" and _has_own_context(frame, callee):
            return True
    # A task has the context of the code that scheduled it, which is an inherited one if the loop itself runs in that.
    value = variable.get()
    return threads.is_in_a_loop() and all(each.get(variable) is not value for each in _walk_outer_contexts())


def _has_own_context(work_item_frame: FrameType, job_frame: FrameType) -> bool:
    """Returns whether a `ThreadPoolExecutor` job is `Context.run`, or a wrapper function that calls it."""
    if job_frame.f_globals.get("__name__") == "concurrent.futures._base":  # A done callback, which is outside the job.
        return False
    work_item = work_item_frame.f_locals["self"]
    job = getattr(work_item, "task", [None])[0] if sys.version_info >= (3, 14) else getattr(work_item, "fn", None)
    return _is_context_entry(job) or any(map(_is_context_entry, job_frame.f_locals.values()))


def _is_context_entry(value: object) -> bool:
    while type(value) is partial:
        value = value.func
    return type(value.__self__ if type(value) is BuiltinMethodType else value) is Context


def _walk_outer_contexts() -> Iterator[Context]:
    """Yields the contexts that this thread entered before the current one. Only `gc` exposes these references."""
    context = _find_referenced_context(_probe.set(None))
    while context is not None and (context := _find_referenced_context(context)) is not None:
        yield context


def _find_referenced_context(referrer: object) -> Context | None:
    return next((each for each in gc.get_referents(referrer) if isinstance(each, Context)), None)


def clear_in_new_threads(variable: ContextVar[Any]) -> None:
    """Sets `variable` to None in the context that each new thread inherits under `thread_inherit_context`.

    `is_job_context` alone is insufficient there: such a thread could submit a job with a copy of its inherited context.
    """

    def clear_variable(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "_thread.start_joinable_thread":
            context = getattr(getattr(arguments[0], "__self__", None), "_context", None)
            if isinstance(context, Context) and context.get(variable):
                context.run(variable.set, None)

    sys.addaudithook(clear_variable)
