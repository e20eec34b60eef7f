"""An `Action` wraps a system that signs nothing, so that a service can commit to it once and vouch for that."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal, get_args

from tallystick.contract.findings import TallystickError
from tallystick.contract.vocabulary import EffectClass, compensation_of
from tallystick.service.threads import invoke

if TYPE_CHECKING:
    from tallystick.service.messages import Port


@dataclass(frozen=True)
class Request:
    """What an action's callbacks are given. Identifiers are raw, and are always strings."""

    action: str
    tenant: str
    account: str
    agent: str
    caller: str | None
    resource: str
    proposal: Any
    revision: str | None
    run_id: str
    operation_id: str
    idempotency_key: str
    """Hand this to the target. It is the same for every retry of the operation."""
    compensates: "Request | None" = None
    db: Any = None
    """For an action with a `database`: the connection, which in `commit` is inside the claim's transaction."""


@dataclass(frozen=True)
class Decision:
    """What a policy returns when True or False does not say enough."""

    allow: bool
    reason: str | None = None
    """A closed code, such as OVER_LIMIT."""
    obligations: Sequence[str] = ()
    version: str = "0.0.0"
    digest: str | None = None
    """Of the policy's text, as sha256:HEX."""


class _Observation(enum.Enum):
    PENDING = enum.auto()


PENDING: Final = _Observation.PENDING
"""What `observe` returns when the target has taken the request, and has no result yet."""


class Declined(Exception):
    """Raise from `commit` when the target said no, and so certainly did nothing. Any other exception means unknown."""


Callback = Callable[[Request], Any]
ObserveScope = Literal["key", "resource"]


@dataclass(frozen=True, eq=False)
class Action:
    """docs/effects.md describes each member. Any callback may be async."""

    name: str
    _: KW_ONLY
    commit: Callback | None = None
    observe: Callback | None = None
    observe_scope: ObserveScope = "key"
    observe_before_commit: bool = True
    exact_keys: bool = False
    policy: Callback | None = None
    expect: Callable[[Any], Any] | None = None
    approval: Callback | bool = False
    compensate: "Callback | Action | None" = None
    revision: Callback | None = None
    owner: Callback | None = None
    void: Callback | None = None
    obligations: Mapping[str, Callback] = field(default_factory=dict)
    database: Callable[[], Any] | None = None
    effect_class: EffectClass | None = None
    key_lifetime: float = 0
    timeout: float = 30
    settle: float = 1
    approval_lifetime: float = 24 * 3600
    url: str | None = None
    token: str | None = field(default=None, repr=False)
    port: "Port | None" = field(default=None, repr=False)
    """Stands in for the connection to the service; `tallystick.testing` uses it."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{1,49}", self.name):
            raise TallystickError("an action's name is 2 to 50 lower-case letters, digits and _, from a letter")
        if self.effect_class not in (None, *get_args(EffectClass)):
            raise TallystickError(f"effect_class must be one of {', '.join(get_args(EffectClass))}")
        if self.observe_scope not in get_args(ObserveScope):
            raise TallystickError(f"observe_scope must be 'key' or 'resource', got {self.observe_scope!r}")
        for name in ("observe_before_commit", "exact_keys"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TallystickError(f"{name} must be True or False, got {flag!r}")
        for name in ("key_lifetime", "timeout", "settle", "approval_lifetime"):
            seconds, longest = getattr(self, name), math.inf if name == "key_lifetime" else 10**9
            if (
                not isinstance(seconds, int | float)
                or not 0 <= seconds <= longest
                or (name == "timeout" and not seconds)
            ):
                raise TallystickError(f"{name} must be a number of seconds")
        if not (self.url or self.port):
            self.require_callbacks()

    def require_callbacks(self) -> None:
        if missing := [name for name in ("commit", "observe", "policy") if not callable(getattr(self, name))]:
            raise TallystickError(f"the action {self.name} needs {', '.join(missing)}, or the url of its service")

    @property
    def declared_class(self) -> EffectClass:
        return self.effect_class or ("reversible" if self.compensate else "irreversible")

    def expected(self, proposal: Any) -> Any:
        return invoke(self.expect, proposal) if self.expect else proposal

    def compensation(self) -> "Action | None":
        """A plain callback becomes an action: it undoes the original request, of which nothing must then be seen."""
        undo = self.compensate
        if undo is None or isinstance(undo, Action):
            return undo

        def is_undone(request: Request) -> Any:
            seen = invoke(self.observe, request.compensates)
            return seen if seen is PENDING else {"undone": True} if seen is None else None

        return Action(
            compensation_of(self.name),
            commit=lambda request: undo(request.compensates or request),
            observe=is_undone,
            observe_scope=self.observe_scope,
            observe_before_commit=False,
            exact_keys=self.exact_keys,
            policy=lambda _: Decision(True, "COMPENSATES_A_MISMATCH"),
            expect=lambda _: {"undone": True},
            database=self.database,
            timeout=self.timeout,
            settle=self.settle,
        )
