"""The collector's tokens. Only a hash of each is stored, and its tenant is encrypted."""

import re
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from typing import Any, Literal, get_args

from msgspec import Struct

from tallystick.contract import instants
from tallystick.contract.findings import Damaged, NoMatch, TallystickError
from tallystick.crypto.encryption import Cipher
from tallystick.home import Home
from tallystick.log.database import Database, open_database, place_of
from tallystick.log.server import Server

Scope = Literal["ingest", "read", "admin"]

_COLUMNS = "id, name, scopes, tenant, created_ms, revoked_ms"
UNREADABLE_TENANT = "(no held key decrypts it)"


class Grant(Struct, frozen=True):
    """What one token allows."""

    id: str
    name: str
    scopes: tuple[str, ...]
    tenant: str | None = None
    created_at: str = ""
    revoked_at: str | None = None

    def allows(self, scope: str) -> bool:
        return scope in self.scopes or "admin" in self.scopes


class Tokens:
    """Threads may share one. Each answer is as of now, so a revocation holds from the next request."""

    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        _ = home.secrets  # A home without the log's keys fails here, not at a request.
        self._database: Database | None = None

    def create(self, scopes: Iterable[str], *, tenant: str | None = None, name: str = "") -> tuple[str, Grant]:
        """The token, which cannot be had again."""
        listed = sorted(set(scopes))
        require_valid(listed, tenant, name)
        number = secrets.token_hex(6)
        token = f"tst_{number}_{secrets.token_hex(32)}"
        sealed = None if tenant is None else self._create_cipher().encrypt(tenant.encode())
        row = (number, name, " ".join(listed), sealed, now_ms(), None)
        with self._opened(write=True) as database:
            insert = f"INSERT INTO tokens (digest, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
            database.execute(insert, digest_of(token), *row)
        return token, self._grant(row)

    def find(self, token: str) -> Grant | None:
        """Looking up a hash takes a time that says nothing about the token."""
        return self._valid("digest", digest_of(token))

    def by_id(self, number: str) -> Grant | None:
        return self._valid("id", number)

    def _valid(self, column: str, value: object) -> Grant | None:
        with self._opened() as database:
            row = database.row(f"SELECT {_COLUMNS} FROM tokens WHERE {column} = ? AND revoked_ms IS NULL", value)
        return self._grant(row) if row else None

    def all(self) -> list[Grant]:
        with self._opened() as database:
            rows = database.rows(f"SELECT {_COLUMNS} FROM tokens ORDER BY created_ms, id")
            return [self._grant(row, is_listing=True) for row in rows]

    def revoke(self, which: str) -> None:
        """By its id, or by the token itself."""
        update = "UPDATE tokens SET revoked_ms = coalesce(revoked_ms, ?) WHERE id = ? OR digest = ?"
        with self._opened(write=True) as database:
            if not database.execute(
                update, now_ms(), which if which.isascii() and which.isalnum() else "", digest_of(which)
            ):
                raise NoMatch("there is no such token; `tallystick token list` has their ids")

    def reencrypt_tenants(self) -> None:
        """Move the tenants that are encrypted under the secret to the data key."""
        cipher = self._create_cipher()
        with self._opened(write=True) as database:
            for token_id, legacy in list(database.rows("SELECT id, tenant FROM tokens WHERE tenant IS NOT NULL")):
                if ciphertext := cipher.reencrypt_legacy(bytes(legacy)):
                    database.execute("UPDATE tokens SET tenant = ? WHERE id = ?", ciphertext, token_id)

    def close(self) -> None:
        with self._lock:
            database, self._database = self._database, None
            if database:
                database.close()

    @contextmanager
    def connected(self) -> Iterator[Database]:
        """One of a server's pool, or else the one to the file, for one thread at a time."""
        if not self._database and isinstance(place := place_of(self._home), Server):
            with closing(open_database(place)) as pooled:
                yield pooled
            return
        with self._lock:
            self._database = self._database or open_database(self._home.database)
            yield self._database

    @contextmanager
    def _opened(self, *, write: bool = False) -> Iterator[Database]:
        with self.connected() as database, database.transaction(write=write):
            yield database

    def _create_cipher(self) -> Cipher:
        keys = self._home.secrets
        return keys.create_cipher("tokens", keys.pseudonyms.derived_key("tokens"))

    def _decrypt_tenant(self, token_id: str, ciphertext: bytes, *, is_listing: bool) -> str:
        keys = self._home.secrets
        legacy_key = keys.pseudonyms.derived_key("tokens") if keys.needs_reencryption else None
        if (tenant := Cipher("tokens", keys.data_keys, legacy_key).decrypt(ciphertext)) is None:
            if is_listing:
                return UNREADABLE_TENANT
            raise Damaged(
                f"the tenant of token {token_id} is not encrypted under a key of {self._home.path}; revoke it"
            )
        return tenant.decode()

    def _grant(self, row: Any, *, is_listing: bool = False) -> Grant:
        number, name, scopes, sealed, created, revoked = row
        tenant = None if sealed is None else self._decrypt_tenant(number, bytes(sealed), is_listing=is_listing)
        return Grant(number, name, tuple(scopes.split()), tenant, _text(created), revoked and _text(revoked))


def require_valid(scopes: Collection[str], tenant: str | None, name: str) -> None:
    if not scopes or not set(scopes) <= set(get_args(Scope)):
        raise TallystickError(f"a token's scopes are among {', '.join(get_args(Scope))}")
    if not re.fullmatch(r"[\w .@/-]{0,64}", name):
        raise TallystickError("a token's name is up to 64 letters, digits, spaces and ._@/-")
    if tenant is not None and not (0 < len(tenant) <= 1024 and tenant.isprintable() and tenant[:7] != "sha256:"):
        raise TallystickError("a token's tenant is the tenant's raw id, of 1 to 1,024 printable characters")


def digest_of(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def now_ms() -> int:
    return time.time_ns() // instants.MILLISECOND


def _text(milliseconds: int) -> str:
    return instants.to_text(milliseconds * instants.MILLISECOND)
