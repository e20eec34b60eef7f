"""`init` and `schema`."""

from pathlib import Path

import click

from tallystick.cli.options import PATH, home_option, json_option, open_log
from tallystick.cli.terminal import emit_json, say
from tallystick.contract.findings import TallystickError
from tallystick.contract.text import plural


@click.command()
@click.option("--charter", type=PATH, metavar="FILE", help="The workflows, in TOML.")
@click.option("--trust", type=PATH, metavar="FILE", help="The public keys of services and verifiers.")
@home_option
@json_option
def init(charter: Path | None, trust: Path | None, home: Path | None, as_json: bool) -> None:
    """Make a log and its keys. On a log that exists, replace its charter or trust."""
    from tallystick.files import trust_in_environment
    from tallystick.home import Home
    from tallystick.log.api import Log
    from tallystick.log.homes import has_log

    existed = has_log(Home(home))
    with Log.init(home, charter=charter, trust=trust or (None if existed else trust_in_environment())) as log:
        workflows, trusted = len(log.charter.document.get("workflows", ())), len(log.trust.keys)
    if as_json:
        emit_json({"home": str(log.home), "created": not existed, "workflows": workflows, "keys": trusted})
    else:
        said = f"The log in {log.home} has" if existed else f"Made a log in {log.home}, with"
        say(f"{said} {plural(workflows, 'declared workflow')} and {plural(trusted, 'trusted key')}.")
        if not existed and (master_key_file := Home(home).master_key_file).exists():
            say(f"Its master key is in {master_key_file}. Store a copy; other collectors need it, and agents must not.")


@click.command()
@click.argument("name", required=False, help="One schema, such as agent.tool.call.")
@click.option("--out", type=PATH, metavar="DIR", help="Write a file for each, instead of printing.")
@home_option
@json_option
def schema(name: str | None, out: Path | None, home: Path | None, as_json: bool) -> None:
    """Write the JSON Schemas, with those of the charter's own event types if there is a log."""
    import json

    from tallystick.evidence.schemas import schemas
    from tallystick.home import Home
    from tallystick.log.homes import has_log

    every = schemas(open_log(home).charter if has_log(Home(home)) else None)
    if name and name not in every:
        raise TallystickError(f"there is no schema {name}; there are {', '.join(every)}")
    if not out:
        emit_json(every[name] if name else every, indent=0 if as_json else 2)
        return
    out.mkdir(parents=True, exist_ok=True)
    written = [name] if name else list(every)
    for title in written:
        (out / f"{title}.schema.json").write_text(json.dumps(every[title], indent=2) + "\n", encoding="utf-8")
    if as_json:
        emit_json({"out": str(out), "schemas": written})
    else:
        say(f"Wrote {plural(len(written), 'schema')} to {out}.")
