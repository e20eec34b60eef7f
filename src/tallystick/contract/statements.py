"""What a service or an approver signs besides a receipt. These reach the log without the agent's help."""

from typing import Annotated, Literal, TypedDict

from tallystick.contract.fields import FEW, Digest, Reference, Rule, ShortCode, ShortId, ShortVersion, Time, Uuid
from tallystick.contract.receipt import Attestation, ServiceReceipt


class Terms(TypedDict):
    """What exactly is to be done."""

    schema_version: Literal["1.0.0"]
    run_id: Uuid
    operation_id: Digest
    tenant_hash: Digest
    account_hash: Digest
    agent_principal_hash: Digest
    caller_principal_hash: Digest
    action: ShortId
    resource_hash: Digest
    source_revision: Reference
    proposal_digest: Digest
    expected_postcondition_digest: Digest
    policy_revision: Reference
    occurred_at: Time
    attestation: Annotated[Attestation, Rule(description="Over the record without this member.")]


class ServiceDecision(Terms):
    """The policy decision of the service that commits, under its commit key."""

    record_type: Literal["service_decision"]
    decision_id: Uuid
    policy_id: Reference
    policy_version: ShortVersion
    policy_digest: Digest
    decision: Literal["allow", "deny"]
    obligations: Annotated[list[ShortId], FEW]
    reason_code: ShortCode


class Approval(Terms):
    """A person's signed answer. An automatic one is the service's own word that no person is needed."""

    record_type: Literal["approval"]
    approval_id: Uuid
    approver_hash: Digest
    decision: Literal["approved", "rejected"]
    automatic: bool
    expires_at: Time


class ServiceCommit(TypedDict):
    """The service's half of a receipt, sent at the commit, so that an agent cannot hide the effect."""

    schema_version: Literal["1.0.0"]
    record_type: Literal["service_commit"]
    service_receipt: ServiceReceipt


class OperatorOverride(TypedDict):
    """An operator's declaration that an in-doubt attempt did not commit, signed under the service's commit key."""

    schema_version: Literal["1.0.0"]
    record_type: Literal["operator_override"]
    override_id: Uuid
    run_id: Annotated[Uuid, Rule(description="The run of the overridden intent.")]
    intent_id: Uuid
    operation_id: Digest
    tenant_hash: Digest
    resource_hash: Digest
    action: ShortId
    resolution: Literal["not_committed"]
    operator_hash: Digest
    reason_code: Annotated[Reference, Rule(description="`UNSPECIFIED` if the operator gave none.")]
    occurred_at: Time
    attestation: Annotated[Attestation, Rule(description="Over the record without this member.")]


APPROVED_TERMS = (
    *("operation_id", "tenant_hash", "action", "resource_hash", "source_revision", "proposal_digest"),
    *("expected_postcondition_digest", "account_hash", "agent_principal_hash", "caller_principal_hash"),
)
