"""One line that records what an agent framework's spans say."""

import threading
from typing import Any

from tallystick.agent.recorder import Recorder
from tallystick.contract.findings import TallystickError
from tallystick.environment import require_extra

_lock = threading.Lock()
_processors: list[Any] = []


def instrument(recorder: Recorder | None = None) -> list[str]:
    """Spans inside a run join it. Any other trace with an agent, model or tool in it is a run in this recorder's log.

    Call it after your own OpenTelemetry set-up, if you have one. It returns the instrumentors that are missing.
    """
    require_extra("otel", "instrument()", "opentelemetry.sdk.trace", "genai_prices")
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

    from tallystick.agent.tracing import frameworks, joining, projecting

    with _lock:
        if not _processors:
            recorder = recorder or Recorder()
            if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                # A span that a caller has sampled out would be lost, and so would tokens after a long conversation's
                # messages, which some instrumentors write as an attribute each.
                roomy = SpanLimits(max_span_attributes=100_000)
                trace.set_tracer_provider(TracerProvider(sampler=sampling.ALWAYS_ON, span_limits=roomy))
            provider: Any = trace.get_tracer_provider()
            if not hasattr(provider, "add_span_processor"):
                raise TallystickError("the tracer provider takes no span processor; export OTLP to a collector instead")
            joining.join_spans_of(provider)
            _processors.append(projecting.Projecting(recorder))
            provider.add_span_processor(_processors[0])
        elif recorder:
            _processors[0].recorder = recorder
        return list(frameworks.switch_on())
