"""Changes to the keys that a log signs with and trusts.

A rotation changes the home's secrets and the log's trust, which cannot be one write. It goes in this order, under
the write lock, and after each step the keys in use are trusted and the checkpoint opens:

1. The secrets note the next key, which nothing signs with yet.
2. The log trusts it, and a next log key signs the checkpoint.
3. The secrets put it to use, and forget the old key's private half.
4. The log retires or revokes the old key. The time, and a log key's final tree, are taken only now, when no
   process can pick that key up.
5. The secrets note that, and that the rotation is over.
"""

import secrets as entropy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import replace

from tallystick.contract import instants
from tallystick.contract.findings import Json, NoMatch, TallystickError
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.trust import Purpose, Trust
from tallystick.home import SELF_ATTESTED, Home, Rotatable, Rotation, Secrets
from tallystick.log.anchor import sign_again
from tallystick.log.retirement import add_final_trees
from tallystick.log.settings import TRUSTS, with_entries, with_own_keys, with_withdrawals
from tallystick.log.store import Run, Store


class Keyring(NamedTuple):
    """A home, while its writer holds the lock."""

    home: Home
    amend: Callable[[list[Json]], tuple[Trust, Checkpoint]]
    """Logs the trust with these entries and the home's own, unless that is no change. Gives it and the checkpoint."""
    keep: Callable[[Secrets], None]
    """In the home, and on the server if the log has one."""


Standing = Literal["in use", "next", "replaced", "trusted", "retired", "revoked"]


@dataclass(frozen=True)
class Listed:
    key_id: str
    fingerprint: str
    issuer: str | None
    purposes: list[str]
    standing: Standing
    """The first three are the home's own. One that is `replaced` is still trusted."""
    not_after: str | None


@dataclass(frozen=True)
class Rotated:
    what: Rotatable
    old: list[str]
    new: list[str]
    resumed: bool
    """It finished a rotation that had been interrupted, and began none."""


def listed(trust: Trust, secrets: Secrets) -> list[Listed]:
    own: dict[str, Standing] = {entry["kid"]: "next" for entry in secrets.public_keys()}
    own |= {entry["kid"]: "replaced" for entry in secrets.former_keys}
    own |= {signer.key_id: "in use" for signer in secrets.signers.values()}
    found, now = [], time.time_ns()
    for entry, key in zip(trust.document["keys"], trust.keys.values(), strict=True):
        is_retired = key.not_after is not None and key.not_after <= now
        standing = "revoked" if trust.is_revoked(key) else "retired" if is_retired else own.get(key.key_id, "trusted")
        described = key.key_id, key.public_key.fingerprint, key.issuer, sorted(key.purposes)
        found.append(Listed(*described, standing, entry.get("not_after")))
    return found


def rotate(ring: Keyring, what: Rotatable, *, revoke: bool) -> Rotated:
    if what not in get_args(Rotatable):
        raise TallystickError(f"what can be rotated is: {', '.join(get_args(Rotatable))}")
    trust, _ = ring.amend([])  # A log that cannot be written to is found out before its secrets are touched.
    if interrupted := ring.home.secrets.rotation:
        finished = _carry_out(ring, trust, interrupted, resumed=True)
        if (interrupted.what, interrupted.revoke) == (what, revoke):
            return finished
        trust, _ = ring.amend([])
    rotation = Rotation(what, entropy.token_bytes(32), revoke)
    ring.keep(replace(ring.home.secrets, rotation=rotation))
    return _carry_out(ring, trust, rotation, resumed=False)


def _carry_out(ring: Keyring, trust: Trust, rotation: Rotation, *, resumed: bool) -> Rotated:
    """Steps 2 to 5, each of which can be taken again."""
    after = ring.home.secrets.rotated()
    old = [entry["kid"] for entry in after.former_keys[-len(rotation.roles) :]]
    # A limit that was put on the old key is not lifted by replacing it.
    limits = [{name: v for name, v in trust.entry(kid).items() if name in ("actions", "purposes")} for kid in old]
    new: list[Json] = [dict(after.public_key(role)) for role in rotation.roles]
    trust, checkpoint = ring.amend(
        [entry | limit if entry.get("self_attested") else entry for entry, limit in zip(new, limits, strict=True)]
    )
    sign_again(ring.home, after, checkpoint)
    ring.keep(after)

    if rotation.revoke and rotation.what == "secret":  # Whoever has one version of the secret has every earlier one.
        old = [entry["kid"] for entry in after.former_keys if entry.get("self_attested")]
    # Agents elsewhere sign with the self-attested keys until they are given the new secret, so those stay trusted.
    if rotation.revoke or rotation.what != "secret":
        trust, _ = ring.amend([_withdrawn(trust.entry(kid), revoke=rotation.revoke) for kid in old])
    ring.keep(replace(_with_withdrawals_of(trust, after), rotation=None))
    return Rotated(rotation.what, old, [entry["kid"] for entry in new], resumed)


def withdraw(ring: Keyring, key_id: str, *, revoke: bool) -> None:
    trust, _ = ring.amend([])
    if key_id not in trust.keys:
        raise NoMatch("the log trusts no key with that id; `tallystick keys list` has them")
    public_key, secrets = trust.keys[key_id].public_key, ring.home.secrets
    for role, signer in (*secrets.signers.items(), *secrets.rotated().signers.items()):
        if signer.public_key == public_key:
            raise TallystickError(f"the home signs with that key; {_how_to_replace(role, revoke=revoke)}")
    aliases = [kid for kid, key in trust.keys.items() if key.public_key == public_key]
    trust, _ = ring.amend([_withdrawn(trust.entry(kid), revoke=revoke) for kid in aliases])
    keep_withdrawals(ring, trust)


def next_trust(store: Store, secrets: Secrets, given: Json, *, adding: bool) -> Json:
    """What is logged for a trust file: its keys and the home's, with every withdrawal that there has been."""
    earlier = [
        (entry.record()["document"], entry.received_ms * instants.MILLISECOND)
        for _, entry in store.entries(Run.stream(TRUSTS))
    ]
    if adding and earlier:
        in_force = earlier[-1][0]
        given = with_entries(in_force, given["keys"]) if given["keys"] else in_force
    remembered = {"keys": secrets.former_keys}, time.time_ns()
    document = with_withdrawals(with_own_keys(given, secrets.public_keys()), [*earlier, remembered])
    return add_final_trees(store, secrets, document)


def require_usable(document: Json, secrets: Secrets) -> None:
    """A log whose own keys are not trusted, now and from now on, would sign what nobody can verify."""
    trust, now = Trust(document), time.time_ns()
    roles: tuple[Purpose, ...] = ("log", "bundle")
    for role in roles:
        for key_id in (secrets.signers[role].key_id, secrets.rotated().signers[role].key_id):
            objection = trust.objection(key_id, role, now, secrets.origin if role == "log" else None)
            if objection or trust.keys[key_id].not_after is not None or trust.get_final_trees(key_id):
                hint = _how_to_replace(role, revoke=objection == "is revoked")
                raise TallystickError(f"under that trust, the home's own {role} key {objection or 'expires'}; {hint}")


def keep_withdrawals(ring: Keyring, trust: Trust) -> None:
    """The secrets are what `audit` believes when it is given no trust file. The caller holds the write lock."""
    if (noted := _with_withdrawals_of(trust, ring.home.secrets)) != ring.home.secrets:
        ring.keep(noted)


def _with_withdrawals_of(trust: Trust, secrets: Secrets) -> Secrets:
    former: Any = with_withdrawals({"keys": secrets.former_keys}, [(trust.document, time.time_ns())])["keys"]
    return replace(secrets, former_keys=former)


def _withdrawn(entry: Json, *, revoke: bool) -> Json:
    if revoke:
        return entry | {"revoked": True}
    now = instants.to_text(time.time_ns())
    return entry | {"not_after": min(entry.get("not_after", now), now, key=instants.parse)}


def _how_to_replace(role: Purpose, *, revoke: bool) -> str:
    return f"`tallystick keys rotate {'secret' if role in SELF_ATTESTED else role}{' --revoke' * revoke}` replaces it"
