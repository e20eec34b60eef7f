"""Which public keys vouch for what. A key inside a document is never one of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, NotRequired, TypedDict

from tallystick.contract import instants
from tallystick.contract.fields import Id, NonEmpty, Rule, Time, schema_of
from tallystick.contract.findings import Finding, Invalid, Json, json_path
from tallystick.contract.schema import Schema
from tallystick.crypto.encoding import from_base64url, to_base64url
from tallystick.crypto.keys import Algorithm, PublicKey, Signer

Purpose = Literal["commit", "readback", "approve", "verify", "bundle", "log"]


class FinalTree(TypedDict):
    """The largest tree of one origin that a retired log key vouches for."""

    origin: NonEmpty
    size: Annotated[int, Rule(minimum=0, maximum=2**53 - 1)]
    root: Annotated[str, Rule(pattern="^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$")]


class KeyEntry(TypedDict):
    kid: NonEmpty
    alg: Algorithm
    public_key_b64url: NonEmpty
    issuer: NotRequired[NonEmpty]
    purposes: NotRequired[list[Purpose]]
    actions: NotRequired[list[Id]]
    not_before: NotRequired[Time]
    not_after: NotRequired[Time]
    final_trees: NotRequired[Annotated[list[FinalTree], Rule(minItems=1)]]
    revoked: NotRequired[bool]
    self_attested: NotRequired[bool]
    description: NotRequired[str]


class TrustDocument(TypedDict):
    keys: list[KeyEntry]
    description: NotRequired[str]


@cache
def trust_schema() -> Schema:
    # Closed, though Weaver's keyring is not: a misspelt "revoked" must not leave a key trusted.
    return Schema({"title": "trust"} | schema_of(TrustDocument), settings=True)


@dataclass(frozen=True, slots=True)
class TrustedKey:
    key_id: str
    public_key: PublicKey
    issuer: str | None
    purposes: frozenset[str]
    actions: frozenset[str] | None
    not_before: int | None
    not_after: int | None
    revoked: bool
    self_attested: bool

    @property
    def owner(self) -> str:
        return "the agent itself" if self.self_attested else self.issuer or self.key_id


class Trust:
    """A checked trust file. Raises `Invalid`, naming the entry, for anything that it does not understand."""

    def __init__(self, document: Json | None = None) -> None:
        self.document: Json = {"keys": []} if document is None else document
        trust_schema().require(self.document)
        self.keys: dict[str, TrustedKey] = {}
        for position, entry in enumerate(self.document["keys"]):
            if entry["kid"] in self.keys:
                raise Invalid(Finding("key", "repeats a key id", json_path(("keys", position, "kid"))))
            self.keys[entry["kid"]] = _trusted(entry, position)
        self._revoked = {key.public_key for key in self.keys.values() if key.revoked}  # Under whatever id.
        self._final_trees: dict[PublicKey, list[FinalTree]] = {
            key.public_key: entry["final_trees"]
            for entry, key in zip(self.document["keys"], self.keys.values(), strict=True)
            if "final_trees" in entry
        }

    def entry(self, key_id: str) -> Json:
        """As the document has it, or empty."""
        entries: list[Json] = self.document["keys"]
        return next((entry for entry in entries if entry["kid"] == key_id), {})

    def is_revoked(self, key: TrustedKey) -> bool:
        return key.public_key in self._revoked

    def get_final_trees(self, key_id: str) -> list[FinalTree]:
        """Return the trees at which the public key of `key_id` was retired, under any id, or an empty list."""
        return self._final_trees.get(self.keys[key_id].public_key, [])

    def objection(
        self,
        key_id: str,
        purpose: Purpose,
        at: int | None,
        issuer: str | None = None,
        action: str | None = None,
    ) -> str | None:
        """Why this key does not vouch for this, or None if it does. A None argument is not asked about."""
        key = self.keys.get(key_id)
        if key is None:
            return "is not in the trust file"
        if self._revoked and self.is_revoked(key):
            return "is revoked"
        if purpose not in key.purposes:
            return f"is not trusted for the purpose '{purpose}'"
        if issuer is not None and issuer != key.issuer:
            return "is trusted for another issuer"
        if action is not None and key.actions is not None and action not in key.actions:
            return "is not trusted for this action"
        if at is not None and key.not_before is not None and at < key.not_before:
            return "was not yet valid at the signed time"
        if at is not None and key.not_after is not None and at > key.not_after:
            return "was retired before the signed time"
        return None


def key_entry(signer: Signer, issuer: str, purposes: Iterable[Purpose]) -> KeyEntry:
    """The public half of a signer, as a trust file lists it."""
    return {
        "kid": signer.key_id,
        "alg": signer.public_key.algorithm,
        "public_key_b64url": to_base64url(signer.public_key.raw),
        "issuer": issuer,
        "purposes": list(purposes),
    }


def _trusted(entry: KeyEntry, position: int) -> TrustedKey:
    try:
        public_key = PublicKey(entry["alg"], from_base64url(entry["public_key_b64url"].rstrip("=")))
    except ValueError:
        place = json_path(("keys", position, "public_key_b64url"))
        raise Invalid(Finding("key", f"is not an {entry['alg']} public key in base64url", place)) from None
    return TrustedKey(
        key_id=entry["kid"],
        public_key=public_key,
        issuer=entry.get("issuer"),
        purposes=frozenset(entry.get("purposes", ["bundle"])),
        actions=frozenset(entry["actions"]) if "actions" in entry else None,
        not_before=instants.parse(entry["not_before"]) if "not_before" in entry else None,
        not_after=instants.parse(entry["not_after"]) if "not_after" in entry else None,
        revoked=entry.get("revoked", False),
        self_attested=entry.get("self_attested", False),
    )
