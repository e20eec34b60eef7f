"""Puts a backup in the place of a home's log.

The new log is made beside the old, with its epoch and with every erasure since the backup repeated, and only then takes
its place.
"""

import shutil
import time
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from msgspec import structs

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.evidence.retention import Order
from tallystick.files import PathLike, Progress
from tallystick.home import Home, explained, make_folder, replace
from tallystick.log import epochs
from tallystick.log.anchor import own_trust, read_anchor, sign_again
from tallystick.log.api import Log
from tallystick.log.backup import claimed, copy_claims, copy_log
from tallystick.log.database import place_of
from tallystick.log.locks import locked
from tallystick.log.openings import claims_of
from tallystick.log.request_keys import copy_request_keys
from tallystick.log.store import snapshot
from tallystick.retention import journal
from tallystick.retention.eraser import Eraser
from tallystick.retention.journal import Listed
from tallystick.retention.repeating import Repeater
from tallystick.retention.report import Report
from tallystick.retention.salvage import Salvage
from tallystick.retention.sites import Site, vacated


@dataclass(frozen=True)
class Restored:
    epoch: int
    size: int
    """The backup's."""
    loss: str
    repeated: Report
    """The erasures that had been made since the backup."""
    doubts: list[str]
    """What may be older than it should be."""


def restore(
    backup: PathLike,
    home: PathLike | None = None,
    *,
    force: bool = False,
    erasures: PathLike | None = None,
    progress: Progress | None = None,
) -> Restored:
    """Unless `force`, it will not lose records that can still be read. `erasures` is that file of a lost home."""
    source, target = Home(backup, is_a_copy=True), Home(home)
    if not all(file.is_file() for file in (source.database, source.secrets_file, source.checkpoint)):
        raise TallystickError(f"{source.path}: is not a backup, or is one that was not finished")
    if source.path.resolve() == target.path.resolve():
        raise TallystickError("the backup and the home are the same folder")
    _ = source.secrets  # If they are not those of the environment, the error names the backup.
    given = journal.read(Path(erasures)) if erasures else Listed([], [])
    if given.damaged:
        raise TallystickError(f"{given.damaged[0]}: is not an erasure; give the file `erasures` as the home had it")
    make_folder(target.path, inherit_owner=target.is_default)
    with locked(target.lock), explained(target.path), vacated(target, source) as site:
        if unfit := _why_not(site, source):
            raise TallystickError(unfit)
        staged = Home(target.staging, is_a_copy=True)
        try:
            checkpoint = _stage(source, site, staged, progress)
            own, backups = site.erasures(), Site(source).erasures()
            orders = list(dict.fromkeys([*backups.orders, *own.orders, *given.orders]))
            new = list(filterfalse(set(own.orders).__contains__, orders))
            salvage = Salvage.of(target, staged, orders)
            if salvage and (lost := salvage.lost.records) and not force:
                raise TallystickError(
                    f"the log in {place_of(target)} has {lost:,} records that the backup lacks; --force restores it "
                    "and loses them"
                )
            site.take_over(staged)
            restored = _carry_forward(site, staged, checkpoint, salvage, orders, new)
            for line in own.damaged:
                restored.repeated.keep(line, "it cannot be read, so what it erased may be back")
            if not (given.orders or salvage or own.orders):
                restored.doubts.append(
                    "No list of erasures was at hand. Make again any that was requested since the backup."
                )
            journal.note(target.erasures, new)
            copy_request_keys(source.effects, target.effects)
            if is_legacy := any(
                each.secrets_file.exists() and each.secrets.needs_reencryption for each in (source, target)
            ):
                staged.keep_secrets(structs.replace(staged.secrets, has_legacy_ciphertext=True))
            site.swap(staged, orders)
        finally:
            shutil.rmtree(staged.path, ignore_errors=True)
    if is_legacy:
        Log(target).close()  # Opening it re-encrypts the claims and the salvaged tokens.
    return restored


def _stage(source: Home, site: Site, staged: Home, progress: Progress | None) -> Checkpoint:
    target = site.home
    shutil.rmtree(staged.path, ignore_errors=True)
    make_folder(staged.path)
    for file in (source.secrets_file, source.checkpoint):
        replace(staged.path / file.name, file.read_bytes())
    with snapshot(source) as store:
        copy_log(store.database, staged)
    with Log(staged) as log:
        if found := log.audit(progress=progress).findings:
            raise Damaged(f"{source.path}: the backup does not pass an audit: {found[0]}")
    checkpoint = read_anchor(staged, own_trust(staged))
    if target.secrets_file.exists():
        secrets = staged.secrets if site.takes_the_keys_of(source) else target.secrets
        data_keys = tuple(dict.fromkeys((*secrets.data_keys, *staged.secrets.data_keys, *target.secrets.data_keys)))
        staged.keep_secrets(structs.replace(secrets, data_keys=data_keys))
        sign_again(staged, staged.secrets, checkpoint)
    if not site.has_claims:  # Claims that are there are never put back.
        copy_claims(source, staged)
        staged.keep_secrets(structs.replace(staged.secrets, has_legacy_ciphertext=source.secrets.needs_reencryption))
    return checkpoint


def _why_not(site: Site, backup: Home) -> str | None:
    """A home keeps its keys and its claims, so it must have all of the backup's."""
    if not (home := site.home).secrets_file.exists():
        return None
    ours, theirs = ({key["kid"] for key in each.secrets.public_keys()} for each in (home, backup))
    if home.secrets.origin != backup.secrets.origin:
        unfit = "has another log than the backup's"
    elif theirs - ours and not site.takes_the_keys_of(backup):
        unfit = "lacks a key that the backup has"
    elif site.has_claims and claimed(backup) - claimed(home):
        unfit = "lacks claims that the backup has, so a retry could commit again"
    else:
        return None
    return f"{home.path}: {unfit}; restore into a new home"


def _carry_forward(
    site: Site, staged: Home, backup: Checkpoint, salvage: Salvage | None, orders: list[Order], new: list[Order]
) -> Restored:
    """`new` are the orders that the home had not heard of."""
    last, lost, doubts = site.last_checkpoint(staged), salvage.lost if salvage else None, []
    with Log(staged) as log:
        writer = log._writer
        epoch = writer.change(
            lambda appender, intake: epochs.begin(appender, intake, backup, last, lost, time.time_ns())
        )
        writer.configure(None, (salvage and salvage.trust) or log.trust)  # With the keys that the secrets have gained.
        has_claims, claims = site.has_claims, claims_of(site.home)
        eraser = Eraser(log, dry_run=False, openings=[claims] if claims and has_claims else [])
        repeater = Repeater(eraser)
        if salvage:
            writer.change(salvage.before_erasing)
            repeater.repeat(order for order in orders if order not in salvage.undone)
            for charter in salvage.charters:
                writer.configure(charter, None)
                repeater.repeat()
            writer.change(salvage.after_erasing)
            repeater.repeat(order for order in orders if order in salvage.undone)
            if salvage.overrules:
                doubts.append("The home and the backup had each changed the charter or trust. The home's stands.")
        else:
            repeater.repeat(orders)
            doubts.append("The charter, trust, holds and tokens are the backup's. Make again any change since.")
        for order in repeater.waiting:
            eraser.report.keep(f"run {order.run_id}", f"the charter does not allow its erasure ({order.reason})")
        erased = repeater.erased & {
            order.run_id for order in (new if has_claims and not site.may_have_gone_back else orders)
        }
        with eraser.shelves() as shelves:
            for shelf in shelves:
                for kept in shelf.iter_all_rows() if erased else ():
                    if kept.terms["run_id"] in erased and not kept.is_in_doubt:
                        shelf.delete(kept)
            if not has_claims and claimed(staged):
                doubts.append(
                    "The claims are the backup's, so a retry of a later in-process effect would commit again unless "
                    "its `observe` shows it."
                )
        return Restored(epoch["epoch"], backup.size, epoch["loss"], eraser.finish(), doubts)
