"""One action's side of the protocol: decide, commit once, settle a doubt, read back.

Invariants:
- The target is sent nothing until a claim is durable, and a claim is made only if every check holds at that moment.
- No other operation on the resource is sent between the last policy check and the commit.
- The target is observed before each send, because claims can be lost. What it shows then is never confirmed.
- In the target's own database, the claim and the change commit together. An action is stopped from parting them.
- A claim in doubt is sent again only while the target honours its idempotency key.
- A doubt is settled only by an observation under that key, or by the target's promise never to commit under it.
- "Refused" is said only in the transaction that buries the intent, so that no late copy of it can commit.
- Whatever is signed as committed enters the outbox in the same transaction.
"""

import sys
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import msgspec

from tallystick.contract import catalog, instants
from tallystick.crypto.trust import Trust
from tallystick.log.claim_tables import TriedToEndTheTransaction
from tallystick.service.action import PENDING, Declined, Request
from tallystick.service.checks import Checks, Refusal, complain
from tallystick.service.claims import Claim, Opening
from tallystick.service.conflicts import Conflicts
from tallystick.service.identity import Identity, derive_idempotency_key, derive_identity
from tallystick.service.messages import Ask, Commit, Decide, ReadBack, Reply, Settle
from tallystick.service.notary import Notary
from tallystick.service.resend import may_resend, read_clocks
from tallystick.service.target import Target, as_json, has_terms
from tallystick.service.threads import invoke


class _CommitFailed(Refusal):
    """The `commit` of an action with a `database` raised. It may have written outside the claim's transaction."""


class Desk:
    def __init__(self, target: Target, notary: Notary, approvers: Callable[[], Trust]) -> None:
        self.target, self.notary = target, notary
        self.action, self.session, self.names = target.action, target.session, target.names
        self._checks = Checks(self.action, self.session, notary, self.names, approvers)
        self._has_called_commit = False

    def decide(self, message: Decide) -> Reply:
        ask = message.ask
        try:
            terms = self._derive_terms(ask)
        except Refusal as refusal:
            return Reply("refused", refusal.stop_reason)
        conflicts = self._lock_conflicts(ask, terms["operation_id"])
        claim = self._find_active_claim(terms["operation_id"], may_void=False)
        if claim and claim.secret_version != ask.secret_version:
            return Reply("refused", "idempotency_conflict", in_doubt=True, secret_version=claim.secret_version)
        if claim and not has_terms(claim, terms):
            return msgspec.structs.replace(_describe_conflict(claim), terms=terms)
        if claim and claim.state == "committed":
            # No policy is asked. It might now deny, and "nothing happened" would be a lie.
            return msgspec.structs.replace(self._describe_commit(claim), terms=terms)
        generation = self.get_next_generation(terms["operation_id"])
        reply = Reply("allowed", terms=terms, in_doubt=claim is not None, generation=generation)
        try:
            request = self.target.build_request(ask, generation, claim.key_scheme if claim else None)
            if not claim:
                conflicts.require_unambiguous()
                self._check_resource(conflicts, is_resend=False)
            self.target.require_compensation_due(request)
            reply.decision, reply.approval = self._checks.decide(message, request, terms)
            reply.approval_lifetime, reply.idempotency_key = self.action.approval_lifetime, request.idempotency_key
            if reply.approval and not (claim or message.is_preview):
                self._prepare_operation(ask, terms, conflicts.identity)
        except Refusal as refusal:
            reply.state, reply.stop_reason, reply.decision = "refused", refusal.stop_reason, refusal.decision
            reply.cause = refusal.cause
            reply.in_doubt |= refusal.cause == "claimed_under_another_secret"
        return reply

    def commit(self, message: Commit) -> Reply:
        terms = message.ask.terms(self.names)
        conflicts = self._lock_conflicts(message.ask, terms["operation_id"])
        try:
            # In the target's own database, the checks, the claim and the change are one transaction.
            with self.session.transaction() if self.action.database else nullcontext():
                terms = self._derive_terms(message.ask)
                if reply := self._attempt_commit(message, terms, conflicts):
                    return reply
        except Refusal as refusal:
            self._recover_session(conflicts)
            if isinstance(refusal, _CommitFailed):
                self._claim_partial_commit(message, terms, conflicts.identity)
            if refusal.decision:
                with self.session.transaction():
                    self.session.post(refusal.decision)
            is_first_copy = not (message.is_repeat or self._has_called_commit)
            if is_first_copy and self.action.observe_before_commit and not refusal.cause:
                # The network may have delayed this copy until another was sent and its claim was rolled back.
                self._search_for_lost_claim(conflicts.operation, message.intent_id, message.ask.run_id)
            reply = self._answer_commit(message, terms, refusal.stop_reason)
            reply.decision = refusal.decision
            if reply.state == "refused" and not reply.cause:
                reply.cause = refusal.cause
                reply.in_doubt |= refusal.cause == "claimed_under_another_secret"
            return reply
        except Exception:
            if self.action.database and self._has_called_commit:  # For example, a deferred constraint failed.
                self._recover_session(conflicts)
                self._claim_partial_commit(message, terms, conflicts.identity)
            raise
        return self._answer_commit(message, terms, "timeout_exhausted")

    def settle(self, message: Settle) -> Reply:
        operation = message.terms["operation_id"]
        self.lock_stored_claim(operation)
        self._find_active_claim(operation, may_void=True)
        if cause := self._search_for_lost_claim(operation, message.intent_id, message.run_id):
            return Reply("unknown", cause=cause)
        return self._answer_intent(message.intent_id, message.terms, "timeout_exhausted", message.secret_version)

    def read_back(self, message: ReadBack) -> Reply:
        claim = self.lock_stored_claim(message.operation_id)
        opening = claim and self.target.load_opening(claim)
        if not claim or not claim.service_receipt or not opening:
            return Reply("refused", "readback_denied")
        asked = {
            "run_id": message.run_id,
            "readback_request_id": message.request_id,
            "requested_at": message.requested_at,
        }
        undo = self.action.compensation()
        reply = Reply("pending", settle=self.action.settle, compensation=undo.name if undo else None)
        try:
            request = self.target.build_request(opening.ask, claim.generation, claim.key_scheme)
            seen = invoke(self.action.observe, request)
            if seen is not PENDING:
                revision = opening.ask.revision_name(self.names, self._checks.revision(request))
                observed = opening.ask.postcondition(self.names, seen)
                reply.readback = self.notary.readback(claim.service_receipt["subject"], asked, revision, observed)
                reply.state = "read"
        except PermissionError:
            return Reply("refused", "readback_denied")
        except Exception as error:
            complain(self.action, "The readback", error)
            reply.state = "unknown"
        return reply

    def look_again(self, claim: Claim) -> None:
        self.session.lock_operation(claim.operation, claim.identity)
        self._find_active_claim(claim.operation, may_void=False)

    def discard_prepared_opening(self, claim: Claim) -> None:
        """Delete the raw values of a prepared claim, unless it has changed since it was read."""
        self.session.lock_operation(claim.operation, claim.identity)
        with self.session.transaction():
            if self.session.find_prepared(claim.operation) == claim:
                self.session.delete_opening(claim)

    def lock_stored_claim(self, operation: str) -> Claim | None:
        """Return the operation's latest claim in any state, and let later transactions lock it and its resource."""
        claim = self.session.latest(operation) or self.session.find_prepared(operation)
        self.session.lock_operation(operation, claim.identity if claim else None)
        return claim

    def get_next_generation(self, operation: str) -> int:
        latest = self.session.latest(operation)
        return latest.generation + (latest.state == "void") if latest else 0

    def _lock_conflicts(self, ask: Ask, operation: str) -> Conflicts:
        identity = derive_identity(ask, self.names, is_in_target=bool(self.action.database))
        self.session.lock_operation(operation, identity)
        return Conflicts(self.action, self.session, operation, identity)

    def _recover_session(self, conflicts: Conflicts) -> None:
        self.session.start_afresh()
        self.session.lock_operation(conflicts.operation, conflicts.identity)

    def _prepare_operation(self, ask: Ask, terms: dict[str, str], identity: Identity) -> None:
        """Store what `settle` needs to tell an intent that never arrived from one whose claim was lost."""
        operation, session = terms["operation_id"], self.session
        with session.transaction():
            if not session.latest(operation):
                session.create_custodian(operation)
                claim = self._build_claim(ask, "", terms, 0, identity)
                claim.state = "prepared"
                self.target.save_opening(claim, Opening(ask))
                session.keep(claim)

    def _check_resource(self, conflicts: Conflicts, *, is_resend: bool) -> bool:
        """Return whether another operation on the resource is being sent now.

        Raises:
            Refusal: Another operation of this action is in doubt, so the policy cannot know the resource's total.
        """
        doubts = conflicts.list_doubts()
        for claim in () if is_resend else doubts:  # Or two doubts of format 1 would block each other.
            # The policy can read an effect that was only found at the target, as it can a committed one.
            is_only_found = claim.is_found and not claim.sends
            if not (claim.is_busy or is_only_found) and claim.subject["action"] == self.action.name:
                current = self._find_active_claim(claim.operation, may_void=False)
                if current and current.state == "doubt" and not current.is_busy:
                    raise Refusal("idempotency_conflict", cause="resource_in_doubt")
        return any(claim.is_busy for claim in doubts and conflicts.list_doubts())

    def _attempt_commit(self, message: Commit, terms: dict[str, str], conflicts: Conflicts) -> Reply | None:
        """Return None if the stored state is the answer."""
        operation, identity, session = terms["operation_id"], conflicts.identity, self.session
        doubted = self._find_active_claim(operation, may_void=False)
        if doubted and not (has_terms(doubted, terms) and may_resend(doubted, self.action, session)):
            return None
        if session.tombstone(message.intent_id):
            return None
        # Every send raises the resource's sequence, so an equal one below shows that the policy saw all sends.
        sequence = session.get_last_sequence(identity)
        if self._check_resource(conflicts, is_resend=bool(doubted)):
            return Reply("unknown", busy=True, cause="resource_busy")
        generation, key_scheme = self.get_next_generation(operation), doubted.key_scheme if doubted else None
        request = self.target.build_request(message.ask, generation, key_scheme)
        self.target.require_compensation_due(request)
        self._checks.require_still_allowed(message, request, terms)
        own_key = request.idempotency_key if doubted else None  # An effect under it would be this claim's own.
        is_found = self.action.observe_before_commit and self.target.shows_any_effect(message.ask, generation, own_key)

        with session.transaction():
            latest = session.latest(operation)
            active = latest if latest and latest.state != "void" else None
            if active != doubted or session.tombstone(message.intent_id):
                return None  # Another message got here first.
            if generation != self.get_next_generation(operation) or sequence != session.get_last_sequence(identity):
                return Reply("unknown", busy=True, cause="resource_busy")
            if doubted and not may_resend(doubted, self.action, session):
                return None
            if not doubted:
                conflicts.require_unambiguous()
            claim = doubted or self._create_claim(message, terms, generation, identity)
            claim.sequence, claim.is_found = sequence + 1, is_found
            if not is_found:
                claim.sends += 1
                claim.busy_until = time.time_ns() + int(self.action.timeout * instants.SECOND)
            session.keep(claim)
        if is_found:
            return None
        self._has_called_commit = True
        send = self._change_database if self.action.database else self._send_to_target
        return send(claim, self.target.build_request(message.ask, generation, key_scheme))

    def _build_claim(
        self, ask: Ask, intent_id: str, subject: Mapping[str, str], generation: int, identity: Identity
    ) -> Claim:
        return Claim(
            operation=subject["operation_id"],
            generation=generation,
            state="doubt",
            intent_id=intent_id,
            subject=dict(subject),
            first_sent=time.time_ns(),
            secret_version=ask.secret_version,
            key_scheme=self.target.key_scheme,
            identity=identity,
        )

    def _create_claim(self, message: Commit, terms: dict[str, str], generation: int, identity: Identity) -> Claim:
        """Store the opening and post the cited records. The caller stores the claim in the same transaction."""
        ask = message.ask
        key = derive_idempotency_key(ask, terms["operation_id"], self.target.key_scheme, generation)
        subject = terms | {
            "effect_id": str(uuid.uuid4()),
            "idempotency_key_hash": self.names.at(ask.secret_version).of("idempotency_key", key),
            "policy_decision_id": message.decision["decision_id"],
            "policy_revision": message.decision["policy_revision"],
            "approval_id": message.approval["approval_id"],
        }
        claim = self._build_claim(ask, message.intent_id, subject, generation, identity)
        claim.first_sent_clocks = read_clocks(self.session)
        is_named = message.approver and ask.principal(self.names, message.approver) == message.approval["approver_hash"]
        self.target.save_opening(claim, Opening(ask, approver=message.approver if is_named else None))
        self.session.post(message.decision, message.approval)
        return claim

    def _send_to_target(self, claim: Claim, request: Request) -> Reply | None:
        try:
            result = invoke(self.action.commit, request)
        except BaseException as error:
            declined = isinstance(error, Declined)
            if isinstance(error, Exception) and not declined:
                complain(self.action, "The commit", error)
            with self.session.transaction():
                now = self.session.again(claim)
                if now.state == "doubt" and now.sends == claim.sends:
                    now.busy_until = 0
                    # A no to a second send says nothing of the first, which may still be on its way.
                    if declined and now.sends == 1:
                        now.state = "void"
                        self.session.bury(claim.intent_id, "validation_failed")
                    self.session.keep(now)
            if not isinstance(error, Exception):
                raise
            return None
        return msgspec.structs.replace(self._describe_commit(self._confirm(claim, result)), result=result)

    def _change_database(self, claim: Claim, request: Request) -> Reply:
        """In the claim's own transaction, so leaving that with an exception undoes it all."""
        callers = sys.exception()
        self.session.mark()
        try:
            with self.session.latched():
                result = invoke(self.action.commit, request)
            self.session.keep_since_the_mark()
        except Exception as error:
            _free_cursors(error, callers)
            is_whole = self.session.go_back_to_the_mark()
            if not isinstance(error, Declined):
                complain(self.action, "The commit", error if is_whole else TriedToEndTheTransaction())
                raise _CommitFailed("internal_error") from None
            # A decline because the resource already has the expected state must not be taken for an effect.
            is_believed = is_whole and self.action.observe_scope == "resource"
            raise (Refusal if is_believed else _CommitFailed)("validation_failed") from None
        return msgspec.structs.replace(self._describe_commit(self._confirm(claim, result)), result=result)

    def _claim_partial_commit(self, message: Commit, terms: dict[str, str], identity: Identity) -> None:
        """Put the operation in doubt unless `observe` rules out that the failed `commit` left an effect."""
        operation, target = terms["operation_id"], self.target
        shows_effect = target.shows_effect if self.action.observe_scope == "key" else target.shows_expected_state
        with self.session.transaction():
            latest, generation = self.session.latest(operation), self.get_next_generation(operation)
            if latest and latest.state != "void":
                return
            self.session.mark()
            try:
                if not shows_effect(target.build_request(message.ask, generation)):
                    return
            except Exception as error:
                complain(self.action, "Looking for what a failed commit left", error)
                self.session.go_back_to_the_mark()
            claim = self._create_claim(message, terms, generation, identity)
            claim.sequence = self.session.get_last_sequence(identity) + 1
            self.session.keep(claim)

    def _search_for_lost_claim(self, operation: str, intent_id: str, run_id: str | None) -> str | None:
        """For an intent with no claim: return why an effect is not ruled out, or store a claim on one that is shown."""
        stored = self.lock_stored_claim(operation)
        if (stored and stored.state in ("doubt", "committed")) or self.session.tombstone(intent_id):
            return None
        if not stored or not (opening := self.target.load_opening(stored)):
            return "claims_lost"
        try:
            if not self.target.shows_any_effect(opening.ask, self.get_next_generation(operation)):
                return None
        except Refusal as refusal:
            return refusal.cause
        with self.session.transaction():
            latest = self.session.latest(operation)
            if not latest or latest.state == "void":
                subject = stored.subject | {"run_id": run_id or stored.subject["run_id"]}
                generation, identity = self.get_next_generation(operation), stored.identity or Identity()
                claim = self._build_claim(opening.ask, intent_id, subject, generation, identity)
                claim.sequence, claim.is_found = self.session.get_last_sequence(identity) + 1, True
                self.target.save_opening(claim, Opening(opening.ask))
                self.session.keep(claim)
        return None

    def _answer_commit(self, message: Commit, terms: Mapping[str, str], stop_reason: str) -> Reply:
        """Like `_answer_intent`. If the intent may have been sent, its claim may have been rolled back since."""
        ask = message.ask
        may_be_sent = message.is_repeat or (self._has_called_commit and not self.action.database)
        if may_be_sent and (cause := self._search_for_lost_claim(terms["operation_id"], message.intent_id, ask.run_id)):
            return Reply("unknown", cause=cause)
        return self._answer_intent(message.intent_id, terms, stop_reason, ask.secret_version)

    def _answer_intent(
        self, intent_id: str, terms: Mapping[str, str], stop_reason: str, secret_version: int | None
    ) -> Reply:
        """Return what has become of the operation. If it is not this intent's to have, the intent is buried."""
        with self.session.transaction():
            claim = self.session.latest(terms["operation_id"])
            if not claim or claim.state == "void":
                return Reply("refused", self.session.bury(intent_id, stop_reason))
            if claim.is_found:
                return Reply("unknown", "idempotency_conflict", cause="found_at_target")
            if not has_terms(claim, terms):
                reply = _describe_conflict(claim)
                reply.stop_reason = self.session.bury(intent_id, "idempotency_conflict")
                # Under another version of the secret, the claim may be for this very effect.
                reply.in_doubt |= secret_version not in (None, claim.secret_version)
                return reply
            if claim.state == "committed":
                return self._describe_commit(claim)
            return Reply("unknown", stop_reason, busy=claim.is_busy)

    def _confirm(self, claim: Claim, result: Any = None) -> Claim:
        with self.session.transaction():
            claim = self.session.again(claim)
            if claim.state != "committed":
                claim.state, claim.service_receipt = "committed", self.notary.service_receipt(claim.subject)
                self.session.keep(claim)
                record = {"schema_version": "1.0.0", "record_type": catalog.SERVICE_COMMIT.name}
                self.session.post(record | {"service_receipt": claim.service_receipt})
            if (kept := as_json(result)) is not None and (opening := self.session.opening(claim)):
                self.target.save_opening(claim, msgspec.structs.replace(opening, result=kept))
        return claim

    def _find_active_claim(self, operation: str, *, may_void: bool) -> Claim | None:
        """Return the claim that is committed or in doubt, after asking the target about one that is in doubt."""
        claim = self.session.latest(operation)
        if not claim or claim.state != "doubt" or claim.is_found or not (opening := self.target.load_opening(claim)):
            return None if not claim or claim.state == "void" else claim
        try:
            request = self.target.build_request(opening.ask, claim.generation, claim.key_scheme)
            if self.action.observe_scope == "key" and self.target.shows_effect(request):
                return self._confirm(claim)
            if not self.action.void or claim.is_busy or (not may_void and may_resend(claim, self.action, self.session)):
                return claim
            if invoke(self.action.void, request) is not True:
                return claim
        except Exception as error:
            complain(self.action, "Settling a doubt", error)
            return claim
        with self.session.transaction():
            now = self.session.again(claim)
            if now.state == "doubt" and now.sends == claim.sends:
                now.state = "void"
                self.session.keep(now)
                self.session.bury(claim.intent_id, "timeout_exhausted")
        return None if now.state == "void" else now

    def _describe_commit(self, claim: Claim) -> Reply:
        reply = Reply(
            "committed", service_receipt=claim.service_receipt, intent_id=claim.intent_id, generation=claim.generation
        )
        if opening := self.target.load_opening(claim):
            reply.result = opening.result
            reply.idempotency_key = derive_idempotency_key(
                opening.ask, claim.operation, claim.key_scheme, claim.generation
            )
        return reply

    def _derive_terms(self, ask: Ask) -> dict[str, str]:
        return self._checks.terms(ask, self.target.build_request(ask, 0))


def _describe_conflict(claim: Claim) -> Reply:
    """Return the refusal of a request whose operation has `claim`, with other terms."""
    cause = "already_committed" if claim.state == "committed" else "found_at_target" if claim.is_found else None
    return Reply("refused", "idempotency_conflict", cause=cause, in_doubt=claim.state == "doubt")


def _free_cursors(error: BaseException | None, callers: BaseException | None) -> None:
    """An unfinished one holds a lock for as long as a traceback holds it. The caller's own error is left alone."""
    while error is not None and error is not callers:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
