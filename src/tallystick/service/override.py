"""An operator's declaration that an operation in doubt was not committed. It is signed and logged."""

import getpass
import os
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from tallystick.contract import catalog, instants
from tallystick.contract.fields import Digest, Reference, schema_of
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.schema import Schema
from tallystick.delivery.destination import Destination
from tallystick.service.checks import Refusal
from tallystick.service.desk import Desk
from tallystick.service.identifiers import identifier

_REASON_CODE = Schema(schema_of(Reference))
_OPERATION_ID = Schema(schema_of(Digest))
_INTENT_FIELDS = ("run_id", "intent_id", "operation_id", "tenant_hash", "resource_hash", "action")


@dataclass(frozen=True)
class Operator:
    name: str
    reason_code: str

    @classmethod
    def from_options(cls, by: str | None, reason: str | None) -> "Operator":
        """`by` defaults to the user of the operating system, and `reason` to UNSPECIFIED."""
        reason_code = "UNSPECIFIED" if reason is None else reason
        if _REASON_CODE.findings(reason_code) or "@" in reason_code:
            raise TallystickError(
                "the reason stays in the log, so it must be a code or a ticket number with no space and no @, "
                "such as PROVIDER_CONFIRMED or OPS-1042"
            )
        return cls(identifier(_get_user_name() if by is None else by, "by"), reason_code)


def _get_user_name() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid-{os.getuid()}"


def parse_operation_ids(values: Iterable[str]) -> list[str]:
    """Return each id once. The error does not repeat a value, which may be a raw identifier."""
    operation_ids = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(operation_ids):
        if not isinstance(value, str) or _OPERATION_ID.findings(value):
            raise TallystickError(
                f"not_committed[{index}] must be an operation id as `tallystick reconcile` prints it: "
                "sha256: and 64 lower-case hex digits"
            )
    return list(dict.fromkeys(operation_ids))


def find_open_intents(log: Destination, operation: str) -> list[Json]:
    """Return the logged intents for `operation` that were not refused. This reads every run of the log."""
    intents: dict[str, Json] = {}
    for run in log.runs():
        if operation in run.unresolved.values():
            effects = (event for _, event in log.show(run.run_id).events if event["event_name"] == catalog.EFFECT.name)
            events = [event for event in effects if event["operation_id"] == operation and "tenant_hash" in event]
            refused_ids = {event["intent_id"] for event in events if event["phase"] == "refused"}
            intents |= {event["intent_id"]: event for event in events if event["intent_id"] not in refused_ids}
    return list(intents.values())


def declare_not_committed(desk: Desk, log: Destination, operation: str, operator: Operator) -> bool:
    """Void the operation's claim and the intents whose claims were lost. Return False if this action has neither.

    Raises:
        TallystickError: The operation is committed or being sent, or the target shows it or cannot be observed.
    """
    session, target = desk.session, desk.target
    stored = desk.lock_stored_claim(operation)
    if stored and stored.subject["action"] != desk.action.name:
        return False
    history, opening = log.history(operation), stored and target.load_opening(stored)
    # Another issuer's claim can be in this store: in an action's database, or after a mistake in `--issuer`.
    asked_issuers = {each for each in history.in_doubt_at if each}
    if asked_issuers and not any(_is_issuer(desk.notary.issuer, each) for each in asked_issuers):
        return False
    if history.is_committed or (stored and stored.state == "committed"):
        raise TallystickError(f"{operation} is not in doubt: it is committed")
    intents = [stored.subject | {"intent_id": stored.intent_id}] if stored and stored.state == "doubt" else []
    # `settle` resolves by itself an intent that went to this store, if the store still has the raw values.
    settled_issuers = {desk.notary.issuer + session.get_custodian(operation)} if opening or intents else set()
    if history.in_doubt_at - settled_issuers:
        intents += (
            intent
            for intent in find_open_intents(log, operation)
            if intent["action"] == desk.action.name
            and intent.get("issuer") not in settled_issuers
            and _is_issuer(desk.notary.issuer, intent.get("issuer", ""))
            and not session.tombstone(intent["intent_id"])
        )
    if not intents:
        return False
    if stored and stored.is_busy:
        raise TallystickError(f"{operation} is being sent; try again after the action's timeout")
    try:
        if opening and target.shows_any_effect(opening.ask, desk.get_next_generation(operation)):
            raise TallystickError(f"{operation} cannot be declared not committed: the target shows it")
    except Refusal:
        raise TallystickError(f"{operation} cannot be declared not committed: `observe` raised an exception") from None

    with session.transaction():
        if desk.lock_stored_claim(operation) != stored:
            raise TallystickError(f"{operation} changed while the target was observed; try again")
        if stored and opening:
            operator_hash = opening.ask.principal(desk.names, operator.name)
            target.save_opening(stored, msgspec.structs.replace(opening, operator=operator.name))
        else:
            operator_hash = desk.names.of("principal", operator.name)
        if stored:
            session.keep(msgspec.structs.replace(stored, state="void"))
        for intent in intents:
            session.bury(intent["intent_id"], "timeout_exhausted")
            session.post(desk.notary.signed(_build_record(intent, operator_hash, operator.reason_code)))
    return True


def _is_issuer(issuer: str, issuer_and_custodian: str) -> bool:
    return issuer in (issuer_and_custodian, issuer_and_custodian.rpartition("/")[0])


def _build_record(intent: Mapping[str, str], operator_hash: str, reason_code: str) -> Json:
    return {name: intent[name] for name in _INTENT_FIELDS} | {
        "schema_version": "1.0.0",
        "record_type": catalog.OPERATOR_OVERRIDE.name,
        "override_id": str(uuid.uuid4()),
        "resolution": "not_committed",
        "operator_hash": operator_hash,
        "reason_code": reason_code,
        "occurred_at": instants.to_text(time.time_ns()),
    }
