"""A service in a process of its own, with its log, its approver and its target."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

from tallystick import (
    Action,
    Approver,
    Charter,
    Log,
    load_key,
)

from databases import place_if_new
from support import tallystick

TARGET = """
import json, os, pathlib, time, tallystick
BOOKS = pathlib.Path(__file__).with_name("books.jsonl")

def commit(request):
    if request.proposal.get("unreachable"):
        raise ConnectionError
    with BOOKS.open("a") as books:  # It pays whenever it is asked.
        books.write(json.dumps([request.idempotency_key, request.proposal]) + "\\n")
    time.sleep(request.proposal.get("takes", 0))
    if request.proposal.get("crash"):
        os._exit(1)
    return "paid"

def observe(request):
    rows = map(json.loads, BOOKS.read_text().splitlines())
    return next((proposal for key, proposal in rows if key == request.idempotency_key), None)

refund = tallystick.Action(
    "refund", commit=commit, observe=observe, policy=lambda request: request.proposal["cents"] <= 100_000,
    approval=lambda request: request.proposal["cents"] > 5000, approval_lifetime=3600,
    compensate=lambda request: BOOKS.write_text(""),
)
"""


class Served:
    def __init__(self, folder):
        self.folder, self.state, self.home = folder, folder / "state", folder / "home"
        place_if_new(self.state)
        (folder / "target.py").write_text(TARGET)
        (folder / "books.jsonl").touch()
        self.log = Log.init(self.home, charter=Charter({"workflows": {"refunds": {"verifiers": ["payments"]}}}))
        made = tallystick("keys", "new", folder / "finance.key", "--issuer", "finance", "--purpose", "approve")
        (folder / "finance.json").write_text(made.out)
        self.log.add_trust(folder / "finance.json")
        self.approver = Approver(load_key(folder / "finance.key"), "finance", home=self.home)

    @contextmanager
    def running(self, *more):
        # It is even offered the agent's own keys as approvers, and must ignore them.
        (self.folder / "approvers.json").write_text(json.dumps(self.log.trust.document))
        words = [
            "service",
            f"{self.folder}/target.py:refund",
            "--issuer",
            "payments",
            "--state",
            self.state,
            "--port",
            "0",
        ]
        words += ["--agent", "agent", "--agent", "bound=shop-1", "--approvers", self.folder / "approvers.json", *more]
        with subprocess.Popen(
            [sys.executable, "-m", "tallystick", *words, "--home", self.home], stdout=subprocess.PIPE
        ) as process:
            try:
                self.url = re.search(r"http\S+", process.stdout.readline().decode())[0]
                self.token = (self.state / "agent.token").read_text()
                self.action = Action("refund", url=self.url, token=self.token)
                self.log.add_trust(self.state / "trust.json")
                yield self
            finally:
                process.terminate()
        self.log.close()

    def payments(self):
        return len((self.folder / "books.jsonl").read_text().splitlines())
