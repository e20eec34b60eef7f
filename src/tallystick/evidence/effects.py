"""What is known of effects, taken across runs: a retry holds the receipt for another run's effect."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tallystick.contract.findings import Finding
from tallystick.crypto.trust import Trust
from tallystick.evidence import receipt, statement
from tallystick.evidence.override import Override
from tallystick.evidence.receipt import ReceiptFacts
from tallystick.evidence.statement import StatementFacts
from tallystick.evidence.summary import Decision, Summary

Authority = Literal["allowed", "denied", "mismatched", "missing"]
_WORST_FIRST: tuple[Authority, ...] = ("denied", "mismatched", "missing", "allowed")


@dataclass(frozen=True, slots=True)
class Checked:
    """A receipt under today's trust."""

    facts: ReceiptFacts
    findings: list[Finding]
    authentic: bool
    """The service's signature holds, whatever else is wrong: the effect happened."""
    verified: bool
    """Checks 1 to 5 hold, so the readback can be believed, whatever it says."""

    @property
    def complete(self) -> bool:
        return not self.findings

    @property
    def mismatched(self) -> bool:
        return self.verified and (self.facts.differs or self.facts.status == "mismatched")


@dataclass(frozen=True, slots=True)
class Effect:
    """A distinct effect id under an authentic service signature."""

    facts: ReceiptFacts
    counted_in: str
    """The run that committed it or, if the log has nothing of that run, the first to read it back."""
    authority: Authority
    duplicate: bool
    mismatched: bool
    confirmed: bool
    """A complete receipt, from any run, is later than every readback that makes it `mismatched`."""
    disputed: bool
    """Its receipts contradict one another."""
    statements: list[StatementFacts]
    """The signed decision and approval that assent to exactly this."""
    receipts: list[ReceiptFacts]
    """Every authentic one, whichever run holds it."""


RESOURCE_ERASED = "an erased resource"
"""What a run mentions in place of the resource of one of its effects."""


class Target(NamedTuple):
    """A resource, by its pseudonyms. A plain pseudonym is the same for every tenant, so it takes both."""

    tenant: str
    resource: str

    @property
    def name(self) -> str:
        return f"{self.tenant} {self.resource}"


def targets(summary: Summary) -> set[Target]:
    """Every resource that a run's records name."""
    named: list[Decision | StatementFacts | ReceiptFacts] = [*summary.decisions, *summary.statements, *summary.receipts]
    return {Target(each.tenant, each.resource) for each in named if each.tenant} | set(map(Target._make, summary.aims))


def mentions(summary: Summary) -> set[str]:
    """The identifiers by which a run is looked for: its resources, and what another run's judgement can need."""
    if not (summary.aims or summary.decisions or summary.statements or summary.intents or summary.receipts):
        return set()  # As for most appends.
    found = {target.name for target in targets(summary)} | summary.folded_hashes
    if "resource" in summary.erased:
        found.add(RESOURCE_ERASED)
    for decision in summary.decisions:
        found.add(decision.decision_id)
    for said in summary.statements:
        found.add(said.override.operation if said.override else said.id)
    for intent in summary.intents:
        found.add(intent.operation)
    for facts in summary.receipts:
        found.update((facts.operation, facts.effect_id))
        if facts.run_id != facts.read_by:
            found.add(facts.run_id)
    return found


def needs(receipts: Iterable[ReceiptFacts]) -> set[str]:
    """The identifiers whose mentions bear on these receipts."""
    return {name for f in receipts for name in (f.operation, f.effect_id, f.decision_id, f.approval_id)}


@dataclass(frozen=True)
class History:
    """What the log knows of one operation."""

    is_committed: bool = False
    in_doubt_at: frozenset[str | None] = frozenset()
    """The issuers that were asked for it, and have not refused."""


@dataclass
class CompetingIntent:
    """An intent that is not refused, and has the folded key or the folded resource that was asked for."""

    index: int
    """Its leaf in the log."""
    intent_id: str
    operation_id: str
    has_same_key: bool
    state: Literal["open", "doubt", "committed"]


def history_of(operation: str, summaries: Iterable[Summary], trust: Trust, now: int) -> History:
    issuers: set[str | None] = set()
    is_committed = False
    for summary in summaries:
        refused = {intent.intent_id for intent in summary.intents if intent.refused_at}
        issuers.update(i.issuer for i in summary.intents if i.operation == operation and i.intent_id not in refused)
        receipts = (facts for facts in summary.receipts if facts.operation == operation)
        is_committed = is_committed or any(_checked(facts.under(trust), trust, now).authentic for facts in receipts)
        if is_committed and issuers:  # Any other service has stood back for this one.
            break
    return History(is_committed, frozenset(issuers))


def authority_of(decisions: Iterable[Decision], action: str, tenant: str, resource: str) -> Authority:
    """What the decisions under one id say of an effect. If they contradict, the denial stands.

    A tenant and resource that have been erased agree with any.
    """
    verdicts = {
        (d.allows, d.action == action and (not (d.tenant and tenant) or (d.tenant, d.resource) == (tenant, resource)))
        for d in decisions
    }
    if not verdicts:
        return "missing"
    if not all(allows for allows, _ in verdicts):
        return "denied"
    return "allowed" if (True, True) in verdicts else "mismatched"


class Effects:
    """Built from the runs to be judged, and those that they need."""

    def __init__(self, summaries: Mapping[str, Summary], trust: Trust, now: int) -> None:
        self._summaries = summaries
        self._decisions: defaultdict[str, list[Decision]] = defaultdict(list)
        self._by_run: defaultdict[str, list[Checked]] = defaultdict(list)
        self._statements: defaultdict[str, list[StatementFacts]] = defaultdict(list)
        self._faults: defaultdict[str, list[Finding]] = defaultdict(list)
        self._overrides_by_run: defaultdict[str, list[Override]] = defaultdict(list)
        self._overrides_by_operation: defaultdict[str, list[Override]] = defaultdict(list)
        self._recovered: set[tuple[str, str]] = set()
        self._mismatches = {name for summary in summaries.values() for name in summary.mismatches}
        by_effect: defaultdict[str, list[Checked]] = defaultdict(list)
        for run_id, summary in summaries.items():
            for decision in summary.decisions:
                self._decisions[decision.decision_id].append(decision)
            self._recovered.update((run_id, claim.effect_id) for claim in summary.claims if claim.phase == "recovered")
            for said in summary.statements:
                self._take(run_id, said.under(trust), trust)
            for facts in summary.receipts:
                checked = _checked(facts.under(trust), trust, now)
                self._by_run[run_id].append(checked)
                if checked.authentic:
                    by_effect[facts.effect_id].append(checked)
                    if facts.run_id != run_id:
                        self._by_run[facts.run_id].append(checked)

        for receipts in by_effect.values():
            receipts.sort(key=lambda c: (_commit_order(c.facts), not c.verified, c.facts.read_at, c.facts.read_by))
        self._effects: dict[str, Effect] = {}
        seen = set()
        for receipts in sorted(by_effect.values(), key=lambda receipts: _commit_order(receipts[0].facts)):
            facts = receipts[0].facts
            self._effects[facts.effect_id] = self._judge(receipts, (facts.operation, facts.action) in seen)
            seen.add((facts.operation, facts.action))

    def receipts_of(self, run_id: str) -> list[Checked]:
        """Those that the run holds, and authentic ones that others hold for what it committed."""
        return self._by_run.get(run_id, [])

    def faulty_statements(self, run_id: str) -> list[Finding]:
        return self._faults.get(run_id, [])

    def find_overrides(self, run_id: str, operations: Iterable[str]) -> list[Override]:
        """Return the verified overrides that are filed under `run_id` or concern one of `operations`, oldest first."""
        overrides = set(self._overrides_by_run.get(run_id, ()))
        overrides.update(*(self._overrides_by_operation.get(operation, ()) for operation in operations))
        return sorted(overrides, key=lambda override: (override.signed.at, repr(override)))

    def effect(self, effect_id: str) -> Effect | None:
        return self._effects.get(effect_id)

    def mismatches(self) -> set[str]:
        """For an erasure to note. Whatever the trust, since that can change afterwards."""
        return {
            f"authority {facts.effect_id}"
            for summary in self._summaries.values()
            for facts in summary.receipts
            if authority_of(self._decisions.get(facts.decision_id, ()), facts.action, facts.tenant, facts.resource)
            == "mismatched"
        }

    def _take(self, run_id: str, said: StatementFacts, trust: Trust) -> None:
        if faults := statement.check(said, trust):
            self._faults[run_id] += (Finding(f.check, f"{f.place}: {f.message}", said.place) for f in faults)
            return
        if said.override:
            override = Override.from_facts(said, said.override)
            self._overrides_by_run[run_id].append(override)
            self._overrides_by_operation[override.operation].append(override)
            return
        self._statements[said.id].append(said)
        if not said.is_approval:
            self._decisions[said.id].append(Decision(said.id, said.assents, said.action, said.tenant, said.resource))

    def _judge(self, receipts: list[Checked], duplicate: bool) -> Effect:
        facts = receipts[0].facts
        # A later retry may see a change that someone else made since. That is not this effect's failure.
        readers = {checked.facts.read_by for checked in receipts if checked.verified}
        witness = facts.run_id if facts.run_id in readers else facts.read_by
        mismatch_times = [
            checked.facts.read_at
            for checked in receipts
            if checked.mismatched
            and (checked.facts.read_by == witness or (checked.facts.read_by, facts.effect_id) in self._recovered)
        ]
        last_match = max((checked.facts.read_at for checked in receipts if checked.complete), default=None)
        subjects = {checked.facts.subject_digest: checked.facts for checked in receipts}.values()
        authorities = {
            authority_of(self._decisions.get(s.decision_id, ()), s.action, s.tenant, s.resource) for s in subjects
        }
        if f"authority {facts.effect_id}" in self._mismatches:
            authorities.add("mismatched")
        requests = [checked.facts.request_id for checked in receipts if checked.facts.readback]
        cited = [*self._statements.get(facts.decision_id, ()), *self._statements.get(facts.approval_id, ())]
        return Effect(
            facts=facts,
            counted_in=facts.run_id if facts.run_id in self._summaries else facts.read_by,
            authority=next(worst for worst in _WORST_FIRST if worst in authorities),
            duplicate=duplicate,
            mismatched=bool(mismatch_times),
            confirmed=last_match is not None and all(read_at < last_match for read_at in mismatch_times),
            disputed=len(subjects) > 1 or len(set(requests)) < len(requests),
            statements=[said for said in cited if said.assents and said.terms == facts.terms],
            receipts=[checked.facts for checked in receipts],
        )


def _checked(facts: ReceiptFacts, trust: Trust, now: int) -> Checked:
    findings = receipt.check(facts, trust, now)
    authentic = not any(finding.place.startswith(receipt.COMMIT) for finding in findings)
    verified = facts.readback is not None and all(finding.check == "postcondition" for finding in findings)
    return Checked(facts, findings, authentic, verified)


def _commit_order(facts: ReceiptFacts) -> tuple[int, str, str]:
    return facts.commit.at, facts.effect_id, facts.subject_digest
