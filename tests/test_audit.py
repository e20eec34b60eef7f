import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallystick import Damaged, Log, TallystickError
from tallystick.crypto.leaf import Entry
from tallystick.home import Home
from tallystick.log import audit
from tallystick.log.chunk import Chunk
from tallystick.log.migrations import TABLES
from tallystick.log.postgres import schema
from tallystick.log.store import snapshot

from databases import copy_of, ruin
from support import checks, new_log, records_of, sql
from traffic import Run, Shop


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Six runs of 13 records after the charter and the trust, then one under way, a record at a time."""
    shop = Shop(seed=2)
    runs = [shop.refund() for _ in range(6)] + [Run(shop)]
    with new_log(tmp_path_factory.mktemp("original"), shop) as log:
        log.append(*records_of(*runs))
        for _ in range(4):
            log.append(runs[-1].inference())
    return log.home, runs


@pytest.fixture
def log(original, tmp_path):
    with Log(copy_of(original[0], tmp_path / "home")) as copy:
        yield copy


@pytest.fixture
def runs(original):
    return original[1]


def places(report):
    assert not report.ok
    return " | ".join(f"{finding.place} [{finding.check}]" for finding in report.findings)


def test_an_untouched_log_passes_and_says_against_what(log):
    report = log.audit()
    assert (report.ok, report.size, report.runs, report.unanchored) == (True, 84, 7, 0)
    assert report.anchors["home"].note == log.checkpoint()


@pytest.mark.parametrize(
    ("tampering", "place"),
    [
        ("UPDATE chunks SET received_ms = received_ms - 1 WHERE leaf = 15", "leaf 15 (run {1}) [record]"),
        ("UPDATE chunks SET body = (SELECT body FROM chunks WHERE leaf = 2) WHERE leaf = 15", "leaf 15 (run {1})"),
        ("UPDATE chunks SET confidential = x'' WHERE leaf = 15", "leaves 15 to 27 (run {1}) [record]"),
        ("UPDATE chunks SET run = 1 WHERE leaf = 15", "leaf 15 (run {0})"),
        ("UPDATE chunks SET run = -2 WHERE leaf = 0", "leaf 0 [index]"),
        ("DELETE FROM chunks WHERE leaf = 15", "leaves 15 to 27 [gap]"),
        ("DELETE FROM chunks WHERE leaf = 1", "leaf 1 [gap]"),
        ("DELETE FROM chunks WHERE leaf >= 82", "leaves 82 to 83 [checkpoint]"),
        (
            "UPDATE chunks SET leaf = -1 WHERE leaf = 28; UPDATE chunks SET leaf = 28 WHERE leaf = 41;"
            "UPDATE chunks SET leaf = 41 WHERE leaf = -1",
            "leaves 16 to 31 [tree]",
        ),
        (
            "UPDATE chunks SET leaf = -1 WHERE leaf = 82; UPDATE chunks SET leaf = 82 WHERE leaf = 83;"
            "UPDATE chunks SET leaf = 83 WHERE leaf = -1",
            "leaves 0 to 83 [checkpoint]",
        ),
        ("UPDATE summaries SET facts = (SELECT facts FROM summaries WHERE run = 1) WHERE run = 2", "run {1} [summary]"),
        ("DELETE FROM summaries WHERE run = 2", "run {1}"),
        ("DELETE FROM summaries WHERE run = 7", "run {6}"),
        ("UPDATE summaries SET last_chunk = 82 WHERE run = 7", "run {6} [summary]"),
        (
            "INSERT INTO summaries SELECT 99, run, last_chunk, dictionary, facts FROM summaries WHERE run = 2",
            "run {1}",
        ),
        ("UPDATE runs SET started_us = 0 WHERE id = 2", "run {1} [index]"),
        ("DELETE FROM runs WHERE id = 2", "leaf 15 [index]"),
        (
            "INSERT INTO runs SELECT 99, x'00000000000000000000000000000000', 0,"
            "names, confidential_names FROM runs WHERE id = 1",
            "run 00000000",
        ),
        ("DELETE FROM fingerprints WHERE run = 2", "run {1} [index]"),
        ("INSERT INTO fingerprints VALUES (2, x'00')", "run {1} [index]"),
        ("INSERT INTO fingerprints VALUES (99, x'00')", "run number 99 [index]"),
        ("DELETE FROM mentions WHERE run = 2", "run {1} [index]"),
        ("DELETE FROM nodes WHERE id = (SELECT max(id) FROM nodes)", "leaves 64 to 79 [tree]"),
        ("INSERT INTO nodes VALUES (999999, x'00')", "after leaf 83 [tree]"),
        ("UPDATE runs SET names = x'91c400' WHERE id = 2", "run {1}"),
        pytest.param(
            "PRAGMA writable_schema = ON; INSERT INTO sqlite_schema VALUES ('trigger', 'sqlite_stat9', 'runs', 0,"
            "'CREATE TRIGGER sqlite_stat9 BEFORE INSERT ON runs BEGIN SELECT RAISE(IGNORE); END')",
            "trigger sqlite_stat9 [storage]",
            marks=pytest.mark.sqlite,
        ),
        ("DROP INDEX runs_by_start", "index runs_by_start [storage]"),
        pytest.param(
            "CREATE TRIGGER hide AFTER INSERT ON mentions BEGIN DELETE FROM mentions; END",
            "trigger hide [storage]",
            marks=pytest.mark.sqlite,
        ),
        (
            "DELETE FROM chunks; DELETE FROM runs; DELETE FROM nodes; DELETE FROM summaries",
            "leaves 0 to 83 [checkpoint]",
        ),
    ],
)
def test_tampering_fails_and_is_placed(log, runs, tampering, place):
    sql(log, tampering)
    assert place.format(*(run.id for run in runs)) in places(log.audit())


def test_changing_any_column_of_any_table_fails(original, tmp_path):
    chance, source = random.Random(0), Log(original[0])
    tried = 0
    log = Log(copy_of(source.home, tmp_path / "home"))
    for table in sorted(set(TABLES) - {"tokens", "owners", "cursors"}):
        columns = re.findall(r"(\w+) (?:bigint|bytea|text)", schema.TABLES[table])
        rows = sql(source, f"SELECT {', '.join(columns)} FROM {table} ORDER BY 1, 2")
        assert len(columns) == len(sql(source, f"SELECT * FROM {table}")[0])
        for row in (rows[0], rows[len(rows) // 2], rows[-1]):
            for column, value in zip(columns, row, strict=True):
                if (table, column) == ("summaries", "id"):
                    continue  # It only orders a run's parts.
                if isinstance(value, bytes):
                    position = chance.randrange(len(value))
                    edited = value[:position] + bytes([value[position] ^ 0x10]) + value[position + 1 :]
                else:
                    edited = value + (1000 if isinstance(value, int) else "x")
                tried += 1
                update = f"UPDATE {table} SET {column} = ? WHERE {columns[0]} = ? AND {columns[1]} = ?"
                sql(log, update, edited, *row[:2])
                assert not log.audit(), (table, column)
                sql(
                    log,
                    update,
                    value,
                    *(edited if name == column else was for name, was in zip(columns[:2], row, strict=False)),
                )
        assert log.audit()
    assert tried > 70


def test_a_record_rewritten_with_its_hash_fails_and_is_never_bundled(log, runs):
    with snapshot(Home(log.home)) as store:
        run = store.run(bytes.fromhex(runs[1].id.replace("-", "")))
        entries: list[Entry] = [entry for _, entry in store.entries(run)]
        entries[1].body = entries[1].body.replace(b'"duration_ms":12', b'"duration_ms":13')
        chunk = Chunk.pack(entries, run.names, store.dictionary(1))
    update = "UPDATE chunks SET dictionary = 1, hashes = ?, body = ?, confidential = ? WHERE leaf = 15"
    sql(log, update, chunk.hashes, chunk.body, chunk.confidential)
    assert "leaves 16 to 31 [tree]" in places(log.audit())
    with pytest.raises(Damaged):
        log.bundle(runs[1].id)


@pytest.mark.sqlite
def test_an_index_that_sqlite_keeps_cannot_hide_a_run(log):
    ((definition,),) = sql(log, "SELECT sql FROM sqlite_schema WHERE name = 'runs_by_start'")
    sql(log, f"DROP INDEX runs_by_start; {definition} WHERE id != 2")
    sql(log, "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET sql = ? WHERE name = 'runs_by_start'", definition)
    assert len(list(log.runs())) == 6
    assert any("runs_by_start" in finding.message for finding in log.audit().findings)


@pytest.mark.parametrize("how", ["removed", "emptied", "overwritten"])
def test_a_missing_emptied_or_broken_database_never_passes(log, how):
    ruin(log.home, how)
    found = checks(log.audit().findings)
    assert found == ["storage"] or ("checkpoint" in found and (log.home / "postgres").exists())


@pytest.mark.sqlite
def test_half_a_file_never_passes(log):
    file = log.home / "log.db"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert checks(log.audit().findings) == ["storage"]


def test_only_the_auditors_own_checkpoint_catches_an_operator(log, tmp_path, original):
    shop, held, trust = Shop(seed=9), tmp_path / "held.txt", log.trust
    log.append(*shop.refund().records)
    held.write_text(log.checkpoint(), encoding="utf-8-sig", newline="\r\n")
    log.append(*shop.refund().records)
    assert log.audit(since=held, trust=trust).anchors["since"].size == 97

    rolled_back = Log(copy_of(original[0], tmp_path / "rolled back"))
    assert rolled_back.audit()
    assert "leaves 84 to 96 [checkpoint]" in places(rolled_back.audit(since=held, trust=trust))
    with rolled_back:
        rolled_back.append(*records_of(shop.refund(), shop.refund()))
    assert "leaves 0 to 96 [checkpoint]" in places(rolled_back.audit(since=held, trust=trust))
    with new_log(tmp_path / "new", shop) as replaced:
        assert "the home checkpoint" in places(replaced.audit(since=held, trust=trust))
        assert "the since checkpoint" in places(replaced.audit(since=held))


def test_an_auditors_copy_needs_no_secret(log):
    trust = log.trust
    (log.home / "secrets.json").unlink()
    (log.home / "master.key").unlink(missing_ok=True)
    assert Log(log.home).audit(trust=trust)
    with pytest.raises(TallystickError, match="needs --trust"):
        Log(log.home).audit()


def test_workers_find_the_same_fault(log, runs, monkeypatch):
    monkeypatch.setattr(audit, "_RUNS_IN_A_TASK", 1)
    checked = []
    assert log.audit(workers=2, progress=checked.append)
    assert sum(checked) == 84
    sql(log, "UPDATE runs SET started_us = 0 WHERE id = 5")
    assert places(log.audit(workers=2)) == f"run {runs[4].id} [index]"


def test_a_log_passes_while_it_is_being_written_to(log, runs, monkeypatch):
    monkeypatch.setattr(audit, "_RUNS_IN_A_TASK", 2)
    shop = Shop(seed=9)
    records = [*records_of(*(shop.refund() for _ in range(60))), *(runs[-1].inference() for _ in range(200))]
    random.Random(0).shuffle(records)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [log.append(record) for record in records])
        while True:
            assert log.audit(workers=1).findings == []
            assert log.bundle(runs[-1].id)
            if writing.done():
                break
    assert len(writing.result()) == len(records)
