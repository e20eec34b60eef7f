"""Marks each span that starts inside a run, so that it joins that run by whichever way it reaches a log."""

import threading
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from tallystick.agent import context
from tallystick.otel import dialects


@dataclass(eq=False)
class Place:
    run: Any
    own_span: str | None = None
    """For a span that mirrors one of the run's own records."""
    marks: dict[str, str] = field(default_factory=dict)
    """Also kept here, since a span with many attributes drops some."""


# A place lives as long as its span, which holds it.
places: weakref.WeakValueDictionary[int, Place] = weakref.WeakValueDictionary()

_latest: ContextVar["weakref.ref[Any] | None"] = ContextVar("tallystick span", default=None)
_joined: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def settle(span: Any, place: Place) -> None:
    places[span.get_span_context().span_id] = span.tallystick_place = place


class _Joiner(SpanProcessor):
    def on_start(self, span: Any, parent_context: object = None) -> None:
        if span.instrumentation_scope and span.instrumentation_scope.name == dialects.OWN_SCOPE:
            return
        above = places.get(span.parent.span_id) if span.parent else None
        # A framework may start a child in a thread of its own. But a paused generator's span is not its consumer's.
        inherited = above.run if above and not above.own_span and not above.run.has_been_left else None
        if not (run := context.current() or inherited):
            return
        place = Place(run, marks={dialects.RUN: run.id})
        if not above or above.run is not run:
            place.marks[dialects.PARENT] = context.span_in(run) or run._trail.root
        elif above.own_span:
            place.marks[dialects.PARENT] = above.own_span
        settle(span, place)
        span.set_attributes(place.marks)
        _latest.set(weakref.ref(span))


def join_spans_of(provider: Any) -> None:
    with _lock:
        if provider not in _joined:
            _joined.add(provider)
            provider.add_span_processor(_Joiner())


def claim_the_open_span(run: Any, own_span: str) -> None:
    """Tells the framework's span around one of the run's own steps that the two may be one call.

    Some instrumentations never make their spans current, so the last to start here is told as well.
    """
    latest = _latest.get()
    for span in (trace.get_current_span(), latest and latest()):
        place = places.get(span.get_span_context().span_id) if span and span.is_recording() else None
        if span and place and place.run is run and not place.own_span and dialects.SAME_AS not in place.marks:
            place.marks[dialects.SAME_AS] = own_span
            span.set_attribute(dialects.SAME_AS, own_span)
