"""The figures in Prometheus's text format. Every label's value is a word of ours, or a name from the charter.

All are gauges: a late record, or a key that is revoked, can lower any of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from tallystick.contract.charter import Charter
from tallystick.contract.findings import Json
from tallystick.contract.objectives import Objective
from tallystick.evidence.alerts import Alert, Spending

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

HELP = {
    "monitor_complete": "1 if the figures cover the whole log as it was at the last refresh.",
    "monitor_refresh_timestamp_seconds": "When the log was last read without a fault.",
    "runs": "Runs in the log.",
    "runs_of_unknown_cost": "Runs of which nothing says what they cost.",
    "unpriced_calls": "Model calls with no known price.",
    "runs_with_finding": "Runs that have a finding, by its check.",
    "unresolved_effects": "Effects of which it is not known what happened.",
    "sli": "An SLI over the whole log. Absent while it has no value.",
    "sli_numerator": "The numerator of an SLI over the whole log.",
    "sli_denominator": "The denominator of an SLI over the whole log.",
    "objective": "The bound that the charter sets for an SLI.",
    "window_bad": "What the runs that settled in a window used of an objective's budget.",
    "window_denominator": "The SLI's denominator over the runs that settled in a window.",
    "window_traffic": "The runs or effects in a window that count towards an objective's minimum of traffic.",
    "recent_offences": "Unauthorized or duplicate effects that came to light in the last 24 hours.",
    "runs_with_open_effect": "Runs with an unresolved effect or an open mismatch that is past its grace period.",
    "alert_firing": "1 for each alert that Tallystick itself finds firing.",
}


@dataclass
class Scrape:
    complete: bool
    refreshed_at: float
    objectives: list[Objective]
    firing: list[Alert]
    offences: dict[str, dict[str, int]] = field(default_factory=dict)
    open_effect_runs: dict[str, int] = field(default_factory=dict)
    figures: dict[str, Json] = field(default_factory=dict)
    unresolved: int | None = None
    spending: dict[tuple[Objective, str], Spending] = field(default_factory=dict)

    def collect(self) -> list[Metric]:
        families = {name: Metric(f"tallystick_{name}", text, "gauge") for name, text in HELP.items()}
        for name, labels, value in self._samples():
            if value is not None:
                families[name].add_sample(families[name].name, {k: v for k, v in labels.items() if v}, value)
        return [family for family in families.values() if family.samples]

    def _samples(self) -> Iterator[tuple[str, Json, float | None]]:
        yield "monitor_complete", {}, self.complete
        yield "monitor_refresh_timestamp_seconds", {}, self.refreshed_at
        yield "unresolved_effects", {}, self.unresolved
        for workflow, figures in self.figures.items():
            for name in ("runs", "runs_of_unknown_cost", "unpriced_calls"):
                yield name, {"workflow": workflow}, figures[name]
            for check, count in figures["findings"].items():
                yield "runs_with_finding", {"workflow": workflow, "check": check}, count
            for sli, ratio in figures["slis"].items():
                for name, part in (
                    ("sli", "value"),
                    ("sli_numerator", "numerator"),
                    ("sli_denominator", "denominator"),
                ):
                    yield name, {"workflow": workflow, "sli": sli}, ratio[part]
        for each in self.objectives:
            yield "objective", {"workflow": each.workflow, "sli": each.sli, "bound": each.bound}, each.target
        for (each, window), spending in self.spending.items():
            for name, value in zip(("window_bad", "window_denominator", "window_traffic"), spending, strict=True):
                yield name, {"workflow": each.workflow, "sli": each.sli, "window": window}, value
        for workflow, offences in self.offences.items():
            for kind, count in offences.items():
                yield "recent_offences", {"workflow": workflow, "kind": kind}, count
        for kind, run_count in self.open_effect_runs.items():
            yield "runs_with_open_effect", {"kind": kind}, run_count
        for alert in self.firing:
            yield "alert_firing", alert.labels(), 1


def exposition(scrape: Scrape) -> str:
    return generate_latest(scrape).decode()


def other_label(charter: Charter) -> str:
    """For the runs of every workflow that the charter does not declare. No workflow's name starts with `_`."""
    return "_other" if "other" in charter.workflows else "other"
