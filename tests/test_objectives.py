"""Objectives, the release gate, and `sli` as a comparison and as CSV."""

import csv
import io
import json

import pytest

from tallystick import Log, TallystickError
from tallystick.cli.sli_tables import csv_rows, say_groups
from tallystick.cli.terminal import emit_csv

from support import new_log, records_of, tallystick
from traffic import WORKFLOW, Run, Shop
from watching import hold_to, in_workflow, play


def statuses(log, **selection):
    return [(each["status"], each["reason"]) for each in log.sli(**selection)["objectives"]]


def gate(log, *options, code):
    return tallystick("sli", "--check", "--home", log.home, *options, code=code)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[objectives]\naccepted_rate = {min = 0.9}", "unknown key: accepted_rate"),
        ("[objectives]\ntrace_completeness = {max = 0.9}", "trace_completeness: has an unknown key: max"),
        ("[objectives]\ntrace_completeness = {}", "trace_completeness: lacks the required field min"),
        ("[objectives]\ntrace_completeness = 0.9", "trace_completeness: must be of type object"),
        ("[objectives]\ntrace_completeness = {min = 99}", "trace_completeness.min: must be at most 1"),
        ("[objectives]\ntrace_completeness = {min = 0}", "must be more than 0"),
        ("[objectives]\ntrace_completeness = {min = nan}", "trace_completeness"),
        ("[objectives]\nintervention_rate = {max = inf}", "intervention_rate"),
        ("[objectives]\nduplicate_effect_rate = {max = 1}", "duplicate_effect_rate.max: must be less than 1"),
        ("[objectives]\nintervention_rate = {max = -1}", "must be at least 0"),
        ("[objectives]\nintervention_rate = {max = 1, min_traffic = 0}", "min_traffic: must be at least 1"),
        ("[objectives]\naccepted_outcome_rate = {min = 0.9}", "never be met, since no workflow has verifiers"),
        ("[workflows.ab.objectives]\ncost_per_accepted_outcome = {max = 1}", "ab.objectives.cost.* no verifiers"),
        ("[workflows.ab]\neligible = false\nobjectives.intervention_rate.max = 1", "no eligible runs"),
        ("[workflows.ab]\nactions = []\nobjectives.duplicate_effect_rate.max = 0", "no actions"),
    ],
)
def test_a_misspelt_or_impossible_objective_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "charter.toml").write_text(text)
    with pytest.raises(TallystickError, match=cause):
        Log.init(tmp_path / "home", charter=tmp_path / "charter.toml")


def test_an_objective_is_met_at_its_very_bound(log, shop):
    play(log, shop, shop.clock, good=9, bad=1)  # In floats, 1 - 0.9 is less than a tenth.
    for target, status in ((0.9, "met"), (0.900001, "missed")):
        hold_to(log, accepted_outcome_rate={"min": target})
        assert statuses(log) == [(status, None)]
    hold_to(log, accepted_outcome_rate={"min": 0.9, "min_traffic": 11})
    assert statuses(log) == [("unknown", "traffic of 10 is below 11")]


@pytest.mark.parametrize(
    "sli", ["unauthorized_effect_rate", "duplicate_effect_rate", "postcondition_failure_rate", "intervention_rate"]
)
def test_each_ceiling_can_be_met_and_missed(log, shop, sli):
    first = shop.refund(approver="someone", observed=1)
    again = shop.refund(tenant=first.tenant, order=first.order)
    log.append(*records_of(first, again, shop.transitions(), shop.refund()))
    for target, status in ((0.25, "met"), (0.24, "missed")):
        hold_to(log, **{sli: {"max": target}})
        assert statuses(log) == [(status, None)]


def test_an_unresolved_effect_counts_as_the_worst_it_could_be(log, shop):
    crashed = Run(shop)
    crashed.state("received")
    crashed.intend()
    log.append(*records_of(shop.refund(), crashed))
    hold_to(log, duplicate_effect_rate={"max": 0.49}, postcondition_failure_rate={"max": 0.5})
    assert statuses(log) == [("unknown", "1 unresolved effect could make it a miss"), ("met", None)]


def test_an_unauthorized_write_cannot_pass_for_want_of_a_receipt(log, shop):
    run = Run(shop)
    run.tool("refund", writes=True)
    log.append(*records_of(shop.refund(), run.end("completed")))
    hold_to(log, unauthorized_effect_rate={"max": 0})
    assert statuses(log) == [("unknown", "there is no receipt for 1 unauthorized write")]


def test_a_cost_that_is_not_known_can_miss_and_cannot_pass(log, shop):
    partly = Run(shop)
    partly.inference(priced=False)
    hold_to(log, cost_per_accepted_outcome={"max": 5})
    log.append(*Run(shop).end("cancelled").records)
    assert statuses(log) == [("missed", None)]  # Money for no outcome.
    log.append(*shop.refund().records)
    assert statuses(log) == [("met", None)]
    log.append(*partly.end("cancelled").records)
    assert statuses(log) == [("unknown", "the cost of 1 run is not known in full")]
    hold_to(log, cost_per_accepted_outcome={"max": 0.0001})
    assert statuses(log) == [("missed", None)]


def test_a_workflow_is_held_to_its_own_runs(log, shop):
    hold_to(log, overall={"trace_completeness": {"min": 1}}, trace_completeness={"min": 1})
    log.append(*records_of(shop.refund(), in_workflow(shop.transitions(), "triage")))
    assert statuses(log) == [("missed", None), ("met", None)]
    assert statuses(log, workflow=WORKFLOW) == [("met", None)] * 2
    assert statuses(log, workflow="triage") == [("missed", None)]
    assert [len(group["objectives"]) for group in log.sli(by="workflow")["groups"]] == [2, 1]


def test_the_gate_fails_closed(log, shop):
    assert "sets no objective" in gate(log, code=2).err
    hold_to(log, accepted_outcome_rate={"min": 0.5}, duplicate_effect_rate={"max": 0})
    assert "no run matches" in gate(log, code=1).err
    play(log, shop, shop.clock, bad=1)
    said = gate(log, "--json", code=1)
    assert f"accepted_outcome_rate of {WORKFLOW} is missed" in said.err
    assert f"duplicate_effect_rate of {WORKFLOW} is not shown to be met: nothing to measure" in said.err
    assert json.loads(said.out) == log.sli()
    assert "MISSED" in tallystick("sli", "--home", log.home).out
    (run,) = play(log, shop, shop.clock, good=1)
    assert "at least 50%" in gate(log, "--release", run.release, code=0).out
    assert "no run matches" in gate(log, "--release", run.release[:-1], code=1).err
    assert "for the workflow 'refunds'" in gate(log, "--workflow", "refunds", code=2).err
    assert "one of --csv and --json" in gate(log, "--csv", "--json", code=2).err


def test_releases_stand_side_by_side_in_the_order_they_appeared(tmp_path):
    shop = Shop(2, releases=5)
    releases = sorted(shop.releases, reverse=True)
    with new_log(tmp_path / "home", shop) as log:
        hold_to(log, accepted_outcome_rate={"min": 0.5})
        for bad, release in enumerate(releases):
            shop.releases = [release]
            play(log, shop, shop.clock, good=1, bad=bad)
    lines = [line.split() for line in tallystick("sli", "--by", "release", "--home", log.home).out.splitlines()]
    digests = [digest for digest, _ in releases]
    assert [word for line in lines if line[:1] == ["RELEASE"] for word in line[1:]] == [d[:19] for d in digests]
    assert [" ".join(line[1:]) for line in lines if line[:1] == ["accepted_outcome_rate"]][:2] == [
        "100.00% 50.00% (-50.00) 33.33% (-16.67) 25.00% (-8.33)",
        "20.00% (-5.00)",
    ]
    assert next(line for line in lines if line[:1] == ["objective:"])[-4:] == ["met", "met", "MISSED", "MISSED"]
    rows = csv.DictReader(io.StringIO(tallystick("sli", "--by", "release", "--csv", "--home", log.home).out))
    assert [(row["release"], float(row["accepted_outcome_rate"]), row["objectives_missed"]) for row in rows] == [
        (digest, 1 / runs, str(int(runs > 2))) for runs, digest in enumerate(digests, 1)
    ]


def test_csv_leaves_a_null_empty(log):
    (row,) = csv.DictReader(io.StringIO(tallystick("sli", "--csv", "--home", log.home).out))
    assert (row["runs"], row["trace_completeness"], row["trace_completeness_denominator"]) == ("0", "", "0")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2,+3", "'-2,+3"),
        ("a;=1", "a;'=1"),
        ("\t=1\r\n\x1b[2J\u202e", "\\t=1\\r\\n\\x1b[2J\\u202e"),
    ],
)
def test_text_from_a_record_stays_text(log, shop, capsys, name, cell):
    log.append(*shop.refund().records)
    measured = log.sli(by=["workflow", "release"])
    measured["groups"][0]["workflow"] = name  # The schemas admit no such name, and the output does not rely on that.
    emit_csv(csv_rows(measured, ["workflow"]))
    assert [row["workflow"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [cell]
    say_groups(measured["groups"], ["workflow", "release"])
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))
