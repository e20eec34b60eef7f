"""`retain`, `erase` and `hold`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallystick.cli.options import home_option, json_option, open_log, run_argument
from tallystick.cli.terminal import emit_json, progress_bar, say, table
from tallystick.contract.findings import Json
from tallystick.contract.text import plural

if TYPE_CHECKING:
    from tallystick.evidence.retention import Hold
    from tallystick.retention.api import Retention
    from tallystick.retention.report import Report

hold = click.Group("hold", help="Keep runs from every erasure.")

dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
openings_option = click.option(
    "--openings",
    multiple=True,
    metavar="PATH",
    help="A service's state directory, another home, or a database's file or URL; may be repeated.",
)
tenant_option = click.option("--tenant", help="The tenant's raw id.")
subject_option = click.option("--subject", help="The person's raw id, within the tenant.")
reference_option = click.option("--reference", metavar="REF", help="A case or ticket number. It is logged.")


@contextmanager
def _retention(home: Path | None, openings: tuple[str, ...] = ()) -> Iterator["Retention"]:
    from tallystick.retention.api import Retention

    with open_log(home) as log:
        yield Retention(log, openings=openings)


@click.command()
@click.option(
    "--confirm-date",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="Today's date, to confirm the clock after the log was long idle.",
)
@dry_run_option
@openings_option
@home_option
@json_option
def retain(
    confirm_date: datetime | None, dry_run: bool, openings: tuple[str, ...], home: Path | None, as_json: bool
) -> None:
    """Erase what the charter's retention and sampling no longer keep."""
    with _retention(home, openings) as retention, progress_bar("Retaining", lambda: None):
        report = retention.retain(dry_run=dry_run, confirm_date=confirm_date.date() if confirm_date else None)
    say_report(report, as_json)
    raise SystemExit(1 if report.lingering or report.clock_gap else 0)


@click.command()
@click.option("--subject", required=True, metavar="ID", help="The person's raw id.")
@click.option("--tenant", required=True, help="Their tenant's raw id; `default` if runs name none.")
@click.option("--request", required=True, metavar="REF", help="A case or ticket number. It is logged.")
@click.option(
    "--lost-store",
    "lost_stores",
    multiple=True,
    metavar="ISSUER",
    help="Declare that this issuer's stores no longer exist, apart from those in --openings; may be repeated.",
)
@dry_run_option
@openings_option
@home_option
@json_option
def erase(
    subject: str,
    tenant: str,
    request: str,
    lost_stores: tuple[str, ...],
    dry_run: bool,
    openings: tuple[str, ...],
    home: Path | None,
    as_json: bool,
) -> None:
    """Erase one person's confidential fields and openings. It exits 1 if any was kept, or was out of reach."""
    with _retention(home, openings) as retention, progress_bar("Erasing", lambda: None):
        report = retention.erase(subject, tenant=tenant, request=request, dry_run=dry_run, lost_stores=lost_stores)
    say_report(report, as_json)
    raise SystemExit(0 if report.ok else 1)


def say_report(report: "Report", as_json: bool) -> None:
    if as_json:
        emit_json(report.to_json())
        return
    verb = "Would erase" if report.dry_run else "Erased"
    if report.runs or report.openings:
        sampled = f" ({report.sampled:,} by sampling)" if report.sampled else ""
        say(
            f"{verb} from {plural(report.runs, 'run')}{sampled}: {plural(report.whole, 'whole record')}, "
            f"the confidential fields of {report.confidential:,} more, and {plural(report.openings, 'opening')}."
        )
    else:
        say(f"{verb} nothing." if report.kept else "There is nothing to erase.")
    for what, why in report.kept:
        say(f"  kept      {what}: {why}", "yellow")
    if report.kept_count > len(report.kept):
        say(f"  kept      and {report.kept_count - len(report.kept):,} more", "yellow")
    for file in report.lingering:
        cause = "an open reader, or a role that may not vacuum," if "://" in file else "an open reader"
        say(f"NOT FINISHED: {cause} keeps erased bytes in {file} or its WAL. Run this again once it is gone.", "red")
    if report.on_a_server and (report.runs or report.openings):
        say("  note      PostgreSQL has the old bytes until VACUUM FULL, and in its WAL and backups until they expire")


@hold.command()
@click.argument("run", required=False, metavar="[RUN]", help="A run's id, or enough of its start.")
@tenant_option
@subject_option
@reference_option
@home_option
@json_option
def add(
    run: str | None, tenant: str | None, subject: str | None, reference: str | None, home: Path | None, as_json: bool
) -> None:
    """Hold a run, a tenant or a subject. The last two also cover runs that are yet to come."""
    with _retention(home) as retention:
        placed = retention.hold(run, tenant=tenant, subject=subject, reference=reference)
    if as_json:
        emit_json(_as_json(placed))
    else:
        say(f"{placed.id} now holds {plural(len(placed.runs), 'run')}.")


@hold.command()
@click.argument("which", required=False, metavar="[HOLD|RUN]", help="A hold's id, or the run that it is on.")
@tenant_option
@subject_option
@home_option
@json_option
def release(which: str | None, tenant: str | None, subject: str | None, home: Path | None, as_json: bool) -> None:
    """Release a hold. What it kept goes at the next `retain` or `erase`."""
    with _retention(home) as retention:
        for each in retention.release(which, tenant=tenant, subject=subject):
            if as_json:
                emit_json(_as_json(each))
            else:
                say(f"Released {each.id}.")


@hold.command("list")
@home_option
@json_option
def list_holds(home: Path | None, as_json: bool) -> None:
    """List the holds that stand."""
    with _retention(home) as retention:
        standing = retention.holds()
    if as_json:
        for each in standing:
            emit_json(_as_json(each))
    elif standing:
        rows = ((h.id, h.kind, _runs(h), h.reference or "-", h.placed_at[:19]) for h in standing)
        table(("HOLD", "ON", "RUNS", "REFERENCE", "PLACED (UTC)"), rows)
    else:
        say("No holds.")


@hold.command()
@run_argument
@reference_option
@home_option
def incident(run: str, reference: str | None, home: Path | None) -> None:
    """Mark a run as a security incident: it is never sampled, and is kept as long as that class is."""
    with _retention(home) as retention:
        say(f"Run {retention.mark_incident(run, reference=reference)} is now of the class security_incident.")


def _runs(placed: "Hold") -> str:
    return min(placed.runs) if placed.kind == "run" else f"{len(placed.runs):,} when placed"


def _as_json(placed: "Hold") -> Json:
    told = {"id": placed.id, "kind": placed.kind, "reference": placed.reference, "placed_at": placed.placed_at}
    return told | {"runs": sorted(placed.runs)}
