"""The SDK: recording beside the OpenTelemetry SDK, and the guard's own cost."""

import subprocess
import sys
import time
from statistics import median

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import tallystick

from bench import ROUNDS, row

BURST = 500  # Events between flushes: fewer than either side buffers, so the caller never waits.
BURSTS = 20
NOT_ATTRIBUTES = {"event_name", "occurred_at", "trace_id", "span_id", "parent_span_id"}  # A span has its own.


class Encoding(SpanExporter):
    """Encodes as an OTLP exporter does, and sends nothing."""

    def export(self, spans):
        encode_spans(spans).SerializeToString()
        return SpanExportResult.SUCCESS


def tool(run):
    with run.tool("lookup_order"):
        pass


def inference(run):
    with run.inference("small-model-1") as call:
        call.usage(input_tokens=1200, output_tokens=80, cost_usd=0.0048)


def transition(run):
    run.state("working")


def flattened(record, prefix=""):
    for name, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        elif name not in NOT_ATTRIBUTES:
            yield prefix + name, value


def microseconds(record, flush):
    """For one event: the caller's time, and the CPU of all threads until it is flushed."""
    in_caller, cpu = 0, time.process_time()
    for _ in range(BURSTS):
        started = time.perf_counter()
        for _ in range(BURST):
            record()
        in_caller += time.perf_counter() - started
        flush()
    return [seconds / (BURST * BURSTS) * 1e6 for seconds in (in_caller, time.process_time() - cpu)]


def recording(bench):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Encoding(), schedule_delay_millis=60_000))
    tracer = provider.get_tracer("bench")
    for step in (tool, inference, transition):
        home = bench.scratch()
        with tallystick.Recorder(home) as recorder, recorder.run("refunds", tenant="shop", caller="clerk") as run:
            step(run)
            recorder.flush()
            attributes = dict(flattened(tallystick.Log(home).show(run.id).events[-1][1]))

            def span(attributes=attributes):
                with tracer.start_as_current_span("step", attributes=attributes):
                    pass

            rounds = [
                (*microseconds(lambda: step(run), recorder.flush), *microseconds(span, provider.force_flush))  # noqa: B023
                for _ in range(ROUNDS)
            ]
        ours, ours_in_all, theirs, theirs_in_all = map(median, zip(*rounds, strict=True))
        row(f"Recording, {step.__name__}: time in the caller", ours, theirs, "us", "<= 0.5", digits=1)
        row(f"Recording, {step.__name__}: all CPU until durable", ours_in_all, theirs_in_all, "us", "<= 0.5")
    provider.shutdown()


PAID = {}
refund = tallystick.Action(
    "refund",
    commit=lambda request: PAID.update({request.idempotency_key: request.proposal}),
    observe=lambda request: PAID.get(request.idempotency_key),
    policy=lambda request: True,
)


def guard(bench):
    """The target is a dict, so all of the time is the guard's and the service's."""
    home, state = bench.scratch(), bench.scratch()

    def milliseconds(action, prefix):
        times = []
        for number in range(500):
            with recorder.run("refunds", tenant="shop") as run:
                started = time.perf_counter()
                run.effect(action, resource=f"{prefix}-{number}", proposal={"cents": 1999})
                times.append(time.perf_counter() - started)
        return median(times) * 1000

    with tallystick.Recorder(home) as recorder:
        row("The guard, for an effect in process", milliseconds(refund, "here"), None, "ms", digits=1)
        row("The guard, for a retry in process", milliseconds(refund, "here"), None, "ms", digits=1)
        words = [
            "service",
            f"{__file__}:refund",
            "--issuer",
            "payments",
            "--state",
            state,
            "--port",
            "0",
            "--home",
            home,
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "tallystick", *words], stdout=subprocess.PIPE, text=True
        ) as service:
            try:
                url = service.stdout.readline().split()[-1]
                tallystick.Log(home).add_trust(state / "trust.json")
                served = tallystick.Action("refund", url=url, token=(state / "agent.token").read_text())
                row("The guard, for an effect served on loopback", milliseconds(served, "there"), None, "ms", digits=1)
            finally:
                service.terminate()
