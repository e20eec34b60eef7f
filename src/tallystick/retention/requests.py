"""Erases one person.

A run that is about them loses all that is confidential in it. Any other loses only the records that name them, as its
caller, approver, operator or reviewer. Claims stay, or a retry would pay again.
"""

from collections.abc import Collection
from functools import partial

from tallystick.contract import instants
from tallystick.contract.findings import TallystickError
from tallystick.contract.retention import Part
from tallystick.crypto.canonical import canonical
from tallystick.delivery.spool import Spool, spool_name
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import Order, kept_from_a_request
from tallystick.home import explained
from tallystick.log import ageing, holds
from tallystick.log.names import from_uuid
from tallystick.log.openings import KEY_HINT, Kept, Shelf
from tallystick.log.settings import BUNDLES
from tallystick.log.store import Run
from tallystick.retention.coverage import Coverage
from tallystick.retention.eraser import Eraser, Step
from tallystick.retention.people import Person
from tallystick.retention.retaining import update_clock_history

_PARTS: frozenset[Part] = frozenset(["confidential", "signed"])


def erase(eraser: Eraser, subject: str, tenant: str, request: str, lost_issuers: Collection[str]) -> None:
    log = eraser.log
    person = Person.of(log.secrets.all_pseudonyms, subject, tenant)
    update_clock_history(log, dry_run=eraser.report.dry_run)  # So that no step has to read every chunk's time.
    _empty_the_spools(eraser, person)
    with log.snapshot() as store:
        runs = [run.id for run in ageing.runs_naming(store, person.pseudonyms)]
        bundles = ageing.bundles_naming(store, [canonical(canonical(subject).decode())[1:-1].decode()])
    # Openings first, since it is through the log that a hold or a minimum is found to cover them.
    coverage = Coverage(log, person, runs)
    kept_operations: set[str] = set()
    with eraser.shelves() as shelves:
        for shelf in shelves:
            theirs = []
            with log.snapshot() as store:
                for kept in shelf.iter_all_rows():
                    if _is_subject_or_caller(kept, subject, tenant, person) or _list_roles(kept, subject, tenant):
                        theirs.append(kept)
                    elif not kept.opening and coverage.may_name_person(store, kept):
                        kept_operations.add(kept.terms["operation_id"])
                        eraser.report.keep(
                            _describe_opening(kept), f"no held key decrypts it in {shelf.name}; {KEY_HINT}"
                        )
            eraser.in_steps(theirs, partial(_erase_opening, shelf, subject, tenant, person, kept_operations))
        coverage.check_stores(shelves, kept_operations, lost_issuers, eraser.report)
    eraser.in_steps(runs, partial(_erase_run, person, request))
    eraser.in_steps(
        bundles, lambda step, pair: _carry_out(step, Run.stream(BUNDLES), [pair], request, {pair[1].fingerprint})
    )


def _erase_run(person: Person, request: str, step: Step, number: int) -> None:
    run, leaves = ageing.whole_run(step.store, number)
    is_about_them, naming_them = person.found_in(leaves)
    _carry_out(step, run, leaves, request, None if is_about_them else naming_them)


def _check_minimum(step: Step, leaves: Leaves) -> str | None:
    return kept_from_a_request(step.policy, step.clock_history.compute_age(leaves, step.now), step.now)


def _carry_out(step: Step, run: Run, leaves: Leaves, request: str, only: Collection[bytes] | None) -> None:
    newest = max(entry.received_ms for _, entry in leaves)
    until_ms = max(newest, step.now // instants.MILLISECOND)
    order = Order(run.run_id, "request", _PARTS, until_ms, request, None if only is None else frozenset(only))
    step.carry_out(run, leaves, [order], unless=_check_minimum(step, leaves))


def _is_subject_or_caller(kept: Kept, subject: str, tenant: str, person: Person) -> bool:
    """Without the opening's key, the claim's pseudonyms show it."""
    if ask := kept.opening.get("ask"):
        return ask["tenant"] == tenant and subject in (ask["subject"], ask["caller"])
    return kept.subject_hash in person.as_subject or kept.terms["caller_principal_hash"] in person.as_party


def _list_roles(kept: Kept, subject: str, tenant: str) -> list[str]:
    """Return the members of the opening that name the person and can be erased by themselves."""
    is_in_tenant = kept.opening and kept.opening["ask"]["tenant"] == tenant
    return [role for role in ("approver", "operator") if is_in_tenant and kept.opening.get(role) == subject]


def _describe_opening(kept: Kept) -> str:
    return f"the opening of {kept.terms['action']} in run {kept.terms['run_id']}"


def _erase_opening(
    shelf: Shelf, subject: str, tenant: str, person: Person, kept_operations: set[str], step: Step, kept: Kept
) -> None:
    theirs = {*person.tenant, *person.as_subject}
    why = next((f"the hold {h.id}" for h in holds.standing(step.store) if theirs.intersection(h.pseudonyms)), None)
    if found := step.store.run(from_uuid(kept.terms["run_id"])):
        run, leaves = ageing.whole_run(step.store, found.id)
        why = why or step.hold_on(run, leaves) or _check_minimum(step, leaves)
    if kept.is_in_doubt:
        why = why or "its effect is in doubt; run `tallystick reconcile`"
    if why:
        kept_operations.add(kept.terms["operation_id"])
        step.report.keep(_describe_opening(kept), why)
        return
    step.report.openings += 1
    if step.is_real and _is_subject_or_caller(kept, subject, tenant, person):
        shelf.delete(kept)
    elif step.is_real:
        shelf.replace(kept, kept.opening | dict.fromkeys(_list_roles(kept, subject, tenant)))


def _empty_the_spools(eraser: Eraser, person: Person) -> None:
    """What waits there would otherwise reach the log afterwards."""
    log, folder = eraser.log, eraser.log.home / "spool"
    for place in () if eraser.report.dry_run else (folder, folder / spool_name(log.pseudonyms)):
        try:
            Spool(place).empty(lambda records: log.append(*records))
        except TallystickError:
            continue  # If it names the person, it is reported below.
    for file in (each for each in folder.rglob("*") if each.is_file()):
        with explained(file):
            text = file.read_text(encoding="utf-8", errors="replace")
        if any(pseudonym in text for pseudonym in (*person.as_subject, *person.as_party)):
            eraser.report.keep(str(file), "it is in the spool, and has not reached the log")
