"""Makes a log, or makes a home for one that is on a server."""

from contextlib import closing, suppress
from pathlib import Path

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.crypto.merkle import Frontier
from tallystick.home import Home, Secrets, make_folder, secret_in_environment
from tallystick.log import sharing
from tallystick.log.anchor import is_being_made, own_trust, read_anchor, write_anchor
from tallystick.log.claim_locations import adopt
from tallystick.log.database import open_database, place_of
from tallystick.log.locks import locked
from tallystick.log.master_key import read_master_keys, require_persistent_home
from tallystick.log.request_keys import derive_legacy_key
from tallystick.log.server import Server


def found(home: Home) -> None:
    """Makes a new log's files, or finishes making them after a crash. It leaves an older log alone."""
    secret_in_environment()  # A bad one makes nothing.
    place = place_of(home)
    _make_folder(home)
    with locked(home.lock):
        if isinstance(place, Path):
            if _begin(home):
                open_database(place, "create").close()
        elif not home.checkpoint.exists() or is_being_made(home):
            _found_on(place, home)


def _make_folder(home: Home) -> None:
    """The default home belongs to the owner of $HOME, also under `sudo -E`."""
    make_folder(home.path, inherit_owner=home.is_default)


def _begin(home: Home) -> bool:
    """Whether the home's log is still to be made."""
    if not home.secrets_file.exists() and not home.database.exists():
        if home.checkpoint.exists() and not is_being_made(home):
            raise Damaged(f"{home.path}: has the checkpoint of a log, but neither the log nor its keys")
        secrets = Secrets.generate(secret_in_environment())
        write_anchor(home, secrets, Frontier())
        home.keep_secrets(secrets)
    return not read_anchor(home, own_trust(home)).size


def _found_on(server: Server, home: Home) -> None:
    """Of several homes that start together, the first makes the log, and the others find it."""
    with closing(open_database(server, "create")) as database, database.lock(), database.transaction(write=True):
        if sharing.has_log(database):
            return
        if sharing.is_reserved(database):
            raise TallystickError(f"{server}: a log is being moved there; let `tallystick migrate` finish")
        if database.row("SELECT 1 FROM chunks LIMIT 1"):
            raise Damaged(f"{server}: has the records of a log, but not its keys")
        if not read_master_keys(home):
            require_persistent_home(home)
        _begin(home)
        adopt(server, None, derive_legacy_key(home.secrets.pseudonyms))
        sharing.share_keys(home, database, home.secrets, read_anchor(home, own_trust(home)))


def has_log(home: Home) -> bool:
    """Whether one was ever made here, whatever has become of it, or is on the server that the environment names."""
    if home.exists():
        return True
    if isinstance(place := place_of(home), Server):
        with suppress(Damaged), closing(open_database(place)) as database, database.transaction():
            return sharing.has_log(database)
    return False


def keep_up(home: Home) -> None:
    """Gives a home its log's keys as they now are, if it can decrypt them. Reading needs none."""
    if isinstance(place := place_of(home), Path):
        return
    with closing(open_database(place)) as database:
        with database.transaction():
            keys = sharing.shared_keys(home, database, of_a_snapshot=True)
            if not keys or sharing.is_current(home, database, keys):
                return
        _make_folder(home)
        with locked(home.lock), database.transaction():  # Read again, since a rotation in this home may have ended.
            sharing.take_up(home, database)


def require_log(home: Home) -> None:
    if not has_log(home):
        place = place_of(home)
        raise TallystickError(
            f"{home.path if isinstance(place, Path) else place}: has no log; `tallystick init` makes one"
        )
