"""The keys that encrypt stored requests (openings).

An effect service has its own, in its state directory. In-process actions use their log's data keys, which all homes
of a PostgreSQL log share. An agent whose log is behind a collector has its own, in the home's `effects/`.
"""

import hmac
import secrets
from collections.abc import Iterable
from pathlib import Path

from tallystick.crypto.encryption import Cipher
from tallystick.crypto.keys import PrivateKey, Signer
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.home import SECRETS_FILE, Home, create_once, make_folder, replace
from tallystick.log.key_files import format_key_file, read_key_file, read_key_setting

REQUEST_KEY_FILE = "request.key"


def derive_legacy_key(pseudonyms: Pseudonyms) -> bytes:
    """Return the key under which release 0.1.0 stored openings. Its digest still names a claim store's owner."""
    return pseudonyms.derived_key("openings")


def create_request_cipher(directories: Iterable[Path], pseudonyms: Pseudonyms) -> Cipher:
    """Return a cipher with the environment's key, and the keys of each state directory or home's `effects/`."""
    keys = [*read_key_setting("REQUEST_KEY"), *(key for each in directories for key in read_directory_keys(each))]
    return Cipher("requests", keys, derive_legacy_key(pseudonyms))


def read_directory_keys(directory: Path) -> list[bytes]:
    is_in_a_home = directory.name == "effects" and directory.with_name(SECRETS_FILE).exists()
    data_keys = Home(directory.parent).stored_secrets().data_keys if is_in_a_home else ()
    return [*data_keys, *read_key_file(directory / REQUEST_KEY_FILE)]


def ensure_request_key(directory: Path, signer: Signer | None = None) -> None:
    """Create the key file, unless the environment or `directory` already provides a key.

    The key is derived from `signer` if that is in memory, so that replicas with one signing key create the same file.
    The file does not change when the signing key is rotated.
    """
    if read_key_setting("REQUEST_KEY") or read_directory_keys(directory):
        return
    seed = signer.seed if isinstance(signer, PrivateKey) else secrets.token_bytes(32)
    make_folder(directory)
    key = hmac.digest(seed, b"request key", "sha256").hex().encode()
    create_once(directory / REQUEST_KEY_FILE, format_key_file([key]))


def copy_request_keys(source: Path, target: Path) -> None:
    """Add the keys in the file of the directory `source` to that of `target`."""
    if keys := read_key_file(source / REQUEST_KEY_FILE):
        make_folder(target)
        replace(target / REQUEST_KEY_FILE, format_key_file([*read_key_file(target / REQUEST_KEY_FILE), *keys]))
