"""A service's durable state: one claim for each operation, tombstones, the outbox, and its openings.

Claims and tombstones are never erased, or a late retry would pay again. They hold pseudonyms only.
The raw values are sealed in `tallystick_openings`, whose rows can be deleted.
"""

import os
import time
from typing import Any, Literal

import msgspec

from tallystick.contract import instants, limits
from tallystick.contract.findings import Json, TallystickError
from tallystick.log.claim_tables import Tables
from tallystick.log.openings import Openings
from tallystick.service.identity import ClaimKeyScheme, Identity
from tallystick.service.messages import Ask


class Claim(msgspec.Struct):
    """The state of one generation of an operation.

    - `prepared`: allowed, and never sent. It reserves nothing, and its opening lets `settle` observe the target.
    - `doubt`: from before the first send until the target is seen to hold the effect.
    - `committed`: the service has signed a receipt.
    - `void`: the target will never hold the effect under this generation's key.
    """

    operation: str
    generation: int
    state: Literal["prepared", "doubt", "committed", "void"]
    intent_id: str
    subject: Json
    """What the service will sign, less the time."""
    first_sent: int
    sends: int = 0
    busy_until: int = 0
    service_receipt: Json | None = None
    secret_version: int = 1
    key_scheme: ClaimKeyScheme = "keyed"
    identity: Identity | None = None
    """None in a claim of format 1, until `claim_index` derives it."""
    sequence: int = 0
    """The position of its latest send among all sends on its resource."""
    first_sent_clocks: dict[str, int] = {}
    """What `resend.read_clocks` returned at `first_sent`."""
    is_found: bool = False
    """The target showed an effect that this store did not send. Its terms are unknown, so it is never confirmed."""

    @property
    def is_busy(self) -> bool:
        """A claim that was made under a clock that was ahead is not busy until that date."""
        earliest = self.first_sent - limits.CLOCK_SKEW_SECONDS * instants.SECOND
        return self.state == "doubt" and earliest <= time.time_ns() < self.busy_until


class Opening(msgspec.Struct):
    ask: Ask
    result: Any = None
    approver: str | None = None
    """The person whose approval the claim cites."""
    operator: str | None = None
    """The person who declared the claim not committed."""


class Session:
    outbox_tag = ""
    """Marks this log's records, since logs with different secrets can share an action's database."""

    def __init__(self, tables: Tables, stored_openings: Openings) -> None:
        self.connection, self.transaction, self._rows = tables.connection, tables.transaction, tables.rows
        self.latched, self.mark = tables.latched, tables.mark
        self.keep_since_the_mark, self.go_back_to_the_mark = tables.keep_since_the_mark, tables.go_back_to_the_mark
        self.read_server_time, self._tables, self._openings = tables.read_server_time, tables, stored_openings

    def lock_operation(self, operation: str, identity: Identity | None) -> None:
        """Let later transactions exclude only the writers of this operation, its spellings and its resource."""
        self._tables.lock_names = {operation, *((identity.folded_key, identity.folded_resource) if identity else ())}

    def lock_all_operations(self) -> None:
        self._tables.lock_names = None

    def start_afresh(self) -> None:
        """If a callback has closed the connection, as psycopg's `with db:` does."""

    def latest(self, operation: str) -> Claim | None:
        """The claim that stands, if there is one, and otherwise the last to be made void."""
        condition = "operation = ? AND state != 'prepared' ORDER BY state = 'void', generation DESC"
        return self._find_claim(condition, operation)

    def find_prepared(self, operation: str) -> Claim | None:
        return self._find_claim("operation = ? AND state = 'prepared'", operation)

    def find_last_on_resource(self, identity: Identity, action: str) -> Claim | None:
        """Return the action's latest claim that is committed or in doubt, on any spelling of the resource."""
        condition = "folded_resource = ? AND action = ? AND state IN ('doubt', 'committed') ORDER BY sequence DESC"
        return self._find_claim(condition, identity.folded_resource, action)

    def list_with_folded_key(self, identity: Identity) -> list[Claim]:
        query = "SELECT claim FROM tallystick_claims WHERE folded_key = ? AND state IN ('doubt', 'committed')"
        return self._claims(query, identity.folded_key)

    def list_doubts_on_resource(self, identity: Identity) -> list[Claim]:
        query = "SELECT claim FROM tallystick_claims WHERE state = 'doubt' AND folded_resource = ?"
        return self._claims(query, identity.folded_resource)

    def get_last_sequence(self, identity: Identity) -> int:
        query = "SELECT coalesce(max(sequence), 0) FROM tallystick_claims WHERE folded_resource = ?"
        return int(self._rows(query, identity.folded_resource)[0][0])

    def list_prepared_with_openings(self) -> list[Claim]:
        join = "tallystick_claims JOIN tallystick_openings USING (operation, generation)"
        return self._claims(f"SELECT claim FROM {join} WHERE state = 'prepared'")

    def list_unindexed(self, limit: int) -> list[Claim]:
        return self._claims("SELECT claim FROM tallystick_claims WHERE folded_key IS NULL LIMIT ?", limit)

    def has_keyed_claims(self) -> bool:
        return self._find_claim("key_scheme = 'keyed'") is not None

    def again(self, claim: Claim) -> Claim:
        """Return the current state of `claim`.

        Raises:
            TallystickError: The store has lost it, as in a failover. Its row may now hold another intent's claim.
        """
        stored = self._find_claim("operation = ? AND generation = ?", claim.operation, claim.generation)
        if not stored or (stored.intent_id, stored.subject) != (claim.intent_id, claim.subject):
            raise TallystickError(f"the claim on {claim.operation} was rolled back while it was in use")
        return stored

    def in_doubt(self) -> list[Claim]:
        return self._claims("SELECT claim FROM tallystick_claims WHERE state = 'doubt'")

    def keep(self, claim: Claim) -> None:
        identity = claim.identity
        self._rows(
            """INSERT INTO tallystick_claims VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
            ON CONFLICT (operation, generation) DO UPDATE SET state = excluded.state, claim = excluded.claim,
                action = excluded.action, key_scheme = excluded.key_scheme, folded_key = excluded.folded_key,
                folded_resource = excluded.folded_resource, sequence = excluded.sequence""",
            *(claim.operation, claim.generation, claim.state, msgspec.json.encode(claim).decode()),
            *(claim.subject["action"], claim.key_scheme),
            *(identity and identity.folded_key, identity and identity.folded_resource, claim.sequence),
        )

    def get_custodian(self, operation: str) -> str:
        """Return the random id that marks this store as the owner of `operation`, or "" if it has none."""
        found = self._rows("SELECT custodian FROM tallystick_custody WHERE operation = ?", operation)
        return str(found[0][0]) if found else ""

    def create_custodian(self, operation: str) -> None:
        insert = "INSERT INTO tallystick_custody VALUES (?, ?) ON CONFLICT DO NOTHING"
        self._rows(insert, operation, f"/{os.urandom(8).hex()}")

    def tombstone(self, intent_id: str) -> str | None:
        found = self._rows("SELECT stop_reason FROM tallystick_tombstones WHERE intent = ?", intent_id)
        return str(found[0][0]) if found else None

    def bury(self, intent_id: str, stop_reason: str) -> str:
        """Returns the reason for which it was first buried."""
        insert = "INSERT INTO tallystick_tombstones VALUES (?, ?) ON CONFLICT DO NOTHING"
        self._rows(insert, intent_id, stop_reason)
        return self.tombstone(intent_id) or stop_reason

    def rejected_at(self, terms: str) -> int | None:
        found = self._rows("SELECT rejected_ms FROM tallystick_rejections WHERE terms = ?", terms)
        return int(found[0][0]) if found else None

    def keep_rejection(self, terms: str, at_ms: int) -> None:
        with self.transaction():
            self._rows(
                """INSERT INTO tallystick_rejections VALUES (?, ?)
                ON CONFLICT (terms) DO UPDATE SET rejected_ms = excluded.rejected_ms
                WHERE excluded.rejected_ms > tallystick_rejections.rejected_ms""",
                *(terms, at_ms),
            )

    def opening(self, claim: Claim) -> Opening | None:
        text = self._openings.of(claim.operation).get(claim.generation)
        return msgspec.json.decode(text, type=Opening) if text else None

    def has_opening(self, claim: Claim) -> bool:
        """Return whether the claim's opening is stored, even under a key that this process lacks."""
        query = "SELECT 1 FROM tallystick_openings WHERE operation = ? AND generation = ?"
        return bool(self._rows(query, claim.operation, claim.generation))

    def keep_opening(self, claim: Claim, subject: str | None, opening: Opening) -> None:
        self._openings.keep(claim.operation, claim.generation, subject, msgspec.json.encode(opening))

    def delete_opening(self, claim: Claim) -> None:
        delete = "DELETE FROM tallystick_openings WHERE operation = ? AND generation = ?"
        self._rows(delete, claim.operation, claim.generation)

    def post(self, *records: Json) -> None:
        for record in records:
            row = f"{self.outbox_tag}.{os.urandom(16).hex()}", msgspec.json.encode(record).decode()
            self._rows("INSERT INTO tallystick_outbox VALUES (?, ?)", *row)

    def outbox(self) -> dict[str, bytes]:
        """The ids of format 1 have no tag."""
        query = "SELECT id, record FROM tallystick_outbox WHERE id LIKE ? OR id NOT LIKE ? LIMIT 500"
        return {row[0]: row[1].encode() for row in self._rows(query, f"{self.outbox_tag}.%", "%.%")}

    def delivered(self, ids: list[str]) -> None:
        self._tables.lock_names = ()  # It changes no claim, so it need not wait for any operation.
        with self.transaction():
            self._rows(f"DELETE FROM tallystick_outbox WHERE id IN ({', '.join('?' * len(ids))})", *ids)

    def _find_claim(self, condition: str, *values: Any) -> Claim | None:
        return next(iter(self._claims(f"SELECT claim FROM tallystick_claims WHERE {condition} LIMIT 1", *values)), None)

    def _claims(self, query: str, *values: Any) -> list[Claim]:
        return [msgspec.json.decode(row[0], type=Claim) for row in self._rows(query, *values)]
