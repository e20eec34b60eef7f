"""What an intact proof says of its resource, in words. The terminal and the report both show this, and judge nothing.

A value is named only from an opening that gives the pseudonym in a document whose signature holds.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tallystick.contract import catalog, instants, limits
from tallystick.contract.findings import Json
from tallystick.contract.text import plural
from tallystick.crypto.canonical import canonical, digest
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.pseudonyms import Opening
from tallystick.crypto.trust import Trust
from tallystick.evidence import statement
from tallystick.evidence.bundle import signed_bytes
from tallystick.evidence.conduct import Conduct
from tallystick.evidence.effects import Checked, Effect, Target
from tallystick.evidence.override import Override
from tallystick.evidence.run import RunVerdict
from tallystick.evidence.signed import Signed
from tallystick.evidence.topology import WROTE_WITH_NO_EFFECT
from tallystick.evidence.withheld import ON_THE_SIGNERS_WORD, Proven, subject_of

Standing = Literal["proven", "self-signed", "asserted", "missing", "differs", "fails"]
Unsearched = Literal["erased", "other_secrets"]

_UNSEARCHED = {
    "erased": "there may be more, since the log has effects whose resource was erased",
    "other_secrets": "there may be more, since a pseudonym finds only the runs under one version of the secret",
}
_BARE = re.compile(r"[\w.@/+#=-]+")
_LONGEST_AMOUNT = 120
_NOT_ALLOWED = {
    "denied": "The policy denied it",
    "mismatched": "Its decision is for another action, tenant or resource",
    "missing": "No decision is in the log",
}


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str
    standing: Standing


@dataclass(frozen=True)
class Told:
    """One effect."""

    effect_id: str
    action: str
    run_id: str
    committed_at: str
    sentence: str
    confirmed: bool
    facts: list[Fact]


@dataclass(frozen=True)
class Attempt:
    """One run, as it bears on the resource."""

    verdict: RunVerdict
    did: str
    in_doubt: bool
    records: list[Proven]


@dataclass(frozen=True)
class Key:
    owner: str
    fingerprint: str
    signed: list[str]


class Account:
    def __init__(
        self,
        manifest: Json,
        checkpoint: Checkpoint,
        signers: Collection[str],
        names: list[Target],
        openings: Mapping[tuple[str, str], Opening],
        conduct: Conduct,
        unlinked: list[str],
        trust: Trust,
        now: int,
    ) -> None:
        self.checkpoint, self.trust, self.now = checkpoint, trust, now
        self.created_at: str = manifest["created_at"]
        self.digest = digest(signed_bytes(manifest))
        self.resource = self._name(openings, "resource", names[0].resource)
        self.tenant = self._name(openings, "tenant", names[0].tenant)
        self.withheld, self.is_judged = conduct.withheld, conduct.is_judged
        self.records, self._conduct = len(conduct.records), conduct
        self.unsearched: list[Unsearched] = manifest["unsearched"]
        self.names, self._openings, self._unlinked = names, openings, unlinked
        self.bundles, self._maker = len(manifest["bundles"]), manifest["signature"]["kid"]
        self._signed: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for key_id, what in (*((each, "this proof") for each in sorted(signers)), (checkpoint.key_id, "the log")):
            self._signed[key_id][what] = None

        self._by_run: defaultdict[str, list[Proven]] = defaultdict(list)
        self._by_id: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
        self._operations: defaultdict[str, set[bool]] = defaultdict(set)
        for each in conduct.records:
            self._index(each)
        runs = sorted(conduct.runs.values(), key=lambda run: (run.started_at, run.run_id))
        self._receipts = [checked for run in runs for checked in conduct.effects.receipts_of(run.run_id)]
        effects = {e.facts.effect_id: e for run in runs for e in run.effects if self._is_ours(e)}.values()
        verified_overrides = dict.fromkeys(override for run in runs for override in run.overrides)
        self.overrides = [each for each in verified_overrides if (each.tenant, each.resource) in names]
        for override in self.overrides:
            self._signed[override.signed.key_id]["operator overrides"] = None
        self._times = Counter((effect.facts.operation, effect.facts.action) for effect in effects)
        self.effects = [self._told(effect) for effect in sorted(effects, key=lambda effect: effect.facts.commit.at)]
        self.unverified = sorted({e["effect_id"] for e in manifest["effects"]} - {e.effect_id for e in self.effects})
        self.attempts = [self._attempt(run) for run in runs]

    @property
    def summary(self) -> list[str]:
        """The answer: a sentence for each effect, and one for whatever else the reader must know first."""
        if not self.is_judged:
            return [f"{self.resource}: records are hidden whole, so what happened cannot be told"]
        # Each would say "once", and the resource has had the action more than once all the same.
        operations = Counter(action for _, action in self._times)
        said = [
            f"{self.resource}: {action} was carried out as {count} separate operations"
            for action, count in sorted(operations.items())
            if count > 1
        ]
        said += (effect.sentence for effect in self.effects)
        said += (f"{self.resource}: {self._describe_override(override)}" for override in self.overrides)
        if self.unverified:
            said.append(f"{self.resource}: {plural(len(self.unverified), 'effect')} with no receipt that verifies")
        if doubts := sum(attempt.in_doubt for attempt in self.attempts):
            said.append(f"{self.resource}: {plural(doubts, 'run')} left in doubt whether an effect was carried out")
        said = said or [f"{self.resource}: no effect was committed in the {plural(self.bundles, 'run')} shown"]
        return said + [f"{self.resource}: {_UNSEARCHED[why]}" for why in self.unsearched]

    @property
    def is_settled(self) -> bool:
        """Whether `is_confirmed` holds and no attempt was resolved by an operator override."""
        return self.is_confirmed and not self.overrides

    @property
    def is_confirmed(self) -> bool:
        """Whether each effect was confirmed, and none is in doubt."""
        in_doubt = self.unverified or any(attempt.in_doubt for attempt in self.attempts)
        return self.is_judged and not in_doubt and all(effect.confirmed for effect in self.effects)

    @property
    def keys(self) -> list[Key]:
        """Those that the account rests on, for the reader to confirm with their owners."""
        keys = ((self.trust.keys[key_id], list(signed)) for key_id, signed in self._signed.items())
        return [Key(key.owner, key.public_key.fingerprint, signed) for key, signed in keys]

    def proven(self) -> Iterator[str]:
        log, maker = self.checkpoint, self.trust.keys[self._maker].owner
        yield f"the manifest and its {plural(self.bundles, 'bundle')} are as {maker} signed them"
        yield f"their {plural(self.records, 'record')} are in the log {log.origin}, at size {log.size:,}"
        if self._openings:
            yield f"each of the {plural(len(self._openings), 'value')} disclosed is the one behind its pseudonym"
        yield from self._facts("proven")
        for override in self.overrides:
            if not override.signed.is_self_attested(self.trust):
                yield f"override {override.override_id[:8]} is as {override.signed.signer(self.trust)} signed it"

    def asserted(self) -> Iterator[str]:
        yield from (f"that {said}" for said in (*self._facts("self-signed"), *self._facts("asserted")))
        for override in self.overrides:
            yield f"that the attempt in override {override.override_id[:8]} did not commit: only the operator says so"
        yield "that each run did what its own events say, at the times that they give"
        if self.withheld:
            yield ON_THE_SIGNERS_WORD
        for run_id in self._unlinked:
            yield f"that run {run_id} concerned this resource: what would show it is withheld"
        yield "that no run, record or effect is left out, which is also what 'once' rests on: only the log shows that"

    def to_json(self) -> Json:
        return {
            "summary": self.summary,
            "settled": self.is_settled,
            "unsearched": self.unsearched,
            "resource": self.resource,
            "tenant": self.tenant,
            "digest": self.digest,
            "effects": list(map(asdict, self.effects)),
            "overrides": [each.to_json() | {"operator": self._get_operator_name(each)} for each in self.overrides],
            "runs": [
                {name: getattr(each.verdict, name) for name in ("run_id", "status", "stop_reason")} | {"did": each.did}
                for each in self.attempts
            ],
            "keys": list(map(asdict, self.keys)),
        }

    def _index(self, each: Proven) -> None:
        self._by_run[each.run_id].append(each)
        told = subject_of(each.record) or each.record
        if "receipt_id" in told:
            self._by_id["subject", digest(canonical(told))].append(told)
        elif identity := told.get("decision_id") or told.get("interaction_id") or told.get("approval_id"):
            self._by_id[each.type, identity.lower()].append(told)
        if "resource_hash" in told and each.type != catalog.TOOL.name:  # A tool call bears the run's own operation.
            self._operations[told["operation_id"]].add((told["tenant_hash"], told["resource_hash"]) in self.names)

    def _get_operator_name(self, override: Override) -> str:
        return self._name(self._openings, "principal", override.operator or "")

    def _describe_override(self, override: Override) -> str:
        suffix = " (signed by the agent itself)" * override.signed.is_self_attested(self.trust)
        return override.describe(self._get_operator_name(override)) + suffix

    def _is_ours(self, effect: Effect) -> bool:
        return (effect.facts.tenant, effect.facts.resource) in self.names

    def _attempt(self, run: RunVerdict) -> Attempt:
        # An operation counts unless it is shown to be on another resource.
        in_doubt = any(self._operations.get(operation) != {False} for operation in run.unresolved.values())
        did = [
            f"{'committed' if e.facts.run_id == run.run_id else 'was handed the earlier'} {e.facts.action}"
            for e in sorted(filter(self._is_ours, run.effects), key=lambda effect: effect.facts.commit.at)
        ]
        if any(override.run_id == run.run_id for override in self.overrides):
            did.append("had an attempt declared not committed by an operator")
        did += ["left an effect in doubt"] * in_doubt
        wrote = self._wrote_with_no_effect(run)
        did += ["wrote through a tool that left no receipt"] * wrote
        return Attempt(run, ", ".join(did) or "committed nothing", in_doubt or wrote, self._by_run[run.run_id])

    def _wrote_with_no_effect(self, run: RunVerdict) -> bool:
        """A write counts unless its decisions are shown to be on other resources."""
        is_ours: defaultdict[str, set[bool]] = defaultdict(set)
        for record in (each.record for each in self._by_run[run.run_id] if each.type == catalog.DECISION.name):
            named = record.get("tenant_hash"), record.get("resource_hash")
            is_ours[f"span {record['parent_span_id']}"].add(None in named or named in self.names)
        return any(note.message == WROTE_WITH_NO_EFFECT and is_ours[note.place] != {False} for note in run.notes)

    def _told(self, effect: Effect) -> Told:
        facts = effect.facts
        subject, when = self._by_id["subject", facts.subject_digest][0], instants.to_text(facts.commit.at)
        proposal = self._openings.get(("proposal", subject["proposal_digest"]))
        times = max(self._times[facts.operation, facts.action], 1 + effect.duplicate)  # The first may be elsewhere.
        count = "once" if times == 1 else f"{times} TIMES"
        if times == 1 and any(override.operation == facts.operation for override in self.overrides):
            count = "after an operator's override"  # The overridden attempt may have committed too.
        asked, policy = self._asked(subject), self._policy(effect)
        approved, approvals = self._approvals(effect)
        what = _spelt(proposal.value) if proposal else "a proposal that is not disclosed"
        done = f"{facts.action} of {what}" + f"; the operation was committed {count}" * (times > 1)
        committed = self._signed_fact("Committed", done, facts.commit, "commits", but="fails" if times > 1 else None)
        read, confirmed, readbacks = self._readbacks(effect)
        every = [asked, policy, *approvals, committed, *readbacks]
        words = [
            facts.action + (f" of {_amount(proposal.value)}" if proposal else ""),
            *["NOT AUTHORISED"] * (effect.authority != "allowed"),
            *["perhaps NOT AUTHORISED"] * (effect.authority == "allowed" and policy.standing == "fails"),
            *(approved, f"committed {count}", read),
        ]
        is_own_word = facts.commit.is_self_attested(self.trust) or any(f.standing == "self-signed" for f in every)
        sentence = f"{self.resource}: {', '.join(words)}" + " (signed by the agent itself)" * is_own_word
        return Told(facts.effect_id, facts.action, facts.run_id, when, sentence, confirmed, every)

    def _asked(self, subject: Json) -> Fact:
        caller, agent = subject["caller_principal_hash"], subject["agent_principal_hash"]
        who, through = (self._name(self._openings, "principal", name) for name in (caller, agent))
        detail = f"through the agent {through}, on whose word the service signed this"
        return Fact("Asked by", "Nobody: the agent ran unattended" if caller == agent else who, detail, "asserted")

    def _policy(self, effect: Effect) -> Fact:
        decision_id = effect.facts.decision_id
        if effect.authority != "allowed":
            return Fact("Allowed by", _NOT_ALLOWED[effect.authority], f"it cites the decision {decision_id}", "fails")
        for record, signed in self._assenting(effect, catalog.SERVICE_DECISION.name, decision_id):
            return self._signed_fact("Allowed by", _policy_of(record), signed, "policy decisions")
        logged = [
            record
            for record in self._by_id[catalog.DECISION.name, decision_id]
            if record["action"] == effect.facts.action
        ]
        detail = "logged by the agent, and not signed"
        if not all("resource_hash" in record for record in logged):
            detail += "; which resource it was for is withheld"
        standing: Standing = "asserted"
        if self._conduct.admits(effect.facts.run_id, "unauthorized_effect"):
            standing, detail = "fails", f"{detail}; the signer says that an effect of this run was not authorised"
        return Fact("Allowed by", _policy_of(logged[0]) if logged else f"decision {decision_id}", detail, standing)

    def _approvals(self, effect: Effect) -> tuple[str, list[Fact]]:
        people: dict[str, None] = {}
        facts = []
        for record, signed in self._assenting(effect, catalog.APPROVAL.name, effect.facts.approval_id):
            if record["automatic"]:
                facts.append(self._signed_fact("Approved by", "No person was needed", signed, "automatic approvals"))
            else:
                who = self._name(self._openings, "principal", record["approver_hash"])
                people[who] = None
                facts.append(self._signed_fact("Approved by", who, signed, "approvals"))
        if facts:
            return f"approved by {' and '.join(people)}" if people else "needed no approval", facts
        events = (each.record for each in self._by_run[effect.facts.run_id] if each.type == catalog.HUMAN.name)
        if any(event["outcome"] == "approved" and not event["automatic"] for event in events):
            fact = Fact("Approved by", "A person, by the run's own events", "no signed approval is logged", "asserted")
        else:
            fact = Fact(
                "Approved by", "No signed approval is logged", f"it cites {effect.facts.approval_id}", "missing"
            )
        return "no signed approval", [fact]

    def _assenting(self, effect: Effect, kind: str, identity: str) -> Iterator[tuple[Json, Signed]]:
        """An assent that was signed after the commit did not authorise it."""
        latest = effect.facts.commit.at + limits.CLOCK_SKEW_SECONDS * instants.SECOND
        for record in self._by_id[kind, identity]:
            said = statement.examine(record, self.trust)
            if said in effect.statements and said.signed.at <= latest:
                yield record, said.signed

    def _readbacks(self, effect: Effect) -> tuple[str, bool, list[Fact]]:
        ours: dict[Signed, Checked] = {}
        for checked in sorted(self._receipts, key=lambda checked: (checked.facts.read_at, checked.mismatched)):
            if checked.verified and checked.facts.readback and checked.facts.effect_id == effect.facts.effect_id:
                ours[checked.facts.readback] = checked
        confirmers: dict[str, None] = {}
        facts: list[Fact] = []
        for signed, checked in ours.items():
            saw = "As expected" if checked.complete else "Not as expected" if checked.mismatched else "Not confirmed"
            label = "Read again" if facts else "Read back"
            facts.append(
                self._signed_fact(label, saw, signed, "readbacks", but=None if checked.complete else "differs")
            )
            if checked.complete:
                confirmers[self.trust.keys[signed.key_id].owner] = None
        if not facts:
            return "NOT read back", False, [Fact("Read back", "No readback that verifies", "", "missing")]
        if not confirmers:
            return f"NOT confirmed: read back {facts[-1].value.lower()}", False, facts
        by = f"confirmed by {' and '.join(confirmers)}"
        if any(checked.mismatched for checked in ours.values()):
            return f"{by}, but also read back NOT as expected", False, facts
        return by, True, facts

    def _signed_fact(self, label: str, value: str, signed: Signed, what: str, *, but: Standing | None = None) -> Fact:
        self._signed[signed.key_id][what] = None
        detail = f"signed by {self.trust.keys[signed.key_id].owner} at {instants.to_words(signed.at)}"
        standing: Standing = "self-signed" if signed.is_self_attested(self.trust) else "proven"
        return Fact(label, value, detail, but or standing)

    def _facts(self, standing: Standing) -> Iterator[str]:
        for effect in self.effects:
            if labels := dict.fromkeys(_QUESTIONS[fact.label] for fact in effect.facts if fact.standing == standing):
                *first, last = labels
                listed = f"{', '.join(first)} and {last}" if first else last
                said = f"for the {effect.action} {effect.effect_id[:8]}, {listed} {'are' if first else 'is'} as shown"
                yield said + ", though only the agent's own key signed" * (standing == "self-signed")

    @staticmethod
    def _name(openings: Mapping[tuple[str, str], Opening], kind: str, pseudonym: str) -> str:
        if not (opening := openings.get((kind, pseudonym))):
            return f"[undisclosed {pseudonym[7:15]}]"
        return _quoted(opening.value)


_QUESTIONS = {
    "Asked by": "who asked",
    "Allowed by": "the policy's decision",
    "Approved by": "the approval",
    "Committed": "the commit",
    "Read back": "the readback",
    "Read again": "the readback",
}


def _policy_of(decision: Json) -> str:
    return f"Policy {decision['policy_id']} {decision['policy_version']}, reason {decision['reason_code']}"


def _quoted(value: Any) -> str:
    """Unless it is one plain word, so that no value can pass for more of the sentence."""
    return value if isinstance(value, str) and _BARE.fullmatch(value) else canonical(value).decode()


def _spelt(proposal: Any) -> str:
    if not (isinstance(proposal, dict) and proposal):
        return canonical(proposal).decode()
    return ", ".join(f"{_quoted(name)} = {canonical(value).decode()}" for name, value in sorted(proposal.items()))


def _amount(proposal: Any) -> str:
    """A proposal that is one number is told as that number, and a long one is left to the effect's facts."""
    values = list(proposal.values()) if isinstance(proposal, dict) else [proposal]
    if len(values) == 1 and type(values[0]) in (int, float):
        return canonical(values[0]).decode()
    return f"({spelt})" if len(spelt := _spelt(proposal)) <= _LONGEST_AMOUNT else "a long proposal"
