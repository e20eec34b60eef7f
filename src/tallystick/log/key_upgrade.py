"""Upgrades a log whose stored values release 0.1.0 encrypted under the agents' secret.

1. The log's keys gain a data key and `has_legacy_ciphertext`. On PostgreSQL they move under the master key.
2. Tokens' tenants and in-process actions' openings move under the data key, and the old ciphertext is scrubbed.
3. `has_legacy_ciphertext` is cleared. Until then, whoever opens the log repeats step 2.
"""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import closing, suppress

from msgspec.structs import replace

from tallystick.contract.findings import TallystickError
from tallystick.evidence.effects import History
from tallystick.home import Home
from tallystick.log import claim_locations
from tallystick.log.database import open_database, place_of
from tallystick.log.openings import claims_of
from tallystick.log.reencryption import Owner, reencrypt_openings, warn_of_legacy_ciphertext
from tallystick.log.request_keys import create_request_cipher
from tallystick.log.server import Server
from tallystick.log.tokens import Tokens
from tallystick.log.writer import Writer

logger = logging.getLogger("tallystick")


def upgrade_encryption(home: Home, writer: Writer, get_history: Callable[[str], History]) -> None:
    if not _can_upgrade(home):
        return
    with closing(writer):
        with writer.changing_keys() as ring:
            if not home.secrets.data_keys:
                ring.keep(replace(home.secrets, data_keys=(secrets.token_bytes(32),), has_legacy_ciphertext=True))
                _log_required_steps(home)
        try:
            _reencrypt_tokens(home)
            _reencrypt_own_openings(home, get_history)
            with writer.changing_keys() as ring:
                ring.keep(replace(home.secrets, has_legacy_ciphertext=False))
        except TallystickError as error:  # A damaged claim store must not stop an audit or a restore.
            logger.error("Re-encryption is not finished, and resumes when the log is next opened: %s", error)


def _can_upgrade(home: Home) -> bool:
    """A reader needs neither the keys nor write access. Whatever uses unreadable keys reports them."""
    with suppress(TallystickError):
        return home.secrets_file.exists() and home.secrets.needs_reencryption and os.access(home.path, os.W_OK)
    return False


def _log_required_steps(home: Home) -> None:
    if isinstance(server := place_of(home), Server):
        logger.warning(
            "The keys of %s are now encrypted under a master key. Store what `tallystick keys master --home %s` "
            "prints, and give it to every collector as TALLYSTICK_MASTER_KEY. The secret still decrypts the keys in "
            "older dumps, so run `tallystick keys rotate log` and `tallystick keys rotate bundle`.",
            server,
            home.path,
        )
    elif not home.is_a_copy:
        logger.warning(
            "%s has gained a key that encrypts tokens' tenants and stored requests. Take a new copy of that file.",
            home.secrets_file,
        )


def _reencrypt_tokens(home: Home) -> None:
    with closing(Tokens(home)) as tokens:
        tokens.reencrypt_tenants()
    if isinstance(location := place_of(home), Server):
        from tallystick.log.postgres.rewriting import rewrite_tables

        is_scrubbed = rewrite_tables(location, ["shared", "tokens"])
    else:
        with closing(open_database(location)) as database:
            is_scrubbed = database.scrub()
    if not is_scrubbed:
        warn_of_legacy_ciphertext(location)


def _reencrypt_own_openings(home: Home, get_history: Callable[[str], History]) -> None:
    if location := claims_of(home):
        pseudonyms, owner = home.secrets.pseudonyms, Owner.for_in_process_actions(get_history)
        with claim_locations.existing(location, "rw") as tables:
            tables.prepare()
            cipher = create_request_cipher([home.effects], pseudonyms)
            reencrypt_openings(tables, cipher, owner, pseudonyms, is_session=False)
