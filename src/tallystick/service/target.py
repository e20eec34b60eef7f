"""An action's target as the service sees it: the requests for its callbacks, and what `observe` shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from tallystick.contract import jsontext, limits
from tallystick.contract.findings import Invalid
from tallystick.crypto.canonical import canonical
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.secret import KeyScheme
from tallystick.service.action import PENDING, Action, Request
from tallystick.service.checks import Refusal, complain
from tallystick.service.claims import Claim, Opening, Session
from tallystick.service.identity import ClaimKeyScheme, derive_idempotency_key
from tallystick.service.messages import SAME_OPERATION, Ask
from tallystick.service.threads import invoke

LATER_GENERATIONS = 3
"""How many generations past its own the service observes, since lost claims may have declined or voided some."""


@dataclass
class Target:
    action: Action
    session: Session
    names: Pseudonyms
    key_schemes: tuple[KeyScheme, ...]
    message_ask: Ask | None = None
    """The raw values of the message that is being handled, if it has any."""
    original: "Target | None" = None
    """Of the action that this one compensates."""

    @cached_property
    def key_scheme(self) -> ClaimKeyScheme:
        """The scheme of new claims. A store that has sent keyed keys goes on with them."""
        has_sent_keyed = "keyed" in self.key_schemes[1:] and self.session.has_keyed_claims()
        return "keyed" if has_sent_keyed else self._specialize_scheme(self.key_schemes[0])

    def load_opening(self, claim: Claim) -> Opening | None:
        """If it is stored under a key that this process lacks, the message's values replace it where they match."""
        if opening := self.session.opening(claim):
            return opening
        ask = self.message_ask
        if ask and self.session.has_opening(claim) and has_terms(claim, ask.terms(self.names)):
            return Opening(ask)
        return None

    def save_opening(self, claim: Claim, opening: Opening) -> None:
        ask, names = opening.ask, self.names.at(opening.ask.secret_version)
        subject = None if ask.subject is None else names.of("subject", ask.subject, tenant=ask.tenant)
        self.session.keep_opening(claim, subject, opening)

    def build_request(self, ask: Ask, generation: int, key_scheme: ClaimKeyScheme | None = None) -> Request:
        """Each request has its own copy of the proposal, so that no callback can change what another sees."""
        operation = self.names.operation(ask.tenant, ask.action, ask.key)
        idempotency_key = derive_idempotency_key(ask, operation, key_scheme or self.key_scheme, generation)
        return Request(
            *(ask.action, ask.tenant, ask.account, ask.agent, ask.caller, ask.resource, as_json(ask.proposal)),
            *(ask.revision, ask.run_id, operation, idempotency_key),
            compensates=self._build_compensated_request(ask),
            db=self.session.connection if self.action.database else None,
        )

    def shows_effect(self, request: Request) -> bool:
        """An empty value, such as a query's empty list, shows an effect only if it is the expected one."""
        seen = invoke(self.action.observe, request)
        return bool(seen) or (seen is not None and seen == self.action.expected(request.proposal))

    def shows_expected_state(self, request: Request) -> bool:
        return self._is_pending_or_expected(invoke(self.action.observe, request), request.proposal)

    def shows_any_effect(self, ask: Ask, generation: int, skipped_key: str | None = None) -> bool:
        """Observe under each key that the operation may have been sent with, if its next claim has `generation`.

        Earlier generations are included: a key that this store saw declined may have been accepted from another.

        Raises:
            Refusal: `observe` raised an exception.
        """
        if self.action.observe_scope != "key":
            return False
        try:
            requests = (
                self.build_request(ask, each, self._specialize_scheme(scheme))
                for scheme in self.key_schemes
                for each in range(generation + LATER_GENERATIONS + 1)
            )
            return any(self.shows_effect(request) for request in requests if request.idempotency_key != skipped_key)
        except Exception as error:
            complain(self.action, "Looking for an earlier effect", error)
            stop_reason = "readback_denied" if isinstance(error, PermissionError) else "context_load_failed"
            raise Refusal(stop_reason, cause="observe_failed") from None

    def require_compensation_due(self, request: Request) -> None:
        """A compensation is due only while the service itself sees the mismatch."""
        if not (self.original and request.compensates):
            return
        try:
            seen = invoke(self.original.action.observe, request.compensates)
            if self.original._is_pending_or_expected(seen, request.proposal):
                raise Refusal("validation_failed")
            if seen is None and not isinstance(self.original.action.compensate, Action):
                raise Refusal("validation_failed")  # Seeing nothing afterwards would prove nothing.
        except Refusal:
            raise
        except Exception as error:
            complain(self.action, "Confirming a mismatch", error)
            raise Refusal("internal_error") from None

    def _is_pending_or_expected(self, observation: Any, proposal: Any) -> bool:
        return observation is PENDING or canonical(observation) == canonical(self.action.expected(proposal))

    def _specialize_scheme(self, scheme: KeyScheme) -> ClaimKeyScheme:
        return "portable_exact" if scheme == "portable" and self.action.exact_keys else scheme

    def _build_compensated_request(self, ask: Ask) -> Request | None:
        """Return the request that `ask` undoes, which the same run must have committed."""
        if not self.original:
            return None
        claim = self.original.session.latest(ask.compensates or "")
        opening = self.original.session.opening(claim) if claim and claim.state == "committed" else None
        if not claim or not opening or opening.ask.action != self.original.action.name:
            raise Refusal("validation_failed")
        undone = msgspec.structs.replace(
            opening.ask, action=ask.action, key=claim.operation, compensates=claim.operation
        )
        if ask != msgspec.structs.replace(undone, revision=None, release_digest=ask.release_digest):
            raise Refusal("validation_failed")
        return self.original.build_request(opening.ask, claim.generation, claim.key_scheme)


def has_terms(claim: Claim, terms: Mapping[str, str]) -> bool:
    return all(claim.subject[name] == terms[name] for name in SAME_OPERATION if name in terms)


def as_json(value: Any) -> Any:
    """A copy as JSON would carry it, or None if it cannot."""
    try:
        text = canonical(value)
        return jsontext.parse(text) if len(text) <= limits.PROPOSAL_BYTES else None
    except Invalid:
        return None
