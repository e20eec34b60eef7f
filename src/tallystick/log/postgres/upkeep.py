"""What the log's tables and the claims' both need done."""

import time
from collections.abc import Sequence

from tallystick.log.postgres.session import Session

_TRIES = 20

# Whatever can still see a row as it was before a transaction: a session, a standby, a slot, a prepared transaction.
# An autovacuum worker is recognised by having no role, because `backend_type` is NULL to an unprivileged role.
_IS_HELD_BACK = """SELECT EXISTS (SELECT FROM (
        SELECT backend_xmin FROM pg_stat_activity
            WHERE pid != pg_backend_pid() AND (datname = current_database() OR datname IS NULL)
            AND usesysid IS NOT NULL
        UNION ALL SELECT backend_xid FROM pg_stat_activity WHERE datname = current_database() AND usesysid IS NOT NULL
        UNION ALL SELECT xmin FROM pg_replication_slots
        UNION ALL SELECT transaction FROM pg_prepared_xacts WHERE database = current_database()
    ) holders (since) WHERE age(since) > age(?::text::xid))"""
_MAY_VACUUM = """SELECT pg_has_role(relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE') FROM pg_class, pg_database
    WHERE pg_class.oid = to_regclass(?) AND datname = current_database()"""


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def has_table(session: Session, schema: str, table: str) -> bool:
    """By a query, since the catalog's cache can be older than a lock that was just granted."""
    return bool(session.row("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = ?", schema, table))


def make_schema(session: Session, schema: str) -> None:
    """IF NOT EXISTS would take the right to make one even where an administrator has."""
    if not session.row("SELECT 1 FROM pg_namespace WHERE nspname = ?", schema):
        session.execute(f"CREATE SCHEMA {quoted(schema)}")


def vacuum(session: Session, schema: str, tables: Sequence[str]) -> bool:
    """False if the old rows are still there: an older snapshot keeps them, or this role does not own them."""
    (now,) = session.row("SELECT (pg_snapshot_xmax(pg_current_snapshot())::text::bigint % 4294967296)::text")
    named = [f"{quoted(schema)}.{table}" for table in tables]
    for _ in range(_TRIES):
        if not session.row(_IS_HELD_BACK, now)[0]:
            session.execute(f"VACUUM (TRUNCATE off) {', '.join(named)}")  # Truncating would lock the writers out.
            return all(session.row(_MAY_VACUUM, table)[0] for table in named)
        time.sleep(0.1)
    return False
