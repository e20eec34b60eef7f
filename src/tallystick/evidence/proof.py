"""A proof of what was done to one resource: a signed manifest, and the bundles that it lists.

It is intact when, in this order:

1. the manifest fits its schema, a trusted bundle key signed it, and a trusted log key signed its checkpoint;
2. the bundles are exactly those that it lists, and each is intact, of its run, and under that checkpoint;
3. each run concerns the resource, and no record shows another run that does;
4. its list of effects is what the receipts give;
5. each opening gives its pseudonym, and opens something that is there.

Nothing is said of the resource unless all five hold. It is ok when, besides, no run has a finding.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from tallystick.contract import catalog, instants
from tallystick.contract.fields import Digest, Id, Rule, Time, schema_of
from tallystick.contract.findings import Finding, Invalid, Json
from tallystick.contract.schema import Schema
from tallystick.contract.weaver import BundleSignature
from tallystick.crypto.canonical import canonical, digest
from tallystick.crypto.checkpoint import Checkpoint, open_checkpoint
from tallystick.crypto.encoding import from_base64, to_base64
from tallystick.crypto.pseudonyms import Opening
from tallystick.crypto.trust import Trust
from tallystick.evidence.account import Account, Unsearched
from tallystick.evidence.bundle import Hash, Opened, RunId
from tallystick.evidence.conduct import Conduct
from tallystick.evidence.effects import Target, targets
from tallystick.evidence.signed import get_signing_key_ids, has_self_attested_key
from tallystick.evidence.summary import Summary
from tallystick.evidence.verify import Verdict, integrity, signature_findings
from tallystick.evidence.withheld import subject_of

MANIFEST = "proof.json"

_FIELDS = {
    "proposal": ("proposal_digest",),
    "principal": ("approver_hash", "caller_principal_hash", "agent_principal_hash", "operator_hash"),
}


class Name(TypedDict):
    tenant_hash: Digest
    resource_hash: Digest


class ListedBundle(TypedDict):
    run_id: RunId
    digest: Digest


class ListedEffect(TypedDict):
    effect_id: RunId
    action: Id
    operation_id: Digest
    subject_digest: Digest


class Disclosure(TypedDict):
    pseudonym: Digest
    kind: Literal["tenant", "resource", "proposal", "principal"]
    tenant: NotRequired[str]
    value: Any
    salt: NotRequired[Hash]


class Manifest(TypedDict):
    proof_format: Annotated[int, Rule(enum=[1])]
    created_at: Time
    checkpoint: str
    names: Annotated[list[Name], Rule(minItems=1, uniqueItems=True)]
    unsearched: Annotated[list[Unsearched], Rule(uniqueItems=True)]
    bundles: Annotated[list[ListedBundle], Rule(minItems=1, uniqueItems=True)]
    effects: list[ListedEffect]
    openings: list[Disclosure]
    signature: BundleSignature


@cache
def manifest_schema() -> Schema:
    return Schema({"title": "proof"} | schema_of(Manifest))


def file_of(run_id: str) -> str:
    return f"proof-run-{run_id}.json"


def build_manifest(
    names: Collection[Target],
    unsearched: list[Unsearched],
    bundles: Mapping[str, Json],
    records: Iterable[Json],
    openings: Iterable[Opening],
    checkpoint: Checkpoint,
    now: int,
) -> Json:
    """Unsigned, from the signed bundles by run id and the records in them."""
    return {
        "proof_format": 1,
        "created_at": instants.to_text(now),
        "checkpoint": checkpoint.note,
        "names": [Name(tenant_hash=name.tenant, resource_hash=name.resource) for name in sorted(names)],
        "unsearched": unsearched,
        "bundles": [ListedBundle(run_id=run, digest=digest(canonical(bundle))) for run, bundle in bundles.items()],
        "effects": _effects(names, records),
        "openings": list({opening.pseudonym: _disclosure(opening) for opening in openings}.values()),
    }


def concerning(names: Collection[Target], records: Iterable[Json]) -> Iterator[Json]:
    """Of each receipt or statement on the resource, what was signed."""
    for record in records:
        signed = subject_of(record) or record
        if "event_name" not in record and (signed.get("tenant_hash"), signed.get("resource_hash")) in names:
            yield signed


@dataclass
class ProofVerdict(Verdict):
    account: Account | None = None
    """What the evidence says of the resource. None unless it is intact."""

    @property
    def has_reservations(self) -> bool:
        """The evidence may hold, and still show an effect that went wrong or is in doubt, or not show everything."""
        return self._is_partial or self.self_attested or not (self.account and self.account.is_settled)

    @property
    def heading(self) -> str:
        if not self.account:
            return "NOT verified"
        if not self.ok:
            return "intact, but what it records does not pass" + self.qualifications
        unconfirmed = "" if self.account.is_confirmed else ", and shows an effect that is not confirmed"
        status = "verified as far as it is shown" if self._is_partial else "verified"
        return status + unconfirmed + self.qualifications

    @property
    def _is_partial(self) -> bool:
        return bool(self.withheld or (self.account and self.account.unsearched))

    def to_json(self) -> Json:
        return super().to_json() | (self.account.to_json() if self.account else {"summary": []})


def not_intact(*findings: Finding) -> ProofVerdict:
    return ProofVerdict("proof", list(findings), intact=False)


def verify_proof(manifest: Any, bundles: Mapping[str, Any], trust: Trust, now: int) -> ProofVerdict:
    """`bundles` has each bundle that came with the manifest, by its file's name."""
    try:
        checkpoint = _signed(manifest, trust)
        opened = _listed(manifest, bundles, checkpoint, trust, now)
        conduct = Conduct(opened, trust, now)
        names = [Target(name["tenant_hash"], name["resource_hash"]) for name in manifest["names"]]
        unlinked = _relevant(names, opened, conduct)
        records = [each.record for each in conduct.records]
        if conduct.is_judged and manifest["effects"] != _effects(names, records):
            raise Invalid(Finding("manifest", "is not the list of effects that the receipts give", _at("effects")))
        openings = _opened(manifest["openings"], names, records)
    except Invalid as error:
        return not_intact(*error.findings)

    signers = {document["signature"]["kid"] for document in (manifest, *bundles.values())}
    account = Account(manifest, checkpoint, signers, names, openings, conduct, unlinked, trust, now)
    resource_records = (record for record in records if any(concerning(names, [record])))
    key_ids = [*signers, checkpoint.key_id, *get_signing_key_ids(resource_records)]
    run_ids = [each.run_id for each in opened]
    return ProofVerdict(
        "proof",
        [_of_run(run_id, finding) for run_id in run_ids for finding in conduct.findings(run_id)],
        intact=True,
        notes=[*conduct.reservations(), *(_of_run(run, note) for run in run_ids for note in conduct.notes(run))],
        asserted=list(account.asserted()),
        withheld=conduct.withheld,
        overrides=account.overrides,
        self_attested=has_self_attested_key(key_ids, trust),
        hides_signers=not conduct.is_judged,
        proofs=list(account.proven()),
        account=account,
    )


def _signed(manifest: Any, trust: Trust) -> Checkpoint:
    try:
        manifest_schema().require(manifest)
        at = instants.parse(manifest["created_at"])
        if found := list(signature_findings(manifest, trust, at)):
            raise Invalid(*found)
        return open_checkpoint(manifest["checkpoint"], trust, at)
    except Invalid as error:
        raise Invalid(*within(MANIFEST, error.findings)) from None


def _listed(manifest: Json, bundles: Mapping[str, Any], checkpoint: Checkpoint, trust: Trust, now: int) -> list[Opened]:
    listed = [file_of(each["run_id"]) for each in manifest["bundles"]]
    found = [
        Finding("manifest", "is not one of this proof's bundles", file) for file in sorted(bundles.keys() - listed)
    ]
    every = []
    for file, each in zip(listed, manifest["bundles"], strict=True):
        try:
            if file not in bundles:
                raise Invalid(Finding("manifest", "is missing, and the signed manifest lists it"))
            if digest(canonical(bundles[file])) != each["digest"]:
                raise Invalid(Finding("manifest", "is not the bundle that the signed manifest lists"))
            catalog.BUNDLE.schema.require(bundles[file])
            faults, opened = integrity(bundles[file], trust, now, allow_unsigned=False)
            if faults:
                raise Invalid(*faults)
            if not opened or opened.run_id != each["run_id"] or opened.checkpoint != checkpoint:
                raise Invalid(Finding("manifest", "is not that run's bundle under the manifest's checkpoint"))
            every.append(opened)
        except Invalid as error:
            found += within(file, error.findings)
    if found:
        raise Invalid(*found)
    # As for a bundle: whatever date its signer gives it, it was not signed before its records reached the log.
    if found := list(signature_findings(manifest, trust, max(opened.signed_at for opened in every))):
        raise Invalid(*within(MANIFEST, found))
    return every


def _relevant(names: list[Target], opened: list[Opened], conduct: Conduct) -> list[str]:
    """Returns the runs whose link to the resource is in what is withheld."""
    summaries: defaultdict[str, Summary] = defaultdict(Summary)
    no_keys = Trust()
    for each in conduct.records:
        if each.is_whole:
            summaries[each.run_id].add(each.type, each.record, no_keys, 0)
    naming = {run_id for run_id, summary in summaries.items() if not targets(summary).isdisjoint(names)}
    if absent := naming - {each.run_id for each in opened}:
        raise Invalid(Finding("manifest", f"leaves out run {min(absent)}, which names the resource", _at("bundles")))
    receipts = (facts for summary in summaries.values() for facts in summary.receipts)
    linked = naming | {facts.run_id for facts in receipts if (facts.tenant, facts.resource) in names}
    unlinked = [each for each in opened if each.run_id not in linked]
    for bundle in unlinked:
        if not bundle.hidden and all(each.is_whole for each in bundle.records):
            raise Invalid(Finding("manifest", "is of a run that does not name the resource", file_of(bundle.run_id)))
    return [each.run_id for each in unlinked]


def _effects(names: Collection[Target], records: Iterable[Json]) -> list[ListedEffect]:
    """Whether or not their signatures hold, so that the list does not depend on anyone's keys."""
    found = {
        (signed["effect_id"].lower(), digest(canonical(signed)), signed["action"], signed["operation_id"])
        for signed in concerning(names, records)
        if "effect_id" in signed
    }
    return [ListedEffect(effect_id=e, subject_digest=s, action=a, operation_id=o) for e, s, a, o in sorted(found)]


def _disclosure(opening: Opening) -> Json:
    optional = {"tenant": opening.tenant, "salt": opening.salt and to_base64(opening.salt)}
    stated = {"pseudonym": opening.pseudonym, "kind": opening.kind, "value": opening.value}
    return stated | {name: value for name, value in optional.items() if value is not None}


def _opened(disclosures: Sequence[Json], names: list[Target], records: list[Json]) -> dict[tuple[str, str], Opening]:
    """By kind and pseudonym."""
    signed = list(concerning(names, records))
    present = {kind: {each.get(name) for each in signed for name in fields} for kind, fields in _FIELDS.items()}
    present |= {"tenant": {name.tenant for name in names}, "resource": {name.resource for name in names}}
    openings = {}
    for position, each in enumerate(disclosures):
        salt, place = from_base64(each["salt"]) if "salt" in each else None, _at(f"openings[{position}]")
        opening = Opening(each["kind"], each["value"], each.get("tenant"), salt)
        if opening.pseudonym != each["pseudonym"]:
            raise Invalid(Finding("opening", "does not give its pseudonym, so the value is not the one logged", place))
        if each["pseudonym"] not in present[opening.kind]:
            raise Invalid(Finding("opening", "opens nothing that was signed about the resource", place))
        openings[opening.kind, opening.pseudonym] = opening

    # Or one order's name could stand over another order's effects.
    for kind in ("tenant", "resource"):
        texts = {pseudonym: opening.text for (of, pseudonym), opening in openings.items() if of == kind}
        if len(present[kind]) > 1 and (texts.keys() != present[kind] or len(set(texts.values())) > 1):
            raise Invalid(Finding("opening", f"are not shown to be of one {kind}", _at("names")))
    return openings


def within(file: str, findings: Iterable[Finding]) -> list[Finding]:
    return [Finding(f.check, f.message, file if f.place == "$" else f"{file} {f.place}", f.rule) for f in findings]


def _at(member: str) -> str:
    return f"{MANIFEST} $.{member}"


def _of_run(run_id: str, finding: Finding) -> Finding:
    place = f"run {run_id}" if finding.place == "run" else f"run {run_id}, {finding.place}"
    return Finding(finding.check, finding.message, place, finding.rule)
