"""What an auditor runs: `verify` and `audit`."""

import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from tallystick.cli.options import PATH, home_option, json_option, open_log, workers_option
from tallystick.cli.proving import printable, say_proof
from tallystick.cli.terminal import complain, emit_json, progress_bar, say, say_findings, say_grounds
from tallystick.contract.findings import Damaged, Finding, Json, TallystickError
from tallystick.contract.text import plural

if TYPE_CHECKING:
    from tallystick.crypto.trust import Trust
    from tallystick.evidence.verify import Verdict

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz")

trust_option = click.option("--trust", type=PATH, metavar="FILE", help="The public keys that you trust.")


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", help="Files, folders, or - for standard input.")
@trust_option
@click.option("--allow-unsigned", is_flag=True, help="Pass a document that has no signature.")
@click.option("--require-independent", is_flag=True, help="Fail whatever rests on the agent's own keys.")
@click.option("--report", "page", type=PATH, metavar="FILE", help="Write a proof's report, as your keys judge it.")
@home_option
@json_option
def verify(
    paths: tuple[str, ...],
    trust: Path | None,
    allow_unsigned: bool,
    require_independent: bool,
    page: Path | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Verify proofs, bundles and receipts offline, with public keys alone."""
    from tallystick import files
    from tallystick.evidence.proof import ProofVerdict
    from tallystick.evidence.verify import unreadable
    from tallystick.folder import verify_folder, write_report

    listed = {path: _contents(path, trust) for path in paths}
    proofs = [folder for found in listed.values() for folder in found.proofs]
    names = [name for found in listed.values() for name in found.files]
    if page and len(proofs) != 1:
        raise TallystickError(f"--report is for one proof's folder, and there are {len(proofs)}")
    files.require_readable(name for name in names if name != "-")
    keys = _trust(trust, home)
    passed = failed = 0

    def report(name: str, line: int, verdict: "Verdict") -> None:
        nonlocal passed, failed
        passed, failed = passed + verdict.ok, failed + (not verdict.ok)
        if as_json:
            emit_json(verdict.to_json() | {"file": printable(name), "line": line})
        elif isinstance(verdict, ProofVerdict):
            say_proof(name, verdict)
        else:
            say_verdict(f"{name}:{line}", verdict)

    for folder in (path for path, found in listed.items() if not (found.proofs or found.files)):
        report(folder, 1, unreadable(Finding("empty", "holds no JSON file, so nothing was verified")))
    for name in (name for found in listed.values() for name in found.beside):
        complain(f"{name} is no part of the proof, and was not read.")
    for folder in proofs:
        report(folder, 1, proof := verify_folder(folder, keys, require_independent=require_independent))
        if page:
            write_report(page, proof)
    # On a terminal the verdicts themselves show the progress.
    with progress_bar("Verifying", lambda: None, quiet=sys.stdout.isatty()) as progress:
        for name in names:
            source = sys.stdin.buffer if name == "-" else name
            for line, verdict in files.verify_file(
                source, keys, allow_unsigned=allow_unsigned, require_independent=require_independent, progress=progress
            ):
                report(name, line, verdict)
    if not as_json and passed + failed > 1:
        say(f"{passed:,} passed, {failed:,} failed.", bold=True)
    raise SystemExit(1 if failed else 0)


class _Contents(NamedTuple):
    proofs: list[str]
    files: list[str]
    beside: list[str]
    """JSON that was added to a proof's folder. It neither helps nor harms the proof."""


def _contents(path: str, trust: Path | None) -> _Contents:
    """Nothing is passed over unsaid: what cannot be listed or read stops the command."""
    from tallystick.evidence.proof import MANIFEST
    from tallystick.folder import is_evidence

    def stop(error: OSError) -> None:
        raise error

    given = Path(path)
    if not given.is_dir():
        is_manifest = given.name == MANIFEST and given.exists()
        return _Contents([str(given.parent)], [], []) if is_manifest else _Contents([], [path], [])
    found = sorted(Path(parent, name) for parent, _, names in os.walk(given, onerror=stop) for name in names)
    proofs = {file.parent for file in found if is_evidence(file.name)}
    contents, spared = _Contents(sorted(map(str, proofs)), [], []), trust.resolve() if trust else None
    for file in found:
        is_left_by_macos = bool(proofs) and file.name.startswith("._")
        is_other_json = file.suffix.lower() in _SUFFIXES and not (is_evidence(file.name) or is_left_by_macos)
        if is_other_json and file.resolve() != spared:
            (contents.files if proofs.isdisjoint(file.parents) else contents.beside).append(str(file))
    return contents


def _trust(file: Path | None, home: Path | None) -> "Trust":
    """Only keys that the user has named or keeps. One that lies beside the documents is never used unasked."""
    from tallystick import files
    from tallystick.crypto.trust import Trust
    from tallystick.home import Home

    if named := files.read_trust(file) if file else files.trust_in_environment():
        return named
    if home or Home().exists():
        log = open_log(home)
        complain(f"No --trust was given, so the keys are those of the log in {log.home}.")
        return log.trust
    complain("No --trust was given, so no key is trusted.")
    return Trust()


def say_verdict(where: str, verdict: "Verdict") -> None:
    what = {"effect_receipt": "receipt", "trace_bundle": "bundle"}.get(verdict.kind or "", verdict.kind or "document")
    if verdict.ok and verdict.withheld:
        said = "is verified as far as it is shown"
    elif verdict.ok:
        said = "has a valid form, and is not signed" if not verdict.proven else "is verified"
    elif verdict.intact:
        said = "is intact, but what it records does not pass"
    else:
        said = "is NOT verified"
    say(
        f"{'OK  ' if verdict.ok else 'FAIL'} {where}: the {what} {said}{verdict.qualifications}",
        "red" if not verdict.ok else "yellow" if verdict.withheld or verdict.qualifications else "green",
        bold=True,
    )
    say_findings(verdict.findings, verdict.notes)
    say_grounds(verdict.proven, verdict.asserted)


@click.command()
@click.option("--since", type=PATH, metavar="FILE", help="A checkpoint that you kept earlier.")
@trust_option
@click.option("--min-retention", metavar="PERIOD", help='Fail any erasure of what was younger, such as "6 months".')
@workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Run it on this Dask cluster, whose workers reach the log.")
@home_option
@json_option
def audit(
    since: Path | None,
    trust: Path | None,
    min_retention: str | None,
    workers: int | None,
    scheduler: str | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Check every record, summary and index of the log against its checkpoints."""
    from tallystick.log import last_audit
    from tallystick.log.cluster import dask_executor

    log = open_log(home)

    def total() -> int | None:
        with suppress(Damaged):  # The audit reports it.
            return log.size
        return None

    if scheduler and workers:
        raise TallystickError("--workers is for local processes; a Dask cluster has its own")
    with dask_executor(scheduler) if scheduler else nullcontext() as executor, progress_bar("Auditing", total) as bar:
        report = log.audit(
            since=since, trust=trust, min_retention=min_retention, workers=workers, executor=executor, progress=bar
        )
    last_audit.keep(log.home, report)
    if as_json:
        emit_json(report.to_json())
    elif not report.ok:
        say("FAIL the log is not what its checkpoints and its charter say", "red", bold=True)
        say_findings(report.findings)
    else:
        say(
            f"OK   the log is whole: {plural(report.size, 'record')}, {plural(report.runs, 'run')}",
            "green",
            bold=True,
        )
        for name, anchor in report.anchors.items():
            whose = "your checkpoint" if name == "since" else f"the {name}'s checkpoint"
            say(f"  anchor    {whose} of {anchor.origin}, at size {anchor.size:,}")
        for change in report.changes:
            say(f"  change    leaf {change['leaf']}, {change['received_at']}: {_changed(change)}")
        for reason, count in sorted(report.erasures.by_reason.items()):
            say(f"  erasures  {count:,} for {reason}")
        for request, count in sorted(report.erasures.by_request.items()):
            say(f"  request   {request}: {plural(count, 'erasure')}")
        say_findings((), report.notes)
        if report.unanchored:
            say(
                f"  note      no checkpoint covers the last {plural(report.unanchored, 'record')} yet",
                "yellow",
            )
        if not (since and trust):
            say(
                "  note      this proves nothing against the log's operator; your own --since and --trust do",
                "yellow",
            )
    raise SystemExit(0 if report.ok else 1)


def _changed(change: Json) -> str:
    if "hold" in change:
        placed = f"placed on a {change.get('kind')}, over {plural(change.get('runs', 0), 'run')}"
        return f"{change['hold']} {placed if change['change'] == 'add' else 'released'}"
    if "epoch" in change:
        return f"restored from a backup of {change['restored']:,} records as epoch {change['epoch']}; {change['loss']}"
    return f"{change['changed']} revision {change['revision']}, {change['digest']}"
