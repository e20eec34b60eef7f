"""Which of a run's unresolved and mismatched effects raise an alert now.

Every effect is unresolved while it is in flight, and mismatched while its compensation is. So a run that is under way
has a grace period for each attempt. The result depends only on the log and the clock, so a restart keeps it.
"""

from typing import NamedTuple

from tallystick.contract import catalog, instants
from tallystick.evidence.alerts import OPEN_EFFECT_GRACE, OPEN_MISMATCH, UNRESOLVED_EFFECT
from tallystick.evidence.run import RunVerdict
from tallystick.evidence.summary import Summary
from tallystick.log.store import Run, Store


class OpenEffects(NamedTuple):
    counts: dict[str, int]
    """By the count keys of `OpenEffectAlert`, without the zeros."""
    next_due: int | None
    """The next instant at which a grace period ends."""


def count_open_effects(store: Store, run: Run, summary: Summary, verdict: RunVerdict, now: int) -> OpenEffects:
    operations_by_alert = {
        UNRESOLVED_EFFECT: verdict.unresolved.values(),
        OPEN_MISMATCH: verdict.open_mismatches.values(),
    }
    open_operations = {operation for operations in operations_by_alert.values() for operation in operations}
    due_times = {}
    if open_operations and verdict.status in ("running", "suspended"):
        attempt_times = _read_attempt_times(store, run, summary, open_operations)
        due_times = {each: at + OPEN_EFFECT_GRACE for each, at in attempt_times.items() if at + OPEN_EFFECT_GRACE > now}
    counts: dict[str, int] = {}
    for alert, operations in operations_by_alert.items():
        if effect_count := sum(operation not in due_times for operation in operations):
            counts |= {alert.effect_count_key: effect_count, alert.run_count_key: 1}
    return OpenEffects(counts, min(due_times.values(), default=None))


def _read_attempt_times(store: Store, run: Run, summary: Summary, operations: set[str]) -> dict[str, int]:
    """Return, for each of `operations`, the time of its first unrefused attempt or, without one, the run's start.

    No time is later than the arrival of its record, so a producer's clock cannot postpone an alert.
    """
    refused_intents = {intent.intent_id for intent in summary.intents if intent.refused_at}
    started_at = summary.started
    attempt_times: dict[str, int] = {}
    for _, entry in store.entries(run):
        received_at = entry.received_ms * instants.MILLISECOND
        started_at = min(started_at, received_at)
        if entry.type != catalog.EFFECT.name or entry.is_gone:
            continue
        event = entry.record()
        if event["intent_id"].lower() not in refused_intents:
            operation, occurred_at = event["operation_id"], instants.parse(event["occurred_at"])
            attempt_times[operation] = min(occurred_at, received_at, attempt_times.get(operation, received_at))
    return {operation: attempt_times.get(operation, started_at) for operation in operations}
