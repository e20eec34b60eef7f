"""Asks an action's policy, and fails closed on any answer that is not plainly yes."""

import logging
import re
from typing import Any

from tallystick.contract.findings import Json
from tallystick.crypto.canonical import canonical, digest
from tallystick.service.action import Action, Decision, Request
from tallystick.service.threads import invoke

HUMAN_APPROVAL = "human_approval"
BUILT_IN_OBLIGATIONS = {HUMAN_APPROVAL, "approval_digest_match", "postcondition_readback"}
"""The guard always does the last two."""

logger = logging.getLogger("tallystick")


def evaluate(action: Action, request: Request) -> Decision:
    try:
        decision = as_decision(invoke(action.policy, request))
    except Exception as error:
        logger.error("The policy of %s raised %s, which denies", action.name, type(error).__name__)
        return Decision(False, "POLICY_ERROR")
    if decision.allow and (unknown := set(decision.obligations) - BUILT_IN_OBLIGATIONS - action.obligations.keys()):
        logger.error(
            "The policy of %s demands %s, which nothing here enforces", action.name, ", ".join(sorted(unknown))
        )
        return denied(decision, "UNKNOWN_OBLIGATION")
    return decision


def as_decision(answer: Any) -> Decision:
    """Raises `TypeError` for anything else than a bool or a well-formed `Decision`: the string "deny" is truthy."""
    decision = Decision(answer) if isinstance(answer, bool) else answer
    if not (
        isinstance(decision, Decision)
        and isinstance(decision.allow, bool)
        and re.fullmatch("[A-Z][A-Z0-9_]{1,63}", decision.reason or "OK")
        and re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}", decision.version)
        and re.fullmatch("(sha256:[a-f0-9]{64})?", decision.digest or "")
        and len(decision.obligations) <= 32
        and all(re.fullmatch("[a-z][a-z0-9_]{1,63}", name) for name in decision.obligations)
    ):
        raise TypeError("a policy returns True, False or a well-formed Decision")
    return decision


def denied(decision: Decision, reason: str) -> Decision:
    return Decision(False, reason, decision.obligations, decision.version, decision.digest)


def fulfil(action: Action, decision: Decision, request: Request) -> Decision:
    """Runs the action's own obligations. Each must return True, or the decision becomes a denial."""
    for name in decision.obligations:
        try:
            if name in action.obligations and invoke(action.obligations[name], request) is not True:
                return denied(decision, "OBLIGATION_UNMET")
        except Exception as error:
            logger.error("The obligation %s raised %s, which denies", name, type(error).__name__)
            return denied(decision, "OBLIGATION_UNMET")
    return decision


def needs_a_person(action: Action, decision: Decision, request: Request) -> bool:
    if HUMAN_APPROVAL in decision.obligations:
        return True
    try:
        return (invoke(action.approval, request) if callable(action.approval) else action.approval) is not False
    except Exception as error:
        logger.error("The approval rule of %s raised %s, so a person is needed", action.name, type(error).__name__)
        return True


def revision_of(decision: Decision) -> str:
    return decision.version + (f"-{decision.digest[7:23]}" if decision.digest else "")


def fields_of(policy_id: str, decision: Decision) -> Json:
    """As a policy event and a signed decision both state it."""
    return {
        "policy_id": policy_id,
        "policy_version": decision.version,
        "policy_digest": decision.digest or digest(canonical([policy_id, decision.version])),
        "decision": "allow" if decision.allow else "deny",
        "obligations": list(dict.fromkeys(decision.obligations)),
        "reason_code": decision.reason or ("ALLOWED" if decision.allow else "DENIED"),
    }
