"""Opens the claim tables in a directory, on a server or in an action's database, and copies them."""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import apsw

from tallystick.contract.findings import Damaged, TallystickError
from tallystick.files import read_text
from tallystick.home import ADDRESS_FILE, CLAIMS_FILE, create_once, explained, make_folder, private, sync
from tallystick.log.claim_schema import TABLES
from tallystick.log.claim_tables import Tables
from tallystick.log.connections import connect, disconnect
from tallystick.log.locks import locked
from tallystick.log.server import Server
from tallystick.log.sqlite import use_wal

STORE_FILE = "postgres-claims"
"""The random name of the claims that a folder has used on a server."""

_COPIED_AT_ONCE = 500


def in_a_target(connection: Any) -> Tables:
    """In the database that an action changes."""
    if (psycopg := sys.modules.get("psycopg")) and isinstance(connection, psycopg.Connection):
        from tallystick.log.postgres.claims import InATarget

        return InATarget(connection)
    if sys.version_info >= (3, 12) and isinstance(mode := getattr(connection, "autocommit", None), bool):
        connection.autocommit = True  # With False a transaction is always open, and with True `rollback` does nothing.
        connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
        connection.isolation_level = None if mode else "DEFERRED"
    return Tables(connection)


def on_a_server(server: Server) -> Tables:
    """In just that schema."""
    from tallystick.log.postgres.claims import OnAServer

    return OnAServer(server)


def adopt(server: Server, folder: Path | None, key: bytes) -> Tables:
    """The server's. A folder that has had some takes no others, since without those a retry pays again."""
    tables, owner = on_a_server(server.for_claims), sha256(b"owner " + key).hexdigest()
    if folder and (folder / ADDRESS_FILE).exists() and not tables.has("tallystick_claims"):
        raise Damaged(f"{server}: lacks the claims of {folder}, which were in {Server.noted_in(folder)}")
    tables.prepare()
    with tables.transaction():
        if not (found := tables.rows("SELECT id, owner FROM tallystick_store")):
            found = tables.rows("INSERT INTO tallystick_store VALUES (?, ?) RETURNING *", os.urandom(16).hex(), owner)
    store, its_owner = found[0]
    if its_owner != owner:  # They would be another log's, and its outbox would be delivered to this one.
        raise TallystickError(f"{server}: has the claims of a log with another secret; give this one its own `schema`")
    if folder:
        server.note_in(folder)
        if not (folder / STORE_FILE).exists():
            create_once(folder / STORE_FILE, store.encode())
        if read_text(folder / STORE_FILE).strip() != store:
            raise Damaged(
                f"{server}: lacks the claims of {folder}, and has others in their place; "
                f"if you have copied them there, remove {folder / STORE_FILE}"
            )
    return tables


def in_a_folder(folder: Path) -> Tables:
    """They are made if they are not there. The caller disconnects."""
    path = folder / CLAIMS_FILE
    make_folder(folder)
    with locked(folder / "lock"):  # Changing the journal mode does not wait its turn.
        if not path.exists():
            with explained(path):
                os.close(private(path, os.O_CREAT))
                sync(folder)
        tables = Tables(connect(path), path)
        use_wal(tables.connection, path)
        tables.rows("PRAGMA secure_delete = ON; PRAGMA fullfsync = ON")
        tables.prepare()
    return tables


@contextmanager
def existing(place: Path | Server, mode: str) -> Iterator[Tables]:
    """A folder of claims, the SQLite file of an action that has one, or a server. `mode` is "ro" or "rw"."""
    if isinstance(place, Path) and not (place / CLAIMS_FILE).exists() and (noted := Server.noted_in(place)):
        place = noted.for_claims
    with _connected(place, mode) as tables:
        if not tables.has("tallystick_openings"):
            raise TallystickError(f"{tables.name}: holds no openings, so no action has used it")
        yield tables


@contextmanager
def _connected(place: Path | Server, mode: str) -> Iterator[Tables]:
    """With the SQLite that is likely to have it open here, since closing it from another would drop its locks."""
    if isinstance(place, Server):
        yield on_a_server(place)
        return
    file = place / CLAIMS_FILE if place.is_dir() else place
    if not file.is_file():
        hint = "; an action with a `database` keeps its openings in that file" if place.is_dir() else ""
        raise TallystickError(f"{file}: no such file{hint}")
    with explained_as(file):
        if file.name == CLAIMS_FILE:
            ours = connect(file)
            try:
                ours.pragma("secure_delete", True)
                yield Tables(ours, file)
            finally:
                disconnect(ours)
        else:
            uri = f"{file.absolute().as_uri()}?mode={mode}"
            with closing(sqlite3.connect(uri, timeout=30, uri=True, isolation_level=None)) as theirs:
                theirs.execute("PRAGMA secure_delete = ON").fetchall()
                yield Tables(theirs, file)


@contextmanager
def explained_as(file: Path) -> Iterator[None]:
    try:
        yield
    except (apsw.Error, sqlite3.Error) as error:
        raise TallystickError(f"{file}: {error}") from None


def copy_claims(source: Tables, target: Tables) -> None:
    """All or none. The target may have others' rows, and these from an earlier attempt, but none that contradicts."""
    with source.transaction(write=False), target.transaction():
        for table, (key, rest) in TABLES.items():
            names, by_age = ", ".join((*key, *rest)), " ORDER BY rowid" * (table == "tallystick_openings")
            insert = f"INSERT INTO {table} ({names}) VALUES ({', '.join('?' * len(names.split()))})"
            first, width = key[0], len(key)
            rows = source.stream(f"SELECT {names} FROM {table}{by_age}") if source.has(table) else iter(())
            while some := list(islice(rows, _COPIED_AT_ONCE)):
                listing = f"SELECT {names} FROM {table} WHERE {first} IN ({', '.join('?' * len(some))})"
                there = {row[:width]: row for row in target.rows(listing, *(row[0] for row in some))}
                if any(there.get(row[:width], row) != row for row in some):
                    raise TallystickError(f"{target.name} and {source.name} have different claims on one operation")
                if new := [row for row in some if row[:width] not in there]:
                    target.run_for_each(insert, new)
