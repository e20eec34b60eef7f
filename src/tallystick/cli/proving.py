"""`prove`, and a proof's verdict on the terminal."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tallystick.cli.options import PATH, home_option, json_option, open_log, withhold_option
from tallystick.cli.terminal import complain, emit_json, say, say_findings, say_grounds
from tallystick.contract.findings import NoMatch

if TYPE_CHECKING:
    from tallystick.evidence.proof import ProofVerdict


@click.command()
@click.argument("resource", metavar="RESOURCE", help="Its id, such as order-123, or its pseudonym.")
@click.option("--tenant", required=True, help="The tenant that it belongs to, by its id or its pseudonym.")
@click.option("--out", required=True, type=PATH, metavar="DIR", help="A new or empty folder.")
@click.option(
    "--disclose", is_flag=True, help="Open each effect's proposal and approver, and each override's operator."
)
@click.option(
    "--open",
    "also",
    multiple=True,
    metavar="WHAT",
    help="Open the proposal, approver, operator or caller; may be repeated.",
)
@click.option(
    "--openings",
    multiple=True,
    metavar="PATH",
    help="A service's state folder, or a database's file or URL; may be repeated.",
)
@withhold_option
@home_option
@json_option
def prove(
    resource: str,
    tenant: str,
    out: Path,
    disclose: bool,
    also: tuple[str, ...],
    openings: tuple[str, ...],
    withhold: bool,
    home: Path | None,
    as_json: bool,
) -> None:
    """Write the proof of what was done to a resource, for an auditor to verify offline."""
    from tallystick.folder import REPORT
    from tallystick.log.proving import USUAL

    wanted: list[Any] = [*(USUAL if disclose else ()), *(also or ())]
    with open_log(home) as log:
        try:
            proof = log.prove(resource, tenant=tenant, out=out, disclose=wanted, openings=openings, withhold=withhold)
        except NoMatch as error:
            complain(f"Nothing was written: {error}.")
            raise SystemExit(1) from None
    if proof.undisclosed:
        complain(
            f"Not disclosed, since no opening was found: {', '.join(proof.undisclosed)}. Name a served action's"
            " state folder, or an action's database, with --openings. What was erased cannot be disclosed."
        )
    if as_json:
        emit_json(proof.verdict.to_json() | {"folder": printable(str(out)), "undisclosed": proof.undisclosed})
        return
    say_answer(str(out), proof.verdict)
    say(f"Read it:   {out / REPORT}")
    say(f"Check it:  tallystick verify {shlex.quote(str(out))} --trust trust.json")
    say("Send the auditor that trust file, from `tallystick keys export`, by another way than the proof.")


def printable(path: str) -> str:
    return path.encode(errors="replace").decode()


def say_answer(where: str, verdict: "ProofVerdict") -> None:
    colour = "red" if not verdict.ok else "yellow" if verdict.has_reservations else "green"
    say(f"{'OK  ' if verdict.ok else 'FAIL'} {where}: the proof is {verdict.heading}", colour, bold=True)
    for sentence in verdict.account.summary if verdict.account else ():
        say(f"  {sentence}", bold=True)
    say_findings(verdict.findings)


def say_proof(where: str, verdict: "ProofVerdict") -> None:
    say_answer(where, verdict)
    if not (account := verdict.account):
        return
    say_findings((), verdict.notes)
    for effect in account.effects:
        say()
        say(f"  effect    {effect.effect_id}, for the tenant {account.tenant}")
        for fact in effect.facts:
            say(f"    {fact.label:12} {fact.value}  ({'; '.join(filter(None, (fact.standing, fact.detail)))})")
    say()
    for attempt in account.attempts:
        run = attempt.verdict
        say(f"  run       {run.run_id}: {run.stop_reason or run.status}; {attempt.did}")
    say_grounds(verdict.proven, verdict.asserted)
    for key in account.keys:
        say(f"  key       {key.fingerprint} of {key.owner}, for {', '.join(key.signed)}")
    say(f"  proof     {account.digest}")
