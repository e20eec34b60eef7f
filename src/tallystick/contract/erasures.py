"""The records that the log itself files under a run. No input can take their names."""

from typing import Annotated, Literal, NotRequired, TypedDict

from tallystick.contract.fields import CONFIDENTIAL, Count, Reference, Rule, Time, Uuid

Reason = Literal["retention", "sampling", "request"]


class Erasure(TypedDict):
    """What was erased and why. It has the summary of what went whole, so that the run can still be judged."""

    record_type: Literal["tallystick.erasure"]
    run_id: Uuid
    occurred_at: Time
    reason: Reason
    request: NotRequired[Reference]
    repeated: NotRequired[Annotated[Literal[True], Rule(description="A restore did again what had been done before.")]]
    confidential: Annotated[list[Count], Rule(description="The leaves that lost their confidential part.")]
    whole: Annotated[list[Count], Rule(description="The leaves that lost everything.")]
    facts: Annotated[str, Rule(description="Their summary, less what is confidential.")]
    all_facts: NotRequired[Annotated[str, CONFIDENTIAL, Rule(description="Their whole summary, if they were sampled.")]]


class Incident(TypedDict):
    """The run is of the class `security_incident` from here on."""

    record_type: Literal["tallystick.incident"]
    run_id: Uuid
    occurred_at: Time
    reference: NotRequired[Reference]
