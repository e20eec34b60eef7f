"""The agent's way in."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, Self, get_args

import msgspec

from tallystick.agent import context
from tallystick.agent.allowance import Allowance, tightest
from tallystick.agent.breaker import Breaker
from tallystick.agent.labels import warn_of_hiding
from tallystick.agent.reconcile import Reconciled
from tallystick.agent.release import Components, Release
from tallystick.agent.run import Run
from tallystick.agent.services import Services
from tallystick.agent.trail import Parties, Trail
from tallystick.contract import catalog
from tallystick.contract.charter import Budgets, Charter
from tallystick.contract.fields import schema_of
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.schema import Schema
from tallystick.contract.vocabulary import ActorMode, AutonomyLevel
from tallystick.crypto.labels import Labels
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.delivery.courier import Courier
from tallystick.delivery.destination import Destination, connect
from tallystick.files import PathLike
from tallystick.log.connections import close_or_report
from tallystick.service.action import Action
from tallystick.service.approval import taken_apart
from tallystick.service.identifiers import identifier, raw_text
from tallystick.service.messages import Ask

_BUDGETS = Schema(schema_of(Budgets), settings=True)


class Recorder:
    """Records runs into the collector at a URL, or else the log in a home, which is made if there is none.

    Threads and tasks may share one.
    """

    def __init__(
        self,
        home: PathLike | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        secret: str | None = None,
        agent: str = "agent",
        version: str = "0.0.0",
        components: Components | None = None,
        breaker: Breaker | None = None,
        follow_threads: bool = False,
        spans: bool = True,
    ) -> None:
        self._mirrors = spans
        self._log = self._open(home, url, token, secret)
        self._agent, self._breaker = identifier(agent, "agent"), breaker
        self._labels = Labels(self._names, warn_of_hiding)
        system = self._labels.identifier(agent)
        self._release = lru_cache(256)(partial(Release, system, version=version, given=dict(components or {})))
        self._release("workflow")  # So that a bad component is found now.
        self._services = Services(self._log, self._agent)
        self._port_of = self._services.get_port
        self._charter = Charter()
        self._courier = Courier(self._log)
        if follow_threads:
            context.patch_executor_submit()

    def _open(self, home: PathLike | None, *collector: str | None) -> Destination:
        return connect(home, *collector, create=True)

    @property
    def _names(self) -> Pseudonyms:
        return self._log.secrets.pseudonyms

    def run(
        self,
        workflow: str,
        *,
        tenant: Any = "default",
        caller: Any = None,
        subject: Any = None,
        account: Any = None,
        actor_mode: ActorMode | None = None,
        autonomy: AutonomyLevel = "execute_bounded",
        budgets: Budgets | None = None,
    ) -> Run:
        """A run, to enter with `with` or `async with`. Identifiers are raw; only their pseudonyms are recorded."""
        mode = actor_mode or ("unattended_workload" if caller is None else "interactive_delegated")
        if mode not in get_args(ActorMode) or autonomy not in get_args(AutonomyLevel):
            raise TallystickError(
                f"actor_mode is one of {get_args(ActorMode)}, and autonomy of {get_args(AutonomyLevel)}"
            )
        if caller is None and mode != "unattended_workload":
            raise TallystickError(f"a run in the mode {mode} needs a caller")
        if budgets:
            _BUDGETS.require(budgets)
        raw = {
            "tenant": tenant,
            "account": tenant if account is None else account,
            "caller": caller,
            "subject": subject,
        }
        text = {name: None if value is None and name != "tenant" else raw_text(value) for name, value in raw.items()}
        parties = Parties(
            text["tenant"] or "", text["account"] or "", self._agent, text["caller"], text["subject"], mode, autonomy
        )

        if self._log.only_tenant not in (None, parties.tenant):
            raise TallystickError("the collector's token is for another tenant than this run's")

        name = self._labels.identifier(workflow)
        with suppress(TallystickError):  # The courier says so, and the guard asks again before any effect.
            self._charter = self._log.settings(fresh=False).charter
        limits = tightest(self._charter.workflow(name).get("budgets", {}), budgets or {})
        trail = Trail(self._courier, self._names, self._labels, name, self._release(name), parties)
        run = Run(
            trail, Allowance(limits, self._breaker), self._charter, self._log, self._port_of, mirrors=self._mirrors
        )
        run._effects.resume = partial(self.resume, budgets=budgets)
        try:
            for what in ("tenant", "account", *["caller"] * (caller is not None)):
                identifier(raw[what], what)
        except TallystickError as error:
            run._effects.unfit = str(error)
        return run

    def resume(self, request: Json, *approvals: Json, budgets: Budgets | None = None) -> Run:
        """The suspended run that an `AwaitingApproval` came from, with the answers that its effects will find.

        If that run has ended since, this is a new run, whose effects get the first one's receipts.
        """
        try:
            ask = msgspec.convert(request, Ask)
            workflow, mode, autonomy = (request[name] for name in ("workflow", "actor_mode", "autonomy_level"))
        except (msgspec.ValidationError, KeyError):
            raise TallystickError("that is not the request of an AwaitingApproval") from None
        for approval in approvals:
            catalog.APPROVAL.schema.require(taken_apart(approval)[0])
        who = {"tenant": ask.tenant, "account": ask.account, "caller": ask.caller, "subject": ask.subject}
        run = self.run(workflow, **who, actor_mode=mode, autonomy=autonomy, budgets=budgets)
        names = self._names.at(ask.secret_version)
        self._courier.catch_up()
        trace = self._log.show(ask.run_id)
        run._resume(trace, list(approvals))
        if run.id == ask.run_id:
            run._trail.name_under(names)
        return run

    def release(self, workflow: str) -> str:
        """The digest to list among a workflow's `releases` in the charter."""
        return self._release(self._labels.identifier(workflow)).digest

    def reconcile(
        self,
        *actions: Action,
        url: str | None = None,
        older_than: float = 60,
        since: datetime | None = None,
        not_committed: Iterable[str] = (),
        by: str | None = None,
        reason: str | None = None,
    ) -> list[Reconciled]:
        """Settles the effects that a crash left in doubt. It commits nothing. `url` serves any other action."""
        self._courier.catch_up()
        return self._services.reconcile(actions, url, older_than, since, not_committed, by, reason)

    def flush(self) -> None:
        """Waits until all that was recorded is on disk, in the log or in the spool.

        Raises:
            TallystickError: Neither could be written. The records stay in memory, and a later call retries them.
        """
        if not self._courier.flush():
            raise TallystickError(self._courier.describe_failure())

    def close(self) -> None:
        """Flushes, and closes the log and the services. Raises as `flush` does, after closing them."""
        is_durable = self._courier.close()
        self._services.close()
        close_or_report(self._log.close)
        if not is_durable:
            raise TallystickError(self._courier.describe_failure())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self.close()
        except TallystickError:  # It was logged, and must not replace an exception such as `Unknown`.
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
