"""A copy of a live log, always in SQLite. The folder is a home, and is whole once it has its checkpoint."""

from contextlib import closing
from pathlib import Path

from tallystick.contract.findings import TallystickError
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.home import Home, explained, make_folder, replace
from tallystick.log import claim_locations, sharing
from tallystick.log.connections import disconnect
from tallystick.log.database import Database, copy_tables
from tallystick.log.key_files import read_key_file
from tallystick.log.locks import locked
from tallystick.log.master_key import store_master_keys
from tallystick.log.openings import claims_of
from tallystick.log.request_keys import copy_request_keys
from tallystick.log.sqlite import SQLite, remove
from tallystick.log.store import snapshot
from tallystick.log.writer import Writer

_UNDER_WAY = "backup-under-way"


def backup(home: Home, writer: Writer, out: Path) -> Checkpoint:
    copy = Home(out, is_a_copy=True)
    if copy.path.resolve().is_relative_to(home.path.resolve()):
        raise TallystickError(f"{out}: is inside the home, where it would keep what is erased and share its fate")
    with explained(out):
        if out.exists() and any(out.iterdir()) and not (out / _UNDER_WAY).exists():
            raise TallystickError(f"{out}: is not empty, and a backup is never written over anything")
    make_folder(copy.path, inherit_owner=False)
    with locked(out / _UNDER_WAY), explained(out):
        copy.checkpoint.unlink(missing_ok=True)
        with snapshot(home) as store:
            checkpoint = writer.fix_moment(store)[0]
            copy_log(store.database, copy)
            erasures = sharing.shared_erasures(store.database)
        # After the log, so that every effect in it has its claim, and every key in it its private half.
        copy_claims(home, copy)
        if erasures := erasures or (home.erasures.read_bytes() if home.erasures.exists() else b""):
            replace(copy.erasures, erasures)
        copy_request_keys(home.effects, copy.effects)
        if master_keys := read_key_file(home.master_key_file):  # One from the environment is the operator's to keep.
            store_master_keys(copy, master_keys)
        replace(copy.secrets_file, home.secrets_file.read_bytes())
        replace(copy.checkpoint, checkpoint.note.encode())
        (out / _UNDER_WAY).unlink()
    return checkpoint


def copy_log(source: Database, copy: Home) -> None:
    """As the source's transaction sees it, in the place of whatever an earlier attempt left there."""
    remove(copy.database)
    with closing(SQLite(copy.database, create=True)) as target:
        target.keep_no_journal()
        with target.transaction(write=True):
            copy_tables(source, target)


def copy_claims(home: Home, copy: Home) -> None:
    remove(copy.claims)
    if place := claims_of(home):
        with claim_locations.existing(place, "ro") as source:
            target = claim_locations.in_a_folder(copy.effects)
            try:
                with claim_locations.explained_as(copy.claims):
                    claim_locations.copy_claims(source, target)
            finally:
                disconnect(target.connection)


def claimed(home: Home) -> set[object]:
    if not (place := claims_of(home)):
        return set()
    with claim_locations.existing(place, "ro") as tables:
        return set(tables.rows("SELECT operation, generation FROM tallystick_claims WHERE state != 'prepared'"))
