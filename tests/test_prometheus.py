"""The metrics and the rules, as Prometheus's own tool reads them."""

import json
import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tallystick import Charter, Log
from tallystick.monitor.metrics import HELP
from tallystick.monitor.monitor import Monitor
from tallystick.monitor.rules import rules

from support import ROOT, records_of, tallystick
from traffic import WORKFLOW
from watching import hold_to, in_workflow, play, settle

EVERY = {
    "accepted_outcome_rate": {"min": 0.99},
    "unauthorized_effect_rate": {"max": 0},
    "duplicate_effect_rate": {"max": 1e-7, "min_traffic": 2},
    "postcondition_failure_rate": {"max": 0},
    "intervention_rate": {"max": 2},
    "cost_per_accepted_outcome": {"max": 0.01},
    "trace_completeness": {"min": 0.9},
}


@pytest.fixture
def promtool(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed; Debian's prometheus package has it")

    def run(*arguments, stdin=""):
        done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def series(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def trouble(log, shop, clock):
    shop.clock = clock.ago(minutes=2)
    first = shop.refund(observed=1)
    runs = [first, shop.refund(tenant=first.tenant, order=first.order), in_workflow(shop.transitions(), "order_4711")]
    log.append(*records_of(*runs))
    return runs


def assert_rules_fire(promtool, folder, charter, scraped, expected, minutes=1):
    """Prometheus, given these series for some minutes, fires the expected alerts and no other."""
    (folder / "rules.yml").write_text(rules(charter))
    given = [{"series": series(s.name, s.labels), "values": f"{s.value:f}+0x{minutes}"} for s in scraped]
    check = {
        "expr": 'count by (alertname, severity, workflow, sli) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minutes}m",
        "exp_samples": [{"labels": series("", labels), "value": 1} for labels in expected],
    }
    test = {
        "rule_files": ["rules.yml"],
        "tests": [{"interval": "1m", "input_series": given, "promql_expr_test": [check]}],
    }
    (folder / "test.yml").write_text(json.dumps(test))
    assert "SUCCESS" in promtool("test", "rules", "test.yml")


def test_the_metrics_pass_promtool_and_are_the_logs_figures(clock, log, shop, promtool):
    hold_to(log, overall=EVERY, **EVERY)
    assert promtool("check", "metrics", stdin=Monitor(log).metrics()) == ""
    trouble(log, shop, clock)
    text = settle(Monitor(log)).metrics()
    assert promtool("check", "metrics", stdin=text) == ""
    assert {sample.name for sample in samples(text)} == {f"tallystick_{name}" for name in HELP}
    found = {(s.name, s.labels.get("workflow"), s.labels.get("sli")): s.value for s in samples(text)}
    for label, workflow in ((WORKFLOW, WORKFLOW), ("other", "order_4711")):
        for sli, ratio in log.sli(workflow=workflow)["slis"].items():
            parts = (found.get((f"tallystick_sli{part}", label, sli)) for part in ("", "_numerator", "_denominator"))
            assert list(parts) == list(ratio.values())


def test_no_label_comes_from_a_record(clock, log, shop):
    trouble(log, shop, clock)
    for declared, labels in ((WORKFLOW, {WORKFLOW, "other"}), ("other", {"other", "_other"})):
        Log.init(log.home, charter=Charter({"workflows": {declared: {}}}))
        found = samples(settle(Monitor(log)).metrics())
        assert {sample.labels["workflow"] for sample in found if "workflow" in sample.labels} == labels
        assert not re.search(r"\d", "".join(value for sample in found for value in sample.labels.values()))


def test_the_rules_pass_promtool(log, tmp_path, promtool):
    (tmp_path / "empty.toml").touch()
    hold_to(log, overall=EVERY, **EVERY)
    for options, count in ((("--home", log.home), 6 + 2 * 6 * 3), (("--charter", tmp_path / "empty.toml"), 6)):
        (tmp_path / "rules.yml").write_text(tallystick("rules", *options).out)
        assert f"SUCCESS: {count} rules found" in promtool("check", "rules", "--lint-fatal", "rules.yml")


@pytest.mark.parametrize(
    ("traffic", "offences", "count"),
    [
        ({}, False, 0),
        ({2: (0, 9)}, False, 0),
        ({2: (0, 10)}, False, 12),
        ({2: (99, 1)}, False, 2),
        ({20: (0, 10), 2: (5, 0)}, False, 8),
        ({120: (9, 1)}, True, 19),
    ],
)
def test_prometheus_fires_what_the_monitor_does(clock, log, shop, tmp_path, promtool, traffic, offences, count):
    hold_to(log, overall=EVERY, **EVERY)
    for minutes, (good, bad) in traffic.items():
        play(log, shop, clock.ago(minutes=minutes), good=good, bad=bad)
    if offences:
        trouble(log, shop, clock)
    monitor = settle(Monitor(log))
    expected = []
    for alert in monitor.alerts().firing:
        workflow = {"unauthorized_effect": "other", "duplicate_effect": WORKFLOW}.get(alert.name, alert.workflow)
        name = "Tallystick" + alert.name.title().replace("_", "")
        labels = {"alertname": name, "severity": alert.severity, "workflow": workflow, "sli": alert.sli}
        expected.append({key: value for key, value in labels.items() if value})
    assert len(expected) == count
    assert_rules_fire(promtool, tmp_path, log.charter, samples(monitor.metrics()), expected)


def test_open_effect_rule_fires_during_a_monitor_restart_and_stops_when_resolved(log, tmp_path, promtool):
    (tmp_path / "rules.yml").write_text(rules(log.charter))
    assert "tallystick_runs_with_open_effect" not in Monitor(log).metrics()
    assert 'tallystick_runs_with_open_effect{kind="open_mismatch"} 0' in settle(Monitor(log)).metrics()
    expression = 'count(ALERTS{alertname="TallystickOpenMismatch",alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [
            {"series": 'tallystick_runs_with_open_effect{kind="open_mismatch"}', "values": "1 stale _x20 0"}
        ],
        "promql_expr_test": [
            {"expr": expression, "eval_time": "20m", "exp_samples": [{"labels": "{}", "value": 1}]},
            {"expr": expression, "eval_time": "23m", "exp_samples": []},
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", "test.yml")


def test_silence_is_an_alert(log, tmp_path, promtool):
    failing = {"alertname": "TallystickMonitorFailing", "severity": "page"}
    behind = {"alertname": "TallystickMonitorBehind", "severity": "ticket"}
    assert_rules_fire(promtool, tmp_path, log.charter, [], [failing], minutes=4)
    assert_rules_fire(promtool, tmp_path, log.charter, samples(Monitor(log).metrics()), [failing, behind], minutes=31)


def test_every_metric_is_documented():
    page = (ROOT / "docs/alerts.md").read_text(encoding="utf-8")
    assert [name for name in HELP if f"`tallystick_{name}`" not in page] == []
