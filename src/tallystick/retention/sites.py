"""Where a restored log goes: into a home's own files, or onto its server. Nobody else may have it open meanwhile."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.crypto.checkpoint import Checkpoint, sign_checkpoint
from tallystick.evidence.retention import Order
from tallystick.home import Home, make_folder, replace, sync
from tallystick.log import claim_locations, sharing
from tallystick.log.anchor import own_trust, read_checkpoint
from tallystick.log.backup import claimed
from tallystick.log.database import Database, copy_tables, open_database, place_of
from tallystick.log.key_files import read_key_file
from tallystick.log.master_key import require_persistent_home, store_master_keys
from tallystick.log.migrations import TABLES
from tallystick.log.request_keys import derive_legacy_key
from tallystick.log.server import Server
from tallystick.log.sqlite import leave_wal_mode, remove
from tallystick.log.store import snapshot
from tallystick.log.tree import Tree
from tallystick.retention import journal
from tallystick.retention.journal import Listed

_FIRST_LEAVES = 2  # The charter and the trust that `init` logged.


@contextmanager
def vacated(home: Home, backup: Home) -> Iterator["Site"]:
    """The caller holds the home's lock."""
    if isinstance(server := place_of(home), Path):
        leave_wal_mode(home.database)
        yield Site(home)
        return
    from tallystick.log.postgres.database import Postgres

    with closing(Postgres(server, "create")) as database:
        database.require_alone()
        with database.transaction():
            if altered := database.altered():
                raise TallystickError(f"{server}: its {altered[0]} was altered; restore into an empty database")
            _adopt_master_key(home, backup, database)
            if sharing.has_log(database):
                with suppress(Damaged):
                    sharing.take_up(home, database, backup.secrets.shared)
        claim_locations.on_a_server(server.for_claims).prepare()
        yield _OnAServer(home, server, database)


def _adopt_master_key(home: Home, backup: Home, database: Database) -> None:
    """Give a home that lacks the server's master key the backup's. Raise now if the swap would lack one."""
    for holder in (home, backup):
        with suppress(TallystickError):
            if key := sharing.find_master_key(holder, database):
                if holder is backup:
                    store_master_keys(home, [key, *read_key_file(home.master_key_file)])
                return
    sharing.find_master_key(home, database)  # It raises if the server's keys are under a key that neither has.
    require_persistent_home(home)


class Site:
    """While the two logs change places the home has a checkpoint that both extend, so a crash leaves one whole."""

    may_have_gone_back = False
    """Whether its claims, and so their openings, can have been put back with the log."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self._replaced = home.checkpoint.with_name("checkpoint-before-restore")

    @property
    def has_claims(self) -> bool:
        return self.home.claims.exists()

    def takes_the_keys_of(self, backup: Home) -> bool:
        """Otherwise the home keeps its own, which may have been rotated since."""
        return not self.home.secrets_file.exists()

    def take_over(self, staged: Home) -> None:
        """The last chance to refuse, before anything here is changed."""

    def erasures(self) -> Listed:
        return journal.read(self.home.erasures) if self.home.erasures.exists() else Listed([], [])

    def last_checkpoint(self, staged: Home) -> Checkpoint | None:
        return max(self._checkpoints(staged), key=lambda each: (each.epoch, each.size), default=None)

    def _checkpoints(self, staged: Home) -> Iterator[Checkpoint]:
        for file in (self.home.checkpoint, self._replaced):
            with suppress(TallystickError):
                yield read_checkpoint(file, own_trust(staged))

    def swap(self, staged: Home, orders: Sequence[Order]) -> None:
        home = self.home
        with snapshot(staged) as store:
            root, secrets = Tree(store.database, _FIRST_LEAVES).frontier().root, staged.secrets
        leave_wal_mode(staged.database)
        if staged.claims.exists():
            leave_wal_mode(staged.claims)
            make_folder(home.effects)
            _move(staged.claims, home.claims)
        home.keep_secrets(secrets)  # The home's own, if it had any, with the backup's data keys.
        if last := self.last_checkpoint(staged):
            replace(self._replaced, last.note.encode())
        leave_wal_mode(home.database)
        common = sign_checkpoint(secrets.origin, _FIRST_LEAVES, root, secrets.signers["log"])
        replace(home.checkpoint, common.note.encode())
        _move(staged.database, home.database)
        replace(home.checkpoint, staged.checkpoint.read_bytes())
        self._replaced.unlink(missing_ok=True)


def _move(database: Path, place: Path) -> None:
    remove(place, only_beside=True)  # Of a database that was too damaged to let go of them.
    sync(database)
    database.replace(place)
    sync(place.parent)


class _OnAServer(Site):
    """The swap is one transaction. Every home then takes up its checkpoint, which is of a later epoch than its own."""

    may_have_gone_back = True

    def __init__(self, home: Home, server: Server, database: Database) -> None:
        super().__init__(home)
        self._server, self._database = server, database

    @property
    def has_claims(self) -> bool:
        return bool(claimed(self.home))

    def takes_the_keys_of(self, backup: Home) -> bool:
        """Also if the server has gone back to before the backup, and this home knows no better."""
        if super().takes_the_keys_of(backup):
            return True
        own, theirs = self.home.stored_secrets(), backup.secrets
        return theirs.descends_from(own) and not own.descends_from(theirs)

    def take_over(self, staged: Home) -> None:
        claim_locations.adopt(self._server, None, derive_legacy_key(staged.secrets.pseudonyms))

    def erasures(self) -> Listed:
        with self._database.transaction():
            shared = journal.parse(sharing.shared_erasures(self._database).decode().splitlines(True), self._server)
        own = super().erasures()
        return Listed(shared.orders + own.orders, shared.damaged + own.damaged)

    def _checkpoints(self, staged: Home) -> Iterator[Checkpoint]:
        yield from super()._checkpoints(staged)
        with suppress(Damaged), self._database.transaction():
            yield sharing.shared_checkpoint(self._database, own_trust(staged))

    def swap(self, staged: Home, orders: Sequence[Order]) -> None:
        database, checkpoint = self._database, read_checkpoint(staged.checkpoint, own_trust(staged))
        if staged.claims.exists():
            with claim_locations.existing(staged.effects, "ro") as claims:
                claim_locations.copy_claims(claims, claim_locations.on_a_server(self._server.for_claims))
        with closing(open_database(staged.database)) as source, source.transaction(), database.transaction(write=True):
            database.execute(f"TRUNCATE {', '.join(TABLES)}, erasures, sessions")
            copy_tables(source, database)
            sharing.share_keys(self.home, database, staged.secrets, checkpoint)
            sharing.share_erasures(database, journal.lines_of(orders))
        replace(self.home.checkpoint, checkpoint.note.encode())
        (self.home.effects / claim_locations.STORE_FILE).unlink(missing_ok=True)  # It may be a new server.
        with database.transaction():
            sharing.take_up(self.home, database, staged.secrets.shared)
