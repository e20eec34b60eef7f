"""Fills the index columns of claims that were migrated from format 1 or copied from another store.

It is not a migration step, because it needs the keys that only a running service has.
"""

import time

from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.service.claims import Claim, Session
from tallystick.service.identity import Identity, derive_identity
from tallystick.service.resend import read_clocks

_BATCH_SIZE = 500


def index_claims(session: Session, names: Pseudonyms, *, is_in_target: bool) -> None:
    """Each batch is a transaction, so an interrupted call loses nothing."""
    session.lock_all_operations()
    while session.list_unindexed(1):
        with session.transaction():
            for claim in session.list_unindexed(_BATCH_SIZE):
                if claim.identity is None:
                    _upgrade_claim(claim, session, names, is_in_target=is_in_target)
                session.keep(claim)


def _upgrade_claim(claim: Claim, session: Session, names: Pseudonyms, *, is_in_target: bool) -> None:
    """A claim whose opening was erased gets an empty identity, which matches no other."""
    opening = session.opening(claim)
    claim.identity = derive_identity(opening.ask, names, is_in_target=is_in_target) if opening else Identity()
    if claim.state == "doubt" and (age := time.time_ns() - claim.first_sent) >= 0:
        claim.first_sent_clocks = {name: now - age for name, now in read_clocks(session).items()}
