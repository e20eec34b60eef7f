"""The records that the guard leaves under an effect's tool call."""

import time
import uuid
from collections.abc import Callable

import msgspec

from tallystick.agent.trail import Trail, new_span
from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.service.messages import Ask, Commit, Reply

_OF_A_DECISION = (
    *("decision_id", "policy_id", "policy_version", "policy_digest", "decision", "obligations", "reason_code"),
    *("operation_id", "action", "resource_hash"),
)
_OF_AN_EFFECT = (
    *("operation_id", "action", "effect_class", "tenant_hash", "resource_hash", "proposal_digest"),
    *("idempotency_key_hash", "source_revision"),
)
_OUTCOMES = {"approval_rejected": "rejected", "approval_expired": "expired"}


def interaction_id(terms: dict[str, str]) -> str:
    """The same for a tool that is restarted from its top, and new when its arguments are edited."""
    return str(uuid.uuid5(uuid.UUID(terms["run_id"]), terms["operation_id"] + terms["proposal_digest"]))


class EffectRecords:
    def __init__(self, trail: Trail, tool_span: str, terms: dict[str, str]) -> None:
        self._trail, self._span, self._terms = trail, tool_span, terms
        self._attempt: Json = {"intent_id": str(uuid.uuid4())}
        self._asked_a_person = False
        self.intended: Json | None = None
        self.custodian = ""
        """Added to the service's name, it says whose claims have the operation."""

    def decision(self, signed: Json) -> None:
        fields = {name: signed[name] for name in _OF_A_DECISION} | self._trail.principals
        self._trail.send(self._trail.event(catalog.DECISION.name, fields, self._span))

    def request(self, ask: Ask, reply: Reply) -> Json:
        """Records that a person is asked, and returns what they need to answer and the run needs to resume."""
        assert reply.decision
        trail, self._asked_a_person = self._trail, True
        expires_at = instants.to_text(time.time_ns() + int(reply.approval_lifetime * instants.SECOND))
        approval_id = interaction_id(self._terms)
        record_interaction(self._trail, approval_id, "requested", automatic=False, expires_at=expires_at)
        raw: Json = msgspec.json.decode(msgspec.json.encode(ask))
        return raw | {
            "format": 1,
            "approval_id": approval_id,
            "expires_at": expires_at,
            "expected_postcondition_digest": self._terms["expected_postcondition_digest"],
            "policy_revision": reply.decision["policy_revision"],
            "workflow": trail.workflow,
            "actor_mode": trail.parties.actor_mode,
            "autonomy_level": trail.parties.autonomy_level,
        }

    def answer(self, approval: Json | None, stop_reason: str | None) -> None:
        """What came of an approval. Nothing is taken from one that the service has not found authentic."""
        if approval is None or catalog.APPROVAL.schema.findings(approval):
            if self._asked_a_person:
                record_interaction(self._trail, interaction_id(self._terms), "completed", automatic=False)
        elif stop_reason is None or stop_reason in _OUTCOMES:
            person = {} if approval["automatic"] else {"person_hash": approval["approver_hash"]}
            outcome = _OUTCOMES.get(stop_reason or "", "approved")
            record_interaction(self._trail, approval["approval_id"], outcome, automatic=approval["automatic"], **person)
            if outcome == "rejected":
                self._trail.send(approval)
        elif not approval["automatic"]:
            record_interaction(self._trail, interaction_id(self._terms), "completed", automatic=False)

    def declined(self) -> None:
        """A no that nobody signed, so it names nobody."""
        record_interaction(self._trail, interaction_id(self._terms), "rejected", automatic=False)

    def intent(self, commit: Commit, extra_fields: Json) -> None:
        """With all that was sent before it. Raises unless the log itself has it."""
        self._attempt = {
            "intent_id": commit.intent_id,
            "policy_decision_id": commit.decision["decision_id"],
            "policy_revision": commit.decision["policy_revision"],
            "approval_id": commit.approval["approval_id"],
            "issuer": commit.decision["attestation"]["issuer"] + self.custodian,
        }
        event = self._event("intent", extra_fields)
        try:
            self._trail.courier.require([commit.decision, commit.approval, event])
        except BaseException:
            # It may have been stored all the same. Its sequence number is used either way.
            self._trail.send(event | {"phase": "refused", "error_code": "INTERNAL_ERROR", "span_id": new_span()})
            raise
        self.intended = event
        self._trail.intents.append(event)

    def phase(self, phase: str, **fields: str) -> None:
        self._trail.send(self._event(phase, fields))

    def committed(self, phase: str, service_receipt: Json) -> Callable[[str, str], None]:
        """Records the commit, and returns what records its readback."""
        subject, started = service_receipt["subject"], time.time_ns()
        self._terms["idempotency_key_hash"] = subject["idempotency_key_hash"]
        event = self._event(phase, commit_fields(service_receipt, self.custodian))
        self._trail.send(event)

        def asked(request_id: str, status: str) -> None:
            fields = readback_fields(subject, request_id, status, started)
            self._trail.send(self._trail.event(catalog.READBACK.name, fields, event["span_id"], started))

        return asked

    def _event(self, phase: str, fields: Json) -> Json:
        stated = {name: self._terms[name] for name in _OF_AN_EFFECT} | self._attempt | {"phase": phase}
        return self._trail.event(catalog.EFFECT.name, stated | fields, self._span)


def record_interaction(trail: Trail, identity: str, outcome: str, **more: object) -> None:
    fields = {"interaction_id": identity, "kind": "approval", "outcome": outcome, **more}
    trail.send(trail.event(catalog.HUMAN.name, fields, trail.root))


def commit_fields(service_receipt: Json, custodian: str) -> Json:
    return {
        "issuer": service_receipt["issuer"] + custodian,
        "effect_id": service_receipt["subject"]["effect_id"],
        "service_receipt_digest": service_receipt["subject_digest"],
    }


def readback_fields(subject: Json, request_id: str, status: str, started: int) -> Json:
    return {
        "operation_id": subject["operation_id"],
        "effect_id": subject["effect_id"],
        "readback_request_id": request_id,
        "status": status,
        "duration_ms": max(0, time.time_ns() - started) // instants.MILLISECOND,
    }
