import asyncio
import gc
import json
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import weakref
from contextlib import contextmanager, suppress

import pytest

from tallystick import Breaker, Charter, Decision, Log, Recorder, Refused, TallystickError, Trust, Verifier, current_run
from tallystick.contract import catalog
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import key_entry
from tallystick.delivery import courier
from tallystick.testing import FaultyService

from payments import ORDER, WHO, assert_sound, attempt, raising
from support import changed, paths

MARKER = "MARKER7f3a"
SCORE = {"type": "object", "additionalProperties": False, "properties": {"score": {"type": "number"}}}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def events(log, run, name):
    return [event for _, event in log.show(run.id).events if event["event_name"] == name]


@pytest.fixture
def verifier(own_log):
    key = PrivateKey()
    charter = {"workflows": {"refunds": {"verifiers": ["self", "review"]}}}
    charter["event_types"] = [{"name": "shop.score", "version": "1.0.0", "schema": SCORE}]
    Log.init(own_log.home, charter=Charter(charter), trust=Trust({"keys": [key_entry(key, "review", ["verify"])]}))
    return Verifier(key, "review", home=own_log.home)


def do_everything(recorder, payments, approver, verifier):
    """With the marker in every identifier, argument, result and exception."""
    who = {name: f"{name}-{MARKER}" for name in ("tenant", "caller", "subject", "account")}
    effect = {"resource": MARKER, "proposal": {MARKER: MARKER}, "revision": MARKER, "key": MARKER}
    action = payments.action(commit=lambda request: payments.commit(request) and MARKER, approval=True)
    with suppress(RuntimeError), recorder.run("refunds", **who) as run:
        run.state("triage")
        with run.context() as context:
            context.source("order", MARKER, tenant=who["tenant"])
        with run.inference("small-model", provider="local") as call:
            call.usage(input_tokens=100, output_tokens=10, cache_read_tokens=50, cost_usd=0.002)
        with run.tool("lookup", among=["lookup", f"ask {MARKER}", f"{MARKER}@example.com"]) as tool:
            tool.authorize(Decision(True, "OWN_ORDER"), resource=MARKER)
            tool.result({MARKER: object()})
        with suppress(Exception), run.tool(f"say {MARKER}"):
            raise type(MARKER, (Exception,), {})(MARKER)
        run.event("shop.score", "1.0.0", {"score": 0.5})
        run.event("shop.score", "1.0.0", {MARKER: MARKER})
        run.human("review", person=MARKER)
        run.effect(action, **effect, approval=lambda request: approver.approve(request, by=MARKER))
        for callback in ("policy", "commit", "observe", "expect", "owner"):
            with suppress(Exception):
                run.effect(payments.action(**{callback: raising(ValueError(MARKER))}), **effect | {"key": callback})
        run.verification(verifier, accepted=True, evidence=MARKER)
        raise RuntimeError(MARKER)
    return run


def test_every_node_of_the_topology_and_nothing_of_the_marker(own_log, payments, approver, verifier, caplog):
    with Recorder(own_log.home) as recorder:
        run = do_everything(recorder, payments, approver, verifier)
        on_disk = b"".join(path.read_bytes() for path in own_log.home.rglob("*") if path.is_file())
    verdict, trace = assert_sound(own_log, run), own_log.show(run.id)
    records = [*(event for _, event in trace.events), *trace.receipts, *trace.statements]
    names = {record.get("event_name") or record.get("record_type", "effect_receipt") for record in records}
    from_other_sources = {catalog.SPAN.name, catalog.OPERATOR_OVERRIDE.name}
    assert names == {kind.name for kind in catalog.RECORDS} - from_other_sources | {"shop.score"}
    assert (verdict.input_tokens, float(verdict.cost), verdict.interventions, verdict.accepted) == (100, 0.002, 2, True)
    assert MARKER.lower() not in (json.dumps(own_log.bundle(run.id)) + caplog.text).lower()
    assert MARKER.encode() not in on_disk

    for record in trace.statements:  # Nor has any of these room for it.
        schema = catalog.Catalog().identify(record).schema
        assert all(schema.findings(changed(record, path, "in words")) for path in [("note",), *paths(record)])


def test_when_the_log_fails_the_agent_goes_on_and_the_spool_loses_and_leaks_nothing(
    own_log, payments, approver, verifier, caplog
):
    checkpoint = own_log.home / "checkpoint"
    with Recorder(own_log.home) as recorder:
        kept = checkpoint.read_bytes()
        checkpoint.write_text("damaged")
        with suppress(Refused):
            do_everything(recorder, payments, approver, verifier)
    assert "The log cannot take records, so they wait in the spool" in caplog.text
    spooled = b"".join(path.read_bytes() for path in (own_log.home / "spool").iterdir())
    assert b"gen_ai.inference" in spooled
    assert (MARKER.lower().encode() in spooled.lower(), payments.paid) == (False, [])

    checkpoint.write_bytes(kept)
    Recorder(own_log.home).close()
    assert [(run.stop_reason, run.model_calls) for run in own_log.runs()] == [("internal_error", 1)]
    assert not list((own_log.home / "spool").iterdir())


def test_with_neither_log_nor_spool_records_wait_in_memory(recorder, own_log, caplog):
    checkpoint, spool = own_log.home / "checkpoint", own_log.home / "spool"
    kept = checkpoint.read_bytes()
    checkpoint.write_text("damaged")
    spool.write_text("in the way")
    with recorder.run("refunds") as run, run.tool("lookup"):
        pass
    assert "they wait in memory" in caplog.text
    checkpoint.write_bytes(kept)
    recorder.flush()
    assert assert_sound(own_log, run).tool_calls == 1


def test_a_full_buffer_makes_the_caller_wait_and_drops_nothing(own_log, monkeypatch):
    monkeypatch.setattr(courier, "_FULL", 50)
    monkeypatch.setattr(courier, "_LINGER_SECONDS", 600)
    with Recorder(own_log.home) as recorder, recorder.run("refunds") as run:
        for _ in range(120):
            with run.tool("lookup"):
                pass
        assert own_log.show(run.id).verdict.tool_calls == 99
    assert assert_sound(own_log, run).tool_calls == 120


def test_odd_values_in_a_read_only_step_are_warned_of_and_do_not_crash(recorder, own_log, caplog):
    with caplog.at_level(logging.WARNING), recorder.run("Refund-Agent.v2", tenant=object(), caller=1.5) as run:
        with run.inference(None) as call:
            call.usage(input_tokens=-1, output_tokens="many", cost_usd=float("nan"), response_model=["x"])
        with run.tool(7, version="latest", kind="commit_write", attempt=0, among=(f"t{n}" for n in range(300))) as tool:
            tool.result(b"\xff")
        with run.context() as context:
            for number in range(40):
                context.source(f"source_{number}", None)
        run.state("")
        run.human("chat", outcome="fine")
    assert len(caplog.records) == 10
    verdict = assert_sound(own_log, run)
    assert (verdict.workflow, verdict.cost, verdict.unpriced_calls) == ("refund_agent_v2", None, 1)
    assert sum(len(event["source_revisions"]) for event in events(own_log, run, "agent.context.build")) == 40


def test_an_exception_is_a_closed_code(recorder, own_log):
    read_timeout = type("ReadTimeout", (Exception,), {})
    with recorder.run("refunds") as run:
        for error in (read_timeout(), ConnectionResetError(), KeyError(), ExceptionGroup("", [PermissionError()])):
            with suppress(Exception), run.tool("lookup"):
                raise error
    recorded = [(event["error_code"], event["agent.tool.status"]) for event in events(own_log, run, "agent.tool.call")]
    assert recorded == [
        ("TIMEOUT", "timeout"),
        ("CONNECTION", "error"),
        ("NOT_FOUND", "error"),
        ("PERMISSION", "error"),
    ]


def test_the_retention_class_follows_from_what_the_run_did(recorder, own_log, payments):
    with recorder.run("refunds") as reading, reading.tool("lookup"):
        pass
    with suppress(Refused), recorder.run("refunds") as denied, denied.tool("lookup") as tool:
        tool.authorize(False)
    with suppress(Refused), recorder.run("refunds", **WHO) as crossed, crossed.context() as context:
        context.source("order", 1, tenant="shop-2")
    writing, _ = attempt(recorder, payments.action())
    forged, _ = attempt(recorder, FaultyService(recorder, payments.action()).forge_receipt().action, resource=2)
    classes = [
        events(own_log, run, "agent.run")[0]["retention_class"] for run in (reading, denied, writing, crossed, forged)
    ]
    assert classes == ["standard", "write_audit", "write_audit", "security_incident", "security_incident"]
    assert assert_sound(own_log, denied).stop_reason == "policy_denied"


def test_a_release_is_its_components_and_the_charter_can_admit_it(own_log, tmp_path, payments):
    def recorder(prompt, home=own_log.home):
        return Recorder(home, agent="refund-agent", version="1.4", components={"prompt_bundle": ("2.0.0", prompt)})

    release = recorder("Be kind.", tmp_path / "another").release("refunds")
    declared = {"releases": [release], "states": ["received", "done"], "stop_reasons": ["out_of_scope"]}
    Log.init(own_log.home, charter=Charter({"workflows": {"refunds": declared}}))
    assert attempt(recorder("Be unkind."), payments.action())[0].stop_reason == "release_not_admitted"
    with recorder("Be kind.").run("refunds", **WHO) as run:
        run.effect(payments.action(), **ORDER)
        run.stop("out_of_scope")
    verdict = assert_sound(own_log, run)
    assert (verdict.release, verdict.stop_reason) == (release, "out_of_scope")
    with pytest.raises(TallystickError, match="prompt is no component"):
        Recorder(own_log.home, components={"prompt": "1.0.0"})


def test_a_verifier_can_correct_itself_at_once(recorder, own_log, verifier):
    with recorder.run("refunds") as run:
        pass
    for rule, accepted in ((verifier.accept, True), (verifier.reject, False), (verifier.accept, True)):
        rule(run.id)
        assert assert_sound(own_log, run).accepted == accepted


def test_context_follows_tasks(recorder, own_log):
    async def call(name):
        async with current_run().tool(name):
            await asyncio.sleep(0.001)
            async with current_run().inference(name):
                await asyncio.sleep(0.001)

    async def conversation():
        async with recorder.run("refunds") as run:
            await asyncio.gather(*map(call, "abc"))
        return run

    async def main():
        return await asyncio.gather(*(conversation() for _ in range(5)))

    for run in asyncio.run(main()):
        tools = {event["span_id"]: event["agent.tool.id"] for event in events(own_log, run, "agent.tool.call")}
        assert {event["parent_span_id"]: event["model"] for event in events(own_log, run, "gen_ai.inference")} == tools
        assert assert_sound(own_log, run).tool_calls == 3


def test_async_generators_keep_their_own_run_when_they_take_turns_or_move_between_tasks(recorder, own_log):
    async def stream():
        async with recorder.run("refunds") as run:
            for _ in range(3):
                async with current_run().tool("chunk"):
                    yield run, current_run()

    async def main():
        first, second = stream(), stream()
        pairs = [await anext(each) for each in (first, second, first)]
        assert current_run() is None  # Their consumer is in neither.
        pairs += [await asyncio.ensure_future(anext(each)) for each in (second, first)]
        await asyncio.ensure_future(second.aclose())
        assert [pair async for pair in first] == []
        return pairs

    pairs = asyncio.run(main())
    assert all(run is current for run, current in pairs)
    ends = [assert_sound(own_log, run) for run, _ in pairs[:2]]
    assert [(verdict.stop_reason, verdict.tool_calls) for verdict in ends] == [("completed", 3), ("cancelled", 2)]


def test_nothing_is_lost_at_exit(own_log):
    script = """
import sys, tallystick
run = tallystick.Recorder(sys.argv[1]).run("refunds").__enter__()
with run.tool("lookup"):
    pass
"""
    assert subprocess.run([sys.executable, "-c", script, own_log.home], capture_output=True).stderr == b""
    assert [run.tool_calls for run in own_log.runs()] == [1]
    assert own_log.audit().unanchored == 0


def test_nothing_is_lost_or_doubled_after_a_fork(recorder, own_log, payments):
    random.seed(0)
    with recorder.run("refunds", **WHO) as run:
        with run.tool("before"):
            pass
        for number in range(2):
            if not (child := os.fork()):
                try:
                    with current_run().inference("model") as call:
                        call.usage(cost_usd=0.5)
                    run.effect(payments.action(), **ORDER | {"resource": number})
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
    verdict = assert_sound(own_log, run)
    assert (verdict.tool_calls, float(verdict.cost), len(verdict.effects), verdict.accepted) == (3, 1, 2, True)
    assert own_log.audit()


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_nothing_is_lost_in_a_multiprocessing_child(own_log, tmp_path, method):
    (tmp_path / "pool.py").write_text("""
import multiprocessing, sys, tallystick
recorder = tallystick.Recorder(sys.argv[1])

def job(_):
    with recorder.run("refunds") as run, run.tool("lookup"):
        pass

if __name__ == "__main__":
    job(None)
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:  # Leaving it kills the workers.
        pool.map(job, range(6))
""")
    subprocess.run([sys.executable, tmp_path / "pool.py", own_log.home, method], check=True)
    assert [(run.complete, run.tool_calls) for run in own_log.runs()] == [(True, 1)] * 7
    assert own_log.audit()


def test_a_recorder_that_is_dropped_while_the_log_is_locked_neither_hangs_nor_loses_a_record(own_log):
    script = """
import gc, sys, tallystick
dropped = tallystick.Recorder(sys.argv[1])
dropped.cycle = dropped
with dropped.run("refunds") as run:
    pass
gc.disable()
del dropped, run
tallystick.Log(sys.argv[1])._writer.change(lambda *_: gc.collect())
"""
    assert subprocess.run([sys.executable, "-c", script, own_log.home], capture_output=True, timeout=60).stderr == b""
    assert [run.complete for run in own_log.runs()] == [True]


def script(own_log, tmp_path, text):
    (tmp_path / "script.py").write_text("import sys, tallystick\nrecorder = tallystick.Recorder(sys.argv[1])\n" + text)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", own_log.home], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_process_pool_is_in_no_run_and_a_child_cannot_act_for_a_run_that_has_ended(own_log, tmp_path):
    printed = script(
        own_log,
        tmp_path,
        """
import concurrent.futures, multiprocessing, warnings
warnings.simplefilter("ignore", DeprecationWarning)
forking = multiprocessing.get_context("fork")
ended, pay = forking.Event(), tallystick.Action("pay", commit=print, observe=print, policy=bool)

def in_a_run():
    return tallystick.current_run() is not None

def late():
    ended.wait()
    try:
        run.effect(pay, resource=1, proposal=1)
    except tallystick.Refused as refused:
        print(refused.stop_reason)

with recorder.run("refunds") as run, concurrent.futures.ProcessPoolExecutor(1, forking) as pool:
    print(pool.submit(in_a_run).result(), flush=True)
    (child := forking.Process(target=late)).start()
ended.set()
child.join()
""",
    )
    assert printed == "False\ncancelled\n"
    assert own_log.audit().unanchored == 0


@pytest.mark.parametrize("interruption", ["gc.collect()", "recorder.close()"])
def test_a_collected_generator_or_a_signal_handler_in_the_middle_of_a_write(own_log, tmp_path, interruption):
    script(
        own_log,
        tmp_path,
        f"""
import gc
gc.disable()

def stream(cycle):
    with recorder.run("abandoned"):
        yield

cycle = []
cycle.append(stream(cycle))
next(cycle[0])
del cycle
append = recorder._log.append
recorder._log.append = lambda *records: [{interruption}, append(*records)]
with recorder.run("refunds"):
    pass
""",
    )
    assert {(run.stop_reason, run.complete) for run in own_log.runs()} == {("completed", True), ("cancelled", True)}


def test_a_run_that_is_still_open_at_exit_ends_with_its_steps(own_log, tmp_path):
    script(
        own_log,
        tmp_path,
        """
def stream():
    with recorder.run("refunds") as run, run.inference("model") as call:
        call.usage(cost_usd=1)
        yield

next(paused := stream())
""",
    )
    assert [(run.stop_reason, run.complete, run.cost) for run in own_log.runs()] == [("cancelled", True, 1)]


def test_runs_behind_context_managers_and_beside_paused_generators(recorder):
    @contextmanager
    def wrapped():
        with recorder.run("refunds") as run:
            yield run

    async def look():
        return current_run()

    async def stream():
        async with recorder.run("refunds") as run:
            yield run, await asyncio.create_task(look())
            with wrapped() as inner:
                yield inner, current_run()
            yield run, current_run()

    async def main():
        paused = stream()
        pairs = [await anext(paused)]
        assert current_run() is None
        with wrapped() as outer:
            with wrapped() as inner:
                pairs += [(inner, current_run()), (inner, await asyncio.create_task(look()))]
            pairs += [await anext(paused), (outer, current_run()), await anext(paused)]
        await paused.aclose()
        return pairs

    assert [expected is found for expected, found in asyncio.run(main())] == [True] * 6


def test_runs_that_overlap_are_not_kept_for_ever(recorder):
    alive = weakref.WeakSet()

    async def turn(left, done):
        async with recorder.run("refunds") as run:
            alive.add(run)
            following = asyncio.create_task(turn(left - 1, done)) if left else None
        if not following:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task(), done[0]})
            gc.collect()
            done[1].set_result(len(alive))

    async def main():
        done = asyncio.current_task(), asyncio.get_running_loop().create_future()
        await turn(60, done)
        return await done[1]

    assert asyncio.run(main()) < 10


def test_what_a_step_is_handed_cannot_crash_it_or_be_recorded_as_text(recorder, own_log):
    with recorder.run("refunds") as run, suppress(Refused), run.tool("lookup") as tool:
        tool.result(type("Detached", (), {"__repr__": raising(RuntimeError)})())
        tool.result({"n": 10**5000})
        raise Refused(f"no order for {MARKER}")
    assert_sound(own_log, run)
    assert events(own_log, run, "agent.tool.call")[0]["error_code"] == "STOPPED"


def test_a_model_call_that_outlives_its_run_is_still_paid_for(recorder, own_log):
    with recorder.run("refunds") as run:
        call = run.inference("model").__enter__()
    call.usage(cost_usd=2)
    call.__exit__(None, None, None)
    assert assert_sound(own_log, run).cost == 2


def test_in_an_async_run_a_plain_function_gets_its_effect_done_and_timeouts_trip_the_breaker(own_log, payments):
    def plain():
        current_run().effect(payments.action(), **ORDER)

    async def slow(run):
        async with run.tool("slow"):
            await asyncio.sleep(60)

    async def main():
        async with Recorder(own_log.home, breaker=Breaker(failures=2)).run("refunds") as run:
            plain()
            for _ in range(3):
                with suppress(TimeoutError):
                    await asyncio.wait_for(slow(run), 0.01)

    with pytest.raises(Refused, match="circuit_breaker"):
        asyncio.run(main())
    assert len(payments.paid) == 1
