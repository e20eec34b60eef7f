"""What `flush` and `close` guarantee when the log, the spool or the collector fails."""

import fcntl
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tallystick import Recorder, TallystickError, Unknown
from tallystick.contract.findings import Unavailable
from tallystick.delivery import courier
from tallystick.delivery.spool import Spool

from payments import assert_sound, attempt
from serving import Collector


@contextmanager
def break_log_and_spool(log):
    checkpoint, spool = log.home / "checkpoint", log.home / "spool"
    original = checkpoint.read_bytes()
    checkpoint.write_text("damaged")
    spool.write_text("not a directory")
    yield
    checkpoint.write_bytes(original)
    spool.unlink()


def record_run(recorder):
    with recorder.run("refunds") as run, run.tool("lookup"):
        pass
    return run


@pytest.mark.parametrize("method", [Recorder.flush, Recorder.close, lambda each: each.__exit__(None, None, None)])
def test_flush_and_close_raise_until_the_records_are_on_disk(recorder, own_log, method):
    with break_log_and_spool(own_log):
        run = record_run(recorder)
        with pytest.raises(TallystickError, match=r"4 records are only in memory.*spool: File exists"):
            method(recorder)
    method(recorder)
    assert assert_sound(own_log, run).tool_calls == 1


def test_close_does_not_replace_the_exception_that_leaves_the_block(recorder, own_log, caplog):
    with break_log_and_spool(own_log):
        record_run(recorder)
        with pytest.raises(Unknown), recorder:
            raise Unknown("timeout_exhausted")
    assert "4 records are only in memory" in caplog.text


def test_flush_during_a_write_of_the_same_thread_makes_the_records_durable(recorder, own_log, monkeypatch):
    append, spooled = recorder._log.append, []

    def flush_and_append(*records):
        monkeypatch.setattr(recorder._log, "append", append)
        recorder.flush()
        spooled.extend(path.read_text() for path in (own_log.home / "spool").glob("*.json"))
        append(*records)

    monkeypatch.setattr(recorder._log, "append", flush_and_append)
    run = record_run(recorder)
    assert run.id in "".join(spooled)
    assert assert_sound(own_log, run).tool_calls == 1


def test_spool_uses_full_fsync_on_macos(tmp_path, monkeypatch):
    inodes = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda file, command: command == 51 and inodes.append(os.fstat(file).st_ino))
        (spool := Spool(tmp_path / "spool")).put([{}])
    assert inodes == [path.stat().st_ino for path in (tmp_path, *spool.waiting(), tmp_path / "spool")]


def test_stalled_request_blocks_neither_other_runs_nor_other_effects(tmp_path, payments, monkeypatch):
    monkeypatch.setattr(courier, "_STALL_SECONDS", 0.05)
    monkeypatch.setattr(courier, "_LINGER_SECONDS", 600)
    requests, may_answer = queue.Queue(), threading.Event()
    with Collector(tmp_path).running() as collector, collector.recorder() as recorder, ThreadPoolExecutor(4) as pool:
        append = recorder._log.append

        def append_after_stall(*records):
            requests.put(records)
            may_answer.wait()
            append(*records)

        monkeypatch.setattr(recorder._log, "append", append_after_stall)
        try:
            effects = [pool.submit(attempt, recorder, payments.action(), resource=order) for order in range(3)]
            for _ in effects:
                requests.get(timeout=30)
            run = pool.submit(record_run, recorder).result(timeout=30)
            assert any(run.id in path.read_text() for path in recorder._log.spool.glob("*.json"))
            assert payments.paid == []
        finally:
            may_answer.set()
    assert len(payments.paid) == 3
    for each in (run, *(effect.result()[0] for effect in effects)):
        assert assert_sound(collector.log, each).stop_reason == "completed"
    collector.log.close()


def test_threads_that_wait_for_the_spool_share_one_failed_delivery(tmp_path):
    spool, deliveries, barrier = Spool(tmp_path), [], threading.Barrier(3)
    spool.put([{}])
    lock = spool._emptying

    class LockAfterBarrier:
        def __enter__(self):
            barrier.wait(30)
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def fail_delivery(records):
        deliveries.append(records)
        raise Unavailable("timeout")

    spool._emptying = LockAfterBarrier()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(spool.empty, fail_delivery) for _ in range(3)]
    assert ([type(future.exception()) for future in futures], len(deliveries)) == ([Unavailable] * 3, 1)
