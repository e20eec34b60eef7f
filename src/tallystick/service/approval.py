"""A person's approval: how it is signed, and when a service accepts it."""

import time
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tallystick import environment
from tallystick.contract import catalog, instants, limits
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.statements import APPROVED_TERMS
from tallystick.crypto.keys import Signer
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import Trust
from tallystick.delivery.destination import Keys, shared_secret
from tallystick.evidence import statement
from tallystick.files import PathLike
from tallystick.home import SELF, Home
from tallystick.service.identifiers import identifier
from tallystick.service.messages import Ask
from tallystick.service.notary import Notary


class Approver:
    """Signs answers to the requests that `AwaitingApproval` carries. Who the person is, is the caller's to establish.

    Without a signer it uses the home's own key, which the agent also holds, and which no separate service accepts.
    """

    def __init__(
        self,
        signer: Signer | None = None,
        issuer: str = SELF,
        *,
        home: PathLike | None = None,
        pseudonyms: Pseudonyms | None = None,
    ) -> None:
        self._signer, self._issuer, self._pseudonyms, self._home = signer, issuer, pseudonyms, Home(home)
        is_local = self._home.exists() and not environment.setting("URL")
        self._shared = None if is_local or (signer and pseudonyms) else shared_secret(self._home)
        self._current()  # So that a bad key or a missing secret is found now.

    def approve(self, request: Json, *, by: Any) -> Json:
        """The signed record, and beside it `by`: the raw id, which goes to the service and never to the log."""
        return self._answer(request, by, "approved") | {"by": identifier(by, "by")}

    def reject(self, request: Json, *, by: Any) -> Json:
        return self._answer(request, by, "rejected")

    def _answer(self, request: Json, by: Any, decision: str) -> Json:
        """The pseudonyms are derived here from the raw values, so that what the person saw is what is signed."""
        notary, names = self._current()
        try:
            ask = msgspec.convert(request, Ask)
            terms = ask.terms(names) | {"expected_postcondition_digest": request["expected_postcondition_digest"]}
            answer = {"approval_id": request["approval_id"], "expires_at": request["expires_at"], "decision": decision}
            revision = request["policy_revision"]
        except (msgspec.ValidationError, KeyError):
            raise TallystickError("that is not the request of an AwaitingApproval") from None
        person = ask.principal(names, identifier(by, "by"))
        approval = notary.statement("approval", terms, revision, approver_hash=person, automatic=False, **answer)
        catalog.APPROVAL.schema.require(approval)
        return approval

    def _current(self) -> tuple[Notary, Pseudonyms]:
        """The home's secret may have been rotated since the last answer."""
        signer = self._signer or self._keys.own_key("approve")
        return Notary(signer, self._issuer), self._pseudonyms or self._keys.pseudonyms

    @property
    def _keys(self) -> Keys:
        return self._shared or self._home.secrets


def taken_apart(answer: Json) -> tuple[Json, str | None]:
    """An approver's answer as the record that may be logged, and the person's raw id if it has one."""
    if not isinstance(answer, dict) or "by" not in answer:
        return answer, None
    record = answer.copy()
    try:
        return record, identifier(record.pop("by"), "by")
    except TallystickError:  # It is not signed, and decides nothing.
        return record, None


def objection(
    approval: Json,
    terms: Mapping[str, str],
    policy_revision: str,
    lifetime: float,
    trust: Trust,
    barred: Collection[str],
) -> str | None:
    """The stop reason for which a person's approval does not cover exactly these terms, now."""
    if catalog.APPROVAL.schema.findings(approval) or approval["automatic"]:
        return "approval_identity_invalid"
    if statement.check(statement.examine(approval, trust), trust) or approval["approver_hash"] in barred:
        return "approval_identity_invalid"
    if any(approval[name] != terms[name] for name in APPROVED_TERMS):
        return "approval_digest_mismatch"
    if approval["decision"] != "approved":
        return "approval_rejected"
    now, skew = time.time_ns(), limits.CLOCK_SKEW_SECONDS * instants.SECOND
    issued, expires = instants.parse(approval["occurred_at"]), instants.parse(approval["expires_at"])
    if issued > now + skew or expires > issued + skew + lifetime * instants.SECOND:
        return "approval_time_invalid"
    if now >= expires:
        return "approval_expired"
    # A retired key could backdate, so it must be good now as well.
    if trust.objection(approval["attestation"]["key_id"], "approve", now):
        return "approval_identity_invalid"
    return None if approval["policy_revision"] == policy_revision else "stale_policy"
