"""A log's signed head, as a C2SP tlog-checkpoint in a C2SP signed note."""

import hashlib
import re
from dataclasses import dataclass, field, replace

from tallystick.contract.findings import Finding, Invalid
from tallystick.crypto.encoding import from_base64, to_base64
from tallystick.crypto.keys import PublicKey, Signer
from tallystick.crypto.trust import Trust

_ED25519 = b"\x01"
_EPOCH = re.compile(r"/epoch-([1-9][0-9]{0,8})(?:-[0-9a-f]{16})?\Z")
_MAX_SIGNATURES = 100
_UNFIT = r"\x00-\x1f\ud800-\udfff"  # A note is UTF-8, with no control character but the newline.
_LINE = rf"[^{_UNFIT}]++\n"
_NOTE = re.compile(
    rf"(?P<text>(?P<origin>{_LINE})(?P<size>0|[1-9][0-9]{{0,18}})\n(?P<root>[A-Za-z0-9+/]{{43}}=)\n(?:{_LINE})*+)"
    rf"\n(?P<signatures>(?:\u2014 [^\s+{_UNFIT}]++ [A-Za-z0-9+/=]++\n){{1,{_MAX_SIGNATURES}}})"
)


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes
    note: str
    """The signed text, which is what to keep and hand on."""
    key_id: str = field(default="", compare=False)
    """The trusted key under which it was opened."""

    @property
    def log(self) -> str:
        """The origin, less its epoch."""
        return _log_of(self.origin)

    @property
    def epoch(self) -> int:
        return _parse_epoch(self.origin)


def origin_of(log: str, epoch: int, restore_id: str | None = None) -> str:
    """`restore_id` distinguishes the restores of one backup, which have the same `epoch`."""
    if epoch == 1:
        return log
    return f"{log}/epoch-{epoch}-{restore_id}" if restore_id else f"{log}/epoch-{epoch}"


def sign_checkpoint(origin: str, size: int, root: bytes, signer: Signer) -> Checkpoint:
    text = f"{origin}\n{size}\n{to_base64(root)}\n"
    signature = _key_hash(origin, signer.public_key) + signer.sign(text.encode())
    return Checkpoint(origin, size, root, f"{text}\n\u2014 {origin} {to_base64(signature)}\n")


def parse_checkpoint(note: str) -> Checkpoint:
    """Parse `note` without verifying any signature."""
    return _parse_note(note)[0]


def open_checkpoint(note: str, trust: Trust, at: int | None = None) -> Checkpoint:
    """Return the checkpoint in `note`, if its signature verifies and its key's retirement does not exclude its tree."""
    checkpoint = verify_checkpoint_signature(note, trust, at)
    if conflict := _find_retirement_conflict(checkpoint, trust):
        raise Invalid(Finding("checkpoint", f"is signed by a key that was retired {conflict}"))
    return checkpoint


def verify_checkpoint_signature(note: str, trust: Trust, at: int | None = None) -> Checkpoint:
    """The checkpoint, only if a key trusted for its log signed it. Others' cosignatures are ignored."""
    checkpoint, text, signatures = _parse_note(note)
    origin = checkpoint.origin
    problem, signer = "is not signed by a key in the trust file", None
    for key in trust.keys.values():
        key_hash = _key_hash(origin, key.public_key)
        its = {signature[4:] for signature in signatures if signature.startswith(key_hash)}
        if not its or key.public_key.algorithm != "ed25519":
            continue
        if objection := trust.objection(key.key_id, "log", at, origin if key.issuer == origin else _log_of(origin)):
            problem = f"is signed by a key that {objection}"
        elif all(key.public_key.verifies(text, signature) for signature in its):
            signer = signer or key
        else:  # C2SP: one that fails under a known key condemns the note, though another holds.
            raise Invalid(Finding("checkpoint", "has a signature that does not hold"))
    if not signer:
        raise Invalid(Finding("checkpoint", problem))
    return replace(checkpoint, key_id=signer.key_id)


def verifier_key(origin: str, key: PublicKey) -> str:
    """The public key as other signed-note verifiers take it."""
    return f"{origin}+{_key_hash(origin, key).hex()}+{to_base64(_ED25519 + key.raw)}"


def _parse_note(note: str) -> tuple[Checkpoint, bytes, list[bytes]]:
    """Return the checkpoint, the signed text, and the signatures that are named after its origin."""
    parsed = _NOTE.fullmatch(note)
    try:
        if not parsed:
            raise ValueError
        origin, root, text = parsed["origin"][:-1], from_base64(parsed["root"]), parsed["text"].encode()
        lines = [line.split(" ") for line in parsed["signatures"].split("\n")[:-1]]
        signatures = [from_base64(signature) for _, name, signature in lines if name == origin]
    except ValueError:
        raise Invalid(Finding("checkpoint", "is not a signed checkpoint")) from None
    return Checkpoint(origin, int(parsed["size"]), root, note), text, signatures


def _find_retirement_conflict(checkpoint: Checkpoint, trust: Trust) -> str | None:
    """Return how the `final_trees` of the checkpoint's key exclude it, or None.

    The root of a smaller tree is not checked, because that takes a consistency proof, which only the log can give.
    """
    if not (final_trees := trust.get_final_trees(checkpoint.key_id)):
        return None
    for tree in final_trees:
        if tree["origin"] != checkpoint.origin:
            continue
        if checkpoint.size > tree["size"]:
            return f"at tree size {tree['size']}, and has size {checkpoint.size}: the history is forked"
        if checkpoint.size == tree["size"] and to_base64(checkpoint.root) != tree["root"]:
            return f"at tree size {tree['size']}, and has another root at that size: the history is forked"
        return None
    epochs = [_parse_epoch(tree["origin"]) for tree in final_trees]
    if checkpoint.epoch < max(epochs) and checkpoint.epoch not in epochs:  # A restore did not know that epoch's end.
        return None
    return f"under the origin {final_trees[-1]['origin']}, and has the origin {checkpoint.origin}"


def _parse_epoch(origin: str) -> int:
    return int(found[1]) if (found := _EPOCH.search(origin)) else 1


def _log_of(origin: str) -> str:
    return _EPOCH.sub("", origin)


def _key_hash(name: str, key: PublicKey) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + _ED25519 + key.raw).digest()[:4]
