"""What the collector has acknowledged is in the log, once, whatever happens to it next."""

import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from serving import Collector
from span_traffic import Agents, request_of


class Exporter:
    """Like a real one, it sends a batch again until it is acknowledged."""

    def __init__(self, collector, seed):
        self._collector, self._spans, self._chance = collector, Agents(seed).spans(10**9), random.Random(seed)
        self.acknowledged, self.pending = [], []

    def send(self):
        self.pending = self.pending or [next(self._spans) for _ in range(self._chance.randrange(1, 150))]
        reply = self._collector.export(request_of(self.pending).SerializeToString())
        if reply.status_code == 200:
            assert not reply.content
            self.acknowledged += [span.span_id.hex() for _, span in self.pending]
            self.pending = []
        return reply

    def send_until_it_is_gone(self, is_under_load):
        with suppress(httpx.TransportError):
            while self.send().status_code == 200:
                is_under_load.set()


def under_load(exporters, interrupt):
    is_under_load = threading.Event()
    with ThreadPoolExecutor(len(exporters)) as pool:
        sending = [pool.submit(each.send_until_it_is_gone, is_under_load) for each in exporters]
        is_under_load.wait(30)
        interrupt()
        for each in sending:
            each.result()


def stored(log):
    """Read from the leaves, of which only two are not spans."""
    spans = [event["span_id"] for run in log.runs() for _, event in log.show(run.run_id).events]
    assert len(set(spans)) == len(spans) == log.size - 2
    return set(spans)


def acknowledged(exporters):
    return {span for each in exporters for span in each.acknowledged}


@pytest.mark.parametrize("seed", [1, 2])
def test_25_kills_lose_no_acknowledged_span_and_store_none_twice(seed, tmp_path):
    collector, chance, cut_off = Collector(tmp_path), random.Random(seed), 0
    exporters = [Exporter(collector, 10 * seed + number) for number in range(4)]

    def kill():
        time.sleep(chance.random() / 5)
        collector.process.kill()

    for _ in range(25):
        with collector.running():
            under_load(exporters, kill)
        cut_off += sum(bool(each.pending) for each in exporters)
    assert cut_off == 100
    assert acknowledged(exporters) <= stored(collector.log)  # An acknowledged batch is never sent again.
    with collector.running():
        assert {each.send().status_code for each in exporters} == {200}
    assert stored(collector.log) == acknowledged(exporters)
    assert collector.log.audit().findings == []


def test_sigterm_answers_every_request_that_it_has_begun(tmp_path):
    collector = Collector(tmp_path)
    exporters = [Exporter(collector, seed) for seed in range(6)]
    with collector.running():
        under_load(exporters, lambda: (time.sleep(0.3), collector.process.terminate()))
        assert collector.process.wait(30) == 0
    audit = collector.log.audit()
    assert (stored(collector.log), audit.findings, audit.unanchored) == (acknowledged(exporters), [], 0)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "home").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "small", disk], capture_output=True).returncode:
        pytest.skip("filling a real disk takes the right to mount one")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_gives_503_and_needs_no_repair(small_disk, tmp_path):
    collector = Collector(tmp_path)
    exporter = Exporter(collector, 1)
    with collector.running():
        for _ in range(3):
            assert exporter.send().status_code == 200
            free = os.statvfs(small_disk)
            (small_disk / "ballast").write_bytes(bytes(free.f_bavail * free.f_frsize))
            refused = next(reply for reply in (exporter.send() for _ in range(200)) if reply.status_code != 200)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            time.sleep(1)  # The checkpoint falls due, and cannot be written either.
            assert exporter.send().status_code == 503
            assert collector.get("/v1/runs").status_code == 200
            (small_disk / "ballast").unlink()
        assert exporter.send().status_code == 200
    assert "full" in collector.errors() or "No space" in collector.errors()
    assert (stored(collector.log), collector.log.audit().findings) == (set(exporter.acknowledged), [])
