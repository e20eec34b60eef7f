"""The encrypted form in which a PostgreSQL server stores a log's `Secrets`.

Release 0.1.0 stored a JSON array: one ciphertext for each version of the agents' secret. That legacy form is read for
the upgrade only, and is never written.
"""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.crypto.encryption import Cipher
from tallystick.crypto.secret import Secret
from tallystick.home import Home, Secrets, secret_in_environment
from tallystick.log import master_key

_PURPOSE = "log keys"


class _Envelope(msgspec.Struct):
    format: int
    ciphertext: bytes
    digest: bytes
    """Of the plaintext. It tells a home that has no master key whether its own copy of the keys is current."""


def encrypt_secrets(secrets: Secrets, key: bytes) -> bytes:
    plaintext = secrets.to_bytes()
    return msgspec.json.encode(_Envelope(2, Cipher(_PURPOSE, [key]).encrypt(plaintext), sha256(plaintext).digest()))


def select_master_key(home: Home, stored: bytes | None, server: object) -> bytes | None:
    """Return the held key that decrypts `stored`, or any held key if `stored` is not under a master key."""
    keys = master_key.read_master_keys(home)
    if not isinstance(envelope := _decode_envelope(stored), _Envelope):
        return next(iter(keys), None)
    for key in keys:
        if Cipher(_PURPOSE, [key]).decrypt(envelope.ciphertext):
            return key
    if keys:
        cause = f"neither $TALLYSTICK_MASTER_KEY nor {home.master_key_file} holds the master key of its log"
    else:
        cause = f"its log's keys are encrypted under a master key, and {home.path} has none"
    raise TallystickError(f"{server}: {cause}; {master_key.HINT}")


def decrypt_secrets(
    home: Home, own: Secrets | None, stored: bytes | None, server: object, other_secrets: Iterable[Secret]
) -> Secrets | None:
    """Return the keys in `stored`, or None if this process has neither keys of its `own` nor a master key."""
    master_keys, envelope = master_key.read_master_keys(home), _decode_envelope(stored)
    held_secrets = [each for each in (secret_in_environment(), own and own.shared, *other_secrets) if each]
    if not (master_keys or held_secrets):
        return None
    if envelope is None:
        raise Damaged(f"{server}: holds no log; it was emptied or replaced")
    if isinstance(envelope, list):
        return _decrypt_legacy(home, envelope, server, held_secrets)
    if not master_keys and (not own or sha256(own.to_bytes()).digest() == envelope.digest):
        return own
    key = select_master_key(home, stored, server)
    assert key
    return Secrets.from_bytes(Cipher(_PURPOSE, [key]).decrypt(envelope.ciphertext) or b"", server)


def _decrypt_legacy(home: Home, ciphertexts: list[bytes], server: object, held_secrets: list[Secret]) -> Secrets:
    """Any agent could have written these, so a data key in them is discarded.

    An upgraded home then rejects them as a rollback, because they lack its data key.
    """
    for secret in held_secrets:
        box = SecretBox(secret.pseudonyms.derived_key(f"keys {secret.pseudonym_secret.hex()}"))
        for ciphertext in ciphertexts:
            with suppress(CryptoError):
                found = Secrets.from_bytes(box.decrypt(ciphertext), server)
                if master_key.was_generated_elsewhere(home, found.origin):
                    raise Damaged(f"{server}: has older keys than $TALLYSTICK_MASTER_KEY, so it was rolled back")
                return msgspec.structs.replace(found, data_keys=())
    raise TallystickError(
        f"{server}: its log's keys are in the format of release 0.1.0, under a secret that is neither "
        f"$TALLYSTICK_SECRET nor that of {home.path}. If the log was upgraded before, it was rolled back; otherwise "
        "set $TALLYSTICK_SECRET for the upgrade"
    )


def _decode_envelope(stored: bytes | None) -> _Envelope | list[bytes] | None:
    with suppress(msgspec.DecodeError):
        envelope: _Envelope | list[bytes] = msgspec.json.decode(stored or b"", type=_Envelope | list[bytes])
        return envelope
    return None
