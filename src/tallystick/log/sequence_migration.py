"""The migration step that adds each run's sequence numbers to its stored summary."""

from contextlib import suppress

from tallystick.log.database import Database
from tallystick.log.store import RUN_COLUMNS, Run, Store, Unreadable

_PAGE_SIZE = 1000
_LAST_PARTS = f"""SELECT {RUN_COLUMNS}, summaries.id, dictionary, facts FROM runs
    JOIN summaries ON summaries.id = (SELECT max(id) FROM summaries WHERE run = runs.id)
    WHERE runs.id > ? ORDER BY runs.id LIMIT {_PAGE_SIZE}"""


def fill_sequence_numbers(database: Database) -> None:
    """Derive only `Summary.sequence_numbers`, so that `audit` still reports any other change to a summary.

    A run that cannot be read is skipped, and `audit` reports it too.
    """
    store, last_run_number = Store(database), 0
    while rows := list(database.rows(_LAST_PARTS, last_run_number)):
        for row in rows:
            last_run_number, (part_id, dictionary, stored_facts) = row[0], row[5:]
            with suppress(Unreadable):
                run = Run.from_row(row)
                if part := store.open_part(run, dictionary, stored_facts):
                    part.sequence_numbers = store.derive_sequence_numbers(run)
                    facts = store.pack_summary(run, dictionary, part)
                    database.execute("UPDATE summaries SET facts = ? WHERE id = ?", facts, part_id)
