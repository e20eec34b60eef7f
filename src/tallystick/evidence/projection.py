"""A run's records as Weaver's Core artifacts.

The result depends on the set of records alone, not on their order, on trust or on time, because `verify`
derives it again and demands the same. So any change to it is a new bundle format. No decision is ever made up.
"""

from collections import defaultdict
from collections.abc import Iterable

from tallystick.contract import instants
from tallystick.contract.events import RECEIPTED_PHASES
from tallystick.contract.findings import Json
from tallystick.contract.vocabulary import is_completed
from tallystick.contract.weaver import CARD_ITEMS
from tallystick.crypto.canonical import canonical
from tallystick.evidence.effects import authority_of
from tallystick.evidence.spans import facts_of, stop_reason_of, workflow_of
from tallystick.evidence.summary import decision_of, run_of
from tallystick.evidence.topology import Role, in_order, role_of

_OUTCOMES = {"ok": "success", "matched": "success", "unknown": "partial", None: "success"}


def project(run_id: str, records: Iterable[tuple[str, Json]]) -> Json:
    """The five Core members of the bundle, from the run's (type, record) pairs and those it cites."""
    return _Projection(run_id, records).artifacts


class _Projection:
    def __init__(self, run_id: str, records: Iterable[tuple[str, Json]]) -> None:
        self._run_id = run_id
        events, others = [], []
        for kind, record in records:
            if "event_name" in record and run_of(kind, record) == run_id:
                events.append(record)
            else:
                others.append(record)
        events, others = in_order(events), sorted(others, key=canonical)
        self._gather(events, others)

        times = [event["occurred_at"] for event in events] or [_time_of(record) for record in others]
        started = min(times, key=instants.parse)
        observed = [facts_of(e, instants.parse(e["occurred_at"])) for e in events if "duration_us" in e]
        declared = next(filter(None, map(_workflow_of, events)), None)
        self._workflow = declared or workflow_of(observed) or "unknown"
        self.artifacts: Json = {
            "routing_decision": self._routing(events, started),
            "policy_decisions": [_decision(name, same) for name, same in self._decisions.items()],
            "frames": [],
            "handles": [],
            "trace_events": [],
        }
        self._emit("flow_started", started)
        own_decisions = {event["decision_id"].lower() for event in events if "decision_id" in event}
        for decision_id, same in self._decisions.items():
            if decision_id not in own_decisions:
                self._authorization(same[0], {})
        for event in events:
            self._add(event)
        for effect_id in self._receipts:
            self._effect(effect_id, {})
        if endings := [event for event in events if "stop_reason" in event]:
            self._end(endings[-1]["stop_reason"], endings[-1]["occurred_at"])
        elif not declared and (stop_reason := stop_reason_of({each.span: each for each in sorted(observed)})):
            self._end(stop_reason, instants.to_text(1000 * max(each.end_us for each in observed)))

    def _end(self, stop_reason: str, at: str) -> None:
        kind, outcome = ("flow_completed", "success") if is_completed(stop_reason) else ("flow_failed", "failure")
        self._emit(kind, at, outcome=outcome, metadata={"stop_reason": stop_reason})

    def _gather(self, events: list[Json], others: list[Json]) -> None:
        self._decisions: defaultdict[str, list[Json]] = defaultdict(list)
        for record in (*events, *others):
            if "decision_id" in record:
                self._decisions[record["decision_id"].lower()].append(record)
        self._governing = {event["parent_span_id"]: event for event in events if "decision_id" in event}
        self._cited = {e["intent_id"]: e["policy_decision_id"] for e in events if "policy_decision_id" in e}
        self._reported = {event["effect_id"].lower() for event in events if event.get("phase") in RECEIPTED_PHASES}
        self._executed: set[str] = set()
        self._receipts: defaultdict[str, list[Json]] = defaultdict(list)
        for record in others:
            subject = record.get("service_receipt", {}).get("subject")
            if subject and (subject["run_id"].lower() == self._run_id or self._is_own_readback(record)):
                self._receipts[subject["effect_id"].lower()].append(record)

    def _is_own_readback(self, receipt: Json) -> bool:
        return "readback" in receipt and receipt["readback"]["run_id"].lower() == self._run_id

    def _routing(self, events: list[Json], started: str) -> Json:
        choices = [event for event in events if "agent.tool.candidates" in event]
        cards: list[Json] = []
        for choice in choices:
            tools = list(dict.fromkeys((choice["agent.tool.id"], *choice["agent.tool.candidates"])))
            for start in range(0, len(tools), CARD_ITEMS):
                items = [_item(tool, "tool") for tool in tools[start : start + CARD_ITEMS]]
                origin = {"span_id": choice["span_id"], "selected_item_id": tools[0]}
                cards.append({"id": f"card-{len(cards) + 1}", "items": items, "metadata": origin})
        cards = cards or [{"id": "card-1", "items": [_item(self._workflow, "workflow")]}]
        return {
            "id": f"routing-{self._run_id}",
            "choice_cards": cards,
            "selected_card_id": "card-1",
            "selected_item_id": choices[0]["agent.tool.id"] if choices else self._workflow,
            "timestamp": choices[0]["occurred_at"] if choices else started,
            "metadata": {"derived": not choices},
        }

    def _add(self, event: Json) -> None:
        name = event["event_name"]
        role = role_of(name, event)
        origin = {"event_name": name, "span_id": event["span_id"]}
        if role in (Role.ALLOW, Role.DENY):
            self._authorization(event, origin)
        elif role in (Role.READ, Role.WRITE):
            self._tool(event, origin)
        elif role != Role.ROOT:
            status = event.get("status") or event.get("agent.tool.status")
            step = {key: event[key] for key in ("state", "phase", "outcome", "verdict") if key in event}
            outcome = _OUTCOMES.get(status, "failure")
            self._emit("flow_step_completed", event["occurred_at"], outcome=outcome, metadata=origin | step)
            reference = event.get("details", {}).get("effect_reference")
            if event.get("phase") in RECEIPTED_PHASES:
                cited = {"policy_decision_id": self._cited.get(event["intent_id"], "")}
                self._effect(event["effect_id"].lower(), cited | event)
            elif reference and reference["effect_id"].lower() not in self._reported:
                self._effect(reference["effect_id"].lower(), event)

    def _authorization(self, decision: Json, origin: Json) -> None:
        decision_id = decision["decision_id"].lower()
        allowed = all(record["decision"] == "allow" for record in self._decisions[decision_id])
        self._emit(
            "capability_authorized" if allowed else "capability_denied",
            decision["occurred_at"],
            capability_id=decision["action"],
            principal=decision["agent_principal_hash"],
            decision_id=decision_id,
            metadata=origin,
        )

    def _tool(self, call: Json, origin: Json) -> None:
        """A read that a policy governs is an execution. A write is one through its effect."""
        tool, at = call["agent.tool.id"], call["occurred_at"]
        details = self._result(tool, at, f"The tool {tool} returned.", call.get("result_digest"))
        decision = self._governing.get(call["span_id"])
        if decision and role_of(call["event_name"], call) == Role.READ:
            details |= {"principal": decision["agent_principal_hash"], "decision_id": decision["decision_id"].lower()}
            kind, tool = "capability_executed", decision["action"]
        else:
            kind = "flow_step_completed"
        self._emit(kind, at, capability_id=tool, outcome="success", metadata=origin, **details)

    def _effect(self, effect_id: str, witness: Json) -> None:
        """One execution for each effect: as the service signed it, with the run's own latest readback."""
        if effect_id in self._executed:
            return
        self._executed.add(effect_id)
        told, readback, status = witness, {}, "unknown"
        if receipts := self._receipts.get(effect_id):
            receipt = max(receipts, key=lambda r: (self._is_own_readback(r), instants.parse(_time_of(r))))
            told = receipt["service_receipt"]["subject"]
            if self._is_own_readback(receipt):
                readback = receipt["readback"]
                differs = readback["observed_postcondition_digest"] != told["expected_postcondition_digest"]
                status = "mismatched" if differs else readback["status"]
        action, at = told.get("action", self._workflow), told.get("committed_at") or told["occurred_at"]
        summary = f"The action {action} was reported committed; readback: {status}."
        details = self._result(action, at, summary, readback.get("observed_postcondition_digest"))
        decision_id = told.get("policy_decision_id", "").lower()
        if cited := self._decisions.get(decision_id):
            authority = authority_of(map(decision_of, cited), action, told["tenant_hash"], told["resource_hash"])
            details |= {} if authority == "mismatched" else {"decision_id": decision_id}
        origin, outcome = {"effect_id": effect_id}, _OUTCOMES.get(status, "failure")
        self._emit("capability_executed", at, capability_id=action, outcome=outcome, metadata=origin, **details)

    def _result(self, capability: str, at: str, summary: str, digest: str | None) -> dict[str, str]:
        """Adds a Frame, and a Handle if there is a digest to carry, and returns their ids."""
        frames, handles = self.artifacts["frames"], self.artifacts["handles"]
        ids = {"frame_id": f"frame-{len(frames) + 1}"}
        shared = {"capability_id": capability, "created_at": at}
        frames.append(ids | shared | {"summary": summary})
        if digest:
            ids["handle_id"] = f"handle-{len(handles) + 1}"
            frames[-1]["handle_refs"] = [ids["handle_id"]]
            handle = {"handle_id": ids["handle_id"], "artifact_type": "application/json"}
            handles.append(handle | shared | {"metadata": {"digest": digest}})
        return ids

    def _emit(self, kind: str, at: str, **members: object) -> None:
        events = self.artifacts["trace_events"]
        events.append({"event_id": f"event-{len(events) + 1}", "event_type": kind, "timestamp": at, **members})


def _decision(decision_id: str, records: list[Json]) -> Json:
    record = min(records, key=lambda record: record["decision"] == "allow")
    return {
        "decision_id": decision_id,
        "decision": record["decision"],
        "capability_id": record["action"],
        "principal": record["agent_principal_hash"],
        "reason": record["reason_code"],
        "timestamp": record["occurred_at"],
        "metadata": {key: record[key] for key in ("policy_id", "policy_version", "policy_digest")},
    }


def _time_of(record: Json) -> str:
    at: str = record.get("occurred_at") or record.get("readback", {}).get("verified_at")
    return at or record["service_receipt"]["subject"]["committed_at"]


def _workflow_of(event: Json) -> str | None:
    name: str | None = event.get("workflow_id") or event.get("telemetry", {}).get("agent.workflow.id")
    return name


def _item(name: str, what: str) -> Json:
    return {"id": name, "label": name, "description": f"The {what} {name}.", "capability_id": name}
