"""Agents that share a collector and no claims still commit one operation at a time on a resource."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallystick import Declined, Done, Refused, Retention, Unknown, verify
from tallystick.log.store import mention

from payments import WHO, assert_sound, assert_stopped, attempt, raising
from serving import Collector


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("queue")).running() as running:
        yield running


def attempt_as(collector, agent_home, action, **options):
    with collector.recorder(agent_home, token=collector.token("ingest", tenant="shop-1")) as recorder:
        return attempt(recorder, action, **options)


def test_keys_of_separate_agents_stay_within_the_policy_total(collector, payments):
    barrier, thread_state = threading.Barrier(4), threading.local()

    def policy(_):
        thread_state.call_count = getattr(thread_state, "call_count", 0) + 1
        if thread_state.call_count == 2:
            barrier.wait(30)
        return len(payments.paid) < 2

    def commit(request):
        time.sleep(0.2)
        return payments.commit(request)

    action = payments.action(policy=policy, commit=commit)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda index: attempt_as(collector, f"home-{index}", action, key=index)[0], range(4)))
    assert sorted(run.stop_reason for run in runs) == ["completed"] * 2 + ["policy_denied_at_commit"] * 2
    assert [assert_sound(collector.log, run).unresolved for run in runs] == [{}] * 4


def test_doubt_of_another_agent_refuses_operations_on_that_resource_alone(collector, payments):
    attempt_as(collector, "first", payments.action(commit=raising(TimeoutError)), resource="in doubt")
    run, outcome = attempt_as(collector, "second", payments.action(), resource="in doubt", key="another")
    assert_stopped(outcome, Refused, "resource_in_doubt")
    assert not assert_sound(collector.log, run).unresolved
    assert type(attempt_as(collector, "second", payments.action(), resource="unrelated")[1]) is Done


def test_agent_waits_for_an_interrupted_intent_only_until_its_timeout(collector, payments):
    with pytest.raises(KeyboardInterrupt):
        attempt_as(collector, "first", payments.action(commit=raising(KeyboardInterrupt)), resource="interrupted")
    outcome = attempt_as(collector, "second", payments.action(timeout=0.2), resource="interrupted", key="second")[1]
    assert_stopped(outcome, Refused, "resource_busy")


@pytest.mark.parametrize("declaration", [{}, {"exact_keys": True}])
def test_concurrent_spellings_of_separate_agents_pay_once(collector, payments, declaration):
    barrier, resource = threading.Barrier(3), f"spelled-{len(declaration)}"
    spellings = [resource, resource.upper(), f"{resource} "]

    def commit(request):
        time.sleep(0.2)
        return payments.commit(request)

    def race(index):
        barrier.wait(30)
        return attempt_as(collector, f"home-{index}", action, resource=spellings[index])[1]

    action = payments.action(commit=commit, observe_before_commit=False, **declaration)
    with ThreadPoolExecutor(3) as pool:
        causes = sorted(getattr(outcome, "cause", "done") for outcome in pool.map(race, range(3)))
    assert causes == (["done"] * 3 if declaration else ["ambiguous_id", "ambiguous_id", "done"])
    assert len(payments.paid) == causes.count("done")


def test_later_spelling_of_the_tenant_is_refused_and_a_declined_one_is_not(collector, payments):
    def attempt_for(tenant, **callbacks):
        with collector.recorder(f"home of {tenant.encode().hex()}") as recorder:
            action = payments.action(observe_before_commit=False, **callbacks)
            return attempt(recorder, action, who={"tenant": tenant})[1]

    attempt_for("SHOP-9", commit=raising(Declined))
    assert type(attempt_for("shop-9")) is Done
    assert_stopped(attempt_for("Shop-9"), Refused, "ambiguous_id")


def test_queued_intent_is_reconciled_hidden_from_other_tenants_and_erased(collector, payments):
    def pay_and_stop(request):
        payments.commit(request)
        raise KeyboardInterrupt

    with collector.recorder("erased", token=collector.token("ingest", "read")) as recorder:
        with pytest.raises(KeyboardInterrupt):
            attempt(recorder, payments.action(commit=pay_and_stop), who=WHO | {"subject": "ann"}, resource="erased")
        (result,) = [
            each for each in recorder.reconcile(payments.action(), older_than=0) if each.outcome == "committed"
        ]
    intent = next(event for _, event in collector.log.show(result.run_id).events if "folded_key_hash" in event)
    hashes = {name: intent[name] for name in ("folded_key_hash", "folded_resource_hash")}

    def list_states(tenant):
        reply = collector.get("/v1/competing-intents", collector.token("read", tenant=tenant), **hashes)
        return [each["state"] for each in reply.json()["intents"]]

    assert (list_states("shop-1"), list_states("shop-2")) == (["committed"], [])
    assert verify(collector.log.bundle(result.run_id, withhold=True), collector.log.trust).intact
    Retention(collector.log).erase("ann", tenant="shop-1", request="DSR-1")
    with collector.log.snapshot() as store:
        assert not store.database.row("SELECT 1 FROM mentions WHERE name = ?", mention(hashes["folded_key_hash"]))
    assert (list_states("shop-1"), collector.log.audit().findings) == ([], [])


def test_effect_found_at_the_target_does_not_block_other_agents(collector, payments, recorder):
    attempt(recorder, payments.action(), resource="found")
    assert_stopped(attempt_as(collector, "first", payments.action(), resource="found")[1], Unknown, "found_at_target")
    assert type(attempt_as(collector, "second", payments.action(), resource="found", key="another")[1]) is Done


def test_retry_by_another_agent_says_that_the_operation_is_already_committed(collector, payments):
    attempt_as(collector, "first", payments.action(), resource="paid")
    outcome = attempt_as(collector, "second", payments.action(), resource="paid")[1]
    assert (type(outcome), "already committed" in str(outcome), len(payments.paid)) == (Unknown, True, 1)
