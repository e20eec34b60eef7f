"""`ingest` stores what it has read from a pipe without waiting for the pipe's end, and before a signal ends it."""

import array
import fcntl
import gzip
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import termios
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from hypothesis import given, settings, strategies as st

from tallystick.contract import limits
from tallystick.contract.framing import PAUSE, frame

from support import records_of, write_lines


def encode_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_drained(pipe):
    byte_count = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, byte_count)
    return not byte_count[0]


@contextmanager
def start_ingest(log, *arguments):
    command = [sys.executable, "-m", "tallystick", "ingest", *arguments, "--home", log.home]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits SIG_IGN.
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=restore_sigint) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("form", ["lines", "pretty", "array"])
def test_complete_records_are_stored_while_pipe_stays_open(form, log, shop):
    records, initial_size = shop.refund().records, log.size
    text = {
        "lines": encode_lines(records),
        "pretty": "\n".join(json.dumps(record, indent=2) for record in records).encode(),
        "array": json.dumps(records).encode(),
    }[form]
    read_descriptor, write_descriptor = os.pipe()
    with ThreadPoolExecutor(1) as executor, os.fdopen(read_descriptor, "rb") as reader:
        with os.fdopen(write_descriptor, "wb", buffering=0) as writer:
            result = executor.submit(log.ingest, reader)
            writer.write(text[:-20])
            wait_until(lambda: log.size == initial_size + len(records) - 1)
            writer.write(text[-20:])
            wait_until(lambda: log.size == initial_size + len(records))
        assert result.result().to_json() == {"accepted": len(records), "duplicate": 0, "rejected": 0}


def test_steady_trickle_is_stored_before_it_ends(log, shop):
    line, initial_size = encode_lines(shop.refund().records[:1]), log.size
    read_descriptor, write_descriptor = os.pipe()
    with (
        ThreadPoolExecutor(1) as executor,
        os.fdopen(read_descriptor, "rb") as reader,
        os.fdopen(write_descriptor, "wb", buffering=0) as writer,
    ):
        executor.submit(log.ingest, reader, workers=2)
        wait_until(lambda: writer.write(line) and log.size > initial_size)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_signal_to_process_group_loses_no_record_in_worker_processes(number, exit_code, log, shop):
    records, initial_size = records_of(*(shop.refund() for _ in range(20))), log.size
    repeated_lines = encode_lines(records[:1]) * 12_000  # Enough batches to start the workers.
    with start_ingest(log, "-", "--workers", "2") as process:
        process.stdin.write(repeated_lines + encode_lines(records) + b'{"event_name":')
        process.stdin.flush()
        wait_until(lambda: is_drained(process.stdin))
        os.killpg(process.pid, number)
        assert process.wait(60) == exit_code
        (error_line,) = process.stderr.read().splitlines()
    assert b"cut short" in error_line
    assert log.size == initial_size + len(records)
    assert log.audit(workers=1).ok


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_sigterm_stores_what_was_read_from_named_pipe(is_gzipped, log, shop, tmp_path):
    records, initial_size = shop.refund().records, log.size
    os.mkfifo(path := tmp_path / "pipe")
    unread_file = write_lines(tmp_path / "later.jsonl", shop.refund().records)
    with start_ingest(log, path, unread_file) as process, path.open("wb", buffering=0) as writer:
        writer.write(gzip.compress(encode_lines(records)) if is_gzipped else encode_lines(records))
        wait_until(lambda: is_drained(writer))
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGTERM, b"")
    assert log.size == initial_size + len(records)


def test_earlier_file_is_stored_while_named_pipe_has_no_writer(log, shop, tmp_path):
    records, initial_size = shop.refund().records, log.size
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(log.ingest, write_lines(tmp_path / "first.jsonl", records), path)
        try:
            wait_until(lambda: log.size == initial_size + len(records))
        finally:
            path.write_bytes(b"")


VALUES = st.recursive(st.text('{}[]"\\a', max_size=3) | st.floats(0, 1e30), st.lists, max_leaves=12)


@settings(max_examples=300)
@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40))
def test_framer_yields_every_complete_document_before_it_passes_on_a_pause(values, indent, is_array, block_size):
    texts = [json.dumps({"a": value}, indent=indent).encode() for value in values]
    stream = b"[" + b",".join(texts) + b"]" if is_array else b"\n".join(texts)
    end_offsets = [len(b",".join(texts[: index + 1])) + is_array for index in range(len(texts))]
    documents, pause_count = [], 0

    def generate_blocks():
        for index, offset in enumerate(range(0, len(stream), block_size)):
            assert (len(documents), pause_count) == (sum(end <= offset for end in end_offsets), index)
            yield from (stream[offset : offset + block_size], PAUSE)

    for _, text in frame(generate_blocks(), limits.MIB):
        if text is PAUSE:
            pause_count += 1
        else:
            documents.append(text)
    assert documents == texts


def test_workers_of_a_supplied_executor_can_still_be_terminated(own_log):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        own_log.ingest(io.BytesIO(b"{}"), workers=executor)
        assert signal.SIGTERM not in executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result()
