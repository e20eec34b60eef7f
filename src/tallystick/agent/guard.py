"""The guard around one effect, in this order:

1. The release is admitted, and the run has budget left.
2. The service's policy allows it. If the operation is already committed, go to 7.
3. A person approves it, unless the service says that none need.
4. The policy allows it again.
5. The intent, the decision and the approval become durable in the log, together, and it shows no other service's.
6. The service commits it. No reply means unknown, so it is asked again, and finally asked to settle.
7. The receipt is verified, and is the one that was asked for.
8. The result is read back, and verified.
9. A mismatch in what this very attempt committed is compensated.

Before 5 nothing can have happened. After it, only the service's refusal shows that.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from tallystick.agent.allowance import Allowance
from tallystick.agent.effect_records import EffectRecords
from tallystick.agent.precedent import Precedent
from tallystick.agent.resource_queue import POLL_SECONDS, ResourceQueue
from tallystick.agent.steps import Tool
from tallystick.agent.stops import AwaitingApproval, Done, Mismatch, Refused, Stopped, Unknown
from tallystick.agent.trail import Trail
from tallystick.agent.witness import ATTEMPTS, Witness, pauses
from tallystick.contract import catalog
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.statements import APPROVED_TERMS
from tallystick.contract.vocabulary import SHARED_STOP_REASONS
from tallystick.crypto.trust import Trust
from tallystick.evidence import statement
from tallystick.service.action import Action
from tallystick.service.approval import taken_apart
from tallystick.service.messages import Ask, Commit, Decide, Rejected, Reply, Settle, Unreachable
from tallystick.service.threads import invoke

Approval = Json | Callable[[Json], Any] | None

Mode = Literal["may_wait", "cannot_wait", "ask_only", "declined"]
"""With `cannot_wait`, an effect that lacks its approval is refused. The last two never get past step 3."""

_ELSEWHERE = (
    "the log knows of this operation, and this service has no claim on it: it has lost its claims, or is another"
)
_INCIDENTS = ("service_receipt_invalid", "tenant_mismatch", "approval_identity_invalid", "approval_digest_mismatch")


@dataclass
class Guard:
    action: Action
    ask: Ask
    witness: Witness
    trail: Trail
    allowance: Allowance
    tool: Tool
    logged_intents: Callable[[], list[Json]]
    compensate: Callable[[Ask], Done]
    terms: dict[str, str]
    """The pseudonyms of the ask, to which the guard adds what it learns."""
    precedent: Precedent
    resource_queue: ResourceQueue | None
    """Set where the service's claims may not be the only ones on the resource."""
    approval: Approval = None
    is_cancelled: Callable[[], bool] = bool
    mode: Mode = "may_wait"
    recovered: bool = False
    """Set when the commit's own reply was lost."""

    def perform(self) -> Done:
        self._records = EffectRecords(self.trail, self.tool.span, self.terms)
        try:
            return self._perform()
        except Stopped as stop:
            if stop.stop_reason in _INCIDENTS:
                self.trail.raise_retention("security_incident")
            if isinstance(stop, Refused) and self.precedent.may_have_committed():
                raise stop.in_doubt() from None
            raise

    def _perform(self) -> Done:
        reply = self._decide(None, "policy_denied")
        if reply.state == "allowed":
            if self.mode == "declined":
                self._records.declined()
                raise Refused("approval_rejected")
            answer = self._approval(reply)
            if self.mode == "ask_only":
                raise Refused("stale_policy", "a person's approval is no longer needed")
            given, approver = (None, None) if answer is None else taken_apart(answer)
            reply = self._decide(given, "policy_denied_before_commit", earlier=reply)
        if reply.state == "allowed":
            reply = self._commit(msgspec.structs.replace(self._intend(reply), approver=approver))
        return self._confirm(reply)

    def _decide(self, approval: Json | None, when_denied: str, earlier: Reply | None = None) -> Reply:
        reply = self._ask(Decide(self.ask, approval)) if earlier else self._first_reply()
        self._learn_terms(reply)
        self._records.custodian = reply.custodian
        if reply.decision:
            self._records.decision(self._verified(reply.decision))
            # A service with no claim on what the log knows of is another one, or has lost its claims.
            self._service = reply.decision["attestation"]["issuer"] + reply.custodian
            if self._history.is_committed:
                raise Unknown("idempotency_conflict", f"the operation is already committed; {_ELSEWHERE}")
            if self._history.in_doubt_at - {self._service}:
                raise Unknown("idempotency_conflict", _ELSEWHERE)
            if _is_served_elsewhere(self.witness.trust, reply.decision):
                raise Refused("policy_denied", cause="served_elsewhere")
        stop_reason = when_denied if reply.stop_reason == "policy_denied" else _known(reply.stop_reason)
        if earlier:
            self._records.answer(approval or reply.approval, stop_reason if reply.state == "refused" else None)
        if reply.state == "committed":
            return reply
        if reply.state != "allowed" or not reply.decision or reply.decision["decision"] != "allow":
            is_denial = stop_reason.startswith("policy_denied")
            reason_code = reply.decision["reason_code"] if reply.decision and is_denial else ""
            raise Refused(stop_reason, reason_code, cause=reply.cause)
        self.tool.describe(*self._kind(reply))
        if earlier and earlier.decision:
            if earlier.decision["policy_revision"] != reply.decision["policy_revision"]:
                raise Refused("stale_policy", "the policy changed while the effect was being prepared")
            if not reply.approval:
                raise Refused("stale_policy", "a person's approval has come to be needed")
        return reply

    def _first_reply(self) -> Reply:
        """The service is asked before the log, which a retry of what is committed then need not read."""
        reply = self._ask_as_claimed()
        if reply.decision:
            self._history = self.precedent.history()
            # This very service may have committed the operation, or become its custodian, since it answered.
            if self._history.is_committed or (self._history.in_doubt_at and not reply.custodian):
                reply = self._ask_as_claimed()
        return reply

    def _ask_as_claimed(self) -> Reply:
        """An operation keeps the pseudonyms under which it was claimed, since those are what its receipt has."""
        if not (reply := self._ask(Decide(self.ask, is_preview=True))).secret_version:
            return reply
        self.ask = self.witness.ask = self.ask.under(reply.secret_version)
        try:
            self.terms |= self.ask.terms(self.witness.names)
        except TallystickError as error:
            raise Unknown("idempotency_conflict", f"another agent has claimed the operation: {error}") from None
        self.tool.aim(self.terms)
        return self._ask(Decide(self.ask, is_preview=True))

    def _ask(self, message: Decide) -> Reply:
        for attempt, pause in enumerate(pauses(), 1):
            try:
                reply = self.witness.port(message)
            except Rejected as error:
                raise Refused(_known(error.stop_reason), str(error)) from None
            except Unreachable as error:
                if attempt == ATTEMPTS:
                    raise Refused("timeout_exhausted", str(error)) from None
                time.sleep(pause)
            else:
                self.precedent.hear_decision(reply)
                return reply
        raise AssertionError

    def _learn_terms(self, reply: Reply) -> None:
        """The service supplies the effect's class and postcondition. All else it must have derived as we did."""
        if not reply.terms:
            return
        if self.action.commit and self.action.name == self.ask.action:  # With the action's own code, we can tell.
            expected = self.ask.postcondition(self.witness.names, self.action.expected(deepcopy(self.ask.proposal)))
            self.terms |= {"effect_class": self.action.declared_class, "expected_postcondition_digest": expected}
        if any(reply.terms.get(name) != self.terms[name] for name in self.terms.keys() - {"idempotency_key_hash"}):
            raise Refused("validation_failed", "the service has another pseudonym secret, or another `expect` or class")
        self.terms |= {name: reply.terms.get(name, "") for name in ("effect_class", "expected_postcondition_digest")}

    def _verified(self, decision: Json) -> Json:
        """A key that could not vouch for the receipt is found out here, before anything is committed."""
        if catalog.SERVICE_DECISION.schema.findings(decision):
            raise Refused("service_receipt_invalid", "the service's decision is malformed")
        self.witness.learn_of(decision["attestation"])
        trust = self.witness.trust
        for finding in statement.check(statement.examine(decision, trust), trust):
            raise Refused("service_receipt_invalid", f"in the service's decision, {finding.message}")
        is_ours = all(decision[name] == self.terms.get(name) for name in (*APPROVED_TERMS, "run_id"))
        if not is_ours or not self.witness.may_be_the_signer(decision["attestation"]):
            raise Refused("service_receipt_invalid", "the decision is on another effect, or under the agent's own key")
        if objection := trust.objection(decision["attestation"]["key_id"], "readback", time.time_ns()):
            raise Refused("service_receipt_invalid", f"the service's key {objection}")
        return decision

    def _kind(self, reply: Reply) -> tuple[str, str, str]:
        keys = self.witness.list_idempotency_keys(reply, self.terms["operation_id"])
        if (key := reply.idempotency_key or keys[0]) not in keys:
            raise Refused("service_receipt_invalid", "the service's idempotency key is that of another operation")
        self.terms["idempotency_key_hash"] = self.witness.names.at(self.ask.secret_version).of("idempotency_key", key)
        effect_class = self.terms["effect_class"]
        kind = "stage_write" if effect_class == "staged" else "commit_write"
        return kind, effect_class, self.terms["idempotency_key_hash"]

    def _approval(self, reply: Reply) -> Json | None:
        """A person's answer, if one is at hand or is needed."""
        if isinstance(self.approval, dict):
            return self.approval
        if reply.approval or not reply.decision:
            return None
        if self.ask.compensates:
            raise Refused("policy_denied", "a compensation cannot wait for a person")
        if self.mode == "cannot_wait":
            raise Refused("policy_denied", "SIGNED_APPROVAL_REQUIRED")
        request = self._records.request(self.ask, reply)
        answer = invoke(self.approval, request) if self.approval else None
        if answer is None:
            raise AwaitingApproval(request)
        if not isinstance(answer, dict):
            raise Refused("approval_identity_invalid", "an approval is what Approver.approve returns")
        return answer

    def _intend(self, reply: Reply) -> Commit:
        assert reply.decision
        assert reply.approval
        if self.is_cancelled():
            raise Refused("cancelled")
        self.allowance.require()
        commit = Commit(self.ask, str(uuid.uuid4()), reply.decision, reply.approval, custodian=reply.custodian)
        try:
            self._records.intent(commit, self.resource_queue.intent_fields if self.resource_queue else {})
        except TallystickError as error:
            raise Refused(
                "internal_error", f"the log cannot take the intent, so nothing was committed: {error}"
            ) from None
        self._check_other_intents(commit)
        return commit

    def _check_other_intents(self, commit: Commit) -> None:
        """Services with their own claims cannot stop one another. Of two intents, the later sees the earlier."""
        try:
            if self.precedent.history().in_doubt_at - {self._service}:
                raise Unknown("idempotency_conflict", _ELSEWHERE)
            if self.resource_queue:
                self.resource_queue.wait_for_turn(commit.intent_id, self.is_cancelled)
        except Stopped as stop:
            self._records.phase("refused", error_code=stop.stop_reason.upper())
            raise

    def _commit(self, commit: Commit) -> Reply:
        """A commit is safe to repeat. Tries are not counted while someone's request is with the target."""
        deadline, tries = time.monotonic() + self.action.timeout, 0
        for pause in pauses():
            if (reply := self._send(msgspec.structs.replace(commit, is_repeat=self.recovered))).state == "committed":
                return reply
            if reply.cause == "found_at_target":
                raise Unknown("idempotency_conflict", cause=reply.cause)
            tries += not (reply.busy and time.monotonic() < deadline)
            time.sleep(min(pause, POLL_SECONDS) if reply.cause == "resource_busy" else pause)
            if tries >= ATTEMPTS or self.is_cancelled():
                break
        ask, cause = self.ask, reply.cause
        settle = Settle(ask.action, commit.intent_id, self.terms, self._service, ask.secret_version, ask.run_id, ask)
        if (reply := self._send(settle, cause)).state == "committed":
            return reply
        detail = "nothing shows the effect yet, and nothing rules it out"
        raise Unknown("timeout_exhausted", detail, cause=reply.cause or (cause if cause == "claims_lost" else None))

    def _send(self, message: Commit | Settle, earlier_cause: str | None = None) -> Reply:
        try:
            reply = self.witness.port(message)
        except (Unreachable, Rejected):
            reply = Reply("unknown")
        if reply.state == "refused":
            # Only here. A repeat can be denied after the first send has committed, and then governs nothing.
            if reply.decision and not catalog.SERVICE_DECISION.schema.findings(reply.decision):
                self._records.decision(reply.decision)
            self.precedent.hear_refusal(reply)
            self._records.phase("refused", error_code=_known(reply.stop_reason).upper())
            raise Refused(_known(reply.stop_reason), cause=reply.cause or earlier_cause)
        if reply.state != "committed" and reply.cause != "resource_busy" and not self.recovered:
            self.recovered = True
            self._records.phase(
                "unknown", error_code="FOUND_AT_TARGET" if reply.cause == "found_at_target" else "TIMEOUT"
            )
        return reply

    def _confirm(self, reply: Reply) -> Done:
        intent = self._records.intended

        def intents() -> Iterator[Json]:
            yield from reversed(self.trail.intents)
            yield from self.logged_intents()  # Those of a process that ran it before this one.

        try:
            subject = self.witness.accept(reply, self.terms, intents)
        except Unknown:
            if intent:
                self._records.phase("unknown", error_code="SERVICE_RECEIPT_INVALID")
            raise
        assert reply.service_receipt
        repeated = not intent or subject["policy_decision_id"] != intent["policy_decision_id"]
        self.recovered &= not repeated
        phase = "repeated" if repeated else "recovered" if self.recovered else "committed"
        asked = self._records.committed(phase, reply.service_receipt)
        receipt, read = self.witness.read_back(reply.service_receipt, asked)
        if receipt["readback"]["status"] == "matched":
            self.trail.send(receipt)
            return Done(receipt, reply.result, repeated)

        # A mismatch that a later retry sees may be someone's deliberate change since, so it is left to a person.
        undo = None if repeated or self.ask.compensates else read.compensation
        receipt["compensation"]["status"] = "requested" if undo else receipt["compensation"]["status"]
        self.trail.send(receipt)
        compensation, said = None, "a person has to look"
        if undo:
            operation = self.terms["operation_id"]
            undoing = msgspec.structs.replace(
                self.ask, action=undo, key=operation, revision=None, compensates=operation
            )
            try:
                compensation, said = self.compensate(undoing), "it was compensated"
            except Stopped as stop:
                said = f"its compensation ended as {stop.stop_reason}, so a person has to look"
        mismatch = Mismatch("readback_mismatch", said)
        mismatch.receipt, mismatch.compensation = receipt, compensation
        raise mismatch


def _is_served_elsewhere(trust: Trust, decision: Json) -> bool:
    """Return whether the agent's own key signed `decision`, while a valid service key lists its action by name."""
    now = time.time_ns()
    return trust.keys[decision["attestation"]["key_id"]].self_attested and any(
        decision["action"] in (key.actions or ())
        and "commit" in key.purposes
        and not (key.self_attested or trust.is_revoked(key))
        and (key.not_after is None or now <= key.not_after)
        for key in trust.keys.values()
    )


def _known(stop_reason: str | None) -> str:
    """What a service says is recorded only if it is one of the contract's words for a failure."""
    return stop_reason if stop_reason in SHARED_STOP_REASONS and "completed" not in stop_reason else "internal_error"
