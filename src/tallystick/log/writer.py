"""The one way in which a log is changed.

Invariants: a call returns only once its records are durable; nothing is added to a log that does not
extend the checkpoint outside it; that checkpoint covers only durable leaves, and is at most a second behind.
The locks, the home's and then the server's, are held across a commit and its checkpoint, so that no checkpoint goes
backwards. Only taking them opens a connection, so one that is lost while they are held is never quietly replaced.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from typing import TypeVar

from msgspec.structs import replace

from tallystick.contract import catalog, instants
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Damaged, Json, TallystickError, Unavailable
from tallystick.crypto.canonical import canonical
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.keys import Signer
from tallystick.crypto.merkle import Frontier
from tallystick.crypto.trust import Trust
from tallystick.home import Home, Secrets
from tallystick.log import sharing
from tallystick.log.anchor import own_trust, read_anchor
from tallystick.log.anchoring import Anchors
from tallystick.log.appender import Appender
from tallystick.log.connections import busy, close_in_workers, look_after
from tallystick.log.database import Database, open_database, place_of
from tallystick.log.dictionary import train_base
from tallystick.log.epochs import read_origin
from tallystick.log.group import Group
from tallystick.log.keyring import Keyring, keep_withdrawals, next_trust, require_usable
from tallystick.log.locks import FileLock
from tallystick.log.master_key import generate_master_key, store_master_keys
from tallystick.log.prepare import Batch, Intake, intake_of
from tallystick.log.settings import CHARTERS, TRUSTS, Settings, require_same_types
from tallystick.log.store import Run, Store

T = TypeVar("T")

_ANCHOR_SECONDS = 0.8  # Syncing the checkpoint at every commit would cost more than the commit.


class Writer:
    """Safe to share between threads, whose batches then share commits. It opens the files when it needs them."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._mutex = threading.Lock()
        self._connection: Database | None = None
        self._lock: FileLock | None = None
        self._appender: Appender | None = None
        self._version: object = None
        self._anchored_at = time.monotonic()
        self._start_afresh()
        look_after(self)

    def _start_afresh(self) -> None:
        self._group = Group(self._commit_all)
        self._intake: Intake | None = None
        self._anchors = Anchors(self._home)
        self._timer: threading.Timer | None = None

    @property
    def intake(self) -> Intake:
        """Under the settings of this writer's last commit. `commit` notices if they have changed since."""
        return self._intake or self._fresh_intake()

    def settings(self) -> Settings:
        return self._fresh_intake().settings

    def _fresh_intake(self) -> Intake:
        with self._exclusive():
            return self._write(self._current_intake)

    def commit(self, prepare: Callable[[Intake], Batch]) -> tuple[Batch, int]:
        """Stores what `prepare` gives, and says how many of its records were new.

        It is called outside the lock, and called again if the charter or trust turn out to have changed.
        It runs in whichever thread is leading, since threads that take turns at the GIL are slower than one.
        """
        while True:
            with busy:
                batch, accepted = self._group.submit(prepare)
            if accepted is not None:
                return batch, accepted

    def configure(self, charter: Charter | None, trust: Trust | None, *, adding: bool = False) -> None:
        """Logs a new charter or trust, where it differs from the one in force. None leaves it as it is."""

        def change(appender: Appender) -> None:
            is_new = not appender.head.size
            if is_new:
                appender.store.dictionary_id(train_base())
            if charter:
                for _, earlier in appender.store.entries(Run.stream(CHARTERS)):
                    require_same_types(charter, earlier.record()["document"])
            if charter or is_new:
                self._change(appender, CHARTERS, catalog.CHARTER_CHANGE, (charter or Charter()).document)
            if trust or is_new:
                document = next_trust(appender.store, self._home.secrets, (trust or Trust()).document, adding=adding)
                require_usable(document, self._home.secrets)
                self._change(appender, TRUSTS, catalog.TRUST_CHANGE, document)

        with self._exclusive():
            self._write(change)
            self._intake = None
            self._anchor()
            keep_withdrawals(self._keyring, self._write(lambda appender: appender.store.settings().trust))

    @contextmanager
    def changing_keys(self) -> Iterator[Keyring]:
        """Keeps every other writer out meanwhile."""
        with self._exclusive():
            yield self._keyring

    def rotate_master_key(self) -> None:
        """Encrypt the keys under a new master key, and add a data key that the old master key never protected."""
        home = self._home
        with self._exclusive():
            if not sharing.is_shared(database := self._database):
                raise TallystickError(f"{home.path}: only a log in PostgreSQL has a master key")
            anchor = self._anchor()
            secrets = replace(home.secrets, data_keys=(os.urandom(32), *home.secrets.data_keys))
            key = generate_master_key(home, secrets.origin)  # The home keeps the old key too, until the commit.
            self._write(lambda _: sharing.share_keys(home, database, secrets, anchor, key))
            home.keep_secrets(secrets)
            store_master_keys(home, [key])

    @property
    def _keyring(self) -> Keyring:
        def keep(secrets: Secrets) -> None:
            if sharing.is_shared(database := self._database):
                anchor = read_anchor(self._home, own_trust(self._home))
                self._write(lambda _: sharing.share_keys(self._home, database, secrets, anchor))
            self._home.keep_secrets(secrets)

        def amend(entries: list[Json]) -> tuple[Trust, Checkpoint]:
            def change(appender: Appender) -> Json:
                document = next_trust(appender.store, self._home.secrets, {"keys": entries}, adding=True)
                self._change(appender, TRUSTS, catalog.TRUST_CHANGE, document)
                return document

            document, self._intake = self._write(change), None
            return Trust(document), self._anchor()

        return Keyring(self._home, amend, keep)

    def change(self, work: Callable[[Appender, Intake], T]) -> T:
        """One transaction of the log's own, which is under a checkpoint on return."""
        with self._exclusive():
            result = self._write(lambda appender: work(appender, self._current_intake(appender)))
            self._anchor()
            return result

    def checkpoint(self) -> Checkpoint:
        """Of all that is in the log now."""
        with self._exclusive():
            return self._anchor()

    def fix_moment(self, unread: Store) -> tuple[Checkpoint, Signer, int]:
        """A snapshot's checkpoint, the bundle key and the time, with no record or rotation between them."""
        with self._exclusive():
            unread.size()  # Its first read fixes it.
            return self._anchor(), self._home.secrets.signers["bundle"], time.time_ns()

    def close(self) -> None:
        if busy.depth:  # It is closed at exit.
            return
        with busy, self._mutex:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            try:
                if self._anchors.behind:
                    with self._locked():
                        self._anchor()
            finally:
                self._anchors.behind = None
                self._close_files()

    def before_fork(self) -> None:
        self._mutex.acquire()
        self._close_files()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # The threads that were waiting, or were using the dictionaries, are not here.
            intake_of.cache_clear()
            self._start_afresh()
        self._mutex.release()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._lock:
            if not self._home.path.exists():
                _ = self._home.secrets  # Its error says why a reader's home was never created.
            self._lock = FileLock(self._home.lock)
        with self._lock:
            try:
                if self._connection and self._connection.is_lost:
                    self._disconnect()
                self._connection = self._connection or open_database(place_of(self._home), "write")
                with self._connection.lock():
                    yield
            except (Damaged, Unavailable):
                with suppress(TallystickError):
                    self._anchors.advance_without_the_log()
                raise

    @property
    def _database(self) -> Database:
        assert self._connection
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection, self._appender = self._connection, None, None
        if connection:
            connection.close()

    def _close_files(self) -> None:
        lock, self._lock = self._lock, None
        self._disconnect()
        if lock:
            lock.close()

    def _commit_all(self, preparers: Iterator[Callable[[Intake], Batch]]) -> list[tuple[Batch, int | None]]:
        batches = [prepare(self.intake) for prepare in preparers]

        def add(appender: Appender) -> list[int | None]:
            intake = self._current_intake(appender)
            fit = [batch.settings.bodies == intake.settings.bodies for batch in batches]
            size, counts = appender.head.size, iter(appender.add(list(compress(batches, fit)), intake))
            if appender.head.size == size and sharing.is_shared(self._database):  # A repeat is acknowledged too.
                self._database.settle()
            return [next(counts) if fits else None for fits in fit]

        with self._mutex, self._locked():
            counts = self._write(add)
            self._keep_anchored()
        return list(zip(batches, counts, strict=True))

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with busy, self._mutex, self._locked():
            if sharing.is_shared(self._database):
                self._write(lambda _: self._anchors.take_up(self._database))
            yield

    def _write(self, work: Callable[[Appender], T]) -> T:
        """One transaction. The caller holds both locks."""
        appender, self._appender = self._appender, None  # Put back only if the transaction commits.
        database = self._database
        database.require_in_place()
        with database.transaction(write=True):
            if not appender:
                database.settle()
                appender, self._intake = Appender(database), None
                self._anchors.require_extended(database, appender.head)
            elif database.version() != self._version and appender.catch_up():
                self._intake = None
            result = work(appender)
        self._appender, self._version = appender, database.version()
        return result

    def _current_intake(self, appender: Appender) -> Intake:
        self._intake = self._intake or self._intake_under(appender.store.settings(), appender)
        return self._intake

    def _intake_under(self, settings: Settings, appender: Appender) -> Intake:
        return intake_of(settings, self._home.secrets.fingerprint_key, appender.store.dictionaries.base)

    def _change(self, appender: Appender, stream: int, kind: str, document: Json) -> None:
        latest = appender.store.latest(stream)
        previous: Json = latest[1].record() if latest else {"revision": 0, "document": None}
        if canonical(previous["document"]) != canonical(document):
            body = {"revision": previous["revision"] + 1, "document": document}
            intake, now_ms = (
                self._intake_under(Settings(b"{}", b"{}"), appender),
                time.time_ns() // instants.MILLISECOND,
            )
            appender.add_own(stream, intake.own_entry(kind, body, {}, canonical(body), now_ms))

    def _anchor(self) -> Checkpoint:
        def look(appender: Appender) -> tuple[Frontier, list[Checkpoint], str]:
            held = self._anchors.require_extended(self._database, appender.head)
            return appender.head, held, read_origin(appender.store, self._home.secrets.origin)

        head, (own, *shared), origin = self._write(look)
        anchor, self._anchored_at = self._anchors.advance(own, head, origin), time.monotonic()
        if shared and shared != [anchor]:
            self._write(lambda _: sharing.share_checkpoint(self._database, anchor))
        return anchor

    def _keep_anchored(self) -> None:
        assert self._appender
        self._anchors.behind = Frontier(self._appender.head.size, self._appender.head.peaks)
        left = self._anchored_at + _ANCHOR_SECONDS - time.monotonic()
        if left <= 0:
            self._anchor()
        elif not self._timer:
            close_in_workers()
            self._timer = threading.Timer(left, self._anchor_when_idle)
            self._timer.daemon = True
            try:
                self._timer.start()
            except RuntimeError:  # The interpreter is shutting down.
                self._timer = None
                self._anchor()

    def _anchor_when_idle(self) -> None:
        # There is no caller to tell of a failure. The next commit, or `close`, tries again and raises it.
        with suppress(TallystickError), busy, self._mutex:
            self._timer = None
            if self._anchors.behind:
                with self._locked():
                    self._anchor()
