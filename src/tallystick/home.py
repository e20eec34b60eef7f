"""The folder that holds a log's state, and the keys kept in it. All of it is its owner's alone."""

import errno
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import msgspec

from tallystick import environment
from tallystick.contract.findings import TallystickError
from tallystick.crypto.encryption import Cipher
from tallystick.crypto.keys import Algorithm, PrivateKey
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.secret import GENERATED_KEY_SCHEMES, RELEASED_KEY_SCHEMES, KeyScheme, Secret
from tallystick.crypto.trust import KeyEntry, Purpose, key_entry

SELF = "self"
"""The issuer of what an agent signs with its home's own keys."""

_ROLES: dict[Purpose, list[Purpose]] = {
    "log": ["log"],
    "bundle": ["bundle"],
    "commit": ["commit", "readback"],
    "approve": ["approve"],
}
CLAIMS_FILE = "claims.db"
ADDRESS_FILE = "postgres"
SECRETS_FILE = "secrets.json"
_OF_THE_LOG = ("log", "bundle")
SELF_ATTESTED: tuple[Purpose, ...] = ("commit", "approve")


class _StoredKey(msgspec.Struct):
    purpose: Purpose
    algorithm: Algorithm
    seed: bytes


Rotatable = Literal["log", "bundle", "secret"]


class Rotation(msgspec.Struct, frozen=True):
    what: Rotatable
    seed: bytes
    """Of the next key, or the next version of the pseudonym secret."""
    revoke: bool

    @property
    def roles(self) -> list[Purpose]:
        return ["commit", "approve"] if self.what == "secret" else [self.what]

    def __repr__(self) -> str:
        return f"<a rotation of {self.what}>"


class Secrets(msgspec.Struct, dict=True, omit_defaults=True):
    origin: str
    """The log's name in its checkpoints."""
    keys: list[_StoredKey]
    pseudonym_secret: bytes
    operation_key: bytes
    """Never rotates, or a retry would be a new operation, and pay twice."""
    fingerprint_key: bytes
    """Never rotates, or a record that is sent again would be stored twice."""
    earlier_secrets: tuple[bytes, ...] = ()
    """Oldest first."""
    former_keys: list[KeyEntry] = []
    """The public halves of the keys that were replaced. The log's trust may be restored from before that."""
    rotation: Rotation | None = None
    """One that is under way."""
    key_schemes: tuple[KeyScheme, ...] = RELEASED_KEY_SCHEMES
    """Never changes, or a retry would reach the target under another idempotency key."""
    data_keys: tuple[bytes, ...] = ()
    """Encrypt tokens' tenants, console links and in-process actions' openings. Newest first; release 0.1.0 had none."""
    has_legacy_ciphertext: bool = False
    """Values that are encrypted under the secret may remain."""

    @property
    def needs_reencryption(self) -> bool:
        return self.has_legacy_ciphertext or not self.data_keys

    @classmethod
    def generate(cls, shared: Secret | None = None) -> "Secrets":
        shared = shared or Secret(secrets.token_bytes(32), secrets.token_bytes(32), (), GENERATED_KEY_SCHEMES)
        seeds = {role: secrets.token_bytes(32) if role in _OF_THE_LOG else shared.own_key(role).seed for role in _ROLES}
        keys = [_StoredKey(purpose, "ed25519", seed) for purpose, seed in seeds.items()]
        origin = f"tallystick/{secrets.token_hex(8)}"
        former = [self_attested_key(role, each.own_key(role)) for each in shared.versions[1:] for role in SELF_ATTESTED]
        fingerprint_key = secrets.token_bytes(32)
        return cls(
            origin,
            keys,
            shared.pseudonym_secret,
            shared.operation_key,
            fingerprint_key,
            shared.earlier,
            former,
            key_schemes=shared.key_schemes,
            data_keys=(secrets.token_bytes(32),),
        )

    def rotated(self) -> "Secrets":
        """With the keys of the rotation in use. Those that they replace lose their private halves."""
        rotation = self.rotation
        if not rotation or rotation.seed in (self.pseudonym_secret, *(key.seed for key in self.keys)):
            return self
        shared = self.shared.followed_by(rotation.seed) if rotation.what == "secret" else self.shared
        seeds = {role: rotation.seed if role in _OF_THE_LOG else shared.own_key(role).seed for role in rotation.roles}
        return msgspec.structs.replace(
            self,
            keys=[_StoredKey(k.purpose, "ed25519", seeds[k.purpose]) if k.purpose in seeds else k for k in self.keys],
            pseudonym_secret=shared.pseudonym_secret,
            earlier_secrets=shared.earlier,
            former_keys=[*self.former_keys, *map(self.public_key, rotation.roles)],
        )

    @cached_property
    def shared(self) -> Secret:
        """All that an agent or a service on another machine needs."""
        return Secret(self.pseudonym_secret, self.operation_key, self.earlier_secrets, self.key_schemes)

    def own_key(self, purpose: Purpose) -> PrivateKey:
        return self.signers[purpose]

    @cached_property
    def signers(self) -> dict[Purpose, PrivateKey]:
        return {key.purpose: PrivateKey(key.algorithm, key.seed) for key in self.keys}

    @property
    def pseudonyms(self) -> Pseudonyms:
        return self.shared.pseudonyms

    @property
    def all_pseudonyms(self) -> list[Pseudonyms]:
        """Under every secret that there has been, the current one first."""
        return self.pseudonyms.versions

    def public_key(self, role: Purpose) -> KeyEntry:
        signer = self.signers[role]
        return key_entry(signer, self.origin, [role]) if role in _OF_THE_LOG else self_attested_key(role, signer)

    def public_keys(self) -> list[KeyEntry]:
        """Those in use, those that a rotation is bringing in, and the former ones."""
        coming = self.rotated()
        entries = (*map(self.public_key, self.signers), *map(coming.public_key, self.signers), *self.former_keys)
        return list({entry["kid"]: entry for entry in entries}.values())

    def descends_from(self, other: "Secrets") -> bool:
        """Whether these are the same keys or later ones: none is lacking, back in use, or trusted again."""
        if not set(other.data_keys) <= set(self.data_keys):
            return False
        kept, former = ({entry["kid"]: entry for entry in keys} for keys in (self.public_keys(), self.former_keys))
        return all(entry["kid"] in kept for entry in other.public_keys()) and all(
            entry["kid"] in former and entry.keys() <= former[entry["kid"]].keys() for entry in other.former_keys
        )

    def create_cipher(self, purpose: str, legacy_key: bytes | None = None) -> Cipher:
        if not self.data_keys:
            raise TallystickError(f"the log {self.origin} has no data key yet; open it once with write access")
        return Cipher(purpose, self.data_keys, legacy_key)

    def to_bytes(self) -> bytes:
        return msgspec.json.encode({"format": 1} | msgspec.to_builtins(self))

    @classmethod
    def from_bytes(cls, text: bytes, source: object) -> "Secrets":
        with suppress(msgspec.DecodeError, ValueError):
            if (stored := msgspec.json.decode(text, type=cls)).signers.keys() == _ROLES.keys():
                return stored
        raise TallystickError(f"{source}: is damaged; put back a copy of it")

    def __repr__(self) -> str:
        return f"<the secrets of {self.origin}>"


def self_attested_key(role: Purpose, signer: PrivateKey) -> KeyEntry:
    entry = key_entry(signer, SELF, _ROLES[role])
    entry["self_attested"] = True
    return entry


def secret_in_environment() -> Secret | None:
    text = environment.setting("SECRET")
    return Secret.from_text(text) if text else None


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None, *, is_a_copy: bool = False) -> None:
        """A copy, such as a backup, is in SQLite whatever the environment says."""
        self.is_a_copy = is_a_copy
        chosen = path or os.environ.get("TALLYSTICK_HOME")
        self.is_default = not chosen
        named = os.path.expanduser(chosen or "~/.tallystick")  # noqa: PTH111
        self.path = Path(named).absolute()
        if not str(self.path).isprintable():
            raise TallystickError(f"{self.path}: a home's name must be printable text")
        self.database = self.path / "log.db"
        self.checkpoint = self.path / "checkpoint"
        self.secrets_file = self.path / SECRETS_FILE
        self.master_key_file = self.path / "master.key"
        self.lock = self.path / "lock"
        self.effects = self.path / "effects"
        self.claims = self.effects / CLAIMS_FILE
        self.staging, self.erasures = self.path / "restoring", self.path / "erasures"
        self.borrowed_checkpoint = ""
        """The server's, if this process has just made the home. It shows nothing that the server does not."""
        self._read: tuple[object, Secrets] | None = None

    def exists(self) -> bool:
        """Whether a log was ever made here, whatever has become of it."""
        return any(file.exists() for file in (self.database, self.checkpoint, self.secrets_file))

    @property
    def secrets(self) -> Secrets:
        """As they are now, since another process may have rotated a key."""
        read = self._read
        with explained(self.secrets_file):
            try:
                status = self.secrets_file.stat()
            except OSError:
                if read:  # A rotation never leaves the file missing.
                    return read[1]
                if not self.database.exists() and environment.setting("DATABASE_URL"):
                    raise TallystickError(
                        "this needs the log's keys, which $TALLYSTICK_MASTER_KEY decrypts; `tallystick keys master` "
                        "prints it where the log was made or upgraded"
                    ) from None
                raise
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if not read or read[0] != stamp:
            self._read = read = stamp, self._read_secrets()
        return read[1]

    def stored_secrets(self) -> Secrets:
        """Whatever secret the environment has."""
        with explained(self.secrets_file):
            return Secrets.from_bytes(self.secrets_file.read_bytes(), self.secrets_file)

    def _read_secrets(self) -> Secrets:
        stored = self.stored_secrets()
        if secret_in_environment() not in (None, *stored.shared.versions):
            raise TallystickError(f"$TALLYSTICK_SECRET is not the secret of the log in {self.path}")
        return stored

    def keep_secrets(self, fresh: Secrets) -> None:
        replace(self.secrets_file, fresh.to_bytes())
        self._read = None


class _KeyFile(msgspec.Struct):
    key_id: str
    algorithm: Algorithm
    seed: bytes


def load_key(path: str | os.PathLike[str], *, create: bool = False, inherit_owner: bool = True) -> PrivateKey:
    """The private key in a file. With `create`, a new one is made if there is no file."""
    file = Path(path)
    with explained(file):
        if create and not file.exists():
            key = PrivateKey()
            create_once(
                file, msgspec.json.encode(_KeyFile(key.key_id, "ed25519", key.seed)), inherit_owner=inherit_owner
            )
        try:
            stored = msgspec.json.decode(environment.read_text(file), type=_KeyFile)
            return PrivateKey(stored.algorithm, stored.seed, key_id=stored.key_id)
        except (msgspec.DecodeError, ValueError):
            raise TallystickError(f"{file}: is not a Tallystick private key") from None


def make_folder(path: Path, *, inherit_owner: bool = True) -> None:
    """With any that lead to it, each its owner's alone, and each name on disk.

    Pass `inherit_owner=False` for a new top-level directory that will hold keys. Root must not give those to whoever
    owns the parent directory.
    """
    if not path.is_dir():
        if not path.parent.exists():
            make_folder(path.parent, inherit_owner=inherit_owner)
        with explained(path):
            path.mkdir(mode=0o700, exist_ok=True)
            if inherit_owner and (owner := _find_owner_to_inherit(path)):
                os.chown(path, *owner, follow_symlinks=False)
            sync(path.parent)


def create_once(path: Path, content: bytes, *, inherit_owner: bool = True) -> None:
    """Whole or not at all, and never over a file that is there."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.draft")
    replace(draft, content, inherit_owner=inherit_owner)
    with explained(path):
        with suppress(FileExistsError):
            path.hardlink_to(draft)
        draft.unlink()
        sync(path.parent)


def replace(path: Path, content: bytes, *, inherit_owner: bool = True) -> None:
    """After a crash the file is the old one or the new one. The caller is its only writer."""
    draft = path.with_suffix(".new")
    with explained(path):
        draft.unlink(missing_ok=True)  # One left behind might have other permissions.
        with open(draft, "xb", opener=partial(private, inherit_owner=inherit_owner)) as file:
            file.write(content)
            file.flush()
            sync_descriptor(file.fileno())  # The content, before the name points at it.
        draft.replace(path)
        sync(path.parent)  # The name.


def private(path: str | os.PathLike[str], flags: int, *, inherit_owner: bool = True) -> int:
    """Open `path`, with mode 0600 if it is created. A file that root creates gets the owner of its directory."""
    if not (inherit_owner and flags & os.O_CREAT and (owner := _find_owner_to_inherit(Path(path)))):
        return os.open(path, flags, 0o600)
    try:
        descriptor = os.open(path, flags | os.O_EXCL, 0o600)  # An existing file or link target never changes owner.
    except FileExistsError:
        if flags & os.O_EXCL:
            raise
        return os.open(path, flags & ~os.O_CREAT)
    try:
        os.fchown(descriptor, *owner)
    except OSError:
        os.close(descriptor)
        Path(path).unlink()
        raise
    return descriptor


def _find_owner_to_inherit(path: Path) -> tuple[int, int] | None:
    """Return the uid and gid of the parent of `path` if this process is root and the parent is another user's.

    That user could not open a private file that root leaves there. SQLite does the same for its -wal and -shm files.
    """
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return None
    parent_status = path.parent.stat()
    return (parent_status.st_uid, parent_status.st_gid) if parent_status.st_uid else None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """Flush a file to stable storage. On macOS, `fsync` alone leaves the data in the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl  # Windows, where `verify` imports this module, has none.

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # Network file systems offer nothing stronger than `fsync`.
                raise


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TallystickError(f"{path}: {error.strerror}") from None
