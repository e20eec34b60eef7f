import random
from datetime import UTC, datetime, timedelta

import pytest

from tallystick import Charter, Log, Pseudonyms, TallystickError

from support import changed, charter, fractions, named, new_log, records_of
from traffic import Run, Shop


def measured(log, *runs, **window):
    log.append(*records_of(*runs))
    return log.sli(**window)


def test_an_empty_denominator_gives_null(log):
    assert list(log.sli()["slis"].values()) == [{"value": None, "numerator": 0, "denominator": 0}] * 7


def test_all_seven(log, shop):
    first = shop.refund(approver="someone")
    again = shop.refund(tenant=first.tenant, order=first.order)
    runs = [first, shop.retry(first), again, shop.refund(observed=1), shop.refund(decision="deny"), shop.transitions()]
    cost = sum(named(run, "agent.state.transition")[-1]["telemetry"]["agent.cost.usd"] for run in runs)
    result = measured(log, *runs)
    assert fractions(result) == {
        "accepted_outcome_rate": (4, 6),
        "unauthorized_effect_rate": (1, 4),
        "duplicate_effect_rate": (1, 4),
        "postcondition_failure_rate": (1, 4),
        "intervention_rate": (1, 6),
        "cost_per_accepted_outcome": (pytest.approx(cost), 4),
        "trace_completeness": (5, 6),
    }
    assert result["by_operation"]["accepted_outcome_rate"] == {"value": 0.5, "numerator": 2, "denominator": 4}
    assert [run.run_id for run in log.runs() if any(effect.duplicate for effect in run.effects)] == [again.id]


def test_why_an_effect_is_unauthorized(log, shop):
    edits = [
        {"decision": "deny"},
        {"action": "other"},
        {"tenant_hash": shop.digest()},
        {"resource_hash": shop.digest()},
    ]
    runs = [shop.refund() for _ in range(6)]
    for run, edit in zip(runs, [*edits, {"decision_id": shop.uuid()}, {"run_id": shop.uuid()}], strict=True):
        named(run, "agent.policy.decision")[0].update(edit)  # The last is in the log, though in another run.
    result = measured(log, *runs)
    assert result["unauthorized_effects"] == {"denied": 1, "mismatched": 3, "missing": 1}
    assert fractions(result)["unauthorized_effect_rate"] == (5, 6)


def test_effects_are_judged_across_the_windows_edge(log, shop):
    first = shop.refund()
    shop.clock = edge = shop.clock + timedelta(days=1)
    runs = first, shop.retry(first), shop.refund(tenant=first.tenant, order=first.order)
    after, before = fractions(measured(log, *runs, since=edge)), fractions(log.sli(until=edge))
    assert (after["duplicate_effect_rate"], after["unauthorized_effect_rate"]) == ((1, 1), (0, 1))
    assert before["duplicate_effect_rate"] == (0, 1)


def test_a_window_holds_its_start_and_not_its_end(log, shop):
    run = shop.refund()
    started = datetime.fromisoformat(run.started)
    assert measured(log, run, since=started, until=started + timedelta(microseconds=1))["runs"] == 1
    assert log.sli(until=started)["runs"] == log.sli(since=started + timedelta(microseconds=1))["runs"] == 0
    with pytest.raises(TallystickError, match="ends before it starts"):
        log.sli(since=started, until=started - timedelta(days=1))


def test_an_effect_of_a_run_that_crashed_is_counted_once_and_settled_by_its_retry(log, shop):
    crashed = Run(shop)
    crashed.state("received")
    committed = crashed.commit(crashed.intend()[0]["policy_decision_id"])
    assert measured(log, crashed)["unresolved_effects"] == 1
    crashed.receipts.append(committed)
    result = measured(log, shop.retry(crashed), shop.retry(crashed))
    assert (result["unresolved_effects"], fractions(result)["unauthorized_effect_rate"]) == (0, (0, 1))
    assert fractions(log.sli(until=datetime.fromisoformat(crashed.records[-1]["occurred_at"]))) == {
        **fractions(result),
        "accepted_outcome_rate": (0, 1),
        "intervention_rate": (0, 1),
        "cost_per_accepted_outcome": (0, 0),
        "trace_completeness": (0, 1),
    }


def test_an_effect_whose_own_run_left_no_trace_is_counted_once(log, shop):
    hidden = shop.refund()
    assert fractions(measured(log, shop.retry(hidden), shop.retry(hidden)))["unauthorized_effect_rate"] == (1, 1)


def test_a_refusal_settles_an_intent(log, shop):
    run = Run(shop)
    fields, tool = run.intend()
    run.event("agent.external.effect", fields | {"phase": "refused"}, tool)
    assert measured(log, run.end("policy_denied_at_commit"))["unresolved_effects"] == 0


def test_a_forged_receipt_is_no_effect_and_a_forged_readback_leaves_one_unresolved(log, shop):
    forged, unread = shop.refund(), shop.refund()
    forged.receipts[0]["service_receipt"]["signature"] = unread.receipts[0]["service_receipt"]["signature"]
    unread.receipts[0]["readback"]["revision"] = "43"
    result = measured(log, forged, unread)
    assert (result["unresolved_effects"], fractions(result)["duplicate_effect_rate"]) == (2, (0, 1))
    assert fractions(result)["accepted_outcome_rate"] == (0, 2)


def test_a_change_that_only_a_later_retry_sees_is_not_the_effects_failure(log, shop):
    first = shop.refund()
    retry = Run(shop, tenant=first.tenant, order=first.order)
    retry.effect(earlier=first.receipts[0], observed=1)
    assert fractions(measured(log, first, retry.end("readback_mismatch")))["postcondition_failure_rate"] == (0, 1)


def test_an_interaction_counts_once_and_an_automatic_one_not_at_all(log, shop):
    run = Run(shop)
    run.human("approved", interaction_id=run.human("requested")["interaction_id"])
    run.human("approved", automatic=True)
    run.human("completed", kind="correction")
    assert fractions(measured(log, run.end("completed")))["intervention_rate"] == (2, 1)


def test_cost_falls_back_to_model_calls_and_an_unknown_price_is_not_zero(log, shop):
    partly, unknown = Run(shop), Run(shop)
    priced = partly.inference()["cost_usd"]
    partly.inference(priced=False)
    unknown.inference(priced=False)
    result = measured(log, partly, unknown)
    assert (result["unpriced_calls"], fractions(result)["cost_per_accepted_outcome"]) == (2, (priced, 0))
    assert [run.to_json()["cost_usd"] for run in log.runs()] == [None, priced]


def test_what_the_charter_excludes(log, shop):
    log.append(*records_of(shop.refund(), Run(shop).end("cancelled")))
    for declared, accepted, interventions in (
        (charter(ineligible_stop_reasons=["cancelled"]), (1, 1), (0, 1)),
        (charter(eligible=False), (0, 0), (0, 0)),
        (Charter(), (0, 0), (0, 2)),
    ):
        result = fractions(Log.init(log.home, charter=declared).sli())
        assert (result["accepted_outcome_rate"], result["intervention_rate"]) == (accepted, interventions)
        assert result["trace_completeness"] == (2, 2)


def test_groups_add_up_and_agree_with_filters_over_many_pages(tmp_path):
    shop, chance, runs = (
        Shop(3, tenants=4, releases=3, start=datetime(2026, 9, 1, 23, 50, tzinfo=UTC)),
        random.Random(3),
        [],
    )
    for _ in range(300):
        runs.append(shop.refund())
    runs += [shop.retry(run) for run in chance.sample(runs, 300)]
    with new_log(tmp_path / "home", shop) as log:
        whole = fractions(measured(log, *runs))
        assert (whole["accepted_outcome_rate"], whole["unauthorized_effect_rate"]) == ((600, 600), (0, 300))
        for by, count in (("tenant", 4), ("release", 3), ("workflow", 1), ("day", 2), ("hour", 2), ("week", 1)):
            groups = log.sli(by=by)["groups"]
            assert len(groups) == count
            assert sum(fractions(group)["duplicate_effect_rate"][1] for group in groups) == 300
            if by in ("tenant", "release", "workflow"):
                assert log.sli(**{by: groups[0][by]})["slis"] == groups[0]["slis"]
        assert [run.run_id for run in log.runs()] == [run.id for run in reversed(runs)]
        with pytest.raises(TallystickError, match="cannot group by 'colour'"):
            log.sli(by=["colour"])


def test_a_tenant_is_found_by_its_raw_id_in_either_form(log, shop):
    for names in (log.pseudonyms, Pseudonyms(None)):
        event = Run(shop).state("received")
        log.append(changed(event, ("telemetry", "agent.tenant.hash"), names.of("tenant", "acme")))
    assert (log.sli(tenant="acme")["runs"], log.sli(tenant="other")["runs"]) == (2, 0)


def test_a_reused_effect_id_cannot_hide_an_unauthorized_effect_in_any_window(log, shop, monkeypatch):
    first, second = shop.refund(), Run(shop)
    second.state("received")
    with monkeypatch.context() as patch:
        patch.setattr(shop, "uuid", lambda: first.receipts[0]["effect_id"])
        committed = second.commit(shop.uuid())
    second.read_back(committed)
    edge = datetime.fromisoformat(second.started)
    assert fractions(measured(log, first, second))["unauthorized_effect_rate"] == (1, 1)
    assert [fractions(log.sli(**{side: edge}))["unauthorized_effect_rate"] for side in ("until", "since")] == [
        (1, 1),
        (0, 0),
    ]
    assert not log.show(first.id).verdict.ok


@pytest.mark.parametrize("receipt_first", [True, False])
def test_a_receipt_cannot_move_a_run_out_of_its_window(log, shop, receipt_first):
    run = shop.refund()
    forged = changed(run.receipts[0], ("readback", "verified_at"), "2001-01-01T00:00:00Z")
    for records in ([forged], run.records)[:: 1 if receipt_first else -1]:
        log.append(*records)
    assert log.sli(since=datetime.fromisoformat(run.started))["runs"] == 1
    assert log.audit()


def test_a_cost_declared_on_the_way_counts_and_an_unknown_one_is_not_free(log, shop):
    unknown = Run(shop)
    unknown.inference(priced=False)
    unknown.effect()
    named(unknown.end("completed"), "agent.state.transition")[0]["telemetry"]["agent.cost.usd"] = 0
    result = measured(log, unknown)
    assert (result["slis"]["cost_per_accepted_outcome"]["value"], result["runs_of_unknown_cost"]) == (None, 1)
    crashed = Run(shop)
    crashed.state("working")["telemetry"]["agent.cost.usd"] = 50
    assert measured(log, crashed)["slis"]["cost_per_accepted_outcome"]["value"] == 50


def test_whether_an_effect_is_a_duplicate_does_not_depend_on_which_runs_are_read_with_it(log, shop, monkeypatch):
    first, reuser = shop.refund(), Run(shop)
    with monkeypatch.context() as patch:
        patch.setattr(shop, "uuid", lambda: first.receipts[0]["effect_id"])
        committed = reuser.commit(shop.uuid())
    reuser.read_back(committed)
    last = shop.refund(tenant=reuser.tenant, order=reuser.order)
    log.append(*records_of(first, reuser, last))
    assert log.show(last.id).verdict == next(log.runs())
