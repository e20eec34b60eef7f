import json
from datetime import timedelta

import pytest

from tallystick import Charter, Log, Trust
from tallystick.contract import instants
from tallystick.monitor.monitor import Monitor

from spans import AGENT, START, Trace, a_file
from support import named, records_of, tallystick
from traffic import Run
from watching import firing, hold_to, in_workflow, play, settle, take

ALL_THREE = ["fast_burn", "medium_burn", "slow_burn"]


@pytest.fixture
def monitor(clock, log):
    return settle(Monitor(log))


def old(shop, clock):
    shop.clock = clock.ago(days=30)
    return shop.refund()


@pytest.mark.parametrize(
    ("traffic", "expected"),
    [
        ({2: (8, 2)}, ALL_THREE),
        ({2: (0, 9)}, []),  # Too little to tell.
        ({2: (9, 1)}, ["medium_burn", "slow_burn"]),
        ({2: (19, 1)}, ["slow_burn"]),
        ({2: (99, 1)}, []),  # Just as the objective allows.
        ({20: (0, 10), 2: (5, 0)}, ["medium_burn", "slow_burn"]),
        ({20: (20, 0), 2: (0, 1)}, ["slow_burn"]),  # A blip, which the long windows ride out.
        ({120: (0, 10), 2: (5, 0)}, ["slow_burn"]),
        ({600: (0, 10), 2: (5, 0)}, []),
        ({5000: (0, 10), 2: (0, 1)}, []),
    ],
)
def test_both_windows_must_burn(clock, log, shop, monitor, traffic, expected):
    hold_to(log, accepted_outcome_rate={"min": 0.99})
    for minutes, (good, bad) in traffic.items():
        play(log, shop, clock.ago(minutes=minutes), good=good, bad=bad)
    assert firing(monitor) == expected


def test_burn_alerts_end_as_their_short_windows_pass(clock, log, shop, monitor):
    hold_to(log, accepted_outcome_rate={"min": 0.9, "min_traffic": 3})  # 14.4 times its budget cannot be reached.
    play(log, shop, clock.ago(minutes=1), bad=3)
    for minutes, expected in ((0, ALL_THREE), (5, ALL_THREE[1:]), (25, ALL_THREE[2:]), (330, [])):
        clock.advance(minutes=minutes)
        assert firing(monitor) == expected


def test_a_slow_run_burns_when_it_ends_and_a_hung_one_when_it_is_overdue(clock, log, shop, monitor):
    hold_to(log, declared={"budgets": {"seconds": 7200}}, accepted_outcome_rate={"min": 0.99, "min_traffic": 1})
    shop.clock = clock.ago(minutes=90)
    slow, hung = Run(shop), Run(shop)
    log.append(slow.state("received"), hung.state("received"))
    assert log.sli()["runs_under_way"] == 2
    assert firing(monitor) == []
    shop.clock = clock.ago(minutes=1)
    log.append(*slow.end("internal_error").records)
    assert firing(monitor) == ALL_THREE
    clock.advance(minutes=20)
    assert firing(monitor) == ALL_THREE[1:]
    clock.advance(minutes=11)
    assert firing(monitor) == ALL_THREE


def test_a_mismatch_burns_when_it_is_found(clock, log, shop, monitor):
    hold_to(log, postcondition_failure_rate={"max": 0, "min_traffic": 1})
    shop.clock = clock.now
    crashed = Run(shop)
    crashed.state("received")
    committed = crashed.commit(crashed.intend()[0]["policy_decision_id"])
    log.append(*crashed.records)
    clock.advance(days=5)
    assert firing(monitor) == ["unresolved_effect"]
    shop.clock = clock.ago(minutes=1)
    later = Run(shop, tenant=crashed.tenant, order=crashed.order)
    later.effect(earlier=committed, observed=1)
    log.append(*later.end("readback_mismatch").records)
    assert firing(monitor) == sorted([*ALL_THREE, "open_mismatch"])


def test_money_spent_for_no_outcome_burns(clock, log, shop, monitor):
    hold_to(log, cost_per_accepted_outcome={"max": 1000})
    play(log, shop, clock.ago(minutes=1), bad=10)
    assert firing(monitor) == ALL_THREE


def test_a_workflow_burns_its_own_budget_and_that_of_all(clock, log, shop, monitor):
    objective = {"trace_completeness": {"min": 0.99, "min_traffic": 1}}
    hold_to(log, overall=objective, **objective)
    shop.clock = clock.ago(minutes=1)
    log.append(*records_of(shop.refund(), in_workflow(shop.transitions(stop_after=2), "triage")))
    assert [alert.key for alert in settle(monitor).alerts().firing] == [f"{n}/trace_completeness" for n in ALL_THREE]


def test_a_decision_that_follows_its_receipt_ends_the_alert(clock, log, shop, monitor):
    run = old(shop, clock)
    decision = take(run, "agent.policy.decision")
    log.append(*run.records)
    assert [(alert.name, alert.runs) for alert in settle(monitor).alerts().firing] == [
        ("unauthorized_effect", (run.id,))
    ]
    log.append(decision)
    assert firing(monitor) == []


def test_a_denial_in_another_run_alerts_a_month_later_and_for_a_day(clock, log, shop, monitor):
    run = old(shop, clock)
    log.append(*run.records)
    assert firing(monitor) == []
    clock.advance(days=30)
    log.append(named(run, "agent.policy.decision")[0] | {"run_id": shop.uuid(), "decision": "deny"})
    for hours, expected in ((0, ["unauthorized_effect"]), (23, ["unauthorized_effect"]), (2, [])):
        clock.advance(hours=hours)
        assert firing(monitor) == firing(Monitor(log)) == expected


def test_an_earlier_effect_that_comes_late_makes_an_old_one_a_duplicate(clock, log, shop, monitor):
    first = old(shop, clock)
    second = shop.refund(tenant=first.tenant, order=first.order)
    log.append(*second.records)
    assert firing(monitor) == []
    clock.advance(days=30)
    log.append(*first.records)
    for each in (monitor, Monitor(log)):
        assert [(a.name, a.runs) for a in settle(each).alerts().firing] == [("duplicate_effect", (second.id,))]


def test_a_change_of_trust_alerts_only_for_what_it_brings_to_light(clock, log, shop, monitor):
    first = old(shop, clock)
    log.append(*records_of(first, shop.refund(tenant=first.tenant, order=first.order)))
    changes = (shop.reviewer, []), (shop.payments, ["unresolved_effect"]), (shop.reviewer, ["duplicate_effect"])
    for key, expected in changes:
        clock.advance(days=2)
        not_yet = {key.key_id: {"not_before": "2100-01-01T00:00:00Z"}}  # A revocation could not be undone.
        log.add_trust(Trust({"keys": [each | not_yet.get(each["kid"], {}) for each in shop.trust["keys"]]}))
        assert firing(monitor) == firing(Monitor(log)) == expected


def test_a_write_with_no_decision_and_no_receipt_alerts_too(log, shop, monitor):
    run = Run(shop)
    run.tool("refund", writes=True)
    log.append(*run.end("completed").records)
    assert firing(monitor) == ["unauthorized_effect"]


def test_a_retry_is_no_further_offence_and_another_effect_is(clock, log, shop, monitor):
    hold_to(log, unauthorized_effect_rate={"max": 0, "min_traffic": 1})
    shop.clock = clock.now - timedelta(minutes=1)
    first, marks = shop.transitions(), []
    for run in (first, shop.retry(first), shop.transitions()):
        log.append(*run.records)
        (alert,) = settle(monitor).alerts().firing
        marks.append((alert.summary.split()[0], alert.marks))
    assert marks[0] == marks[1]
    assert (marks[2][0], marks[2][1] > marks[0][1]) == ("2", True)


def test_alerts_without_a_server(log, shop):
    home = ("--home", log.home)
    assert "No alert is firing. The charter sets no objective" in tallystick("alerts", *home).out
    run = shop.transitions()
    log.append(*run.records)
    said = tallystick("alerts", *home, code=1).out
    assert "1 unauthorized effect" in said
    assert f"tallystick show {run.id}" in said
    assert json.loads(tallystick("alerts", "--json", *home, code=1).out)["runs"] == [run.id]


def test_a_run_of_spans_counts_once_it_is_a_run_and_burns_when_it_ends(clock, log, monitor):
    objectives = {"trace_completeness": {"min": 0.99, "min_traffic": 1}}
    Log.init(log.home, charter=Charter({"workflows": {"refunds": {"objectives": objectives}}}))
    clock.now = instants.to_datetime(START) + timedelta(minutes=41)
    trace = Trace()
    trace.add({}, trace.add(AGENT, at=(0, 40 * 60_000)))
    for span, runs, expected in zip(trace.spans[::-1], (0, 1), ([], ALL_THREE), strict=True):
        trace.spans = [span]
        assert log.ingest(a_file(trace.body())).accepted == 1
        assert firing(monitor) == expected
        assert monitor.sli()["runs"] == monitor.sli(workflow="refunds")["runs"] == log.sli()["runs"] == runs
