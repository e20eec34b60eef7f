"""What holds in every agent framework. The MCP server has a file of its own."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from tallystick import Approver, Decision, Refused, TallystickError, current_run
from tallystick.agent.guard import Guard
from tallystick.crypto.keys import PrivateKey
from tallystick.hooks import Effect

from frameworks import FRAMEWORKS, refund_order
from payments import WHO, assert_sound, attempt, raising
from support import ROOT

SMALL, LARGE, OTHER = {"order": "small"}, {"order": "large", "cents": 9000}, {"order": "other", "cents": 8000}


def over_5000(request):
    return request.proposal["cents"] > 5000


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(params=["sync", "async"])
def build(request, framework, tmp_path, payments):
    def built(*script, action=None, function=refund_order, **options):
        action = action or payments.action(approval=over_5000)
        return framework(tmp_path, action, script, function, use_async=request.param == "async", **options)

    return built


@pytest.fixture
def own_run(framework, recorder):
    return lambda context: recorder.run("refunds", tenant=framework.tenant_in(context), caller="clerk-1")


def statuses(turn):
    return [result["status"] for result in turn.results]


def paused(recorder, agent):
    with recorder.run("refunds", **WHO) as run:
        requests = agent.start().requests
    assert (run.stop_reason, {request["run_id"] for request in requests}) == (None, {run.id})
    return run, sorted(requests, key=lambda request: request["call"])


def assert_all_ended(log, count):
    runs = list(log.runs())
    assert [(run.status, run.complete) for run in runs] == [("ended", True)] * count
    return runs


def test_a_call_pays_once_however_often_the_model_makes_it(build, recorder, own_log, payments):
    agent = build([SMALL, SMALL], [SMALL], [SMALL | {"cents": 5}])
    with recorder.run("refunds", **WHO) as run:
        turn = agent.start()
    assert (statuses(turn), len(payments.paid)) == (["done"] * 3 + ["refused"], 1)
    assert sorted(result["repeated"] for result in turn.results[:3]) == [False, True, True]
    assert (turn.results[2]["result"], turn.results[3]["reason"]) == ({"refund": 1}, "idempotency_conflict")
    assert (agent.shown[0], list(agent.shown[1]["properties"])) == ("Refunds an order.", ["order", "cents"])
    assert assert_sound(own_log, run).tool_calls == 4


@pytest.mark.parametrize(
    ("target", "expected", "advice"),
    [
        ({"policy": lambda _: Decision(False, "OVER_LIMIT")}, {"status": "refused", "code": "OVER_LIMIT"}, "nothing"),
        ({"policy": raising(OSError("card 4242"))}, {"status": "refused", "reason": "policy_denied"}, "nothing"),
        ({"commit": raising(OSError("card 4242")), "timeout": 0.1}, {"status": "unknown"}, "Do not try another way"),
        ({"expect": lambda _: {"cents": 4242}}, {"status": "mismatch", "undone": False}, "a person has to look"),
    ],
)
def test_a_stop_is_a_result_with_no_word_of_the_targets(build, recorder, payments, target, expected, advice):
    with recorder.run("refunds", **WHO):
        [result] = build([SMALL], action=payments.action(**target)).start().results
    assert expected.items() <= result.items()
    assert advice in result["message"]
    assert "4242" not in json.dumps(result)


def test_a_fault_in_the_guard_after_the_commit_is_unknown(build, recorder, payments, monkeypatch):
    monkeypatch.setattr(Guard, "_confirm", raising(RuntimeError("card 4242")))
    with recorder.run("refunds", **WHO):
        [result] = build([SMALL]).start().results
    assert (result["status"], len(payments.paid), "4242" in json.dumps(result)) == ("unknown", 1, False)


def test_the_function_may_refuse(build, recorder, payments):
    def refund_own_order(order: str) -> Effect:
        """Refunds an order."""
        raise Refused("tenant_mismatch", "it is shop-4242's")

    with recorder.run("refunds", **WHO):
        [result] = build([SMALL], function=refund_own_order).start().results
    assert (result["status"], result["reason"], "4242" in json.dumps(result)) == ("refused", "tenant_mismatch", False)


def test_with_no_run_nothing_is_guessed(build, payments):
    with pytest.raises(Exception, match="has no run"):
        build([SMALL]).start()
    assert not payments.paid


def test_the_key_comes_from_the_context_and_never_from_the_model(build, framework, recorder, payments):
    attempt(recorder, payments.action(), resource="small")
    with recorder.run("refunds", **WHO):
        build([SMALL | {"key": "again"}]).start()
    assert len(payments.paid) == 1
    agent = build([SMALL], [SMALL], key=lambda context, order: (order, framework.tenant_in(context)))
    agent.saved.unlink()
    with recorder.run("refunds", **WHO):
        assert statuses(agent.start()) == ["done", "done"]
    assert attempt(recorder, payments.action(), resource="small", key=("small", "shop-1"))[1].repeated
    assert len(payments.paid) == 2


def test_async_callbacks_run_on_a_loop_that_the_guard_never_blocks(framework, tmp_path, recorder, payments):
    loops, runs = [], []

    async def refund_later(order: str) -> Effect:
        """Refunds an order."""
        loops.append(asyncio.get_running_loop())
        runs.append(current_run())
        return Effect(order, {"cents": 1})

    def commit(request):
        ticked = threading.Event()
        loops[-1].call_soon_threadsafe(ticked.set)
        assert ticked.wait(5)
        return payments.commit(request)

    agent = framework(tmp_path, payments.action(commit=commit), [[SMALL]], refund_later, use_async=True)
    with recorder.run("refunds", **WHO) as run:
        assert statuses(agent.start()) == ["done"]
    assert set(runs) == {run}


def test_parallel_calls_pause_together_and_each_gets_its_own_answer(build, recorder, own_log, payments, approver):
    agent = build([LARGE, SMALL, OTHER], [OTHER])
    run, (large, other) = paused(recorder, agent)
    assert (own_log.show(run.id).verdict.status, len(payments.paid)) == ("suspended", 1)
    with recorder.resume(large):
        turn = agent.resume((other, approver.reject(other, by="lead")), (large, approver.approve(large, by="lead")))
    assert (statuses(turn), turn.requests) == (["done", "done", "refused", "refused"], [])
    assert [proposal["cents"] for _, proposal in payments.paid] == [1999, 9000]
    assert assert_sound(own_log, run).interventions == 2
    assert_all_ended(own_log, 1)


def test_answers_may_come_one_at_a_time_except_in_the_openai_sdk(
    build, framework, recorder, own_log, payments, approver
):
    agent = build([LARGE, OTHER])
    run, (large, other) = paused(recorder, agent)
    if framework.__name__ == "OpenAIAgents":
        with pytest.raises(TallystickError, match="each request"):
            agent.resume((large, None))
        return
    with recorder.resume(large):
        [again] = agent.resume((large, None)).requests
    assert (again["approval_id"], own_log.show(run.id).verdict.status) == (other["approval_id"], "suspended")
    with recorder.resume(again):
        assert statuses(agent.resume((again, approver.approve(other, by="lead")))) == ["refused", "done"]
    assert len(payments.paid) == 1
    assert_sound(own_log, run)


def test_the_same_call_twice_pauses_twice_and_pays_once(build, own_run, own_log, payments, approver):
    agent = build([LARGE, LARGE], run=own_run)
    turn = agent.resume(*((request, approver.approve(request, by="lead")) for request in agent.start().requests))
    assert (statuses(turn), len(payments.paid)) == (["done", "done"], 1)
    assert_all_ended(own_log, 2)


def test_a_sibling_with_another_amount_does_not_end_a_paused_run(build, recorder, own_log, payments, approver):
    def policy(request):
        return request.proposal["cents"] < 10_000

    action = payments.action(approval=True, policy=policy)
    agent = build([LARGE, LARGE | {"cents": 99_999}], action=action)
    run, [request] = paused(recorder, agent)
    with recorder.resume(request):
        assert statuses(agent.resume((request, approver.approve(request, by="lead")))) == ["done", "refused"]
    assert_sound(own_log, run)


@pytest.mark.parametrize("signed", [True, False])
def test_a_no_ends_the_calls_own_run_even_if_nobody_need_now_be_asked(
    build, own_run, own_log, payments, approver, signed
):
    [request] = build([LARGE], run=own_run).start().requests
    lenient = build([LARGE], action=payments.action(), run=own_run)
    [result] = lenient.resume((request, approver.reject(request, by="lead") if signed else None)).results
    assert (result["status"], result["reason"], payments.paid) == ("refused", "approval_rejected", [])
    [run] = assert_all_ended(own_log, 1)
    assert (run.run_id, run.stop_reason) == (request["run_id"], "approval_rejected")


def test_a_no_to_what_has_since_been_paid_does_not_say_that_nothing_happened(build, own_run, recorder, payments):
    agent = build([LARGE], run=own_run)
    [request] = agent.start().requests
    attempt(recorder, payments.action(), resource="large", proposal={"cents": 9000})
    [result] = agent.resume((request, None)).results
    assert (result["status"], result["repeated"], len(payments.paid)) == ("done", True, 1)


def test_the_frameworks_own_yes_pays_nothing(build, framework, recorder, own_log, payments, approver):
    agent = build([LARGE])
    run, [request] = paused(recorder, agent)
    with recorder.resume(request):
        turn = agent.say(True)
    assert not payments.paid
    if framework.__name__ == "OpenAIAgents":
        assert turn.results[0]["code"] == "SIGNED_APPROVAL_REQUIRED"
    else:
        [again] = turn.requests
        with recorder.resume(again):
            assert statuses(agent.resume((again, approver.approve(again, by="lead")))) == ["done"]
    assert_sound(own_log, run)


@pytest.mark.parametrize("framework", ["PydanticAI", "OpenAIAgents"], indirect=True)
def test_the_frameworks_own_no_ends_the_resumed_run(build, recorder, own_log, payments):
    agent = build([LARGE])
    run, [request] = paused(recorder, agent)
    with recorder.resume(request):
        assert agent.say(False).requests == []
    assert (assert_sound(own_log, run).accepted, payments.paid) == (False, [])


@pytest.mark.parametrize("signer", ["stranger", "caller", "forger"])
def test_only_an_approvers_signature_counts(build, own_run, own_log, payments, approver, signer):
    agent = build([LARGE], run=own_run)
    [request] = agent.start().requests
    approval = {
        "stranger": Approver(PrivateKey(), "finance", home=own_log.home).approve(request, by="lead"),
        "caller": approver.approve(request, by="clerk-1"),
        "forger": approver.reject(request, by="lead") | {"decision": "approved"},
    }[signer]
    [result] = agent.resume((request, approval)).results
    assert (result["reason"], payments.paid) == ("approval_identity_invalid", [])
    assert_all_ended(own_log, 1)


def test_an_answer_is_checked_before_it_is_put_back(build, recorder, approver):
    agent = build([LARGE])
    _, [request] = paused(recorder, agent)
    for answered in ((request, True), (request | {"call": "call-9"}, None)):
        with pytest.raises(TallystickError):
            agent.resume(answered)


def test_resumed_inside_a_fresh_run_the_suspended_one_still_ends_once(build, recorder, own_log, payments, approver):
    agent = build([LARGE, OTHER])
    run, requests = paused(recorder, agent)
    with recorder.run("refunds", **WHO):
        turn = agent.resume(*((request, approver.approve(request, by="lead")) for request in requests))
    assert (statuses(turn), len(payments.paid)) == (["done", "done"], 2)
    assert_sound(own_log, run)
    assert_all_ended(own_log, 2)


@pytest.mark.parametrize("who", [{"tenant": "shop-2"}, {"caller": "clerk-2"}])
def test_someone_else_can_use_neither_the_approval_nor_the_run(build, recorder, own_log, payments, approver, who):
    agent = build([LARGE])
    run, [request] = paused(recorder, agent)
    before = own_log.show(run.id).events
    with recorder.run("refunds", **WHO | who):
        agent.resume((request, approver.approve(request, by="lead")))
    assert (payments.paid, own_log.show(run.id).events) == ([], before)


def test_a_resume_that_is_delivered_twice_pays_once(build, own_run, own_log, payments, approver):
    agent = build([LARGE], run=own_run)
    [request] = agent.start().requests
    saved = agent.saved.read_bytes()
    for repeated in (False, True):
        agent.saved.write_bytes(saved)
        assert agent.resume((request, approver.approve(request, by="lead"))).results[0]["repeated"] is repeated
    assert len(payments.paid) == 1
    assert_all_ended(own_log, 2)


ONE_PROCESS = """
import contextlib, json, pathlib, sys, tallystick
from frameworks import FRAMEWORKS
name, home, folder, runs, script, answered = json.load(sys.stdin)
ledger = pathlib.Path(folder, "ledger")
ledger.touch()

def commit(request):
    with ledger.open("a") as file:
        print(request.idempotency_key, file=file)

refund = tallystick.Action(
    "refund", commit=commit, policy=lambda _: True, approval=lambda request: request.proposal["cents"] > 5000,
    observe=lambda request: request.proposal if request.idempotency_key in ledger.read_text() else None,
)
recorder = tallystick.Recorder(home)
new_run = lambda _: recorder.run("refunds", tenant="shop-1", caller="clerk-1")
agent = FRAMEWORKS[name](folder, refund, script, run=new_run if runs == "own" else None)
with contextlib.nullcontext() if runs == "own" else recorder.resume(answered[0][0]) if answered else new_run(None):
    print(json.dumps(vars(agent.resume(*answered) if answered else agent.start())))
"""


@pytest.mark.parametrize("runs", ["current", "own"])
def test_another_process_resumes_it(framework, tmp_path, own_log, approver, runs):
    def in_a_process(answered):
        given = [framework.__name__, str(own_log.home), str(tmp_path), runs, [[LARGE, SMALL, OTHER]], answered]
        path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        command, environment = [sys.executable, "-c", ONE_PROCESS], os.environ | {"PYTHONPATH": path}
        return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True, env=environment))

    requests = in_a_process([])["requests"]
    assert [own_log.show(request["run_id"]).verdict.status for request in requests] == ["suspended"] * 2
    turn = in_a_process([(request, approver.approve(request, by="lead")) for request in requests])
    assert ([result["status"] for result in turn["results"]], turn["requests"]) == (["done"] * 3, [])
    assert len((tmp_path / "ledger").read_text().split()) == 3
    for request in requests:
        assert assert_sound(own_log, SimpleNamespace(id=request["run_id"])).accepted
    assert {run.status for run in own_log.runs()} == {"ended"}
