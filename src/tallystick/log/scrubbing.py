"""Gets erased bytes out of a SQLite database's files."""

import time
from typing import Any

_TRIES = 20


def scrub(connection: Any) -> bool:
    """Copies the zeroed pages over the old ones, and empties the write-ahead log. False if a reader prevents that.

    In short tries, since writers wait for as long as each one does.
    """
    connection.execute("PRAGMA busy_timeout = 100").fetchall()
    try:
        for _ in range(_TRIES):
            if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                return True
            time.sleep(0.1)
        return False
    finally:
        connection.execute("PRAGMA busy_timeout = 30000").fetchall()
