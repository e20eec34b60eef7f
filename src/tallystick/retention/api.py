"""Retention, erasure and holds as their users see them. Each command of the CLI is one of these methods."""

import time
from collections.abc import Callable, Iterable
from datetime import date
from typing import Any

from tallystick.contract.fields import Reference, schema_of
from tallystick.contract.findings import NoMatch, TallystickError
from tallystick.contract.schema import Schema
from tallystick.evidence.retention import Hold, outdated
from tallystick.files import PathLike
from tallystick.log import ageing, erasing, holds, homes, query
from tallystick.log.api import Log
from tallystick.log.appender import Appender
from tallystick.log.prepare import Intake
from tallystick.log.store import Store
from tallystick.retention import people, requests, retaining
from tallystick.retention.eraser import Eraser
from tallystick.retention.report import Report
from tallystick.service.identifiers import identifier

_REFERENCE = Schema(schema_of(Reference))


class Retention:
    """`openings` are services' state folders and actions' databases, to erase from besides the home's own store."""

    def __init__(self, log: Log, *, openings: Iterable[PathLike] = ()) -> None:
        self._log, self._openings = log, openings

    def retain(
        self, *, dry_run: bool = False, go_on: Callable[[], bool] = lambda: True, confirm_date: date | None = None
    ) -> Report:
        """Erases what the charter no longer keeps. `go_on` is asked between steps; the next call does the rest.

        `confirm_date` is today's date from a source other than this host's clock. With it, the intervals in which the
        log was not in use count as elapsed time.
        """
        self._require_current_holds()
        eraser = Eraser(self._log, dry_run=dry_run, openings=self._openings)
        retaining.retain(eraser, go_on, confirm_date)
        return eraser.finish()

    def erase(
        self, subject: Any, *, tenant: Any, request: str, dry_run: bool = False, lost_stores: Iterable[str] = ()
    ) -> Report:
        """Erases one person, by their raw id. The `request` is logged, so it must not name them.

        `lost_stores` names issuers whose stores of openings no longer exist, apart from those in `openings`.
        """
        who, whose = identifier(subject, "subject"), identifier(tenant, "tenant")
        _require_reference(request, who)
        self._require_current_holds()
        eraser = Eraser(self._log, dry_run=dry_run, openings=self._openings)
        requests.erase(eraser, who, whose, request, {lost_stores} if isinstance(lost_stores, str) else set(lost_stores))
        return eraser.finish()

    def hold(
        self, run: str | None = None, *, tenant: Any = None, subject: Any = None, reference: str | None = None
    ) -> Hold:
        """On a run, a tenant, or a subject within a tenant. The last two also cover runs that are yet to come."""
        _require_reference(reference, subject)
        homes.keep_up(self._log._home)
        secrets = len(self._log.secrets.all_pseudonyms)
        with self._log.snapshot() as store:
            kind, pseudonyms = self._meant(run, tenant, subject)
            runs = [query.find(store, run)] if run else ageing.runs_naming(store, pseudonyms)
            run_ids = [each.run_id for each in runs]
        return self._log._writer.change(
            lambda appender, intake: holds.place(
                appender, intake, time.time_ns(), kind, run_ids, pseudonyms, secrets, reference
            )
        )

    def release(self, which: str | None = None, *, tenant: Any = None, subject: Any = None) -> list[Hold]:
        """A hold by its id, or every hold that was placed on just this run, tenant or subject."""

        def change(appender: Appender, intake: Intake) -> list[Hold]:
            if not (found := self._placed_on(appender.store, which, tenant, subject)):
                raise NoMatch("there is no such hold; `tallystick hold list` shows them")
            for hold in found:
                holds.release(appender, intake, time.time_ns(), hold)
            return found

        return self._log._writer.change(change)

    def holds(self) -> list[Hold]:
        with self._log.snapshot() as store:
            return holds.standing(store)

    def outdated_holds(self) -> list[Hold]:
        """Those on a person that are older than the secret. Nothing is erased until each is placed again."""
        return outdated(self.holds(), len(self._log.secrets.all_pseudonyms))

    def mark_incident(self, run: str, *, reference: str | None = None) -> str:
        """The run is of the class `security_incident` from now on, and its age starts again. Returns its id."""
        _require_reference(reference, None)

        def change(appender: Appender, intake: Intake) -> str:
            found = query.find(appender.store, run)
            erasing.mark_incident(appender, intake, found, reference, time.time_ns())
            return found.run_id

        return self._log._writer.change(change)

    def _require_current_holds(self) -> None:
        homes.keep_up(self._log._home)  # Under an old secret, a person's newer runs would not be found.
        if ids := ", ".join(hold.id for hold in self.outdated_holds()):
            raise TallystickError(
                f"nothing is erased while a hold on a person is older than the secret, and so cannot know their newer "
                f"runs: {ids}. Place each again with `tallystick hold add --tenant T --subject ID`, or release it"
            )

    def _meant(self, run: str | None, tenant: Any, subject: Any) -> tuple[str, list[str]]:
        if bool(run) == (tenant is not None) or (run and subject is not None):
            raise TallystickError("a hold is on a run, on a tenant, or on a subject within a tenant")
        if run:
            return "run", []
        secrets, whose = self._log.secrets.all_pseudonyms, identifier(tenant, "tenant")
        if subject is None:
            return "tenant", people.of_a_tenant(secrets, whose)
        return "subject", people.Person.of(secrets, identifier(subject, "subject"), whose).pseudonyms

    def _placed_on(self, store: Store, which: str | None, tenant: Any, subject: Any) -> list[Hold]:
        standing = holds.standing(store)
        if which and which.startswith("hold-"):
            return [hold for hold in standing if hold.id == which]
        kind, pseudonyms = self._meant(which, tenant, subject)
        if which:
            return [hold for hold in standing if hold.kind == kind and query.find(store, which).run_id in hold.runs]
        return [hold for hold in standing if hold.kind == kind and set(hold.pseudonyms) <= set(pseudonyms)]


def _require_reference(reference: str | None, subject: Any) -> None:
    if reference is None:
        return
    if _REFERENCE.findings(reference) or "@" in reference or _names(reference, subject):
        raise TallystickError("a reference stays in the log for ever: give a case or ticket number, such as DSR-1042")


def _names(reference: str, subject: Any) -> bool:
    """An id of a character or three is in many a reference by chance."""
    text = str(subject).casefold()
    return subject is not None and (text in reference.casefold() if len(text) > 3 else text == reference.casefold())
