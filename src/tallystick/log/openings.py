"""The raw values behind a claim's pseudonyms. A service keeps them encrypted, outside the log, in rows that can go."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.encryption import Cipher
from tallystick.files import PathLike
from tallystick.home import ADDRESS_FILE, CLAIMS_FILE, SECRETS_FILE, Home
from tallystick.log.claim_locations import existing, on_a_server
from tallystick.log.claim_tables import Tables
from tallystick.log.database import Place, place_of
from tallystick.log.request_keys import create_request_cipher, read_directory_keys
from tallystick.log.server import DEFAULT_SCHEMA, Server, server_of

KEY_HINT = "add the state directory or home that stored it to --openings, or set $TALLYSTICK_REQUEST_KEY"


class Openings:
    """Each is the JSON of a `service.claims.Opening`."""

    def __init__(self, tables: Tables, get_cipher: Callable[[], Cipher]) -> None:
        self._tables, self._get_cipher = tables, get_cipher

    def of(self, operation: str) -> dict[int, bytes]:
        """Return the openings by the claim's generation. One that no held key decrypts is `b""`."""
        rows = self._tables.rows("SELECT generation, sealed FROM tallystick_openings WHERE operation = ?", operation)
        return {row[0]: self._get_cipher().decrypt(bytes(row[1])) or b"" for row in rows}

    def keep(self, operation: str, generation: int, subject: str | None, text: bytes) -> None:
        self._tables.rows(
            """INSERT INTO tallystick_openings (operation, generation, subject, sealed) VALUES (?, ?, ?, ?)
            ON CONFLICT (operation, generation) DO UPDATE SET subject = excluded.subject, sealed = excluded.sealed""",
            *(operation, generation, subject, self._get_cipher().encrypt(text)),
        )


def places_of(named: Iterable[PathLike | Server]) -> list[Place]:
    """One may be given in place of a list."""
    places: list[Place] = []
    for each in [named] if isinstance(named, str | Path) else named:
        if isinstance(each, str) and "://" in each:
            places += _on(Server.parse(each, "the URL of a store of openings"))
        else:
            places.append(each if isinstance(each, Server) else _resolve_home(Path(each)))
    return places


def _resolve_home(path: Path) -> Path:
    """A home stands for its `effects/`."""
    is_home = not (path / CLAIMS_FILE).exists() and ((path / "effects").is_dir() or (path / SECRETS_FILE).exists())
    return path / "effects" if is_home else path


def _on(server: Server) -> list[Server]:
    """A service's own, and those of actions that change the database: in the URL's schema, or else in `public`."""
    theirs = replace(server, schema="public") if server.schema == DEFAULT_SCHEMA else server
    found = [each for each in (server.for_claims, theirs) if on_a_server(each).has("tallystick_openings")]
    return found or [theirs]


def stores_of(home: Home, named: list[Place]) -> list[Place]:
    """Return each store once, with the home's own if it has one."""
    stores = [_resolve_store(each) for each in (*named, claims_of(home)) if each and not _holds_only_keys(each)]
    return list(dict.fromkeys(stores))


def _holds_only_keys(location: Place) -> bool:
    """A service or a home whose actions all have a `database` has no store in its directory."""
    if isinstance(location, Server) or any((location / name).exists() for name in (CLAIMS_FILE, ADDRESS_FILE)):
        return False
    return bool(read_directory_keys(location.absolute()))


def _resolve_store(location: Place) -> Place:
    if isinstance(location, Server):
        return location
    server = None if (location / CLAIMS_FILE).exists() else Server.noted_in(location)
    return server.for_claims if server else location.absolute()


def create_cipher_for_stores(home: Home, named: list[Place]) -> Cipher:
    """Return a cipher with the request keys of the home and of each `named` directory, for use in any store."""
    paths = (each.absolute() for each in named if isinstance(each, Path))
    directories = [path.parent if path.name == CLAIMS_FILE else path for path in paths]
    return create_request_cipher([home.effects, *directories], home.secrets.pseudonyms)


def claims_of(home: Home) -> Place | None:
    if home.claims.exists():
        return home.effects
    return place.for_claims if isinstance(place := _server_of(home), Server) else None


def _server_of(home: Home) -> Place:
    return (None if home.is_a_copy else server_of(home.claims)) or place_of(home)


def find_openings(home: Home, named: list[Place], operations: Collection[str]) -> list[Json]:
    """Return the openings of `operations` from the `named` stores and the home's own.

    Raises:
        TallystickError: A store has one of them under a key that is not held.
    """
    cipher = create_cipher_for_stores(home, named)
    found: list[Json] = []
    for store in stores_of(home, named):
        with existing(store, "ro") as tables:
            for operation in operations:
                plaintexts = Openings(tables, lambda: cipher).of(operation).values()
                if plaintexts and not any(plaintexts):
                    raise TallystickError(f"{tables.name}: no held key decrypts the opening of {operation}; {KEY_HINT}")
                found += map(msgspec.json.decode, filter(None, plaintexts))
    return found


class Kept(NamedTuple):
    """One opening, as an erasure sees it."""

    row: int
    opening: Json
    """Empty if no held key decrypts it."""
    is_in_doubt: bool
    """Only these raw values can still settle its claim."""
    first_sent: int
    terms: Json
    """The claim's run id, action and pseudonyms, which need no key."""
    subject_hash: str | None
    ciphertext: bytes


class Shelf:
    """A store of openings, opened to erase from."""

    def __init__(self, tables: Tables, cipher: Cipher) -> None:
        self.name, self._tables, self._cipher = str(tables.name), tables, cipher

    def __iter__(self) -> Iterator[Kept]:
        """Yield the rows that a held key decrypts."""
        return (kept for kept in self.iter_all_rows() if kept.opening)

    def iter_all_rows(self) -> Iterator[Kept]:
        """Oldest first. Rows may be deleted meanwhile."""
        query = """SELECT o.rowid, sealed, o.subject, state, claim FROM tallystick_openings o
            JOIN tallystick_claims USING (operation, generation) WHERE o.rowid > ? ORDER BY o.rowid LIMIT 100"""
        row_id = 0
        while rows := self._tables.rows(query, row_id):
            for row_id, stored, subject_hash, state, claim_json in rows:
                claim, ciphertext = msgspec.json.decode(claim_json), bytes(stored)
                opening = msgspec.json.decode(self._cipher.decrypt(ciphertext) or b"{}")
                yield Kept(
                    row_id, opening, state == "doubt", claim["first_sent"], claim["subject"], subject_hash, ciphertext
                )

    def has_handled(self, issuer: str, operation: str, intent_ids: Iterable[str]) -> bool:
        """Return whether this is the store in which `issuer` claimed `operation`, or refused one of its intents."""
        for (claim_json,) in self._tables.rows("SELECT claim FROM tallystick_claims WHERE operation = ?", operation):
            receipt = msgspec.json.decode(claim_json).get("service_receipt")
            if not receipt or receipt["issuer"] == issuer:
                return True
        query = "SELECT 1 FROM tallystick_tombstones WHERE intent = ?"
        return any(self._tables.rows(query, intent_id) for intent_id in intent_ids)

    def has_commit_by(self, issuer: str) -> bool:
        query = "SELECT 1 FROM tallystick_claims WHERE state = 'committed' AND replace(claim, ?, '') != claim"
        return bool(self._tables.rows(f"{query} LIMIT 1", f'"issuer":{msgspec.json.encode(issuer).decode()}'))

    def has_opening(self, operation: str) -> bool:
        return bool(self._tables.rows("SELECT 1 FROM tallystick_openings WHERE operation = ?", operation))

    def delete(self, kept: Kept) -> None:
        self._tables.rows("DELETE FROM tallystick_openings WHERE rowid = ?", kept.row)

    def replace(self, kept: Kept, opening: Json) -> None:
        ciphertext = self._cipher.replace_plaintext(kept.ciphertext, msgspec.json.encode(opening))
        self._tables.rows("UPDATE tallystick_openings SET sealed = ? WHERE rowid = ?", ciphertext, kept.row)

    def scrub(self) -> bool:
        return self._tables.scrub()


@contextmanager
def shelf_of(place: Place, cipher: Cipher) -> Iterator[Shelf]:
    with existing(place, "rw") as tables:
        yield Shelf(tables, cipher)
