"""Settings from the environment. Each is TALLYSTICK_NAME, or the file that TALLYSTICK_NAME_FILE names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tallystick.contract import limits
from tallystick.contract.findings import TallystickError

_READ_ONLY_PLATFORMS = {"KUBERNETES_SERVICE_HOST": "Kubernetes", "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda"}
_EPHEMERAL = _READ_ONLY_PLATFORMS | {
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "CLOUD_RUN_WORKER_POOL": "Cloud Run",
    "ECS_CONTAINER_METADATA_URI": "Amazon ECS",
    "ECS_CONTAINER_METADATA_URI_V4": "Amazon ECS",
    "DYNO": "Heroku",
}


class MissingExtra(TallystickError, ImportError):
    pass


def setting(name: str) -> str | None:
    variable = f"TALLYSTICK_{name}"
    value, file = os.environ.get(variable, "").strip(), os.environ.get(f"{variable}_FILE")
    if not file:
        return value or None
    if value:
        raise TallystickError(f"${variable} and ${variable}_FILE are both set; unset one")
    try:
        value = read_text(file).strip()
    except TallystickError as error:
        raise TallystickError(f"${variable}_FILE: {error}") from None
    if not value:
        raise TallystickError(f"${variable}_FILE: {file}: is empty")
    return value


def read_text(path: str | os.PathLike[str]) -> str:
    """A file of settings, however its lines end."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(limits.SETTINGS_BYTES + 1)
    except OSError as error:
        raise TallystickError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TallystickError(f"{path}: is not UTF-8 text") from None
    if len(text.encode()) > limits.SETTINGS_BYTES:
        raise TallystickError(f"{path}: is larger than {limits.in_words(limits.SETTINGS_BYTES)}")
    return text


def ephemeral_platform() -> str | None:
    """Where this process runs, if that is somewhere whose disk goes when it does."""
    return next((name for variable, name in _EPHEMERAL.items() if os.environ.get(variable)), None)


def is_read_only_platform() -> bool:
    """Return whether the platform commonly mounts $HOME read-only."""
    return ephemeral_platform() in _READ_ONLY_PLATFORMS.values()


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of what an extra installs."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs the extra `{extra}`: install tallystick[{extra}] ({error})") from None


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    with needing(extra, purpose):
        for module in modules:
            import_module(module)
