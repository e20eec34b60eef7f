"""A run's budgets, cancellation and sequence numbers across `fork`."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from tallystick import Refused, current_run
from tallystick.evidence.topology import sequence_of

from payments import assert_sound

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")


def run_children(target, child_count, *, is_concurrent=False):
    children = [FORK.Process(target=target) for _ in range(child_count)]
    for child in children:
        child.start()
        if not is_concurrent:
            child.join()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * child_count


def call_model(run, call_count):
    with suppress(Refused):
        for _ in range(call_count):
            with run.inference("model") as call:
                call.usage(cost_usd=0.25)


@pytest.mark.parametrize(
    ("budgets", "is_concurrent"), [({"steps": 8}, False), ({"steps": 8}, True), ({"cost_usd": 2}, False)]
)
def test_children_share_the_budget(recorder, own_log, budgets, is_concurrent):
    with recorder.run("refunds", budgets=budgets) as run:
        call_model(run, 1)
        run_children(lambda: call_model(run, 5), 4, is_concurrent=is_concurrent)
        with pytest.raises(Refused, match="budget_exhausted"), run.tool("lookup"):
            pass
    verdict = assert_sound(own_log, run)
    assert (verdict.model_calls, verdict.cost) == (8, 2)


def test_concurrent_children_take_each_step_once(recorder):
    barrier, step_counts = FORK.Barrier(3), FORK.SimpleQueue()

    def take_all_steps():
        step_count = 0
        barrier.wait()
        with suppress(Refused):
            while True:
                run._allowance.take_step("model")
                step_count += 1
        step_counts.put(step_count)

    with recorder.run("refunds", budgets={"steps": 60_000}) as run:
        run_children(take_all_steps, 3, is_concurrent=True)
    assert sum(step_counts.get() for _ in range(3)) == 60_000


def test_children_do_not_repeat_sequence_numbers(recorder, own_log):
    with recorder.run("refunds") as run:
        run_children(lambda: call_model(run, 5), 3, is_concurrent=True)
    assert sorted(sequence_of(event) for _, event in own_log.show(run.id).events) == list(range(1, 19))


def test_cancellation_in_the_parent_stops_a_running_child(recorder, own_log):
    is_cancelled = FORK.Event()
    with recorder.run("refunds") as run:
        child = FORK.Process(target=lambda: is_cancelled.wait() and call_model(run, 1))
        child.start()
        run.cancel()
        is_cancelled.set()
        child.join()
    assert assert_sound(own_log, run).model_calls == 0


def test_cancellation_in_a_grandchild_stops_the_parent(recorder):
    with recorder.run("refunds") as run:
        run_children(lambda: run_children(run.cancel, 1), 1)
        with pytest.raises(Refused, match="cancelled"), run.tool("lookup"):
            pass


def run_script(script, home):
    environment = os.environ | {"TALLYSTICK_HOME": str(home), "PYTHONWARNINGS": "ignore"}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=120)


def test_framework_spans_in_children_count_once_against_the_budget(own_log):
    script = """
import os, tallystick
from opentelemetry import trace

def emit_span():
    trace.get_tracer("framework").start_span("chat", attributes={"gen_ai.operation.name": "chat"}).end()

tallystick.instrument()
with tallystick.Recorder().run("refunds", budgets={"steps": 4}) as run:
    emit_span()
    for _ in range(3):
        if not os.fork():
            emit_span()
            os._exit(0)
        os.wait()
        try:
            with run.tool("lookup"):
                print("allowed", flush=True)
        except tallystick.Refused as refused:
            print(refused.stop_reason)
"""
    assert run_script(script, own_log.home).split() == ["allowed", "allowed", "budget_exhausted"]


def test_child_takes_no_step_if_the_budget_cannot_be_shared(own_log):
    script = """
import os, tallystick, tempfile
with tallystick.Recorder().run("refunds") as run:
    tempfile.tempdir = os.environ["TALLYSTICK_HOME"] + "/missing"
    if not os.fork():
        try:
            run.tool("lookup").__enter__()
        except tallystick.Refused as refused:
            print(refused, flush=True)
        os._exit(0)
    os.wait()
"""
    assert "could not share the run's budgets" in run_script(script, own_log.home)


def test_forked_worker_is_in_no_run_once_its_parent_has_left_the_run(recorder):
    parent_end, child_end = FORK.Pipe()

    def serve_requests():
        while child_end.recv():
            child_end.send(current_run() and current_run().id)

    def get_worker_run_id():
        parent_end.send(True)
        assert parent_end.poll(60)
        return parent_end.recv()

    with recorder.run("refunds", tenant="shop-1") as run:
        (worker := FORK.Process(target=serve_requests, daemon=True)).start()
        run_id_inside = get_worker_run_id()
    with recorder.run("refunds", tenant="shop-2"):
        run_id_after = get_worker_run_id()
    parent_end.send(False)
    worker.join()
    assert (run_id_inside, run_id_after) == (run.id, None)
