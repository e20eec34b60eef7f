"""What the homes of one PostgreSQL log have in common, so that a collector needs no state of its own.

The server keeps the keys, encrypted under the master key, and the latest checkpoint, so that a new home never signs
for a history that was changed by someone without the keys. A home copies both, and then keeps its own checkpoint.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tallystick.contract.findings import Damaged, Invalid, TallystickError
from tallystick.crypto.checkpoint import Checkpoint, open_checkpoint
from tallystick.crypto.secret import Secret
from tallystick.crypto.trust import Trust
from tallystick.home import ADDRESS_FILE, Home, Secrets, replace, secret_in_environment
from tallystick.log.anchor import read_checkpoint, sign_again
from tallystick.log.claim_locations import STORE_FILE
from tallystick.log.database import Database
from tallystick.log.master_key import generate_master_key
from tallystick.log.server import Server
from tallystick.log.shared_secrets import decrypt_secrets, encrypt_secrets, select_master_key
from tallystick.log.store import Store

_KEEP = "INSERT INTO shared VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET content = excluded.content"


def is_shared(database: Database) -> bool:
    return isinstance(database.place, Server)


def has_log(database: Database) -> bool:
    return _kept(database, "keys") is not None


def reserve(database: Database) -> None:
    """For a log that is being moved here. Its claims come first, and no other log may be made beside them meanwhile."""
    database.execute(_KEEP, "reserved", b"")


def is_reserved(database: Database) -> bool:
    return _kept(database, "reserved") is not None


def find_master_key(home: Home, database: Database) -> bytes | None:
    """Return None only if no master key is held, and none protects the log yet."""
    return select_master_key(home, _kept(database, "keys"), database.place)


def share_keys(
    home: Home, database: Database, secrets: Secrets, checkpoint: Checkpoint, new_master_key: bytes | None = None
) -> None:
    """Store `secrets` under the master key, with a checkpoint that they verify. The caller holds the home's lock."""
    key = new_master_key or find_master_key(home, database) or generate_master_key(home, secrets.origin)
    database.execute(_KEEP, "keys", encrypt_secrets(secrets, key))
    if secrets.data_keys:
        database.execute(_KEEP, "upgraded", b"")
    share_checkpoint(database, checkpoint)


def share_checkpoint(database: Database, checkpoint: Checkpoint) -> None:
    database.execute(_KEEP, "checkpoint", checkpoint.note.encode())


def shared_checkpoint(database: Database, trust: Trust) -> Checkpoint:
    try:
        return open_checkpoint((_kept(database, "checkpoint") or b"").decode(errors="replace"), trust)
    except Invalid as error:
        raise Damaged(f"{database.place}: its checkpoint {error.findings[0].message}") from None


def share_erasures(database: Database, lines: Sequence[bytes]) -> None:
    """Those of the file `erasures`, so that a restore from any home repeats them."""
    if lines and is_shared(database):
        (last,) = database.row("SELECT coalesce(max(id), 0) FROM erasures")
        database.insert({"INSERT INTO erasures VALUES (?, ?)": list(enumerate(lines, last + 1))})


def shared_erasures(database: Database) -> bytes:
    lines = database.stream("SELECT line FROM erasures ORDER BY id") if is_shared(database) else ()
    return b"".join(line + b"\n" for (line,) in lines)


def shared_keys(home: Home, database: Database, *also: Secret, of_a_snapshot: bool = False) -> Secrets | None:
    """Return the server's keys, or None if neither the home nor the environment has a key to decrypt them with.

    Unless the caller holds the home's lock, they are `of_a_snapshot`, and the home may have later ones by now.
    """
    own = home.stored_secrets() if home.secrets_file.exists() else None
    if not (found := decrypt_secrets(home, own, _kept(database, "keys"), database.place, also)):
        return None
    if not found.data_keys and _kept(database, "upgraded") is not None:
        raise Damaged(f"{database.place}: has older keys than its upgrade stored, so it was rolled back")
    if own and own.origin != found.origin:
        raise TallystickError(f"{database.place}: has another log than that of {home.path}")
    if own and not (of_a_snapshot or found.descends_from(own)):
        raise Damaged(f"{database.place}: has older keys than {home.path}, so it was rolled back")
    if secret_in_environment() not in (None, *found.shared.versions):
        raise TallystickError(
            f"{database.place}: has a log whose secret is not $TALLYSTICK_SECRET; `tallystick keys secret` prints it"
        )
    return found


def stamp(database: Database) -> object:
    """It changes with the keys. A restore seals them anew too."""
    return _kept(database, "keys") or object()


def is_current(home: Home, database: Database, keys: Secrets) -> bool:
    if not (home.secrets_file.exists() and home.stored_secrets() == keys and home.checkpoint.exists()):
        return False
    own = _own_checkpoint(home, trust := Trust({"keys": keys.public_keys()}))
    is_noted = all((folder / ADDRESS_FILE).exists() for folder in _on_the_server(home))
    return is_noted and (not own or own.epoch >= shared_checkpoint(database, trust).epoch)


def take_up(home: Home, database: Database, *also: Secret) -> None:
    """Brings a home up to date with keys that were rotated, or a log that was restored, from another.

    The caller holds the home's lock. The checkpoint comes first, so that it opens whenever a crash comes.
    """
    server = database.place
    if not isinstance(server, Server) or not (keys := shared_keys(home, database, *also)):
        return
    if not is_current(home, database, keys):
        trust = Trust({"keys": keys.public_keys()})
        shared, own = shared_checkpoint(database, trust), _own_checkpoint(home, trust)
        store, key_id = Store(database), keys.signers["log"].key_id
        if store.size() and (objection := store.settings().trust.objection(key_id, "log", time.time_ns(), keys.origin)):
            raise Damaged(f"{server}: its keys were put back to a log key that {objection}")
        home.borrowed_checkpoint = "" if home.checkpoint.exists() else shared.note
        if not home.checkpoint.exists() or (own and own.epoch < shared.epoch):
            if own:  # The restore may have been onto another server.
                (home.effects / STORE_FILE).unlink(missing_ok=True)
            replace(home.checkpoint, shared.note.encode())
        elif own:
            sign_again(home, keys, own)  # The key that signed it may have been revoked.
        home.keep_secrets(keys)
        for folder in _on_the_server(home):
            server.note_in(folder)


def _on_the_server(home: Home) -> list[Path]:
    return [home.path] if home.claims.exists() else [home.effects, home.path]


def _own_checkpoint(home: Home, latest: Trust) -> Checkpoint | None:
    """One that does not open is left as it is, to be reported by whatever needs it."""
    with suppress(TallystickError):
        return read_checkpoint(home.checkpoint, latest)
    with suppress(TallystickError):
        return read_checkpoint(home.checkpoint, Trust({"keys": home.stored_secrets().public_keys()}))
    return None


def _kept(database: Database, name: str) -> bytes | None:
    row = database.row("SELECT content FROM shared WHERE name = ?", name)
    return bytes(row[0]) if row else None
