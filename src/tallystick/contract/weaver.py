"""Weaver's Core artifacts and the TraceBundle that holds them (weaver-spec 0.6.0). All are open objects."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from tallystick.contract.fields import NonEmpty, Rule, Time


class Extensible(TypedDict, total=False):
    metadata: dict[str, Any]


class SelectableItem(Extensible):
    id: NonEmpty
    label: NonEmpty
    description: NonEmpty
    capability_id: NotRequired[str]


CARD_ITEMS = 20


class ChoiceCard(Extensible):
    id: NonEmpty
    items: Annotated[list[SelectableItem], Rule(minItems=1, maxItems=CARD_ITEMS)]
    context_hint: NotRequired[str]


class RoutingDecision(Extensible):
    """The options that were on offer, and the one that was chosen."""

    id: NonEmpty
    choice_cards: Annotated[list[ChoiceCard], Rule(minItems=1)]
    timestamp: Time
    selected_item_id: NotRequired[str | None]
    selected_card_id: NotRequired[str | None]
    context_summary: NotRequired[str]


class PolicyDecision(Extensible):
    """Whether a principal may use a capability."""

    decision_id: NonEmpty
    decision: Literal["allow", "deny"]
    capability_id: NonEmpty
    principal: NonEmpty
    timestamp: Time
    token_id: NotRequired[str | None]
    reason: NotRequired[str]


class Frame(Extensible):
    """A view of a result that is safe to show."""

    frame_id: NonEmpty
    capability_id: NonEmpty
    summary: NonEmpty
    created_at: Time
    structured_data: NotRequired[dict[str, Any] | None]
    handle_refs: NotRequired[list[NonEmpty]]
    redaction_notes: NotRequired[str]


class Handle(Extensible):
    """A reference to a result that is kept elsewhere."""

    handle_id: NonEmpty
    capability_id: NonEmpty
    artifact_type: NonEmpty
    created_at: Time
    expires_at: NotRequired[Time | None]
    access_policy: NotRequired[str]
    byte_size: NotRequired[Annotated[int, Rule(minimum=0)] | None]


class TraceEvent(Extensible):
    """One step in a request's audit chain."""

    event_id: NonEmpty
    event_type: Literal[
        "flow_started",
        "flow_step_started",
        "flow_step_completed",
        "flow_completed",
        "flow_failed",
        "capability_authorized",
        "capability_denied",
        "capability_executed",
        "firewall_applied",
        "handle_created",
        "handle_resolved",
        "token_issued",
        "token_invalidated",
    ]
    timestamp: Time
    capability_id: NotRequired[str | None]
    principal: NotRequired[str | None]
    decision_id: NotRequired[str | None]
    frame_id: NotRequired[str | None]
    handle_id: NotRequired[str | None]
    outcome: NotRequired[Literal["success", "failure", "partial"]]
    error_message: NotRequired[str | None]


Jcs = Annotated[str, Rule(enum=["JCS"])]


class BundleSignature(TypedDict):
    alg: Literal["ed25519", "es256"]
    kid: NonEmpty
    sig: Annotated[str, Rule(pattern="^[A-Za-z0-9_-]{86}$")]
    canonicalization: NotRequired[Jcs]
    signed_at: NotRequired[Time | None]


class TraceBundle(Extensible):
    """One request's whole audit chain, signed as a unit."""

    bundle_id: NonEmpty
    routing_decision: RoutingDecision
    policy_decisions: list[PolicyDecision]
    frames: list[Frame]
    handles: list[Handle]
    trace_events: list[TraceEvent]
    canonicalization: NotRequired[Jcs]
    signature: NotRequired[BundleSignature]
    created_at: NotRequired[Time | None]
