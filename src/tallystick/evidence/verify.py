"""The verdict on one document, from public keys alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import call
from typing import Any, Self

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Finding, Invalid, Json
from tallystick.crypto.trust import Trust
from tallystick.evidence import chain, receipt, statement, verification
from tallystick.evidence.bundle import Opened, open_bundle, signed_bytes
from tallystick.evidence.conduct import Conduct
from tallystick.evidence.override import Override
from tallystick.evidence.receipt import ReceiptFacts
from tallystick.evidence.signed import get_signing_key_ids, has_self_attested_key
from tallystick.evidence.statement import StatementFacts
from tallystick.evidence.withheld import ON_THE_SIGNERS_WORD

_CATALOG = catalog.Catalog()
_UNSIGNED = Finding("unsigned", "has no signature, so nothing shows who wrote it or that it is unchanged")


@dataclass
class Verdict:
    kind: str | None
    """The document's type, if it has one."""
    findings: list[Finding]
    intact: bool | None = None
    """For a bundle: whether the record is what its signer made, however the agent behaved."""
    notes: list[Finding] = field(default_factory=list)
    asserted: list[str] = field(default_factory=list)
    withheld: int = 0
    """How many records were not shown whole. If any, the verdict covers only what is."""
    overrides: list[Override] = field(default_factory=list)
    """The verified operator overrides that the document shows."""
    self_attested: bool = False
    """Whether the verdict rests on a signature by a key that the agent holds."""
    hides_signers: bool = False
    """Whether the document is unsigned or hides whole records, so that not every signer is known."""

    proofs: Iterable[str] = field(default=(), repr=False, compare=False)
    """Put into words only if `proven` is read, which for a receipt takes as long as checking its schema."""

    @cached_property
    def proven(self) -> list[str]:
        return list(self.proofs)

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def qualifications(self) -> str:
        """The suffix of the verdict's first line, which is empty if nothing qualifies it."""
        override = "; an operator declared an attempt not committed" * bool(self.overrides)
        return override + "; it rests on the agent's own keys" * self.self_attested

    def require_independent(self) -> Self:
        """Add a finding unless every signer is known and is independent of the agent, and return this verdict."""
        if self.self_attested:
            message = "rests on a key that the trust file marks `self_attested`, and an independent signer is required"
            self.findings.append(Finding("not_independent", message))
        elif self.hides_signers:
            message = "is unsigned or hides whole records, so its signers are not shown to be independent"
            self.findings.append(Finding("not_independent", message))
        return self

    def __bool__(self) -> bool:
        """So that `if verify(...)` cannot pass a failure."""
        return self.ok

    def to_json(self) -> Json:
        return {
            "ok": self.ok,
            **({} if self.intact is None else {"intact": self.intact}),
            **({"withheld": self.withheld} if self.withheld else {}),
            **({"overrides": [override.to_json() for override in self.overrides]} if self.overrides else {}),
            "self_attested": self.self_attested,
            "kind": self.kind,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": [note.to_json() for note in self.notes],
            "proven": self.proven,
            "asserted": self.asserted,
        }


def unreadable(*findings: Finding) -> Verdict:
    """It may have been a bundle, so it is said not to be intact."""
    return Verdict(None, list(findings), intact=False)


def verify_document(document: Any, trust: Trust, now: int, *, allow_unsigned: bool = False) -> Verdict:
    """`allow_unsigned` waives a signature only where there is none."""
    try:
        kind = _CATALOG.identify(document)
    except Invalid as error:
        return unreadable(*error.findings)
    if found := kind.schema.findings(document):
        return Verdict(kind.name, found, intact=False if kind is catalog.BUNDLE else None)
    if kind is catalog.BUNDLE:
        return _verify_bundle(document, trust, now, allow_unsigned)
    verdict = _verify_record(kind, document, trust, now, allow_unsigned)
    verdict.self_attested = kind.signed and has_self_attested_key(get_signing_key_ids([document]), trust)
    return verdict


def _verify_record(kind: catalog.DocumentType, document: Json, trust: Trust, now: int, allow_unsigned: bool) -> Verdict:
    if kind is catalog.RECEIPT or kind is catalog.SERVICE_COMMIT:
        facts = receipt.examine(document, trust, now)
        found = receipt.check(facts, trust, now)
        return Verdict(
            kind.name, found, proofs=() if found else map(call, (_committed, _read), (facts, facts), (trust, trust))
        )
    if kind in catalog.STATEMENTS:
        stated = statement.examine(document, trust)
        if found := statement.check(stated, trust):
            return Verdict(kind.name, found)
        if stated.override:
            override = Override.from_facts(stated, stated.override)
            return Verdict(kind.name, [], proofs=[_describe_signed_override(override, trust)], overrides=[override])
        return Verdict(
            kind.name,
            [],
            proofs=[f"{stated.place} is '{document['decision']}', signed by {stated.signed.signer(trust)}"],
        )
    if kind is catalog.VERIFICATION and "attestation" in document:
        ruling = verification.examine(document, trust, now)
        if found := verification.check(ruling, trust):
            return Verdict(kind.name, found)
        said = f"{ruling.signed.signer(trust)} {document['verdict']} the outcome of run {document['run_id']}"
        return Verdict(kind.name, [], proofs=[said])
    found = list(chain.raw_output(document, "$")) if kind.name == "frame" else []
    found += [] if allow_unsigned else [_UNSIGNED]
    return Verdict(kind.name, found, asserted=["everything in it"], hides_signers=True)


def integrity(bundle: Json, trust: Trust, now: int, *, allow_unsigned: bool) -> tuple[list[Finding], Opened | None]:
    """Why a bundle that fits its schema is not intact: the chain, the signature and, for one of ours, the proofs."""
    found = list(chain.breaks(bundle))
    # `signed_at` is outside what is signed, so a key's time is held against `created_at`.
    at = instants.parse(bundle["created_at"]) if bundle.get("created_at") else now
    opened = None
    try:
        if "tallystick" in bundle.get("metadata", {}):
            opened = open_bundle(bundle, trust, at)
    except Invalid as error:
        found += error.findings
    try:
        if "signature" in bundle:
            found[:0] = signature_findings(bundle, trust, opened.signed_at if opened else at)
        elif not allow_unsigned:
            found.append(_UNSIGNED)
    except Invalid as error:
        found += error.findings
    return found, opened


def _verify_bundle(bundle: Json, trust: Trust, now: int, allow_unsigned: bool) -> Verdict:
    """First whether it is intact, and then conduct."""
    found, opened = integrity(bundle, trust, now, allow_unsigned=allow_unsigned)
    verdict = Verdict(catalog.BUNDLE.name, found, intact=not found, hides_signers="signature" not in bundle)
    if verdict.intact and "signature" in bundle:
        key = trust.keys[bundle["signature"]["kid"]]
        signer = f"{key.issuer or key.key_id} (key {key.public_key.fingerprint})"
        verdict.self_attested = key.self_attested
        verdict.proven.append(f"the bundle is as {signer} signed it")
    if verdict.intact and opened:
        _judge_run(verdict, opened, trust, now)
        return verdict
    if verdict.intact:
        verdict.asserted.append("that its decisions and events took place, and that none is left out")
    verdict.findings += chain.unauthorized(bundle)
    return verdict


def signature_findings(bundle: Json, trust: Trust, at: int) -> Iterator[Finding]:
    signature = bundle["signature"]
    if objection := trust.objection(signature["kid"], "bundle", at):
        yield Finding("key", f"the signing key {objection}", "$.signature.kid")
        return
    key = trust.keys[signature["kid"]].public_key
    if key.algorithm != signature["alg"] or not key.verifies_base64url(signed_bytes(bundle), signature["sig"]):
        yield Finding("signature", "the signature does not hold", "$.signature")


def _judge_run(verdict: Verdict, opened: Opened, trust: Trust, now: int) -> None:
    run_id, checkpoint, conduct = opened.run_id, opened.checkpoint, Conduct([opened], trust, now, is_one_bundle=True)
    verdict.findings += conduct.findings(run_id)
    verdict.notes += (*conduct.reservations(), *conduct.notes(run_id))
    verdict.withheld = conduct.withheld
    key_ids = [checkpoint.key_id, *get_signing_key_ids(each.record for each in conduct.records)]
    verdict.self_attested |= has_self_attested_key(key_ids, trust)
    verdict.hides_signers |= not conduct.is_judged

    count = len(opened.records) + len(opened.hidden) + len(opened.erasures) + 1
    verdict.proven.append(f"its {count} records are in the log {checkpoint.origin}, at size {checkpoint.size}")
    if opened.erasures:
        verdict.asserted.append("that the charter and the holds allowed each erasure: only an audit shows that")
    if not conduct.is_judged:
        verdict.asserted.append(
            "that the run fails no check but those that the signer admits: too little of it is left"
        )
        return
    run, effects = conduct.runs[run_id], conduct.effects
    if conduct.withheld:
        verdict.asserted.append(ON_THE_SIGNERS_WORD)
    for effect in run.effects:
        verdict.proven.append(_committed(effect.facts, trust))
        verdict.proven += sorted({_assented(said, effect.facts.effect_id, trust) for said in effect.statements})
        if effect.authority == "allowed" and all(said.is_approval for said in effect.statements):
            effect_id = effect.facts.effect_id
            verdict.asserted.append(f"that a policy allowed effect {effect_id}: the decision is logged, but not signed")
    verdict.proven += (_read(each.facts, trust) for each in effects.receipts_of(run_id) if each.verified)
    verdict.overrides = run.overrides
    verdict.proven += (_describe_signed_override(override, trust) for override in run.overrides)
    ended = f"stopped as {run.stop_reason}" if run.stop_reason else "had not ended"
    verdict.asserted.append(f"that run {run_id} did what its own events say, and {ended}")
    verdict.asserted += (f"that its acceptance, signed by {signer}, was never withdrawn" for signer in run.confirmed_by)
    verdict.asserted.append(
        "that no effect, readback, verification or later charter is left out: only the log shows that"
    )


def _assented(said: StatementFacts, effect_id: str, trust: Trust) -> str:
    what = "needed no approval" if said.automatic else "was approved" if said.is_approval else "was allowed by policy"
    return f"effect {effect_id} {what}, signed by {said.signed.signer(trust)}"


def _describe_signed_override(override: Override, trust: Trust) -> str:
    return f"{override.describe()}, signed by {override.signed.signer(trust)}"


def _committed(facts: ReceiptFacts, trust: Trust) -> str:
    when, signer = instants.to_text(facts.commit.at), facts.commit.signer(trust)
    return f"effect {facts.effect_id} ({facts.action}) was committed at {when}, signed by {signer}"


def _read(facts: ReceiptFacts, trust: Trust) -> str:
    saw = "differed from what was expected" if facts.differs else "was as expected"
    return f"the readback of effect {facts.effect_id} {saw}, signed by {(facts.readback or facts.commit).signer(trust)}"
