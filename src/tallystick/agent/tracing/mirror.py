"""A run's events as spans in the program's own tracing back end. Confidential fields stay out."""

import logging
import time
import weakref
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any, ParamSpec

from opentelemetry import context as ambient, trace

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.contract.version import VERSION
from tallystick.contract.vocabulary import is_completed
from tallystick.otel import dialects

P = ParamSpec("P")

logger = logging.getLogger("tallystick")

_TYPES = {kind.name: kind for kind in catalog.EVENTS}
_OPERATIONS = {catalog.RUN.name: "invoke_agent", catalog.INFERENCE.name: "chat", catalog.TOOL.name: "execute_tool"}
_LEFT_OUT = {"schema_version", "event_name", "occurred_at", "trace_id", "parent_span_id"}
_CONVENTIONAL = {
    "run_id": dialects.RUN,
    "workflow_id": "gen_ai.agent.name",
    "provider": "gen_ai.provider.name",
    "model": "gen_ai.request.model",
    "response_model": "gen_ai.response.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}


_left: weakref.WeakKeyDictionary[trace.Span, ambient.Context] = weakref.WeakKeyDictionary()
"""The spans of blocks that have been left, each with what was around it."""


def _harmless(method: Callable[P, None]) -> Callable[P, None]:
    """The program's span processors run in here, and their faults must not stop a run or an effect."""

    @wraps(method)
    def guarded(*arguments: P.args, **named: P.kwargs) -> None:
        try:
            method(*arguments, **named)
        except Exception as error:
            logger.warning("A span could not be given to the tracer provider (%s).", type(error).__name__)

    return guarded


class Mirror:
    def __init__(self, run: Any, provider: Any) -> None:
        self._run, self._tracer = run, provider.get_tracer(dialects.OWN_SCOPE, VERSION)
        self._open: dict[str, tuple[trace.Span, ambient.Context]] = {}
        self._effects: dict[str, trace.Span] = {}
        self._joining: Any = None
        self.trace_id: str | None = None
        if hasattr(provider, "add_span_processor") and find_spec("opentelemetry.sdk"):
            from tallystick.agent.tracing import joining

            joining.join_spans_of(provider)
            self._joining = joining

    @_harmless
    def open(self, name: str, span_id: str, parent: str | None) -> None:
        """Starts a block's span under the ambient one, and makes it the ambient one."""
        outer = ambient.get_current()
        if self._joining and parent:
            self._joining.claim_the_open_span(self._run, span_id)
        here = trace.get_current_span().get_span_context()
        # A function that is bound to the run has no ambient span in another thread.
        is_astray = parent is not None and f"{here.trace_id:032x}" != self.trace_id
        span = self._tracer.start_span(name, self._under(parent) if is_astray else None)
        if not parent and span.get_span_context().is_valid:
            self.trace_id = f"{span.get_span_context().trace_id:032x}"
        if self._joining and span.is_recording():
            self._joining.settle(span, self._joining.Place(self._run, span_id))
        self._open[span_id] = span, outer
        ambient.attach(trace.set_span_in_context(span))

    def leave(self, span_id: str) -> None:
        """Not by `detach`, which fails for a generator that is closed from another context."""
        span, outer = self._open.get(span_id, (None, None))
        if not span or outer is None:
            return
        _left[span] = outer
        if trace.get_current_span() is span:
            while (further := _left.get(trace.get_current_span(outer))) is not None:  # Generators end in any order.
                outer = further
            ambient.attach(outer)

    @_harmless
    def record(self, record: Json) -> None:
        if not (kind := _TYPES.get(record.get("event_name", ""))) or kind is catalog.SPAN or kind.signed:
            return
        self.leave(record["span_id"])
        span, _ = self._open.pop(record["span_id"], (None, None))
        if not span:
            began = instants.parse(record["occurred_at"]) if "duration_ms" in record else time.time_ns()
            span = self._tracer.start_span(kind.name, self._under(record["parent_span_id"]), start_time=began)
            if "effect_id" in record:
                self._effects[record["span_id"]] = span
        if span.is_recording():
            span.set_attributes(_attributes(kind.name, kind.split(record)[0]))
            if code := _failure(record):
                span.set_attribute("error.type", code)
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    @_harmless
    def close(self, root: str) -> None:
        """A run that is suspended has no record to end its span."""
        if span := self._open.pop(root, (None, None))[0]:
            span.set_attributes({dialects.RUN: self._run.id, "tallystick.suspended": True})
            span.end()

    def _under(self, parent: str | None) -> ambient.Context | None:
        span = self._open.get(parent or "", (None, None))[0] or self._effects.get(parent or "")
        return trace.set_span_in_context(span) if span else None


def _attributes(name: str, body: Json) -> Json:
    attributes: Json = {"gen_ai.operation.name": _OPERATIONS[name]} if name in _OPERATIONS else {}
    for key, value in (body | body.get("telemetry", {})).items():
        if key not in _LEFT_OUT and isinstance(value, str | int | float):
            attributes[key if "." in key else _CONVENTIONAL.get(key, f"tallystick.{key}")] = value
    if tool := body.get("agent.tool.id"):
        attributes["gen_ai.tool.name"] = tool
    return attributes


def _failure(record: Json) -> str | None:
    if record["event_name"] == catalog.RUN.name:
        return None if is_completed(record["stop_reason"]) else str(record["stop_reason"])
    status = record.get("status") or record.get("agent.tool.status")
    return str(record.get("error_code", status)) if status in ("error", "timeout", "mismatched") else None
