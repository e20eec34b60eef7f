"""A run's records as the rows of a timeline. An event of a type that it does not know gets a row like any other."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.crypto.trust import Trust
from tallystick.evidence.summary import run_of
from tallystick.evidence.verify import verify_document
from tallystick.evidence.withheld import subject_of

MOST_ROWS = 150

# For each type: its title, and the members whose values say the rest.
_WORDS = {
    catalog.RUN.name: ("Run", "workflow_id", "stop_reason"),
    catalog.CONTEXT.name: ("Context", "status"),
    catalog.INFERENCE.name: ("Model call", "model", "status"),
    catalog.TOOL.name: ("Tool", "agent.tool.id", "agent.tool.status", "error_code"),
    catalog.DECISION.name: ("Policy", "action", "decision", "reason_code"),
    catalog.EFFECT.name: ("Effect", "action", "phase", "error_code"),
    catalog.READBACK.name: ("Readback", "status"),
    catalog.HUMAN.name: ("Person", "kind", "outcome"),
    catalog.TRANSITION.name: ("State", "state"),
    catalog.VERIFICATION.name: ("Verification", "verdict", "method"),
    catalog.SERVICE_DECISION.name: ("Policy", "action", "decision", "reason_code"),
    catalog.APPROVAL.name: ("Approval", "action", "decision"),
    catalog.OPERATOR_OVERRIDE.name: ("Operator override", "action", "resolution", "reason_code"),
}
_OF_ANY_EVENT = ("kind", "name", "status")
_DURATIONS = {"duration_ms": instants.MILLISECOND, "agent.tool.duration_ms": instants.MILLISECOND, "duration_us": 1000}
_TELLING = ("Run", "Policy", "Effect", "Readback", "Person", "Stopped")
SETBACKS = {
    "deny",
    "denied",
    "rejected",
    "expired",
    "refused",
    "unknown",
    "mismatched",
    "error",
    "timeout",
    "not_committed",
}
_LAST = 2**62


@dataclass(frozen=True)
class Row:
    at: int
    title: str
    words: tuple[str, ...]
    duration: int = 0
    sequence: int = _LAST
    signature: Literal["none", "holds", "self-signed", "fails"] = "none"
    signer: str = ""

    @property
    def is_setback(self) -> bool:
        return self.signature == "fails" or not SETBACKS.isdisjoint(self.words)


@dataclass(frozen=True)
class Timeline:
    rows: list[Row]
    """By the clocks of those who wrote them, which may differ."""
    left_out: int
    start: int
    length: int

    def percent(self, span: int) -> float:
        return round(100 * span / self.length, 2)


def timeline(records: Iterable[tuple[str, Json]], resources: Collection[str], trust: Trust, now: int) -> Timeline:
    """From (type, record) pairs, at least one. Of a long run, the routine steps are the first to be left out."""
    every = dict.fromkeys(row for kind, record in records for row in _rows(kind, record, resources, trust, now))
    kept = sorted(every, key=lambda row: (row.signature == "none", row.title not in _TELLING, row.at))[:MOST_ROWS]
    start, end = min(row.at for row in every), max(row.at + row.duration for row in every)
    rows = sorted(kept, key=lambda row: (row.at, row.sequence))
    return Timeline(rows, len(every) - len(kept), start, max(end - start, 1))


def described(kind: str, record: Json) -> tuple[str, tuple[str, ...]]:
    """An event or a statement as a title, and the values that say the rest."""
    title, *members = _WORDS.get(kind) or (record["event_name"], *_OF_ANY_EVENT)
    if kind == catalog.TRANSITION.name and "stop_reason" in record:
        title, members = "Stopped", ["stop_reason"]
    automatic = ["automatic"] * record.get("automatic", False)
    return title, (*(str(record[name]) for name in members if name in record), *automatic)


def duration_of(event: Json) -> int:
    return sum(int(event.get(name, 0)) * unit for name, unit in _DURATIONS.items())


def _rows(kind: str, record: Json, resources: Collection[str], trust: Trust, now: int) -> Iterator[Row]:
    def signed(block: Json, at: str, title: str, words: tuple[str, ...], document: Json, sequence: int) -> Row:
        row = instants.parse(at), title, words, 0, sequence
        if any(finding.check != "postcondition" for finding in verify_document(document, trust, now).findings):
            return Row(*row, "fails")
        key = trust.keys[block["key_id"]]
        return Row(*row, "self-signed" if key.self_attested else "holds", key.owner)

    told = subject_of(record) or record
    aside = ["on another resource"] * ("resource_hash" in told and told["resource_hash"] not in resources)
    if subject := subject_of(record):
        block = record["service_receipt"]
        alone = {"schema_version": "1.0.0", "record_type": catalog.SERVICE_COMMIT.name, "service_receipt": block}
        if run_of(kind, record) == subject["run_id"].lower():  # Otherwise it is on the timeline of an earlier run.
            yield signed(block, subject["committed_at"], "Commit", (subject["action"], *aside), alone, _LAST + 1)
        if read := record.get("readback"):
            differs = read["observed_postcondition_digest"] != read["expected_postcondition_digest"]
            saw = subject["action"], "mismatched" if differs else read["status"], *aside
            yield signed(read["attestation"], read["verified_at"], "Readback", saw, record, _LAST + 2)
        return
    title, words = described(kind, record)
    words = (*words, *aside)
    if "attestation" in record:
        yield signed(record["attestation"], record["occurred_at"], title, words, record, _LAST)
        return
    sequence = record.get("sequence") or record.get("telemetry", {}).get("agent.steps.count", _LAST)
    position = 0 if kind == catalog.RUN.name else int(sequence)
    yield Row(instants.parse(record["occurred_at"]), title, words, duration_of(record), position)
