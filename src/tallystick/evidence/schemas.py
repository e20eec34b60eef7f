"""The JSON Schema of everything that Tallystick reads or writes."""

from copy import deepcopy

from tallystick.contract.charter import Charter, charter_schema
from tallystick.contract.findings import Json
from tallystick.crypto.trust import trust_schema
from tallystick.evidence.bundle import evidence_schema
from tallystick.evidence.proof import manifest_schema


def schemas(charter: Charter | None = None) -> dict[str, Json]:
    """Each schema by name, with those of the charter's own event types."""
    every = [kind.schema for kind in (charter or Charter()).catalog.types()]
    every += (evidence_schema(), manifest_schema(), charter_schema(), trust_schema())
    return {schema.json["title"]: deepcopy(schema.json) for schema in every}
