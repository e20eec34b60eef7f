"""A run's effects: from the caller's arguments to the guard, and what they mean for how the run ends."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tallystick.agent.allowance import Allowance
from tallystick.agent.effect_records import interaction_id, record_interaction
from tallystick.agent.guard import Approval, Guard, Mode
from tallystick.agent.precedent import Precedent
from tallystick.agent.resource_queue import ResourceQueue, SharedLog
from tallystick.agent.steps import Tool
from tallystick.agent.stops import AwaitingApproval, Done, Mismatch, Refused, Unknown
from tallystick.agent.trail import Trail
from tallystick.agent.witness import Witness
from tallystick.contract import catalog, instants, jsontext, limits
from tallystick.contract.findings import Invalid, Json, TallystickError
from tallystick.crypto.canonical import canonical
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.delivery.destination import Destination
from tallystick.service.action import Action
from tallystick.service.approval import taken_apart
from tallystick.service.identifiers import identifier
from tallystick.service.messages import Ask, Decide, Port, Rejected, Unreachable


@dataclass
class Effects:
    run: Any
    trail: Trail
    allowance: Allowance
    log: Destination
    port_of: Callable[[Action], Port]
    unfit: str | None = None
    """Why this run's identifiers cannot name an operation."""
    resume: Callable[[Json], Any] = field(init=False)
    """The recorder's `resume`, under this run's budgets."""
    approvals: list[Json] = field(default_factory=list)
    """Those that the run was resumed with, or has been handed since."""
    declined: set[tuple[str, str]] = field(default_factory=set)
    """The operations and proposals to which someone said no without signing it."""
    awaited: dict[str, str] = field(default_factory=dict)
    """By operation, and by a framework's paused call: the request that a person has yet to answer."""
    readers: dict[str, str | None] = field(default_factory=dict)
    """By operation: the issuer that confirmed it, or None while it is in doubt or differs."""
    recovered: bool = False

    @property
    def _names(self) -> Pseudonyms:
        """The latest, from which an ask takes its own version."""
        return self.log.secrets.pseudonyms

    def ask(self, action: Action, resource: Any, proposal: Any, key: Any, revision: Any) -> Ask:
        """Copies the proposal at once, so that what is decided on is what is committed."""
        trail, parties = self.trail, self.trail.parties
        trail.raise_retention("write_audit")
        try:
            if self.unfit:
                raise TallystickError(self.unfit)
            text = canonical(proposal)
            if len(text) > limits.PROPOSAL_BYTES:
                raise TallystickError(f"the proposal is larger than {limits.in_words(limits.PROPOSAL_BYTES)}")
            name = identifier(resource, "resource")
            # Read back inside three arrays, to leave room for the message that will carry it.
            return Ask(
                *(action.name, parties.tenant, parties.account, parties.agent, parties.caller, parties.subject, name),
                key=name if key is None else identifier(key, "key"),
                proposal=jsontext.parse(b"[[[%b]]]" % text)[0][0][0],
                revision=None if revision is None else identifier(revision, "revision"),
                run_id=trail.run_id,
                release_digest=trail.release.digest,
                secret_version=trail.names.version,
            )
        except Invalid as error:
            problem = f"the proposal {error.findings[0].message}; pass money as whole minor units, or as a string"
        except TallystickError as error:
            problem = str(error)
        with self._tool(action.name, (), self.allowance):
            raise Refused("validation_failed", problem)

    def perform(
        self,
        action: Action,
        ask: Ask,
        approval: Approval,
        among: Iterable[str],
        is_cancelled: Callable[[], bool],
        mode: Mode = "may_wait",
    ) -> Done:
        ask = self._as_answered(ask, approval)
        terms = ask.terms(self._names)
        operation, request_id = terms["operation_id"], interaction_id(terms)
        if approval is None:
            approval = self._latest_answer(terms)
        if (superseded := self.awaited.pop(operation, request_id)) != request_id:
            record_interaction(self.trail, superseded, "edited", automatic=False)
        # An effect that was committed must be undone though the run has nothing left.
        allowance = Allowance({}, None) if ask.compensates else self.allowance
        precedent = Precedent(
            self.log, operation, lambda: self.port_of(action)(Decide(ask, is_preview=True)), operation in self.readers
        )
        guard = None
        try:
            with self._tool(ask.action, among, allowance) as tool:
                tool.aim(terms)
                guard = Guard(
                    *(action, ask, self._witness(action, ask), self.trail, allowance, tool, self._logged_intents),
                    compensate=lambda undoing: self.perform(action, undoing, None, (), bool),
                    terms=terms,
                    precedent=precedent,
                    resource_queue=self._create_resource_queue(action, ask),
                    approval=approval,
                    is_cancelled=is_cancelled,
                    mode="declined" if _proposed(terms) in self.declined else mode,
                )
                done = guard.perform()
        except AwaitingApproval:
            self.awaited[operation] = interaction_id(terms)
            raise
        except Refused as refused:
            if guard is None and precedent.may_have_committed():  # By a budget or the charter, before the guard began.
                raise refused.in_doubt() from None
            raise
        except (Unknown, Mismatch):
            self.readers[operation] = None
            raise
        finally:
            self.trail.courier.flush()
        self.recovered |= guard.recovered
        self.readers[operation] = done.receipt["readback"]["attestation"]["issuer"]
        return done

    def would_wait(self, action: Action, ask: Ask) -> bool:
        """Whether a person has yet to answer. It records nothing, and permits nothing: the guard asks for itself."""
        ask = self._as_answered(ask, None)
        terms = ask.terms(self._names)
        if self._latest_answer(terms) or _proposed(terms) in self.declined:
            return False
        try:
            reply = self._witness(action, ask).port(Decide(ask, is_preview=True))
        except (Refused, Rejected, Unreachable):
            return False
        return reply.state == "allowed" and not reply.approval

    def hear(self, asked: Ask, now: Ask, approval: Json | None, *, declined: bool) -> None:
        """Takes the answer to what was `asked`, for a paused call that is being made again as `now`."""
        terms = asked.terms(self._names)
        if declined:
            self.declined.update(_proposed(asked.under(n.version).terms(n)) for n in self._names.versions)
        if approval is not None and not catalog.APPROVAL.schema.findings(taken_apart(approval)[0]):
            self.approvals.append(approval)
        is_edited = _proposed(terms) != _proposed(now.under(asked.secret_version).terms(self._names))
        if asked.run_id == now.run_id and is_edited:
            self.awaited.pop(terms["operation_id"], None)
            record_interaction(self.trail, interaction_id(terms), "edited", automatic=False)

    def _create_resource_queue(self, action: Action, ask: Ask) -> ResourceQueue | None:
        """A home, a service and an action's database each have one store of claims, which orders the operations."""
        if action.url or action.database or not (self.log.is_remote and isinstance(self.log, SharedLog)):
            return None
        return ResourceQueue(self.log, self._names, action, ask)

    def _as_answered(self, ask: Ask, given: Approval) -> Ask:
        """Under the version of the secret that a person's answer to it has, if there is one at hand."""
        if len(versions := self._names.versions) == 1 or ask.compensates:
            return ask
        asks = {_proposed(ask.under(names.version).terms(names)): ask.under(names.version) for names in versions}
        answers = [given] if isinstance(given, dict) else sorted(self.approvals, key=_lateness, reverse=True)
        about = ((str(each.get("operation_id")), str(each.get("proposal_digest"))) for each in answers)
        return next((asks[each] for each in about if each in asks), ask)

    def _latest_answer(self, terms: dict[str, str]) -> Json | None:
        same = [approval for approval in self.approvals if _proposed(approval) == _proposed(terms)]
        return max(same, key=_lateness, default=None)

    def _tool(self, name: str, among: Iterable[str], allowance: Allowance) -> Tool:
        return Tool(
            self.run, self.trail, allowance, name, self.trail.release.components["tool_bundle"]["version"], among, 1
        )

    def _witness(self, action: Action, ask: Ask) -> Witness:
        """The guard's first step, under the charter and the trust as they are now."""
        if self.trail.has_ended:
            raise Refused("cancelled", "the run has ended")
        try:
            port, settings = self.port_of(action), self.log.settings()  # A key is trusted before it is used.
            if self.trail.is_inherited and self.log.show(ask.run_id).verdict.status == "ended":
                raise Refused("cancelled", "the run has ended in the parent process")
        except TallystickError as error:
            raise Refused("internal_error", f"nothing was committed: {error}") from None
        workflow = settings.charter.workflow(self.trail.workflow)
        if not ask.compensates:
            self.allowance.tighten(workflow.get("budgets", {}))
            if ask.release_digest not in workflow.get("releases", [ask.release_digest]):
                raise Refused("release_not_admitted", f"the charter does not list {ask.release_digest}")
            if ask.action not in workflow.get("actions", [ask.action]):
                raise Refused("policy_denied", f"the charter does not list the action {ask.action}")
        return Witness(
            port, settings.trust, self._names, ask.run_id, not action.url, lambda: self.log.settings().trust, ask
        )

    def _logged_intents(self) -> list[Json]:
        self.trail.courier.flush()
        try:
            events = self.log.show(self.trail.run_id).events
        except TallystickError:
            return []
        return [
            event for _, event in events if event["event_name"] == catalog.EFFECT.name and event["phase"] == "intent"
        ]


def _lateness(answer: Json) -> tuple[int, bool]:
    """Of two at one instant, the rejection is the later."""
    return instants.parse(answer["occurred_at"]), answer["decision"] == "rejected"


def _proposed(terms: Json) -> tuple[str, str]:
    return terms["operation_id"], terms["proposal_digest"]
