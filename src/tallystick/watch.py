"""A second party's check that a collector's log only ever grows.

Invariants:
- A checkpoint becomes the latest only if a trusted key signed it, and it is proven to extend the one before.
- A signed checkpoint is on disk before its proof is asked for, so a collector cannot show one and then drop it.
- Evidence is on disk before it is reported, and every later check reports it again until a person acts.
"""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from tallystick import files
from tallystick.contract import limits
from tallystick.contract.findings import Finding, Invalid, Json, TallystickError
from tallystick.crypto import merkle
from tallystick.crypto.checkpoint import Checkpoint, open_checkpoint, verify_checkpoint_signature
from tallystick.crypto.trust import Trust
from tallystick.delivery.endpoint import FAULTS, Endpoint, cause_of
from tallystick.home import explained, make_folder, replace, sync
from tallystick.log.locks import import_fcntl, locked

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_PLACE = "the collector's checkpoint"


class Unanswered(TallystickError):
    """The collector could not be asked. That is neither evidence nor a pass."""


@dataclass(frozen=True)
class Watched:
    kept: Checkpoint | None
    """The latest that was proven before this check."""
    offered: Checkpoint | None
    """The collector's, if a trusted key signed it."""
    finding: Finding | None = None

    @property
    def ok(self) -> bool:
        return self.finding is None

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> Json:
        findings = [self.finding.to_json()] if self.finding else []
        kept, offered = msgspec.to_builtins([self.kept, self.offered])
        return {"ok": self.ok, "findings": findings, "kept": kept, "offered": offered}


class _Proof(msgspec.Struct):
    proof: list[bytes]


class Watcher:
    """It needs a token with the scope `read`, and no home or secret. A trust file is read again for each check."""

    def __init__(
        self, url: str, *, trust: Trust | files.PathLike, state: files.PathLike, token: str | None = None
    ) -> None:
        import_fcntl()  # Before any directory is made, which fails less clearly on Windows.
        self._endpoint = Endpoint("collector", url, token, _TIMEOUT_SECONDS)
        self._trust, self._state = trust, Path(state)
        self.latest, self.evidence = self._state / "latest.json", self._state / "evidence.json"
        self._unproven, self._history = self._state / "unproven.json", self._state / "checkpoints"

    def check(self) -> Watched:
        """Raises `Unanswered` if the collector cannot be reached, or cannot serve just now."""
        with self._locked():
            if (found := _read(self.evidence, Watched)) is not None:
                return found
            trust, kept = files.read_trust(self._trust), _read(self.latest, Checkpoint)
            if not kept and any(self._history.iterdir()):
                raise TallystickError(f"{self.latest}: is missing; copy the newest file of {self._history} there")
            if unproven := _read(self._unproven, Checkpoint):
                if not (watched := self._follow(kept, unproven)):
                    return watched
                kept = unproven

            asked_at = time.time_ns()
            status, body = self._get("/v1/checkpoint")
            if status != 200:
                raise Unanswered(f"the collector answered {status} when asked for its checkpoint")
            try:
                offered = verify_checkpoint_signature(body.decode(errors="replace"), trust)
                if not (kept and _contradiction(kept, offered)):  # For which a key that is retired by now will do.
                    open_checkpoint(offered.note, trust, asked_at)
                    if trust.get_final_trees(offered.key_id):  # Its `not_after` may be ahead of this host's clock.
                        raise Invalid(Finding("checkpoint", "is signed by a key that is retired"))
            except Invalid as error:
                message = f"{error.findings[0].message}; if the log's key was rotated, get the new trust file"
                return Watched(kept, None, Finding("checkpoint", message, _PLACE))
            return self._follow(kept, offered)

    def accept(self) -> Path:
        """A person's word to go on from the checkpoint that was offered. Returns where the evidence now is."""
        with self._locked():
            found = _read(self.evidence, Watched)
            if found is None or not found.offered:
                raise TallystickError(f"{self._state}: has no evidence to accept")
            self._keep(found.offered)
            filed = self.evidence.with_name(f"evidence-{time.time_ns()}.json")
            with explained(filed):
                self.evidence.rename(filed)
                sync(self._state)
            return filed

    def _follow(self, kept: Checkpoint | None, offered: Checkpoint) -> Watched:
        finding = (_contradiction(kept, offered) or self._ask_for_proof(kept, offered)) if kept else None
        watched = Watched(kept, offered, finding)
        if finding:
            _write(self.evidence, watched)
        elif offered != kept:
            self._keep(offered)
        with explained(self._unproven):
            self._unproven.unlink(missing_ok=True)
        return watched

    def _ask_for_proof(self, kept: Checkpoint, offered: Checkpoint) -> Finding | None:
        if kept.size in (0, offered.size):
            return None
        _write(self._unproven, offered)
        try:
            status, body = self._get(f"/v1/proofs/consistency?old_size={kept.size}&size={offered.size}")
        except Unanswered as error:
            raise Unanswered(f"the checkpoint of size {offered.size} is not proven yet: {error}") from None
        try:
            proof = msgspec.json.decode(body, type=_Proof).proof if status == 200 else None
        except ValueError:
            proof = None
        if proof is None:
            message = f"was signed, and the collector gives no proof that it extends the last (it answered {status})"
            return Finding("unproven", message, _PLACE)
        if not merkle.extends(offered.root, offered.size, kept.root, kept.size, proof):
            return Finding("fork", "does not extend the last, by the collector's own proof: the log has forked", _PLACE)
        return None

    def _get(self, path: str) -> tuple[int, bytes]:
        try:
            status, body = self._endpoint.request("GET", path, None, {}, limits.SETTINGS_BYTES, reuse=False)
        except FAULTS as error:
            raise Unanswered(f"the collector cannot be reached ({cause_of(error)})") from None
        if status in (401, 403):
            raise Unanswered(f"the collector answered {status}; it needs a valid token with the scope read")
        if status >= 500 or status in (408, 429):
            raise Unanswered(f"the collector answered {status}")
        return status, body

    def _keep(self, checkpoint: Checkpoint) -> None:
        _write(self.latest, checkpoint)  # First, since a history with no latest is taken for damage.
        _write(self._history / f"{checkpoint.size:012}-{checkpoint.root.hex()[:16]}.json", checkpoint)

    def _locked(self) -> AbstractContextManager[None]:
        """Of two checks at once, the one that asked earlier could finish later, and see a rollback."""
        make_folder(self._history)
        return locked(self._state / "lock")


def _contradiction(kept: Checkpoint, offered: Checkpoint) -> Finding | None:
    """What the two checkpoints show by themselves."""
    if offered.origin != kept.origin:
        message = f"is of {offered.origin}, and the last of {kept.origin}: the log was restored, or this is another log"
        return Finding("origin", message, _PLACE)
    if offered.size < kept.size:
        message = f"has {offered.size} leaves, and the last had {kept.size}: the log was rolled back"
        return Finding("rollback", message, _PLACE)
    if offered.size == kept.size and offered.root != kept.root:
        return Finding("fork", "has the same size as the last and another root: the log has forked", _PLACE)
    return None


def _read(path: Path, kind: type[T]) -> T | None:
    """No signature is checked again: what was seen before a key was revoked still binds the log."""
    with explained(path):
        try:
            return msgspec.json.decode(path.read_bytes(), type=kind)
        except FileNotFoundError:
            return None
        except ValueError:
            raise TallystickError(f"{path}: is damaged; put back a copy of it") from None


def _write(path: Path, value: Checkpoint | Watched) -> None:
    replace(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")
