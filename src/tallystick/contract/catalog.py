"""Every type of document: how to tell which one something is, and how a record splits by classification."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from inspect import cleandoc
from typing import Any

from tallystick.contract import erasures, events, spans, statements, weaver
from tallystick.contract.fields import confidential_paths, numeric_paths, schema_of
from tallystick.contract.findings import Finding, Invalid, Json
from tallystick.contract.receipt import EffectReceipt
from tallystick.contract.schema import Schema
from tallystick.contract.transition import TRANSITION_CONDITIONS, StateTransition


def _by_depth(paths: list[tuple[str, ...]]) -> tuple[list[str], list[tuple[str, ...]]]:
    """The names at the top, and the paths that go further."""
    return [path[0] for path in paths if not path[1:]], [path for path in paths if path[1:]]


class DocumentType:
    def __init__(self, name: str, describe: Callable[[], Json], *, signed: bool = False) -> None:
        self.name = name
        self.signed = signed
        """A signed document is kept, disclosed or erased whole, so all of it is confidential."""
        self._describe = describe

    @cached_property
    def schema(self) -> Schema:
        return Schema({"title": self.name} | self._describe())

    @cached_property
    def _confidential(self) -> tuple[list[str], list[tuple[str, ...]]]:
        return _by_depth(list(confidential_paths(self.schema.json)))

    @cached_property
    def _numeric(self) -> tuple[list[str], list[tuple[str, ...]]]:
        return _by_depth(list(numeric_paths(self.schema.json)))

    def numbers(self, record: Json) -> list[Any]:
        """Every member of a valid record that can hold a number."""
        names, nested = self._numeric
        found = list(map(record.get, names))
        for outer, inner in nested:
            found.append(record.get(outer, {}).get(inner))
        return found

    def split(self, record: Json) -> tuple[Json, Json]:
        """A valid record's body and confidential part. Fields are classified at most one object down."""
        if self.signed:
            return {}, record
        body, (names, nested) = record.copy(), self._confidential
        confidential: Json = {}
        for name in names:
            if name in record:
                confidential[name] = body.pop(name)
        for outer, inner in nested:
            if outer in body and inner in body[outer]:
                if outer not in confidential:
                    body[outer], confidential[outer] = record[outer].copy(), {}
                confidential[outer][inner] = body[outer].pop(inner)
        return body, confidential


def join(body: Json, confidential: Json) -> Json:
    """The record that was split. It needs no schema, so records of a withdrawn type still open."""
    record = body | confidential
    for name, part in confidential.items():
        if isinstance(part, dict) and isinstance(body.get(name), dict):
            record[name] = body[name] | part
    return record


def _describe(kind: Any, conditions: list[Any] | None, closed: bool) -> Json:
    schema = {"description": cleandoc(kind.__doc__ or "")} | schema_of(kind, closed=closed)
    return schema | {"allOf": conditions} if conditions else schema


def _ours(name: str, kind: Any, conditions: list[Any] | None = None, *, signed: bool = False) -> DocumentType:
    return DocumentType(name, partial(_describe, kind, conditions, closed=True), signed=signed)


def _weavers(name: str, kind: Any) -> DocumentType:
    return DocumentType(name, partial(_describe, kind, None, closed=False))


RUN = _ours("agent.run", events.Run, events.RUN_CONDITIONS)
CONTEXT = _ours("agent.context.build", events.ContextBuild)
INFERENCE = _ours("gen_ai.inference", events.Inference)
TOOL = _ours("agent.tool.call", events.ToolCall)
DECISION = _ours("agent.policy.decision", events.PolicyDecision)
EFFECT = _ours("agent.external.effect", events.ExternalEffect, events.EFFECT_CONDITIONS)
READBACK = _ours("agent.postcondition.readback", events.PostconditionReadback)
HUMAN = _ours("agent.human.interaction", events.HumanInteraction)
TRANSITION = _ours("agent.state.transition", StateTransition, TRANSITION_CONDITIONS)
VERIFICATION = _ours("agent.verification", events.Verification, signed=True)
SPAN = _ours("otel.span", spans.Span)
RECEIPT = _ours("effect_receipt", EffectReceipt, signed=True)
SERVICE_DECISION = _ours("service_decision", statements.ServiceDecision, signed=True)
SERVICE_COMMIT = _ours("service_commit", statements.ServiceCommit, signed=True)
APPROVAL = _ours("approval", statements.Approval, signed=True)
OPERATOR_OVERRIDE = _ours("operator_override", statements.OperatorOverride, signed=True)
BUNDLE = _weavers("trace_bundle", weaver.TraceBundle)

EVENTS = (RUN, CONTEXT, INFERENCE, TOOL, DECISION, EFFECT, READBACK, HUMAN, TRANSITION, VERIFICATION, SPAN)
STATEMENTS = (SERVICE_DECISION, SERVICE_COMMIT, APPROVAL, OPERATOR_OVERRIDE)
RECORDS = (*EVENTS, RECEIPT, *STATEMENTS)

# A document with no event name is told by its members: the first row that has any of them.
# More than one is listed so that a document which lacks one is told what it lacks.
_TELLTALES = (
    (RECEIPT, {"service_receipt", "readback", "compensation"}),
    (BUNDLE, {"bundle_id", "routing_decision", "trace_events"}),
    (TRANSITION, {"telemetry"}),
    (_weavers("trace_event", weaver.TraceEvent), {"event_id", "event_type"}),
    (_weavers("routing_decision", weaver.RoutingDecision), {"choice_cards", "selected_item_id"}),
    (_weavers("frame", weaver.Frame), {"frame_id", "handle_refs"}),
    (_weavers("handle", weaver.Handle), {"handle_id", "artifact_type"}),
    (_weavers("policy_decision", weaver.PolicyDecision), {"decision_id", "decision"}),
)
ARTIFACTS = tuple(kind for kind, _ in _TELLTALES[3:])

# The log's own records. No input can take these names: see `event_types.RESERVED`.
CHARTER_CHANGE = "tallystick.charter"
TRUST_CHANGE = "tallystick.trust"
FOREIGN_BUNDLE = "tallystick.bundle"
HOLD_CHANGE = "tallystick.hold"
EPOCH = "tallystick.epoch"
ERASURE = _ours("tallystick.erasure", erasures.Erasure)
INCIDENT = _ours("tallystick.incident", erasures.Incident)


class Catalog:
    """The built-in types, and those that a charter adds, each named `NAME@VERSION`."""

    def __init__(self, own_types: Iterable[DocumentType] = ()) -> None:
        self._events = {kind.name: kind for kind in EVENTS}
        self._own = {kind.name: kind for kind in own_types}

    def types(self) -> list[DocumentType]:
        return [*RECORDS, *self._own.values(), BUNDLE, *ARTIFACTS]

    def identify(self, document: Any) -> DocumentType:
        """The type that a document claims to be. It is not yet validated."""
        if not isinstance(document, dict):
            raise Invalid(Finding("schema", "must be a JSON object", rule="type"))
        if "trace_events" in document and "bundle_id" in document:  # It is open, so it may have any other member.
            return BUNDLE
        name = document.get("event_name")
        if "record_type" in document:
            for statement in STATEMENTS:
                if statement.name == document["record_type"]:
                    return statement
        if isinstance(name, str):
            version = document.get("schema_version")
            if kind := self._events.get(name) or self._own.get(f"{name}@{version}"):
                return kind
        else:
            for kind, members in _TELLTALES:
                if not members.isdisjoint(document):
                    return kind
        message = "must name an event type, and a version of it, that is built in or in the charter"
        if name is None:
            message = "is missing, and the document is neither a receipt nor a bundle"
        raise Invalid(Finding("schema", message, "$.event_name", "enum" if name else "required"))
