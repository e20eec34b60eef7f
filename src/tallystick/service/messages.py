"""What an agent and a service say to each other. Any message may be lost, late or repeated."""

from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct, structs

from tallystick.contract import limits
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.pseudonyms import Pseudonyms

Text = Annotated[str, Meta(max_length=4096)]
Uuid = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
Digest = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]

PATH = "/v1/effects"
MESSAGE_BYTES = 2 * limits.PROPOSAL_BYTES
NO_REVISION = "none"

SAME_OPERATION = (
    *("operation_id", "tenant_hash", "account_hash", "agent_principal_hash", "caller_principal_hash", "action"),
    *("effect_class", "resource_hash", "proposal_digest", "expected_postcondition_digest"),
)
"""With the idempotency key, what must match for a receipt to be the one that was asked for."""

CAUSES = {
    "already_committed": "the operation is already committed, with another caller, account, agent, resource or "
    "proposal; this attempt changed nothing",
    "ambiguous_id": "its tenant, resource or key is ambiguous: it differs from that of an earlier operation, which is "
    "already committed or in doubt, only in case, surrounding white space, Unicode form or kind of dash; use the "
    "earlier spelling, or declare exact_keys=True",
    "claimed_under_another_secret": "the action's database already has a claim on the operation, under another secret",
    "claims_lost": "the service has no record of the intent: its claims were lost or rolled back, or it is another "
    "service",
    "found_at_target": "the target already shows an effect under the operation's idempotency key, and the service has "
    "no claim on it, so nothing was sent; an operator has to resolve it. `observe` must return None for a declined or "
    'voided request; if it reads the state of the resource, declare observe_scope="resource"',
    "observe_failed": "`observe` raised an exception, so an earlier effect at the target could not be ruled out",
    "resource_busy": "another operation on the resource was being committed",
    "resource_in_doubt": "another operation of this action on the resource is in doubt; run `tallystick reconcile`",
    "served_elsewhere": "a trusted service key lists this action, so it is not committed in this process; give the "
    "action that service's `url`",
}
"""The text of each cause. Only its key crosses the network."""


class Ask(Struct, frozen=True):
    """An effect in raw values. Each party derives the pseudonyms for itself, from what it acts on."""

    action: Text
    tenant: Text
    account: Text
    agent: Text
    caller: Text | None
    subject: Text | None
    resource: Text
    key: Text
    proposal: Any
    revision: Text | None
    run_id: Uuid
    release_digest: Digest
    compensates: Digest | None = None
    secret_version: Annotated[int, Meta(ge=1)] = 1
    """Which version of the secret names this effect, whichever is the latest by the time that it is done."""

    def terms(self, names: Pseudonyms) -> dict[str, str]:
        """Under the names that a receipt gives them."""
        names = names.at(self.secret_version)
        agent = names.of("principal", self.agent)
        return {
            "run_id": self.run_id,
            "release_digest": self.release_digest,
            "operation_id": names.operation(self.tenant, self.action, self.key),
            "tenant_hash": names.of("tenant", self.tenant),
            "account_hash": names.of("account", self.account, tenant=self.tenant),
            "agent_principal_hash": agent,
            "caller_principal_hash": agent if self.caller is None else self.principal(names, self.caller),
            "action": self.action,
            "resource_hash": names.of("resource", self.resource, tenant=self.tenant),
            "source_revision": self.revision_name(names, self.revision),
            "proposal_digest": names.of("proposal", self.proposal, tenant=self.tenant),
        }

    def principal(self, names: Pseudonyms, person: str) -> str:
        return names.at(self.secret_version).of("principal", person, tenant=self.tenant)

    def revision_name(self, names: Pseudonyms, revision: str | None) -> str:
        names = names.at(self.secret_version)
        return NO_REVISION if revision is None else names.of("revision", revision, tenant=self.tenant)

    def postcondition(self, names: Pseudonyms, value: Any) -> str:
        return names.at(self.secret_version).of("postcondition", value, tenant=self.tenant)

    def under(self, secret_version: int) -> "Ask":
        return structs.replace(self, secret_version=secret_version)


class Decide(Struct, tag="decide"):
    """Changes nothing at the target."""

    ask: Ask
    approval: Json | None = None
    is_preview: bool = False
    """No intent will cite this decision, so the service stores nothing."""


class Commit(Struct, tag="commit"):
    ask: Ask
    intent_id: Uuid
    decision: Json
    approval: Json
    approver: Text | None = None
    """The raw id behind the approval's pseudonym, for the service to keep with its openings."""
    custodian: str | None = None
    """That of the decision. A store with another has lost its claims since, or is another store."""
    is_repeat: bool = False
    """An earlier copy of this message may have been sent to the target."""


class Settle(Struct, tag="settle"):
    """By pseudonyms alone. If the intent has not committed, it now never will."""

    action: Text
    intent_id: Uuid
    terms: dict[str, str]
    issuer: Text
    """Who signed the decision that the intent cites."""
    secret_version: int | None = None
    run_id: Uuid | None = None
    ask: Ask | None = None
    """As in `ReadBack`."""


class ReadBack(Struct, tag="read_back"):
    action: Text
    operation_id: Digest
    run_id: Uuid
    request_id: Uuid
    requested_at: Text
    ask: Ask | None = None
    """For a service that shares its claims, and lacks the key of the operation's opening."""


class Sweep(Struct, tag="sweep"):
    """Looks again at every claim in doubt, and empties the outbox."""


Message = Decide | Commit | Settle | ReadBack | Sweep


class Reply(Struct, omit_defaults=True):
    state: Literal["allowed", "committed", "read", "pending", "refused", "unknown", "swept"]
    """`refused`, to a commit or a settle, is final: nothing was or will be done for that intent."""
    stop_reason: str | None = None
    cause: str | None = None
    """A key of `CAUSES`, where the stop reason does not say enough."""
    terms: dict[str, str] = {}
    decision: Json | None = None
    approval: Json | None = None
    """The automatic one, where no person is needed. Otherwise the one that was sent, if it holds."""
    approval_lifetime: float = 0
    in_doubt: bool = False
    """An earlier attempt at this operation may have committed."""
    busy: bool = False
    """It is being sent to the target right now."""
    service_receipt: Json | None = None
    intent_id: str | None = None
    """The intent that claimed the operation."""
    generation: int = 0
    idempotency_key: str | None = None
    """That of `generation`. It is absent if the service no longer has the operation's raw values."""
    result: Any = None
    readback: Json | None = None
    settle: float = 0
    compensation: str | None = None
    custodian: str = ""
    """Whose claims have the operation, where several keep their own under one issuer."""
    secret_version: int = 0
    """Set when the operation is claimed under another version of the secret, which the agent must then ask under."""


class Unreachable(TallystickError):
    """No reply came, so the message may or may not have been acted on."""


class Rejected(TallystickError):
    """The service would not take the message at all."""

    def __init__(self, message: str, stop_reason: str = "internal_error") -> None:
        super().__init__(message)
        self.stop_reason = stop_reason


class Port(Protocol):
    def __call__(self, message: Message) -> Reply:
        """Raises `Unreachable` or `Rejected`."""
