"""Figures and times, as people read them."""

from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from tallystick.contract import instants
from tallystick.contract.findings import Json
from tallystick.contract.objectives import COST
from tallystick.contract.text import percent
from tallystick.contract.vocabulary import is_completed
from tallystick.evidence.run import RunVerdict
from tallystick.evidence.sli import CHECK, count_behind

_UNITS = (("d", 24 * instants.HOUR), ("h", instants.HOUR), ("min", 60 * instants.SECOND), ("s", instants.SECOND))


class Sli(NamedTuple):
    title: str
    numerator: str
    denominator: str
    without: str
    """Why it may have no value."""


_NO_EFFECT = "No effect has a receipt"
SLIS = {
    "accepted_outcome_rate": Sli("Accepted outcomes", "accepted", "run", "No settled run has a verifier"),
    "unauthorized_effect_rate": Sli("Unauthorised effects", "unauthorised", "effect", _NO_EFFECT),
    "duplicate_effect_rate": Sli("Duplicate effects", "duplicate", "effect", _NO_EFFECT),
    "postcondition_failure_rate": Sli("Postcondition failures", "mismatched", "effect", _NO_EFFECT),
    "intervention_rate": Sli("Interventions", "by a person", "run", "No eligible run has settled"),
    COST: Sli("Cost per accepted outcome", "spent", "outcome", "No accepted outcome of known cost"),
    "trace_completeness": Sli("Trace completeness", "complete", "run", "No run has settled"),
}

# By the count that a figure's runs add to.
_RUNS = {
    "runs": "All runs",
    "completed": "Completed",
    "not_completed": "Not completed",
    "under_way": "Under way",
    "flagged": "With findings",
    "accepted": "Accepted",
    "unaccepted": "Not accepted",
    "verifiable": "With a verifier",
    "eligible": "Eligible",
    "settled": "Ended or overdue",
    "complete": "With a complete trace",
    "incomplete": "With an incomplete trace",
    "cost_unknown": "Of unknown cost",
    "cost_for_nothing": "With a cost and no accepted outcome",
}
_OF_OTHER_THINGS = {
    "effects": "With an effect",
    "unresolved": "With an unresolved effect",
    "unauthorized": "With an unauthorised effect",
    "denied": "With an effect that was denied",
    "mismatched": "With an effect that was not the one allowed",
    "missing": "With an effect that has no decision",
    "duplicates": "With a duplicate effect",
    "failed_postconditions": "With a mismatched readback",
    "open_mismatches": "With an open mismatch",
    "interventions": "With an intervention",
    "cost": "With a cost",
    "unpriced": "With an unpriced call",
}
FILTERS = (
    *("runs", "runs_completed", "runs_not_completed", "runs_under_way", "findings", "unresolved_effects"),
    "open_mismatches",
    *("accepted_outcome_rate.numerator", "accepted_outcome_rate.bad", "unauthorized_effect_rate.numerator"),
    *("duplicate_effect_rate.numerator", "postcondition_failure_rate.numerator", "intervention_rate.numerator"),
    "trace_completeness.bad",
)


def figure_title(figure: str) -> str:
    if figure.startswith(CHECK):
        return f"With the finding {figure.removeprefix(CHECK)}"
    return (_RUNS | _OF_OTHER_THINGS).get(count_behind(figure), figure)


def counts_runs(figure: str) -> bool:
    """Whether its count is the number of its runs. A run may have two effects."""
    return figure.startswith(CHECK) or count_behind(figure) in _RUNS


def span(nanoseconds: int) -> str:
    for unit, size in _UNITS:
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.1f} {unit}"
    return f"{nanoseconds // instants.MILLISECOND} ms"


def number(count: int) -> str:
    return f"{count:,}"


def money(amount: float | Decimal | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def tick(amount: float) -> str:
    """Dollars on an axis, where every amount is round."""
    if amount == int(amount):
        return f"${amount:,.0f}"
    return f"${amount:,.2f}" if round(amount, 2) == round(amount, 9) else f"${amount:.3g}"


def value(amount: float, sli: str) -> str:
    return money(amount) if sli == COST else percent(amount)


def target(objective: Json) -> str:
    sign, bound = ("≥", objective["min"]) if "min" in objective else ("≤", objective["max"])
    return f"{sign} ${bound:,.12g}" if objective["sli"] == COST else f"{sign} {100 * bound:.12g}%"


def moment(at: datetime | int) -> str:
    """To the second, in UTC."""
    return instants.to_words(at if isinstance(at, int) else instants.from_datetime(at))[:19]


def in_a_form(at: datetime) -> str:
    """In UTC, as a form's field for a time takes it."""
    return instants.to_text(instants.from_datetime(at)).removesuffix("Z").removesuffix(":00.000")


def short(name: str) -> str:
    """The start of a digest or a pseudonym."""
    return name.removeprefix("sha256:")[:10]


def acceptors(run: RunVerdict) -> list[str]:
    """Who confirmed its outcome, without their keys' fingerprints."""
    return sorted({signer.rpartition(" (key ")[0] for signer in run.confirmed_by})


def tone(run: RunVerdict) -> str:
    """Of how it stopped. That it completed is the run's own word, and is never shown as good."""
    return "plain" if is_completed(run.stop_reason or "") or run.status in ("running", "suspended") else "warn"
