"""Retention counts the time in which the log was in use, so a clock that jumps ahead erases nothing early."""

from datetime import UTC, datetime, timedelta

import pytest

from tallystick import Charter, Log, Retention, TallystickError

from browsing import wait_until
from forgetting import Clock, a_run, erase, set_charter
from serving import Collector
from support import sql, tallystick


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, is_jumping=True)


def set_period(log, period):
    set_charter(
        log, retention={"write_audit": dict.fromkeys(("minimum", "confidential", "internal", "signed"), period)}
    )


def retain(log, **options):
    """Return the counts of the runs and the openings that were erased."""
    report = Retention(log).retain(**options)
    return report.runs, report.openings


def confirm(log, days_ahead, *, dry_run=False):
    return retain(log, dry_run=dry_run, confirm_date=(datetime.now(UTC) + timedelta(days=days_ahead)).date())


@pytest.mark.parametrize(("period", "days"), [("1 year", 400), ("30 days", 31), ("7 days", 7.5), ("1 hour", 2)])
def test_jump_past_the_period_erases_nothing(own_log, clock, period, days):
    set_period(own_log, period)
    a_run(own_log.home, "order-1")
    clock.skip(days)
    assert retain(own_log, dry_run=True) == (0, 0)
    report = Retention(own_log).retain()
    assert (report.runs, report.openings, report.ok) == (0, 0, False)
    assert "--confirm-date" in report.kept[0][1]


def test_records_appended_under_the_wrong_clock_do_not_confirm_it(own_log, clock):
    set_period(own_log, "1 year")
    a_run(own_log.home, "order-1")
    clock.skip(400)
    a_run(own_log.home, "order-2")
    assert retain(own_log) == (0, 0)


def test_restarts_under_changing_wrong_clocks_add_no_elapsed_time(own_log, clock):
    set_period(own_log, "2 days")
    a_run(own_log.home, "order-1")
    for days in (400, 0, -400, 400, -400, 200, 3, 3, 3, 600):
        clock.skip(days)
        with Log(own_log.home) as reopened:
            assert retain(reopened) == (0, 0)


def test_jump_during_a_pass_erases_nothing(own_log, clock):
    set_period(own_log, "1 year")
    a_run(own_log.home, "order-1")
    assert retain(own_log, go_on=lambda: clock.skip(400) is None) == (0, 0)


@pytest.mark.parametrize("dry_run", [False, True])
def test_jump_does_not_end_the_minimum_for_a_request(own_log, clock, dry_run):
    set_charter(own_log, retention={"write_audit": {"minimum": "1 year"}})
    a_run(own_log.home, "order-1")
    clock.skip(400)
    report = Retention(own_log).erase("customer-1", tenant="shop-1", request="DSR-1", dry_run=dry_run)
    assert (report.runs, report.openings, report.ok) == (0, 0, False)
    assert all("--confirm-date" in reason for _, reason in report.kept)
    confirm(own_log, 400)
    report = erase(own_log)
    assert (report.runs, report.openings, report.ok) == (1, 1, True)


def test_jump_does_not_sample(own_log, recorder, clock):
    set_charter(own_log, sampling={"keep": 0, "after": "30 days"})
    with recorder.run("refunds"):
        pass
    recorder.flush()
    clock.skip(400)
    assert (retain(own_log), confirm(own_log, 400)) == ((0, 0), (1, 0))


def test_erasure_that_is_due_anyway_is_not_logged_with_the_wrong_date(own_log, clock):
    set_period(own_log, "1 hour")
    clock.skip(-0.5)
    a_run(own_log.home, "order-1")
    clock.skip(0.5)
    a_run(own_log.home, "order-2")
    clock.skip(400)
    assert retain(own_log) == (0, 0)
    clock.skip(-400)
    assert own_log.audit(workers=1).findings == []


@pytest.mark.parametrize(("period_days", "interval_days"), [(2, 1), (20, 7)])
def test_regular_passes_age_an_idle_log_without_confirmation(own_log, clock, period_days, interval_days):
    set_period(own_log, f"{period_days} days")
    a_run(own_log.home, "order-1")
    for day in range(interval_days, period_days + interval_days, interval_days):
        clock.skip(interval_days)
        assert retain(own_log) == ((1, 1) if day >= period_days else (0, 0))


def test_ageing_resumes_after_a_gap_without_confirmation(own_log, clock):
    set_period(own_log, "14 days")
    a_run(own_log.home, "order-1")
    results = []
    for days in (400, 5, 5, 5):
        clock.skip(days)
        results.append(retain(own_log))
    assert results == [(0, 0), (0, 0), (0, 0), (1, 1)]


def test_confirmed_date_applies_retention_to_an_idle_log(own_log, clock):
    set_period(own_log, "1 year")
    a_run(own_log.home, "order-1")
    clock.skip(400)
    with pytest.raises(TallystickError, match="this host's clock has"):
        confirm(own_log, 0)
    assert (confirm(own_log, 400, dry_run=True), retain(own_log)) == ((1, 1), (0, 0))
    assert confirm(own_log, 400) == (1, 1)
    assert Retention(own_log).retain().ok
    assert own_log.audit(workers=1).findings == []


def test_confirmation_does_not_cover_a_later_jump(own_log, clock):
    set_period(own_log, "1 year")
    a_run(own_log.home, "order-1")
    confirm(own_log, 0)
    clock.skip(400)
    assert retain(own_log) == (0, 0)


def test_confirmation_revisits_records_that_were_dated_in_the_future(own_log, clock):
    set_period(own_log, "1 day")
    clock.skip(400)
    a_run(own_log.home, "order-1")
    clock.skip(-398)
    assert confirm(own_log, 2) == (0, 0)
    clock.skip(400)
    assert confirm(own_log, 402) == (1, 1)


def test_retain_command_exits_1_until_the_date_is_confirmed(clock, tmp_path):
    today = datetime.now(UTC).date()
    clock.skip(-400)
    with Log.init(tmp_path / "home") as log:
        set_period(log, "1 year")
        a_run(log.home, "order-1")
    assert "--confirm-date" in tallystick("retain", "--home", log.home, code=1).out
    assert "Erased from 1 run" in tallystick("retain", "--confirm-date", today, "--home", log.home).out


def test_collector_warns_and_erases_nothing_after_a_jump(clock, tmp_path):
    clock.skip(-400)  # The collector's process has the real clock, which is then 400 days ahead.
    collector = Collector(tmp_path, charter=Charter({"retention": {"write_audit": {"internal": "1 year"}}}))
    run, _ = a_run(collector.home, "order-1")
    collector.log.close()
    with collector.running():
        wait_until(lambda: "Retention is deferred" in collector.errors())
    assert collector.log.show(run.id).erasures == []


def test_collector_records_elapsed_time_for_a_charter_with_only_a_minimum(tmp_path):
    collector = Collector(tmp_path, charter=Charter({"retention": {"write_audit": {"minimum": "1 year"}}}))
    with collector.running():
        wait_until(lambda: sql(collector.log, "SELECT 1 FROM cursors WHERE rule LIKE 'clock span%'"))


def test_request_under_a_clock_that_is_ahead_leaves_a_log_that_passes_an_audit(own_log, clock):
    a_run(own_log.home, "order-1")
    clock.skip(400)
    assert erase(own_log).runs == 1
    clock.skip(-400)
    audit = own_log.audit(workers=1)
    assert (audit.findings, ["dated in the future" in note.message for note in audit.notes]) == ([], [True])
    assert not own_log.audit(workers=1, min_retention="1 year").ok


@pytest.mark.parametrize("days_behind", [45, 400])
@pytest.mark.parametrize("has_pass_under_wrong_clock", [False, True])
def test_run_received_under_a_clock_that_is_behind_keeps_its_whole_period(
    own_log, clock, days_behind, has_pass_under_wrong_clock
):
    set_period(own_log, "30 days")
    clock.skip(100)
    confirm(own_log, 100)
    clock.skip(-days_behind)
    a_run(own_log.home, "order-1")
    if has_pass_under_wrong_clock:
        assert retain(own_log) == (0, 0)
    clock.skip(days_behind)
    assert (retain(own_log, dry_run=True), retain(own_log), erase(own_log).runs) == ((0, 0), (0, 0), 0)
    clock.skip(29)
    assert confirm(own_log, 129) == (0, 0)
    clock.skip(2)
    assert confirm(own_log, 131) == (1, 1)
    assert own_log.audit(workers=1).findings == []


def test_pass_under_a_clock_that_is_behind_exempts_no_run_from_retention(own_log, clock):
    set_period(own_log, "1 day")
    a_run(own_log.home, "order-1")
    clock.skip(-400)
    assert retain(own_log) == (0, 0)
    clock.skip(401.01)
    assert retain(own_log) == (1, 1)


def test_run_dated_in_the_future_delays_no_later_opening(own_log, clock):
    set_period(own_log, "1 day")
    clock.skip(400)
    a_run(own_log.home, "order-1")
    clock.skip(-400)
    a_run(own_log.home, "order-2")
    clock.skip(1.01)
    assert retain(own_log) == (1, 1)


def test_past_jump_ahead_does_not_restart_ages_when_its_date_comes(own_log, clock):
    set_period(own_log, "5 days")
    clock.skip(4)
    retain(own_log)
    clock.skip(-4)
    a_run(own_log.home, "order-1")
    results = []
    for _ in range(6):
        clock.skip(0.9)
        results.append(retain(own_log))
    assert results == [(0, 0)] * 5 + [(1, 1)]
