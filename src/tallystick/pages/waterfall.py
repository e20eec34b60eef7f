"""A run's events as bars on one axis. It asks nothing of an event but its name and its time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.pages.timeline import SETBACKS, described, duration_of

MOST_STEPS = 500
_DEEPEST = 8

_KINDS = {
    catalog.RUN.name: "agent",
    catalog.INFERENCE.name: "model",
    catalog.TOOL.name: "tool",
    catalog.DECISION.name: "guard",
    catalog.EFFECT.name: "guard",
    catalog.READBACK.name: "guard",
    catalog.HUMAN.name: "person",
}
# For each kind of span: its title, and the member that names it.
_SPANS = {
    "agent": ("Agent", "agent_id"),
    "model": ("Model call", "model"),
    "embedding": ("Embedding", "model"),
    "tool": ("Tool", "name"),
}


@dataclass(frozen=True)
class Step:
    depth: int
    kind: str
    title: str
    words: tuple[str, ...]
    left: float
    width: float
    duration: int
    event: Json

    @property
    def is_setback(self) -> bool:
        return not SETBACKS.isdisjoint(self.words)

    @property
    def fields(self) -> list[tuple[str, str]]:
        return sorted(_flat("", self.event))


@dataclass(frozen=True)
class Waterfall:
    steps: list[Step]
    left_out: int
    length: int


def waterfall(events: Sequence[tuple[int, Json]]) -> Waterfall:
    """From events in the order of their tree, each with its depth."""
    times = [(instants.parse(event["occurred_at"]), duration_of(event)) for _, event in events]
    start = min((at for at, _ in times), default=0)
    length = max((at + duration - start for at, duration in times), default=0)
    scale, steps = 100 / max(length, 1), []
    for (depth, event), (at, duration) in zip(events[:MOST_STEPS], times, strict=False):
        place = round((at - start) * scale, 2), round(duration * scale, 2)
        steps.append(Step(min(depth, _DEEPEST), *_named(event), *place, duration, event))
    return Waterfall(steps, len(events) - len(steps), length)


def _named(event: Json) -> tuple[str, str, tuple[str, ...]]:
    name = event["event_name"]
    if name == catalog.SPAN.name:
        kind = event["kind"]
        title, member = _SPANS.get(kind, ("Step", "name"))
        words = tuple(str(event[each]) for each in (member, "status") if each in event)
    else:
        kind, (title, words) = _KINDS.get(name, "other"), described(name, event)
    return "other" if kind == "step" else kind, title, tuple(word for word in words if word != "ok")


def _flat(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{path}.{key}" if path else str(key), member)
    elif value is not None:
        yield path, str(value).lower() if isinstance(value, bool) else str(value)
