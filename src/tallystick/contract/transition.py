"""`agent.state.transition`, wire-compatible with version 1.2.0 of the telemetry contract."""

from typing import Annotated, Literal, NotRequired, TypedDict

from tallystick.contract.fields import (
    CONFIDENTIAL,
    FEW,
    PUBLIC,
    Code,
    Digest,
    Id,
    Pseudonym,
    Rule,
    SpanId,
    Time,
    TraceId,
    Uuid,
    Version,
)
from tallystick.contract.vocabulary import ActorMode, AutonomyLevel, RetentionClass


class Correlated(TypedDict):
    """What every event says about where it belongs."""

    occurred_at: Time
    run_id: Uuid
    trace_id: TraceId
    span_id: SpanId
    parent_span_id: SpanId | None
    operation_id: Digest
    release_digest: Digest
    retention_class: RetentionClass


class Component(TypedDict):
    id: Id
    version: Version
    digest: Digest


class ComponentVersions(TypedDict):
    agent_system: Component
    workflow: Component
    ontology: Component
    policy_bundle: Component
    prompt_bundle: Component
    model_route: Component
    tool_bundle: Component
    runtime: Component


class SourceRevision(TypedDict):
    source_id: Id
    revision_digest: Digest


class DecisionReference(TypedDict):
    decision_type: Id
    decision_id: Uuid


class ArtifactReference(TypedDict):
    artifact_type: Id
    artifact_id_hash: Digest
    content_digest: Digest


class EffectReference(TypedDict):
    effect_id: Uuid
    service_receipt_digest: Digest


class ErrorReference(TypedDict):
    code: Code
    validation_codes: NotRequired[Annotated[list[Code], FEW]]


class Details(TypedDict, total=False):
    source_revisions: Annotated[list[SourceRevision], FEW]
    decision_references: Annotated[list[DecisionReference], FEW]
    artifact_references: Annotated[list[ArtifactReference], FEW]
    effect_reference: EffectReference
    error: ErrorReference


Telemetry = TypedDict(
    "Telemetry",
    {
        "agent.run.id": Uuid,
        "agent.operation.id": Digest,
        "agent.release.digest": Digest,
        "agent.system.id": Annotated[Id, PUBLIC],
        "agent.system.version": Annotated[Version, PUBLIC],
        "agent.workflow.id": Id,
        "agent.workflow.state": Id,
        "agent.tenant.hash": Pseudonym,
        "agent.principal.id_hash": Pseudonym,
        "agent.caller.id_hash": NotRequired[Pseudonym],
        "agent.actor.mode": ActorMode,
        "agent.autonomy.level": AutonomyLevel,
        "agent.steps.count": Annotated[int, Rule(minimum=1)],
        "agent.stop.reason": NotRequired[Id],
        "agent.cost.usd": NotRequired[Annotated[float, Rule(minimum=0), CONFIDENTIAL]],
        "agent.accepted_outcome": NotRequired[bool],
    },
)


class StateTransition(Correlated):
    """The workflow entered a state. With a stop reason, the run has ended."""

    schema_version: Literal["1.2.0"]
    event_name: Literal["agent.state.transition"]
    component_versions: ComponentVersions
    actor_mode: ActorMode
    state: Id
    stop_reason: NotRequired[Id]
    details: Details
    telemetry: Telemetry


TRANSITION_CONDITIONS = [
    {
        "if": {"properties": {"actor_mode": {"const": "unattended_workload"}}},
        "else": {"properties": {"telemetry": {"required": ["agent.caller.id_hash"]}}},
    },
    {
        "if": {"required": ["stop_reason"]},
        "then": {
            "properties": {"telemetry": {"required": ["agent.stop.reason", "agent.cost.usd", "agent.accepted_outcome"]}}
        },
    },
]
