"""`service` and `reconcile`."""

import math
import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tallystick.cli.options import (
    PATH,
    home_option,
    host_option,
    json_option,
    open_log,
    port_option,
    since_option,
    tls_cert_option,
    tls_key_option,
)
from tallystick.cli.terminal import emit_json, say
from tallystick.contract.findings import TallystickError
from tallystick.environment import require_extra, setting

if TYPE_CHECKING:
    from tallystick.service.action import Action

_ACTIONS = "Each as FILE.py:NAME or MODULE:NAME, of an Action or a list of them."

not_committed_option = click.option(
    "--not-committed",
    multiple=True,
    metavar="OPERATION",
    help="Your word that the target never did this, and never will. It is logged, and may then be tried again.",
)
by_option = click.option("--by", metavar="NAME", help="Who gives --not-committed. By default, the OS user.")
reason_option = click.option("--reason", metavar="CODE", help="Why, as a code or ticket number that the log keeps.")


def _require_override(not_committed: tuple[str, ...], by: str | None, reason: str | None) -> None:
    if not not_committed and (by is not None or reason is not None):
        raise TallystickError("--by and --reason describe an override, and no --not-committed OPERATION was given")


def _load(names: tuple[str, ...]) -> list["Action"]:
    import importlib
    import runpy

    from tallystick.service.action import Action

    actions = []
    for name in names:
        where, _, member = name.rpartition(":")
        if not where:
            raise TallystickError(f"{name}: name an action as FILE.py:NAME or MODULE:NAME")
        is_file = where.endswith(".py")
        sys.path.insert(0, str(Path(where).absolute().parent if is_file else Path.cwd()))
        try:
            found = (runpy.run_path(where) if is_file else vars(importlib.import_module(where))).get(member)
        except Exception as error:
            raise TallystickError(f"{where}: could not be loaded: {type(error).__name__}: {error}") from None
        listed: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
        if not all(isinstance(each, Action) for each in listed):
            raise TallystickError(f"{name}: is not an Action, or a list of them")
        actions += listed
    return actions


@click.command()
@click.argument("actions", nargs=-1, required=True, metavar="ACTION...", help=_ACTIONS)
@click.option("--issuer", required=True, help="The name under which the service signs.")
@click.option(
    "--state",
    required=True,
    type=PATH,
    metavar="DIR",
    help="Its key, tokens and claims. Keep it from the agent, and never lose it.",
)
@click.option("--agent", multiple=True, metavar="NAME[=TENANT]", help="Who may call; may be repeated.")
@click.option("--approvers", type=PATH, metavar="FILE", help="The trust file of those who may approve.")
@host_option
@port_option(8470)
@tls_cert_option
@tls_key_option
@not_committed_option
@by_option
@reason_option
@home_option
def service(
    actions: tuple[str, ...],
    issuer: str,
    state: Path,
    agent: tuple[str, ...],
    approvers: Path | None,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    not_committed: tuple[str, ...],
    by: str | None,
    reason: str | None,
    home: Path | None,
) -> None:
    """Serve actions from a process of their own, under a key that the agent never holds."""
    from tallystick.service.override import Operator, parse_operation_ids
    from tallystick.service.state import open_service

    _require_override(not_committed, by, reason)
    if not not_committed:
        require_extra("service", "serving actions", "uvicorn", "httptools")
    app = open_service(_load(actions), issuer, state, agent or ["agent"], approvers, home)
    for operation in parse_operation_ids(not_committed):
        if not app.office.declare_not_committed(operation, Operator.from_options(by, reason)):
            raise TallystickError(f"{operation} is not in doubt in this service; check --issuer and --state")
        say(f"{operation} may be tried again, after `tallystick reconcile --url URL` has closed its intents.")
    if not not_committed:
        from tallystick.collector.listener import Listener

        listener = Listener(host, port, tls_cert, tls_key)
        say(f"Serving at {listener.url}")
        say(f"The log must trust its key:  tallystick keys trust {state / 'trust.json'}")
        say(f"Each agent's token is in {state / 'NAME.token'}; give it as TALLYSTICK_SERVICE_TOKEN.")
        sys.stdout.flush()
        listener.serve(app)


@click.command()
@click.argument("actions", nargs=-1, metavar="ACTION...", help=_ACTIONS)
@click.option("--url", help="A service to ask, with $TALLYSTICK_SERVICE_TOKEN.")
@click.option(
    "--older-than",
    type=click.FloatRange(min=0, max=10**9),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Leave newer intents, which may be under way.",
)
@since_option
@not_committed_option
@by_option
@reason_option
@home_option
@json_option
def reconcile(
    actions: tuple[str, ...],
    url: str | None,
    older_than: float,
    since: datetime | None,
    not_committed: tuple[str, ...],
    by: str | None,
    reason: str | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Settle the effects that a crash left in doubt. It commits nothing, and exits 1 if a person has to look."""
    from tallystick.agent.recorder import Recorder

    _require_override(not_committed, by, reason)
    if math.isnan(older_than):
        raise TallystickError("--older-than is a number of seconds")
    with Recorder(home if setting("URL") else open_log(home).home) as recorder:
        loaded = _load(actions)
        found = recorder.reconcile(
            *loaded, url=url, older_than=older_than, since=since, not_committed=not_committed, by=by, reason=reason
        )
    for each in found:
        if as_json:
            emit_json(asdict(each))
        else:
            say(f"{each.outcome:14} {each.action or '-'} {each.operation_id} in run {each.run_id}")
            if each.detail:
                say(f"{'':14} {each.detail}")
    if not found and not as_json:
        say("Nothing is in doubt.")
    raise SystemExit(1 if any(each.outcome in ("open", "mismatched") for each in found) else 0)
