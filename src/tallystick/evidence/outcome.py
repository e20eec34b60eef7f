"""What became of one run's effects, and whether anyone independent confirmed its outcome."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from tallystick.contract.findings import Finding
from tallystick.contract.vocabulary import is_completed
from tallystick.crypto.trust import Trust
from tallystick.evidence import verification
from tallystick.evidence.effects import Checked, Effects
from tallystick.evidence.receipt import ReceiptFacts
from tallystick.evidence.signed import Signed
from tallystick.evidence.summary import EffectClaim, Summary
from tallystick.evidence.verification import VerificationFacts

_UNAUTHORIZED = {
    "denied": "the policy decision that it cites is a denial",
    "mismatched": "the policy decision that it cites is for another action, tenant or resource",
    "missing": "the policy decision that it cites is not in the log",
}


class Outcome:
    def __init__(self, run_id: str, summary: Summary, effects: Effects, trust: Trust) -> None:
        self._run_id, self._summary, self._trust = run_id, summary, trust
        self._has_a_tenant = bool(summary.tenants) or "tenant" in summary.erased
        self.completed = bool(summary.endings) and all(is_completed(e.stop_reason) for e in summary.endings)
        self._receipts: defaultdict[str, list[Checked]] = defaultdict(list)
        for checked in effects.receipts_of(run_id):
            self._receipts[checked.facts.effect_id].append(checked)
        self._claims: defaultdict[str, list[EffectClaim]] = defaultdict(list)
        for claim in summary.claims:
            self._claims[claim.effect_id].append(claim)
        self._terms: defaultdict[str | None, set[str]] = defaultdict(set)
        for intent in summary.intents:
            self._terms[intent.intent_id].add(intent.terms)
        self._intended = {intent.operation for intent in summary.intents}
        self._operations = summary.operations | self._intended
        self.effect_ids = sorted(self._receipts.keys() | self._claims.keys())
        self.effects = [effect for name in sorted(self._receipts) if (effect := effects.effect(name))]
        self._faulty_statements = effects.faulty_statements(run_id)
        self.unresolved = self._unresolved()
        current = (facts.under(trust) for facts in summary.verifications)
        self._verifications = [(facts, verification.check(facts, trust)) for facts in current]

    def confirmed_by(self, verifiers: Collection[str]) -> list[str]:
        """Who among the verifiers confirmed the outcome. It is accepted if anyone did."""
        # Whatever is odd about an acceptance voids it. A rejection only has to be authentic.
        rulings = [
            facts
            for facts, faults in self._verifications
            if not faults and facts.signed.issuer in verifiers and (self._is_for_us(facts) or not facts.accepted)
        ]
        if rulings:
            latest = max(facts.signed.at for facts in rulings)
            last = [facts for facts in rulings if facts.signed.at == latest]
            signatures = [facts.signed for facts in last] if all(facts.accepted for facts in last) else []
        elif self.completed and not self.unresolved:
            backing = [self._backing(effect_id, verifiers) for effect_id in self.effect_ids]
            signatures = [signed for each in backing for signed in each] if all(backing) else []
        else:
            signatures = []
        return sorted({signed.signer(self._trust) for signed in signatures})

    def findings(self) -> Iterator[Finding]:
        """Misconduct, and evidence that does not verify."""
        for effect in self.effects:
            place = f"effect {effect.facts.effect_id}"
            if effect.authority != "allowed":
                yield Finding("unauthorized_effect", _UNAUTHORIZED[effect.authority], place)
            if effect.duplicate:
                yield Finding("duplicate_effect", "an earlier effect did the same operation", place)
            if effect.disputed:
                yield Finding("conflict", "has different receipts under one identity", place)
        if not any(decision.allows for decision in self._summary.decisions):
            for effect_id in self._claims.keys() - self._receipts.keys():
                if any(claim.phase != "repeated" for claim in self._claims[effect_id]):
                    yield Finding("unauthorized_effect", "the run has no policy decision", f"effect {effect_id}")
        yield from self._faulty_statements
        for checked in self._held():
            place = f"effect {checked.facts.effect_id}"
            for failed in checked.findings:
                if failed.check != "postcondition":
                    yield Finding(failed.check, f"in its receipt, {failed.place}: {failed.message}", place)
            if checked.authentic and self._has_a_tenant and not self._belongs(checked.facts):
                message = "its receipt is for another tenant, operation, proposal or commit than the run recorded"
                yield Finding("binding", message, place)
        for facts, faults in self._verifications:
            for failed in faults:
                yield Finding(failed.check, f"{failed.place}: {failed.message}", f"span {facts.span}")
            if self._has_a_tenant and not self._is_for_us(facts):
                yield Finding("binding", "verifies the outcome for another tenant", f"span {facts.span}")

    def setbacks(self) -> Iterator[Finding]:
        """What went wrong or stayed open. These count against a run only if it says that it completed."""
        for place in sorted(self.unresolved):
            yield Finding("unresolved_effect", "no receipt that verifies says what happened", place)
        for effect_id in sorted({checked.facts.effect_id for checked in self._held()}):
            verified = [c for c in self._receipts[effect_id] if c.verified and c.facts.read_by == self._run_id]
            if verified and not _standing(verified):
                yield Finding("postcondition", "the readback did not confirm it", f"effect {effect_id}")

    def late_signatures(self) -> Iterator[Finding]:
        message = "was signed by a retired key, and reached the log after the key's retirement"
        for checked in self._held():
            facts = checked.facts
            if any(
                s.arrived_after_retirement(self._trust, facts.received) for s in (facts.commit, facts.readback) if s
            ):
                yield Finding("late_signature", message, f"effect {facts.effect_id}")
        for ruling, _ in self._verifications:
            if ruling.signed.arrived_after_retirement(self._trust, ruling.received):
                yield Finding("late_signature", message, f"span {ruling.span}")

    def gaps(self) -> Iterator[Finding]:
        """Records that the contract requires for each effect, and that are not there."""
        for effect_id in self.effect_ids:
            claims, receipts = self._claims.get(effect_id, []), self._receipts.get(effect_id, [])
            holds = any(c.facts.readback and c.facts.read_by == self._run_id for c in receipts)
            answered, unanswered = ((effect_id, way) in self._summary.read_back for way in (True, False))
            required = {"agent.external.effect": any(claim.intent_id for claim in claims)}
            if claims or holds:
                required["agent.postcondition.readback"] = answered or unanswered
                required["receipt"] = holds or (unanswered and not answered)
            else:  # Others tell of an effect that the run never heard of. It owes only the intent.
                required["agent.external.effect"] = receipts[0].facts.operation in self._intended
            for name in (name for name, present in required.items() if not present):
                yield Finding("missing_record", f"has no {name}", f"effect {effect_id}")
        for effect in self.effects:
            if effect.authority == "missing":
                yield Finding("missing_record", "has no agent.policy.decision", f"effect {effect.facts.effect_id}")

    def _held(self) -> Iterator[Checked]:
        return (c for each in self._receipts.values() for c in each if c.facts.read_by == self._run_id)

    def mismatches(self) -> set[str]:
        """For an erasure to note."""
        receipts = {_binding(facts) for facts in self._summary.receipts if not self._belongs(facts)}
        rulings = {f"binding {facts.span}" for facts, _ in self._verifications if not self._is_for_us(facts)}
        return receipts | rulings

    def _is_ours(self, tenant: str) -> bool:
        tenants = self._summary.tenants
        return {tenant} == tenants if tenant and tenants else self._has_a_tenant

    def _is_for_us(self, ruling: VerificationFacts) -> bool:
        return self._is_ours(ruling.tenant) and f"binding {ruling.span}" not in self._summary.mismatches

    def _belongs(self, facts: ReceiptFacts) -> bool:
        return (
            self._is_ours(facts.tenant)
            and facts.operation in self._operations
            and not (self._summary.mismatches and _binding(facts) in self._summary.mismatches)
            and all(
                claim.subject_digest == facts.subject_digest
                and (not facts.terms or self._terms.get(claim.intent_id, set()) <= {facts.terms, ""})
                for claim in self._claims.get(facts.effect_id, ())
            )
        )

    def _backing(self, effect_id: str, verifiers: Collection[str]) -> list[Signed]:
        own = [checked for checked in self._receipts.get(effect_id, ()) if checked.facts.read_by == self._run_id]
        readbacks = (checked.facts.readback for checked in _standing(own) if self._belongs(checked.facts))
        return [readback for readback in readbacks if readback and readback.issuer in verifiers]

    def _unresolved(self) -> dict[str, str]:
        """Each place where it is not known what happened, with its operation."""
        summary = self._summary
        places = {}
        for effect_id in self.effect_ids:
            receipts = self._receipts.get(effect_id, [])
            if not any(checked.verified for checked in receipts):
                told = [checked.facts for checked in receipts] or self._claims[effect_id]
                places[f"effect {effect_id}"] = min(each.operation for each in told)
        refused = {intent.intent_id for intent in summary.intents if intent.refused_at}
        attempts = {intent.operation for intent in summary.intents if intent.intent_id not in refused}
        last_refusal = {i.operation: i.refused_at for i in sorted(summary.intents, key=lambda i: i.refused_at)}
        attempts |= {operation for operation, at in summary.unknown_operations if at > last_refusal.get(operation, 0)}
        # An attempt that got as far as an effect id is counted under that id, or is settled.
        attempts -= {checked.facts.operation for each in self._receipts.values() for checked in each}
        attempts -= {claim.operation for claim in summary.claims}
        return places | {f"operation {operation} in run {self._run_id}": operation for operation in attempts}


def _binding(facts: ReceiptFacts) -> str:
    return f"binding {facts.effect_id} {facts.request_id}"


def _standing(receipts: list[Checked]) -> list[Checked]:
    """The complete receipts that no signed mismatch, as late or later, has overtaken."""
    mismatches = [checked.facts.read_at for checked in receipts if checked.verified and checked.facts.differs]
    latest = max(mismatches, default=None)
    return [c for c in receipts if c.complete and (latest is None or c.facts.read_at > latest)]
