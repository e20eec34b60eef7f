"""What a restore must neither bring back nor take away, whichever of the home and the backup is the newer."""

import json

import pytest

from tallystick import Log, Recorder, Retention, TallystickError, restore
from tallystick.log.openings import create_cipher_for_stores, shelf_of
from tallystick.retention import journal

from databases import copy_of, put_back
from forgetting import THEIRS, Clock, a_run, assert_lawful, erase, everything_in, found_in, set_charter, their_pseudonym
from support import tallystick

SHORT = {"write_audit": {"internal": "1 day", "signed": "1 day"}}


@pytest.fixture
def log(own_log):
    return own_log


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def restored(backup, log, **options):
    log.close()
    done = restore(backup, log.home, **options)
    assert_lawful(log)
    return done


@pytest.mark.parametrize("reason", ["retention", "sampling", "request"])
def test_a_list_of_erasures_cannot_erase_what_the_charter_keeps(reason, log, backup, tmp_path):
    set_charter(log, retention={"write_audit": {"minimum": "7 years"}})
    run, _ = a_run(log.home, 1)
    log.backup(backup)
    order = {"run_id": run.id, "reason": reason, "request": "DSR-1", "parts": ["internal", "signed"], "until_ms": 2**50}
    (tmp_path / "forged").write_text(json.dumps(order))
    done = restored(backup, log, erasures=tmp_path / "forged").repeated
    assert (done.ok, done.runs, len(log.show(run.id).receipts)) == (False, 0, 1)


def test_an_erasure_is_repeated_under_the_charter_that_allowed_it(log, backup, monkeypatch):
    a_run(log.home, 1), log.backup(backup), set_charter(log, retention=SHORT), Clock(monkeypatch).skip(2)
    assert Retention(log).retain().runs == 1
    set_charter(log, retention={"write_audit": {"minimum": "7 years"}})
    assert (restored(backup, log).repeated.ok, found_in(log, their_pseudonym(log))) == (True, set())
    assert "minimum" in log.charter.document["retention"]["write_audit"]


def test_a_request_that_came_after_sampling_is_repeated(log, backup, monkeypatch):
    set_charter(log, sampling={"keep": 0})
    with Recorder(log.home) as recorder, recorder.run("questions", **THEIRS):
        pass
    log.backup(backup), (clock := Clock(monkeypatch)).skip(1)
    assert (Retention(log).retain().sampled, erase(log).runs) == (1, 1)
    clock.skip(1)
    assert (restored(backup, log).repeated.ok, found_in(log, their_pseudonym(log))) == (True, set())


def test_a_hold_beats_an_order_that_a_crash_cut_short(log, backup, monkeypatch):
    run, _ = a_run(log.home, 1)
    log.backup(backup)
    with monkeypatch.context() as patch:
        note = journal.note
        patch.setattr(journal, "note", lambda file, orders: note(file, orders) or (orders and 1 / 0))
        with pytest.raises(ZeroDivisionError):
            erase(log)
    Retention(log).hold(run.id)
    assert (restored(backup, log).repeated.runs, len(log.show(run.id).receipts)) == (0, 1)


def test_a_torn_line_is_nothing_and_a_damaged_one_is_reported(log, backup, tmp_path):
    a_run(log.home, 1), log.backup(backup)
    (file := log.home / "erasures").write_text('{"run_id":"0d')
    erase(log)
    (tmp_path / "saved").write_text("\ufeff" + file.read_text().replace("\n", "\r\n\r\n"))
    assert restore(backup, tmp_path / "new", erasures=tmp_path / "saved").repeated.runs == 1
    assert restored(backup, log).repeated.ok
    file.write_text(file.read_text().replace('"reason"', "\0" * 8))
    assert restored(backup, log).repeated.kept[0][0] == f"{file}, line 1"
    with pytest.raises(TallystickError, match="line 1: is not an erasure"):
        restore(backup, tmp_path / "newer", erasures=file)


def test_a_backup_hands_on_the_list_of_erasures(log, backup, tmp_path):
    a_run(log.home, 1), log.backup(backup), erase(log), log.backup(tmp_path / "later")
    restore(tmp_path / "later", tmp_path / "new")
    restored(backup, new := Log(tmp_path / "new"))
    assert found_in(new, their_pseudonym(log)) == set()


@pytest.fixture
def standby(log, tmp_path):
    a_run(log.home, 1), log.backup(tmp_path / "first"), restore(tmp_path / "first", tmp_path / "standby")
    with Log(tmp_path / "standby") as opened:
        yield opened


def test_a_standby_takes_the_decisions_and_erasures_of_a_newer_backup(log, standby, backup):
    erase(log), set_charter(log, sampling={"keep": 1})
    hold = Retention(log).hold(tenant="shop-1")
    token = tallystick("token", "create", "--scope", "read", "--home", log.home).out
    log.backup(backup)
    assert restored(backup, standby).doubts == []
    assert (Retention(standby).holds(), standby.charter.document) == ([hold], log.charter.document)
    with shelf_of(standby.home / "effects", create_cipher_for_stores(standby._home, [])) as shelf:
        assert list(shelf) == []
    tallystick("token", "revoke", token.strip(), "--home", standby.home)


@pytest.mark.parametrize("lacking", ["claims", "log", "bundle", "secret"])
def test_a_standby_that_lacks_a_claim_or_a_key_is_refused(lacking, log, standby, backup):
    a_run(log.home, 2) if lacking == "claims" else log.rotate(lacking)
    log.backup(backup)
    with pytest.raises(TallystickError, match=r"lacks (claims|a key) .* new home"):
        restored(backup, standby, force=True)


def test_under_another_secret_the_error_names_the_backup(log, backup, tmp_path, monkeypatch):
    log.backup(backup), monkeypatch.setenv("TALLYSTICK_SECRET", "another secret, long enough")
    with pytest.raises(TallystickError, match=f"not the secret of the log in {backup}$"):
        restore(backup, tmp_path / "new")


def test_the_loss_is_declared_from_where_the_two_parted(log, backup):
    for order in range(14):
        a_run(log.home, order)
    size = log.backup(backup).size
    a_run(log.home, "lost", {"tenant": "shop-2"})
    with Log(backup) as longer:
        assert erase(longer).runs >= log.size - size
    assert restored(backup, log, force=True).loss.startswith(f"lost: leaves {size} to ")


def test_a_foreign_bundle_is_not_lost_unasked_and_an_incident_keeps_its_reference(log, backup):
    run, _ = a_run(log.home, 1)
    log.backup(backup), Retention(log).mark_incident(run.id, reference="INC-9")
    assert log.append(log.bundle(run.id)).accepted == 1
    with pytest.raises(TallystickError, match="that the backup lacks"):
        restored(backup, log)
    restored(backup, log, force=True)
    assert b"INC-9" in everything_in(log)


def test_the_opening_of_a_lost_run_goes_in_its_time_unless_it_is_held(log, backup, monkeypatch):
    set_charter(log, retention=SHORT), log.backup(backup), a_run(log.home, 1), restored(backup, log, force=True)
    retention = Retention(log)
    assert retention.retain().openings == 0
    hold = retention.hold(tenant=THEIRS["tenant"], subject=THEIRS["subject"])
    Clock(monkeypatch).skip(2)
    assert retention.retain().openings == 0
    retention.release(hold.id)
    assert retention.retain().openings == 1


def test_a_reference_that_holds_the_persons_id_is_refused(log):
    with pytest.raises(TallystickError, match="stays in the log"):
        Retention(log).erase("customer-1", tenant="shop-1", request="DSR-Customer-1")


def test_a_log_that_had_gone_back_to_before_the_backup_has_lost_nothing(log, shop, tmp_path):
    earlier = copy_of(log.home, tmp_path / "earlier")
    log.append(*shop.refund().records), log.backup(tmp_path / "backup"), log.close()
    put_back(earlier, log.home)
    assert restore(tmp_path / "backup", log.home).loss == "nothing was lost"
