"""`instrument()` and the spans of our own runs. A tracer provider is set once, so each case is a process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tallystick import Log, verify

from observed_agents import QUIET
from serving import Collector
from spans import counts
from support import ROOT, assert_nowhere

PRELUDE = """
import asyncio, contextlib, json, sys, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import tallystick, observed_agents
from payments import ORDER, Payments
from spans import chat

tracer = trace.get_tracer("app")

def own_back_end(exporter=None):
    exporter = exporter or InMemorySpanExporter()
    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))
    return exporter

def without_frameworks():
    from tallystick.agent.tracing import frameworks
    frameworks._is_installed = lambda name: False
"""


def program(text, tmp_path, *, quiet=True, **environment):
    paths = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")])
    }
    settings = os.environ | QUIET | paths | {"TALLYSTICK_HOME": str(tmp_path / "home")} | environment
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(text)]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr if quiet or done.returncode else "") == (0, "")
    return done


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "langgraph"])
def test_one_line_records_a_real_framework_alone_and_inside_a_run(framework, tmp_path):
    done = program(
        f"""
        def lookup(order: str) -> str:
            "CANARY"
            if fails:
                raise RuntimeError("CANARY")
            if run := tallystick.current_run():
                run.effect(Payments().action(), **ORDER)
            return "CANARY"

        with observed_agents.scripted_model() as url:
            agent = observed_agents.{framework}(url, lookup)
            assert tallystick.instrument() == tallystick.instrument() == []
            for fails in (True, False):
                with contextlib.suppress(Exception):
                    agent()
            with tallystick.Recorder().run("mine", tenant="CANARY") as run:
                agent()
        """,
        tmp_path,
    )
    log = Log(tmp_path / "home")
    joined, alone, failed = log.runs()
    assert (counts(failed), failed.stop_reason) == ((1, 100, 10, 1, 1), "internal_error")
    assert (counts(alone), alone.stop_reason, alone.complete) == ((2, 200, 20, 1, 0), "completed", False)
    assert (counts(joined), joined.workflow, joined.complete) == ((2, 200, 20, 1, 0), "mine", True)
    assert joined.cost == alone.cost
    assert framework == "langgraph" or (alone.workflow, float(alone.cost)) == ("refunds", 0.000042)
    assert verify(log.bundle(joined.run_id), log.trust).findings == log.audit().findings == []
    assert_nowhere("CANARY", log, done.stdout)


def test_it_names_a_missing_instrumentor(tmp_path):
    done = program(
        """
        from tallystick.agent.tracing import frameworks
        frameworks._is_installed = lambda name: name == "langchain-core"
        print(tallystick.instrument())
        """,
        tmp_path,
        quiet=False,
    )
    assert "openinference-instrumentation-langchain" in done.stdout
    assert "install openinference-instrumentation-langchain" in done.stderr


def test_an_existing_provider_goes_on_and_only_agents_are_recorded(tmp_path):
    program(
        """
        exporter, _ = own_back_end(), without_frameworks()
        provider = trace.get_tracer_provider()
        tallystick.instrument()
        for calls_a_model in (False, True):
            with tracer.start_as_current_span("request"):
                tracer.start_span("query").end()
                if calls_a_model:
                    tracer.start_span("chat", attributes=chat(prompt="CANARY")).end()
        assert trace.get_tracer_provider() is provider
        assert len(exporter.get_finished_spans()) == 5
        assert exporter.get_finished_spans()[3].attributes["prompt"] == "CANARY"
        """,
        tmp_path,
    )
    log = Log(tmp_path / "home")
    assert ([(counts(run), run.stop_reason) for run in log.runs()], log.size) == (
        [((1, 100, 10, 0, 0), "completed")],
        4,
    )


def test_a_call_that_both_record_counts_once_and_spans_spend_the_budget(tmp_path):
    program(
        """
        without_frameworks(), tallystick.instrument()
        with tallystick.Recorder().run("mine", budgets={"cost_usd": 1}) as run:
            with run.inference("gpt-4o-mini"):
                span = tracer.start_span("chat")
                span.set_attributes({f"message.{number}": "" for number in range(200)} | chat())
                span.end()
            with tracer.start_as_current_span("chat", attributes=chat(0)), run.inference("gpt-4o-mini") as call:
                call.usage(input_tokens=100, output_tokens=10, cost_usd=0.25)
            tracer.start_span("chat", attributes=chat(10**7)).end()
            try:
                run.effect(Payments().action(), **ORDER)
            except tallystick.Refused as refused:
                run.stop(refused.stop_reason)
        """,
        tmp_path,
    )
    (run,) = Log(tmp_path / "home").runs()
    assert (counts(run)[:3], run.stop_reason, run.ok) == ((3, 10**7 + 200, 30), "budget_exhausted", True)
    assert float(run.cost) == 1.750027


def test_a_resumed_run_counts_a_call_once_and_its_spans_go_on_spending_the_budget(tmp_path):
    program(
        """
        without_frameworks(), tallystick.instrument()
        recorder, requests = tallystick.Recorder(), []
        for order in (1, 2):
            with contextlib.suppress(tallystick.AwaitingApproval), recorder.run(f"order_{order}") as run:
                with run.inference("gpt-4o-mini") as call:
                    tracer.start_span("chat", attributes=chat(4 * 10**6)).end()
                    call.usage(input_tokens=4 * 10**6, cost_usd=0.6 if order == 1 else None)
                run.effect(Payments().action(approval=True), resource=order, proposal=1, approval=requests.append)
        with recorder.resume(requests[0]):
            pass
        with contextlib.suppress(tallystick.Refused), recorder.resume(requests[1], budgets={"cost_usd": 1}) as run:
            tracer.start_span("chat", attributes=chat(4 * 10**6)).end()
            run.effect(Payments().action(), **ORDER)
        """,
        tmp_path,
    )
    ended = [(run.stop_reason, round(float(run.cost), 2)) for run in Log(tmp_path / "home").runs()]
    assert ended == [("budget_exhausted", 1.2), ("completed", 0.6)]


def test_a_run_appears_in_the_programs_own_back_end_under_the_ambient_trace(tmp_path):
    done = program(
        """
        exporter, recorder = own_back_end(), tallystick.Recorder()

        def in_a_thread(run):
            with contextlib.suppress(KeyError), run.tool("in_a_thread"):
                raise KeyError("CANARY")

        async def main():
            with tracer.start_as_current_span("request") as request:
                async with recorder.run("mine", tenant="CANARY", caller="CANARY") as run:
                    with run.tool("lookup"):
                        tracer.start_span("query").end()
                    thread = threading.Thread(target=in_a_thread, args=[run])
                    thread.start(), thread.join()
                    await run.effect(Payments().action(), **ORDER)
                assert trace.get_current_span() is request
                with contextlib.suppress(tallystick.AwaitingApproval), recorder.run("paused") as run:
                    run.effect(Payments().action(approval=True), resource=2, proposal=1)
                with tallystick.Recorder(spans=False).run("unseen"):
                    pass

        asyncio.run(main())
        print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
        """,
        tmp_path,
    )
    spans, log = json.loads(done.stdout), Log(tmp_path / "home")
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert {(names.get(span["parent_id"]), span["name"]) for span in spans} == {
        (None, "request"),
        ("request", "agent.run"),
        *(("agent.run", name) for name in ("agent.state.transition", "agent.tool.call", "agent.human.interaction")),
        *(("agent.tool.call", name) for name in ("query", "agent.policy.decision", "agent.external.effect")),
        ("agent.external.effect", "agent.postcondition.readback"),
    }
    (run,) = log.runs(workflow="mine")
    assert {span["context"]["trace_id"] for span in spans} == {f"0x{run.trace_id}"}
    assert (run.complete, sum(span["name"] == "agent.run" for span in spans)) == (True, 2)
    assert [span["attributes"]["error.type"] for span in spans if span["status"]["status_code"] == "ERROR"] == [
        "NOT_FOUND"
    ]
    assert "CANARY" not in done.stdout
    assert run.tenant not in done.stdout


def test_a_span_processor_that_fails_stops_no_effect(tmp_path):
    program(
        """
        class Broken(SpanProcessor):
            def on_end(self, span):
                raise RuntimeError
        own_back_end(), trace.get_tracer_provider().add_span_processor(Broken())
        with tallystick.Recorder().run("mine") as run:
            run.effect(Payments().action(), **ORDER)
        """,
        tmp_path,
        quiet=False,
    )
    assert [(run.stop_reason, run.complete) for run in Log(tmp_path / "home").runs()] == [("completed", True)]


@pytest.mark.parametrize("also_in_process", [False, True])
def test_spans_that_reach_the_collector_by_otlp_join_their_run_once(also_in_process, tmp_path):
    with Collector(tmp_path).running() as collector:
        token = collector.token("ingest", tenant="shop-1")
        program(
            f"""
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            own_back_end(OTLPSpanExporter("{collector.url}/v1/traces", headers={{"authorization": "Bearer {token}"}}))
            if {also_in_process}:
                without_frameworks(), tallystick.instrument()
            tracer.start_span("chat", attributes=chat(7)).end()
            with tallystick.Recorder().run("mine", tenant="shop-1") as run, run.tool("think"):
                tracer.start_span("chat", attributes=chat()).end()
            """,
            tmp_path,
            TALLYSTICK_URL=collector.url,
            TALLYSTICK_TOKEN=token,
        )
    runs = list(collector.log.runs(tenant="shop-1"))
    assert [(counts(run), run.ok) for run in runs] == [((1, 100, 10, 1, 0), True), ((1, 7, 10, 0, 0), True)]
    assert (runs[0].complete, collector.log.size) == (True, 8)


def test_a_forked_worker_loses_no_span(tmp_path):
    program(
        """
        import multiprocessing
        without_frameworks(), tallystick.instrument()
        fork = multiprocessing.get_context("fork")
        worker = fork.Process(target=lambda: tracer.start_span("", attributes=chat()).end())
        worker.start(), worker.join()
        """,
        tmp_path,
    )
    assert [run.model_calls for run in Log(tmp_path / "home").runs()] == [1]


def test_runs_in_generators_keep_their_spans_and_leave_the_context_as_it_was(tmp_path):
    program(
        """
        without_frameworks(), tallystick.instrument()
        def stream():
            with tallystick.Recorder().run("streaming"):
                yield
        one, other = stream(), stream()
        next(one), next(other)
        tracer.start_span("the consumer's", attributes=chat()).end()
        list(one), list(other)
        assert trace.get_current_span() is trace.INVALID_SPAN
        """,
        tmp_path,
    )
    assert [run.model_calls for run in Log(tmp_path / "home").runs(workflow="streaming")] == [0, 0]


def test_a_pause_in_langgraph_puts_no_raw_value_in_the_programs_back_end(tmp_path):
    program(
        """
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, StateGraph
        from tallystick.hooks.langgraph import Effect, guarded, pending
        exporter, _ = own_back_end(), tallystick.instrument()

        @guarded(Payments().action(approval=True))
        def refund(order: str) -> Effect:
            "Refunds an order."
            return Effect(resource=order, proposal=1)

        asked = {"order": "CANARY"}  # On a line of its own, since a stack trace quotes the source.
        graph = StateGraph(dict).add_node("pay", lambda _: refund.invoke(asked)).add_edge(START, "pay")
        with tallystick.Recorder().run("mine", tenant="CANARY", caller="CANARY"):
            paused = graph.compile(InMemorySaver()).invoke({}, {"configurable": {"thread_id": "1"}})
        assert [request["resource"] for request in pending(paused)] == ["CANARY"]
        spans = [span.to_json() for span in exporter.get_finished_spans()]
        assert any('"refund"' in span for span in spans)
        assert not [span for span in spans if "CANARY" in span]
        """,
        tmp_path,
    )
    assert [(run.status, run.tool_calls, run.tool_errors) for run in Log(tmp_path / "home").runs()] == [
        ("suspended", 1, 0)
    ]
