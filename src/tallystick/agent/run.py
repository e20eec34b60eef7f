"""One run of an agent, from entering its block to leaving it."""

import atexit
import logging
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Literal, ParamSpec, Self, TypeVar, cast, get_args

from tallystick.agent import context
from tallystick.agent.allowance import Allowance
from tallystick.agent.effects import Effects
from tallystick.agent.guard import Approval
from tallystick.agent.steps import Context, Inference, Tool, ToolKind
from tallystick.agent.stops import AwaitingApproval, Done, Stopped, classify, leading
from tallystick.agent.trail import Trail
from tallystick.contract import catalog, instants, jsontext
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Invalid, Json, TallystickError
from tallystick.contract.vocabulary import is_completed
from tallystick.crypto.canonical import canonical
from tallystick.delivery.destination import Destination, Recorded
from tallystick.evidence.spans import facts_of
from tallystick.evidence.topology import sequence_of
from tallystick.service.action import Action
from tallystick.service.identifiers import raw_text
from tallystick.service.messages import Port
from tallystick.service.threads import in_a_thread, is_a_cancellation, is_in_a_loop
from tallystick.service.verifier import Verifier

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("tallystick")


def current_run() -> "Run | None":
    """The run that this code is part of, or None."""
    run: Run | None = context.current()
    return run


class Run:
    def __init__(
        self,
        trail: Trail,
        allowance: Allowance,
        charter: Charter,
        log: Destination,
        port_of: Callable[[Action], Port],
        *,
        mirrors: bool,
    ) -> None:
        self._mirrors = mirrors
        self._trail, self._allowance, self._charter, self._log = trail, allowance, charter, log
        self._workflow = charter.workflow(trail.workflow)
        self._effects = Effects(self, trail, allowance, log, port_of)
        self._context_error: BaseException | None = None
        self._scope: context.Scope | None = None
        self._is_async = self._is_resumed = self.has_been_left = False
        self.stop_reason: str | None = None
        """Set when the run ends. It stays None for one that is suspended."""

    @property
    def id(self) -> str:
        return self._trail.run_id

    def context(self) -> Context:
        """A block that gathers what the model will see."""
        return Context(self, self._trail, self._allowance, {"source_revisions": []})

    def inference(self, model: str, *, provider: str | None = None) -> Inference:
        """A block that calls a model."""
        return Inference(self, self._trail, self._allowance, model, provider)

    def tool(
        self,
        name: str,
        *,
        version: str = "0.0.0",
        kind: ToolKind = "query",
        among: Iterable[str] = (),
        attempt: int = 1,
    ) -> Tool:
        """A block that calls a tool which changes nothing. `among` are the tools that it was chosen from."""
        tool = Tool(self, self._trail, self._allowance, name, version, among, attempt)
        if kind != "query":
            tool.describe(_one_of(kind, get_args(ToolKind), "the kind of a tool that changes nothing"))
        return tool

    def effect(
        self,
        action: Action,
        *,
        resource: Any,
        proposal: Any,
        key: Any = None,
        revision: Any = None,
        approval: Approval = None,
        among: Iterable[str] = (),
    ) -> Done:
        """Commits an effect at most once, and confirms it.

        Raises `Refused`, `Unknown`, `Mismatch` or `AwaitingApproval`.
        In async code, in a run entered with `async with`, await it.
        `key` must come from your own code, and never from a model.
        """
        ask, cancelled = self._effects.ask(action, resource, proposal, key, revision), threading.Event()
        perform = partial(self._effects.perform, action, ask, approval, among, cancelled.is_set)
        if self._is_async and is_in_a_loop() and context.can_await(sys._getframe(1)):
            return cast("Done", in_a_thread(perform, cancelled.set))
        return perform()

    def state(self, name: str) -> None:
        self._trail.transition(self._trail.labels.identifier(name))

    def human(
        self,
        kind: Literal["review", "correction", "escalation", "takeover"],
        *,
        outcome: Literal["completed", "approved", "rejected", "edited"] = "completed",
        person: Any = None,
    ) -> None:
        """A person stepped in. The guard records approvals itself."""
        trail = self._trail
        fields = {
            "interaction_id": str(uuid.uuid4()),
            "kind": _one_of(
                kind, ("review", "correction", "escalation", "takeover", "approval"), "an interaction's kind"
            ),
            "outcome": _one_of(outcome, ("completed", "approved", "rejected", "edited"), "an interaction's outcome"),
            "automatic": False,
        }
        if person is not None:
            fields["person_hash"] = trail.pseudonym("principal", raw_text(person))
        trail.send(trail.event(catalog.HUMAN.name, fields, trail.root))

    def verification(self, verifier: Verifier, *, accepted: bool, evidence: Any = None) -> None:
        """Has a verifier in this process sign its verdict. One elsewhere needs only the run's id."""
        self._trail.courier.catch_up()
        (verifier.accept if accepted else verifier.reject)(self.id, evidence=evidence)

    def event(self, name: str, version: str, attributes: Json) -> None:
        """One of the charter's own event types."""
        trail = self._trail
        try:
            # Checked here, or attributes that hold free text could reach the spool.
            fields = {"schema_version": version, "attributes": jsontext.parse(canonical(attributes))}
            trial = trail.event(name, fields | {"span_id": trail.root, "sequence": 1}, trail.root)
            self._charter.catalog.identify(trial).schema.require(trial)
        except Invalid as error:
            logger.error("An event does not fit the charter's event types, and is not recorded: %s", error)
            return
        trail.send(trail.event(name, fields, context.span_in(self) or trail.root))

    def stop(self, stop_reason: str) -> None:
        """Says why the run will have ended when its block is left, such as one of the charter's own reasons."""
        self.stop_reason = self._trail.labels.identifier(stop_reason)

    def cancel(self) -> None:
        """From any thread or forked child. The next step raises `Refused`. A commit that has begun is completed."""
        self._allowance.cancel_run()

    def bind(self, function: Callable[P, T]) -> Callable[P, T]:
        """Returns a wrapper that calls `function`, which may be async, as part of this run in any thread."""
        return context.carrying(self, context.span_in(self) or self._trail.root, function)

    def __enter__(self) -> Self:
        return self._enter(sys._getframe(1))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close_scope()
        self._leave(error)

    async def __aenter__(self) -> Self:
        self._is_async = True
        return self._enter(sys._getframe(1))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close_scope()
        if isinstance(error, GeneratorExit) or not is_in_a_loop():  # Being collected, it can no longer await.
            self._leave(error)
        else:
            await in_a_thread(partial(self._leave, error))

    def _enter(self, frame: FrameType) -> Self:
        if self._scope:
            raise TallystickError("a run is entered once; recorder.run() gives a new one")
        self._scope = context.Scope(self, self._trail.root, frame)
        _open_runs.add(self)
        if provider := self._mirrors and _tracer_provider():
            self._mirror_to(provider)
        if not self._is_resumed:
            self._trail.transition((self._workflow.get("states") or [self._trail.state])[0])
        return self

    def _close_scope(self) -> None:
        if self._scope:
            self._scope.close()
        if self._trail.mirror:
            self._trail.mirror.leave(self._trail.root)

    def _mirror_to(self, provider: Any) -> None:
        from tallystick.agent.tracing.mirror import Mirror

        trail = self._trail
        trail.mirror = Mirror(self, provider)
        trail.mirror.open(catalog.RUN.name, trail.root, None)
        if not self._is_resumed:
            trail.trace_id = trail.mirror.trace_id or trail.trace_id

    def _leave(self, raised: BaseException | None) -> None:
        if self.has_been_left:  # At exit, before its generator was collected.
            return
        self.has_been_left = True
        _open_runs.discard(self)
        trail, error = self._trail, None if raised is None else leading(raised)
        is_waiting = not (error or self.stop_reason or self._allowance.is_cancelled) and self._effects.awaited
        if not (isinstance(error, AwaitingApproval) or is_waiting or trail.is_inherited):
            self.stop_reason = self._stop_reason(error)
            verifiers, readers = self._workflow.get("verifiers", ()), self._effects.readers.values()
            is_confirmed = bool(readers) and all(reader in verifiers for reader in readers)
            trail.end(self.stop_reason, self._allowance.cost, is_confirmed and is_completed(self.stop_reason))
        if trail.mirror and not trail.is_inherited:
            trail.mirror.close(trail.root)
        trail.mark_ended()
        self._allowance.counters.exclude_from_forks()
        self._context_error = None
        trail.courier.flush()

    def _stop_reason(self, error: BaseException | None) -> str:
        if isinstance(error, Stopped):
            return self._trail.labels.identifier(error.stop_reason)
        if isinstance(error, SystemExit) and error.code:
            return "internal_error"
        if (error is not None and is_a_cancellation(error)) or self._allowance.is_cancelled:
            return "cancelled"
        if error is None:
            return self.stop_reason or ("completed_after_timeout_recovery" if self._effects.recovered else "completed")
        if error is self._context_error:
            return "context_load_failed"
        return "timeout_exhausted" if classify(error)[0] == "TIMEOUT" else "internal_error"

    def _resume(self, trace: Recorded, approvals: list[Json]) -> None:
        """Goes on from where the log says that the run stood."""
        trail, events = self._trail, [event for _, event in trace.events]
        transitions = [event for event in events if "telemetry" in event]
        self._effects.approvals = approvals
        if not transitions or trace.verdict.tenant != trail.principals["tenant_hash"]:
            raise TallystickError("the request does not belong to the run that it names")
        if trace.verdict.status == "ended":
            return
        first = transitions[0]
        trail.run_id, trail.trace_id, trail.root = first["run_id"], first["trace_id"], first["parent_span_id"]
        trail.operation, trail.started = first["operation_id"], instants.parse(first["occurred_at"])
        trail.state = transitions[-1]["state"]
        last_sequence = max(sequence_of(e) for e in events if "verdict" not in e)
        trail.resume_sequence(last_sequence)
        self._is_resumed = True
        self._take_stock(trace)

    def _take_stock(self, trace: Recorded) -> None:
        verdict, events = trace.verdict, [event for _, event in trace.events]
        self._allowance.add_steps(verdict.model_calls + verdict.tool_calls)
        for event in events:
            if event["event_name"] == catalog.SPAN.name:  # It may report one of the run's own calls again.
                self._allowance.add_span(facts_of(event, instants.parse(event["occurred_at"])))
            else:
                self._allowance.add_cost(event.get("cost_usd", 0))
            self._trail.raise_retention(event["retention_class"])
            self._effects.recovered |= event.get("phase") == "recovered"
        for receipt in sorted(trace.receipts, key=lambda each: instants.parse(each["readback"]["verified_at"])):
            readback = receipt["readback"]
            issuer = readback["attestation"]["issuer"] if readback["status"] == "matched" else None
            self._effects.readers[receipt["operation_id"]] = issuer
        self._effects.readers |= dict.fromkeys(verdict.unresolved.values())


_open_runs: weakref.WeakSet[Run] = weakref.WeakSet()


@atexit.register
def _leave_open_runs() -> None:
    """Such as one in a paused generator, which would be closed only when it is too late to write anything."""
    for run in list(_open_runs):
        if not run._trail.is_inherited:
            for step in list(run._trail.open_steps):
                step.__exit__(None, GeneratorExit(), None)
            run._leave(GeneratorExit())


def _tracer_provider() -> Any:
    """The program's, if it has set one."""
    if not (trace := sys.modules.get("opentelemetry.trace")):
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


def _one_of(value: str, allowed: tuple[str, ...], what: str) -> str:
    if value in allowed:
        return value
    logger.warning("That is not %s, so %s is recorded in its place.", what, allowed[0])
    return allowed[0]
