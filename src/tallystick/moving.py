"""Moves a log, and claims, from SQLite to PostgreSQL.

A folder is first given the server's address, after which nothing opens its SQLite file. The rows are copied in one
transaction and compared, and only then does the file go: left there, it would keep whatever is later erased.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tallystick.contract.findings import Damaged, TallystickError, Unavailable
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.delivery.destination import shared_secret
from tallystick.files import PathLike
from tallystick.home import ADDRESS_FILE, CLAIMS_FILE, Home, explained, load_key, sync
from tallystick.log import claim_locations, claim_tables, sharing
from tallystick.log.anchor import own_trust, read_anchor
from tallystick.log.api import Log
from tallystick.log.database import Database, copy_tables, open_database
from tallystick.log.locks import locked
from tallystick.log.master_key import require_persistent_home
from tallystick.log.migrations import TABLES
from tallystick.log.reencryption import SOLE_OWNER, reencrypt_openings
from tallystick.log.request_keys import create_request_cipher, derive_legacy_key, ensure_request_key
from tallystick.log.server import Server
from tallystick.log.sqlite import leave_wal_mode, remove
from tallystick.log.store import Store, snapshot
from tallystick.log.tree import Tree
from tallystick.service.state import KEY_FILE

_TAKEN = "{}: already has a log; choose an empty database, or add ?schema=NAME to the URL"


@dataclass(frozen=True)
class Migrated:
    address: str
    records: int | None
    """None if the home had no log in SQLite."""
    claims: list[Path]
    """The folders whose claims were moved."""


def migrate(home: PathLike | None = None, *, states: Iterable[PathLike] = ()) -> Migrated:
    """To $TALLYSTICK_DATABASE_URL. If it is interrupted, run it again.

    `states` are services' state folders. With those, only their claims move, and the home gives the secret.
    """
    if not (server := Server.from_environment()):
        raise TallystickError("set $TALLYSTICK_DATABASE_URL to the database to move to")
    source, folders = Home(home, is_a_copy=True), [Path(state).absolute() for state in states]
    for folder in folders:
        if not any((folder / name).exists() for name in (CLAIMS_FILE, ADDRESS_FILE)):
            raise TallystickError(f"{folder}: has no claims, so it is not a service's state folder")
    is_whole = not folders
    if is_whole and not (source.exists() or source.effects.exists()):
        raise TallystickError(f"{source.path}: has no log and no claims to move")
    pseudonyms = shared_secret(source).pseudonyms
    key = derive_legacy_key(pseudonyms)
    due = [folder for folder in (*[source.effects] * is_whole, *folders) if (folder / CLAIMS_FILE).exists()]
    has_log = is_whole and source.database.exists()
    for file in (*[source.database] * has_log, *(folder / CLAIMS_FILE for folder in due)):
        leave_wal_mode(file)  # So that whatever is still running is found before anything is moved.
    for folder in (*[source.path] * has_log, *due):
        if (noted := Server.noted_in(folder)) not in (None, server):
            raise TallystickError(f"{folder}: was being moved to {noted}; finish that first")
    claims = _take_room(source, server, key) if has_log else claim_locations.adopt(server, None, key)
    for folder in set(due) - {source.effects}:
        _reencrypt_state(folder, pseudonyms)
    for folder in due:  # Before the log, since once that is there another home can ask for an effect.
        with _leaving(folder / CLAIMS_FILE, server), claim_locations.existing(folder / CLAIMS_FILE, "ro") as own:
            claim_locations.copy_claims(own, claims)
            claim_locations.adopt(server, folder, key)
    if has_log:
        server.note_in(source.effects)
    records = _move_log(source, server) if has_log else None
    return Migrated(server.address, records, due)


def _reencrypt_state(state: Path, pseudonyms: Pseudonyms) -> None:
    """Keep legacy ciphertext from reaching the server, whose WAL would retain it."""
    ensure_request_key(state, load_key(state / KEY_FILE) if (state / KEY_FILE).exists() else None)
    with claim_locations.existing(state / CLAIMS_FILE, "rw") as tables:
        tables.prepare()
        reencrypt_openings(tables, create_request_cipher([state], pseudonyms), SOLE_OWNER, pseudonyms, is_session=False)


@contextmanager
def _leaving(file: Path, server: Server) -> Iterator[None]:
    note = file.with_name(ADDRESS_FILE)
    is_resumed = note.exists()
    server.note_in(file.parent)
    try:
        leave_wal_mode(file)
        yield
    except TallystickError as error:
        if not (is_resumed or isinstance(error, Unavailable)):  # The server may have committed, and not said so.
            note.unlink()
        raise
    remove(file)
    with explained(file.parent):
        sync(file.parent)


def _take_room(home: Home, server: Server, key: bytes) -> claim_tables.Tables:
    """A folder that only has a copy of the server's log, as a backup does, must not be taken for one that was moved."""
    with Log(home) as log:
        log.checkpoint()  # A log that does not extend its own is not moved.
    with closing(open_database(server, "create")) as target, target.lock(), target.transaction(write=True):
        if sharing.has_log(target) and not (home.path / ADDRESS_FILE).exists():
            raise TallystickError(_TAKEN.format(server))
        if not sharing.find_master_key(home, target):
            require_persistent_home(home)
        claims = claim_locations.adopt(server, None, key)  # Another's refuse it before it has reserved their schema.
        sharing.reserve(target)
    return claims


def _move_log(home: Home, server: Server) -> int:
    with (
        closing(open_database(server, "create")) as target,
        locked(home.lock),
        _leaving(home.database, server),
        snapshot(home) as source,
        target.transaction(write=True),
    ):
        target.execute("LOCK TABLE shared IN EXCLUSIVE MODE")  # Against a second `migrate`.
        if sharing.has_log(target):
            _require_moved(source, Store(target))
        else:
            _copy(home, source.database, target)
        return source.size()


def _copy(home: Home, source: Database, target: Database) -> None:
    copy_tables(source, target)
    for table in TABLES:
        if _sum_of(source, table) != _sum_of(target, table):
            raise TallystickError(f"{target.place}: its table {table} is not what was copied to it, or was not empty")
    sharing.share_keys(home, target, home.secrets, read_anchor(home, own_trust(home)))
    if home.erasures.exists():
        with explained(home.erasures):
            lines = home.erasures.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        sharing.share_erasures(target, [line.encode() for line in lines])


def _sum_of(database: Database, table: str) -> int:
    return sum(map(hash, database.stream(f"SELECT * FROM {table}")))


def _require_moved(source: Store, target: Store) -> None:
    """By an attempt that was cut short before it removed the file."""
    ours, theirs = (Tree(store.database, store.size()) for store in (source, target))
    try:
        theirs.require_extends(theirs.frontier().root, ours.frontier().root, ours.size)
    except Damaged:
        raise TallystickError(_TAKEN.format(target.database.place)) from None
