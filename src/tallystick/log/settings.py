"""The charter and trust in force. The log is their only home: each change is a record."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from tallystick.contract import instants, jsontext
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.trust import FinalTree, KeyEntry, Trust

# The log's own records have no run. They are filed under these in its place.
CHARTERS, TRUSTS, BUNDLES, HOLDS, EPOCHS = -1, -2, -3, -4, -5
STREAMS = {CHARTERS: "charter", TRUSTS: "trust", BUNDLES: "foreign bundles", HOLDS: "holds", EPOCHS: "restores"}


class Settings:
    def __init__(self, charter_body: bytes, trust_body: bytes) -> None:
        self.bodies = (charter_body, trust_body)

    @cached_property
    def charter(self) -> Charter:
        return Charter(jsontext.parse(self.bodies[0]).get("document"))

    @cached_property
    def trust(self) -> Trust:
        return Trust(jsontext.parse(self.bodies[1]).get("document"))

    def __reduce__(self) -> tuple[Any, ...]:
        return settings_of, self.bodies


@lru_cache(maxsize=16)
def settings_of(charter_body: bytes, trust_body: bytes) -> Settings:
    """The same object for the same records, so that each process compiles their schemas once."""
    return Settings(charter_body, trust_body)


def with_own_keys(trust: Json, own: list[KeyEntry]) -> Json:
    """The home's keys are always listed. A trust file may narrow or revoke them, but not replace them."""
    listed = {entry["kid"]: entry for entry in trust["keys"]}
    for entry in own:
        given = listed.setdefault(entry["kid"], entry)
        if any(given.get(name) != entry.get(name) for name in ("public_key_b64url", "self_attested")):
            raise TallystickError(
                f"the trust file has another public key or `self_attested` for our own {entry['kid']}"
            )
    return trust | {"keys": list(listed.values())}


def with_entries(trust: Json, entries: Iterable[Json]) -> Json:
    """An entry replaces the one with its key id."""
    return {"keys": list({entry["kid"]: entry for entry in (*trust["keys"], *entries)}.values())}


def with_withdrawals(trust: Json, earlier: Iterable[tuple[Json, int]]) -> Json:
    """No later file undoes a revocation or a retirement, under any id. `earlier` has each trust and when it was logged.

    A `not_after` that was still to come when it was logged is only an expiry, and may be put off.
    """
    revoked: set[object] = set()
    retired: dict[object, list[str]] = {}
    final_trees: dict[object, list[FinalTree]] = {}
    for document, logged in earlier:
        for entry, key in zip(document["keys"], Trust(document).keys.values(), strict=True):
            if key.revoked:
                revoked.add(key.public_key)
            if key.not_after is not None and key.not_after <= logged:
                retired.setdefault(key.public_key, []).append(entry["not_after"])
            if "final_trees" in entry:
                final_trees.setdefault(key.public_key, entry["final_trees"])

    entries = [entry.copy() for entry in trust["keys"]]
    for entry, key in zip(entries, Trust(trust).keys.values(), strict=True):
        if key.public_key in revoked:
            entry["revoked"] = True
        if ends := retired.get(key.public_key):
            entry["not_after"] = min(entry.get("not_after", ends[0]), *ends, key=instants.parse)
        if key.public_key in final_trees:
            entry["final_trees"] = final_trees[key.public_key]
    return trust | {"keys": entries}


def require_same_types(charter: Charter, earlier: Json) -> None:
    """A version of an event type means one schema for ever, or its stored records would mean nothing."""
    before = Charter(earlier).own_types
    for name, kind in charter.own_types.items():
        if name in before and before[name].schema.json != kind.schema.json:
            raise TallystickError(f"the event type {name} had another schema; give the new one a new version")
