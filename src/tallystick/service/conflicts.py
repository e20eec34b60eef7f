"""The other operations that stop one from being sent: other spellings of its ids, and doubts on its resource."""

from dataclasses import dataclass

from tallystick.service.action import Action
from tallystick.service.checks import Refusal
from tallystick.service.claims import Claim, Session
from tallystick.service.identity import Identity


@dataclass
class Conflicts:
    action: Action
    session: Session
    operation: str
    identity: Identity

    def require_unambiguous(self) -> None:
        """Raise `Refusal` if another operation that is committed or in doubt may be meant by this one's ids."""
        similar = [claim for claim in self.session.list_with_folded_key(self.identity) if self._is_other(claim)]
        if any(claim.identity and claim.identity.exact_key == self.identity.exact_key for claim in similar):
            raise Refusal("idempotency_conflict", cause="claimed_under_another_secret")
        if self.action.exact_keys:
            return
        last = self.session.find_last_on_resource(self.identity, self.action.name)
        if similar or (last and not self._has_same_resource(last)):
            raise Refusal("idempotency_conflict", cause="ambiguous_id")

    def list_doubts(self) -> list[Claim]:
        """Return the claims of other operations on the resource that are being sent or in doubt, of any action."""
        return [
            claim
            for claim in self.session.list_doubts_on_resource(self.identity)
            if self._is_other(claim) and (not self.action.exact_keys or self._has_same_resource(claim))
        ]

    def _is_other(self, claim: Claim) -> bool:
        return claim.operation != self.operation

    def _has_same_resource(self, claim: Claim) -> bool:
        return claim.identity is not None and claim.identity.exact_resource == self.identity.exact_resource
