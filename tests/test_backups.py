"""Backup and restore, and a crash in the middle of anything that rewrites a log."""

import itertools
import json
import os
import signal
import threading

import pytest

from tallystick import Damaged, Log, Retention, TallystickError, Unknown, restore, verify
from tallystick.log import sqlite
from tallystick.log.postgres.session import Session

from databases import copy_of, place_if_new, ruin
from forgetting import Clock, a_run, assert_lawful, conduct, erase, found_in, set_charter, their_pseudonym
from serving import Collector
from support import records_of, sql, tallystick


def test_a_backup_of_a_log_that_is_being_written_is_whole(log, shop, tmp_path):
    is_done = threading.Event()

    def write():
        while not is_done.is_set():
            log.append(*shop.refund().records)

    (writer := threading.Thread(target=write)).start()
    try:
        checkpoints = [log.backup(tmp_path / str(number)) for number in range(5)]
    finally:
        is_done.set(), writer.join()
    for number, checkpoint in enumerate(checkpoints):
        audit = Log(tmp_path / str(number)).audit()
        assert (audit.findings, audit.size, audit.unanchored) == ([], checkpoint.size, 0)
    assert checkpoints[0].size < checkpoints[-1].size
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "0", *(tmp_path / "0").iterdir())} == {0}
    for out, cause in ((tmp_path / "0", "not empty"), (log.home / "copy", "inside the home")):
        with pytest.raises(TallystickError, match=cause):
            log.backup(out)


def test_a_restore_declares_its_loss_repeats_erasures_and_takes_back_no_decision(own_log, payments, tmp_path):
    log, retention = own_log, Retention(own_log)
    (erased, _), (kept, _) = a_run(log.home, 1, payments=payments), a_run(log.home, 2, {"tenant": "shop-2"}, payments)
    released = retention.hold(erased.id)
    (tmp_path / "early").write_text(log.checkpoint())
    bundle, size = log.bundle(kept.id), log.backup(tmp_path / "backup").size
    a_run(log.home, 3, {"tenant": "shop-2"}, payments)
    retention.release(released.id), erase(log), retention.mark_incident(kept.id), log.rotate("log", revoke=False)
    standing = retention.hold(tenant="shop-1")
    set_charter(log, sampling={"keep": 0.5})
    (tmp_path / "late").write_text(log.checkpoint())
    lost = f"lost: leaves {size} to {log.size - 1}"
    with pytest.raises(TallystickError, match="is in use"):
        restore(tmp_path / "backup", log.home, force=True)
    log.close()
    with pytest.raises(TallystickError, match="records that the backup lacks"):
        restore(tmp_path / "backup", log.home)

    done = restore(tmp_path / "backup", log.home, force=True)
    assert (done.epoch, done.loss, done.repeated.runs, done.doubts) == (2, lost, 1, [])
    assert log.checkpoint().startswith(f"{log.secrets.origin}/epoch-2")
    assert ([hold.id for hold in retention.holds()], log.charter.document["sampling"]) == ([standing.id], {"keep": 0.5})
    assert (found_in(log, their_pseudonym(log)), sorted(conduct(log))) == (set(), sorted([erased.id, kept.id]))
    with log.snapshot() as store:
        assert "security_incident" in store.summaries([2])[kept.id][1].retention
    assert_lawful(log)
    assert verify(bundle, log.trust)
    assert log.audit(since=tmp_path / "early")
    assert lost in str(log.audit(since=tmp_path / "late").findings)
    assert (a_run(log.home, 3, {"tenant": "shop-2"}, payments)[1].repeated, len(payments.paid)) == (True, 3)

    log.close()
    assert restore(tmp_path / "backup", log.home, force=True).epoch == 3
    assert_lawful(log)


@pytest.mark.parametrize("damage", ["emptied", "overwritten", "removed"])
def test_over_a_database_that_is_damaged_or_gone(damage, own_log, tmp_path):
    a_run(own_log.home, 1)
    own_log.backup(tmp_path / "backup")
    erase(own_log), own_log.rotate("bundle", revoke=False), own_log.close()
    ruin(own_log.home, damage)
    done = restore(tmp_path / "backup", own_log.home)
    assert (done.repeated.runs, len(done.doubts), found_in(own_log, their_pseudonym(own_log))) == (1, 1, set())
    assert_lawful(own_log)


def test_into_a_new_home_from_the_command_line(own_log, payments, tmp_path):
    a_run(own_log.home, 1, payments=payments)
    tallystick("backup", tmp_path / "backup", "--home", own_log.home)
    erase(own_log)
    place_if_new(tmp_path / "bare"), place_if_new(tmp_path / "new")
    said = tallystick("restore", tmp_path / "backup", "--home", tmp_path / "bare").out
    assert all(words in said for words in ("is not known", "Make again any that was requested", "would commit again"))
    words = ("restore", tmp_path / "backup", "--erasures", own_log.home / "erasures", "--json")
    assert json.loads(tallystick(*words, "--home", tmp_path / "new").out)["repeated"]["runs"] == 1
    with Log(tmp_path / "new") as log:
        assert found_in(log, their_pseudonym(log)) == set()
        assert (type(a_run(log.home, 1, payments=payments)[1]), len(payments.paid)) == (Unknown, 1)
    assert "as epoch 2" in tallystick("audit", "--home", log.home).out
    assert f"{log.checkpoint().split()[0]}+" in tallystick("keys", "export", "--note", "--home", log.home).out


def test_a_bad_backup_changes_nothing(log, shop, tmp_path):
    log.append(*shop.refund().records)
    log.backup(backup := tmp_path / "backup")
    log.close()
    Log.init(tmp_path / "another").close()
    with pytest.raises(TallystickError, match="another log"):
        restore(backup, tmp_path / "another")
    sql(Log(backup), "UPDATE runs SET started_us = 1")
    with pytest.raises(Damaged, match="does not pass an audit"):
        restore(backup, log.home)
    (backup / "checkpoint").unlink()
    with pytest.raises(TallystickError, match="not finished"):
        restore(backup, log.home)
    assert (log.audit().anchors["home"].epoch, (log.home / "restoring").exists()) == (1, False)


def test_a_revoked_token_stays_revoked_and_a_watcher_sees_the_restore(tmp_path):
    collector, home = Collector(tmp_path), ("--home", tmp_path / "home")
    collector.log.backup(tmp_path / "backup"), collector.log.close()
    tallystick("token", "revoke", collector.ingest, *home)
    (tmp_path / "trust.json").write_text(json.dumps(collector.log.trust.document))
    watching = ("--trust", tmp_path / "trust.json", "--state", tmp_path / "state", "--token", collector.read)
    with collector.running():
        tallystick("watch", collector.url, *watching)
    assert restore(tmp_path / "backup", collector.home).loss == "nothing was lost"
    with collector.running():
        assert collector.export(b"").status_code == 401
        assert "restored" in tallystick("watch", collector.url, *watching, code=1).out


def crashing(work, at):
    """Runs it in a child that is killed at its nth step towards the disk. False if it finished before that."""
    if not (child := os.fork()):
        steps = itertools.count()

        def step_before(function):
            def stepping(*arguments, **named):
                if next(steps) == at:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **named)

            return stepping

        os.fsync, sqlite._Transaction.__exit__ = step_before(os.fsync), step_before(sqlite._Transaction.__exit__)
        Session.commit = step_before(Session.commit)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("command", ["retain", "erase", "backup", "restore"])
def test_a_crash_at_any_step_leaves_a_whole_log_and_running_it_again_finishes(
    command, own_log, shop, tmp_path, monkeypatch
):
    set_charter(own_log, retention={"write_audit": {"internal": "1 day", "signed": "1 day"}})
    a_run(own_log.home, 1), a_run(own_log.home, 2)
    own_log.backup(tmp_path / "backup")
    if command == "restore":
        erase(own_log), own_log.append(*records_of(shop.refund()))
    own_log.close()
    Clock(monkeypatch).skip(2)

    def work():
        if command == "restore":
            return restore(tmp_path / "backup", home, force=True)
        with Log(home) as log:
            return (
                log.backup(out)
                if command == "backup"
                else erase(log)
                if command == "erase"
                else Retention(log).retain()
            )

    for at in itertools.count():
        home, out = copy_of(own_log.home, tmp_path / f"home-{at}"), tmp_path / f"out-{at}"
        if not crashing(work, at):
            break
        assert Log(home).audit(workers=1).findings == []
        assert work()
        with Log(out if command == "backup" else home) as log:
            assert (log.audit(workers=1).findings, len(conduct(log))) == ([], 2)
            assert bool(found_in(log, their_pseudonym(log))) == (command == "backup")
    assert at > 5
