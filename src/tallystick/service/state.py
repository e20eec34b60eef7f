"""A service that keeps its own key and its agents' tokens in its state folder, and makes them at its first start."""

import re
import secrets
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import msgspec

from tallystick import files
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import Trust, key_entry
from tallystick.delivery.destination import Destination
from tallystick.home import create_once, explained, load_key, make_folder, replace, sync
from tallystick.log.locks import locked
from tallystick.service.action import Action
from tallystick.service.app import EffectService
from tallystick.service.notary import Notary
from tallystick.service.office import Agent

TRUST_FILE = "trust.json"

KEY_FILE, _NEXT_KEY = "key.json", "next-key.json"
_OVERLAP_SECONDS = 60


def open_service(
    actions: Iterable[Action],
    issuer: str,
    state: Path,
    agents: Iterable[str],
    approvers: Path | None,
    home: files.PathLike | None,
) -> EffectService:
    """An agent is NAME, or NAME=TENANT."""
    make_folder(state, inherit_owner=False)
    callers = []
    for name, _, tenant in (agent.partition("=") for agent in agents):
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise TallystickError("an agent's name is up to 64 letters, digits and ._-")
        create_once(state / f"{name}.token", secrets.token_urlsafe(32).encode())
        callers.append(Agent(name, files.read_text(state / f"{name}.token").strip(), tenant or None))
    signer = load_key(state / KEY_FILE, create=True)
    service = EffectService(
        actions, signer=signer, issuer=issuer, state=state, agents=callers, approvers=approvers, home=home
    )
    service.office.renew = _Renewal(state)
    _publish(state, dict(service.trust["keys"][0]))
    return service


def rotate_key(state: Path) -> tuple[str, Json]:
    """The id of the key in use, and the entry of the next, which the service takes up once its log trusts it."""
    entries = files.read_trust(state / TRUST_FILE).document["keys"]
    if not entries:
        raise TallystickError(f"{state / TRUST_FILE}: lists no key; the service writes it anew when it starts")
    with _locked(state):
        old, new = load_key(state / KEY_FILE), load_key(state / _NEXT_KEY, create=True)
    _publish(state, entries[0])
    return old.key_id, _entry(new, entries[0])


class _Renewal:
    def __init__(self, state: Path) -> None:
        self._state, self._renewed_at = state, 0.0

    def __call__(self, notary: Notary, log: Destination) -> Notary:
        with suppress(TallystickError):  # While the log cannot be asked, the key stays as it is.
            if (self._state / _NEXT_KEY).exists():
                self._take_up_next(log.settings().trust, notary.issuer)
            if (signer := load_key(self._state / KEY_FILE)).key_id != notary.signer.key_id:
                self._renewed_at = time.monotonic()
                return Notary(signer, notary.issuer, former=notary.signer)
        if notary.former and time.monotonic() > self._renewed_at + _OVERLAP_SECONDS:
            return Notary(notary.signer, notary.issuer)
        return notary

    def _take_up_next(self, trust: Trust, issuer: str) -> None:
        file = self._state / _NEXT_KEY
        with _locked(self._state), explained(file):
            if file.exists() and not trust.objection(load_key(file).key_id, "commit", time.time_ns(), issuer):
                file.replace(self._state / KEY_FILE)
                sync(self._state)


def _locked(state: Path) -> AbstractContextManager[None]:
    return locked(state / "key.lock")


def _entry(key: PrivateKey, like: Json) -> Json:
    return like | key_entry(key, like.get("issuer", ""), like.get("purposes", ()))


def _publish(state: Path, like: Json) -> None:
    with _locked(state):
        entries = [_entry(load_key(state / name), like) for name in (KEY_FILE, _NEXT_KEY) if (state / name).exists()]
        replace(state / TRUST_FILE, msgspec.json.format(msgspec.json.encode({"keys": entries})) + b"\n")
        with explained(state):
            (state / TRUST_FILE).chmod(0o644)  # It holds public keys only.
