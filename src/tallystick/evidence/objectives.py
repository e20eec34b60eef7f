"""Whether an objective is met. It is only if what is not known could not change the answer."""

from collections.abc import Mapping
from decimal import Decimal

from tallystick.contract.findings import Json
from tallystick.contract.objectives import COST, SLIS, Objective
from tallystick.contract.text import plural

Counts = Mapping[str, int]
"""As `sli.counts_of` gives them, or a sum of such. A count of zero may be absent."""

DOLLAR = 10**12
"""Costs are counted in whole parts of a dollar, so that a sum is exact in any order and can be undone."""


def amount(counts: Counts, name: str) -> int | Decimal:
    return Decimal(counts.get(name, 0)) / DOLLAR if name == "cost" else counts.get(name, 0)


def ratio(sli: str, counts: Counts) -> Json:
    numerator, denominator = amount(counts, SLIS[sli].numerator), counts.get(SLIS[sli].denominator, 0)
    nothing_known = sli == COST and counts.get("cost_unknown", 0) == counts.get("runs", 0)
    return {
        "value": float(numerator / denominator) if denominator and not nothing_known else None,
        "numerator": float(numerator) if isinstance(numerator, Decimal) else numerator,
        "denominator": denominator,
    }


def standing(objective: Objective, counts: Counts) -> Json:
    """`status` is `met`, `missed`, or `unknown` with a `reason`."""
    status, reason = _status(objective, counts)
    named = {"workflow": objective.workflow, "sli": objective.sli, objective.bound: objective.target}
    return named | ratio(objective.sli, counts) | {"status": status, "reason": reason}


def _status(objective: Objective, counts: Counts) -> tuple[str, str | None]:
    terms, needed = SLIS[objective.sli], objective.min_traffic or 1
    bad, total, traffic = amount(counts, terms.bad), counts.get(terms.denominator, 0), counts.get(terms.traffic, 0)
    if not counts.get("runs"):
        return "unknown", "no runs"
    if traffic < needed:
        return "unknown", f"traffic of {traffic:,} is below {needed:,}" if traffic else "nothing to measure"
    if bad > objective.budget * total:
        return "missed", None
    if not total:
        return "unknown", "nothing to measure"
    if objective.sli == COST and (doubts := counts.get("cost_in_doubt", 0)):
        return "unknown", f"the cost of {plural(doubts, 'run')} is not known in full"
    if terms.denominator == "effects":
        doubts = counts.get("unresolved", 0)
        unreceipted = counts.get("unreceipted", 0) if terms.bad == "unauthorized" else 0
        if bad + unreceipted > objective.budget * (total + unreceipted):
            return "unknown", f"there is no receipt for {plural(unreceipted, 'unauthorized write')}"
        if bad + unreceipted + doubts > objective.budget * (total + unreceipted + doubts):
            return "unknown", f"{plural(doubts, 'unresolved effect')} could make it a miss"
    return "met", None
