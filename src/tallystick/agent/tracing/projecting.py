"""Projects finished spans in the process that made them, so that their content never leaves it."""

import logging
import os
from collections import OrderedDict
from functools import lru_cache

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from tallystick.agent.recorder import Recorder
from tallystick.agent.tracing.joining import places
from tallystick.contract import instants
from tallystick.contract.findings import Invalid
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.evidence.spans import facts_of
from tallystick.otel import dialects
from tallystick.otel.projection import Projector
from tallystick.otel.span import FAILED, Span, text_of

logger = logging.getLogger("tallystick")

_PARENTS_KEPT = 100_000


class Projecting(SpanProcessor):
    """A span in none of the dialects, such as a database query, is kept only if one that is kept hangs under it."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._process, self._may_freeze = os.getpid(), bool(os.environ.get("AWS_LAMBDA_FUNCTION_NAME"))
        self._parents: OrderedDict[int, None] = OrderedDict()

    def on_end(self, span: ReadableSpan) -> None:
        try:
            self._take(span)
        except Exception as error:  # It runs in the program's own code, which must go on.
            logger.error(
                "A span could not be recorded: %s", error if isinstance(error, Invalid) else type(error).__name__
            )

    def force_flush(self, timeout_millis: int = 0) -> bool:
        return self.recorder._courier.flush()

    def shutdown(self) -> None:
        self.force_flush()

    def _take(self, span: ReadableSpan) -> None:
        ids, parent = span.get_span_context(), span.parent
        scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
        if not ids or scope == dialects.OWN_SCOPE:
            return
        place = places.get(ids.span_id)
        fields = dialects.fields_of(span.attributes or {}, text_of) | dialects.fields_of(
            place.marks if place else {}, str
        )
        is_wanted = self._parents.pop(ids.span_id, False) is None
        if not is_wanted and not dialects.kind_of(fields):
            return
        if parent and "parent" not in fields:
            self._parents[parent.span_id] = None
            if len(self._parents) > _PARENTS_KEPT:
                self._parents.popitem(last=False)

        code = span.status.status_code.value
        last_event = (span.events[-1].attributes or {}) if code == FAILED and span.events else {}
        seen = Span(
            f"{ids.trace_id:032x}",
            f"{ids.span_id:016x}",
            f"{parent.span_id:016x}" if parent else "",
            span.start_time or 0,
            span.end_time or 0,
            code,
            bool(parent and parent.is_remote),
            fields,
            text_of(last_event.get(dialects.EXCEPTION)),
        )
        origin, recorder = dialects.origin_of(scope, span.resource.attributes, text_of), self.recorder
        if not place:
            courier = recorder._courier
            record = _projector(recorder._names, recorder._log.only_tenant).project(seen, origin)
        else:
            courier, record = place.run._trail.courier, _projector(place.run._trail.names, None).project(seen, origin)
            place.run._allowance.add_span(facts_of(record, instants.parse(record["occurred_at"])))
        courier.send(record)
        # A forked child leaves without running its exit handlers, and Lambda freezes a process between calls.
        if os.getpid() != self._process or (self._may_freeze and (not parent or parent.is_remote)):
            courier.flush()


@lru_cache(maxsize=16)
def _projector(names: Pseudonyms, tenant: str | None) -> Projector:
    return Projector(names, tenant)
