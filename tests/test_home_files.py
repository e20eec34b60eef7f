"""Ownership and durability of the files in a home or a state directory, and platforms that discard a default home."""

import errno
import fcntl
import os
import sqlite3
import sys
from contextlib import closing

import pytest

from tallystick import Log, Recorder, Retention, TallystickError, restore
from tallystick.delivery.destination import connect
from tallystick.delivery.spool import Spool
from tallystick.home import create_once, replace, sync
from tallystick.log.locks import locked
from tallystick.service.state import open_service, rotate_key

from forgetting import a_run, erase
from payments import attempt
from support import tallystick

OWNER_ID = 65534
F_FULLFSYNC = 51

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")


def change_owner(directory):
    for path in (directory, *directory.rglob("*")):
        os.chown(path, OWNER_ID, OWNER_ID)


def list_owners(directory):
    return {(path.stat().st_uid, path.stat().st_gid) for path in (directory, *directory.rglob("*"))}


@requires_root
class TestRoot:
    def test_every_file_that_root_adds_to_a_home_belongs_to_its_owner(self, tmp_path, payments):
        home = tmp_path / "home"
        home.mkdir(), change_owner(home)
        with Log.init(home) as log:
            a_run(home, "order-1", payments=payments)
            log.backup(tmp_path / "backup"), log.rotate("log"), erase(log), Retention(log).retain()
            Spool(home / "spool/nested").put([{}])
            assert (home / "log.db-wal").exists()
            assert list_owners(home) == {(OWNER_ID, OWNER_ID)}
        restore(tmp_path / "backup", home)
        assert list_owners(home) == {(OWNER_ID, OWNER_ID)}

    def test_every_file_that_root_adds_to_a_state_directory_belongs_to_its_owner(self, own_log, tmp_path, payments):
        state = tmp_path / "state"
        state.mkdir(), change_owner(state)
        service = open_service([payments.action()], "payments", state, ["agent"], None, own_log.home)
        with service.office._claims.session(None):
            rotate_key(state)
            assert (state / "claims.db-shm").exists()
            assert list_owners(state) == {(OWNER_ID, OWNER_ID)}

    def test_side_files_of_an_action_database_belong_to_its_owner(self, tmp_path, payments):
        with closing(sqlite3.connect(tmp_path / "books.db")) as database:
            database.execute("PRAGMA journal_mode = WAL")
        change_owner(tmp_path)
        with Log.init() as log, Recorder() as recorder:
            attempt(recorder, payments.action(database=lambda: sqlite3.connect(tmp_path / "books.db")))
            Retention(log, openings=[tmp_path / "books.db"]).retain()
            assert list_owners(tmp_path) == {(OWNER_ID, OWNER_ID)}

    def test_new_keys_are_not_given_to_the_owner_of_the_parent_directory(self, tmp_path, payments):
        parent = tmp_path / "parent"
        parent.mkdir(), change_owner(parent)
        with Log.init(parent / "home") as log:
            log.backup(parent / "backup")
            open_service([payments.action()], "payments", parent / "state", ["agent"], None, log.home)
        tallystick("keys", "new", parent / "approver.json", "--issuer", "finance", "--purpose", "approve")
        assert {path.stat().st_uid for path in parent.rglob("*")} == {0}

    def test_target_of_a_symbolic_link_keeps_its_owner(self, tmp_path, payments):
        home = tmp_path / "home"
        home.mkdir(), change_owner(home), (tmp_path / "target").touch()
        (home / "lock").symlink_to(tmp_path / "target")
        with locked(home / "lock"):
            assert (tmp_path / "target").stat().st_uid == 0


class TestMacOS:
    @pytest.fixture
    def synced_inodes(self, monkeypatch):
        inodes = []
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
        monkeypatch.setattr(
            fcntl,
            "fcntl",
            lambda descriptor, command: command == F_FULLFSYNC and inodes.append(os.fstat(descriptor).st_ino),
        )
        return inodes

    @pytest.mark.parametrize("write_file", [replace, create_once])
    def test_file_and_then_directory_get_a_full_sync(self, write_file, synced_inodes, tmp_path):
        write_file(tmp_path / "key", b"content")
        assert (synced_inodes[0], synced_inodes[-1]) == ((tmp_path / "key").stat().st_ino, tmp_path.stat().st_ino)

    def test_failed_full_sync_is_an_error_unless_it_is_unsupported(self, synced_inodes, tmp_path, monkeypatch):
        def fail_sync(*_):
            raise OSError(error_number, os.strerror(error_number))

        monkeypatch.setattr(fcntl, "fcntl", fail_sync)
        error_number = errno.ENOTSUP
        sync(tmp_path)
        error_number = errno.EIO
        with pytest.raises(TallystickError, match="Input/output error"):
            replace(tmp_path / "key", b"content")


@pytest.mark.parametrize(
    ("variable", "platform"),
    [
        ("K_SERVICE", "Cloud Run"),
        ("CLOUD_RUN_JOB", "Cloud Run"),
        ("ECS_CONTAINER_METADATA_URI_V4", "Amazon ECS"),
        ("DYNO", "Heroku"),
    ],
)
def test_default_home_is_refused_for_a_log_on_an_ephemeral_platform(variable, platform, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(TallystickError, match=f"on {platform} a log in the default home"):
        Recorder()
    Recorder(tmp_path / "volume").close()
    with closing(connect(None, "http://127.0.0.1:9", secret="sixteen or more characters")) as remote_log:
        assert remote_log.home == tmp_path / ".tallystick"  # A volume may be mounted there, with claims.
