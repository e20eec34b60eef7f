"""The log's format in SQLite, as steps for `log.migrator`. docs/formats.md describes the result."""

from typing import Any

from tallystick.log.migrator import Migration

TABLES = (
    *("chunks", "runs", "dictionaries", "nodes", "summaries", "fingerprints", "mentions"),
    *("tokens", "owners", "cursors"),
)


def _index_resources(database: Any) -> None:
    from tallystick.log.resources import fill_index  # It needs the module that imports this one.

    fill_index(database)


def add_sequence_numbers(database: Any) -> None:
    from tallystick.log.sequence_migration import fill_sequence_numbers  # It needs the module that imports this one.

    fill_sequence_numbers(database)


MIGRATIONS: list[Migration] = [
    """
    -- The log itself: consecutive leaves of one run that arrived together.
    CREATE TABLE chunks (
        leaf INTEGER PRIMARY KEY,
        run INTEGER NOT NULL,
        received_ms INTEGER NOT NULL,
        dictionary INTEGER NOT NULL,
        hashes BLOB NOT NULL,
        heads BLOB NOT NULL,
        own_types TEXT NOT NULL,
        body BLOB NOT NULL,
        confidential BLOB NOT NULL
    ) STRICT;
    CREATE INDEX chunks_by_run ON chunks (run);

    -- What it takes to read a chunk.
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        run_id BLOB NOT NULL UNIQUE,
        started_us INTEGER NOT NULL,
        names BLOB NOT NULL,
        confidential_names BLOB NOT NULL
    ) STRICT;
    CREATE INDEX runs_by_start ON runs (started_us);
    CREATE TABLE dictionaries (
        id INTEGER PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,
        content BLOB NOT NULL
    ) STRICT;

    -- Derived from the chunks, and derived again by each audit.
    CREATE TABLE nodes (id INTEGER PRIMARY KEY, hash BLOB NOT NULL) STRICT;
    CREATE TABLE summaries (
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL,
        last_chunk INTEGER NOT NULL,
        dictionary INTEGER NOT NULL,
        facts BLOB NOT NULL
    ) STRICT;
    CREATE INDEX summaries_by_run ON summaries (run);
    CREATE TABLE fingerprints (
        run INTEGER NOT NULL,
        fingerprint BLOB NOT NULL,
        PRIMARY KEY (run, fingerprint)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE mentions (
        name INTEGER NOT NULL,
        run INTEGER NOT NULL,
        PRIMARY KEY (name, run)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX mentions_by_run ON mentions (run);
    """,
    """
    -- Who may use the collector. None of this is evidence.
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,
        name TEXT NOT NULL,
        scopes TEXT NOT NULL,
        tenant BLOB,
        created_ms INTEGER NOT NULL,
        revoked_ms INTEGER
    ) STRICT;
    CREATE TABLE owners (run INTEGER PRIMARY KEY, tenant BLOB NOT NULL) STRICT;
    """,
    _index_resources,
    """
    -- How far `retain` has got with each rule. Losing a row only makes it look again.
    CREATE TABLE cursors (rule TEXT PRIMARY KEY, leaf INTEGER NOT NULL) STRICT;
    """,
    add_sequence_numbers,
]

OLDEST_READ_ONLY_FORMAT = 4
"""A read-only file of this format or a later one is read without migration. Raise it if a new step rules that out."""
