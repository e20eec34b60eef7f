"""The records of one run: its pseudonyms, its sequence, and the envelope of each event."""

import itertools
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tallystick.agent.counters import Counters
from tallystick.agent.release import Release
from tallystick.contract import catalog, instants
from tallystick.contract.findings import Invalid, Json
from tallystick.contract.vocabulary import ActorMode, AutonomyLevel, RetentionClass
from tallystick.crypto.labels import Labels
from tallystick.crypto.leaf import RETENTION_CLASSES
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.run_ids import RunIdKey
from tallystick.delivery.courier import Courier
from tallystick.service.identifiers import spelt

if TYPE_CHECKING:
    from tallystick.agent.tracing.mirror import Mirror

_ids = random.Random()  # Not the shared one, which a program may seed.
_SEQUENCE, _OWNER_EXITS = _INDEXES = range(2)

_process = object()


def _after_fork() -> None:
    global _process
    _process = object()
    _ids.seed()


os.register_at_fork(after_in_child=_after_fork)


def new_span() -> str:
    return f"{_ids.getrandbits(64) or 1:016x}"


@dataclass(frozen=True)
class Parties:
    """Whom a run acts for, in raw values."""

    tenant: str
    account: str
    agent: str
    caller: str | None
    subject: str | None
    actor_mode: ActorMode
    autonomy_level: AutonomyLevel


class Trail:
    def __init__(
        self, courier: Courier, names: Pseudonyms, labels: Labels, workflow: str, release: Release, parties: Parties
    ) -> None:
        self.courier, self.labels = courier, labels
        self.workflow, self.release, self.parties = workflow, release, parties
        self.run_id = RunIdKey.from_pseudonyms(names).generate_id(names.of("tenant", parties.tenant))
        self.trace_id, self.root = os.urandom(16).hex(), new_span()
        self.operation = names.operation(parties.tenant, "run", self.run_id)
        self.started = time.time_ns()
        self.retention: RetentionClass = "standard"
        self.state = "started"
        self.next_sequence: Callable[[], int] = itertools.count(1).__next__
        self._counters = Counters(len(_INDEXES), self._share_sequence)
        """After a fork, the next sequence number for the parent and its children, and whether the parent has left."""
        self.has_ended = False
        self._born_in = _process
        self.open_steps: set[Any] = set()
        self.intents: list[Json] = []
        """Those that this process has made durable."""
        self.mirror: Mirror | None = None
        self.name_under(names)

    def name_under(self, names: Pseudonyms) -> None:
        """A run keeps the version of the secret with which it began, also when it is resumed."""
        self.names, parties = names, self.parties
        self.principals = {
            "tenant_hash": names.of("tenant", parties.tenant),
            "agent_principal_hash": names.of("principal", parties.agent),
        }
        if parties.caller is not None:
            self.principals["caller_principal_hash"] = self.pseudonym("principal", parties.caller)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy of a run that its parent will end."""
        return self._born_in is not _process

    @property
    def has_owner_left(self) -> bool:
        """Whether the process that created the run has left its block. A forked child sees this too."""
        return bool(self._counters.values[_OWNER_EXITS])

    def mark_ended(self) -> None:
        self.has_ended = True
        self._counters.exclude_from_forks()
        if not self.is_inherited:
            self._counters.add(_OWNER_EXITS, 1)

    def resume_sequence(self, last_sequence: int) -> None:
        """Makes the next sequence number `last_sequence + 1`. The run must not have recorded anything yet."""
        if self._counters.is_shared:  # Another thread has forked since the run was created.
            self._counters.add(_SEQUENCE, last_sequence)
        else:
            self.next_sequence = itertools.count(last_sequence + 1).__next__

    def _share_sequence(self) -> None:
        """Replaces the private counter before reading it, so that no other thread takes a number in between."""
        next_private, self.next_sequence = self.next_sequence, lambda: int(self._counters.add(_SEQUENCE, 1))
        self._counters.add(_SEQUENCE, next_private())

    def pseudonym(self, kind: str, value: Any) -> str:
        """Of any value at all: what is not JSON goes by its text."""
        try:
            return self.names.of(kind, value, tenant=self.parties.tenant)
        except Invalid:
            return self.names.of(kind, spelt(value), tenant=self.parties.tenant)

    def raise_retention(self, least: RetentionClass) -> None:
        self.retention = max(self.retention, least, key=RETENTION_CLASSES.index)

    def event(self, name: str, fields: Json, parent: str | None, at: int | None = None) -> Json:
        """`fields` may bring its own span and sequence, taken when its step began."""
        if "sequence" not in fields:
            fields = {"span_id": new_span(), "sequence": self.next_sequence()} | fields
        return {
            "schema_version": "1.0.0",
            "event_name": name,
            "occurred_at": instants.to_text(at or time.time_ns()),
            "run_id": self.run_id,
            "trace_id": self.trace_id,
            "parent_span_id": parent,
            "operation_id": self.operation,
            "release_digest": self.release.digest,
            "retention_class": self.retention,
            **fields,
        }

    def send(self, record: Json) -> None:
        self.courier.send(record)
        if self.mirror:
            self.mirror.record(record)
        # No later flush is sure to come: a forked child leaves without running its exit handlers.
        if self.has_ended or self.is_inherited:
            self.courier.flush()

    def transition(self, state: str, ending: Json | None = None) -> None:
        parties, components, sequence = self.parties, self.release.of_a_transition, self.next_sequence()
        telemetry = {
            "agent.run.id": self.run_id,
            "agent.operation.id": self.operation,
            "agent.release.digest": self.release.digest,
            "agent.system.id": components["agent_system"]["id"],
            "agent.system.version": components["agent_system"]["version"],
            "agent.workflow.id": self.workflow,
            "agent.workflow.state": state,
            "agent.tenant.hash": self.principals["tenant_hash"],
            "agent.principal.id_hash": self.principals["agent_principal_hash"],
            "agent.actor.mode": parties.actor_mode,
            "agent.autonomy.level": parties.autonomy_level,
            "agent.steps.count": sequence,
        }
        if parties.caller is not None:
            telemetry["agent.caller.id_hash"] = self.principals["caller_principal_hash"]
        fields = {
            "schema_version": "1.2.0",
            "span_id": new_span(),
            "sequence": sequence,
            "component_versions": components,
            "actor_mode": parties.actor_mode,
            "state": state,
            "details": {},
            "telemetry": telemetry,
        }
        if ending:
            telemetry |= ending
            fields["stop_reason"] = ending["agent.stop.reason"]
        record = self.event(catalog.TRANSITION.name, fields, self.root)
        del record["sequence"]
        self.state = state
        self.send(record)

    def end(self, stop_reason: str, cost: float, accepted: bool) -> None:
        ending = {
            "agent.stop.reason": stop_reason,
            "agent.cost.usd": round(cost, 12),
            "agent.accepted_outcome": accepted,
        }
        self.transition(self.state, ending)
        fields = self.principals | {
            "span_id": self.root,
            "sequence": self.next_sequence(),
            "workflow_id": self.workflow,
            "component_versions": self.release.components,
            "actor_mode": self.parties.actor_mode,
            "autonomy_level": self.parties.autonomy_level,
            "stop_reason": stop_reason,
            "duration_ms": max(0, time.time_ns() - self.started) // instants.MILLISECOND,
        }
        if self.parties.subject is not None:
            fields["subject_hash"] = self.pseudonym("subject", self.parties.subject)
        self.send(self.event(catalog.RUN.name, fields, None, self.started))
