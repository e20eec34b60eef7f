"""Compression dictionaries: a base that all records share, followed by what one release always says.

Neither holds anything of a run, so neither ever needs erasing. The base is trained on made-up records.
"""

import random
import threading
import uuid
from functools import cache
from typing import Any

import msgspec
import zstandard

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.contract.vocabulary import STOP_REASONS
from tallystick.crypto.canonical import canonical
from tallystick.crypto.trust import Trust
from tallystick.evidence.summary import Summary, run_of
from tallystick.log.names import Names

_MAGIC = zstandard.FRAME_HEADER  # The same in every frame, so it is not stored.
_OF_THE_RELEASE = {
    *("schema_version", "event_name", "release_digest", "component_versions", "workflow_id"),
    *("actor_mode", "autonomy_level", "retention_class", "agent.release.digest", "agent.system.id"),
    *("agent.system.version", "agent.workflow.id", "agent.actor.mode", "agent.autonomy.level"),
}
_SAME_AS = {"agent.run.id": "run_id", "agent.operation.id": "operation_id", "agent.workflow.state": "state"}
_SAME_AS |= {"agent.tenant.hash": "tenant_hash", "agent.principal.id_hash": "agent_principal_hash"}
_SAME_AS |= {"agent.caller.id_hash": "caller_principal_hash", "agent.stop.reason": "stop_reason"}
_OF_THE_RUN = {*_SAME_AS.values(), "trace_id"}


class Dictionary:
    def __init__(self, base: bytes, release: bytes = b"") -> None:
        shared = zstandard.ZstdCompressionDict(base + release)  # A dictionary's text runs to its end.
        self._compressor = zstandard.ZstdCompressor(level=3, dict_data=shared, write_dict_id=False)
        self._decompressor = zstandard.ZstdDecompressor(dict_data=shared)
        self._lock = threading.Lock()

    def pack(self, text: bytes) -> bytes:
        with self._lock:
            return self._compressor.compress(text)[len(_MAGIC) :]

    def unpack(self, packed: bytes) -> bytes:
        with self._lock:
            return self._decompressor.decompress(_MAGIC + packed, allow_extra_data=False)


def release_text(record: Json, names: Names) -> bytes:
    """A record's shape with only the values that its release fixes, and marks where a run's names go."""

    known = names.open + names.confidential

    def blanked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _OF_THE_RELEASE else blanked(item) for key, item in value.items()}
        if not isinstance(value, str):
            return 1
        return value if value.removeprefix("sha256:").encode() in known else ""

    body, confidential = (catalog.TRANSITION if "telemetry" in record else catalog.RUN).split(record)
    shapes = canonical(blanked(confidential)) + canonical(blanked(body | {"details": {}}))
    return names.shorten(shapes, confidential=True)


@cache
def train_base() -> bytes:
    """What training learns is how often each byte and match occurs, which halves the size of a lone record."""
    chance = random.Random(0)
    samples: list[Any] = []
    of_the_release: Json = {}
    for kind in (*catalog.RECORDS, *[catalog.TRANSITION] * 9) * 8:
        record = _made_up(kind.schema.json, "", chance, of_the_release, {})
        names, summary = (
            Names((run_of(kind.name, record).encode(),), ()).filled_from(record, signed=kind.signed),
            Summary(),
        )
        parts = [canonical(part) for part in kind.split(record)]
        if not kind.signed and kind is not catalog.EFFECT:
            summary.add(kind.name, record, Trust(), 0)
            parts.append(msgspec.json.encode(summary))
        samples += (names.shorten(part, confidential=True) for part in parts)
    return zstandard.train_dictionary(12_000, samples, k=1000, d=8, f=16, level=3).as_bytes()


def _made_up(schema: Json, name: str, chance: random.Random, of_the_release: Json, of_the_run: Json) -> Any:
    if "const" in schema:
        return schema["const"]
    name = _SAME_AS.get(name, name)
    fixed = of_the_release if name in _OF_THE_RELEASE else of_the_run if name in _OF_THE_RUN else {}
    if name in fixed:
        return fixed[name]
    kind, pattern = schema.get("type"), schema.get("pattern", "")
    value: Any
    if "enum" in schema:
        value = chance.choice(schema["enum"])
    elif kind == "object":
        present = [key for key in schema["properties"] if key in schema["required"] or chance.random() < 0.3]
        if "agent.run.id" in present and "stop_reason" in of_the_run:
            present = list(schema["properties"])
        value = {key: _made_up(schema["properties"][key], key, chance, of_the_release, of_the_run) for key in present}
    elif kind == "array":
        value = [_made_up(schema["items"], "", chance, of_the_release, of_the_run)]
    elif kind in ("integer", "number", "boolean"):
        value = {"integer": chance.randrange(1, 30), "number": round(chance.random(), 5), "boolean": False}[kind]
    elif schema.get("format") == "uuid":
        value = str(uuid.UUID(bytes=chance.randbytes(16), version=4))
    elif schema.get("format") == "date-time":
        value = instants.to_text(chance.randrange(175 * 10**16, 189 * 10**16))
    elif "a-f0-9" in pattern:
        value = "sha256:" * ("sha256" in pattern) + chance.randbytes(int(pattern[-4:-2]) // 2).hex()
    else:
        value = "1.0.0" if "0-9]+\\." in pattern else chance.choice(STOP_REASONS)
    return fixed.setdefault(name, value)
