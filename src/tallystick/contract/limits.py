"""Every limit on input. docs/limits.md states them for users."""

KIB = 1024
MIB = 1024 * KIB

RECORD_BYTES = 64 * KIB
"""An event or receipt, as canonical JSON."""

INGEST_DOCUMENT_BYTES = 16 * MIB
"""One document as written in a file given to `ingest`, after gunzip."""

REQUEST_BYTES = 64 * MIB
"""A request to the collector, or one in a .pb file, before and after gunzip. OTLP recommends this figure."""

REQUEST_RECORDS = 100_000
"""Spans or records in one request."""

HEADER_BYTES = 64 * KIB
"""The request line and headers of an HTTP request that are buffered while more are awaited."""

HEADER_COUNT = 256
"""Headers of one HTTP request."""

PIPELINED_REQUESTS = 16
"""HTTP requests that wait on one connection behind the request in progress."""

SPAN_ATTRIBUTES = 100_000
"""Of a span, or in protobuf of its resource or last event."""

JSON_ATTRIBUTES = 1_000_000
"""Of all the resources of a request in JSON, or of all the events of one of its failed spans."""

SPAN_BYTES = 16 * MIB
"""One span in a request, with all its content."""

BUNDLE_BYTES = 512 * MIB
"""One document given to `verify`, and so the largest bundle that we write."""

PROPOSAL_BYTES = 1 * MIB
"""An effect's proposal, and the result that a service keeps of it."""

SETTINGS_BYTES = 4 * MIB
"""A charter, a trust file, a checkpoint, or the schema of an event type."""

NESTING = 200
"""Levels of arrays and objects around a value. This is the JSON parser's own bound."""

OPENING_BRACKETS = 250_000
"""Of a document to be ingested or verified, beyond one for each 16 bytes of it."""

COMMAS = 1_000_000
"""Likewise, beyond one for each 8 bytes."""

KEY_PARTS = 32
"""Of a dotted key in a charter. `tomllib` takes time and memory by the square of their number."""

EVENT_SCHEMA_NESTING = 8
"""Levels in the attributes of a deployment's own event type."""

EVENT_STRING_LENGTH = 256
"""The largest `maxLength` in the attributes of a deployment's own event type."""

SCHEMA_FINDINGS = 10
"""Broken rules reported for one document."""

EXPLAINED_VALUES = 5000
"""Past this many values, only a document's first broken rule is reported."""

CLOCK_SKEW_SECONDS = 300
"""How far ahead of the verifier's clock a signed time may be."""

RUN_SECONDS = 3600
"""When a run that has not ended is overdue, unless its workflow has a time budget."""


def in_words(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
