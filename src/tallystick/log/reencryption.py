"""Re-encrypts the openings that release 0.1.0 stored under the agents' secret.

Each batch commits by itself, and a marker is written only after the old ciphertext is scrubbed, so a pass that a
crash interrupts is finished by the next one.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import msgspec

from tallystick.contract.findings import Json
from tallystick.crypto.encryption import HEADER, Cipher
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.evidence.effects import History
from tallystick.home import SELF
from tallystick.log.claim_tables import Tables

logger = logging.getLogger("tallystick")

_BATCH_SIZE = 500
_LEGACY_ROWS = f"""SELECT o.rowid, sealed, claim FROM tallystick_openings o
    JOIN tallystick_claims USING (operation, generation)
    WHERE o.rowid > ? AND substr(sealed, 1, {len(HEADER)}) != ? ORDER BY o.rowid LIMIT {_BATCH_SIZE}"""
_SET_MARKER = "INSERT INTO tallystick_settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


@dataclass(frozen=True)
class Owner:
    """A party that stores openings. Several may share a store, and each re-encrypts only its own rows."""

    name: str
    owns_claim: Callable[[Json], bool]

    @classmethod
    def for_service(cls, issuer: str, action_names: list[str]) -> "Owner":
        def owns_claim(claim: Json) -> bool:
            signed_by = (claim.get("service_receipt") or {}).get("issuer")
            return signed_by == issuer or (signed_by != SELF and claim["subject"]["action"] in action_names)

        return cls(" ".join([issuer, *sorted(action_names)]), owns_claim)

    @classmethod
    def for_in_process_actions(cls, get_history: Callable[[str], History]) -> "Owner":
        def owns_claim(claim: Json) -> bool:
            if receipt := claim.get("service_receipt"):
                return bool(receipt["issuer"] == SELF)
            issuers = {(issuer or SELF).partition("/")[0] for issuer in get_history(claim["operation"]).in_doubt_at}
            return not issuers or SELF in issuers

        return cls(SELF, owns_claim)


SOLE_OWNER = Owner("", lambda _: True)
"""The service whose state directory holds the store."""


def reencrypt_openings(
    tables: Tables, cipher: Cipher, owner: Owner, pseudonyms: Pseudonyms, *, is_session: bool
) -> None:
    """Move the legacy openings of `owner` to the current key of `cipher`. Call it outside any transaction.

    Args:
        is_session: The caller is about to run effects. It then does the work only once for each store.
    """
    marker = f"reencryption {sha256(pseudonyms.derived_key(f'reencryption {owner.name}')).hexdigest()[:32]}"
    rows = tables.rows("SELECT value FROM tallystick_settings WHERE name = ?", marker)
    state = rows[0][0] if rows else None
    if state == "finished" and is_session:
        return
    last_row_id = 0
    while rows := tables.rows(_LEGACY_ROWS, last_row_id, HEADER):
        last_row_id = rows[-1][0]
        updates = [
            (ciphertext, row[0], row[1])
            for row in rows
            if (ciphertext := cipher.reencrypt_legacy(bytes(row[1]))) and owner.owns_claim(msgspec.json.decode(row[2]))
        ]
        if updates:
            state = "started"
            if _is_sqlite(tables):
                tables.rows("PRAGMA secure_delete = ON")
            with tables.transaction():
                tables.rows(_SET_MARKER, marker, state)
                # A row that was rewritten or erased since it was read does not match.
                tables.run_for_each("UPDATE tallystick_openings SET sealed = ? WHERE rowid = ? AND sealed = ?", updates)
    if state == "started":
        if not _scrub_openings(tables):
            warn_of_legacy_ciphertext(tables.name)
        with tables.transaction():
            tables.rows(_SET_MARKER, marker, "scrubbed")
    if is_session:
        with tables.transaction():
            _reset_empty_identities(tables, cipher)
            tables.rows(_SET_MARKER, marker, "finished")


def _reset_empty_identities(tables: Tables, cipher: Cipher) -> None:
    """Have `service.claim_index` index again the claims that a party without their key indexed as erased."""
    query = """SELECT operation, generation, claim, sealed FROM tallystick_claims
        JOIN tallystick_openings USING (operation, generation) WHERE folded_key = ?"""
    update = "UPDATE tallystick_claims SET claim = ?, folded_key = NULL WHERE operation = ? AND generation = ?"
    for row in tables.rows(query, ""):
        if cipher.decrypt(bytes(row[3])):
            claim = msgspec.json.decode(row[2]) | {"identity": None}
            tables.rows(update, msgspec.json.encode(claim).decode(), row[0], row[1])


def warn_of_legacy_ciphertext(store_name: object) -> None:
    logger.warning(
        "%s was re-encrypted, but an open reader or a missing privilege kept old ciphertext in its files. Run "
        "VACUUM FULL on PostgreSQL, or PRAGMA wal_checkpoint(TRUNCATE) on SQLite.",
        store_name,
    )


def _is_sqlite(tables: Tables) -> bool:
    return type(tables) is Tables


def _scrub_openings(tables: Tables) -> bool:
    if _is_sqlite(tables):
        return tables.scrub()
    from tallystick.log.postgres.rewriting import rewrite_openings

    return rewrite_openings(tables)
