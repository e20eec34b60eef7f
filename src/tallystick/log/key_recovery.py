"""Replaces a master key that is lost, from a home that has the log's signing keys but not its newest data key.

Every earlier home is in that state if the upgrade from release 0.1.0 ran in a home that was then discarded.
"""

import secrets
from contextlib import closing

from msgspec.structs import replace

from tallystick.contract.findings import TallystickError
from tallystick.crypto.trust import Trust
from tallystick.home import Home
from tallystick.log import sharing
from tallystick.log.database import open_database, place_of
from tallystick.log.keyring import require_usable
from tallystick.log.locks import locked
from tallystick.log.master_key import generate_master_key, read_master_keys
from tallystick.log.server import Server
from tallystick.log.store import Store


def replace_lost_master_key(home: Home) -> None:
    """Overwrite the server's keys with those of `home`, under a new master key. Data keys that it lacks are lost."""
    if not isinstance(server := place_of(home), Server):
        raise TallystickError(f"{home.path}: only a log in PostgreSQL has a master key")
    own = home.stored_secrets()
    read_master_keys(home)  # A malformed key is not a lost one.
    with locked(home.lock), closing(open_database(server, "write")) as database, database.lock():
        with database.transaction(write=True):
            try:
                sharing.find_master_key(home, database)
            except TallystickError:
                pass
            else:
                raise TallystickError(f"{home.path}: lacks no master key, so rotate it without --lost")
            try:
                checkpoint = sharing.shared_checkpoint(database, Trust({"keys": own.public_keys()}))
                require_usable(Store(database).settings().trust.document, own)
            except TallystickError as error:
                raise TallystickError(f"{home.path}: lacks the log's current signing keys: {error}") from None
            data_keys = (secrets.token_bytes(32), *own.data_keys)
            recovered = replace(own, data_keys=data_keys, has_legacy_ciphertext=own.needs_reencryption)
            sharing.share_keys(home, database, recovered, checkpoint, generate_master_key(home, own.origin))
        home.keep_secrets(recovered)
