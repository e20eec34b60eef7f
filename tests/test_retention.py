"""Retention and sampling: what goes, what stays, and that the log can still be judged and proven."""

import json
import random
import time
from datetime import UTC, datetime

import pytest

from tallystick import Charter, Invalid, Log, Recorder, Retention, Unknown, verify
from tallystick.contract import instants
from tallystick.contract.retention import Period
from tallystick.log.store import Store

from browsing import wait_until
from forgetting import Clock, assert_lawful, conduct, everything_in, found_in, set_charter, stored_blobs
from payments import attempt
from serving import Collector
from spans import AGENT, Trace, a_file, chat, tool
from support import changed, charter, checks, named, records_of, sql, tallystick, write_lines

CLASSES = ("standard", "write_audit", "security_incident")


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def everywhere(**periods):
    return {"retention": dict.fromkeys(CLASSES, periods)}


def every_kind_of_run(shop):
    """Sound ones, and ones whose faults lie in the very values that will be erased."""
    first = shop.refund(approver="lead-2")
    runs = [first, shop.retry(first), shop.refund(decision="deny"), shop.refund(observed="other"), shop.transitions()]
    runs += [shop.transitions(stop_after=3), *(shop.refund() for _ in range(4))]
    other = shop.digest()
    named(runs[-1], "agent.policy.decision")[0]["resource_hash"] = other
    for event in named(runs[-2], "agent.external.effect"):
        event["proposal_digest"] = other
    named(runs[-3], "agent.run")[0]["tenant_hash"] = other
    runs[-4].verification("accepted", tenant_hash=other)
    return runs


@pytest.mark.parametrize(
    "order",
    [("confidential", "signed", "internal"), ("signed", "confidential", "internal"), ("internal", "signed")],
    ids="-".join,
)
def test_each_part_goes_in_its_time_and_every_verdict_stands(order, log, shop, clock, tmp_path):
    runs = every_kind_of_run(shop)
    file = write_lines(tmp_path / "old.jsonl", random.Random(1).sample(records_of(*runs), len(records_of(*runs))))
    set_charter(log, **everywhere(**{part: f"{30 * (n + 1)} days" for n, part in enumerate(order)}))
    log.ingest(file)
    (tmp_path / "checkpoint").write_text(log.checkpoint())
    before, slis, bundle, blobs = conduct(log), log.sli()["slis"], log.bundle(runs[0].id), stored_blobs(log)
    assert {check for run in log.runs() for check in checks(run.findings)} >= {
        "unauthorized_effect",
        "binding",
        "correlation",
    }
    secrets = {value for run in runs for value in run.who.values()} | {runs[0].resource, runs[2].resource}
    assert found_in(log, secrets) == secrets

    clock.skip(29)
    assert Retention(log).retain().runs == 0
    for _ in order:
        clock.skip(30)
        planned, size = Retention(log).retain(dry_run=True), log.size
        assert (planned.runs > 0, log.size) == (True, size)
        assert Retention(log).retain().to_json() == planned.to_json() | {"dry_run": False}
        assert conduct(log) == before
        assert_lawful(log)

    assert found_in(log, secrets) == set()
    everything = everything_in(log)
    assert not [blob for blob in blobs - stored_blobs(log) if blob in everything]
    assert log.ingest(file).accepted == Retention(log).retain().runs == 0
    assert found_in(log, secrets) == set()
    unknown = {"value": None, "numerator": 0.0, "denominator": slis["cost_per_accepted_outcome"]["denominator"]}
    assert log.sli()["slis"] == slis | {"cost_per_accepted_outcome": unknown}
    assert verify(bundle, log.trust)
    assert log.audit(since=tmp_path / "checkpoint", trust=log.trust, workers=1)
    now = verify(log.bundle(runs[0].id), log.trust)
    assert "under the charter's retention" in now.notes[0].message
    assert not any("committed" in said for said in now.proven)
    assert log.show(runs[0].id).events == []


def test_erasing_one_run_of_an_operation_changes_no_verdict_of_the_other(log, shop, clock):
    first = shop.refund()
    set_charter(log, **everywhere(internal="10 days", signed="10 days"))
    log.append(*first.records)
    clock.skip(8)
    log.append(*shop.retry(first).records)
    before = conduct(log)
    clock.skip(3)
    assert (Retention(log).retain().runs, conduct(log)) == (1, before)
    assert_lawful(log)


def test_a_run_is_as_old_as_its_last_record_and_of_its_highest_class(log, shop, clock):
    set_charter(log, retention={"standard": {"confidential": "10 days"}, "write_audit": {"confidential": "20 days"}})
    late, writing, incident = shop.transitions(stop_after=4), shop.refund(), shop.transitions(stop_after=4)
    for record in records_of(late, incident):
        record["retention_class"] = "standard"
    log.append(*late.records[1:], *writing.records, *incident.records)
    Retention(log).mark_incident(incident.id[:8], reference="SEC-7")
    erased = []
    for day in range(1, 40):
        clock.skip(1)
        if day == 5:
            log.append(late.records[0])
        erased += [day] * Retention(log).retain().runs
    assert erased == [15, 20]
    assert [run.run_id for run in log.runs() if run.cost is not None] == [incident.id]
    assert_lawful(log)


def test_a_record_that_comes_after_an_erasure_folds_in_and_goes_in_its_turn(log, shop, clock):
    set_charter(log, **everywhere(internal="10 days", signed="10 days"))
    run = shop.refund()
    for records in (run.records[::2], run.records[1::2]):
        log.append(*records)
        clock.skip(11)
        assert Retention(log).retain().whole == len(records)
    (verdict,) = log.runs()
    assert (verdict.complete, verdict.accepted, verdict.findings, found_in(log, run.who.values())) == (
        True,
        True,
        [],
        set(),
    )
    assert_lawful(log)


def test_a_budget_that_was_passed_is_still_a_finding_once_the_cost_has_gone(tmp_path, shop, clock):
    document = charter(budgets={"cost_usd": 1e-6}).document | everywhere(confidential="1 day")
    with Log.init(tmp_path / "home", charter=Charter(document)) as log:
        log.append(*shop.refund().records)
        clock.skip(2)
        Retention(log).retain()
        assert [(run.cost, "budget" in checks(run.findings)) for run in log.runs()] == [(None, True)]


@pytest.mark.parametrize(
    ("start", "period", "end"),
    [
        ((2027, 8, 31), "6 months", (2028, 2, 29)),
        ((2027, 3, 1), "6 months", (2027, 9, 1)),
        ((2027, 3, 1), "180 days", (2027, 8, 28)),
        ((2028, 2, 29), "1 year", (2029, 2, 28)),
    ],
)
def test_periods_go_by_the_calendar(start, period, end):
    since, until = (instants.from_datetime(datetime(*date, 12, tzinfo=UTC)) + 1 for date in (start, end))
    assert [Period.parse(period).has_passed(since, until + step) for step in (-1, 0)] == [False, True]


@pytest.mark.parametrize(
    ("tables", "named_in_the_error"),
    [
        ({"retention": {"standrad": {}}}, "standrad"),
        ({"retention": {"standard": {"confidental": "1 day"}}}, "confidental"),
        *(
            ({"retention": {"standard": {"internal": bad}}}, "standard.internal")
            for bad in ("0 days", "-1 day", "6 m", "1.5 years", "999 years", "", 30)
        ),
        ({"retention": {"standard": {"confidential": "6 months", "internal": "183 days"}}}, "standard.internal"),
        ({"retention": {"write_audit": {"minimum": "7 years", "signed": "6 years"}}}, "write_audit.signed"),
        *(({"sampling": {"keep": bad}}, "sampling.keep") for bad in (10, -1, float("nan"), "10%")),
        ({"sampling": {"after": "1 hour"}}, "keep"),
        ({"sampling": {"keep": 0.1}, "retention": {"standard": {"minimum": "1 day"}}}, "sampling.after"),
    ],
)
def test_a_charter_that_cannot_be_is_refused_by_name(tables, named_in_the_error):
    with pytest.raises(Invalid, match=named_in_the_error):
        Charter(tables)


def test_sampling_takes_only_routine_runs_and_changes_no_sli(own_log, recorder, payments, clock):
    def read(then=lambda run: None):
        with recorder.run("refunds", tenant="shop-1", subject="customer-1") as run:
            with run.inference("small") as call, run.tool("lookup") as looking:
                call.usage(input_tokens=5, cost_usd=0.013)
                looking.authorize(True)
            then(run)
        return run.id

    def observed(*children, root=True, failed=False):
        trace = Trace()
        above = trace.add(AGENT, failed=failed) if root else b"not sent"
        for child in children:
            trace.add(child, above)
        own_log.ingest(a_file(trace.body()))
        return own_log.show(trace.id.hex()).verdict.run_id

    def denied(run):
        with pytest.raises(Exception, match="policy_denied"), run.tool("secret") as looking:
            looking.authorize(False)

    routine = [*(read() for _ in range(40)), observed(chat(), tool("lookup"))]
    eventful = [read(lambda run: run.stop("internal_error")), read(denied), read(lambda run: run.state("rolled_back"))]
    eventful += [
        read(lambda run: run.human("review")),
        attempt(recorder, payments.action())[0].id,
        held := read(),
        read(),
    ]
    eventful += [observed(chat(), root=False), observed(chat(), failed=True), observed(tool("refund"))]
    Retention(own_log).hold(held), Retention(own_log).mark_incident(eventful[6])
    set_charter(own_log, sampling={"keep": 0.25, "read_only_tools": ["lookup"]})

    def sampled():
        return {run.run_id for run in own_log.runs() if not own_log.show(run.run_id).events}

    assert Retention(own_log).retain().runs == 0  # They have not settled.
    clock.skip(1)
    before = own_log.sli(by=["tenant", "release", "day"]), [run.to_json() for run in own_log.runs()]
    assert 18 < Retention(own_log).retain().sampled == len(some := sampled()) < 41
    set_charter(own_log, sampling={"keep": 0, "read_only_tools": ["lookup"]})
    Retention(own_log).retain()
    assert some < sampled() == set(routine)
    assert (own_log.sli(by=["tenant", "release", "day"]), [run.to_json() for run in own_log.runs()]) == before
    assert_lawful(own_log)

    subject = own_log.pseudonyms.of("subject", "customer-1", tenant="shop-1")
    Retention(own_log).release(held)
    assert Retention(own_log).erase("customer-1", tenant="shop-1", request="DSR-1")
    assert found_in(own_log, [subject]) == set()
    assert_lawful(own_log)


def test_raw_values_go_with_the_confidential_fields_and_a_retry_still_does_not_pay(own_log, recorder, payments, clock):
    set_charter(own_log, **everywhere(confidential="30 days"))
    attempt(recorder, payments.action())
    clock.skip(29)
    attempt(recorder, payments.action(), resource="later")
    clock.skip(2)
    assert [Retention(own_log).retain().openings for _ in range(2)] == [1, 0]
    assert (type(attempt(recorder, payments.action())[1]), len(payments.paid)) == (Unknown, 2)
    assert attempt(recorder, payments.action(), resource="later")[1].repeated


def test_a_foreign_bundle_that_was_kept_loses_its_text(conformance, tmp_path, clock):
    tables = {"keep_foreign_bundles": True, "retention": {"write_audit": {"signed": "1 year"}}}
    with Log.init(tmp_path / "home", charter=Charter(tables)) as log:
        log.ingest(conformance / "weaver/valid/trace_bundle.json")
        (kept,) = log.foreign_bundles()
        clock.skip(367)
        assert Retention(log).retain().confidential == 1
        assert [each | {"document": kept["document"]} for each in log.foreign_bundles() if "document" not in each] == [
            kept
        ]
        assert log.audit(workers=1).findings == []


def test_retain_reads_only_what_has_come_of_age(log, shop, clock, monkeypatch):
    set_charter(log, **everywhere(confidential="10 days"))
    for _ in range(30):
        log.append(*records_of(*(shop.refund() for _ in range(3))))
        clock.skip(1)
    Retention(log).retain()
    opened, open_chunk = set(), Store.open_chunk
    monkeypatch.setattr(Store, "open_chunk", lambda self, run, row: opened.add(run.id) or open_chunk(self, run, row))
    clock.skip(1)
    assert Retention(log).retain().runs == 3 == len({number for number in opened if number > 0})


def test_a_bundle_cannot_call_erased_what_was_only_left_out(log, shop):
    log.append(*(run := shop.refund()).records)
    bundle = log.bundle(run.id, withhold="all")
    lying = json.loads(json.dumps(changed(bundle, ["signature"], ...)).replace('"withheld"', '"erased"'))
    assert "no erasure record covers" in str(verify(lying, log.trust, allow_unsigned=True).findings)


def test_from_the_command_line(tmp_path):
    (file := tmp_path / "charter.toml").write_text('[retention.standard]\nconfidential = "1 second"\n')
    home = ("--home", tmp_path / "home")
    tallystick("init", "--charter", file, *home)
    with Recorder(tmp_path / "home") as recorder, recorder.run("refunds") as run:
        pass
    assert run.id in tallystick("hold", "add", run.id, *home).out + tallystick("hold", "list", *home).out
    time.sleep(1)
    assert "the hold" in tallystick("retain", *home).out
    tallystick("hold", "release", run.id[:8], *home)
    assert "Would erase from 1 run" in tallystick("retain", "--dry-run", *home).out
    assert json.loads(tallystick("retain", "--json", *home).out)["confidential"] == 3
    assert "erased on" in tallystick("show", run.id, *home).out
    assert all(words in tallystick("audit", *home).out for words in ("1 for retention", "released"))
    assert "minimum of 1 day" in tallystick("audit", "--min-retention", "1 day", *home, code=1).out
    assert sql(Log(tmp_path / "home"), "SELECT count(*) FROM cursors WHERE rule LIKE 'standard%'") == [(1,)]


def test_the_collector_applies_retention_by_itself(shop, clock, tmp_path):
    clock.skip(-1.01)
    collector = Collector(tmp_path, charter=Charter(charter().document | everywhere(confidential="1 day")))
    collector.log.append(*(old := shop.refund()).records)
    clock.skip(1.01)
    collector.log.append(*(new := shop.refund()).records)
    collector.log.close()
    with collector.running():
        wait_until(lambda: collector.log.show(old.id).erasures)
        assert collector.get("/v1/runs").status_code == 200
    assert (collector.log.show(new.id).erasures, collector.errors()) == ([], "")
    assert collector.log.audit(workers=1).findings == []
