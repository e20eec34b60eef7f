"""`backup`, `restore` and `migrate`."""

from pathlib import Path

import click

from tallystick.cli.forgetting import say_report
from tallystick.cli.options import PATH, home_option, json_option, open_log
from tallystick.cli.terminal import emit_json, progress_bar, say
from tallystick.contract.text import plural


@click.command()
@click.argument("out", type=PATH, metavar="DIR", help="A new or empty folder.")
@home_option
@json_option
def backup(out: Path, home: Path | None, as_json: bool) -> None:
    """Copy the log, its keys and its claims, while it is in use."""
    with open_log(home) as log:
        checkpoint = log.backup(out)
    if as_json:
        emit_json({"path": str(out), "origin": checkpoint.origin, "size": checkpoint.size})
    else:
        say(f"Backed up {plural(checkpoint.size, 'record')} to {out}. It has the private keys: guard it as the home.")


@click.command()
@click.argument("backup", type=PATH, metavar="DIR", help="What `backup` wrote.")
@click.option("--force", is_flag=True, help="Also if the log has later records, which are lost.")
@click.option("--erasures", type=PATH, metavar="FILE", help="The file `erasures` of a home that is otherwise gone.")
@home_option
@json_option
def restore(backup: Path, force: bool, erasures: Path | None, home: Path | None, as_json: bool) -> None:
    """Put a backup in the log's place, as a new epoch that declares what was lost, and repeat the erasures since."""
    from tallystick.retention import restoring

    with progress_bar("Restoring", lambda: None) as progress:
        done = restoring.restore(backup, home, force=force, erasures=erasures, progress=progress)
    if as_json:
        emit_json(vars(done) | {"repeated": done.repeated.to_json()})
    else:
        say(f"Restored {plural(done.size, 'record')} as epoch {done.epoch}; {done.loss}.")
        if done.repeated.runs or not done.repeated:
            say_report(done.repeated, as_json)
        for doubt in done.doubts:
            say(doubt, "yellow")
    raise SystemExit(0 if done.repeated else 1)


@click.command()
@click.option(
    "--state",
    multiple=True,
    type=PATH,
    metavar="DIR",
    help="A service's state folder, for its claims; may be repeated.",
)
@home_option
@json_option
def migrate(state: tuple[Path, ...], home: Path | None, as_json: bool) -> None:
    """Move the log and the claims from SQLite to $TALLYSTICK_DATABASE_URL. Stop whatever uses them first."""
    from tallystick import moving

    with progress_bar("Moving", lambda: None):
        done = moving.migrate(home, states=state)
    if as_json:
        emit_json(vars(done) | {"claims": list(map(str, done.claims))})
        return
    if done.records is not None:
        say(f"Moved {plural(done.records, 'record')} to {done.address}. Every earlier checkpoint still holds.")
        say("Other collectors need TALLYSTICK_MASTER_KEY:  tallystick keys master")
    for folder in done.claims:
        say(f"Moved the claims of {folder}.")
    if done.records is None and not done.claims:
        say("Nothing is left in SQLite.")
