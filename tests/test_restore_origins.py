"""Each restore signs under an origin of its own, and the origins of earlier releases still open."""

import pytest

from tallystick import Log, restore, verify
from tallystick.crypto.checkpoint import open_checkpoint, verifier_key
from tallystick.log import epochs

from databases import place_if_new
from forgetting import a_run
from support import tallystick


@pytest.fixture
def backup_directory(own_log, tmp_path):
    own_log.backup(tmp_path / "backup")
    return tmp_path / "backup"


def restore_and_append(backup_directory, home, trust):
    """Return the checkpoint of a new home, after a run whose bundle verifies under the original `trust`."""
    place_if_new(home)
    assert restore(backup_directory, home).epoch == 2
    run, _ = a_run(home, "order-1")
    with Log(home) as log:
        assert verify(log.bundle(run.id), trust).intact
        assert log.audit(trust=trust, since=backup_directory / "checkpoint", workers=1).findings == []
        return open_checkpoint(log.checkpoint(), trust)


def test_two_restores_of_one_backup_have_different_origins(own_log, backup_directory, tmp_path):
    first, second = (restore_and_append(backup_directory, tmp_path / name, own_log.trust) for name in ("a", "b"))
    assert first.origin != second.origin
    assert {(each.log, each.epoch) for each in (first, second)} == {(own_log.secrets.origin, 2)}
    expected_key = verifier_key(first.origin, own_log.secrets.signers["log"].public_key)
    assert tallystick("keys", "export", "--note", "--home", tmp_path / "a").out.split() == [expected_key]


def test_epoch_without_a_restore_id_keeps_its_origin(own_log, backup_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(epochs, "_generate_restore_id", lambda: None)
    checkpoint = restore_and_append(backup_directory, tmp_path / "a", own_log.trust)
    assert checkpoint.origin == f"{own_log.secrets.origin}/epoch-2"
