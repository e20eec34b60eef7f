"""A run's summary: facts that merge, and no verdict.

Adding the same records in any order and any grouping gives the same facts, up to the order of lists,
on which no judgement depends. The caller sees to it that no record is added twice.
Summaries are stored as arrays, so a new field goes last.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

from msgspec import Struct, field, structs

from tallystick.contract import catalog, instants
from tallystick.contract.events import RECEIPTED_PHASES
from tallystick.contract.findings import Json
from tallystick.contract.spans import OF_A_RUN
from tallystick.crypto.trust import Trust
from tallystick.evidence import receipt, spans, statement, verification
from tallystick.evidence.receipt import ReceiptFacts
from tallystick.evidence.sequence import SequenceNumbers
from tallystick.evidence.spans import SpanFacts
from tallystick.evidence.statement import StatementFacts, terms_of
from tallystick.evidence.topology import Role, role_of
from tallystick.evidence.verification import VerificationFacts

NEVER = 10**21  # Later than any time that RFC 3339 can write.
_NO_EFFECT = (2**41, "")


class Ending(Struct, array_like=True, frozen=True):
    sequence: int
    stop_reason: str
    by_transition: bool = False
    claims_acceptance: bool = False
    cost: float | None = None


class ModelCall(Struct, array_like=True, frozen=True):
    span: str
    input_tokens: int
    output_tokens: int
    cost: float | None


class Decision(Struct, array_like=True, frozen=True):
    decision_id: str
    allows: bool
    action: str
    tenant: str
    resource: str
    tool: str | None = None
    """The span that it hangs under."""
    sequence: int = 0


class EffectClaim(Struct, array_like=True, frozen=True):
    """The run's own word that it holds a receipt."""

    effect_id: str
    operation: str
    subject_digest: str
    phase: str
    intent_id: str | None = None
    """None for a transition's reference."""


class Intent(Struct, array_like=True, frozen=True):
    intent_id: str
    operation: str
    terms: str
    issuer: str | None
    refused_at: int = 0
    """The sequence number of its refusal."""


class Interaction(Struct, array_like=True, frozen=True):
    interaction_id: str
    automatic: bool
    waits_until: int | None
    answered_at: int | None


class Summary(Struct, array_like=True, omit_defaults=True):
    """Confidential: tenants, subjects, costs, the terms of an effect or a decision, and signed documents."""

    records: int = 0
    first_event: int = NEVER
    first_document: int = NEVER
    sequence: int = 0
    steps: int = 0
    links: list[str] = []
    """For each event its role, its span and its parent's, run together."""
    traces: set[str] = set()
    operations: set[str] = set()
    releases: set[str] = set()
    workflows: set[str] = set()
    tenants: set[str] = set()
    retention: set[str] = set()
    states: set[str] = set()
    endings: set[Ending] = set()
    claims: set[EffectClaim] = set()
    receipts: list[ReceiptFacts] = []
    decisions: set[Decision] = set()
    calls: list[ModelCall] = []
    intents: set[Intent] = set()
    read_back: set[tuple[str, bool]] = set()
    """Each effect, and whether the readback was answered."""
    unknown_operations: set[tuple[str, int]] = set()
    statements: list[StatementFacts] = []
    first_effect: tuple[int, str] = _NO_EFFECT
    """The sequence number and the operation of the first effect that the run attempted."""
    spent: tuple[int, float] = (0, 0.0)
    """The latest cost that was declared on the way, and at which step."""
    interactions: set[Interaction] = set()
    verifications: list[VerificationFacts] = []
    subjects: set[str] = set()
    disagreements: set[tuple[str, str]] = set()
    spans: list[SpanFacts] = []
    aims: set[tuple[str, str]] = set()
    """The tenant and resource of each effect that it attempted."""
    erased: set[str] = set()
    """`tenant` and `cost`, if a record has lost them; `tenants`, if several were named;
    `resource`, if an effect's has gone."""
    mismatches: set[str] = set()
    """What did not agree among values that have since been erased."""
    sequence_numbers: SequenceNumbers = field(default_factory=SequenceNumbers)
    """Those of every event but a verification, which its verifier numbers, and a span."""
    folded_hashes: set[str] = set()
    """Those of its intents, by which agents with separate claims find one another's."""

    @property
    def started(self) -> int:
        """By the run's own events. A signed document comes from outside, and counts only while there is none.

        `NEVER` for a trace with no agent, model or tool in it, which is no run.
        """
        return self.first_event if self.has_events else self.first_document

    @property
    def has_events(self) -> bool:
        return self.first_event != NEVER

    def all_tenants(self) -> set[str]:
        """By the run's own events or, while it has none that say, by its receipts."""
        return self.tenants or {facts.tenant for facts in self.receipts} - {""}

    def all_workflows(self) -> set[str]:
        return self.workflows or set(filter(None, [spans.workflow_of(self.spans)]))

    def all_releases(self) -> set[str]:
        return self.releases or set(filter(None, [spans.release_of(self.spans)]))

    def named_tenants(self) -> set[str]:
        """Every tenant that any record names, signed or not."""
        named: tuple[Any, ...] = (*self.receipts, *self.statements, *self.decisions, *self.verifications)
        shown = (self.tenants | {each.tenant for each in named} | {tenant for tenant, _ in self.aims}) - {""}
        return shown | (self.erased & {"tenants"})  # No tenant's pseudonym, so the run never becomes one tenant's.

    def spans_by_id(self) -> dict[str, SpanFacts]:
        """Of two different records of one span, always the same one."""
        return {each.span: each for each in sorted(self.spans)}

    def merge(self, other: "Summary") -> None:
        theirs = structs.astuple(other)
        for mine, added in compress(zip(structs.astuple(self), theirs, strict=True), theirs):
            if type(added) is set:
                mine |= added
            elif type(added) is list:
                mine += added
        self.records += other.records
        self.sequence = max(self.sequence, other.sequence)
        self.sequence_numbers.merge(other.sequence_numbers)
        self.steps = max(self.steps, other.steps)
        self.spent, self.first_effect = max(self.spent, other.spent), min(self.first_effect, other.first_effect)
        self.first_event = min(self.first_event, other.first_event)
        self.first_document = min(self.first_document, other.first_document)

    def add(self, kind: str, record: Json, trust: Trust, received: int) -> None:
        """Folds in a valid record. The trust only supplies keys to try: see `signed`."""
        self.records += 1
        if "event_name" not in record:
            self._add_document(record, trust, received)
            return
        if kind == catalog.SPAN.name:
            self._add_span(record)
            return
        role, at = role_of(kind, record), instants.parse(record["occurred_at"])
        self.links.append(role + record["span_id"] + (record["parent_span_id"] or ""))
        self.retention.add(record["retention_class"])
        self.traces.add(record["trace_id"])
        self.releases.add(record["release_digest"])
        if role == Role.VERIFICATION:
            self.first_document = min(self.first_document, at)
            if "attestation" in record:
                self.verifications.append(verification.examine(record, trust, received))
            return
        self.first_event = min(self.first_event, at)
        if role != Role.TRANSITION:
            sequence = int(record["sequence"])
            self.sequence = max(self.sequence, sequence)
            self.sequence_numbers.add_range(sequence, sequence + 1)
        if fold := _FOLDS.get(kind):
            fold(self, record)

    def _add_span(self, record: Json) -> None:
        at = instants.parse(record["occurred_at"])
        self.spans.append(spans.facts_of(record, at))
        self.retention.add(record["retention_class"])
        if record["kind"] in OF_A_RUN:
            self.first_event = min(self.first_event, at)
        if "joined" not in record:
            self.traces.add(record["trace_id"])
        if "tenant_hash" in record:
            self.tenants.add(record["tenant_hash"])
        if "subject_hash" in record:
            self.subjects.add(record["subject_hash"])

    def _add_document(self, record: Json, trust: Trust, received: int) -> None:
        if "service_receipt" in record:
            self.receipts.append(receipt.examine(record, trust, received))
            at = self.receipts[-1].read_at
        else:
            self.statements.append(statement.examine(record, trust))
            at = self.statements[-1].signed.at
        self.first_document = min(self.first_document, at)


def run_of(kind: str, record: Json) -> str:
    """The run that a record is filed under. A receipt goes with the run that asked for its readback."""
    if kind == catalog.RECEIPT.name:
        record = record["readback"]
    elif kind == catalog.SERVICE_COMMIT.name:
        record = record["service_receipt"]["subject"]
    run_id: str = record["run_id"]
    return run_id.lower()


_REPEATED = (
    "agent.run.id",
    "agent.operation.id",
    "agent.release.digest",
    "agent.workflow.state",
    "agent.actor.mode",
    "agent.stop.reason",
    "agent.system.id",
    "agent.system.version",
    "agent.workflow.id",
)


def _transition(summary: Summary, record: Json) -> None:
    telemetry, components = record["telemetry"], record["component_versions"]
    operation, state, stop_reason = record["operation_id"], record["state"], record.get("stop_reason")
    steps = int(float(telemetry["agent.steps.count"]))  # The same whether or not it was read back from the log.
    summary.steps = max(summary.steps, steps)
    summary.sequence_numbers.add_range(steps, steps + 1)
    summary.operations.add(operation)
    summary.workflows.add(telemetry["agent.workflow.id"])
    summary.tenants.add(telemetry["agent.tenant.hash"])
    summary.states.add(state)

    envelope: list[Any] = [
        record["run_id"],
        operation,
        record["release_digest"],
        state,
        record["actor_mode"],
        stop_reason,
        components["agent_system"]["id"],
        components["agent_system"]["version"],
        components["workflow"]["id"],
    ]
    if envelope != list(map(telemetry.get, _REPEATED)):
        for name, value in zip(_REPEATED, envelope, strict=True):
            if str(value).lower() != str(telemetry.get(name)).lower():
                summary.disagreements.add((record["span_id"], name))

    claimed = telemetry.get("agent.accepted_outcome", False)
    if stop_reason:
        summary.endings.add(Ending(steps, stop_reason, True, claimed, float(telemetry["agent.cost.usd"])))
    elif "agent.cost.usd" in telemetry:
        summary.spent = max(summary.spent, (steps, float(telemetry["agent.cost.usd"])))
    if claimed and not stop_reason:
        summary.disagreements.add((record["span_id"], "agent.accepted_outcome"))
    if reference := record["details"].get("effect_reference"):
        effect_id, digest = reference["effect_id"].lower(), reference["service_receipt_digest"]
        summary.claims.add(
            EffectClaim(effect_id, operation, digest, "recovered" if state == "effect_recovered" else "committed")
        )
    if state == "effect_unknown":
        summary.unknown_operations.add((operation, steps))


def _root(summary: Summary, record: Json) -> None:
    summary.operations.add(record["operation_id"])
    summary.workflows.add(record["workflow_id"])
    summary.tenants.add(record["tenant_hash"])
    summary.endings.add(Ending(int(record["sequence"]), record["stop_reason"]))
    if "subject_hash" in record:
        summary.subjects.add(record["subject_hash"])


def _inference(summary: Summary, record: Json) -> None:
    tokens_in, tokens_out = int(record.get("input_tokens", 0)), int(record.get("output_tokens", 0))
    cost = float(record["cost_usd"]) if "cost_usd" in record else None
    summary.calls.append(ModelCall(record["span_id"], tokens_in, tokens_out, cost))


def decision_of(record: Json) -> Decision:
    decision_id, allows = record["decision_id"].lower(), record["decision"] == "allow"
    about = record["action"], record["tenant_hash"], record["resource_hash"]
    return Decision(decision_id, allows, *about, record.get("parent_span_id"), int(record.get("sequence", 0)))


def _aim(summary: Summary, record: Json) -> None:
    if "resource_hash" in record and "tenant_hash" in record:
        summary.aims.add((record["tenant_hash"], record["resource_hash"]))


def _effect(summary: Summary, record: Json) -> None:
    _aim(summary, record)
    summary.folded_hashes.update(record[name] for name in ("folded_key_hash", "folded_resource_hash") if name in record)
    phase, operation = record["phase"], record["operation_id"]
    intent_id, refused_at = record["intent_id"].lower(), int(record["sequence"]) if phase == "refused" else 0
    summary.first_effect = min(summary.first_effect, (int(record["sequence"]), operation))
    summary.intents.add(Intent(intent_id, operation, terms_of(record), record.get("issuer"), refused_at))
    if phase in RECEIPTED_PHASES:
        effect_id, digest = record["effect_id"].lower(), record["service_receipt_digest"]
        summary.claims.add(EffectClaim(effect_id, operation, digest, phase, intent_id))


def _readback(summary: Summary, record: Json) -> None:
    summary.read_back.add((record["effect_id"].lower(), record["status"] in ("matched", "mismatched")))


def _interaction(summary: Summary, record: Json) -> None:
    asked = record["outcome"] == "requested"
    waits_until = instants.parse(record["expires_at"]) if asked and "expires_at" in record else None
    answered_at = None if asked else instants.parse(record["occurred_at"])
    interaction_id = record["interaction_id"].lower()
    summary.interactions.add(Interaction(interaction_id, record["automatic"], waits_until, answered_at))


_FOLDS: dict[str, Callable[[Summary, Json], None]] = {
    catalog.TRANSITION.name: _transition,
    catalog.RUN.name: _root,
    catalog.INFERENCE.name: _inference,
    catalog.DECISION.name: lambda summary, record: summary.decisions.add(decision_of(record)),
    catalog.TOOL.name: _aim,
    catalog.EFFECT.name: _effect,
    catalog.READBACK.name: _readback,
    catalog.HUMAN.name: _interaction,
}
