"""What a service checks for itself before it commits: ownership, policy, revision and approval."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.contract.statements import APPROVED_TERMS
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import Trust
from tallystick.evidence.statement import terms_of
from tallystick.service import approval, policy
from tallystick.service.action import Action, Decision, Declined, Request
from tallystick.service.claims import Session
from tallystick.service.identifiers import identifier
from tallystick.service.messages import Ask, Commit, Decide
from tallystick.service.notary import Notary
from tallystick.service.threads import invoke

logger = logging.getLogger("tallystick")


class Refusal(Exception):
    def __init__(self, stop_reason: str, decision: Json | None = None, *, cause: str | None = None) -> None:
        self.stop_reason, self.decision, self.cause = stop_reason, decision, cause


def complain(action: Action, what: str, error: BaseException) -> None:
    """By the exception's type alone, since its text is likely to hold the user's data."""
    logger.warning("%s of %s raised %s", what, action.name, type(error).__name__)


@dataclass
class Checks:
    action: Action
    session: Session
    notary: Notary
    names: Pseudonyms
    approvers: Callable[[], Trust]

    def terms(self, ask: Ask, request: Request) -> dict[str, str]:
        """All that is known of the receipt before a decision. Raises `Refusal` if the request is not a proper one."""
        try:
            if self.action.owner and identifier(invoke(self.action.owner, request), "the owner") != ask.tenant:
                raise Refusal("tenant_mismatch")
            if (expected := self.action.expected(request.proposal)) is None:
                raise Declined  # None is how `observe` says that nothing is there.
            postcondition = ask.postcondition(self.names, expected)
        except Refusal:
            raise
        except Exception as error:
            complain(self.action, "`owner` or `expect`", error)
            raise Refusal("validation_failed") from None
        known = {"effect_class": self.action.declared_class, "expected_postcondition_digest": postcondition}
        return ask.terms(self.names) | known

    def decide(self, message: Decide, request: Request, terms: Mapping[str, str]) -> tuple[Json, Json | None]:
        """The signed allow, and the approval that goes with it. None if a person has yet to give one."""
        given, decision = message.approval, policy.evaluate(self.action, request)
        signed = self._signed(decision, terms)
        if not decision.allow:
            raise Refusal("policy_denied", signed)
        try:
            self._require_fresh(request)
            if given is not None:  # Even if none is needed: a person's no stands.
                self._require_approved(given, message.ask, decision, request, terms)
        except Refusal as refusal:
            raise Refusal(refusal.stop_reason, signed) from None
        if given is not None or policy.needs_a_person(self.action, decision, request):
            return signed, given
        return signed, self.notary.statement(
            catalog.APPROVAL.name,
            terms,
            policy.revision_of(decision),
            approval_id=str(uuid.uuid4()),
            approver_hash=self.names.at(message.ask.secret_version).of("service", self.notary.issuer),
            decision="approved",
            automatic=True,
            expires_at=instants.to_text(time.time_ns() + int(self.action.approval_lifetime * instants.SECOND)),
        )

    def require_still_allowed(self, message: Commit, request: Request, terms: Mapping[str, str]) -> None:
        """Nothing that the agent says is believed: its decision must be ours, and the policy is asked once more."""
        cited, given = message.decision, message.approval
        if not self._is_ours(catalog.SERVICE_DECISION, cited, terms, ("run_id",)) or cited["decision"] != "allow":
            raise Refusal("policy_denied_at_commit")
        decision = policy.evaluate(self.action, request)
        if decision.allow:
            if policy.revision_of(decision) != cited["policy_revision"]:
                raise Refusal("stale_policy")
            self._require_fresh(request)
            if given.get("automatic") is not True:
                self._require_approved(given, message.ask, decision, request, terms)
            elif not self._is_ours(catalog.APPROVAL, given, terms, ()):
                raise Refusal("approval_identity_invalid")
            elif policy.needs_a_person(self.action, decision, request):
                raise Refusal("stale_policy")
            decision = policy.fulfil(self.action, decision, request)
        if not decision.allow:
            raise Refusal("policy_denied_at_commit", self._signed(decision, terms))

    def revision(self, request: Request) -> str | None:
        current = invoke(self.action.revision, request) if self.action.revision else None
        return None if current is None else identifier(current, "a revision")

    def _require_fresh(self, request: Request) -> None:
        if request.revision is None:
            return
        try:
            current = self.revision(request)
        except Exception as error:
            complain(self.action, "`revision`", error)
            raise Refusal("context_load_failed") from None
        if self.action.revision and current != request.revision:
            raise Refusal("stale_source_revision")

    def _require_approved(
        self, given: Json, ask: Ask, decision: Decision, request: Request, terms: Mapping[str, str]
    ) -> None:
        barred = [ask.principal(self.names, who) for who in (ask.caller, ask.agent) if who is not None]
        revision, lifetime = policy.revision_of(decision), self.action.approval_lifetime
        stop_reason = approval.objection(given, terms, revision, lifetime, self.approvers(), barred)
        if stop_reason in (None, "approval_rejected"):
            answered = instants.parse(given["occurred_at"]) // instants.MILLISECOND
            # Always under the first version, so that a person's no stands across a rotation of the secret.
            about = terms_of(terms if ask.secret_version == 1 else self.terms(ask.under(1), request))
            if stop_reason:
                self.session.keep_rejection(about, answered)
            elif answered <= (self.session.rejected_at(about) or 0):
                stop_reason = "approval_rejected"
        if stop_reason:
            raise Refusal(stop_reason)

    def _is_ours(
        self, kind: catalog.DocumentType, record: Json, terms: Mapping[str, str], also: tuple[str, ...]
    ) -> bool:
        return (
            not kind.schema.findings(record)
            and all(record[name] == terms[name] for name in (*APPROVED_TERMS, *also))
            and record["attestation"]["issuer"] == self.notary.issuer
            and self.notary.has_signed(record)
        )

    def _signed(self, decision: Decision, terms: Mapping[str, str]) -> Json:
        return self.notary.statement(
            catalog.SERVICE_DECISION.name,
            terms,
            policy.revision_of(decision),
            decision_id=str(uuid.uuid4()),
            **policy.fields_of(self.action.name, decision),
        )
