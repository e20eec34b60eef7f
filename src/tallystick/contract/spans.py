"""All that is kept of an OpenTelemetry span. It stands in for none of the contract's nodes."""

from typing import Annotated, Literal, NotRequired, TypedDict

from tallystick.contract.fields import (
    CONFIDENTIAL,
    Count,
    Digest,
    Dollars,
    Pseudonym,
    Reference,
    Rule,
    ShortId,
    SpanId,
    Time,
    TraceId,
    Uuid,
)

SpanKind = Literal["agent", "model", "embedding", "tool", "step", "other"]
OF_A_RUN = ("agent", "model", "tool")
"""A trace with none of these is no run."""
ShortDigest = Annotated[str, Rule(pattern="^[a-f0-9]{16}$")]


class Span(TypedDict):
    """An OpenTelemetry span, projected by an allowlist. A framework's `step`, and any `other`, only link the rest."""

    schema_version: Literal["1.0.0"]
    event_name: Literal["otel.span"]
    occurred_at: Time
    run_id: Uuid
    trace_id: TraceId
    span_id: SpanId
    parent_span_id: SpanId | None
    retention_class: Literal["standard"]
    kind: SpanKind
    status: Literal["ok", "error", "timeout", "cancelled"]
    duration_us: Count
    remote_parent: NotRequired[Annotated[Literal[True], Rule(description="Its parent is in another process.")]]
    joined: NotRequired[Annotated[Literal[True], Rule(description="It was inside a run that a `Recorder` made.")]]
    same_as: NotRequired[Annotated[SpanId, Rule(description="The run's own record of the same call.")]]
    source: NotRequired[Annotated[ShortDigest, Rule(description="A keyed digest of the instrumentation's name.")]]
    call: NotRequired[Annotated[ShortDigest, Rule(description="A keyed digest of the response's or tool call's id.")]]
    agent_id: NotRequired[ShortId]
    service_id: NotRequired[ShortId]
    release_digest: NotRequired[Annotated[Digest, Rule(description="Of the service's name and version.")]]
    name: NotRequired[Annotated[Reference, Rule(description="The tool's.")]]
    provider: NotRequired[Reference]
    model: NotRequired[Reference]
    response_model: NotRequired[Reference]
    input_tokens: NotRequired[Annotated[Count, Rule(description="Includes the cached tokens.")]]
    output_tokens: NotRequired[Count]
    cache_read_tokens: NotRequired[Count]
    cache_write_tokens: NotRequired[Count]
    cost_usd: NotRequired[Annotated[Dollars, CONFIDENTIAL, Rule(description="Absent when no price is known.")]]
    tenant_hash: NotRequired[Pseudonym]
    subject_hash: NotRequired[Annotated[Pseudonym, Rule(description="The user.")]]
    conversation_hash: NotRequired[Pseudonym]
