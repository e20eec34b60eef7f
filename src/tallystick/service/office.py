"""Takes a known agent's message to the right action's desk, and what was signed on to the log."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from uuid import UUID

from tallystick.contract import instants, limits
from tallystick.contract.fields import Time, schema_of
from tallystick.contract.findings import TallystickError
from tallystick.contract.schema import Schema
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.run_ids import RunIdKey
from tallystick.crypto.trust import Trust
from tallystick.delivery.destination import Destination
from tallystick.service.action import Action
from tallystick.service.claim_index import index_claims
from tallystick.service.claim_store import Claims
from tallystick.service.claims import Session
from tallystick.service.desk import Desk
from tallystick.service.messages import (
    CAUSES,
    Ask,
    Commit,
    Decide,
    Message,
    ReadBack,
    Rejected,
    Reply,
    Settle,
    Sweep,
    Unreachable,
)
from tallystick.service.notary import Notary
from tallystick.service.override import Operator, declare_not_committed
from tallystick.service.target import Target

logger = logging.getLogger("tallystick")

_PREPARED_LIFETIME_SECONDS = 300
_TIME = Schema(schema_of(Time))


@dataclass(frozen=True)
class Agent:
    """One who may call a service. Its name is the `agent` of its Recorder."""

    name: str
    token: str = field(default="", repr=False)
    tenant: str | None = None
    """If given, the only tenant that it may act for."""


class Office:
    def __init__(
        self,
        actions: Iterable[Action],
        notary: Notary,
        claims: Claims,
        log: Destination,
        approvers: Callable[[], Trust],
    ) -> None:
        self._notary, self._claims, self._log, self._approvers = notary, claims, log, approvers
        self.renew: Callable[[Notary, Destination], Notary] = lambda notary, _: notary
        """Asked before each message, by a service whose key can be rotated while it runs."""
        self._actions: dict[str, tuple[Action, Action | None]] = {}
        for action in actions:
            undo = action.compensation()
            for each, original in ((action, None), (undo, action)):
                if each:
                    each.require_callbacks()
                    if self._actions.setdefault(each.name, (each, original)) != (each, original):
                        raise TallystickError(f"{each.name} names two actions, or compensates two")

    @property
    def _names(self) -> Pseudonyms:
        return self._log.secrets.pseudonyms

    def handle(self, agent: Agent, message: Message) -> Reply:
        """A fault of our own means that the agent hears nothing, which it must then treat as unknown."""
        try:
            if isinstance(message, Sweep):
                return self._sweep()
            name = message.ask.action if isinstance(message, Decide | Commit) else message.action
            with self._desk(name, message.ask) as desk:
                reply = self._handle(agent, message, desk)
                self._deliver(desk.session)
                return reply
        except Rejected:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, TallystickError) else type(error).__name__
            logger.error("The effect service could not handle a message: %s", cause)
            raise Unreachable(f"the service failed: {cause}") from None

    def declare_not_committed(self, operation: str, operator: Operator) -> bool:
        """Return whether one of the actions had `operation` in doubt. `override` lists the exceptions."""
        for name in self._actions:
            with self._desk(name) as desk:
                if declare_not_committed(desk, self._log, operation, operator):
                    self._deliver(desk.session)
                    return True
        return False

    def _require_own_run(self, agent: Agent, run_id: str | None) -> None:
        """The service logs into the run `run_id`, with a log token that may be bound to no tenant."""
        if agent.tenant is not None and run_id is not None:
            tenant_hash = self._names.of("tenant", agent.tenant)
            if RunIdKey.from_pseudonyms(self._names).is_for_other_tenant(UUID(run_id).bytes, tenant_hash):
                raise Rejected("run_id belongs to another tenant than the token's", "tenant_mismatch")

    def _handle(self, agent: Agent, message: Decide | Commit | Settle | ReadBack, desk: Desk) -> Reply:
        self._require_own_run(agent, message.ask.run_id if isinstance(message, Decide | Commit) else message.run_id)
        if isinstance(message, Decide | Commit):
            if message.ask.agent != agent.name:
                raise Rejected("the token is not that of the Recorder's `agent`", "policy_denied")
            if agent.tenant not in (None, message.ask.tenant):
                raise Rejected("the token is for another tenant", "tenant_mismatch")
            if message.ask.secret_version > desk.names.version:
                raise Rejected("the service has an older secret; give it what `tallystick keys secret` prints now")
            asked = self._names.operation(message.ask.tenant, message.ask.action, message.ask.key)
            # An earlier copy of this commit may have been sent under a claim that the store has lost.
            if isinstance(message, Commit) and message.custodian not in (None, desk.session.get_custodian(asked)):
                return Reply("unknown", cause="claims_lost")
            reply = desk.decide(message) if isinstance(message, Decide) else desk.commit(message)
            reply.custodian = desk.session.get_custodian(asked)
            return reply

        operation = message.operation_id if isinstance(message, ReadBack) else message.terms.get("operation_id")
        if operation is None:
            raise Rejected("the message names no operation")
        claim = desk.session.latest(operation)
        if claim and claim.subject["action"] != message.action:
            raise Rejected("the operation is another action's")
        if (
            claim
            and agent.tenant is not None
            and claim.subject["tenant_hash"] != self._names.of("tenant", agent.tenant)
        ):
            raise Rejected("the token is for another tenant", "readback_denied")
        if isinstance(message, Settle):
            # Having no claim on it, we would say that it never happened.
            custodian = desk.session.get_custodian(operation)
            if message.issuer != self._notary.issuer + custodian and not desk.session.tombstone(message.intent_id):
                raise Rejected(CAUSES["claims_lost"])
            reply = desk.settle(message)
            reply.custodian = custodian
            subject = (reply.service_receipt or {}).get("subject", {})
            if subject.get("agent_principal_hash") not in [n.of("principal", agent.name) for n in desk.names.versions]:
                reply.result = None
            return reply
        ahead = time.time_ns() + limits.CLOCK_SKEW_SECONDS * instants.SECOND
        if _TIME.findings(message.requested_at) or instants.parse(message.requested_at) > ahead:
            raise Rejected("the request is dated in the future, or not at all", "readback_denied")
        return desk.read_back(message)

    def _sweep(self) -> Reply:
        is_done = True
        for name in self._actions:
            try:
                with self._desk(name) as desk:
                    for claim in desk.session.in_doubt():
                        if claim.subject["action"] == name:
                            desk.look_again(claim)
                    is_done &= self._deliver(desk.session)
                    self._discard_unused_openings(desk)
            except Exception as error:  # The other actions still get their turn.
                logger.error("The claims of %s could not be swept: %s", name, type(error).__name__)
                is_done = False
        return Reply("swept" if is_done else "unknown")

    def _discard_unused_openings(self, desk: Desk) -> None:
        """An opening whose intent never reached the log is unknown to `erase`, and `settle` will not need it."""
        before = time.time_ns() - _PREPARED_LIFETIME_SECONDS * instants.SECOND
        for claim in desk.session.list_prepared_with_openings():
            is_stale = claim.subject["action"] == desk.action.name and claim.first_sent < before
            # One that this process cannot decrypt may be that of another log.
            if is_stale and desk.session.opening(claim) and not self._log.history(claim.operation).in_doubt_at:
                desk.discard_prepared_opening(claim)

    @contextmanager
    def _desk(self, name: str, ask: Ask | None = None) -> Iterator[Desk]:
        if name not in self._actions:
            raise Rejected("the service has no such action", "validation_failed")
        action, original = self._actions[name]
        self._notary = self.renew(self._notary, self._log)
        names, key_schemes = self._names, self._log.secrets.key_schemes
        with ExitStack() as stack:
            session = stack.enter_context(self._claims.session(action.database))
            session.outbox_tag = names.derived_key("outbox").hex()[:16]
            index_claims(session, names, is_in_target=bool(action.database))
            target = Target(action, session, names, key_schemes, ask)
            if original:
                if original.database != action.database:
                    session = stack.enter_context(self._claims.session(original.database))
                target.original = Target(original, session, names, key_schemes)
            yield Desk(target, self._notary, self._approvers)

    def _deliver(self, session: Session) -> bool:
        """What cannot be delivered stays in the outbox, for the next message or sweep."""
        try:
            while waiting := session.outbox():
                self._log.append(*waiting.values())
                session.delivered(list(waiting))
        except TallystickError as error:
            logger.error("The log cannot take the service's records, so they wait in its outbox: %s", error)
            return False
        return True
