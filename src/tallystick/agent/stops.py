"""How an effect ends, and how an exception becomes a closed code. No exception's text is ever recorded."""

import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Self

from tallystick.contract.findings import Json
from tallystick.service.messages import CAUSES
from tallystick.service.threads import is_a_cancellation


@dataclass(frozen=True)
class Done:
    """An effect that is complete: committed once, and read back as expected."""

    receipt: Json
    result: Any = field(repr=False)
    """What `commit` returned. It is not logged. None if the reply was lost before anyone kept it."""
    repeated: bool
    """An earlier attempt committed it, and this is that one's receipt."""

    def __await__(self) -> Generator[Any, None, Self]:
        """So that `await run.effect(...)` is right however the run was entered."""
        return self
        yield


class Stopped(Exception):
    """If it leaves the run's block, the run ends with its stop reason. If it is caught, the run goes on."""

    def __init__(self, stop_reason: str, detail: str = "", *, cause: str | None = None) -> None:
        """`cause` is a key of `CAUSES`, whose text then replaces `detail`. Any other value is ignored."""
        self.cause = cause if cause in CAUSES else None
        self.stop_reason, self.detail = stop_reason, CAUSES.get(cause or "", detail)
        super().__init__(stop_reason, self.detail)

    def __str__(self) -> str:
        return f"{self.stop_reason}: {self.detail}" if self.detail else self.stop_reason


class Refused(Stopped):
    """This attempt changed nothing. Nor did an earlier one, unless `cause` is "already_committed"."""

    def in_doubt(self) -> "Unknown":
        if self.cause in ("claimed_under_another_secret", "found_at_target"):
            return Unknown(self.stop_reason, cause=self.cause)
        return Unknown(
            self.stop_reason,
            f"an earlier attempt may have committed, though this one was refused {self.detail}".strip(),
        )


class Unknown(Stopped):
    """It may have happened. Do not try another way: retry the same effect, or run `tallystick reconcile`."""


class Mismatch(Stopped):
    """It was committed, and the target does not hold what was expected."""

    receipt: Json | None = None
    compensation: Done | None = None
    """The effect that undid it. If there is none, a person has to look."""


class AwaitingApproval(Exception):
    """A person has to answer. `request` is JSON, and holds the raw values that they need to see."""

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self.request = request

    def __str__(self) -> str:
        return f"{self.request['action']} awaits approval {self.request['approval_id']}"

    def __repr__(self) -> str:
        return f"<{self}>"


_CODES: tuple[tuple[Any, str, str], ...] = (
    (TimeoutError, "TIMEOUT", "retryable"),
    (ConnectionError, "CONNECTION", "retryable"),
    (PermissionError, "PERMISSION", "authorization"),
    ((LookupError, FileNotFoundError), "NOT_FOUND", "terminal"),
    ((ValueError, TypeError), "INVALID", "validation"),
    (AwaitingApproval, "AWAITING_APPROVAL", "escalation"),
)


def classify(error: BaseException) -> tuple[str, str]:
    """An error's code and the contract's class for it."""
    error = leading(error)
    if isinstance(error, Stopped):
        is_a_code = re.fullmatch("[a-z][a-z0-9_]{1,63}", str(error.stop_reason))  # Anyone can raise one.
        code = error.stop_reason.upper() if is_a_code else "STOPPED"
        return code, "authorization" if isinstance(error, Refused) else "escalation"
    if is_a_cancellation(error):
        return "CANCELLED", "terminal"
    for kinds, code, error_class in _CODES:
        if isinstance(error, kinds):
            return code, error_class
    # HTTP clients and model SDKs have their own, unrelated to the built-in one.
    is_timeout = any("Timeout" in kind.__name__ for kind in type(error).__mro__)
    return ("TIMEOUT", "retryable") if is_timeout else ("ERROR", "terminal")


def leading(error: BaseException) -> BaseException:
    """Of a group, as a task group raises, the one that says most about the run.

    An exception raised `from` an `AwaitingApproval`, as a framework's own pause is, stands for it.
    """
    if isinstance(error.__cause__, AwaitingApproval) and not isinstance(error, Stopped):
        return error.__cause__
    if not isinstance(error, BaseExceptionGroup):
        return error
    order = (Unknown, Mismatch, Refused, AwaitingApproval, Exception, BaseException)
    return min(map(leading, error.exceptions), key=lambda each: [isinstance(each, kind) for kind in order].index(True))
