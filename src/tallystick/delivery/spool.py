"""Records that wait on disk for a log. Any process with the same home may deliver them, since a repeat is harmless."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from tallystick.contract.findings import Json, TallystickError, Unavailable
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.home import make_folder, replace

logger = logging.getLogger("tallystick")


def spool_name(names: Pseudonyms) -> str:
    """That of the folder for a collector's records, so that none can go to another log."""
    return names.derived_key("spool").hex()[:16]


class Spool:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._not_ours: set[Path] = set()
        self._emptying = threading.Lock()
        self._delivery_error: Exception | None = None

    def put(self, records: Sequence[Json], *, for_another: bool = False) -> None:
        """Durable on return. What is `for_another` waits for a process with another token."""
        if not self._folder:
            raise TallystickError("there is no spool")
        if records:
            make_folder(self._folder)
            file = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex}.json"
            self._not_ours.update([file] * for_another)
            replace(file, msgspec.json.encode(records))

    def waiting(self) -> list[Path]:
        return sorted(set(self._folder.glob("*.json")) - self._not_ours) if self._folder else []

    def empty(self, deliver: Callable[[list[Json]], object]) -> None:
        """Oldest first. It stops at what `deliver` raises. `Unavailable` is also raised in the threads that wait.

        Otherwise each of those would wait, in turn, for its own timeout of a silent collector.
        """
        earlier_error = self._delivery_error
        with self._emptying:
            if self._delivery_error and self._delivery_error is not earlier_error:
                raise self._delivery_error
            for file in self.waiting():
                try:
                    deliver(msgspec.json.decode(file.read_bytes(), type=list[Json]))
                    file.unlink()
                except FileNotFoundError:
                    pass
                except (OSError, msgspec.DecodeError) as error:
                    self._not_ours.add(file)
                    logger.error("%s cannot be read, and is left where it is (%s)", file, type(error).__name__)
                except Unavailable as error:
                    self._delivery_error = error
                    raise
