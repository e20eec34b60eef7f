"""What an operation's raw identifiers determine: its idempotency keys, and which other operations it resembles.

The output of `fold_identifier` is part of the idempotency key, so it must never change.
"""

import unicodedata
from contextlib import suppress
from hashlib import sha256
from typing import Literal

import msgspec

from tallystick.crypto.canonical import canonical
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.service.messages import Ask

ClaimKeyScheme = Literal["keyed", "portable", "portable_exact"]
"""A `KeyScheme`, where `portable_exact` is `portable` for an action with `exact_keys`."""

_DASH_SYMBOLS = "\u2043\u2053\u2212"  # Hyphen bullet, swung dash and minus sign are not in the category Pd.


def fold_identifier(identifier: str) -> str:
    """Remove differences of case, Unicode form, kind of dash, invisible characters and surrounding white space."""
    if identifier.startswith('["'):
        with suppress(msgspec.DecodeError):  # A tuple id is the JSON array of its parts.
            return canonical(list(map(fold_identifier, msgspec.json.decode(identifier, type=list[str])))).decode()
    if identifier.isascii():
        return identifier.lower().strip()
    visible = "".join(character for character in identifier if unicodedata.category(character) != "Cf")
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    return "".join("-" if _is_dash(character) else character for character in folded).strip()


def _is_dash(character: str) -> bool:
    return unicodedata.category(character) == "Pd" or character in _DASH_SYMBOLS


class Identity(msgspec.Struct, frozen=True):
    """Digests of an operation's key and resource, each with its tenant, as given and after `fold_identifier`."""

    exact_key: str = ""
    folded_key: str = ""
    exact_resource: str = ""
    folded_resource: str = ""


def derive_identity(ask: Ask, names: Pseudonyms, *, is_in_target: bool) -> Identity:
    """Digests in the target's own database are not keyed, so that agents with different secrets can compare them.

    That database holds the raw values anyway. All other digests are under the operation key, which never rotates.
    """
    hash_key = b"" if is_in_target else names.derived_key("identity")
    tenant, key, resource = map(fold_identifier, (ask.tenant, ask.key, ask.resource))
    parts = [ask.tenant, ask.action, ask.key], [tenant, ask.action, key], [ask.tenant, ask.resource], [tenant, resource]
    return Identity(*(sha256(hash_key + canonical(each)).hexdigest()[:32] for each in parts))


def derive_idempotency_key(ask: Ask, operation_id: str, scheme: ClaimKeyScheme, generation: int) -> str:
    """A new generation begins only when the previous one's key was declined or voided."""
    if scheme == "keyed":
        return derive_keyed_idempotency_key(operation_id, generation)
    identifiers = [ask.tenant, ask.key] if scheme == "portable_exact" else map(fold_identifier, (ask.tenant, ask.key))
    return f"tallystick-{sha256(canonical([scheme, ask.action, *identifiers])).hexdigest()[:40]}-{generation}"


def derive_keyed_idempotency_key(operation_id: str, generation: int) -> str:
    return f"tallystick-{operation_id[7:47]}-{generation}"
