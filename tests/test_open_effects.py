"""Mismatched and unresolved effects that still need an operator, and their alerts."""

import json
import time
from datetime import timedelta

import pytest

from tallystick import Action, Mismatch
from tallystick.collector.console import questions, views
from tallystick.collector.console.search import Found
from tallystick.monitor.monitor import Monitor
from tallystick.pages.console import Visitor

from payments import ORDER, WHO, attempt, raising
from support import tallystick
from traffic import Run
from watching import firing, settle


def create_overpaying_action(payments, **options):
    def commit(request):
        payments.paid.append((request.idempotency_key, {"cents": 9999}))

    return payments.action(commit=commit, **options)


def create_second_action(name, *, matches=True):
    committed_keys = set()

    def observe(request):
        if request.idempotency_key in committed_keys:
            return request.proposal if matches else {"cents": 1}
        return None

    def commit(request):
        committed_keys.add(request.idempotency_key)

    return Action(name, commit=commit, observe=observe, policy=lambda _: True, settle=0.01)


def correct_payments(payments):
    payments.paid[:] = [(key, ORDER["proposal"]) for key, _ in payments.paid]
    time.sleep(0.005)  # Readback times have millisecond resolution.


def get_open_mismatches(log, run):
    return log.show(run.id).to_json()["open_mismatches"]


def test_uncompensated_mismatch_is_open(recorder, own_log, payments):
    run, mismatch = attempt(recorder, create_overpaying_action(payments))
    assert get_open_mismatches(own_log, run) == {mismatch.receipt["effect_id"]: mismatch.receipt["operation_id"]}


def test_mismatch_compensated_by_a_callback_is_not_open(recorder, own_log, payments):
    run, mismatch = attempt(recorder, create_overpaying_action(payments, compensate=lambda _: payments.paid.clear()))
    assert mismatch.compensation
    assert get_open_mismatches(own_log, run) == {}


def test_mismatch_compensated_by_a_named_action_is_not_open(recorder, own_log, payments):
    run, mismatch = attempt(recorder, create_overpaying_action(payments, compensate=create_second_action("reverse")))
    assert mismatch.compensation
    assert get_open_mismatches(own_log, run) == {}


@pytest.mark.parametrize(
    "compensate", [raising(ConnectionError), lambda _: None, create_second_action("reverse", matches=False)]
)
def test_mismatch_whose_compensation_is_not_confirmed_is_open(recorder, own_log, payments, compensate):
    run, mismatch = attempt(recorder, create_overpaying_action(payments, compensate=compensate, timeout=0.05))
    assert mismatch.receipt["effect_id"] in get_open_mismatches(own_log, run)


def test_unrelated_effect_on_the_same_resource_does_not_close_a_mismatch(recorder, own_log, payments):
    with recorder.run("refunds", **WHO) as run:
        with pytest.raises(Mismatch):
            run.effect(create_overpaying_action(payments), **ORDER)
        run.effect(create_second_action("notify"), **ORDER)
    assert len(get_open_mismatches(own_log, run)) == 1


def test_one_compensation_closes_only_its_own_mismatch(recorder, own_log, payments):
    compensated_action = create_overpaying_action(payments, compensate=lambda _: payments.paid.pop())
    with recorder.run("refunds", **WHO) as run:
        with pytest.raises(Mismatch) as uncompensated:
            run.effect(create_overpaying_action(payments), **ORDER, key="first")
        with pytest.raises(Mismatch):
            run.effect(compensated_action, **ORDER, key="second")
    assert list(get_open_mismatches(own_log, run)) == [uncompensated.value.receipt["effect_id"]]


def test_later_matching_readback_by_another_run_closes_a_mismatch(recorder, own_log, payments):
    run, _ = attempt(recorder, action := create_overpaying_action(payments))
    retry, _ = attempt(recorder, action)
    assert (len(get_open_mismatches(own_log, run)), get_open_mismatches(own_log, retry)) == (1, {})
    correct_payments(payments)
    attempt(recorder, action)
    assert get_open_mismatches(own_log, run) == {}


def test_later_matching_readback_by_the_same_run_closes_a_mismatch(recorder, own_log, payments):
    action = create_overpaying_action(payments)
    with recorder.run("refunds", **WHO) as run:
        with pytest.raises(Mismatch):
            run.effect(action, **ORDER)
        correct_payments(payments)
        run.effect(action, **ORDER)
    assert get_open_mismatches(own_log, run) == {}


def test_open_mismatch_alerts_without_an_objective_until_it_is_corrected(clock, log, shop):
    shop.clock, monitor = clock.now, Monitor(log)
    run = shop.refund(observed=1)
    log.append(*run.records)
    assert [(each.name, each.runs) for each in settle(monitor).alerts().firing] == [("open_mismatch", (run.id,))]
    clock.advance(days=400)
    assert firing(monitor) == firing(Monitor(log)) == ["open_mismatch"]
    log.append(*shop.retry(run).records)
    assert firing(monitor) == firing(Monitor(log)) == []


def test_compensated_mismatch_raises_no_alert(recorder, own_log, payments):
    attempt(recorder, create_overpaying_action(payments, compensate=lambda _: payments.paid.clear()))
    assert firing(Monitor(own_log)) == []


def test_unknown_outcome_alerts_until_reconcile_resolves_it(recorder, own_log, payments):
    monitor = Monitor(own_log)
    attempt(recorder, payments.action(commit=raising(TimeoutError()), timeout=0.05))
    assert firing(monitor) == ["unresolved_effect"]
    recorder.reconcile(payments.action(void=lambda _: True), older_than=0)
    assert firing(monitor) == []


@pytest.mark.parametrize("producer_clock_offset", [timedelta(0), timedelta(days=400)])
def test_effect_in_flight_alerts_only_after_its_grace_period(clock, log, shop, producer_clock_offset):
    shop.clock, monitor = clock.now + producer_clock_offset, Monitor(log)
    run = Run(shop)
    log.append(run.state("received"))
    clock.advance(minutes=10)
    shop.clock = clock.now + producer_clock_offset
    run.intend()
    log.append(*run.records)
    clock.advance(minutes=4)
    log.append(run.inference())
    assert firing(monitor) == firing(Monitor(log)) == []
    clock.advance(minutes=2)
    assert log.show(run.id).verdict.status == "running"
    assert firing(monitor) == firing(Monitor(log)) == ["unresolved_effect"]


def test_each_further_open_effect_adds_a_mark_for_the_webhook(log, shop):
    monitor, marks = Monitor(log), []
    for _ in range(2):
        log.append(*shop.refund(observed=1).records)
        marks += [alert.marks for alert in settle(monitor).alerts().firing]
    assert marks[0] < marks[1]


def test_alerts_and_sli_check_exit_with_1_whatever_the_window(log, shop):
    log.append(*shop.refund(observed=1).records)
    assert json.loads(tallystick("alerts", "--json", "--home", log.home, code=1).out)["alert"] == "open_mismatch"
    errors = tallystick("sli", "--check", "--since", "2100-01-01", "--home", log.home, code=1).err
    assert errors.startswith("check failed: open_mismatch: 1 run with")


def test_console_alert_links_to_the_runs_with_an_open_mismatch(log, shop):
    run = shop.refund(observed=1)
    log.append(*run.records, *shop.refund().records)
    monitor, visitor = settle(Monitor(log)), Visitor("http://localhost", False, True, True, "reader", None)
    survey = questions.survey(monitor, questions.Scope(workflow=None, tenant=None, only=None), None)
    overview = views.overview(log, visitor, Found(), dict.fromkeys(("workflow", "of", "window")), survey)
    assert "figure=open_mismatches" in overview.split("Alert: open mismatch")[1].split("</p>")[0]
    assert monitor.runs("open_mismatches").run_ids == [run.id]
    assert "The target does not hold what was expected" in views.run(log, visitor, run.id)
