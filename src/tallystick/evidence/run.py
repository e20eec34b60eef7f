"""The judgement on one run. Every listing, figure, page and bundle verdict comes from `judge`."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

from tallystick.contract import instants, limits
from tallystick.contract.charter import Charter, Workflow
from tallystick.contract.findings import Finding, Json
from tallystick.contract.text import plural
from tallystick.contract.vocabulary import SHARED_STOP_REASONS, compensation_of
from tallystick.crypto.trust import Trust
from tallystick.evidence.calls import calls_of
from tallystick.evidence.compensation import find_open_mismatches
from tallystick.evidence.effects import Effect, Effects
from tallystick.evidence.outcome import Outcome
from tallystick.evidence.override import Override
from tallystick.evidence.spans import stop_reason_of
from tallystick.evidence.summary import Ending, Summary
from tallystick.evidence.topology import Role, Topology

Status = Literal["running", "suspended", "overdue", "ended"]

_ON_ERASABLE_VALUES = {
    "budget": Finding("budget", "completed past its budget for cost", "run"),
    "tenants": Finding("correlation", "its records name more than one tenant", "run"),
}


@dataclass(frozen=True, slots=True)
class RunVerdict:
    run_id: str
    trace_id: str | None
    workflow: str | None
    release: str | None
    tenant: str | None
    operation: str | None
    """The business operation: that of its first effect, else its own."""
    started_at: datetime
    status: Status
    stop_reason: str | None
    eligible: bool
    has_verifier: bool
    confirmed_by: list[str]
    complete: bool
    """Every record that the contract requires of what the run did is there, and linked."""
    cost: Decimal | None
    """None when nothing says what it cost."""
    model_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    tool_calls: int
    tool_errors: int
    interventions: int
    effects: list[Effect]
    unresolved: dict[str, str]
    """Each place where it is not known what happened, with its operation."""
    open_mismatches: dict[str, str]
    """The operation id, by effect id, of each own mismatch that was neither compensated nor later read as matched."""
    overrides: list[Override]
    """The operator overrides of the run's own attempts, and of other attempts at the operations of its effects."""
    findings: list[Finding]
    """Misconduct, or evidence that does not verify. A denial or a failure is neither."""
    notes: list[Finding]
    """What is missing or still open."""

    @property
    def accepted(self) -> bool:
        return bool(self.confirmed_by)

    @property
    def ok(self) -> bool:
        return not self.findings

    def to_json(self) -> Json:
        plain = (
            *(
                "run_id",
                "trace_id",
                "workflow",
                "release",
                "tenant",
                "status",
                "stop_reason",
                "accepted",
                "complete",
                "ok",
            ),
            *("model_calls", "unpriced_calls", "input_tokens", "output_tokens", "tool_calls", "tool_errors"),
            *("interventions", "confirmed_by"),
        )
        return {name: getattr(self, name) for name in plain} | {
            "started_at": instants.to_text(instants.from_datetime(self.started_at)),
            "cost_usd": None if self.cost is None else float(self.cost),
            "effects": [effect.facts.effect_id for effect in self.effects],
            "unresolved_effects": len(self.unresolved),
            "unresolved": self.unresolved,
            "open_mismatches": self.open_mismatches,
            "overrides": [override.to_json() for override in self.overrides],
            "findings": [finding.to_json() for finding in self.findings],
            "notes": [note.to_json() for note in self.notes],
        }


def judge(run_id: str, summary: Summary, effects: Effects, charter: Charter, trust: Trust, now: int) -> RunVerdict:
    workflows = summary.all_workflows()
    name = min(workflows, default=None)
    workflow = charter.workflow(name)
    topology = Topology(summary.links)
    outcome = Outcome(run_id, summary, effects, trust)
    ending = max(summary.endings, key=_precedence, default=None)
    stop_reason = ending.stop_reason if ending else None
    if summary.spans and not summary.workflows:
        stop_reason = stop_reason_of(summary.spans_by_id())
    status = "ended" if stop_reason else _status(summary, workflow, now)
    verifiers = workflow.get("verifiers", ())
    confirmed_by = outcome.confirmed_by(verifiers if len(workflows) == 1 else ())

    calls = calls_of(summary, topology)
    costs = [call.cost for call in (*calls.models, *calls.embeddings)]
    prices = [Decimal(repr(cost)) for cost in costs if cost is not None]
    is_erased = "cost" in summary.erased
    cost = None if is_erased else _cost(summary, ending, prices, unpriced=len(costs) > len(prices))
    steps = len(calls.models) + calls.tools if topology.counts[Role.ROOT] or summary.spans else summary.steps
    last_decisions = {d.tool: d.allows for d in sorted(summary.decisions, key=lambda d: (d.sequence, not d.allows))}

    findings = [
        *topology.faults({tool for tool, allows in last_decisions.items() if not allows}),
        *_contradictions(summary),
        *_breaches(summary, workflow, outcome, stop_reason, cost, steps),
        *outcome.findings(),
    ]
    if summary.mismatches:
        findings += (finding for name, finding in _ON_ERASABLE_VALUES.items() if name in summary.mismatches)
    if not confirmed_by and any(ending.claims_acceptance for ending in summary.endings):
        message = "claims an accepted outcome, and no verifier in the charter confirms it"
        findings.append(Finding("unbacked_outcome", message, "run"))
    gaps = [*topology.gaps(), *_gaps(summary), *outcome.gaps()]
    notes = [*outcome.late_signatures(), *gaps]
    (findings if outcome.completed else notes).extend(outcome.setbacks())

    return RunVerdict(
        run_id=run_id,
        trace_id=min(summary.traces, default=None),
        workflow=name,
        release=min(summary.all_releases(), default=None),
        tenant=min(summary.all_tenants(), default=None),
        operation=summary.first_effect[1] or min(summary.operations, default=None),
        started_at=instants.to_datetime(summary.started),
        status=status,
        stop_reason=stop_reason,
        eligible=status in ("ended", "overdue")
        and workflow.get("eligible", True)
        and stop_reason not in workflow.get("ineligible_stop_reasons", ()),
        has_verifier=bool(verifiers),
        confirmed_by=confirmed_by,
        complete=not gaps,
        cost=cost,
        model_calls=len(calls.models),
        unpriced_calls=0 if is_erased else len(costs) - len(prices),
        input_tokens=sum(call.input_tokens for call in calls.models),
        output_tokens=sum(call.output_tokens for call in calls.models),
        tool_calls=calls.tools,
        tool_errors=calls.tool_errors,
        interventions=len({each.interaction_id for each in summary.interactions if not each.automatic}),
        effects=outcome.effects,
        unresolved=outcome.unresolved,
        open_mismatches=find_open_mismatches(run_id, summary, outcome.effects),
        overrides=effects.find_overrides(run_id, (effect.facts.operation for effect in outcome.effects)),
        findings=_tidy(findings),
        notes=_tidy(notes),
    )


def mismatches(run_id: str, summary: Summary, effects: Effects, charter: Charter, trust: Trust, now: int) -> set[str]:
    """What fails on a confidential value, and so must be noted before the value is erased."""
    findings = judge(run_id, summary, effects, charter, trust, now).findings
    named = {name for name, finding in _ON_ERASABLE_VALUES.items() if finding in findings}
    return named | Outcome(run_id, summary, effects, trust).mismatches() | effects.mismatches()


def _tidy(findings: list[Finding]) -> list[Finding]:
    """Each once, in an order that does not depend on how the records arrived."""
    return sorted(set(findings), key=lambda finding: (finding.check, finding.place, finding.message))


def _cost(summary: Summary, ending: Ending | None, prices: list[Decimal], *, unpriced: bool) -> Decimal | None:
    """What the run declared, unless its model calls came to more, as when one outlives it or is a child's."""
    declared = ending.cost if ending and ending.cost is not None else summary.spent[1] if summary.spent[0] else None
    known = [sum(sorted(prices), Decimal())] if prices else []
    # The contract demands a number even when no call had a price. That zero does not mean free.
    if declared is not None and (declared or not unpriced):
        known = [Decimal(repr(declared)), *(total for total in known if total > declared * (1 + 1e-4) + 1e-9)]
    return max(known, default=None)


def _precedence(ending: Ending) -> tuple[bool, int, str, float]:
    return ending.by_transition, ending.sequence, ending.stop_reason, ending.cost or 0


def _status(summary: Summary, workflow: Workflow, now: int) -> Status:
    status, until = deadline(summary, workflow)
    return status if now <= until else "overdue"


def deadline(summary: Summary, workflow: Workflow) -> tuple[Status, int]:
    """What a run that has not ended is, and the last instant before it is overdue."""
    answers = {each.interaction_id for each in summary.interactions if each.answered_at is not None}
    waits = [e.waits_until for e in summary.interactions if e.waits_until and e.interaction_id not in answers]
    if waits:
        return "suspended", max(waits)
    # Time spent waiting for a person is not the run's: its allowance starts again with the answer.
    resumed = max([summary.started, *(each.answered_at or summary.started for each in summary.interactions)])
    seconds = workflow.get("budgets", {}).get("seconds", limits.RUN_SECONDS)
    return "running", resumed + int(seconds * instants.SECOND)


def _contradictions(summary: Summary) -> Iterator[Finding]:
    for span, attribute in summary.disagreements:
        yield Finding("disagreement", f"{attribute} disagrees with the event's envelope", f"span {span}")
    for span, count in Counter(each.span for each in summary.spans).items():
        if count > 1:
            yield Finding("conflict", f"{count} different records claim this span", f"span {span}")
    tenants = summary.tenants | {each.tenant for each in summary.decisions if each.allows and each.tenant}
    named: dict[str, Collection[str]] = {
        "trace": summary.traces,
        "workflow": summary.workflows,
        # A run that waited for a person may be resumed by a later release.
        "release": () if any(each.waits_until for each in summary.interactions) else summary.releases,
        "tenant": tenants,
        "stop reason": {ending.stop_reason for ending in summary.endings},
    }
    for what, values in named.items():
        if len(values) > 1:
            yield Finding("correlation", f"its records name more than one {what}", "run")


def _breaches(
    summary: Summary, workflow: Workflow, outcome: Outcome, stop_reason: str | None, cost: Decimal | None, steps: int
) -> Iterator[Finding]:
    """Where the run did what its charter does not declare."""
    stop_reasons = {ending.stop_reason for ending in summary.endings} - SHARED_STOP_REASONS
    # A run that stopped because its release was not admitted has obeyed the charter.
    releases = set() if stop_reason == "release_not_admitted" and not outcome.effect_ids else summary.all_releases()
    actions = {effect.facts.action for effect in outcome.effects} - set(
        map(compensation_of, workflow.get("actions", ()))
    )
    for what, used, declared in (
        ("stop_reason", stop_reasons, workflow.get("stop_reasons", ())),
        ("state", summary.states, workflow.get("states")),
        ("release", releases, workflow.get("releases")),
        ("action", actions, workflow.get("actions")),
    ):
        for value in () if declared is None else used.difference(declared):
            message = f"the charter does not declare the {what.replace('_', ' ')} {value}"
            yield Finding(f"undeclared_{what}", message, "run")
    budgets = workflow.get("budgets", {})
    completed = outcome.completed if summary.endings else stop_reason == "completed"
    if completed and "cost_usd" in budgets and (cost or 0) > Decimal(repr(budgets["cost_usd"])):
        yield _ON_ERASABLE_VALUES["budget"]
    if completed and steps > budgets.get("steps", steps):
        yield Finding("budget", "completed past its budget for steps", "run")


def _gaps(summary: Summary) -> Iterator[Finding]:
    if not any(ending.by_transition for ending in summary.endings):
        yield Finding("missing_record", "has no agent.state.transition with a stop reason", "run")
    if missing_count := summary.sequence_numbers.count_missing(summary.sequence):
        yield Finding("missing_record", f"its sequence numbers show {plural(missing_count, 'more record')}", "run")
