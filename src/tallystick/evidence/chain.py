"""Whether a TraceBundle's artifacts form one audit chain, whoever made it. The bundle fits its schema.

A finding gives the place and never an identifier, since a foreign bundle's are free text.
"""

from collections.abc import Iterable, Iterator

from tallystick.contract.findings import Finding, Json

RAW_MEMBERS = ("raw_output", "raw", "raw_result", "tool_output")

_IDS = {"policy_decisions": "decision_id", "frames": "frame_id", "handles": "handle_id"}
_REPORTS = {"capability_authorized": "allow", "capability_denied": "deny"}


def breaks(bundle: Json) -> Iterator[Finding]:
    """Weaver's two invariants, and the broken references that its own checker lets through."""
    events = bundle["trace_events"]
    for position, frame in enumerate(bundle["frames"]):
        yield from raw_output(frame, f"$.frames[{position}]")

    cited = {event.get("decision_id") for event in events}
    for position, decision in enumerate(bundle["policy_decisions"]):
        if decision["decision_id"] not in cited:
            yield Finding("I-02", "no trace event reports this decision", f"$.policy_decisions[{position}]")

    for member, key in (_IDS | {"trace_events": "event_id"}).items():
        yield from _repeats(bundle[member], key, f"$.{member}")
    known = {key: {item[key]: item for item in bundle[member]} for member, key in _IDS.items()}
    for position, frame in enumerate(bundle["frames"]):
        for index, handle_id in enumerate(frame.get("handle_refs", ())):
            if handle_id not in known["handle_id"]:
                yield _dangling(f"$.frames[{position}].handle_refs[{index}]")
    for position, event in enumerate(events):
        place = f"$.trace_events[{position}]"
        for key, items in known.items():
            if event.get(key) is not None and event[key] not in items:
                yield _dangling(f"{place}.{key}")
        decision, reported = (
            known["decision_id"].get(event.get("decision_id")),
            _REPORTS.get(event["event_type"]),
        )
        if decision and reported and decision["decision"] != reported:
            yield Finding("reference", "reports the opposite of the decision that it cites", place)
    yield from _routing(bundle["routing_decision"])


def raw_output(frame: Json, place: str) -> Iterator[Finding]:
    for member in RAW_MEMBERS:
        if member in frame:
            yield Finding("I-01", "a frame must not carry raw output", f"{place}.{member}")


def unauthorized(bundle: Json) -> Iterator[Finding]:
    """Executions that no decision in the bundle allows."""
    by_id = {decision["decision_id"]: decision for decision in bundle["policy_decisions"]}
    by_grant: dict[tuple[str, str], set[str]] = {}
    for decision in by_id.values():
        by_grant.setdefault((decision["capability_id"], decision["principal"]), set()).add(decision["decision"])
    for position, event in enumerate(bundle["trace_events"]):
        if event["event_type"] != "capability_executed":
            continue
        if event.get("decision_id") is None:
            allowed = by_grant.get((event.get("capability_id"), event.get("principal"))) == {"allow"}
        else:
            decision = by_id.get(event["decision_id"], {})
            allowed = decision.get("decision") == "allow" and all(
                event.get(key) in (None, decision[key]) for key in ("capability_id", "principal")
            )
        if not allowed:
            message = "was executed with no decision that allows it"
            yield Finding("unauthorized_effect", message, f"$.trace_events[{position}]")


def _routing(routing: Json) -> Iterator[Finding]:
    cards, place = routing["choice_cards"], "$.routing_decision"
    yield from _repeats(cards, "id", f"{place}.choice_cards")
    for position, card in enumerate(cards):
        yield from _repeats(card["items"], "id", f"{place}.choice_cards[{position}].items")
    if routing.get("selected_card_id") is not None:
        cards = [card for card in cards if card["id"] == routing["selected_card_id"]]
        if not cards:
            yield _dangling(f"{place}.selected_card_id")
            return
    selected = routing.get("selected_item_id")
    if selected is not None and not any(item["id"] == selected for card in cards for item in card["items"]):
        yield _dangling(f"{place}.selected_item_id")


def _repeats(items: Iterable[Json], key: str, place: str) -> Iterator[Finding]:
    seen = set()
    for position, item in enumerate(items):
        if item[key] in seen:
            yield Finding("duplicate_id", "repeats an earlier id", f"{place}[{position}].{key}")
        seen.add(item[key])


def _dangling(place: str) -> Finding:
    return Finding("reference", "names something that is not in the bundle", place)
