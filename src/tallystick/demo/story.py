"""The demo's agent. Its model calls are scripted; the ledger, the guard, the signatures and the log are real."""

import json
import secrets
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from tallystick.agent.recorder import Recorder
from tallystick.agent.run import Run
from tallystick.agent.stops import AwaitingApproval, Stopped
from tallystick.contract.charter import Charter
from tallystick.contract.findings import TallystickError
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import key_entry
from tallystick.demo import ledger
from tallystick.log.api import Log
from tallystick.service.action import Action
from tallystick.service.approval import Approver
from tallystick.testing import FaultyService

WORKFLOW = "demo_invoice_exception"

Tell = Callable[[str, str], None]
"""Given a heading, or none, and a line under it."""


def play(log: Log, tell: Tell) -> tuple[str, str]:
    """Returns the id of the run that a person approved, and its tenant."""
    document = log.charter.document
    workflows = document.get("workflows", {}) | {WORKFLOW: {"verifiers": [ledger.ISSUER]}}
    Log.init(log.home, charter=Charter(document | {"workflows": workflows}))
    # The demo's private keys go with this folder, so nothing more can ever be signed with them.
    with TemporaryDirectory() as scratch, Recorder(log.home, agent=ledger.AGENT, version="1.0.0") as recorder:
        key, approvers, state = PrivateKey(), Path(scratch, "approvers.json"), Path(scratch, "ledger")
        approvers.write_text(json.dumps({"keys": [key_entry(key, "demo-finance", ["approve"])]}))
        with _ledger(state, approvers, log.home) as credit:
            log.add_trust(approvers)
            log.add_trust(state / "trust.json")
            agent = _Agent(recorder, credit, tell)
            approved = agent.work(Approver(key, "demo-finance", home=log.home))
        with closing(sqlite3.connect(state / "ledger.db")) as books:
            rows = books.execute("SELECT invoice, cents FROM credits ORDER BY invoice").fetchall()
    tell("The ledger now holds", ", ".join(f"{invoice} ${cents / 100:,.2f}" for invoice, cents in rows))
    return approved, agent.tenant


@contextmanager
def _ledger(state: Path, approvers: Path, home: Path) -> Iterator[Action]:
    command = [sys.executable, "-P", "-m", ledger.__name__, str(state), str(approvers), str(home)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        port = process.stdout.readline().strip() if process.stdout else ""
        if not port:
            raise TallystickError("the demo's ledger service did not start")
        token = (state / f"{ledger.AGENT}.token").read_text()
        yield Action("credit_invoice", url=f"http://127.0.0.1:{port}", token=token, timeout=ledger.PATIENCE)


class _Agent:
    def __init__(self, recorder: Recorder, credit: Action, tell: Tell) -> None:
        self._recorder, self._credit, self._tell = recorder, credit, tell
        self.tenant = f"demo-{secrets.token_hex(4)}"  # Each demo has a new ledger, so its operations must be new.

    def work(self, approver: Approver) -> str:
        began = datetime.now(UTC)
        self._resolve("1. A clean commit", "invoice-1001", 4_200)
        approved = self._run()
        try:
            self._resolve("2. A large credit needs a person", "invoice-1002", 120_000, approved)
        except AwaitingApproval as waiting:
            self._tell("", "the run is suspended; the finance lead signs an approval, and it resumes")
            resumed = self._recorder.resume(waiting.request, approver.approve(waiting.request, by="finance-lead"))
            self._resolve("", "invoice-1002", 120_000, resumed)
        self._resolve("3. The policy denies", "invoice-1003", 990_000)
        self._resolve("4. The ledger commits, and its reply times out", ledger.SLOW_INVOICE, 7_500)
        self._resolve("5. Another run tries the first credit again", "invoice-1001", 4_200)
        self._resolve("6. The ledger books the wrong amount", ledger.ROUNDED_INVOICE, 12_340)
        forging = FaultyService(self._recorder, self._credit).forge_receipt()
        self._resolve("7. A receipt is forged on its way", "invoice-1006", 2_500, action=forging.action)
        for settled in self._recorder.reconcile(self._credit, older_than=0, since=began):
            self._tell("", f"reconcile asks the ledger itself: {settled.outcome}")
        return approved.id

    def _run(self) -> Run:
        return self._recorder.run(WORKFLOW, tenant=self.tenant, caller="payables-clerk")

    def _resolve(
        self, heading: str, invoice: str, cents: int, run: Run | None = None, action: Action | None = None
    ) -> None:
        run = run or self._run()
        self._tell(heading, f"run {run.id[:8]} proposes to credit {invoice} with ${cents / 100:,.2f}")
        try:
            with run:
                with run.context() as context:
                    context.source("invoice", 1)
                with run.inference("scripted-model") as call:
                    call.usage(input_tokens=1_850, output_tokens=90, cost_usd=0.0069)
                with run.tool("match_purchase_order", among=["match_purchase_order", "escalate"]) as tool:
                    tool.result({"overbilled_cents": cents})
                done = run.effect(action or self._credit, resource=invoice, proposal={"cents": cents})
            how = (
                "the first receipt came back, and nothing was credited twice"
                if done.repeated
                else "read back as expected"
            )
            self._tell("", f"{run.stop_reason}: credit note {done.result['credit_note']}, {how}")
        except Stopped as stop:
            self._tell("", f"{type(stop).__name__}, {stop}")
