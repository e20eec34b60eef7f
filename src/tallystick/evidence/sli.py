"""The contract's seven service-level indicators. docs/slis.md defines each term.

`counts_of` alone says what a run adds to them. Counts add up, and `figures` reads any sum of them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tallystick.contract import instants
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.objectives import COST, SLIS, Objective
from tallystick.contract.vocabulary import is_completed
from tallystick.evidence.objectives import DOLLAR, Counts, ratio, standing
from tallystick.evidence.run import RunVerdict

GROUPINGS: dict[str, Callable[[RunVerdict], str | None]] = {
    "workflow": lambda run: run.workflow,
    "release": lambda run: run.release,
    "tenant": lambda run: run.tenant,
    "hour": lambda run: run.started_at.isoformat()[:13] + ":00Z",
    "day": lambda run: run.started_at.isoformat()[:10],
    "week": lambda run: "{:04}-W{:02}".format(*run.started_at.isocalendar()),
    "month": lambda run: run.started_at.isoformat()[:7],
}

CHECK = "check."
"""Before a finding's code, it names the runs that have such a finding."""

BEHIND: dict[str, str] = {
    **{f"{sli}.{part}": getattr(SLIS[sli], part) for sli in SLIS for part in ("numerator", "denominator", "bad")},
    f"{COST}.bad": "cost_for_nothing",
    "runs": "runs",
    "runs_under_way": "under_way",
    "runs_completed": "completed",
    "runs_not_completed": "not_completed",
    "findings": "flagged",
    "unresolved_effects": "unresolved",
    "open_mismatches": "open_mismatches",
    "unpriced_calls": "unpriced",
    "runs_of_unknown_cost": "cost_unknown",
    **{f"unauthorized_effects.{cause}": cause for cause in ("denied", "mismatched", "missing")},
}
"""Each figure that has runs behind it, with the count that those runs add to."""

# What is known of a business operation, over all its runs.
_OF_OPERATIONS = {"eligible": 1, "verifiable": 2, "accepted": 4, "interventions": 8}


def counts_of(run: RunVerdict) -> dict[str, int]:
    """What a run adds to the figures, without the zeros."""
    settled, cost = run.status in ("ended", "overdue"), round((run.cost or 0) * DOLLAR)
    own = [effect for effect in run.effects if effect.counted_in == run.run_id]
    counts: dict[str, int] = {
        "runs": 1,
        "under_way": not settled,
        "cost": cost,
        "cost_for_nothing": bool(cost) and settled and not run.accepted,
        "cost_unknown": run.cost is None,
        "cost_in_doubt": bool(run.unpriced_calls) or (settled and run.cost is None),
        "unpriced": run.unpriced_calls,
        "unresolved": len(run.unresolved),
        "runs_with_unresolved": bool(run.unresolved),
        "open_mismatches": len(run.open_mismatches),
        "effects": len(own),
    }
    if settled:
        counts["settled"] = counts["complete" if run.complete else "incomplete"] = 1
        counts["completed" if is_completed(run.stop_reason or "") else "not_completed"] = 1
    if run.eligible:
        counts |= {"eligible": 1, "verifiable": run.has_verifier, "interventions": run.interventions}
        counts |= {"accepted": run.accepted, "unaccepted": run.has_verifier and not run.accepted}
    if own:
        causes = [effect.authority for effect in own if effect.authority != "allowed"]
        counts |= {cause: causes.count(cause) for cause in causes}
        counts["unauthorized"] = len(causes)
        counts["duplicates"] = sum(effect.duplicate for effect in own)
        counts["failed_postconditions"] = sum(effect.mismatched for effect in own)
    if run.findings:
        counts |= {"flagged": 1} | {CHECK + finding.check: 1 for finding in run.findings}
        # An unauthorised write that no service signed for is in no rate, and is no less unauthorised.
        places = {finding.place for finding in run.findings if finding.check == "unauthorized_effect"}
        counts["unreceipted"] = len(places - {f"effect {effect.facts.effect_id}" for effect in run.effects})
    return {name: int(count) for name, count in counts.items() if count}


def count_behind(figure: str) -> str:
    if figure not in BEHIND and not figure.startswith(CHECK):
        raise TallystickError(f"there is no figure '{figure}'; choose {CHECK}CODE or one of {', '.join(BEHIND)}")
    return BEHIND.get(figure, figure)


def behind(figure: str) -> Callable[[RunVerdict], bool]:
    """Whether a run is among those behind a figure of `BEHIND`, or has the finding that `check.CODE` names."""
    name = count_behind(figure)
    return lambda run: name in counts_of(run)


def figures(counts: Counts) -> Json:
    """In `counts`, an unresolved effect that several runs tell of must have been counted once."""
    return {
        "slis": {sli: ratio(sli, counts) for sli in SLIS},
        "runs": counts.get("runs", 0),
        "runs_under_way": counts.get("under_way", 0),
        "unresolved_effects": counts.get("unresolved", 0),
        "open_mismatches": counts.get("open_mismatches", 0),
        "unauthorized_effects": {cause: counts.get(cause, 0) for cause in ("denied", "mismatched", "missing")},
        "unpriced_calls": counts.get("unpriced", 0),
        "runs_of_unknown_cost": counts.get("cost_unknown", 0),
        "runs_with_unresolved_effects": counts.get("runs_with_unresolved", 0),
        "runs_with_findings": counts.get("flagged", 0),
        "findings": {name[len(CHECK) :]: n for name, n in sorted(counts.items()) if n and name.startswith(CHECK)},
    }


def measure(runs: Iterable[RunVerdict], by: Sequence[str] = (), objectives: Sequence[Objective] = ()) -> Json:
    """The SLIs of all the runs and, with `by`, of each group of them."""
    if unknown := [name for name in by if name not in GROUPINGS]:
        raise TallystickError(f"cannot group by '{unknown[0]}'; choose from {', '.join(GROUPINGS)}")
    total = _Group(objectives)
    groups: defaultdict[tuple[str | None, ...], _Group] = defaultdict(lambda: _Group(objectives))
    for run in runs:
        counts = counts_of(run)
        total.add(run, counts)
        if by:
            groups[tuple(GROUPINGS[name](run) for name in by)].add(run, counts)
    if not by:
        return total.to_json()
    keys = sorted(groups, key=lambda key: [value or "" for value in key])
    rows = [dict(zip(by, key, strict=True)) | groups[key].to_row() for key in keys]
    return total.to_json() | {"groups": rows}


@dataclass
class _Tally:
    added: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    unresolved: set[str] = field(default_factory=set)

    def add(self, run: RunVerdict, counts: Counts) -> None:
        for name, count in counts.items():
            self.added[name] += count
        self.unresolved.update(run.unresolved)

    @property
    def counts(self) -> dict[str, int]:
        return dict(self.added, unresolved=len(self.unresolved))


class _Group:
    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self._tallies = {workflow: _Tally() for workflow in {None, *(each.workflow for each in objectives)}}
        self._operations: defaultdict[str, int] = defaultdict(int)
        self._first: datetime | None = None

    def add(self, run: RunVerdict, counts: Counts) -> None:
        for workflow in self._tallies.keys() & {None, run.workflow}:
            self._tallies[workflow].add(run, counts)
        self._first = min(self._first or run.started_at, run.started_at)
        if run.eligible:
            known = sum(flag for name, flag in _OF_OPERATIONS.items() if name in counts)
            self._operations[run.operation or run.run_id] |= known

    def to_json(self) -> Json:
        counts, known = self._tallies[None].counts, Counter(self._operations.values())
        once = {name: sum(n for flags, n in known.items() if flags & flag) for name, flag in _OF_OPERATIONS.items()}
        return figures(counts) | {
            "by_operation": {
                sli: ratio(sli, counts | once) for sli in ("accepted_outcome_rate", "intervention_rate", COST)
            },
            "objectives": [standing(each, self._tallies[each.workflow].counts) for each in self._objectives],
        }

    def to_row(self) -> Json:
        """A group is not held to the objectives of a workflow of which it has no run."""
        assert self._first
        row = self.to_json()
        row["objectives"] = [each for each in row["objectives"] if self._tallies[each["workflow"]].added]
        return {"first_started_at": instants.to_text(instants.from_datetime(self._first))} | row
