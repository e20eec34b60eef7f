"""A log as its users see it. Each command of the CLI is one of these methods."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tallystick import files
from tallystick.contract import catalog, instants
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Damaged, Json, NoMatch, TallystickError, Unavailable
from tallystick.contract.retention import Period
from tallystick.crypto import merkle
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.keys import Signer
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import Trust
from tallystick.evidence import sli
from tallystick.evidence.bundle import Withhold, sign_bundle
from tallystick.evidence.effects import CompetingIntent, History
from tallystick.evidence.run import RunVerdict
from tallystick.evidence.summary import Summary
from tallystick.home import Home, Rotatable, Secrets
from tallystick.log import homes, ingest, keyring, query, retirement
from tallystick.log.competing_intents import list_competing_intents
from tallystick.log.ingest import Ingested, Rejection
from tallystick.log.key_upgrade import upgrade_encryption
from tallystick.log.parallel import Submit
from tallystick.log.settings import BUNDLES, Settings
from tallystick.log.store import Run, Store, snapshot
from tallystick.log.tenancy import Tenant
from tallystick.log.tree import Tree
from tallystick.log.writer import Writer
from tallystick.otel.requests import Share

if TYPE_CHECKING:  # These are imported where they are used, since most programs only record.
    from tallystick.log.audit import Audit
    from tallystick.log.proving import Disclosable, Proof


class Log:
    """The log in a home: the one given, else $TALLYSTICK_HOME, else ~/.tallystick.

    Its records are in PostgreSQL if $TALLYSTICK_DATABASE_URL is set, or was when the home was made.
    Threads may share one, and any number of processes may each have their own.
    """

    def __init__(self, home: files.PathLike | Home | None = None) -> None:
        self._home = home if isinstance(home, Home) else Home(home)
        self.home = self._home.path
        homes.require_log(self._home)
        with suppress(*[Damaged, Unavailable] * self._home.secrets_file.exists()):  # Its first use will say so.
            homes.keep_up(self._home)
        self._writer = Writer(self._home)
        with suppress(Damaged, Unavailable):
            upgrade_encryption(self._home, self._writer, self.history)

    @classmethod
    def init(
        cls,
        home: files.PathLike | None = None,
        *,
        charter: Charter | files.PathLike | None = None,
        trust: Trust | files.PathLike | None = None,
    ) -> Self:
        """Opens the log, making it first if there is none. A charter or trust replaces the one in force."""
        new_charter = None if charter is None else files.read_charter(charter)
        new_trust = None if trust is None else files.read_trust(trust)
        homes.found(Home(home))
        with cls(home) as log:
            log._writer.configure(new_charter, new_trust)
        return log

    def add_trust(self, trust: Trust | files.PathLike) -> None:
        """Trusts these keys as well. An entry replaces the one with its key id."""
        self._writer.configure(None, files.read_trust(trust), adding=True)

    def list_keys(self) -> list[keyring.Listed]:
        return keyring.listed(self.trust, self.secrets)

    def rotate(self, what: Rotatable, *, revoke: bool = False) -> keyring.Rotated:
        """Replaces the `log` key, the `bundle` key, or the shared `secret`. `revoke` is for one that was stolen."""
        with self._writer.changing_keys() as ring:
            return keyring.rotate(ring, what, revoke=revoke)

    def retire(self, key_id: str) -> None:
        """The key vouches for nothing that is signed from now on."""
        with self._writer.changing_keys() as ring:
            keyring.withdraw(ring, key_id, revoke=False)

    def revoke(self, key_id: str) -> None:
        """The key vouches for nothing, whenever it was signed."""
        with self._writer.changing_keys() as ring:
            keyring.withdraw(ring, key_id, revoke=True)

    def append(self, *records: Any, tenant: str | None = None) -> Ingested:
        """Returns once all the records are durable. If one is bad, raises `Invalid` and stores none.

        With a `tenant`, a record that names another, or is for another's run, is a bad one.
        """
        return ingest.append(self._writer, records, None if tenant is None else self.tenant(tenant))

    def offer(self, shares: Iterator[Share], tenant: str | None = None, submit: Submit | None = None) -> Ingested:
        """Stores each good span of an OTLP request, and reports the rest. `submit` is that of a pool of processes."""
        whose = None if tenant is None else self.tenant(tenant)
        return ingest.offer(self._writer, self.secrets.shared, shares, whose, submit)

    def ingest(
        self,
        *sources: files.Source,
        workers: int | None = None,
        progress: files.Progress | None = None,
        on_rejection: Callable[[Rejection], object] | None = None,
    ) -> Ingested:
        """Stores every good document in the files, and reports each bad one."""
        files.require_readable(sources)
        return ingest.ingest(self._writer, self.secrets.shared, sources, workers, progress, on_rejection)

    def runs(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        workflow: str | None = None,
        release: str | None = None,
        tenant: str | None = None,
        limit: int | None = None,
        after: str | None = None,
        only: str | None = None,
    ) -> Iterator[RunVerdict]:
        """The runs that started at or after `since` and before `until`, newest first, from the one `after` a run.

        `only` is for a reader who is bound to a tenant: it leaves out a run that names any other.
        """
        since_us = instants.from_datetime(since) // 1000 if since else -(2**63)
        until_us = instants.from_datetime(until) // 1000 if until else 2**63 - 1
        if since_us > until_us:
            raise TallystickError("the window ends before it starts")
        whose, sole = (None if name is None else self.tenant(name) for name in (tenant, only))

        def wanted(summary: Summary) -> bool:
            return (
                (workflow is None or workflow in summary.all_workflows())
                and (release is None or release in summary.all_releases())
                and (whose is None or whose.is_in(summary.all_tenants()))
                and (sole is None or sole.is_alone_in(summary.named_tenants()))
            )

        with snapshot(self._home) as store:
            last = self._find(store, after, only) if after else None
            yield from query.verdicts(store, since_us, until_us, wanted, time.time_ns(), last, limit)

    def sli(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        workflow: str | None = None,
        release: str | None = None,
        tenant: str | None = None,
        by: str | Sequence[str] = (),
        only: str | None = None,
    ) -> Json:
        runs = self.runs(since=since, until=until, workflow=workflow, release=release, tenant=tenant, only=only)
        return sli.measure(runs, [by] if isinstance(by, str) else by, self.charter.objectives(workflow))

    def show(self, run: str, *, only: str | None = None) -> query.Trace:
        with snapshot(self._home) as store:
            return query.trace(store, self._find(store, run, only), time.time_ns())

    def _find(self, store: Store, name: str, only: str | None) -> Run:
        """Another tenant's run looks just like one that is not there."""
        run = query.find(store, name)
        if only is None or self.tenant(only).is_alone_in(store.summaries([run.id])[run.run_id][1].named_tenants()):
            return run
        raise NoMatch(f"the log has no run {name}")

    def history(self, operation: str, *, tenant: str | None = None) -> History:
        whose = None if tenant is None else self.tenant(tenant)
        with snapshot(self._home) as store:
            return query.history(store, operation, self.settings(fresh=False).trust, time.time_ns(), whose)

    def list_competing_intents(
        self, folded_key_hash: str, folded_resource_hash: str, *, tenant: str | None = None
    ) -> list[CompetingIntent]:
        restriction, trust = None if tenant is None else self.tenant(tenant), self.settings(fresh=False).trust
        with snapshot(self._home) as store:
            return list_competing_intents(
                store, folded_key_hash, folded_resource_hash, restriction, trust, time.time_ns()
            )

    def bundle(self, run: str, *, signer: Signer | None = None, withhold: Withhold = False) -> Json:
        """The run as a TraceBundle, signed by the home's bundle key unless another signer is given."""
        with snapshot(self._home) as store:
            checkpoint, own, now = self._writer.fix_moment(store)
            unsigned = query.bundle(store, query.find(store, run), checkpoint, now, withhold)
        return sign_bundle(unsigned, signer or own)

    def prove(
        self,
        resource: str,
        *,
        tenant: str,
        out: files.PathLike,
        disclose: "bool | Iterable[Disclosable]" = False,
        openings: Iterable[files.PathLike] = (),
        withhold: bool = False,
        signer: Signer | None = None,
    ) -> "Proof":
        """Writes the proof of what was done to a resource into a new or empty folder. Raises `NoMatch` if nothing was.

        `openings` are services' state folders and actions' databases, to look in besides the home's own store.
        """
        from tallystick.log.proving import prove

        return prove(self._home, self._writer, resource, tenant, out, disclose, openings, withhold, signer)

    def foreign_bundles(self) -> Iterator[Json]:
        """What was kept of each bundle that was ingested, oldest first."""
        with snapshot(self._home) as store:
            for leaf, entry in store.entries(Run.stream(BUNDLES)):
                if entry.type == catalog.FOREIGN_BUNDLE:
                    received_at = instants.to_text(entry.received_ms * instants.MILLISECOND)
                    yield {"leaf": leaf, "received_at": received_at} | entry.record()

    def checkpoint(self) -> str:
        """The signed note for the log as it is now. Only history that someone else holds one for is proven."""
        return self._writer.checkpoint().note

    def backup(self, out: files.PathLike) -> Checkpoint:
        """Copies the log, the keys and the claims into a new or empty folder, without stopping anyone."""
        from tallystick.log.backup import backup

        return backup(self._home, self._writer, Path(out))

    def inclusion_proof(self, index: int, size: int) -> tuple[bytes, list[bytes]]:
        """A leaf's hash, and its path to the root of the first `size` leaves."""
        with snapshot(self._home) as store:
            if not 0 <= index < size <= store.size():
                raise NoMatch(f"the log has {store.size()} leaves, and the index must be below the size")
            tree = Tree(store.database, size)
            return tree.node(0, index), merkle.inclusion_proof(tree.node, index, size)

    def consistency_proof(self, old_size: int, size: int) -> list[bytes]:
        with snapshot(self._home) as store:
            if not 0 < old_size <= size <= store.size():
                raise NoMatch(f"the log has {store.size()} leaves, and the old size must be from 1 to the new")
            return merkle.consistency_proof(Tree(store.database, size).node, old_size, size)

    def audit(
        self,
        *,
        since: files.PathLike | None = None,
        trust: Trust | files.PathLike | None = None,
        min_retention: str | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: files.Progress | None = None,
    ) -> "Audit":
        """`since` is a file with an earlier checkpoint, and `trust` has the keys that it must be signed by.

        An erasure of anything younger than `min_retention`, such as "6 months", fails. An `executor` runs the ranges
        of runs in place of local processes; its workers must be able to reach the database.
        """
        from tallystick.log.audit import audit

        minimum = None if min_retention is None else Period.parse(min_retention, "min_retention")
        keys = None if trust is None else files.read_trust(trust)
        return audit(self._home, since, keys, minimum, executor or workers, progress)

    @property
    def size(self) -> int:
        with snapshot(self._home) as store:
            return store.size()

    @property
    def charter(self) -> Charter:
        with snapshot(self._home) as store:
            return Charter(deepcopy(store.settings().charter.document))

    @property
    def trust(self) -> Trust:
        """The public keys in force, the log's own among them. Its `document` is what `keys export` prints."""
        with snapshot(self._home) as store:
            document = store.settings().trust.document
            if retirement.list_unbound_entries(document) and self._home.secrets_file.exists():
                document = retirement.add_final_trees(store, self._home.secrets, document)
            return Trust(deepcopy(document))

    def settings(self, *, fresh: bool = True) -> Settings:
        """The charter and trust, not copied. Unless `fresh`, as of the last write, which takes no lock."""
        return self._writer.settings() if fresh else self._writer.intake.settings

    @property
    def secrets(self) -> Secrets:
        return self._home.secrets

    @property
    def pseudonyms(self) -> Pseudonyms:
        return self._home.secrets.pseudonyms

    def close(self) -> None:
        """Brings the checkpoint up to date. This also happens at exit. A closed log opens again when it is used."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def snapshot(self) -> AbstractContextManager[Store]:
        return snapshot(self._home)

    def tenant(self, name: str) -> Tenant:
        """By its raw id or its pseudonym."""
        return Tenant.from_name(name, self.pseudonyms)
