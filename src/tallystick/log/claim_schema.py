"""The claim store's format, as steps for `log.migrator`. `service.claims` says what the rows mean.

The SQL is what SQLite and PostgreSQL have in common, apart from `BLOB`. Statements are separated by semicolons, so no
comment may contain one.
"""

from tallystick.log.migrator import Migration

TABLES = {
    "tallystick_claims": (("operation", "generation"), ("state", "claim")),
    "tallystick_tombstones": (("intent",), ("stop_reason",)),
    "tallystick_rejections": (("terms",), ("rejected_ms",)),
    "tallystick_outbox": (("id",), ("record",)),
    "tallystick_openings": (("operation", "generation"), ("subject", "sealed")),
    "tallystick_custody": (("operation",), ("custodian",)),
}
"""For each table that is copied with the claims: its key columns, and its other columns."""

MIGRATIONS: list[Migration] = [
    """
    CREATE TABLE IF NOT EXISTS tallystick_format (version INT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS tallystick_claims (
        operation TEXT, generation BIGINT, state TEXT NOT NULL, claim TEXT NOT NULL, PRIMARY KEY (operation, generation)
    );
    CREATE INDEX IF NOT EXISTS tallystick_doubts ON tallystick_claims (state) WHERE state = 'doubt';
    CREATE TABLE IF NOT EXISTS tallystick_tombstones (intent TEXT, stop_reason TEXT NOT NULL, PRIMARY KEY (intent));
    CREATE TABLE IF NOT EXISTS tallystick_rejections (terms TEXT, rejected_ms BIGINT NOT NULL, PRIMARY KEY (terms));
    CREATE TABLE IF NOT EXISTS tallystick_outbox (id TEXT, record TEXT NOT NULL, PRIMARY KEY (id));
    CREATE TABLE IF NOT EXISTS tallystick_openings (
        operation TEXT, generation BIGINT, subject TEXT, sealed BLOB NOT NULL, PRIMARY KEY (operation, generation)
    );
    CREATE TABLE IF NOT EXISTS tallystick_custody (operation TEXT, custodian TEXT NOT NULL, PRIMARY KEY (operation))
    """,
    # Nothing of this step is copied. The columns index the claim's JSON, and `service.claim_index` fills them.
    """
    CREATE TABLE tallystick_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    ALTER TABLE tallystick_claims ADD action TEXT;
    ALTER TABLE tallystick_claims ADD key_scheme TEXT;
    ALTER TABLE tallystick_claims ADD folded_key TEXT;
    ALTER TABLE tallystick_claims ADD folded_resource TEXT;
    ALTER TABLE tallystick_claims ADD sequence BIGINT;
    CREATE INDEX tallystick_claims_by_key ON tallystick_claims (folded_key);
    CREATE INDEX tallystick_claims_by_resource ON tallystick_claims (folded_resource, sequence);
    CREATE INDEX tallystick_keyed_claims ON tallystick_claims (key_scheme) WHERE key_scheme = 'keyed';
    CREATE INDEX tallystick_prepared_claims ON tallystick_claims (state) WHERE state = 'prepared';
    DROP INDEX IF EXISTS tallystick_doubts;
    CREATE INDEX tallystick_doubts ON tallystick_claims (state, folded_resource) WHERE state = 'doubt'
    """,
]
