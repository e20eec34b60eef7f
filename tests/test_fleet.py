"""Collectors with no state of their own, on one PostgreSQL."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from tallystick import Log, Recorder
from tallystick.home import Home
from tallystick.log.tokens import Tokens

from databases import Cluster, free_port
from payments import attempt
from serving import PROTOBUF, bearer
from span_traffic import Agents, request_of
from support import tallystick

SECRET, MASTER_KEY = "shared by the whole fleet", "held by the collectors only"


class Member:
    """Each start is in an empty home, as a new container's is."""

    def __init__(self, folder):
        self.home, self.errors, self.port = folder / "home", folder / "stderr", free_port()
        self.url, self.process = f"http://127.0.0.1:{self.port}", None
        folder.mkdir()

    def start(self):
        shutil.rmtree(self.home, ignore_errors=True)
        command = [sys.executable, "-m", "tallystick", "serve", "--port", str(self.port), "--home", self.home]
        with self.errors.open("ab") as errors:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)

    def wait(self):
        assert self.process.stdout.readline(), self.errors.read_text()

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Three that start together on an empty database."""
    with closing(Cluster()) as postgres, ExitStack() as stack:
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", postgres.url)
        monkeypatch.setenv("TALLYSTICK_SECRET", SECRET)
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        members = [Member(tmp_path / str(number)) for number in range(3)]
        for member in members:
            member.start()
            stack.callback(member.kill)
        for member in members:
            member.wait()
        with Log(tmp_path / "operator") as log, closing(Tokens(Home(log.home))) as tokens:
            assert log.size == 2
            yield postgres, members, log, tokens.create(["admin"])[0]
    assert not [member for member in members if "Traceback" in (said := member.errors.read_text()) or "a fault" in said]


def test_three_take_load_while_they_are_killed_and_the_server_crashes(fleet, tmp_path):
    postgres, members, log, token = fleet
    chance, is_over, answers, acknowledged = random.Random(1), threading.Event(), Counter(), []
    headers = bearer(token) | {"content-type": PROTOBUF}

    def export(seed):
        """As through a load balancer: a batch goes to any collector, and again until it is acknowledged."""
        own, spans = random.Random(seed), Agents(seed).spans(10**9)
        with httpx.Client(timeout=60, trust_env=False) as client:
            while not is_over.is_set():
                batch, status = [next(spans) for _ in range(own.randrange(1, 30))], None
                while status != 200:
                    member = own.choice(members)
                    try:
                        body = request_of(batch).SerializeToString()
                        reply = client.post(f"{member.url}/v1/traces", content=body, headers=headers)
                        status = reply.status_code
                        assert (status, reply.content) == (200, b"") or (status, reply.headers["retry-after"]) == (
                            503,
                            "1",
                        )
                    except httpx.TransportError:
                        status = "no connection"
                    answers[member.port, status] += 1
                    time.sleep(0.01)
                acknowledged.extend(span.span_id.hex() for _, span in batch)

    def until_each_has_taken_more():
        before, deadline = answers.copy(), time.monotonic() + 60
        while any(answers[member.port, 200] < before[member.port, 200] + 3 for member in members):
            assert time.monotonic() < deadline
            assert not any(each.done() for each in sending)
            time.sleep(0.02)

    held = []
    with ThreadPoolExecutor(6) as pool:
        sending = [pool.submit(export, seed) for seed in range(6)]
        try:
            for turn, mode in enumerate(("immediate", None, "fast", None, "immediate", None)):
                until_each_has_taken_more()
                time.sleep(chance.random() / 5)
                (victim := members[turn % 3]).kill()
                held.append(shutil.copy(victim.home / "checkpoint", tmp_path / f"held-{turn}"))
                if mode:
                    postgres.stop(mode)
                    time.sleep(0.3)
                    postgres.start()
                victim.start(), victim.wait()
            until_each_has_taken_more()
        finally:
            is_over.set()
        for each in sending:
            each.result()

    assert {status for _, status in answers} == {200, 503, "no connection"}
    with log.snapshot() as store:
        runs = store.summaries(number for (number,) in store.database.rows("SELECT id FROM runs")).values()
        stored = [entry.record()["span_id"] for run, _ in runs for _, entry in store.entries(run)]
    assert sorted(stored) == sorted(acknowledged)
    assert len(set(stored)) == len(stored) == log.size - 2
    for file in (*held[::2], *(member.home / "checkpoint" for member in members)):
        assert log.audit(since=file, workers=1).findings == []


def test_each_knows_what_another_was_told(fleet, payments, tmp_path, monkeypatch):
    _, (first, second, third), log, token = fleet
    with httpx.Client(timeout=60, trust_env=False) as browser:
        assert browser.post(f"{first.url}/console/sign-in", data={"token": token}).status_code == 303
        cookie = {"cookie": "; ".join(map("=".join, browser.cookies.items()))}
        assert browser.get(f"{second.url}/console/log").status_code == 200
        browser.post(f"{third.url}/console/sign-out")
        assert browser.get(f"{first.url}/console/log", headers=cookie).status_code == 401

        log.rotate("log", revoke=True), log.rotate("secret")
        secret = log.secrets.shared.to_text()
        with monkeypatch.context() as agent:
            agent.delenv("TALLYSTICK_SECRET"), agent.delenv("TALLYSTICK_MASTER_KEY")
            for number, member in enumerate((first, second)):  # Their claims are on the server too.
                with Recorder(tmp_path / f"agent-{number}", url=member.url, token=token, secret=secret) as recorder:
                    assert attempt(recorder, payments.action())[1].repeated == bool(number)
        assert len(payments.paid) == 1
        (tmp_path / "held").write_text(browser.get(f"{third.url}/v1/checkpoint", headers=bearer(token)).text)
        assert log.audit(since=tmp_path / "held").anchors["since"].size == log.size

        tallystick("keys", "rotate", "master", "--home", log.home)
        refused = browser.get(f"{third.url}/v1/checkpoint", headers=bearer(token))
        assert (refused.status_code, "TALLYSTICK_MASTER_KEY" in third.errors.read_text()) == (503, True)


def test_one_that_freezes_with_the_lock_does_not_stop_the_others(postgres, tmp_path, shop, monkeypatch):
    monkeypatch.setenv("TALLYSTICK_DATABASE_URL", postgres.new_url())
    monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
    script = """
import json, os, signal, sys
from tallystick import Log
from tallystick.log.postgres import database
database.SILENCE_SECONDS, log, commit = 1, Log(sys.argv[1]), database.Postgres.commit
log.append(json.loads(sys.argv[2]))
database.Postgres.commit = lambda session: (os.kill(os.getpid(), signal.SIGSTOP), commit(session))
try:
    log.append(json.loads(sys.argv[3]))
except Exception as error:
    print(type(error).__name__, flush=True)
os._exit(0)
"""
    records = shop.refund().records
    with Log.init(tmp_path / "home") as log:
        words = [sys.executable, "-c", script, tmp_path / "frozen", *map(json.dumps, records[:2])]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as frozen:
            os.waitpid(frozen.pid, os.WUNTRACED)
            assert log.append(*records).accepted == len(records) - 1
            frozen.send_signal(signal.SIGCONT)
            assert frozen.stdout.read() == b"Unavailable\n"
        assert (log.size, log.audit().findings) == (2 + len(records), [])
