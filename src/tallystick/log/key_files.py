"""Encryption keys as text: one in an environment variable, or one on each line of a file, the newest first."""

from collections.abc import Iterable
from pathlib import Path

from tallystick import environment
from tallystick.contract.findings import TallystickError

_MINIMUM_LENGTH = 16


def read_key_setting(name: str) -> list[bytes]:
    """Return the key in $TALLYSTICK_`name` or its `_FILE` form, if one is set."""
    if not (text := environment.setting(name)):
        return []
    if text == environment.setting("SECRET") or text.startswith("tallystick-secret-"):
        raise TallystickError(f"$TALLYSTICK_{name} must differ from the secret, which every agent holds")
    return _parse_keys(text, f"$TALLYSTICK_{name}")


def read_key_file(path: Path) -> list[bytes]:
    return _parse_keys(environment.read_text(path), path) if path.exists() else []


def format_key_file(keys: Iterable[bytes]) -> bytes:
    return b"".join(key + b"\n" for key in dict.fromkeys(keys))


def _parse_keys(text: str, source: object) -> list[bytes]:
    keys = [line.strip().encode(errors="surrogateescape") for line in text.splitlines() if line.strip()]
    if (length := min(map(len, keys), default=0)) < _MINIMUM_LENGTH:
        raise TallystickError(f"{source}: a key needs at least {_MINIMUM_LENGTH} random characters, and has {length}")
    return keys
