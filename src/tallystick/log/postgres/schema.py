"""The log's tables in PostgreSQL: those of `log.migrations`, column for column, and three that homes share.

Each is written as the server describes it, which is how an audit tells that it has not been altered.
"""

from tallystick.log.migrations import add_sequence_numbers
from tallystick.log.migrator import Migration
from tallystick.log.postgres.session import Session

_FORMAT_1_TABLES = {
    "chunks": "leaf bigint, run bigint, received_ms bigint, dictionary bigint, hashes bytea, heads bytea, "
    "own_types text, body bytea, confidential bytea, PRIMARY KEY (leaf)",
    "runs": "id bigint, run_id bytea, started_us bigint, names bytea, confidential_names bytea, "
    "PRIMARY KEY (id), UNIQUE (run_id)",
    "dictionaries": "id bigint, digest bytea, content bytea, PRIMARY KEY (id), UNIQUE (digest)",
    "nodes": "id bigint, hash bytea, PRIMARY KEY (id)",
    "summaries": "id bigint, run bigint, last_chunk bigint, dictionary bigint, facts bytea, PRIMARY KEY (id)",
    "fingerprints": "run bigint, fingerprint bytea, PRIMARY KEY (run, fingerprint)",
    "mentions": "name bigint, run bigint, PRIMARY KEY (name, run)",
    "tokens": "id text, digest bytea, name text, scopes text, tenant bytea NULL, created_ms bigint, "
    "revoked_ms bigint NULL, PRIMARY KEY (id), UNIQUE (digest)",
    "owners": "run bigint, tenant bytea, PRIMARY KEY (run)",
    "cursors": "rule text, leaf bigint, PRIMARY KEY (rule)",
    "shared": "name text, content bytea, PRIMARY KEY (name)",
    "erasures": "id bigint, line bytea, PRIMARY KEY (id)",
    "sessions": "digest bytea, token text, ends_ms bigint, PRIMARY KEY (digest)",
    "format": "version bigint, PRIMARY KEY (version)",
}
_FORMAT_1_INDEXES = {
    "chunks_by_run": ("chunks", "run, leaf"),
    "runs_by_start": ("runs", "started_us, id"),
    "summaries_by_run": ("summaries", "run, id"),
    "mentions_by_run": ("mentions", "run"),
}
TABLES, INDEXES = _FORMAT_1_TABLES, _FORMAT_1_INDEXES
"""The current format, which is the result of all `MIGRATIONS`."""
REWRITTEN = ("chunks", "runs", "summaries", "mentions", "owners")
"""By an erasure."""

_DESCRIBED = """
    WITH ours AS (SELECT * FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident(current_schema())))
    SELECT 'table ' || relname, concat_ws(', ',
        (SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod)
                || CASE WHEN attnotnull THEN '' ELSE ' NULL' END
                || CASE WHEN atthasdef OR attidentity != '' THEN ' DEFAULT' ELSE '' END, ', ' ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = ours.oid AND attnum > 0 AND NOT attisdropped),
        (SELECT string_agg(pg_get_constraintdef(oid), ', ' ORDER BY contype)
            FROM pg_constraint WHERE conrelid = ours.oid AND contype != 'n'),
        (SELECT 'inheritance' FROM pg_inherits WHERE ours.oid IN (inhrelid, inhparent) LIMIT 1),
        CASE WHEN relkind != 'r' OR relpersistence != 'p' OR relrowsecurity THEN 'not plain' END)
    FROM ours WHERE relkind NOT IN ('i', 'I')
    UNION ALL SELECT 'index ' || relname, regexp_replace(pg_get_indexdef(oid), ' ON [^ ]*[.]', ' ON ')
    FROM ours WHERE relkind IN ('i', 'I') AND oid NOT IN (SELECT conindid FROM pg_constraint)
    UNION ALL SELECT 'trigger ' || tgname, '' FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM ours)
    UNION ALL SELECT 'rule ' || rulename, '' FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM ours)
"""


def _parse_columns(definition: str) -> list[list[str]]:
    return [column.split() for column in definition.partition(", PRIMARY")[0].split(", ")]


def _build_index_sql(name: str, table: str, columns: str) -> str:
    return f"CREATE INDEX {name} ON {table} USING btree ({columns})"


def _build_creation_sql(tables: dict[str, str], indexes: dict[str, tuple[str, str]]) -> str:
    """The planner keeps no statistics on what can be erased, since they are copies of values.

    Nor on `run`: in a log of a few long runs, they would make it look for the charter by reading every chunk.
    """
    statements = []
    for table, definition in tables.items():
        statements.append(f"CREATE TABLE {table} ({definition})")
        changes = [f"ALTER {name} SET NOT NULL" for name, _, *nullable in _parse_columns(definition) if not nullable]
        for name, kind, *_ in _parse_columns(definition):
            changes += [f"ALTER {name} SET STATISTICS 0"] * (kind == "bytea" or name in ("run", "name"))
            changes += [f"ALTER {name} SET STORAGE EXTERNAL"] * (kind == "bytea")  # It is compressed already.
        statements.append(f"ALTER TABLE {table} {', '.join(changes)}")
    return "; ".join([*statements, *(_build_index_sql(name, *index) for name, index in indexes.items())])


MIGRATIONS: list[Migration] = [_build_creation_sql(_FORMAT_1_TABLES, _FORMAT_1_INDEXES), add_sequence_numbers]


def altered(database: Session) -> list[str]:
    defined = {(f"table {name}", definition) for name, definition in TABLES.items()}
    defined |= {(f"index {name}", _build_index_sql(name, *index)) for name, index in INDEXES.items()}
    return sorted({name for name, _ in defined ^ set(database.rows(_DESCRIBED))})


def corruption(database: Session) -> list[str]:
    """Reads each index and its table apart. The extension amcheck would do this, and needs a superuser."""
    keys = [(table, key.partition(")")[0]) for table, definition in TABLES.items() for key in definition.split("(")[1:]]
    found = []
    for table, key in (*keys, *INDEXES.values()):
        sums = []
        for order, by_table, by_index in (("", "on", "off"), (f"ORDER BY {key}", "off", "on")):
            database.execute(
                f"SET LOCAL enable_seqscan = {by_table}; SET LOCAL enable_indexscan = {by_index}; "
                f"SET LOCAL enable_indexonlyscan = {by_index}; SET LOCAL enable_sort = off"
            )
            read = f"SELECT {key} FROM {table} {order} OFFSET 0"
            sums.append(database.row(f"SELECT count(*), sum(hash_record_extended(each, 0)) FROM ({read}) each"))
        if sums[0] != sums[1]:
            found.append(f"the index of {table} on ({key}) does not match its table")
    database.execute("SET LOCAL enable_sort = on")
    return found
