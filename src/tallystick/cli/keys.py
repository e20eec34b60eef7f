"""`keys`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tallystick.cli.options import PATH, home_option, json_option, open_log
from tallystick.cli.terminal import complain, emit_json, say, table
from tallystick.contract.findings import TallystickError
from tallystick.contract.text import plural

if TYPE_CHECKING:
    from tallystick.log.keyring import Rotated

keys = click.Group("keys", help="The keys that the log signs with and trusts.")

key_argument = click.argument("key", metavar="KEY", help="Its id, as `keys list` gives it.")

_EXPORT_AGAIN = "Auditors and watchers need the new trust file:  tallystick keys export"


@keys.command("list")
@home_option
@json_option
def list_keys(home: Path | None, as_json: bool) -> None:
    """List the keys, retired and revoked ones too."""
    log = open_log(home)
    if as_json:
        for key in log.list_keys():
            emit_json(asdict(key))
        return
    rows = (
        (key.key_id, key.standing, ",".join(key.purposes), key.issuer or "-", key.fingerprint, key.not_after or "-")
        for key in log.list_keys()
    )
    table(("KEY", "STANDING", "PURPOSES", "ISSUER", "FINGERPRINT", "NOT AFTER"), rows)
    say(f"The secret is at version {log.pseudonyms.version}.")
    if rotation := log.secrets.rotation:
        command = f"tallystick keys rotate {rotation.what}{' --revoke' * rotation.revoke}"
        say(f"A rotation was interrupted. To finish it:  {command}", "yellow")


@keys.command()
@click.argument("what", help="log, bundle, secret (with the self-attested commit and approve keys), master or service.")
@click.option("--revoke", is_flag=True, help="The old one was stolen, and vouches for nothing.")
@click.option("--state", type=PATH, metavar="DIR", help="For a service: its state folder.")
@click.option("--lost", is_flag=True, help="For master: nobody has the old one. Give up the data keys this home lacks.")
@home_option
@json_option
def rotate(what: str, revoke: bool, state: Path | None, lost: bool, home: Path | None, as_json: bool) -> None:
    """Replace a key or the shared secret. What the old one signed still verifies, unless it is revoked."""
    if what in ("commit", "readback", "approve"):
        raise TallystickError(f"the home's {what} key comes from the secret; rotate `secret`, or a `service`'s key")
    if (what == "service") != (state is not None):
        raise TallystickError("a service's key is rotated with `service --state DIR`, and no other takes --state")
    if lost and what != "master":
        raise TallystickError("only `master` takes --lost")
    if state:
        _rotate_service(state, home, revoke=revoke, as_json=as_json)
        return
    if what == "master":
        _rotate_master_key(home, is_lost=lost, as_json=as_json)
        return
    from tallystick.retention.api import Retention

    asked: Any = what
    with open_log(home) as log:
        rotated = log.rotate(asked, revoke=revoke)
        for hold in Retention(log).outdated_holds():
            complain(f"The hold {hold.id} is on a person. Nothing is erased until you add it again, or release it.")
    if as_json:
        emit_json(asdict(rotated))
    else:
        _say_rotated(rotated, revoke=revoke)


def _say_rotated(rotated: "Rotated", *, revoke: bool) -> None:
    if rotated.resumed:
        say("Finished a rotation that had been interrupted. Run this again if you want another.")
    say(f"Now in use: {', '.join(rotated.new)}")
    if revoke or rotated.what != "secret":
        say(f"{'Revoked' if revoke else 'Retired'}: {', '.join(rotated.old)}")
    if rotated.what == "secret":
        say("Give the new secret to services and approvers elsewhere, and then to agents:  tallystick keys secret")
        for key_id in () if revoke else rotated.old:
            say(f"When all have it:  tallystick keys retire {key_id}")
    say(_EXPORT_AGAIN)


def _rotate_master_key(home: Path | None, *, is_lost: bool, as_json: bool) -> None:
    from tallystick.home import Home
    from tallystick.log.key_recovery import replace_lost_master_key

    if is_lost:
        replace_lost_master_key(Home(home))
    with open_log(home) as log:
        if not is_lost:
            log._writer.rotate_master_key()
    if as_json:
        emit_json({"what": "master", "file": str(log._home.master_key_file)})
        return
    say(f"The new master key is in {log._home.master_key_file}. Store it now, since no other home has it.", "yellow")
    say("Give it to the other collectors as TALLYSTICK_MASTER_KEY:  tallystick keys master")
    say("If the old one was stolen, also rotate `log`, `bundle` and `secret`, each with --revoke.")


def _rotate_service(state: Path, home: Path | None, *, revoke: bool, as_json: bool) -> None:
    from tallystick.crypto.trust import Trust
    from tallystick.home import Home
    from tallystick.service.state import TRUST_FILE, rotate_key

    old, new = rotate_key(state)
    left = [f"trust {state / TRUST_FILE}", f"{'revoke' if revoke else 'retire'} {old}"]
    if Home(home).exists():
        with open_log(home) as log:
            if in_force := log.trust.entry(old):
                if revoke:  # First, since once the new key is in use this command would take that for the old one.
                    log.revoke(old)
                limits = {name: in_force[name] for name in ("purposes", "actions") if name in in_force}
                log.add_trust(Trust({"keys": [new | limits]}))
                left = [] if revoke else left[1:]
    steps = [f"tallystick keys {step}" for step in left]
    if as_json:
        emit_json({"what": "service", "old": [old], "new": [new["kid"]], "left_to_do": steps})
        return
    say(f"The service signs with {new['kid']} once the log trusts it{', as it now does' * (len(steps) < 2)}.")
    if steps:
        say("Left to do, where the log is. Let effects that are under way finish before a key is retired:")
    for step in steps or [f"Revoked: {old}"]:
        say(f"  {step}" if steps else step)
    say(_EXPORT_AGAIN)


@keys.command()
@key_argument
@home_option
def retire(key: str, home: Path | None) -> None:
    """Trust a key only for what it has signed until now. This cannot be undone."""
    with open_log(home) as log:
        log.retire(key)
    say(f"{key} is retired. {_EXPORT_AGAIN}")


@keys.command()
@key_argument
@home_option
def revoke(key: str, home: Path | None) -> None:
    """Trust a key for nothing, whenever it signed. This cannot be undone."""
    with open_log(home) as log:
        log.revoke(key)
    say(f"{key} is revoked. {_EXPORT_AGAIN}")


@keys.command()
@click.option("--note", is_flag=True, help="Print the log's key as signed-note verifiers take it.")
@home_option
@json_option
def export(note: bool, home: Path | None, as_json: bool) -> None:
    """Print the trust file that an auditor needs. It holds public keys only."""
    from tallystick.crypto.checkpoint import verifier_key
    from tallystick.log.epochs import read_origin

    trust = (log := open_log(home)).trust
    if not note:
        emit_json(trust.document, indent=0 if as_json else 2)
        return
    with log.snapshot() as store:
        origin = read_origin(store, log.secrets.origin)
    for key in trust.keys.values():
        if key.issuer and not trust.objection(key.key_id, "log", time.time_ns()):  # Those verifiers know no dates.
            say(verifier_key(origin if key.issuer == log.secrets.origin else key.issuer, key.public_key))


@keys.command()
@click.argument("file", type=PATH, help="Where to keep the private key.")
@click.option("--issuer", required=True, help="Who the key speaks for.")
@click.option(
    "--purpose", multiple=True, required=True, help="approve, verify, commit, readback or bundle; may be repeated."
)
def new(file: Path, issuer: str, purpose: tuple[str, ...]) -> None:
    """Make a private key for an approver, a verifier or a service, and print its public trust file."""
    from tallystick.crypto.keys import PrivateKey
    from tallystick.crypto.trust import Trust, key_entry
    from tallystick.home import load_key

    purposes: Any = list(purpose)
    Trust({"keys": [key_entry(PrivateKey(), issuer, purposes)]})  # Before a file is made.
    if file.exists():
        raise TallystickError(f"{file}: is there already, and a key is never written over")
    emit_json({"keys": [key_entry(load_key(file, create=True, inherit_owner=False), issuer, purposes)]}, indent=2)


@keys.command()
@home_option
def secret(home: Path | None) -> None:
    """Print the secret that agents and services on other machines need, as TALLYSTICK_SECRET."""
    say(open_log(home).secrets.shared.to_text())


@keys.command("master")
@home_option
def print_master_key(home: Path | None) -> None:
    """Print the key that other collectors on PostgreSQL need, as TALLYSTICK_MASTER_KEY. Never give it to an agent."""
    from tallystick.log import sharing

    log = open_log(home)
    with log.snapshot() as store:
        key = sharing.is_shared(store.database) and sharing.find_master_key(log._home, store.database)
    if not key:
        raise TallystickError(f"{log.home}: has no master key; only a log in PostgreSQL has one")
    say(key.decode(errors="replace"))


@keys.command("trust")
@click.argument("file", type=PATH, help="A trust file.")
@home_option
def add_trust(file: Path, home: Path | None) -> None:
    """Trust the keys in a file, besides those that the log trusts already."""
    from tallystick.files import read_trust

    given = read_trust(file)
    with open_log(home) as log:
        log.add_trust(given)
        for key in log.list_keys():
            if key.key_id in given.keys and key.standing in ("retired", "revoked"):
                say(f"{key.key_id} is {key.standing}, which no file undoes.", "yellow")
        say(f"The log now has {plural(len(log.trust.keys), 'trusted key')}.")
