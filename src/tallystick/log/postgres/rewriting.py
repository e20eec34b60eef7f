"""Rewrites tables with VACUUM FULL, because PostgreSQL does not overwrite the space that it frees."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import psycopg

from tallystick.log.claim_tables import Tables
from tallystick.log.postgres import upkeep
from tallystick.log.postgres.connections import connect, explained
from tallystick.log.postgres.session import Session
from tallystick.log.server import Server

_SCHEMA_OF_OPENINGS = """SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid = 'tallystick_openings'::regclass"""


def rewrite_tables(server: Server, table_names: Sequence[str]) -> bool:
    """Return False if old row versions remain."""
    with explained(server), closing(connect(server)) as connection:
        return _rewrite_tables(Session(connection), server.schema, table_names)


def rewrite_openings(tables: Tables) -> bool:
    """Return False if old row versions remain."""
    if isinstance(tables.name, Server):
        return rewrite_tables(tables.name, ["tallystick_openings"])
    schema = tables.rows(_SCHEMA_OF_OPENINGS)[0][0]
    with explained(tables.name), _in_autocommit(tables):
        return _rewrite_tables(Session(tables.connection), schema, ["tallystick_openings"])


@contextmanager
def _in_autocommit(tables: Tables) -> Iterator[None]:
    tables.connection.autocommit = True
    try:
        yield
    finally:
        tables.connection.autocommit = False


def _rewrite_tables(session: Session, schema: str, table_names: Sequence[str]) -> bool:
    """VACUUM FULL copies the rows that an older snapshot can see, so `upkeep.vacuum` first waits for those."""
    if not upkeep.vacuum(session, schema, table_names):
        return False
    try:
        session.execute(f"VACUUM FULL {', '.join(f'{upkeep.quoted(schema)}.{name}' for name in table_names)}")
    except (psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled):
        return False
    return True
