"""Whether a run may take another step: cancellation, its budgets, and the circuit breaker."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, cast

from tallystick.agent.breaker import Breaker
from tallystick.agent.counters import Counters
from tallystick.agent.stops import Refused
from tallystick.contract.charter import Budgets
from tallystick.evidence.calls import calls_of
from tallystick.evidence.spans import SpanFacts
from tallystick.evidence.summary import Summary
from tallystick.evidence.topology import Topology

_STEPS, _COST, _SPAN_STEPS, _SPAN_COST, _CANCELLATIONS = _INDEXES = range(5)


def tightest(one: Budgets, other: Budgets) -> Budgets:
    limits: Any = {**one}
    for kind, limit in cast("dict[str, float]", other).items():
        limits[kind] = min(limits.get(kind, limit), limit)
    return cast("Budgets", limits)


@dataclass
class Allowance:
    """The parent and its forked children share the usage and the cancellation."""

    budgets: Budgets
    breaker: Breaker | None
    since: float = field(default_factory=time.monotonic)
    _spans: list[SpanFacts] = field(default_factory=list)
    """A framework's. They may report the run's own calls again, so the larger of the two counts."""
    _observed: tuple[int, float, int] = (0, 0, 0)
    """The length of `_spans`, and their cost and steps, when they were last added to the counters."""

    def __post_init__(self) -> None:
        self.counters = Counters(len(_INDEXES), self._count_spans)

    @property
    def steps(self) -> int:
        return int(self.counters.values[_STEPS])

    @property
    def cost(self) -> float:
        return float(self.counters.values[_COST])

    @property
    def is_cancelled(self) -> bool:
        return bool(self.counters.values[_CANCELLATIONS])

    def cancel_run(self) -> None:
        self.counters.add(_CANCELLATIONS, 1)

    def add_steps(self, step_count: int) -> None:
        self.counters.add(_STEPS, step_count)

    def add_cost(self, cost_usd: float) -> None:
        self.counters.add(_COST, cost_usd)

    def add_span(self, span: SpanFacts) -> None:
        self._spans.append(span)
        if self.budgets and self.counters.is_shared:  # Another process may take the next step.
            self._count_spans()

    def require(self) -> None:
        """A budget cannot stop a call that is under way. It refuses the next."""
        if self.counters.values[_CANCELLATIONS]:
            raise Refused("cancelled")
        if self.counters.is_detached:
            raise Refused("internal_error", "os.fork() could not share the run's budgets: no temporary file or memory")
        if budgets := self.budgets:
            if "cost_usd" in budgets and max(self.cost, self._count_spans()[0]) >= budgets["cost_usd"]:
                raise Refused("budget_exhausted", "the run has spent its budget")
            if "seconds" in budgets and time.monotonic() - self.since >= budgets["seconds"]:
                raise Refused("timeout_exhausted", "the run has had its time")

    def tighten(self, budgets: Budgets) -> None:
        """To a charter that was changed, or could not be read, when the run began. The step under way is held to it."""
        if (tighter := tightest(self.budgets, budgets)) != self.budgets:
            self.budgets = tighter
            self.require()
            if self.steps > tighter.get("steps", self.steps):
                raise Refused("budget_exhausted", "the run has taken all its steps")

    def take_step(self, name: str) -> None:
        """A step is a call to a model, a tool or an action."""
        self.require()
        limit = self.budgets.get("steps", math.inf)
        if limit < math.inf and max(self.steps, self._count_spans()[1]) >= limit:
            raise Refused("budget_exhausted", "the run has taken all its steps")
        if self.breaker and not self.breaker.admits(name):
            raise Refused("circuit_breaker", f"{name} has been failing")
        if self.counters.add(_STEPS, 1, limit) >= limit:
            raise Refused("budget_exhausted", f"another thread or process took the last of the run's {limit} steps")

    def note(self, name: str, *, failed: bool) -> None:
        if self.breaker:
            self.breaker.note(name, failed=failed)

    def _count_spans(self) -> tuple[float, float]:
        """Adds this process's new spans to the counters. Returns the cost and the steps of every process's spans."""
        if (count := len(self._spans)) != self._observed[0]:
            calls = calls_of(Summary(spans=self._spans[:count]), Topology([]))
            cost = sum(call.cost or 0 for call in (*calls.models, *calls.embeddings))
            step_count = len(calls.models) + calls.tools
            previous, self._observed = self._observed, (count, cost, step_count)
            self.counters.add(_SPAN_COST, cost - previous[1])
            self.counters.add(_SPAN_STEPS, step_count - previous[2])
        return self.counters.values[_SPAN_COST], self.counters.values[_SPAN_STEPS]
