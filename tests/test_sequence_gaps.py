"""A gap in a run's sequence numbers makes its trace incomplete, whatever numbers repeat."""

from contextlib import closing

import msgspec
import pytest
from hypothesis import given, strategies as st

from tallystick import Log, Retention, verify
from tallystick.evidence.erasure import as_text
from tallystick.evidence.sequence import SequenceNumbers
from tallystick.home import Home
from tallystick.log.database import open_database, place_of
from tallystick.log.migrations import add_sequence_numbers
from tallystick.log.store import Store

from forgetting import Clock, set_charter
from payments import attempt, raising
from support import checks, sql
from traffic import Run

GAP = "its sequence numbers show 1 more record"


def get_notes(log, run):
    return [note.message for note in log.show(run.id).verdict.notes]


def create_run_with_gap(shop):
    """Return an ended run that lacks the record with sequence number 3, and that record."""
    run = Run(shop)
    run.state("received")
    run.inference()
    lost_record = run.inference()
    run.end("completed").records.remove(lost_record)
    return run, lost_record


def repeat_record(run, index):
    run.records.append(run.records[index] | {"span_id": "ab" * 8})


@given(st.lists(st.lists(st.integers(0, 20))), st.integers(0, 25))
def test_ranges_equal_a_set_for_any_order_and_grouping(groups, last_number):
    merged, ordered, numbers = SequenceNumbers(), SequenceNumbers(), {number for group in groups for number in group}
    for group in groups:
        part = SequenceNumbers()
        for number in group:
            part.add_range(number, number + 1)
        merged.merge(part)
    for number in sorted(numbers):
        ordered.add_range(number, number + 1)
    assert merged == ordered
    assert merged.count_missing(last_number) == len(set(range(1, last_number + 1)) - numbers)


@pytest.mark.parametrize("repeated_index", [0, 1], ids=["transition", "inference"])
@pytest.mark.parametrize("one_append_each", [False, True])
def test_repeated_number_hides_no_gap_in_the_log_or_in_a_bundle(log, shop, repeated_index, one_append_each):
    run, lost_record = create_run_with_gap(shop)
    repeat_record(run, repeated_index)
    for batch in [[record] for record in run.records] if one_append_each else [run.records]:
        log.append(*batch)
    assert get_notes(log, run) == [note.message for note in verify(log.bundle(run.id), log.trust).notes] == [GAP]
    log.append(lost_record)
    assert log.show(run.id).verdict.complete
    assert log.audit(workers=1).ok


def test_verification_with_the_missing_number_hides_no_gap(log, shop):
    run, lost_record = create_run_with_gap(shop)
    run.verification("accepted", sequence=lost_record["sequence"])
    log.append(*run.records)
    assert get_notes(log, run) == [GAP]


def test_transition_numbered_past_the_last_event_hides_no_gap(log, shop):
    run, _ = create_run_with_gap(shop)
    run.state("received")
    log.append(*run.records)
    assert get_notes(log, run) == [GAP]


def test_records_from_reconcile_keep_a_run_complete_and_hide_no_gap(recorder, own_log, payments, tmp_path):
    run, _ = attempt(recorder, payments.action(commit=raising(TimeoutError()), timeout=0.05))
    recorder.reconcile(payments.action(void=lambda _: True), older_than=0)
    trace = own_log.show(run.id)
    assert trace.verdict.complete
    with Log.init(tmp_path / "copy") as copy:
        copy.append(*(event for _, event in trace.events if event.get("phase") != "unknown"))
        assert GAP in get_notes(copy, run)


@pytest.fixture
def released_format(monkeypatch):
    """Until it is undone, summaries and erasure records are stored without sequence numbers, as they were released."""

    def drop_sequence_numbers(summary):
        return msgspec.to_builtins(summary)[:-1]

    pack_summary = Store.pack_summary
    with monkeypatch.context() as patch:
        patch.setattr(
            Store,
            "pack_summary",
            lambda store, run, number, summary: pack_summary(store, run, number, drop_sequence_numbers(summary)),
        )
        patch.setattr("tallystick.evidence.erasure.as_text", lambda summary: as_text(drop_sequence_numbers(summary)))
        yield patch


def migrate(log, released_format):
    released_format.undo()
    log.close()
    with closing(open_database(place_of(Home(log.home)), "write")) as database, database.transaction(write=True):
        add_sequence_numbers(database)
    released_format.setattr(Store, "derive_sequence_numbers", raising(AssertionError("the numbers were not stored")))
    return Log(log.home)


def test_unmigrated_summaries_reveal_a_masked_gap(log, shop, released_format):
    masked_run, sound_run = create_run_with_gap(shop)[0], shop.refund()
    repeat_record(masked_run, 1)
    log.append(*masked_run.records, *sound_run.records)
    assert [get_notes(log, run) for run in (masked_run, sound_run)] == [[GAP], []]
    assert log.audit(workers=1).findings == []


def test_migration_reveals_a_masked_gap_and_keeps_sound_runs_complete(log, shop, released_format):
    masked_run, long_run, running_run = create_run_with_gap(shop)[0], Run(shop), Run(shop)
    repeat_record(masked_run, 1)
    for _ in range(1500):
        long_run.inference()
    log.append(*masked_run.records, *long_run.end("completed").records)
    for _ in range(3):
        log.append(running_run.inference())
    assert sql(log, "SELECT count(*) FROM summaries")[0][0] > 3
    with migrate(log, released_format) as migrated:
        migrated.append(*running_run.end("completed").records)
        assert [get_notes(migrated, run) for run in (masked_run, long_run, running_run)] == [[GAP], [], []]
        assert migrated.audit(workers=1).findings == []


def test_migration_keeps_the_verdicts_of_runs_that_were_erased_whole(log, shop, released_format, monkeypatch):
    clock, sound_run, run_with_gap = Clock(monkeypatch), shop.refund(), create_run_with_gap(shop)[0]
    set_charter(log, retention={"write_audit": {"internal": "1 day", "confidential": "1 day", "signed": "1 day"}})
    log.append(*sound_run.records, *run_with_gap.records)
    clock.skip(days=30)
    Retention(log).retain()
    assert log.show(sound_run.id).events == []
    with migrate(log, released_format) as migrated:
        assert [get_notes(migrated, run) for run in (sound_run, run_with_gap)] == [[], [GAP]]
        assert migrated.audit(workers=1).findings == []


def test_migration_leaves_an_edited_summary_for_the_audit_to_report(log, shop, released_format):
    log.append(*shop.refund().records, *shop.refund().records)
    with log.snapshot() as store:
        ((run, summary),) = store.summaries([1]).values()
        summary.receipts.clear()
        ((dictionary,),) = sql(log, "SELECT dictionary FROM summaries WHERE run = 1")
        edited_facts = store.pack_summary(run, dictionary, summary)
    sql(log, "UPDATE summaries SET facts = ? WHERE run = 1", edited_facts)
    sql(log, "UPDATE summaries SET facts = ? WHERE run = 2", b"damaged")
    with migrate(log, released_format) as migrated:
        assert checks(migrated.audit(workers=1).findings) == ["record", "summary"]
