"""What the tests of erasure share: a clock to move, and a search of everything that a home holds."""

import time
from datetime import UTC, datetime

import zstandard

from tallystick import Charter, Log, Recorder, Retention, verify
from tallystick.log.clock_history import ClockHistory
from tallystick.log.store import Run

from databases import rows_of
from payments import Payments, attempt
from support import sql

DAY = 86_400
THEIRS = {"tenant": "shop-1", "subject": "customer-1"}


def a_run(home, order, who=THEIRS, payments=None):
    with Recorder(home) as recorder:
        return attempt(recorder, (payments or Payments()).action(), who=who, resource=order)


def erase(log):
    return Retention(log).erase("customer-1", tenant="shop-1", request="DSR-1")


def their_pseudonym(log):
    return [log.pseudonyms.of("subject", "customer-1", tenant="shop-1")]


class Clock:
    """Skipped time counts as elapsed, as it does under a running collector. With `is_jumping` it is a clock error."""

    def __init__(self, monkeypatch, *, is_jumping=False):
        self._ahead, real = 0, time.time_ns
        if not is_jumping:
            monkeypatch.setattr(ClockHistory, "list_gaps", lambda *_: ())
        monkeypatch.setattr(time, "time_ns", lambda: real() + self._ahead)

    def skip(self, days):
        self._ahead += int(days * DAY * 10**9)

    def go_to(self, *date):
        self._ahead += int(datetime(*date, tzinfo=UTC).timestamp() * 10**9) - time.time_ns()


def set_charter(log, **tables):
    kept = {name: value for name, value in log.charter.document.items() if name not in ("retention", "sampling")}
    Log.init(log.home, charter=Charter(kept | tables))


def stored_blobs(log):
    """Pieces of the rows that can hold something confidential, to look for in the files once they are rewritten."""
    queries = ("SELECT confidential FROM chunks", "SELECT confidential_names FROM runs", "SELECT facts FROM summaries")
    return {row[0][-24:] for query in queries for row in sql(log, query) if len(row[0]) > 32}


def everything_in(log):
    """Every file as it is, and every compressed blob and dictionary unpacked."""
    texts = [path.read_bytes() for path in log.home.rglob("*") if path.is_file()] + rows_of(log.home)
    texts += [zstandard.decompress(content) for (content,) in sql(log, "SELECT content FROM dictionaries")]
    with log.snapshot() as store:
        numbers = [number for (number,) in sql(log, "SELECT DISTINCT run FROM chunks")]
        loaded = store.summaries(numbers)
        texts += [repr(summary).encode() for _, summary in loaded.values()]
        for run in (*(run for run, _ in loaded.values()), *(Run.stream(number) for number in numbers if number < 0)):
            texts += [entry.body + entry.confidential for _, entry in store.entries(run)]
    return b"\n".join(texts)


def found_in(log, pseudonyms):
    """Those that are anywhere in the home, as text or as bytes."""
    everything = everything_in(log)
    return {each for each in pseudonyms if each[7:].encode() in everything or bytes.fromhex(each[7:]) in everything}


def assert_lawful(log):
    assert log.audit(workers=1).findings == []
    for run in log.runs():
        verdict = verify(log.bundle(run.run_id), log.trust)
        assert (verdict.intact, verdict.ok) == (True, run.ok), verdict.findings


def conduct(log):
    """Each run's verdict, apart from the values that can be erased."""
    erasable = ("tenant", "cost_usd", "unpriced_calls")
    return {run.run_id: {k: v for k, v in run.to_json().items() if k not in erasable} for run in log.runs()}
