"""The shape of a trace: which record hangs under which."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Final

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Finding, Json
from tallystick.crypto.canonical import canonical

WROTE_WITH_NO_EFFECT = "wrote, but has no agent.external.effect"


class Role:
    """A record's place in the topology, as the one letter that a summary keeps."""

    ROOT: Final = "R"
    CONTEXT: Final = "C"
    MODEL: Final = "M"
    READ: Final = "T"
    WRITE: Final = "W"
    FAILED_TOOL: Final = "F"
    DENIED_TOOL: Final = "X"
    ALLOW: Final = "A"
    DENY: Final = "D"
    EFFECT: Final = "E"
    READBACK: Final = "B"
    HUMAN: Final = "H"
    TRANSITION: Final = "S"
    VERIFICATION: Final = "V"
    OWN_TYPE: Final = "O"


TOOLS = Role.READ + Role.WRITE + Role.FAILED_TOOL + Role.DENIED_TOOL

_ROLES = {
    catalog.RUN.name: Role.ROOT,
    catalog.CONTEXT.name: Role.CONTEXT,
    catalog.INFERENCE.name: Role.MODEL,
    catalog.EFFECT.name: Role.EFFECT,
    catalog.READBACK.name: Role.READBACK,
    catalog.HUMAN.name: Role.HUMAN,
    catalog.TRANSITION.name: Role.TRANSITION,
    catalog.VERIFICATION.name: Role.VERIFICATION,
}

# The contract's tree, with two allowances: its reference implementation hangs each transition under
# the one before, and a tool may itself build context and call models and tools.
_PARENTS = {
    **dict.fromkeys(Role.CONTEXT + Role.MODEL + TOOLS, Role.ROOT + TOOLS),
    **dict.fromkeys(Role.ALLOW + Role.DENY + Role.EFFECT, TOOLS),
    **dict.fromkeys(Role.HUMAN + Role.VERIFICATION, Role.ROOT),
    Role.READBACK: Role.EFFECT,
    Role.TRANSITION: Role.ROOT + Role.TRANSITION,
    Role.ROOT: "",
}


def role_of(kind: str, record: Json) -> str:
    if role := _ROLES.get(kind):
        return role
    if kind == catalog.DECISION.name:
        return Role.ALLOW if record["decision"] == "allow" else Role.DENY
    if kind != catalog.TOOL.name:
        return Role.OWN_TYPE
    status = record["agent.tool.status"]
    if status != "ok":
        return Role.DENIED_TOOL if status == "denied" else Role.FAILED_TOOL
    writes = record["agent.tool.effect_class"] != "none" or record["agent.tool.kind"].endswith("_write")
    return Role.WRITE if writes else Role.READ


class Topology:
    def __init__(self, links: list[str]) -> None:
        self._links = sorted(links)
        self.roles = {link[1:17]: link[0] for link in self._links}
        self.counts = Counter(self.roles.values())
        self._below: defaultdict[str, list[str]] = defaultdict(list)
        for link in self._links:
            self._below[link[17:]].append(link)

    def faults(self, denied: Container[str | None]) -> Iterator[Finding]:
        """What is wrong with the run, given the spans whose last policy decision was a denial."""
        if len(self.roles) < len(self._links):
            for span, count in Counter(link[1:17] for link in self._links).items():
                if count > 1:
                    yield Finding("conflict", f"{count} different records claim this span", f"span {span}")
        for span, role in self.roles.items():
            if role in (Role.WRITE, Role.READ) and span in denied:
                yield Finding("unauthorized_effect", "a tool ran though its policy denied it", f"span {span}")
            elif role == Role.WRITE and Role.ALLOW not in self._roles_below(span):
                yield Finding("unauthorized_effect", "a tool wrote with no policy decision", f"span {span}")

    def gaps(self) -> Iterator[Finding]:
        """What keeps the trace from being whole and linked."""
        roots = self.counts[Role.ROOT]
        if roots != 1:
            yield Finding("missing_record", f"has {roots or 'no'} agent.run records, and needs one", "run")
        for link in self._links:
            role, span, parent = link[0], link[1:17], link[17:]
            if not parent:
                if roots and role != Role.ROOT:
                    yield Finding("parent", "has no parent", f"span {span}")
            elif parent not in self.roles:
                yield Finding("parent", f"its parent {parent} is not in the log", f"span {span}")
            elif role in _PARENTS and self.roles[parent] not in _PARENTS[role]:
                yield Finding("parent", "hangs under a record of the wrong type", f"span {span}")
            if role == Role.WRITE and Role.EFFECT not in self._roles_below(span):
                yield Finding("missing_record", WROTE_WITH_NO_EFFECT, f"span {span}")
        if circling := self._out_of_reach():
            yield Finding("parent", "its parents lead round in a circle", f"span {min(circling)}")

    def _roles_below(self, span: str) -> set[str]:
        return {link[0] for link in self._below.get(span, ())}

    def _out_of_reach(self) -> set[str]:
        left = set(self.roles)
        reached = [parent for parent in self._below if parent not in left]
        while reached:
            for link in self._below.get(reached.pop(), ()):
                if (span := link[1:17]) in left:
                    left.remove(span)
                    reached.append(span)
        return left


def sequence_of(event: Json) -> int:
    """An event's position as its producer counted it. Clocks do not order a run. A span has none."""
    if event["event_name"] == catalog.SPAN.name:
        return 0
    return int(event["sequence"] if "sequence" in event else event["telemetry"]["agent.steps.count"])


def in_order(events: Iterable[Json]) -> list[Json]:
    """The root first, verifications last, the rest by sequence, and then spans by their start."""
    rank = {catalog.RUN.name: -1, catalog.SPAN.name: 1, catalog.VERIFICATION.name: 2}
    listed = list(events)
    spans = Counter(event["span_id"] for event in listed)

    def key(event: Json) -> tuple[int, int, str, bytes]:
        span = event["span_id"]
        position = instants.parse(event["occurred_at"]) if "duration_us" in event else sequence_of(event)
        return rank.get(event["event_name"], 0), position, span, canonical(event) if spans[span] > 1 else b""

    return sorted(listed, key=key)


def as_tree(events: Iterable[Json]) -> Iterator[tuple[int, Json]]:
    """Every event once, depth first, with its depth. A chain of transitions is laid flat."""
    ordered = in_order(events)
    names = {event["span_id"]: event["event_name"] for event in ordered}
    root = ordered[0]["span_id"] if ordered and ordered[0]["event_name"] == catalog.RUN.name else None
    below: defaultdict[str | None, list[Json]] = defaultdict(list)
    for event in ordered:
        parent = event["parent_span_id"]
        if event["event_name"] == names.get(parent) == catalog.TRANSITION.name:
            parent = root
        below[parent if parent in names else None].append(event)
    while below:  # More than once only when parents lead round in a circle.
        top = None if None in below else next(iter(below))
        stack = [(0, event) for event in reversed(below.pop(top))]
        while stack:
            depth, event = stack.pop()
            yield depth, event
            stack += [(depth + 1, child) for child in reversed(below.pop(event["span_id"], ()))]
