"""Settles what a crash left in doubt, from the log's pseudonyms alone. It never commits."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tallystick.agent.effect_records import commit_fields, readback_fields
from tallystick.agent.stops import Unknown
from tallystick.agent.trail import new_span
from tallystick.agent.witness import Witness
from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.delivery.destination import Destination, Recorded
from tallystick.service.messages import CAUSES, SAME_OPERATION, Port, Rejected, Reply, Settle, Sweep, Unreachable

Outcome = Literal["committed", "not committed", "mismatched", "open"]
Served = Mapping[str | None, tuple[Port, bool]]
"""By action: its service, and whether that is in this process. None stands for any other action."""

_ENVELOPE = ("run_id", "trace_id", "release_digest", "retention_class", "sequence")


@dataclass(frozen=True)
class Reconciled:
    run_id: str
    operation_id: str
    action: str | None
    outcome: Outcome
    detail: str = ""


def reconcile(log: Destination, served: Served, older_than: float, since: datetime | None) -> Iterator[Reconciled]:
    for port in {id(port): port for port, _ in served.values()}.values():
        with suppress(Unreachable, Rejected):  # Whatever is still open is reported below.
            port(Sweep())
    for run_id in [run.run_id for run in log.runs(since=since) if run.unresolved or run.open_mismatches][::-1]:
        trace = log.show(run_id)  # Afresh, since settling one run can settle another.
        before = time.time_ns() - int(older_than * instants.SECOND)
        for operation in sorted(unresolved := set(trace.verdict.unresolved.values())):
            yield _Case(log, trace, operation).settle(served, before)
        if unresolved:  # One of them may have been the compensation of a mismatch.
            trace = log.show(run_id)
        for operation in sorted(set(trace.verdict.open_mismatches.values()) - unresolved):
            case = _Case(log, trace, operation)
            # If only another run read the effect back, a receipt alone would leave this run's trace incomplete.
            is_settled = not case.lacks_commit_event()
            yield _recheck_mismatch(log, served, trace, operation) if is_settled else case.settle(served, before)


def _recheck_mismatch(log: Destination, served: Served, trace: Recorded, operation: str) -> Reconciled:
    """Read the effect back again. Only a match is logged, since the log already has the mismatch."""
    run_id = trace.verdict.run_id
    commits = (each["service_receipt"] for each in (*trace.receipts, *trace.statements) if "service_receipt" in each)
    commit = next((each for each in commits if each["subject"]["operation_id"] == operation), None)
    action, detail = commit["subject"]["action"] if commit else None, "it was not read back again"
    if commit and (service := served.get(action) or served.get(None)):
        try:
            receipt, _ = _create_witness(log, run_id, service).read_back(commit, lambda *_: None)
        except Unknown as error:
            detail = f"it could not be read back again: {error}"
        else:
            if receipt["readback"]["status"] == "matched":
                log.append(receipt)
                return Reconciled(run_id, operation, action, "committed", "the target now holds what was expected")
            detail = "the target still holds something else; correct it there"
    return Reconciled(run_id, operation, action, "mismatched", detail)


def _create_witness(log: Destination, run_id: str, service: tuple[Port, bool]) -> Witness:
    port, in_process = service
    return Witness(port, log.settings().trust, log.secrets.pseudonyms, run_id, in_process)


class _Case:
    def __init__(self, log: Destination, trace: Recorded, operation: str) -> None:
        self._log, self._run_id, self._operation = log, trace.verdict.run_id, operation
        self._open_detail = "the target has not shown it, and has not promised never to"
        events = [event for _, event in trace.events]
        self._events = [e for e in events if e["event_name"] == catalog.EFFECT.name and e["operation_id"] == operation]
        refused = {event["intent_id"] for event in self._events if event["phase"] == "refused"}
        # An intent that was refused can still have been handed another run's receipt, which needs its readback.
        self._open = {e["intent_id"]: e for e in reversed(self._events) if e["intent_id"] not in refused}
        self._open |= {event["intent_id"]: event for event in self._events if "effect_id" in event}
        commits = [each["service_receipt"] for each in trace.statements if "service_receipt" in each]
        self._commit = next((each for each in commits if each["subject"]["operation_id"] == operation), None)
        telemetry: Json = next((event["telemetry"] for event in events if "telemetry" in event), {})
        agent = telemetry.get("agent.principal.id_hash")
        caller = telemetry.get("agent.caller.id_hash", agent)
        self._principals = {"agent_principal_hash": agent, "caller_principal_hash": caller} if agent else {}
        if log.secrets.pseudonyms.version > 1:  # The run's may be under another version than its intent's.
            self._principals = {}

    def lacks_commit_event(self) -> bool:
        """Return whether the run has an open intent for the operation, and no event of its commit."""
        return bool(self._open) and not any("effect_id" in event for event in self._events)

    def settle(self, served: Served, before: int) -> Reconciled:
        told = next(iter(self._open.values()), None) or (self._commit["subject"] if self._commit else {})
        action = told.get("action")
        outcome: Outcome = "open"
        detail = ""
        service = served.get(action) or served.get(None)
        if not action or not service:
            detail = "no service was given for its action" if action else "the log has no intent for it"
        elif any("tenant_hash" not in event for event in self._events):
            detail = "its details have been erased"
        elif any(instants.parse(event["occurred_at"]) > before for event in self._events):
            detail = "it is too recent, and may still be under way"
        else:
            try:
                outcome = self._ask(_create_witness(self._log, self._run_id, service))
                detail = self._open_detail if outcome == "open" else ""
            except (Unknown, Unreachable, Rejected) as error:
                detail = str(error)
        return Reconciled(self._run_id, self._operation, action, outcome, detail)

    def _ask(self, witness: Witness) -> Outcome:
        if not self._open and self._commit:  # An agent that logged no intent. The service told of it all the same.
            return self._keep(witness.read_back(self._commit, lambda *_: None)[0], [])
        outcomes: set[Outcome] = set()
        for intent in self._open.values():
            terms = {name: intent[name] for name in SAME_OPERATION if name in intent} | self._principals
            issuer = intent.get("issuer", "")
            reply = witness.port(Settle(intent["action"], intent["intent_id"], terms, issuer, run_id=self._run_id))
            if reply.state == "committed":
                return self._confirm(witness, intent, reply, terms)
            # A run that holds the service's signature on a commit is not talked out of it.
            if reply.state == "refused" and not self._commit and "effect_id" not in intent:
                self._log.append(self._effect(intent, {"phase": "refused", "error_code": "RECONCILED"}))
                outcomes.add("not committed")
            elif reply.state == "unknown" and reply.cause in CAUSES:
                self._open_detail = CAUSES[reply.cause]
                outcomes.add("open")
            else:
                outcomes.add("open")
        return "not committed" if outcomes == {"not committed"} else "open"

    def _confirm(self, witness: Witness, intent: Json, reply: Reply, terms: dict[str, str]) -> Outcome:
        subject, started = witness.accept(reply, terms, lambda: self._events), time.time_ns()
        assert reply.service_receipt
        receipt, _ = witness.read_back(reply.service_receipt, lambda *_: None)
        intent = self._open.get(reply.intent_id or "", intent)
        phase = "recovered" if subject["policy_decision_id"] == intent.get("policy_decision_id") else "repeated"
        effect = self._effect(intent, {"phase": phase} | commit_fields(reply.service_receipt, reply.custodian))
        readback = receipt["readback"]
        fields = readback_fields(subject, readback["readback_request_id"], readback["status"], started)
        place = {"event_name": catalog.READBACK.name, "span_id": new_span(), "parent_span_id": effect["span_id"]}
        event = (
            {"schema_version": "1.0.0"} | {name: effect[name] for name in (*_ENVELOPE, "occurred_at")} | place | fields
        )
        return self._keep(receipt, [effect, event])

    def _keep(self, receipt: Json, events: list[Json]) -> Outcome:
        self._log.append(*events, receipt)
        return "committed" if receipt["readback"]["status"] == "matched" else "mismatched"

    def _effect(self, intent: Json, fields: Json) -> Json:
        kept = {name: value for name, value in intent.items() if name != "error_code"}
        return kept | fields | {"span_id": new_span(), "occurred_at": instants.to_text(time.time_ns())}
