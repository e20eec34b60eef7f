"""Telemetry that another implementation made."""

import json
import random

import pytest

from tallystick import Log

from support import checks, fractions, read_lines, tallystick, write_lines


@pytest.fixture
def invoices(conformance):
    return conformance / "invoice-runs"


@pytest.fixture
def expected(invoices):
    return json.loads((invoices / "expected.json").read_text())


def new_log(home, invoices):
    return Log.init(home, charter=invoices / "charter.toml", trust=invoices / "trust.json")


def assert_expected(measured, runs, expected):
    for name, ratio in expected["slis"].items():
        assert fractions(measured)[name] == (ratio["numerator"], ratio["denominator"]), name
    assert measured["unresolved_effects"] == expected["unresolved_effects"]
    assert {run["run_id"]: (run["stop_reason"], run["cost_usd"], run["accepted"], run["effects"]) for run in runs} == {
        run["run_id"]: (
            run["stop_reason"],
            run["cost_usd"],
            run["accepted"],
            [run["effect_id"]] * bool(run["effect_id"]),
        )
        for run in expected["runs"]
    }


@pytest.mark.parametrize("seed", range(6))
def test_the_slis_in_any_order_and_grouping_and_however_often(tmp_path, invoices, expected, seed):
    chance = random.Random(seed)
    records = read_lines(invoices / "events.jsonl") + read_lines(invoices / "receipts.jsonl")
    sent = records + chance.sample(records, 100)
    chance.shuffle(sent)
    with new_log(tmp_path / "clean", invoices) as clean, new_log(tmp_path / "home", invoices) as log:
        clean.append(*records)
        accepted = 0
        while sent:
            count = chance.choice([1, 1, 2, 1 + 10 * seed])
            accepted += log.append(*sent[:count]).accepted
            del sent[:count]
        assert accepted == len(records)
        assert_expected(log.sli(), [run.to_json() for run in log.runs()], expected)
        assert [run.to_json() for run in log.runs()] == [run.to_json() for run in clean.runs()]
        assert log.audit()


def test_the_whole_job_from_the_command_line(tmp_path, invoices, expected, weaver_schema):
    home = ("--home", tmp_path / "home")
    files = invoices / "receipts.jsonl", invoices / "events.jsonl"
    tallystick("init", "--charter", invoices / "charter.toml", "--trust", invoices / "trust.json", *home)
    for accepted in (156, 0):
        printed = json.loads(tallystick("ingest", *files, "--json", *home).out)
        assert printed == {"accepted": accepted, "duplicate": 156 - accepted, "rejected": 0}
    runs = map(json.loads, tallystick("runs", "--json", *home).out.splitlines())
    assert_expected(json.loads(tallystick("sli", "--json", *home).out), runs, expected)

    with Log(tmp_path / "home") as log:
        bundles = [log.bundle(run["run_id"]) for run in expected["runs"]]
    assert all(map(weaver_schema.is_valid, bundles))
    (tmp_path / "trust.json").write_text(tallystick("keys", "export", *home).out)
    (tmp_path / "home").rename(tmp_path / "out of reach")
    file = write_lines(tmp_path / "bundles.jsonl", bundles)
    verdicts = tallystick("verify", file, "--trust", tmp_path / "trust.json", "--json", code=1).out.splitlines()
    for run, verdict in zip(expected["runs"], map(json.loads, verdicts), strict=True):
        assert verdict["intact"], run["scenario"]
        # The reference loop logs no policy decisions, so each run with an effect is unauthorised.
        assert [finding["check"] for finding in verdict["findings"]] == ["unauthorized_effect"] * bool(run["effect_id"])
        assert verdict["ok"] == (not run["effect_id"])


def test_trust_is_applied_on_reading(tmp_path, invoices, expected):
    with Log.init(tmp_path / "home", charter=invoices / "charter.toml") as log:
        log.ingest(invoices / "events.jsonl", invoices / "receipts.jsonl")
        untrusting = log.sli()
        assert fractions(untrusting)["accepted_outcome_rate"] == (0, 20)
        assert untrusting["slis"]["duplicate_effect_rate"] == {"value": None, "numerator": 0, "denominator": 0}
        assert untrusting["unresolved_effects"] == 7
        assert checks(log.show(expected["runs"][0]["run_id"]).verdict.findings) == [
            "key",
            "unbacked_outcome",
            "unresolved_effect",
        ]

        Log.init(log.home, trust=invoices / "trust.json")
        assert_expected(log.sli(), [run.to_json() for run in log.runs()], expected)
        assert log.audit()
