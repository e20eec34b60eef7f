"""The master key, which encrypts a log's private keys on PostgreSQL. Agents and effect services never hold it."""

import secrets
from hashlib import sha256

from tallystick import environment
from tallystick.contract.findings import TallystickError
from tallystick.home import Home, replace
from tallystick.log.key_files import format_key_file, read_key_file, read_key_setting

HINT = (
    "set $TALLYSTICK_MASTER_KEY to what `tallystick keys master` prints where the log was made or upgraded. If that "
    "key is lost everywhere, run `tallystick keys rotate master --lost` in a home that has the log's other keys"
)


def read_master_keys(home: Home) -> list[bytes]:
    """Return the environment's key, and then the home's. A home has two only during a rotation."""
    return [*read_key_setting("MASTER_KEY"), *read_key_file(home.master_key_file)]


def generate_master_key(home: Home, origin: str) -> bytes:
    """Add a new key for the log named `origin` to the home's file. The caller holds the home's lock."""
    require_persistent_home(home)
    key = _build_prefix(origin) + secrets.token_hex(32).encode()
    store_master_keys(home, [key, *read_key_file(home.master_key_file)])
    return key


def store_master_keys(home: Home, keys: list[bytes]) -> None:
    replace(home.master_key_file, format_key_file(keys))


def require_persistent_home(home: Home) -> None:
    if home.is_default and (platform := environment.ephemeral_platform()):
        raise TallystickError(
            f"on {platform} a generated master key would be lost with the container, and the log's keys with it; "
            "set TALLYSTICK_MASTER_KEY to a random string, or TALLYSTICK_HOME to a persistent volume"
        )


def was_generated_elsewhere(home: Home, origin: str) -> bool:
    """Return whether another home generated the environment's key for `origin`, and so has upgraded that log."""
    foreign_keys = set(read_key_setting("MASTER_KEY")) - set(read_key_file(home.master_key_file))
    return any(key.startswith(_build_prefix(origin)) for key in foreign_keys)


def _build_prefix(origin: str) -> bytes:
    return f"tallystick-master-1.{sha256(origin.encode()).hexdigest()[:16]}.".encode()
