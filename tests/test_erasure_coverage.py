"""`erase` succeeds only if it searched every store that may hold the person's raw values."""

import json
import shutil
from contextlib import closing

import pytest
from deployments import PRINCIPALS, MixedDeployment

from tallystick import Log, Recorder, Retention, restore
from tallystick.log.openings import create_cipher_for_stores, shelf_of, stores_of
from tallystick.retention.coverage import CACHE_FILE

from forgetting import Clock, set_charter
from payments import attempt, raising
from serving import Collector
from support import tallystick


@pytest.fixture
def mixed(tmp_path):
    with closing(MixedDeployment(tmp_path)) as created:
        yield created


def erase_person(log, subject="customer-1", openings=(), **options):
    return Retention(log, openings=openings).erase(subject, **{"tenant": "shop-1", "request": "DSR-1"} | options)


def list_openings(log, *locations):
    cipher, found = create_cipher_for_stores(log._home, list(locations)), []
    for store in stores_of(log._home, list(locations)):
        with shelf_of(store, cipher) as shelf:
            found += [kept.opening for kept in shelf.iter_all_rows()]
    return found


@pytest.mark.parametrize("person", ["customer-1", "clerk-1", "lead-2"])
def test_service_is_reported_until_its_store_is_searched(person, mixed):
    mixed.run_effect("served_approved")
    for options in ({"dry_run": True}, {}, {"request": "DSR-2"}, {"dry_run": True}):
        report = erase_person(mixed.log, person, **options)
        assert (report.ok, report.unreached_issuers) == (False, ["payments"])
        assert person in str(list_openings(mixed.log, mixed.state))
    assert erase_person(mixed.log, "another person").ok
    assert erase_person(mixed.log, person, [mixed.state], dry_run=True).ok
    assert not erase_person(mixed.log, person).ok

    report = erase_person(mixed.log, person, [mixed.state])
    assert (report.ok, report.openings, person in str(list_openings(mixed.log, mixed.state))) == (True, 1, False)
    assert erase_person(mixed.log, person).ok


def test_command_names_the_service_and_exits_1(mixed):
    mixed.run_effect("served")
    arguments = ("erase", "--subject", "customer-1", "--tenant", "shop-1", "--request", "R-1", "--home", mixed.log.home)
    assert "the service payments" in tallystick(*arguments, code=1).out
    assert json.loads(tallystick(*arguments, "--openings", mixed.state, "--json").out)["openings"] == 1


def test_caller_is_found_after_the_erasure_of_the_subject_removed_the_run(mixed):
    mixed.run_effect("served")
    erase_person(mixed.log)
    assert erase_person(mixed.log, "clerk-1").unreached_issuers == ["payments"]


def test_lost_cache_causes_a_report_and_not_a_success(mixed):
    mixed.run_effect("served")
    erase_person(mixed.log), (mixed.log.home / CACHE_FILE).unlink()
    assert erase_person(mixed.log).unreached_issuers == ["payments"]


def test_service_is_reported_after_retention_removed_the_pseudonyms(mixed, monkeypatch):
    clock = Clock(monkeypatch)
    set_charter(mixed.log, retention={"write_audit": {"confidential": "1 hour", "signed": "1 hour"}})
    mixed.run_effect("served")
    clock.skip(0.1)
    assert Retention(mixed.log).retain().runs == 1
    assert erase_person(mixed.log).unreached_issuers == ["payments"]
    assert erase_person(mixed.log, openings=[mixed.state]).openings == 1


@pytest.mark.parametrize(("action", "issuer"), [("local_sql", "self"), ("served_sql", "payments")])
def test_action_database_must_be_searched_too(action, issuer, mixed):
    mixed.run_effect(action)
    assert erase_person(mixed.log, openings=[mixed.state]).unreached_issuers == [issuer]
    assert erase_person(mixed.log, openings=[mixed.state, mixed.target]).ok
    assert list_openings(mixed.log, mixed.state, mixed.target) == []


def test_row_without_its_key_is_erased_by_pseudonym_or_reported(mixed):
    mixed.run_effect("served_approved")
    mixed.run_effect("served", principals={"tenant": "shop-1", "subject": "customer-2"})
    (mixed.state / "request.key").rename(mixed.directory / "request.key")
    report = erase_person(mixed.log, "lead-2", [mixed.state])
    assert (report.ok, report.kept_count, "no held key decrypts" in report.kept[0][1]) == (False, 1, True)
    assert not erase_person(mixed.log, "lead-2", [mixed.state]).ok
    report = erase_person(mixed.log, "customer-1", [mixed.state])
    assert (report.ok, report.openings, list_openings(mixed.log, mixed.state)) == (True, 1, [{}])


def test_row_of_another_log_is_reported_until_its_home_is_named(mixed, tmp_path):
    mixed.run_effect("local_sql", home=tmp_path / "other")
    assert not erase_person(mixed.log, openings=[mixed.target]).ok
    report = erase_person(mixed.log, openings=[mixed.target, tmp_path / "other"])
    assert (report.ok, report.openings) == (True, 1)


def test_retention_drops_a_row_without_its_key(mixed, monkeypatch):
    clock = Clock(monkeypatch)
    set_charter(mixed.log, retention={"write_audit": {"confidential": "1 hour"}})
    mixed.run_effect("served"), (mixed.state / "request.key").unlink(), clock.skip(0.1)
    assert Retention(mixed.log, openings=[mixed.state]).retain().openings == 1


def test_in_process_action_of_another_home_is_reported(tmp_path, payments):
    with Collector(tmp_path).running() as collector, Log(collector.home) as log:
        with collector.recorder("agent") as recorder:
            attempt(recorder, payments.action(), who=PRINCIPALS)
        assert erase_person(log).unreached_issuers == ["self"]
        report = erase_person(log, openings=[tmp_path / "agent"])
        assert (report.ok, report.openings) == (True, 1)


def test_store_that_is_declared_lost_is_not_reported_again(mixed):
    mixed.run_effect("served"), mixed.close(), shutil.rmtree(mixed.state)
    assert not erase_person(mixed.log, lost_stores=["self"]).ok
    assert erase_person(mixed.log, lost_stores=["payments"]).ok
    assert erase_person(mixed.log).ok


@pytest.mark.parametrize("is_run_lost", [False, True])
def test_service_is_reported_after_a_restore_that_lost_the_run(is_run_lost, mixed, tmp_path):
    mixed.log.backup(tmp_path / "backup")
    if is_run_lost:
        mixed.run_effect("served")
    mixed.close(), mixed.service.office._log.close()
    restore(tmp_path / "backup", mixed.log.home, force=True)
    with Log(mixed.log.home) as log:
        assert erase_person(log).unreached_issuers == ["payments"] * is_run_lost
        report = erase_person(log, openings=[mixed.state] * is_run_lost)
        assert (report.ok, report.openings) == (True, is_run_lost)


def test_operator_of_an_override_is_erased_from_the_opening(own_log, payments):
    action = payments.action(commit=raising(TimeoutError()))
    with Recorder(own_log.home) as recorder:
        attempt(recorder, action, who=PRINCIPALS)
        (doubt,) = recorder.reconcile(action, older_than=0)
        recorder.reconcile(action, older_than=0, not_committed=[doubt.operation_id], by="operator-9", reason="CHECKED")
    assert [opening["operator"] for opening in list_openings(own_log)] == ["operator-9"]
    report = erase_person(own_log, "operator-9")
    assert (report.ok, report.whole) == (True, 1)
    assert [(each["operator"], each["ask"]["subject"]) for each in list_openings(own_log)] == [(None, "customer-1")]
