"""The nine nodes of the topology that the contract leaves to each implementation to close."""

from typing import Annotated, Literal, NotRequired, TypedDict

from tallystick.contract.fields import (
    CONFIDENTIAL,
    FEW,
    Count,
    Digest,
    Dollars,
    Ordinal,
    Pseudonym,
    Reference,
    Rule,
    ShortCode,
    ShortId,
    ShortVersion,
    Time,
    Uuid,
)
from tallystick.contract.receipt import Attestation
from tallystick.contract.transition import Component, ComponentVersions, Correlated, SourceRevision
from tallystick.contract.vocabulary import (
    ActorMode,
    AutonomyLevel,
    EffectClass,
    ErrorClass,
    ReadbackStatus,
    RetentionClass,
)


class Sequenced(Correlated):
    sequence: Annotated[Ordinal, Rule(description="Position in the run, on the same count as `agent.steps.count`.")]


class Event(Sequenced):
    schema_version: Literal["1.0.0"]


class RunComponents(ComponentVersions, total=False):
    output_schema: Component
    evaluator: Component


class Run(Event):
    """The root of a run, written when it ends. `occurred_at` is when it began."""

    event_name: Literal["agent.run"]
    workflow_id: ShortId
    component_versions: RunComponents
    actor_mode: ActorMode
    autonomy_level: AutonomyLevel
    tenant_hash: Pseudonym
    agent_principal_hash: Pseudonym
    caller_principal_hash: NotRequired[Pseudonym]
    subject_hash: NotRequired[Annotated[Pseudonym, Rule(description="The person whom the run is about.")]]
    stop_reason: ShortId
    duration_ms: Count


class ContextBuild(Event):
    """The agent gathered what the model will see."""

    event_name: Literal["agent.context.build"]
    status: Literal["ok", "error"]
    source_revisions: Annotated[list[SourceRevision], FEW]
    duration_ms: Count
    ontology: NotRequired[Component]
    tokens: NotRequired[Count]
    error_code: NotRequired[ShortCode]


class Inference(Event):
    """One call to a model."""

    event_name: Literal["gen_ai.inference"]
    status: Literal["ok", "error", "timeout"]
    provider: NotRequired[Reference]
    model: Reference
    response_model: NotRequired[Reference]
    prompt: NotRequired[Component]
    output_schema: NotRequired[Component]
    input_tokens: NotRequired[Annotated[Count, Rule(description="Includes the cached tokens.")]]
    output_tokens: NotRequired[Count]
    cache_read_tokens: NotRequired[Count]
    cache_write_tokens: NotRequired[Count]
    cost_usd: NotRequired[Annotated[Dollars, CONFIDENTIAL, Rule(description="Absent when no price is known.")]]
    duration_ms: Count
    error_code: NotRequired[ShortCode]


_ToolAttributes = TypedDict(
    "_ToolAttributes",
    {
        "agent.tool.id": Reference,
        "agent.tool.version": ShortVersion,
        "agent.tool.kind": Literal["query", "compute", "stage_write", "commit_write", "administrative"],
        "agent.tool.effect_class": Literal["none", EffectClass],
        "agent.tool.attempt": Ordinal,
        "agent.tool.duration_ms": Count,
        "agent.tool.idempotency_key_hash": NotRequired[Pseudonym],
        "agent.tool.status": Literal["ok", "error", "denied", "timeout"],
        "agent.tool.error_class": NotRequired[ErrorClass],
        "agent.tool.candidates": NotRequired[
            Annotated[
                list[Reference],
                Rule(maxItems=256, uniqueItems=True, description="The tools that this one was chosen from."),
            ]
        ],
    },
)


class ToolCall(Event, _ToolAttributes):
    """One attempt to call a tool."""

    event_name: Literal["agent.tool.call"]
    tenant_hash: NotRequired[Pseudonym]
    resource_hash: NotRequired[Annotated[Pseudonym, Rule(description="With the tenant: what the call was to change.")]]
    result_digest: NotRequired[Annotated[Pseudonym, Rule(description="A keyed digest of the result.")]]
    error_code: NotRequired[ShortCode]


class PolicyDecision(Event):
    """A policy allowed or denied an action on a resource."""

    event_name: Literal["agent.policy.decision"]
    decision_id: Annotated[Uuid, Rule(description="What a receipt cites as `policy_decision_id`.")]
    policy_id: Reference
    policy_version: ShortVersion
    policy_digest: Digest
    agent_principal_hash: Pseudonym
    caller_principal_hash: NotRequired[Pseudonym]
    tenant_hash: Pseudonym
    action: Reference
    resource_hash: Pseudonym
    decision: Literal["allow", "deny"]
    obligations: Annotated[list[ShortId], FEW]
    reason_code: ShortCode


class ExternalEffect(Sequenced):
    """A step in changing another system. `operation_id` is the effect's, which may not be the run's.

    An `intent` stays open until a verified receipt, or a `refused` for the same `intent_id`, settles it.
    """

    schema_version: Annotated[Literal["1.0.0", "1.1.0"], Rule(description="1.1.0 adds the two folded hashes.")]
    event_name: Literal["agent.external.effect"]
    intent_id: Uuid
    phase: Literal["intent", "refused", "unknown", "committed", "recovered", "repeated"]
    action: ShortId
    effect_class: EffectClass
    tenant_hash: Pseudonym
    resource_hash: Pseudonym
    proposal_digest: Pseudonym
    idempotency_key_hash: Pseudonym
    folded_key_hash: NotRequired[Annotated[Pseudonym, Rule(description="Equal for all spellings of the operation.")]]
    folded_resource_hash: NotRequired[Annotated[Pseudonym, Rule(description="The same, for the action and resource.")]]
    source_revision: NotRequired[Annotated[Reference, CONFIDENTIAL]]
    policy_decision_id: NotRequired[Uuid]
    policy_revision: NotRequired[Reference]
    issuer: NotRequired[Annotated[Reference, Rule(description="The service that was asked.")]]
    approval_id: NotRequired[Uuid]
    effect_id: NotRequired[Uuid]
    service_receipt_digest: NotRequired[Digest]
    error_code: NotRequired[ShortCode]


class PostconditionReadback(Event):
    """The agent asked what the other system now holds. The signed answer is in the receipt."""

    event_name: Literal["agent.postcondition.readback"]
    effect_id: Uuid
    readback_request_id: Uuid
    status: Literal[ReadbackStatus, "denied"]
    duration_ms: Count
    error_code: NotRequired[ShortCode]


class HumanInteraction(Event):
    """A person was asked, or stepped in. Records that share an `interaction_id` are one interaction."""

    event_name: Literal["agent.human.interaction"]
    interaction_id: Annotated[Uuid, Rule(description="For an approval, the receipt's `approval_id`.")]
    kind: Literal["approval", "review", "correction", "escalation", "takeover"]
    outcome: Literal["requested", "approved", "rejected", "expired", "edited", "completed"]
    automatic: Annotated[bool, Rule(description="True when a rule stood in for the person.")]
    person_hash: NotRequired[Pseudonym]
    expires_at: NotRequired[Annotated[Time, Rule(description="Until then, a request suspends the run.")]]


class Verification(Event):
    """An independent verifier accepted or rejected the outcome. Unsigned, it is only a claim."""

    event_name: Literal["agent.verification"]
    tenant_hash: Pseudonym
    verdict: Literal["accepted", "rejected"]
    method: Literal["independent_verifier", "authoritative_source", "accountable_reviewer"]
    evaluator: Component
    evidence_digest: Pseudonym
    attestation: NotRequired[Annotated[Attestation, Rule(description="Over the event without this member.")]]


RUN_CONDITIONS = [
    {
        "if": {"properties": {"actor_mode": {"const": "unattended_workload"}}},
        "else": {"required": ["caller_principal_hash"]},
    }
]
RECEIPTED_PHASES = ("committed", "recovered", "repeated")
EFFECT_CONDITIONS = [
    {
        "if": {"properties": {"phase": {"enum": list(RECEIPTED_PHASES)}}},
        "then": {"required": ["effect_id", "service_receipt_digest"]},
    }
]

WHOLE_RETENTION: RetentionClass = "write_audit"
"""The class of a record that has no field for one: a receipt, a bundle, a change of settings."""
