"""A restore starts an epoch. Its checkpoints have an origin of their own, so that none contradicts an earlier one."""

import secrets

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.crypto.canonical import canonical
from tallystick.crypto.checkpoint import Checkpoint, origin_of
from tallystick.log.appender import Appender
from tallystick.log.losses import Lost
from tallystick.log.prepare import Intake
from tallystick.log.settings import EPOCHS
from tallystick.log.store import Run, Store, leaves
from tallystick.log.tree import Tree

_NO_LOSS = "nothing was lost"


def epoch_of(store: Store) -> int:
    latest = store.latest(EPOCHS)
    return int(latest[1].record()["epoch"]) if latest else 1


def may_have_lost_records(store: Store) -> bool:
    return any(entry.record()["loss"] != _NO_LOSS for _, entry in store.entries(Run.stream(EPOCHS)))


def read_origin(store: Store, log_name: str, size: int = 2**62) -> str:
    """Return the origin of the checkpoints over the first `size` leaves of the log named `log_name`."""
    if not (latest := store.latest(EPOCHS, size)):
        return log_name
    record = latest[1].record()
    return origin_of(log_name, int(record["epoch"]), record.get("restore_id"))


def begin(
    appender: Appender, intake: Intake, backup: Checkpoint, last: Checkpoint | None, lost: Lost | None, now: int
) -> Json:
    """`last` is the latest checkpoint that the log is known to have signed, and `lost` what its database says."""
    body = {
        "epoch": max(epoch_of(appender.store), last.epoch if last else 1) + 1,
        "restore_id": _generate_restore_id(),
        "restored": backup.size,
        "loss": _loss(appender.store, backup, last, lost),
        "backup": backup.note,
        "last": last.note if last else None,
    }
    appender.add_own(EPOCHS, intake.own_entry(catalog.EPOCH, body, {}, canonical(body), now // instants.MILLISECOND))
    return body


def _generate_restore_id() -> str:
    """It is random, because the homes that are restored from one backup do not know of one another."""
    return secrets.token_hex(8)


def _loss(store: Store, backup: Checkpoint, last: Checkpoint | None, lost: Lost | None) -> str:
    if not last:
        return "no later checkpoint was at hand, so what was lost is not known"
    start, end = (lost.parted, max(lost.size, last.size)) if lost else (backup.size, last.size)
    if lost and lost.parted == lost.size:  # The log had gone back to before the backup.
        start = max(start, backup.size)
    if end <= start and last.size <= backup.size and Tree(store.database, last.size).frontier().root == last.root:
        return _NO_LOSS
    if end > start and last.origin == backup.origin:
        return f"lost: {leaves(start, end)}"
    return f"lost: all that {last.origin} had, at size {last.size}, and the backup lacks"
