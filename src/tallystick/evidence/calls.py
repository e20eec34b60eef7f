"""A run's calls to models and tools, each counted once however many records report it.

Several reports are one call when:

1. one is nested in the other, with no agent or other kind of call between. If one holds several, those are the calls;
2. the run's own record was made inside a framework's span, which then names it;
3. they carry the same response or tool call id, and come from different instrumentations or overlap in one place;
4. they come from different instrumentations, overlap in time, and differ in neither tokens nor the tool's name.

An agent's span is never a call, so the totals that it repeats count for nothing.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from tallystick.evidence.spans import Ancestry, SpanFacts
from tallystick.evidence.summary import ModelCall, Summary
from tallystick.evidence.topology import TOOLS, Role, Topology

Reports = list[SpanFacts]
"""Of one call, the innermost first."""

_ANY = object()
_OWN_STATUS = {Role.FAILED_TOOL: "error", Role.DENIED_TOOL: "denied"}
_BARRIERS = {"model": ("tool", "agent"), "embedding": ("tool", "agent"), "tool": ("model", "agent")}


@dataclass(frozen=True, slots=True)
class Calls:
    models: list[ModelCall]
    embeddings: list[ModelCall]
    """They have a cost, and count in nothing else."""
    tools: int
    tool_errors: int


def calls_of(summary: Summary, topology: Topology) -> Calls:
    # Two different records of one span are one call.
    ranked = sorted(summary.calls, key=lambda c: (c.cost is not None, c.cost, c.input_tokens, c.output_tokens))
    own = {call.span: call for call in ranked}
    if not summary.spans:
        tools = sum(topology.counts.get(role, 0) for role in TOOLS)
        return Calls(list(own.values()), [], tools, topology.counts.get(Role.FAILED_TOOL, 0))

    spans = summary.spans_by_id() | {each.span: each for each in _own_reports(summary.links, own)}
    models, embeddings, tool_calls = (_without_copies(_nested(spans, kind)) for kind in _BARRIERS)
    return Calls(
        list(map(_usage, models)), list(map(_usage, embeddings)), len(tool_calls), sum(map(_failed, tool_calls))
    )


def _own_reports(links: list[str], calls: dict[str, ModelCall]) -> Iterator[SpanFacts]:
    for link in sorted(links):
        role, span, parent = link[0], link[1:17], link[17:]
        if role in TOOLS:
            yield SpanFacts(span, parent, "tool", status=_OWN_STATUS.get(role, "ok"))
        elif call := calls.get(span):
            cost = -1 if call.cost is None else call.cost
            yield SpanFacts(
                span, parent, "model", input_tokens=call.input_tokens, output_tokens=call.output_tokens, cost=cost
            )


def _nested(spans: dict[str, SpanFacts], kind: str) -> list[Reports]:
    """Rules 1 and 2. A wrapper goes to the last call inside it that has its own usage, or else to the last."""
    reports = [each for each in spans.values() if each.kind == kind]
    ancestry = Ancestry(spans, (kind, *_BARRIERS[kind]))
    past_agents = Ancestry(spans, ("model", "tool"))
    wrapper: dict[str, SpanFacts] = {}
    for each in reports:
        if each.source and (outer := ancestry.above(each)) and outer.kind == kind and _may_wrap(outer, each):
            wrapper[each.span] = outer
        elif kind == "model" and (outer := past_agents.above(each)) and outer.kind == kind and not outer.source:
            wrapper[each.span] = outer  # The run's own `inference` block, around a whole agent.
    for each in sorted(reports):
        if (named := spans.get(each.same_as)) and named.kind == kind:
            wrapper[named.span] = each
    wrappers = {each.span for each in wrapper.values()}

    calls, placed = [], set()
    for each in sorted(reports, key=lambda each: (each.span in wrappers, not each.has_usage, -each.end_us, each)):
        call: Reports = []
        report: SpanFacts | None = each
        while report and report.span not in placed:
            placed.add(report.span)
            call.append(report)
            report = wrapper.get(report.span)
        if call:
            calls.append(call)
    return calls


def _may_wrap(outer: SpanFacts, inner: SpanFacts) -> bool:
    """A tool may call another, and a model may be called while another's answer is streaming."""
    if inner.kind != "tool":
        return outer.source != inner.source or _agree(outer.call, inner.call)
    return outer.call == inner.call if outer.call and inner.call else _agree(outer.name, inner.name)


def _agree(one: object, other: object) -> bool:
    return not one or not other or one == other


@dataclass(slots=True)
class _Call:
    reports: Reports
    timed: SpanFacts
    sources: frozenset[str]
    id: str
    likeness: object
    """The tokens, or the tool's name."""

    def overlaps(self, other: "_Call") -> bool:
        """For most of the shorter, since some exporters round a start. With nothing else alike, of the longer."""
        one, two = self.timed, other.timed
        shared = min(one.end_us, two.end_us) - max(one.start_us, two.start_us)
        is_alike = (self.likeness and other.likeness) or (self.id and other.id)
        return 2 * shared >= (min if is_alike else max)(one.duration_us, two.duration_us)

    def is_by_its_id(self, other: "_Call") -> bool:
        """Some models give every call the same id."""
        is_beside = self.reports[-1].parent == other.reports[-1].parent and self.overlaps(other)
        return _agree(self.likeness, other.likeness) and (is_beside or self.sources.isdisjoint(other.sources))


def _without_copies(nested: list[Reports]) -> list[Reports]:
    """Rules 3 and 4."""
    calls = [reports for reports in nested if not any(each.source for each in reports)]
    by_id: dict[str, _Call] = {}
    alike: defaultdict[object, defaultdict[frozenset[str], deque[_Call]]] = defaultdict(lambda: defaultdict(deque))
    for call in sorted(filter(None, map(_described, nested)), key=lambda call: (call.timed.start_us, call.timed)):
        same = by_id.get(call.id)
        if not (same and same.is_by_its_id(call)):
            same = _taken(alike[call.likeness], call) or _taken(alike[None if call.likeness else _ANY], call)
        if same:
            same.reports += call.reports
            same.sources |= call.sources
            same.likeness = same.likeness or call.likeness
        else:
            calls.append(call.reports)
            same = call
        if call.id:
            by_id[call.id] = same
        for likeness in (same.likeness, _ANY):
            alike[likeness][same.sources].append(same)
    return calls


def _described(reports: Reports) -> _Call | None:
    if not (spans := [each for each in reports if each.source]):
        return None
    likenesses = (each.name or (each.has_usage and (each.input_tokens, each.output_tokens)) for each in reports)
    call_id = next((each.call for each in spans if each.call), "")
    sources = frozenset(each.source for each in spans)
    return _Call(reports, spans[0], sources, call_id, next(filter(None, likenesses), None))


def _taken(waiting: dict[frozenset[str], deque[_Call]], call: _Call) -> _Call | None:
    """The earliest call that only other instrumentations have reported, if it was under way at the same time."""
    for sources, queue in waiting.items():
        if sources.isdisjoint(call.sources):
            while queue and (queue[0].sources != sources or queue[0].timed.end_us < call.timed.start_us):
                queue.popleft()
            for position, other in zip(range(8), queue, strict=False):
                if other.sources == sources and other.overlaps(call) and _agree(other.id, call.id):
                    del queue[position]
                    return other
    return None


def _usage(reports: Reports) -> ModelCall:
    """That of the innermost report which has any: a stream's inner span often has none."""
    counted = next((each for each in reports if each.has_usage), reports[0])
    tokens = counted.input_tokens, counted.output_tokens
    costs = (each.cost for each in reports if (each.input_tokens, each.output_tokens) == tokens and each.cost >= 0)
    return ModelCall(counted.span, *tokens, next(costs, None))


def _failed(reports: Reports) -> bool:
    """A refusal or a pause is no error, though a framework sees an exception."""
    statuses = {each.status for each in reports}
    return "denied" not in statuses and statuses != {"ok"}
