"""The steps of a run that change nothing: building context, calling a model, calling a tool.

Each is a `with` or `async with` block, recorded when it is left. Recording one never raises.
"""

import time
import uuid
from collections.abc import Iterable
from typing import Any, Literal, Self

from tallystick.agent import context, labels
from tallystick.agent.allowance import Allowance
from tallystick.agent.stops import AwaitingApproval, Refused, Stopped, classify, leading
from tallystick.agent.trail import Trail, new_span
from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.service import policy
from tallystick.service.action import Decision
from tallystick.service.identifiers import raw_text
from tallystick.service.threads import in_a_thread, is_in_a_loop

ToolKind = Literal["query", "compute", "administrative"]

_MOST = 2**40


class Step:
    _event: str
    _must_be_durable = False
    _name: str | None = None
    """What the budget and the breaker know it by, if it counts as a step."""

    def __init__(self, run: Any, trail: Trail, allowance: Allowance, fields: Json) -> None:
        self._run, self._trail, self._allowance, self._fields = run, trail, allowance, fields

    def __enter__(self) -> Self:
        if self._name:
            self._allowance.take_step(self._name)
        else:
            self._allowance.require()
        self._parent = context.span_in(self._run) or self._trail.root
        self._fields["span_id"], self._fields["sequence"] = new_span(), self._trail.next_sequence()
        self._started = time.time_ns()
        self._trail.open_steps.add(self)
        if self._trail.mirror:
            self._trail.mirror.open(self._event, self._fields["span_id"], self._parent)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._record(error)
        if self._must_be_durable:
            self._trail.courier.flush()

    def _record(self, error: BaseException | None) -> None:
        try:
            self._trail.open_steps.remove(self)
        except KeyError:  # It was recorded at exit.
            return
        code = error_class = None
        if error is not None:
            error = cause if isinstance(cause := leading(error), AwaitingApproval) else error  # A framework's pause.
            code, error_class = classify(error)
            self._fields["error_code"] = code
        # A cancellation counts as a failure, since that is how asyncio's timeouts look from the inside.
        if self._name and not isinstance(error, Refused | AwaitingApproval | GeneratorExit):
            self._allowance.note(self._name, failed=error is not None)
        self._finish(max(0, time.time_ns() - self._started) // instants.MILLISECOND, error, code, error_class)
        self._trail.send(self._trail.event(self._event, self._fields, self._parent, self._started))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._record(error)
        if self._must_be_durable and is_in_a_loop() and not isinstance(error, GeneratorExit):
            await in_a_thread(self._trail.courier.flush)

    def _finish(self, duration: int, error: BaseException | None, code: str | None, error_class: str | None) -> None:
        raise NotImplementedError


class Context(Step):
    _event = catalog.CONTEXT.name

    def source(self, name: str, revision: Any, *, tenant: Any = None) -> None:
        """Notes what was read. If `tenant` says that it is another tenant's, raises `Refused`."""
        trail, sources = self._trail, self._fields["source_revisions"]
        if tenant is not None and raw_text(tenant) != trail.parties.tenant:
            trail.raise_retention("security_incident")
            raise Refused("tenant_mismatch", "the source belongs to another tenant")
        source = {
            "source_id": trail.labels.identifier(name),
            "revision_digest": trail.pseudonym("revision", raw_text(revision)),
        }
        if source in sources:
            return
        if len(sources) < 32:
            sources.append(source)
        else:  # The contract's limit for one record.
            fields = {"status": "ok", "source_revisions": [source], "duration_ms": 0}
            trail.send(trail.event(self._event, fields, self._parent))

    def _finish(self, duration: int, error: BaseException | None, code: str | None, error_class: str | None) -> None:
        self._fields |= {"status": "error" if code else "ok", "duration_ms": duration}
        if isinstance(error, Exception) and not isinstance(error, Stopped):
            self._run._context_error = error


class Inference(Step):
    _event = catalog.INFERENCE.name

    def __init__(self, run: Any, trail: Trail, allowance: Allowance, model: str, provider: str | None) -> None:
        self._name = trail.labels.reference(model)
        super().__init__(run, trail, allowance, {"model": self._name})
        if provider is not None:
            self._fields["provider"] = trail.labels.reference(provider)

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        cost_usd: float | None = None,
        response_model: str | None = None,
    ) -> None:
        """`input_tokens` includes the cached ones. Without `cost_usd` the call counts as unpriced, not as free."""
        fields = self._fields
        for name, given in (
            ("input_tokens", input_tokens),
            ("output_tokens", output_tokens),
            ("cache_read_tokens", cache_read_tokens),
            ("cache_write_tokens", cache_write_tokens),
        ):
            if given is not None and (count := labels.amount(given, name, _MOST)) is not None:
                fields[name] = int(count)
        if (cost := labels.amount(cost_usd, "cost_usd", 10**9)) is not None:
            fields["cost_usd"] = cost
        if response_model is not None:
            fields["response_model"] = self._trail.labels.reference(response_model)

    def _finish(self, duration: int, error: BaseException | None, code: str | None, error_class: str | None) -> None:
        self._fields["status"] = "timeout" if code == "TIMEOUT" else "error" if code else "ok"
        self._fields["duration_ms"] = duration
        self._allowance.add_cost(self._fields.get("cost_usd", 0))


class Tool(Step):
    _event = catalog.TOOL.name

    def __init__(
        self, run: Any, trail: Trail, allowance: Allowance, name: str, version: str, among: Iterable[str], attempt: int
    ) -> None:
        self._name = trail.labels.reference(name)
        fields = {
            "agent.tool.id": self._name,
            "agent.tool.version": labels.version(str(version)),
            "agent.tool.kind": "query",
            "agent.tool.effect_class": "none",
            "agent.tool.attempt": 1 if attempt == 1 else int(labels.amount(attempt, "attempt", _MOST) or 1) or 1,
        }
        if among:
            fields["agent.tool.candidates"] = list(dict.fromkeys(map(trail.labels.reference, among)))[:256]
        super().__init__(run, trail, allowance, fields)
        self._is_denied = False

    def __enter__(self) -> Self:
        super().__enter__()
        self.span: str = self._fields["span_id"]
        self._scope = context.Scope(self._run, self.span)
        return self

    def result(self, value: Any) -> None:
        """Records a keyed digest, by which the result can later be shown to be this one."""
        self._fields["result_digest"] = self._trail.pseudonym("result", value)

    def authorize(self, decision: bool | Decision, *, resource: Any = None, policy_id: str | None = None) -> None:
        """Records a policy's answer on this call, and raises `Refused` unless it is plainly yes."""
        trail, name = self._trail, self._fields["agent.tool.id"]
        try:
            decided = policy.as_decision(decision)
        except TypeError:
            decided = Decision(False, "POLICY_ERROR")
        if decided.allow and decided.obligations:  # Only the guard enforces any.
            decided = policy.denied(decided, "UNKNOWN_OBLIGATION")
        about = {"action": name, "resource_hash": trail.pseudonym("resource", raw_text(resource))}
        fields = policy.fields_of(trail.labels.reference(policy_id or name), decided) | about | trail.principals
        if not decided.allow:
            trail.raise_retention("write_audit")
        trail.send(trail.event(catalog.DECISION.name, fields | {"decision_id": str(uuid.uuid4())}, self.span))
        self._is_denied = not decided.allow
        if self._is_denied:
            self._must_be_durable = True
            raise Refused("policy_denied", fields["reason_code"])

    def aim(self, terms: dict[str, str]) -> None:
        """So that an attempt is found by its resource though it is refused before any policy is asked."""
        self._fields |= {name: terms[name] for name in ("tenant_hash", "resource_hash")}

    def describe(self, kind: str, effect_class: str = "none", key_hash: str | None = None) -> None:
        self._fields |= {"agent.tool.kind": kind, "agent.tool.effect_class": effect_class}
        if key_hash:
            self._fields["agent.tool.idempotency_key_hash"] = key_hash

    def _finish(self, duration: int, error: BaseException | None, code: str | None, error_class: str | None) -> None:
        self._scope.close()
        fields = self._fields
        fields["agent.tool.duration_ms"] = duration
        if isinstance(error, Refused | AwaitingApproval) or (self._is_denied and not code):
            fields["agent.tool.status"] = "denied"
        else:
            fields["agent.tool.status"] = "timeout" if code == "TIMEOUT" else "error" if code else "ok"
        if error_class:
            fields["agent.tool.error_class"] = error_class
