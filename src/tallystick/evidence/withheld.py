"""Reading an event whose confidential part is not there.

Stand-ins let the same schemas, projection and judgement run on what is left. They are never shown, and nothing that
rests on one is called proven.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, get_args

from tallystick.contract import catalog
from tallystick.contract.fields import confidential_paths
from tallystick.contract.findings import Json

Unseen = Literal["binding", "budget", "correlation", "unauthorized_effect"]
"""The checks that can fail on an event's confidential part alone."""

UNSEEN: tuple[Unseen, ...] = get_args(Unseen)
NOT_CHECKED = (
    "that the events name the tenant, resource and proposal that the signed documents do,"
    " that an unsigned decision is about the effect that cites it, and that the cost kept to its budget"
)
ON_THE_SIGNERS_WORD = "that what is withheld fails no check but those that its signer admits"
UNKNOWN = "sha256:" + "0" * 64

_CONDITIONALLY_REQUIRED = ("caller_principal_hash", "agent.caller.id_hash", "agent.cost.usd")
_TERMS = ("tenant_hash", "resource_hash", "proposal_digest")


class Proven(NamedTuple):
    """A record that a bundle proves to be in the log."""

    leaf: int
    type: str
    run_id: str
    received: int
    record: Json
    """Only what the bundle shows of it."""
    is_whole: bool

    def with_blanks(self) -> Json:
        """With a value that matches no real one in each field that its schema requires."""
        return self.record if self.is_whole else with_blanks(self.type, self.record)


def with_blanks(kind: str, body: Json) -> Json:
    return catalog.join(_blanks(kind), body)


def subject_of(record: Json) -> Json | None:
    """What the service signed, if the record is a receipt or a `service_commit`."""
    subject: Json | None = record.get("service_receipt", {}).get("subject")
    return subject


def at_their_best(records: Sequence[Proven]) -> list[Json]:
    """Each record, as if whatever is withheld agreed with the rest. A finding then holds whatever was withheld."""
    if all(each.is_whole for each in records):
        return [each.record for each in records]
    tenants: dict[str, str] = {}
    by_id: dict[str, Json] = {}
    for each in sorted(records, key=lambda each: each.type not in (catalog.RUN.name, catalog.TRANSITION.name)):
        subject = subject_of(each.record)
        told = subject or each.record.get("telemetry") or each.record
        if tenant := told.get("tenant_hash") or told.get("agent.tenant.hash"):
            tenants.setdefault(each.run_id, tenant)
        if subject:
            by_id |= {subject[name].lower(): subject for name in ("effect_id", "policy_decision_id")}
    for record in (each.record for each in records if each.type == catalog.EFFECT.name):
        if subject := by_id.get(record.get("effect_id", "").lower()):
            by_id[record["intent_id"].lower()] = subject

    def best(each: Proven) -> Json:
        record, tenant = each.with_blanks(), tenants.get(each.run_id, UNKNOWN)
        if each.type == catalog.TRANSITION.name:
            return catalog.join(record, {"telemetry": {"agent.tenant.hash": tenant}})
        cited = record["intent_id"] if each.type == catalog.EFFECT.name else record.get("decision_id", "")
        likely = {"tenant_hash": tenant} | by_id.get(cited.lower(), {})
        return record | {name: likely[name] for name in _TERMS if name in record and name in likely}

    return [each.record if each.is_whole else best(each) for each in records]


@cache
def _blanks(name: str) -> Json:
    kind = next((kind for kind in catalog.EVENTS if kind.name == name), None)
    if kind is None:  # A deployment's own type, of which only the envelope is read.
        return {"attributes": {}}
    blanks: Json = {}
    for *parents, member in confidential_paths(kind.schema.json):
        schema = kind.schema.json["properties"][parents[0]] if parents else kind.schema.json
        if member in schema["required"] or member in _CONDITIONALLY_REQUIRED:
            into = blanks.setdefault(parents[0], {}) if parents else blanks
            into[member] = UNKNOWN if schema["properties"][member]["type"] == "string" else 0
    return blanks
