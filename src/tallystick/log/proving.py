"""Gathers the proof of one resource, from one snapshot of the log and from the services' stores of openings."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args
from uuid import UUID

from tallystick import folder
from tallystick.contract.findings import Json, NoMatch, TallystickError
from tallystick.crypto.keys import Signer
from tallystick.crypto.pseudonyms import Opening, Pseudonyms
from tallystick.crypto.trust import Trust
from tallystick.evidence import statement
from tallystick.evidence.bundle import records_in, sign_bundle
from tallystick.evidence.effects import Target
from tallystick.evidence.proof import ProofVerdict, build_manifest, concerning, file_of, verify_proof
from tallystick.files import PathLike
from tallystick.home import Home
from tallystick.log import query
from tallystick.log.openings import find_openings, places_of
from tallystick.log.resources import runs_touching
from tallystick.log.store import snapshot
from tallystick.log.writer import Writer

Disclosable = Literal["proposal", "approver", "operator", "caller"]

USUAL: tuple[Disclosable, ...] = ("proposal", "approver", "operator")


@dataclass(frozen=True)
class Proof:
    path: Path
    verdict: ProofVerdict
    """Under the log's own trust."""
    undisclosed: list[Disclosable]
    """What was to be disclosed, and is in none of the stores that were looked in."""


def prove(
    home: Home,
    writer: Writer,
    resource: str,
    tenant: str,
    out: PathLike,
    disclose: bool | Iterable[Disclosable],
    places: Iterable[PathLike],
    withhold: bool,
    signer: Signer | None,
) -> Proof:
    wanted = set(USUAL if disclose is True else [disclose] if isinstance(disclose, str) else disclose or ())
    named = places_of(places)
    if not wanted <= set(get_args(Disclosable)):
        raise TallystickError(f"what can be disclosed is: {', '.join(get_args(Disclosable))}")
    if named and not wanted:
        raise TallystickError("openings are read only to disclose something, and nothing is to be disclosed")
    if not all(isinstance(each, str | int | UUID) for each in (resource, tenant)):
        raise TallystickError("a resource or a tenant is named by its text; a tuple by its JSON, as strings")
    folder.require_vacant(Path(out))

    with snapshot(home) as store:
        checkpoint, own_key, now = writer.fix_moment(store)
        names, signer = home.secrets.pseudonyms, signer or own_key
        touching, trust = runs_touching(store, names, str(resource), str(tenant)), store.settings().trust
        if not touching.runs:
            erased = ", though some runs' resources have been erased" * ("erased" in touching.unsearched)
            raise NoMatch(f"no run in the log names that resource for that tenant{erased}")
        bundles = {
            run_id: sign_bundle(query.bundle(store, run, checkpoint, now, bool(withhold)), signer)
            for run_id, (run, _) in touching.runs.items()
        }
    records = [record for bundle in bundles.values() for record in records_in(bundle)]
    openings = [opening for each in touching.names.values() for opening in each]
    undisclosed: set[Disclosable] = set()
    if wanted:
        signed = list(concerning(touching.names, records))
        stored = find_openings(home, named, {each["operation_id"] for each in signed})
        kept = _kept(stored, names, touching.names)
        for what, pseudonym in _to_open(signed, wanted, trust):
            if pseudonym in kept:
                openings.append(kept[pseudonym])
            else:
                undisclosed.add(what)

    manifest = sign_bundle(
        build_manifest(touching.names, touching.unsearched, bundles, records, openings, checkpoint, now), signer
    )
    by_file = {file_of(run_id): bundle for run_id, bundle in bundles.items()}
    verdict = verify_proof(manifest, by_file, trust, now)
    if not verdict.intact:
        raise TallystickError(f"the proof would not verify under the log's own trust: {verdict.findings[0]}")
    folder.write_proof(Path(out), manifest, by_file, verdict)
    return Proof(Path(out), verdict, sorted(undisclosed))


def _to_open(signed: list[Json], wanted: Collection[str], trust: Trust) -> Iterator[tuple[Disclosable, str]]:
    """Only what belongs to an effect or an override. An attempt that was refused keeps its values to itself."""
    commits = [each for each in signed if "effect_id" in each]
    cited = {(commit["approval_id"].lower(), commit["proposal_digest"]) for commit in commits}
    for commit in commits:
        if "proposal" in wanted:
            yield "proposal", commit["proposal_digest"]
        if "caller" in wanted:
            yield from (("caller", commit[name]) for name in ("caller_principal_hash", "agent_principal_hash"))
    for each in signed:
        is_a_persons_yes = each.get("decision") == "approved" and not each["automatic"]
        if (
            "approver" in wanted
            and is_a_persons_yes
            and (each["approval_id"].lower(), each["proposal_digest"]) in cited
        ):
            yield "approver", each["approver_hash"]
        # A forged override could name any principal's pseudonym, and so have it disclosed.
        if (
            "operator" in wanted
            and "override_id" in each
            and not statement.check(statement.examine(each, trust), trust)
        ):
            yield "operator", each["operator_hash"]


def _kept(stored: Iterable[Json], latest: Pseudonyms, targets: Collection[Target]) -> dict[str, Opening]:
    """By pseudonym, so that a value is only ever disclosed for the pseudonym that it gives."""
    found: list[Opening] = []
    for kept in stored:
        ask = kept["ask"]
        names = latest.at(ask.get("secret_version", 1))
        target = names.of("tenant", ask["tenant"]), names.of("resource", ask["resource"], tenant=ask["tenant"])
        if target not in targets:  # Anyone can log a receipt that cites another resource's operation.
            continue
        people = filter(None, (ask["caller"], kept.get("approver"), kept.get("operator")))
        found += (names.opening("principal", person, tenant=ask["tenant"]) for person in people)
        found.append(names.opening("principal", ask["agent"]))
        found.append(names.opening("proposal", ask["proposal"], tenant=ask["tenant"]))
    return {opening.pseudonym: opening for opening in found}
