"""When to alert. The monitor and the rules for Prometheus both take their thresholds from here."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

from tallystick.contract import instants
from tallystick.contract.findings import Json
from tallystick.contract.objectives import COST, SLIS, Objective
from tallystick.contract.text import plural
from tallystick.evidence.objectives import Counts, amount

Severity = Literal["page", "ticket"]

WINDOWS = {
    name: minutes * 60 * instants.SECOND
    for name, minutes in (("5m", 5), ("30m", 30), ("1h", 60), ("6h", 360), ("3d", 4320))
}
MIN_TRAFFIC = 10
"""In a burn rate's long window, unless the objective says otherwise."""

OFFENCE_WINDOW = 24 * instants.HOUR
"""How long an unauthorised or duplicate effect keeps its alert firing, from when the log learnt of it."""

OFFENCES = {"unauthorized_effect": ("unauthorized", "unreceipted"), "duplicate_effect": ("duplicates",)}
"""The alerts that need no objective and no traffic, each with the counts that raise it."""

OPEN_EFFECT_GRACE = 5 * 60 * instants.SECOND
"""How long a run that is still under way may take to resolve or compensate an attempt, before that raises an alert."""


class OpenEffectAlert(NamedTuple):
    """An alert that needs no objective and has no window: it fires until its effects are resolved."""

    name: str
    figure: str
    """The key in `sli.BEHIND` that lists its runs."""
    problem: str

    @property
    def effect_count_key(self) -> str:
        return f"alert.{self.name}.effects"

    @property
    def run_count_key(self) -> str:
        return f"alert.{self.name}.runs"

    def format_summary(self, run_count: int | str) -> str:
        runs = plural(run_count, "run") if isinstance(run_count, int) else f"{run_count} run(s)"
        return f"{runs} with {self.problem}; see `tallystick reconcile`"


UNRESOLVED_EFFECT = OpenEffectAlert("unresolved_effect", "unresolved_effects", "an effect whose outcome is not known")
OPEN_MISMATCH = OpenEffectAlert(
    "open_mismatch", "open_mismatches", "a mismatched effect that was neither compensated nor corrected"
)
OPEN_EFFECT_ALERTS = {alert.name: alert for alert in (UNRESOLVED_EFFECT, OPEN_MISMATCH)}


class Burn(NamedTuple):
    name: str
    long: str
    short: str
    factor: Decimal
    severity: Severity


# At these rates the long window uses 2%, 5% and 10% of a budget for 30 days.
BURNS = (
    Burn("fast_burn", "1h", "5m", Decimal("14.4"), "page"),
    Burn("medium_burn", "6h", "30m", Decimal(6), "page"),
    Burn("slow_burn", "3d", "6h", Decimal(1), "ticket"),
)


@dataclass(frozen=True, slots=True)
class Alert:
    """All but `runs` and `marks` comes from the charter, or is a number."""

    name: str
    severity: Severity
    summary: str
    workflow: str | None = None
    sli: str | None = None
    runs: tuple[str, ...] = ()
    """The latest that raised it."""
    marks: frozenset[str] = frozenset()
    """One that was not there before means a further offence."""

    @property
    def key(self) -> str:
        return "/".join(filter(None, (self.name, self.workflow, self.sli)))

    @property
    def figure(self) -> str:
        """The figure that lists the runs behind this alert."""
        if self.name in OPEN_EFFECT_ALERTS:
            return OPEN_EFFECT_ALERTS[self.name].figure
        return f"{self.sli}.bad" if self.sli else f"check.{self.name}"

    def labels(self) -> Json:
        return {"alert": self.name, "severity": self.severity, "workflow": self.workflow, "sli": self.sli}

    def to_json(self) -> Json:
        return self.labels() | {"summary": self.summary, "runs": list(self.runs)}


class Spending(NamedTuple):
    """Of an objective's budget, in one window."""

    bad: float
    total: int
    traffic: int

    @classmethod
    def of(cls, sli: str, counts: Counts) -> "Spending":
        terms = SLIS[sli]
        return cls(float(amount(counts, terms.bad)), counts.get(terms.denominator, 0), counts.get(terms.traffic, 0))

    @property
    def rate(self) -> float:
        """Money spent for no outcome has no finite rate, here as in Prometheus."""
        return self.bad / self.total if self.total else math.inf if self.bad else 0.0


def offences(name: str, counts: Counts) -> int:
    return sum(counts.get(each, 0) for each in OFFENCES[name])


def offence_summary(name: str, count: int | str) -> str:
    noun = name.replace("_", " ")
    counted = plural(count, noun) if isinstance(count, int) else f"{count} {noun}(s)"
    return f"{counted} came to light in the last {OFFENCE_WINDOW // instants.HOUR} hours"


def thresholds(objective: Objective) -> Iterator[tuple[Burn, float]]:
    """Each burn alert of an objective, with the rate of bad events that both its windows must exceed."""
    budget = objective.budget
    if not budget and any(SLIS[objective.sli].bad in names for names in OFFENCES.values()):
        return  # The first such effect has raised its own alert.
    for burn in BURNS:
        threshold = burn.factor * budget
        if objective.sli != COST and budget < 1:
            # Or a loose objective would stay silent while everything failed: 14.4 times 10% is out of reach.
            threshold = min(threshold, 1 - (1 - budget) / 10)
        yield burn, float(threshold)


def min_traffic(objective: Objective) -> int:
    return objective.min_traffic or MIN_TRAFFIC


def burning(objective: Objective, spending: Callable[[str], Spending]) -> Iterator[Alert]:
    """The long window shows that it matters, and the short one that it is still going on."""
    for burn, threshold in thresholds(objective):
        long = spending(burn.long)
        if long.traffic >= min_traffic(objective) and long.rate > threshold and spending(burn.short).rate > threshold:
            if objective.sli == COST:
                seen = f"${long.bad:,.4f} for {long.total:,} accepted"
            else:
                seen = f"{long.bad:,.0f} bad in {long.total:,}"
            summary = f"{burn_summary(objective, burn)} ({seen} over {burn.long})"
            yield Alert(burn.name, burn.severity, summary, objective.workflow, objective.sli)


def burn_summary(objective: Objective, burn: Burn) -> str:
    return (
        f"{objective.sli} of {objective.workflow or 'all workflows'} is using up the budget of its objective, "
        f"{objective.bound} {objective.target}, over both {burn.long} and {burn.short}"
    )
