"""The migration mechanism of every store: the log and the claims, each in SQLite and in PostgreSQL.

A store's format is a list of steps, and its version is the number of steps that were applied. A released step never
changes. All pending steps run in one transaction, so a store is always in exactly one format.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tallystick.contract.findings import TallystickError

Migration = str | Callable[[Any], None]
"""SQL statements, or a function that receives the store and fills derived data.

Functions run after all pending SQL, because they read the store with the current code.
"""


class Migratable(Protocol):
    def read_format_version(self) -> int:
        """Return the number of applied steps, or 0 if the store has no tables."""

    def lock_for_migration(self) -> AbstractContextManager[object]:
        """Open a write transaction that excludes every other migration and writer."""

    def run_migration_sql(self, sql: str) -> None: ...

    def write_format_version(self, version: int) -> None: ...


def apply_migrations(store: Migratable, steps: Sequence[Migration], store_name: object) -> bool:
    """Apply the `steps` that `store` lacks, and return whether it lacked any.

    Raises:
        TallystickError: The store has a newer format than `steps` describes.
    """
    if not _find_pending_steps(store, steps, store_name):
        return False
    with store.lock_for_migration():
        # Another process may have migrated the store while this one waited for the lock.
        if pending_steps := _find_pending_steps(store, steps, store_name):
            for step in pending_steps:
                if isinstance(step, str):
                    store.run_migration_sql(step)
            store.write_format_version(len(steps))
            for step in pending_steps:
                if not isinstance(step, str):
                    step(store)
    return True


def _find_pending_steps(store: Migratable, steps: Sequence[Migration], store_name: object) -> Sequence[Migration]:
    if (version := store.read_format_version()) > len(steps):
        raise TallystickError(
            f"{store_name}: is in format {version}, and this Tallystick reads up to {len(steps)}; upgrade it"
        )
    return steps[version:]
