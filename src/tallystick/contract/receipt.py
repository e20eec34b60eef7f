"""The effect receipt, wire-compatible with version 1.2.0 of the telemetry contract."""

from typing import Literal, TypedDict

from tallystick.contract.fields import Digest, Id, Reference, Signature, Time, Uuid
from tallystick.contract.vocabulary import EffectClass, ReadbackStatus


class Bound(TypedDict):
    """The 19 fields that a receipt states twice: in the open, and in what the service signed."""

    effect_id: Uuid
    run_id: Uuid
    operation_id: Digest
    release_digest: Digest
    tenant_hash: Digest
    account_hash: Digest
    agent_principal_hash: Digest
    caller_principal_hash: Digest
    action: Id
    effect_class: EffectClass
    resource_hash: Digest
    source_revision: Reference
    proposal_digest: Digest
    idempotency_key_hash: Digest
    policy_decision_id: Uuid
    policy_revision: Reference
    approval_id: Uuid
    expected_postcondition_digest: Digest
    committed_at: Time


class Subject(Bound):
    receipt_id: Reference


class Attestation(TypedDict):
    algorithm: Literal["Ed25519"]
    key_id: Reference
    issuer: Reference
    subject_digest: Digest
    signature: Signature


class ServiceReceipt(Attestation):
    subject: Subject


class Readback(TypedDict):
    run_id: Uuid
    readback_request_id: Uuid
    requested_at: Time
    status: ReadbackStatus
    source: Reference
    revision: Reference
    verified_at: Time
    verifier: Reference
    expected_postcondition_digest: Digest
    observed_postcondition_digest: Digest
    attestation: Attestation


class Compensation(TypedDict):
    status: Literal["none", "available", "requested", "completed", "failed"]
    reference: Reference | None


class EffectReceipt(Bound):
    """A service's signed word that it committed an effect, and a signed readback of the result."""

    schema_version: Literal["1.2.0"]
    service_receipt: ServiceReceipt
    readback: Readback
    compensation: Compensation


BOUND_FIELDS = tuple(Bound.__annotations__)
