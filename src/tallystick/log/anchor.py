"""The checkpoint kept outside the database. A log that does not extend it is not written to."""

from tallystick import files
from tallystick.contract import jsontext
from tallystick.contract.findings import Damaged, Invalid, TallystickError
from tallystick.crypto.checkpoint import Checkpoint, open_checkpoint, sign_checkpoint
from tallystick.crypto.merkle import Frontier
from tallystick.crypto.trust import Trust
from tallystick.home import Home, Secrets, explained, replace


def own_trust(home: Home) -> Trust:
    return Trust({"keys": home.secrets.public_keys()})


def read_checkpoint(path: files.PathLike, trust: Trust) -> Checkpoint:
    """The note itself, or what `checkpoint --json` printed."""
    text = files.read_text(path).strip()
    pasted = "".join(f"{line.rstrip()}\n" for line in text.split("\n"))
    try:
        note = jsontext.parse(text.encode()).get("note") if text.startswith("{") else pasted
        return open_checkpoint(str(note), trust)
    except Invalid as error:
        raise Damaged(f"{path}: {error.findings[0].message}") from None


def read_anchor(home: Home, trust: Trust) -> Checkpoint:
    try:
        return read_checkpoint(home.checkpoint, trust)
    except TallystickError as error:
        raise Damaged(f"{error}, so nothing shows that the log is whole") from None


def is_being_made(home: Home) -> bool:
    """The checkpoint of the empty tree comes first, and marks a log whose `init` has not finished."""
    with explained(home.checkpoint):
        return home.checkpoint.read_bytes().split(b"\n")[1:2] == [b"0"]


def write_anchor(home: Home, secrets: Secrets, head: Frontier, origin: str | None = None) -> Checkpoint:
    """The caller holds the write lock, and the head is durable."""
    checkpoint = sign_checkpoint(origin or secrets.origin, head.size, head.root, secrets.signers["log"])
    replace(home.checkpoint, checkpoint.note.encode())
    return checkpoint


def sign_again(home: Home, secrets: Secrets, anchor: Checkpoint) -> None:
    """The same head, under the log key of these secrets. The caller holds the write lock."""
    checkpoint = sign_checkpoint(anchor.origin, anchor.size, anchor.root, secrets.signers["log"])
    replace(home.checkpoint, checkpoint.note.encode())
