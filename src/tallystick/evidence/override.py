"""A verified operator override: the one resolution of an in-doubt attempt after which an operation can commit twice."""

from dataclasses import dataclass

from tallystick.contract import instants
from tallystick.contract.findings import Json
from tallystick.evidence.signed import Signed
from tallystick.evidence.statement import OverrideFacts, StatementFacts


@dataclass(frozen=True, slots=True)
class Override:
    """An `operator_override` whose signature holds. `operator` and `reason_code` are None after an erasure."""

    override_id: str
    run_id: str
    intent_id: str
    operation: str
    action: str
    tenant: str
    resource: str
    operator: str | None
    reason_code: str | None
    signed: Signed

    @classmethod
    def from_facts(cls, statement: StatementFacts, facts: OverrideFacts) -> "Override":
        return cls(
            override_id=statement.id,
            run_id=facts.run_id,
            intent_id=facts.intent_id,
            operation=facts.operation,
            action=statement.action,
            tenant=statement.tenant,
            resource=statement.resource,
            operator=facts.operator or None,
            reason_code=facts.reason_code or None,
            signed=statement.signed,
        )

    def describe(self, operator_name: str | None = None) -> str:
        """Return who declared what, when and why. Without `operator_name`, the operator's pseudonym is used."""
        return (
            f"operator {operator_name or self.operator or '[erased]'} declared an attempt at {self.action}"
            f" NOT COMMITTED at {instants.to_words(self.signed.at)}, reason {self.reason_code or '[erased]'}"
        )

    def to_json(self) -> Json:
        return {
            "override_id": self.override_id,
            "run_id": self.run_id,
            "intent_id": self.intent_id,
            "operation_id": self.operation,
            "action": self.action,
            "resolution": "not_committed",
            "operator_hash": self.operator,
            "reason_code": self.reason_code,
            "occurred_at": instants.to_text(self.signed.at),
        }
