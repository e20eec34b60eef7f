"""Generated telemetry of a refund agent, for the demo, the tests and the benchmarks.

It also shows what a producer has to emit. Everything follows from the seed, the signing keys included,
so none of these keys is fit for real use.
"""

import random
import uuid
from datetime import UTC, datetime, timedelta
from types import EllipsisType
from typing import Any, Self

from tallystick.contract.findings import Json
from tallystick.contract.receipt import BOUND_FIELDS
from tallystick.crypto.attestation import attest
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import key_entry
from tallystick.evidence.receipt import readback_subject

WORKFLOW = "customer_refund_resolution"
CHARTER = f'[workflows.{WORKFLOW}]\nverifiers = ["payments", "quality-review"]\nactions = ["refund"]\n'
COMPONENTS = {
    "agent_system": "customer_refund_agent",
    "workflow": WORKFLOW,
    "ontology": "orders_and_payments",
    "policy_bundle": "refund_guardrail_policy",
    "prompt_bundle": "refund_prompt_bundle",
    "model_route": "refund_model_route",
    "tool_bundle": "refund_tool_bundle",
    "runtime": "customer_refund_example_runtime",
}
STATES = (
    *("received", "evidence_loaded", "proposed", "validated", "stage_authorized", "staged", "approved"),
    *("commit_authorized", "committed", "readback_verified"),
)

Parent = str | EllipsisType | None
"""A span's id, or None, or `...` for the run's root."""


class Shop:
    """A deployment: tenants, releases, a payment service and a reviewer."""

    def __init__(
        self, seed: int = 0, *, tenants: int = 3, releases: int = 1, start: datetime = datetime(2026, 9, 1, tzinfo=UTC)
    ) -> None:
        self.random = random.Random(seed)
        self.clock = start
        self.names = Pseudonyms(self.random.randbytes(32))
        self.payments = PrivateKey(seed=self.random.randbytes(32), key_id="payments-2026")
        self.reviewer = PrivateKey(seed=self.random.randbytes(32), key_id="quality-review-2026")
        self.tenants = [f"shop-{number}" for number in range(tenants)]
        self.releases = [(self.digest(), self._components(number)) for number in range(releases)]

    @property
    def trust(self) -> Json:
        payments = key_entry(self.payments, "payments", ["commit", "readback"]) | {"actions": ["refund"]}
        return {"keys": [payments, key_entry(self.reviewer, "quality-review", ["verify"])]}

    def now(self) -> str:
        self.clock += timedelta(milliseconds=self.random.randrange(1, 400))
        return self.clock.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def uuid(self) -> str:
        return str(uuid.UUID(bytes=self.random.randbytes(16), version=4))

    def digest(self) -> str:
        return "sha256:" + self.random.randbytes(32).hex()

    def _components(self, number: int) -> Json:
        version = f"1.{number}.0"
        return {part: {"id": name, "version": version, "digest": self.digest()} for part, name in COMPONENTS.items()}

    def refund(
        self, *, approver: str | None = None, observed: Json | None = None, decision: str = "allow", **who: str
    ) -> "Run":
        """A whole run, with every record that the contract asks for."""
        run = Run(self, **who)
        run.state("received")
        run.context()
        run.inference()
        run.tool("lookup_order", candidates=["lookup_order", "refund", "escalate"])
        run.inference()
        if decision == "deny":
            run.decide(run.tool("refund", status="denied", writes=True), "deny")
            return run.end("policy_denied")
        if approver:
            run.human("approved", person=approver)
        receipt = run.effect(observed=observed)
        matched = receipt["readback"]["status"] == "matched"
        return run.end("completed" if matched else "readback_mismatch", accepted=matched)

    def retry(self, first: "Run") -> "Run":
        """A later run that is handed the first one's receipt, and reads it back again."""
        run = Run(self, tenant=first.tenant, order=first.order)
        run.state("received")
        run.inference()
        run.effect(earlier=first.receipts[0])
        return run.end("completed", accepted=True)

    def transitions(self, *, stop_after: int | None = None) -> "Run":
        """A run as the contract's reference loop reports it: a chain of transitions, and a receipt."""
        run = Run(self)
        parent: str | None = None
        for state in STATES[:stop_after]:
            parent = run.state(state, parent=parent, details=run.details(state))["span_id"]
        stop_reason = "validation_failed" if stop_after else "completed"
        run.state("ended", parent=parent, stop_reason=stop_reason, accepted=not stop_after)
        return run


class Run:
    """Each method adds records to `records`."""

    def __init__(self, shop: Shop, *, tenant: str | None = None, order: str | None = None) -> None:
        self.shop = shop
        self.records: list[Json] = []
        self.receipts: list[Json] = []
        self.id, self.trace, self.root = shop.uuid(), shop.digest()[-32:], shop.digest()[-16:]
        self.tenant = tenant or shop.random.choice(shop.tenants)
        self.order = order or f"order-{shop.random.randrange(10**12)}"
        self.release, self.components = shop.random.choice(shop.releases)
        self.started, self.sequence, self.cost = shop.now(), 0, 0.0
        self.operation = self.pseudonym("operation", ["refund", self.order])
        self.resource = self.pseudonym("resource", self.order)
        self.who = {
            "tenant_hash": shop.names.of("tenant", self.tenant),
            "agent_principal_hash": shop.names.of("principal", "refund-agent"),
            "caller_principal_hash": self.pseudonym("principal", f"clerk-{shop.random.randrange(10**6)}"),
        }

    def pseudonym(self, kind: str, value: Any) -> str:
        return self.shop.names.of(kind, value, tenant=self.tenant)

    def event(self, name: str, fields: Json, parent: Parent = ...) -> Json:
        self.sequence += 1
        event = {
            "schema_version": "1.0.0",
            "event_name": name,
            "occurred_at": self.shop.now(),
            "run_id": self.id,
            "trace_id": self.trace,
            "span_id": self.shop.digest()[-16:],
            "parent_span_id": self.root if parent is ... else parent,
            "operation_id": self.operation,
            "release_digest": self.release,
            "retention_class": "write_audit",
            "sequence": self.sequence,
        } | fields
        self.records.append(event)
        return event

    def state(
        self,
        state: str,
        *,
        parent: Parent = ...,
        details: Json | None = None,
        stop_reason: str | None = None,
        accepted: bool = False,
    ) -> Json:
        telemetry: Json = {
            "agent.run.id": self.id,
            "agent.operation.id": self.operation,
            "agent.release.digest": self.release,
            "agent.system.id": self.components["agent_system"]["id"],
            "agent.system.version": self.components["agent_system"]["version"],
            "agent.workflow.id": WORKFLOW,
            "agent.workflow.state": state,
            "agent.tenant.hash": self.who["tenant_hash"],
            "agent.principal.id_hash": self.who["agent_principal_hash"],
            "agent.caller.id_hash": self.who["caller_principal_hash"],
            "agent.actor.mode": "interactive_delegated",
            "agent.autonomy.level": "execute_reversible",
            "agent.steps.count": self.sequence + 1,
        }
        fields: Json = {
            "schema_version": "1.2.0",
            "component_versions": self.components,
            "actor_mode": "interactive_delegated",
            "state": state,
            "details": details or {},
            "telemetry": telemetry,
        }
        if stop_reason:
            fields["stop_reason"] = telemetry["agent.stop.reason"] = stop_reason
            telemetry["agent.cost.usd"] = round(self.cost or self.shop.random.uniform(0.01, 0.3), 6)
            telemetry["agent.accepted_outcome"] = accepted
        event = self.event("agent.state.transition", fields, parent)
        del event["sequence"]
        return event

    def details(self, state: str) -> Json:
        shop = self.shop
        if state == "evidence_loaded":
            return {
                "source_revisions": [{"source_id": s, "revision_digest": shop.digest()} for s in ("order", "terms")]
            }
        if state in ("stage_authorized", "approved", "commit_authorized"):
            return {"decision_references": [{"decision_type": "authorization", "decision_id": shop.uuid()}]}
        if state == "staged":
            staged = {"artifact_type": "proposal", "artifact_id_hash": shop.digest(), "content_digest": shop.digest()}
            return {"artifact_references": [staged]}
        if state == "committed":
            receipt = self.read_back(self.commit(shop.uuid()))
            digest = receipt["service_receipt"]["subject_digest"]
            return {"effect_reference": {"effect_id": receipt["effect_id"], "service_receipt_digest": digest}}
        return {}

    def context(self) -> Json:
        sources = [{"source_id": "order", "revision_digest": self.shop.digest()}]
        return self.event("agent.context.build", {"status": "ok", "source_revisions": sources, "duration_ms": 12})

    def inference(self, *, priced: bool = True) -> Json:
        tokens_in, tokens_out = self.shop.random.randrange(800, 3000), self.shop.random.randrange(20, 200)
        fields: Json = {"status": "ok", "model": "small-model-1", "duration_ms": self.shop.random.randrange(300, 2000)}
        fields |= {"input_tokens": tokens_in, "output_tokens": tokens_out}
        if priced:
            fields["cost_usd"] = round(tokens_in * 3e-6 + tokens_out * 15e-6, 6)
            self.cost += fields["cost_usd"]
        return self.event("gen_ai.inference", fields)

    def tool(self, name: str, *, status: str = "ok", writes: bool = False, candidates: list[str] | None = None) -> Json:
        fields: Json = {
            "agent.tool.id": name,
            "agent.tool.version": "1.0.0",
            "agent.tool.kind": "commit_write" if writes else "query",
            "agent.tool.effect_class": "reversible" if writes else "none",
            "agent.tool.attempt": 1,
            "agent.tool.duration_ms": self.shop.random.randrange(5, 200),
            "agent.tool.status": status,
        }
        if candidates:
            fields["agent.tool.candidates"] = candidates
        if status == "ok" and not writes:
            fields["result_digest"] = self.pseudonym("result", [name, self.order])
        return self.event("agent.tool.call", fields)

    def decide(self, tool: Json, decision: str = "allow") -> Json:
        fields: Json = {
            "decision_id": self.shop.uuid(),
            "policy_id": "refund-limit",
            "policy_version": "3.2.1",
            "policy_digest": self.components["policy_bundle"]["digest"],
            "action": tool["agent.tool.id"],
            "resource_hash": self.resource,
            "decision": decision,
            "obligations": ["postcondition_readback"],
            "reason_code": "WITHIN_LIMIT" if decision == "allow" else "OVER_LIMIT",
        }
        return self.event("agent.policy.decision", fields | self.who, tool["span_id"])

    def human(self, outcome: str, *, person: str | None = None, **more: Any) -> Json:
        fields: Json = {"interaction_id": self.shop.uuid(), "kind": "approval", "outcome": outcome, "automatic": False}
        if person:
            fields["person_hash"] = self.pseudonym("principal", person)
        return self.event("agent.human.interaction", fields | more)

    def intend(self) -> tuple[Json, str]:
        """The tool call, its policy decision and the intent: what is logged before a commit."""
        tool = self.tool("refund", writes=True)
        fields: Json = {
            "intent_id": self.shop.uuid(),
            "phase": "intent",
            "action": "refund",
            "effect_class": "reversible",
            "tenant_hash": self.who["tenant_hash"],
            "resource_hash": self.resource,
            "proposal_digest": self.pseudonym("proposal", {"cents": 1999}),
            "idempotency_key_hash": self.pseudonym("idempotency_key", self.order),
            "policy_decision_id": self.decide(tool)["decision_id"],
        }
        self.event("agent.external.effect", fields, tool["span_id"])
        return fields, tool["span_id"]

    def effect(self, *, observed: Json | None = None, earlier: Json | None = None) -> Json:
        fields, tool = self.intend()
        receipt = self.read_back(earlier or self.commit(fields["policy_decision_id"]), observed)
        done = {
            "phase": "repeated" if earlier else "committed",
            "effect_id": receipt["effect_id"],
            "service_receipt_digest": receipt["service_receipt"]["subject_digest"],
        }
        effect = self.event("agent.external.effect", fields | done, tool)
        asked = {name: receipt["readback"][name] for name in ("readback_request_id", "status")}
        asked |= {"effect_id": receipt["effect_id"], "duration_ms": 31}
        self.event("agent.postcondition.readback", asked, effect["span_id"])
        return receipt

    def commit(self, decision_id: str) -> Json:
        """The payment service's half of a receipt."""
        shop = self.shop
        subject = self.who | {
            "receipt_id": f"payments-{shop.uuid()}",
            "effect_id": shop.uuid(),
            "run_id": self.id,
            "operation_id": self.operation,
            "release_digest": self.release,
            "account_hash": self.pseudonym("account", "main"),
            "action": "refund",
            "effect_class": "reversible",
            "resource_hash": self.resource,
            "source_revision": "41",
            "proposal_digest": self.pseudonym("proposal", {"cents": 1999}),
            "idempotency_key_hash": self.pseudonym("idempotency_key", self.order),
            "policy_decision_id": decision_id,
            "policy_revision": "3.2.1",
            "approval_id": shop.uuid(),
            "expected_postcondition_digest": self.pseudonym("postcondition", {"cents": 1999}),
            "committed_at": shop.now(),
        }
        return {name: subject[name] for name in BOUND_FIELDS} | {
            "schema_version": "1.2.0",
            "service_receipt": attest(subject, shop.payments, "payments") | {"subject": subject},
            "compensation": {"status": "available", "reference": "reverse-refund"},
        }

    def read_back(self, committed: Json, observed: Json | None = None) -> Json:
        """The other half."""
        shop, expected = self.shop, committed["expected_postcondition_digest"]
        seen = expected if observed is None else self.pseudonym("postcondition", observed)
        readback: Json = {
            "run_id": self.id,
            "readback_request_id": shop.uuid(),
            "requested_at": shop.now(),
            "status": "matched" if seen == expected else "mismatched",
            "source": "payments",
            "revision": "42",
            "verified_at": shop.now(),
            "verifier": "refund-readback",
            "expected_postcondition_digest": expected,
            "observed_postcondition_digest": seen,
        }
        readback["attestation"] = attest(readback_subject(committed, readback), shop.payments, "payments")
        receipt = committed | {"readback": readback}
        self.records.append(receipt)
        self.receipts.append(receipt)
        return receipt

    def verification(self, verdict: str, **more: Any) -> Json:
        fields: Json = {
            "tenant_hash": self.who["tenant_hash"],
            "verdict": verdict,
            "method": "independent_verifier",
            "evaluator": {"id": "refund_review", "version": "1.0.0", "digest": self.shop.digest()},
            "evidence_digest": self.shop.digest(),
        }
        event = self.event("agent.verification", fields | more)
        self.sequence -= 1  # The verifier is outside the run's count.
        event["attestation"] = attest(event, self.shop.reviewer, "quality-review")
        return event

    def end(self, stop_reason: str, *, accepted: bool = False) -> Self:
        self.state("ended", stop_reason=stop_reason, accepted=accepted)
        fields: Json = {
            "span_id": self.root,
            "occurred_at": self.started,
            "workflow_id": WORKFLOW,
            "component_versions": self.components,
            "actor_mode": "interactive_delegated",
            "autonomy_level": "execute_reversible",
            "stop_reason": stop_reason,
            "duration_ms": (self.shop.clock - datetime.fromisoformat(self.started)) // timedelta(milliseconds=1),
        }
        self.event("agent.run", fields | self.who, parent=None)
        return self
