"""Prints docs/records.md from the declared record types: python docs/render_records.py > docs/records.md"""

from tallystick.contract import catalog, events, fields

INTRODUCTION = """\
# Records

Each record is one JSON object under a closed schema, and `tallystick schema` writes the schemas. This page is
generated from the same declarations by `docs/render_records.py`.
`examples/traffic.py` emits every event and the receipt.

`agent.state.transition` and the effect receipt accept and reject what version 1.2.0 of the Agent Telemetry Contract
does. The other nine events, and the four records that services and approvers sign, are ours, at version 1.0.0.
A deployment can [add its own](charter.md#your-own-event-types).

No field takes free text. An identifier that fits its pattern can still be user data if a producer puts it there:
`source_revision` admits an email address. Send [pseudonyms](formats.md#pseudonyms) for anything that names a person.

## Topology

| Record | Hangs under |
|---|---|
| `agent.run` | nothing |
| `agent.context.build`, `gen_ai.inference`, `agent.tool.call` | the run, or a tool call |
| `agent.policy.decision`, `agent.external.effect` | a tool call |
| `agent.postcondition.readback` | an effect |
| `agent.human.interaction`, `agent.verification` | the run |
| `agent.state.transition` | the run, or another transition |

An event's identity is its run and span; a receipt's is its effect and readback request. The same record sent again
is a duplicate. Two different records under one identity are both kept, and flagged. A receipt is filed under the run
that asked for its readback.

A run's events are numbered from 1, and each number up to the highest `sequence` must be used, or the trace is
incomplete. A number may repeat, as when `reconcile` adds to an intent, and a repeat makes up for no other number.
A verification is outside this count.
"""

KINDS = {
    fields.Digest: "digest",
    fields.Id: "identifier",
    fields.Code: "CODE",
    fields.Version: "version",
    fields.Reference: "reference",
    fields.TraceId: "32 hex digits",
    fields.SpanId: "16 hex digits",
    fields.Signature: "base64url",
}
PATTERNS = {fields.schema_of(kind)["pattern"]: name for kind, name in KINDS.items()}
ENVELOPE = fields.schema_of(events.Sequenced)


def describe(schema):
    if "const" in schema or "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum", [schema.get("const")]))
    if "items" in schema:
        return f"up to {schema['maxItems']} of: {describe(schema['items'])}"
    if "properties" in schema:
        return "{" + ", ".join(f"`{name}`" for name in schema["properties"]) + "}"
    kind = PATTERNS.get(schema.get("pattern")) or schema.get("format") or schema["type"]
    return f"{kind} or null" if "null" in schema["type"] else kind


def rows(schema, inherited, prefix="", skip=()):
    for name, member in schema["properties"].items():
        classification = member.get(fields.CLASSIFICATION, inherited)
        if name in ("telemetry", "details", "readback", "service_receipt"):
            yield from rows(member, classification, f"{name}: ")
        elif name not in skip:
            label = f"{prefix}`{name}`" + ("" if name in schema["required"] else " (optional)")
            value = "the fields above that repeat, and `receipt_id`" if name == "subject" else describe(member)
            yield f"| {label} | {'. '.join(filter(None, (value, member.get('description'))))} | {classification} |"


def render():
    header = "| Field | Value | Classification |\n|---|---|---|"
    lines = [INTRODUCTION, "## Values\n", "| Kind | Pattern |\n|---|---|"]
    lines += (f"| {name} | `{pattern}` |" for pattern, name in PATTERNS.items())
    lines += ["\n## Every event\n", "A transition has no `sequence`; its `agent.steps.count` serves.\n", header]
    lines += rows(ENVELOPE, "internal")
    for kind in catalog.RECORDS:
        schema = kind.schema.json
        lines += [f"\n## {kind.name}\n", schema["description"] + "\n"]
        if kind.signed:
            lines.append("It is a signed document, so it is classified whole.\n")
        shared = () if kind not in catalog.EVENTS else (*ENVELOPE["properties"], "event_name")
        lines += [header, *rows(schema, "confidential" if kind.signed else "internal", skip=shared)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
