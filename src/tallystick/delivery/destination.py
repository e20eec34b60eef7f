"""Where an agent or a service sends its records, and learns the charter and the trust."""

import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tallystick import environment, files
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.secret import KeyScheme, Secret
from tallystick.crypto.trust import Purpose
from tallystick.evidence.effects import History
from tallystick.home import ADDRESS_FILE, Home
from tallystick.log.anchor import is_being_made
from tallystick.log.settings import Settings

if TYPE_CHECKING:
    from tallystick.delivery.local import Local


class Keys(Protocol):
    @property
    def pseudonyms(self) -> Pseudonyms: ...

    @property
    def key_schemes(self) -> tuple[KeyScheme, ...]: ...

    def own_key(self, purpose: Purpose) -> PrivateKey: ...


class Standing(Protocol):
    """As much of a run's verdict as an agent needs."""

    @property
    def run_id(self) -> str: ...

    @property
    def status(self) -> str: ...

    @property
    def tenant(self) -> str | None: ...

    @property
    def model_calls(self) -> int: ...

    @property
    def tool_calls(self) -> int: ...

    @property
    def unresolved(self) -> dict[str, str]: ...

    @property
    def open_mismatches(self) -> dict[str, str]: ...


class Recorded(Protocol):
    @property
    def verdict(self) -> Standing: ...

    @property
    def events(self) -> list[tuple[int, Json]]: ...

    @property
    def receipts(self) -> list[Json]: ...

    @property
    def statements(self) -> list[Json]: ...


class Destination(Protocol):
    @property
    def secrets(self) -> Keys: ...

    @property
    def home(self) -> Path | None:
        """For in-process claims. None keeps them in memory."""

    @property
    def spool(self) -> Path | None:
        """The folder in which records wait for this log and no other. None keeps them in memory."""

    @property
    def is_remote(self) -> bool:
        """A try that fails can then be slow, and others may write to it who share nothing else with this process."""

    @property
    def is_silent(self) -> bool:
        """The last request ran out of time, unlike one that is refused at once."""

    @property
    def only_tenant(self) -> str | None:
        """The one whose records it takes, if it is known to take no other's."""

    def append(self, *records: Any) -> object:
        """Durable on return. Raises `Invalid` and stores none, or another `TallystickError`."""

    def settings(self, *, fresh: bool = True) -> Settings: ...

    def show(self, run: str) -> Recorded: ...

    def history(self, operation: str) -> History: ...

    def runs(self, *, since: datetime | None = None) -> Iterator[Standing]: ...

    def close(self) -> None: ...


def connect(
    home: files.PathLike | None,
    url: str | None = None,
    token: str | None = None,
    secret: str | None = None,
    *,
    create: bool = False,
) -> Destination:
    """The collector at the URL, or at $TALLYSTICK_URL, or else the log in the home. Only the one in use is imported."""
    if not (url := url or environment.setting("URL")):
        if token or secret:
            raise TallystickError("a token or a secret is for a collector, and no url was given")
        from tallystick.delivery.local import Local

        return local(home) if create else Local(home)
    from tallystick.delivery.remote import Remote

    place, token = Home(home), token or environment.setting("TOKEN")
    is_read_only = place.is_default and environment.is_read_only_platform()
    folder = Path(tempfile.gettempdir(), "tallystick") if is_read_only else place.path
    return Remote(url, token, shared_secret(place, secret), files.trust_in_environment(), folder)


def shared_secret(home: Home, given: str | None = None) -> Secret:
    """It is never made here: pseudonyms under another would match nothing, and a retry would pay again."""
    if text := given or environment.setting("SECRET"):
        return Secret.from_text(text.strip())
    if home.secrets_file.exists():
        return home.secrets.shared
    raise TallystickError("this needs $TALLYSTICK_SECRET, which `tallystick keys secret` prints where the log is")


def local(home: files.PathLike | None) -> "Local":
    """The log in a home, which is made if there is none."""
    from tallystick.delivery.local import Local

    place = Home(home)
    platform = environment.ephemeral_platform() if place.is_default else None
    if platform and not environment.setting("DATABASE_URL"):
        raise TallystickError(
            f"on {platform} a log in the default home would vanish with the container; "
            "set TALLYSTICK_URL to a collector, or TALLYSTICK_HOME to a volume that lasts"
        )
    is_there = place.database.exists() or (place.path / ADDRESS_FILE).exists()
    if is_there and place.checkpoint.exists() and not is_being_made(place):
        return Local(home)
    return Local.init(home)
