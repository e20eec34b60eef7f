"""The seven SLIs by name, and the objectives that a charter can set for them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

from tallystick.contract.fields import Ordinal, Rule


class Terms(NamedTuple):
    """The counts that make an SLI, as `evidence.sli.counts_of` names them."""

    numerator: str
    denominator: str
    bad: str
    """What uses up an objective's budget."""
    traffic: str
    """What there must be enough of for the SLI to be judged."""


COST = "cost_per_accepted_outcome"
SLIS = {
    "accepted_outcome_rate": Terms("accepted", "verifiable", "unaccepted", "verifiable"),
    "unauthorized_effect_rate": Terms("unauthorized", "effects", "unauthorized", "effects"),
    "duplicate_effect_rate": Terms("duplicates", "effects", "duplicates", "effects"),
    "postcondition_failure_rate": Terms("failed_postconditions", "effects", "failed_postconditions", "effects"),
    "intervention_rate": Terms("interventions", "eligible", "interventions", "eligible"),
    # Runs, not outcomes: money spent on runs of which none is accepted is the worst case, not a quiet one.
    COST: Terms("cost", "accepted", "cost", "verifiable"),
    "trace_completeness": Terms("complete", "settled", "incomplete", "settled"),
}


class _Objective(TypedDict):
    min_traffic: NotRequired[Ordinal]


# Each range leaves out the bounds that nothing could meet, and those that nothing could miss.
class _LeastShare(_Objective):
    min: Annotated[float, Rule(exclusiveMinimum=0, maximum=1)]


class _GreatestShare(_Objective):
    max: Annotated[float, Rule(minimum=0, exclusiveMaximum=1)]


class _MostPerRun(_Objective):
    max: Annotated[float, Rule(minimum=0, maximum=10**9)]


class _MostDollars(_Objective):
    max: Annotated[float, Rule(exclusiveMinimum=0, maximum=10**9)]


class Objectives(TypedDict, total=False):
    accepted_outcome_rate: _LeastShare
    unauthorized_effect_rate: _GreatestShare
    duplicate_effect_rate: _GreatestShare
    postcondition_failure_rate: _GreatestShare
    intervention_rate: _MostPerRun
    cost_per_accepted_outcome: _MostDollars
    trace_completeness: _LeastShare


@dataclass(frozen=True, slots=True)
class Objective:
    workflow: str | None
    """None for one over all runs."""
    sli: str
    bound: str
    """`min` or `max`."""
    target: float
    min_traffic: int | None = None

    @property
    def budget(self) -> Decimal:
        """The bad events that it allows for each one in the denominator."""
        target = Decimal(repr(self.target))
        return 1 - target if self.bound == "min" else target


def objectives_in(declared: Mapping[str, Any], workflow: str | None) -> Iterator[Objective]:
    """Those of a table that fits `Objectives`."""
    for sli in SLIS:
        if given := declared.get(sli):
            bound = "min" if "min" in given else "max"
            yield Objective(workflow, sli, bound, given[bound], given.get("min_traffic"))


def obstacle(sli: str, workflow: Mapping[str, Any]) -> str | None:
    """What a workflow lacks, if runs that keep to its charter can never give the SLI a value."""
    traffic = SLIS[sli].traffic
    if traffic in ("eligible", "verifiable") and not workflow.get("eligible", True):
        return "eligible runs"
    if traffic == "verifiable" and not workflow.get("verifiers"):
        return "verifiers"
    if traffic == "effects" and workflow.get("actions") == []:
        return "actions"
    return None
