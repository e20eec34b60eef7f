"""What a summary keeps of OpenTelemetry spans, and what they say of a run that has no records of its own."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from tallystick.contract.findings import Json
from tallystick.contract.spans import OF_A_RUN

_STOP_REASONS = {"ok": "completed", "error": "internal_error", "timeout": "timeout_exhausted", "cancelled": "cancelled"}


class SpanFacts(Struct, array_like=True, omit_defaults=True, frozen=True, order=True, gc=False):
    span: str
    parent: str
    kind: str
    start_us: int = 0
    duration_us: int = 0
    status: str = "ok"
    is_entry: bool = False
    """Whatever is above it may never be exported: it has no parent, or one in another process."""
    source: str = ""
    agent: str = ""
    service: str = ""
    release: str = ""
    call: str = ""
    name: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = -1
    """Negative when no price is known."""
    same_as: str = ""
    is_joined: bool = False

    @property
    def end_us(self) -> int:
        return self.start_us + self.duration_us

    @property
    def has_usage(self) -> bool:
        return bool(self.input_tokens or self.output_tokens)


def facts_of(record: Json, at: int) -> SpanFacts:
    get, parent = record.get, record["parent_span_id"] or ""
    return SpanFacts(
        record["span_id"],
        parent,
        record["kind"],
        at // 1000,
        int(record["duration_us"]),
        record["status"],
        not parent or "remote_parent" in record,
        get("source", ""),
        get("agent_id", ""),
        get("service_id", ""),
        get("release_digest", ""),
        get("call", ""),
        get("name", ""),
        int(get("input_tokens", 0)),
        int(get("output_tokens", 0)),
        float(get("cost_usd", -1)),
        get("same_as", ""),
        "joined" in record,
    )


def _outermost_first(spans: Iterable[SpanFacts]) -> list[SpanFacts]:
    return sorted(spans, key=lambda each: (each.kind != "agent", each.start_us, -each.duration_us, each))


def workflow_of(spans: Iterable[SpanFacts]) -> str | None:
    """The outermost agent that has a name, else the service."""
    named = _outermost_first(each for each in spans if each.agent or each.service)
    return next((each.agent for each in named if each.agent), named[0].service if named else None)


def release_of(spans: Iterable[SpanFacts]) -> str | None:
    """That of the outermost, since a trace may go on through other services."""
    return next((each.release for each in _outermost_first(each for each in spans if each.release)), None)


class Ancestry:
    """Finds the nearest span above another that is of certain kinds. Parents may be missing, or lead in a circle."""

    def __init__(self, spans: Mapping[str, SpanFacts], kinds: Iterable[str]) -> None:
        self._spans, self._kinds = spans, set(kinds)
        self._found: dict[str, SpanFacts | None] = {}

    def above(self, span: SpanFacts) -> SpanFacts | None:
        passed, found = [], self._spans.get(span.parent)
        while found and found.kind not in self._kinds:
            if found.span in self._found:
                found = self._found[found.span]
                break
            self._found[found.span] = None
            passed.append(found.span)
            found = self._spans.get(found.parent)
        self._found.update(dict.fromkeys(passed, found))
        return found


def stop_reason_of(spans: Mapping[str, SpanFacts]) -> str | None:
    """None until the root has come, which it does last. An agent's span stands in for a root that is never sent."""
    tops = [each for each in spans.values() if each.parent not in spans and not each.is_joined]
    roots = [each for each in tops if not each.parent]
    if not roots:
        holding = {each.parent for each in spans.values()}
        roots = [each for each in tops if each.kind != "other" or each.span in holding]
        if not roots or not all(each.kind == "agent" or each.is_entry for each in roots):
            return None

    # A framework's outermost span outranks a request's around it.
    deciding = _last_under(spans, ("step", *OF_A_RUN)).get(None)
    if not deciding or deciding.kind not in ("agent", "step"):
        deciding = max(roots, key=lambda each: (each.end_us, each))
    elif (deciding.kind, deciding.status) == ("agent", "ok"):
        # Where there are two spans for one agent, only the inner may show its failure.
        inner = _last_under(spans, OF_A_RUN).get(deciding.span)
        if inner and inner.kind == "agent" and deciding.agent in ("", inner.agent):
            deciding = inner
    return _STOP_REASONS[deciding.status]


def _last_under(spans: Mapping[str, SpanFacts], kinds: tuple[str, ...]) -> dict[str | None, SpanFacts]:
    """Among spans of these kinds, the last to end directly under each, and under none."""
    ancestry = Ancestry(spans, kinds)
    ending = sorted((each for each in spans.values() if each.kind in kinds), key=lambda each: (each.end_us, each))
    return {outer.span if (outer := ancestry.above(each)) else None: each for each in ending}
