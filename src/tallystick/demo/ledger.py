"""The demo's ledger: a SQL table changed in the same transaction as the claim, served on loopback.

It uses the standard library's server, so that the demo needs no extra. `tallystick service` is the real way.
"""

import sqlite3
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from tallystick.service.action import Action, Decision, Request
from tallystick.service.app import UNAUTHENTICATED, EffectService
from tallystick.service.state import open_service

ISSUER = "demo-ledger"
AGENT = "invoice_agent"
SLOW_INVOICE = "invoice-1004"
ROUNDED_INVOICE = "invoice-1005"
PATIENCE = 1.5


def credit_action(path: Path) -> Action:
    def commit(request: Request) -> Any:
        cents = request.proposal["cents"]
        if request.resource == ROUNDED_INVOICE:  # The ledger's bug, which the readback is there to catch.
            cents = round(cents, -3)
        insert = "INSERT INTO credits (key, invoice, cents) VALUES (?, ?, ?)"
        return {"credit_note": request.db.execute(insert, (request.idempotency_key, request.resource, cents)).lastrowid}

    def observe(request: Request) -> Any:
        row = request.db.execute("SELECT cents FROM credits WHERE key = ?", (request.idempotency_key,)).fetchone()
        return row and {"cents": row[0]}

    def withdraw(request: Request) -> None:
        request.db.execute("DELETE FROM credits WHERE key = ?", (request.idempotency_key,))

    def policy(request: Request) -> Decision:
        within = 0 < request.proposal["cents"] <= 500_000
        return Decision(within, "WITHIN_LIMIT" if within else "OVER_LIMIT", version="1.0.0")

    with closing(sqlite3.connect(path)) as ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS credits (key TEXT PRIMARY KEY, invoice TEXT, cents INTEGER)")
    return Action(
        "credit_invoice",
        commit=commit,
        observe=observe,
        policy=policy,
        approval=lambda request: request.proposal["cents"] > 50_000,
        compensate=withdraw,
        database=lambda: sqlite3.connect(path),
        settle=0.2,
    )


def listening(service: EffectService) -> ThreadingHTTPServer:
    stalled = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            agent, reply = service.authenticate(self.headers.get("Authorization", "")), UNAUTHENTICATED
            if agent:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                reply = service.respond(agent, body)
                if SLOW_INVOICE.encode() in body and b'"type":"commit"' in body and not stalled.is_set():
                    stalled.set()
                    time.sleep(PATIENCE + 0.2)  # Committed, and the agent gives up before it hears so.
            with suppress(ConnectionError):
                self.send_response(reply[0])
                self.send_header("Content-Length", str(len(reply[1])))
                self.end_headers()
                self.wfile.write(reply[1])

        def log_message(self, *_: Any) -> None:
            """The demo tells the story."""

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


if __name__ == "__main__":
    state, approvers, home = map(Path, sys.argv[1:])
    state.mkdir(mode=0o700)
    server = listening(open_service([credit_action(state / "ledger.db")], ISSUER, state, [AGENT], approvers, home))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # Until the demo ends, however it ends.
