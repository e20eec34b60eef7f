"""A person's request, holds, and an audit that tells a lawful erasure from a cover-up."""

import json
import sqlite3
import time
from contextlib import closing

import apsw
import pytest

from tallystick import Invalid, Log, Retention, TallystickError, Unknown, restore, verify
from tallystick.contract.findings import NoMatch
from tallystick.evidence.retention import Order
from tallystick.log import ageing, erasing, scrubbing
from tallystick.log.openings import find_openings
from tallystick.otel import dialects
from tallystick.retention.eraser import Step

from forgetting import Clock, assert_lawful, conduct, everything_in, found_in, set_charter
from payments import ORDER, attempt, raising
from spans import AGENT, Trace, a_file, chat
from support import checks, read_lines, tallystick

THEIRS = {"tenant": "shop-1", "caller": "clerk-1", "subject": "customer-1"}
ANOTHERS = THEIRS | {"subject": "customer-2"}


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def erase(log, subject="customer-1", **options):
    return Retention(log).erase(subject, **{"tenant": "shop-1", "request": "DSR-1"} | options)


def pseudonym(log, kind, value, tenant="shop-1"):
    return log.pseudonyms.of(kind, value, tenant=tenant)


def openings(log, *done):
    return find_openings(log._home, [], [each.receipt["operation_id"] for each in done])


def test_one_person_goes_and_the_claims_stay(own_log, recorder, payments):
    run, done = attempt(recorder, payments.action(), who=THEIRS)
    other, others = attempt(recorder, payments.action(), who=ANOTHERS, resource="order-2")
    elsewhere, _ = attempt(recorder, payments.action(), who=THEIRS | {"tenant": "shop-2"})
    trace = Trace()
    trace.add(chat(user_id="customer-1"), trace.add(AGENT | {dialects.TENANT: "shop-1"}))
    own_log.ingest(a_file(trace.body()))
    shown, bundle, before = own_log.show(run.id), own_log.bundle(run.id), conduct(own_log)
    untouched = [own_log.show(each.id).to_json() for each in (other, elsewhere)]
    theirs = [pseudonym(own_log, "subject", "customer-1", tenant) for tenant in ("shop-1", "default")]
    assert found_in(own_log, theirs) == set(theirs)

    planned = erase(own_log, dry_run=True)
    assert found_in(own_log, theirs) == set(theirs)
    report = erase(own_log)
    assert (report.ok, report.runs, report.openings) == (True, 2, 1)
    assert report.to_json() == planned.to_json() | {"dry_run": False}
    assert own_log.append(*(event for _, event in shown.events), *shown.receipts, *shown.statements).accepted == 0
    assert own_log.ingest(a_file(trace.body())).accepted == erase(own_log).runs == 0
    assert found_in(own_log, theirs) == set()
    assert [each["ask"]["subject"] for each in openings(own_log, done, others)] == ["customer-2"]
    assert (conduct(own_log), [own_log.show(each.id).to_json() for each in (other, elsewhere)]) == (before, untouched)
    assert_lawful(own_log)
    assert own_log.audit(workers=1).erasures.by_request == {"DSR-1": 2}
    assert verify(bundle, own_log.trust)
    assert "on request DSR-1" in str(verify(own_log.bundle(run.id), own_log.trust).notes)
    with pytest.raises(NoMatch):
        own_log.prove("order-1", tenant="shop-1", out=own_log.home.parent / "proof")
    assert (type(attempt(recorder, payments.action(), who=THEIRS)[1]), len(payments.paid)) == (Unknown, 3)


def test_an_approver_takes_only_their_own_records_with_them(own_log, recorder, payments, approver):
    def approval(request):
        return approver.approve(request, by="lead-2")

    run, done = attempt(recorder, payments.action(approval=True), who=THEIRS, approval=approval)
    report, trace = erase(own_log, "lead-2"), own_log.show(run.id)
    assert (report.whole, report.confidential, trace.receipts, trace.verdict.cost) == (1, 1, [done.receipt], 0)
    assert [(each["approver"], each["ask"]["subject"]) for each in openings(own_log, done)] == [(None, "customer-1")]
    assert found_in(own_log, [pseudonym(own_log, "principal", "lead-2")]) == set()
    assert_lawful(own_log)
    assert not own_log.prove("order-1", tenant="shop-1", out=own_log.home.parent / "proof").verdict.ok


def test_another_implementations_caller(conformance, tmp_path):
    folder = conformance / "invoice-runs"
    with Log.init(tmp_path / "home", charter=folder / "charter.toml", trust=folder / "trust.json") as log:
        events = read_lines(folder / "events.jsonl")
        plain = {name: log.tenant(name).pseudonyms[1] for name in ("shop-1", "clerk-1")}
        told = events[0]["telemetry"]
        swaps = {told["agent.tenant.hash"]: plain["shop-1"], told["agent.caller.id_hash"]: plain["clerk-1"]}
        for event in events:
            event["telemetry"] = {key: swaps.get(value, value) for key, value in event["telemetry"].items()}
        log.append(*events)
        before = conduct(log)
        assert erase(log, "clerk-1", tenant="shop-2").runs == 0
        assert erase(log, "clerk-1").runs > 10
        assert (conduct(log), log.audit(workers=1).findings) == (before, [])


@pytest.mark.parametrize("on", ["run", "tenant", "subject"])
def test_a_hold_beats_every_rule_until_it_is_released(on, own_log, recorder, payments, clock):
    set_charter(own_log, retention={"write_audit": {"internal": "1 day", "signed": "1 day"}})
    run, _ = attempt(recorder, payments.action(), who=THEIRS)
    retention, what = Retention(own_log), {"run": {}, "tenant": {"tenant": "shop-1"}}.get(on, THEIRS.copy())
    what.pop("caller", None)
    placed = retention.hold(run.id if on == "run" else None, reference="CASE-9", **what)
    attempt(recorder, payments.action(), who=THEIRS, resource="after the hold")
    attempt(recorder, payments.action(), who=ANOTHERS, resource="another's")
    clock.skip(2)
    retained, erased = retention.retain(), erase(own_log)
    held = {"run": 1, "subject": 2, "tenant": 3}[on]
    assert (retained.runs, retained.openings, len(retained.kept)) == (3 - held, 3 - held, held)
    assert (erased.ok, erased.runs, {why for _, why in erased.kept}) == (False, 0, {f"the hold {placed.id}"})
    assert (retention.holds(), placed.runs) == ([placed], {run.id})

    assert retention.release(run.id if on == "run" else None, **what) == [placed]
    assert (retention.retain().runs, retention.holds()) == (held, [])
    assert found_in(own_log, [pseudonym(own_log, "subject", "customer-1")]) == set()
    assert_lawful(own_log)
    with pytest.raises(NoMatch):
        retention.release(placed.id)


def test_it_lists_what_a_minimum_or_a_doubt_keeps_and_exits_1(own_log, recorder, payments):
    set_charter(own_log, retention={"write_audit": {"minimum": "6 years"}})
    run, _ = attempt(recorder, payments.action(), who=THEIRS)
    with recorder.run("refunds", **THEIRS):
        pass
    words = ("erase", "--subject", "customer-1", "--tenant", "shop-1", "--request", "DSR-1", "--home", own_log.home)
    said = tallystick(*words, code=1).out
    assert "Erased from 1 run" in said
    assert f"run {run.id}: the minimum of 6 years for write_audit, until" in said
    set_charter(own_log)
    attempt(recorder, payments.action(commit=raising(TimeoutError())), who=THEIRS, resource="in doubt")
    (kept,) = json.loads(tallystick(*words, "--json", code=1).out)["kept"]
    assert "in doubt" in kept["why"]
    assert [each.detail for each in recorder.reconcile(payments.action(), older_than=0)] == [
        "its details have been erased"
    ]


@pytest.mark.parametrize("request_", ["customer-1", "someone@example.com", "forget me please", ""])
def test_a_request_is_named_by_a_number_and_not_by_the_person(request_, own_log):
    with pytest.raises(TallystickError, match="ticket number"):
        erase(own_log, request=request_)


def test_what_waits_in_the_spool_is_erased_too(own_log, recorder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(recorder._log, "append", raising(TallystickError("the disk is full")))
        with recorder.run("refunds", **THEIRS):
            pass
        assert list(own_log.home.glob("spool/*.json"))
        assert erase(own_log).runs == 1
    assert found_in(own_log, [pseudonym(own_log, "subject", "customer-1")]) == set()


@pytest.mark.sqlite
def test_a_reader_that_keeps_erased_bytes_is_not_taken_for_success(own_log, recorder, monkeypatch):
    monkeypatch.setattr(scrubbing, "_TRIES", 1)
    with recorder.run("refunds", **THEIRS):
        pass
    with closing(apsw.Connection(str(own_log.home / "log.db"))) as reader:
        reader.execute("BEGIN")
        ((old,),) = reader.execute("SELECT confidential FROM chunks ORDER BY leaf DESC LIMIT 1").fetchall()
        report = erase(own_log)
        assert (report.ok, report.lingering, old in everything_in(own_log)) == (
            False,
            [str(own_log.home / "log.db")],
            True,
        )
        reader.execute("COMMIT")
    assert (erase(own_log).ok, old in everything_in(own_log)) == (True, False)


def test_the_openings_in_an_actions_own_database(own_log, recorder, payments, tmp_path):
    books = tmp_path / "books.db"
    attempt(recorder, payments.action(database=lambda: sqlite3.connect(books)), who=THEIRS)
    with closing(sqlite3.connect(books)) as database:
        ((sealed,),) = database.execute("SELECT sealed FROM tallystick_openings").fetchall()
    with pytest.raises(TallystickError, match="no such file"):
        Retention(own_log, openings=[tmp_path / "gone"]).erase("customer-1", tenant="shop-1", request="DSR-1")
    assert Retention(own_log, openings=[books]).erase("customer-1", tenant="shop-1", request="DSR-1").openings == 1
    assert sealed not in books.read_bytes()


class TestACoverUp:
    """By an operator who has the keys, and code of their own."""

    @pytest.fixture
    def run(self, recorder, payments):
        with recorder.run("refunds", **THEIRS) as run:
            run.effect(payments.action(), **ORDER)
        return run

    def behind_its_back(self, log, work):
        log._writer.change(lambda appender, intake: work(appender, intake, *ageing.whole_run(appender.store, 1)))
        return log.audit(workers=1)

    def forged(self, log, reason, now, **more):
        def work(appender, intake, run, leaves):
            order = Order(run.run_id, reason, frozenset(["internal", "signed"]), 2**50)
            erasing.erase(appender, intake, run, leaves, order, now(), **more)

        return self.behind_its_back(log, work)

    @pytest.mark.parametrize("whole", [True, False])
    def test_blanking_a_record_by_hand(self, whole, own_log, run):
        def blank(appender, _, run, leaves):
            erasing.repack(appender.store, run, {leaves[0][0]: leaves[0][1].erased(whole=whole)}, run.names)

        assert "gap" in checks(self.behind_its_back(own_log, blank).findings)

    @pytest.mark.parametrize("reason", ["retention", "sampling", "request"])
    def test_forging_an_erasure(self, reason, own_log, run, clock):
        set_charter(own_log, sampling={"keep": 0}, retention={"write_audit": {"confidential": "1 day"}})
        clock.skip(2)
        objection = "names no request" if reason == "request" else "did not allow"
        assert objection in str(self.forged(own_log, reason, time.time_ns).findings)

    def test_dating_an_erasure_ahead(self, own_log, run):
        set_charter(own_log, retention={"write_audit": {"internal": "1 year", "signed": "1 year"}})
        found = str(self.forged(own_log, "retention", lambda: time.time_ns() + 10**17).findings)
        assert "in the future" in found

    def test_calling_an_erasure_a_restores(self, own_log, recorder, run, tmp_path):
        recorder.close()
        own_log.backup(tmp_path / "backup"), own_log.close(), restore(tmp_path / "backup", own_log.home)
        assert "did not allow" in str(self.forged(own_log, "retention", time.time_ns, repeated=True).findings)

    def test_sending_an_erasure_record_in(self, own_log, run):
        erase(own_log)
        with own_log.snapshot() as store:
            record = ageing.whole_run(store, 1)[1][-1][1].record()
        with pytest.raises(Invalid):
            own_log.append(record | {"request": "DSR-2"})

    @pytest.mark.parametrize("on", [{}, {"tenant": "shop-1"}, {"tenant": "shop-1", "subject": "customer-1"}])
    def test_erasing_under_a_hold(self, on, own_log, run, monkeypatch):
        placed = Retention(own_log).hold(None if on else run.id, **on)
        monkeypatch.setattr(Step, "hold_on", lambda *_: None)
        assert erase(own_log).runs == 1
        Retention(own_log).release(placed.id)
        assert f"under the hold {placed.id}" in str(own_log.audit(workers=1).findings)

    def test_shortening_the_charter_erasing_and_putting_it_back(self, own_log, run, clock):
        for period in ("7 years", "1 day", "7 years"):
            set_charter(own_log, retention={"write_audit": {"signed": period}})
            clock.skip(1)
            Retention(own_log).retain()
        report = own_log.audit(workers=1)
        assert "would not have allowed 1 erasure" in report.to_json()["notes"][0]["message"]
        assert checks(own_log.audit(min_retention="7 years", workers=1).findings) == ["erasure"]


def test_a_new_secret_stops_every_erasure_until_a_hold_on_a_person_is_placed_again(own_log, recorder, payments, clock):
    set_charter(own_log, retention={"write_audit": {"internal": "1 day", "signed": "1 day"}})
    retention, person = Retention(own_log), {"tenant": THEIRS["tenant"], "subject": THEIRS["subject"]}
    placed = retention.hold(**person)
    own_log.rotate("secret")
    attempt(recorder, payments.action(), who=THEIRS)
    clock.skip(2)
    retention.hold(tenant=THEIRS["tenant"], subject="someone else")
    for work in (retention.retain, lambda: erase(own_log)):
        with pytest.raises(TallystickError, match=placed.id):
            work()
    retention.hold(**person)
    assert (retention.retain().runs, erase(own_log).runs, erase(own_log).ok) == (0, 0, False)
    assert len(retention.release(**person)) == 2
    assert retention.retain().runs == 1
