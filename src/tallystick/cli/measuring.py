"""`sli`, `alerts` and `rules`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallystick.cli.options import (
    PATH,
    home_option,
    json_option,
    open_log,
    release_option,
    since_option,
    tenant_option,
    until_option,
    workflow_option,
)
from tallystick.cli.sli_tables import csv_rows, say_groups, say_slis, scope_of
from tallystick.cli.terminal import complain, emit, emit_csv, emit_json, progress_bar, say
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.text import plural

if TYPE_CHECKING:
    from tallystick.log.api import Log
    from tallystick.monitor.monitor import Alerts, Monitor
    from tallystick.monitor.webhook import Webhook

_DELIVERY_SECONDS = 15


@click.command()
@since_option
@until_option
@click.option(
    "--by", multiple=True, help="Also by workflow, release, tenant, hour, day, week or month; may be repeated."
)
@workflow_option
@release_option
@tenant_option
@click.option("--check", is_flag=True, help="Exit with 1 unless every objective is met.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV: a row, or one for each group.")
@home_option
@json_option
def sli(
    since: datetime | None,
    until: datetime | None,
    by: tuple[str, ...],
    workflow: str | None,
    release: str | None,
    tenant: str | None,
    check: bool,
    as_csv: bool,
    home: Path | None,
    as_json: bool,
) -> None:
    """Measure the seven SLIs against the charter's objectives, over all time unless a window is given."""
    if as_csv and as_json:
        raise TallystickError("choose one of --csv and --json")
    groupings = list(dict.fromkeys(name.strip() for listed in by for name in listed.split(",")))
    log = open_log(home)
    with progress_bar("Measuring", lambda: None):
        measured = log.sli(since=since, until=until, workflow=workflow, release=release, tenant=tenant, by=groupings)
    if check and not measured["objectives"]:
        _require_no_open_effects(log)
        whose = "" if workflow is None else f" for the workflow '{workflow}'"
        raise TallystickError(f"the charter sets no objective{whose}, so there is nothing to check")
    if as_json:
        emit_json(measured)
    elif as_csv:
        emit_csv(csv_rows(measured, groupings))
    else:
        say_groups(measured.get("groups", []), groupings)
        say_slis("All", measured)
    if check:
        _require_met(measured)


def _require_no_open_effects(log: "Log") -> None:
    """Exit with 1 if an unresolved effect or an open mismatch raises an alert, in any window."""
    from tallystick.evidence.alerts import OPEN_EFFECT_ALERTS
    from tallystick.monitor.monitor import Monitor

    firing = [alert for alert in _read_alerts(Monitor(log)).firing if alert.name in OPEN_EFFECT_ALERTS]
    for alert in firing:
        complain(f"check failed: {alert.name}: {alert.summary}")
    if firing:
        raise SystemExit(1)


def _read_alerts(monitor: "Monitor") -> "Alerts":
    with progress_bar("Measuring", lambda: None):
        while not monitor.refresh():
            pass
    return monitor.alerts()


def _require_met(measured: Json) -> None:
    """The causes go to standard error, whatever is printed beside them."""
    failed = [each for each in measured["objectives"] if each["status"] != "met"]
    if not measured["runs"]:
        complain("check failed: no run matches; see --since, --until, --workflow, --release and --tenant")
    for each in failed if measured["runs"] else ():
        problem = "is missed" if each["status"] == "missed" else f"is not shown to be met: {each['reason']}"
        complain(f"check failed: {each['sli']} of {scope_of(each)} {problem}")
    if failed:
        raise SystemExit(1)


@click.command()
@click.option("--notify", is_flag=True, help="Also tell $TALLYSTICK_WEBHOOK_URL what has changed since the last time.")
@home_option
@json_option
def alerts(notify: bool, home: Path | None, as_json: bool) -> None:
    """List the alerts that are firing, and exit with 1 if there is one."""
    from tallystick.monitor.monitor import Monitor

    log = open_log(home)
    webhook = webhook_of(log.home) if notify else None
    monitor = Monitor(log)
    try:
        found = _read_alerts(monitor)
        _say_alerts(found, as_json, has_objectives=bool(log.charter.objectives()))
    finally:
        if webhook:  # Of a log that cannot be read, too.
            with webhook:
                webhook.notify(monitor.alerts())
                webhook.flush(_DELIVERY_SECONDS)
    if webhook and webhook.waiting:
        raise TallystickError(
            f"the webhook has not taken {plural(webhook.waiting, 'notice')}; the next --notify retries"
        )
    if found.firing:
        raise SystemExit(1)


def webhook_of(home: Path) -> "Webhook":
    from tallystick.monitor.webhook import Webhook

    if webhook := Webhook.from_environment(home):
        return webhook
    raise TallystickError("--notify needs TALLYSTICK_WEBHOOK_URL or TALLYSTICK_WEBHOOK_URL_FILE")


def _say_alerts(found: "Alerts", as_json: bool, *, has_objectives: bool) -> None:
    for alert in found.firing:
        if as_json:
            emit_json(alert.to_json())
            continue
        say(
            f"{alert.severity.upper():<6}  {alert.name}: {alert.summary}",
            "red" if alert.severity == "page" else "yellow",
        )
        for run_id in alert.runs:
            say(f"        tallystick show {run_id}")
    if not as_json and not found.firing:
        say(
            "No alert is firing."
            + ("" if has_objectives else " The charter sets no objective, so no burn rate is watched.")
        )


@click.command()
@click.option("--charter", type=PATH, metavar="FILE", help="Instead of the charter in the log.")
@home_option
def rules(charter: Path | None, home: Path | None) -> None:
    """Print the charter's alerts as rules for Prometheus."""
    from tallystick import files
    from tallystick.monitor import rules

    emit(rules.rules(files.read_charter(charter) if charter else open_log(home).charter).encode())
