"""Recipe: the target is a SQL table, changed in the same transaction as the claim.

The change and the claim commit together or not at all, so there is never a doubt to settle.
"""

import sqlite3
from contextlib import closing

import tallystick

TABLES = """
    CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, shop TEXT, paid INT, refunded INT, revision INT);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, cents INTEGER);
"""


def whole_cents(proposal):
    """What `observe` should then show. Raising here refuses the proposal before anything happens."""
    if type(proposal["cents"]) is not int:
        raise TypeError
    return {"cents": proposal["cents"]}


def refund_action(path):
    def order(request, column):
        return request.db.execute(f"SELECT {column} FROM orders WHERE id = ?", (request.resource,)).fetchone()[0]

    def commit(request):
        cents = request.proposal["cents"]
        update = "UPDATE orders SET refunded = refunded + ?, revision = revision + 1 WHERE id = ?"
        request.db.execute(update, (cents, request.resource))
        request.db.execute("INSERT INTO refunds VALUES (?, ?, ?)", (request.idempotency_key, request.resource, cents))
        return {"left": order(request, "paid - refunded")}

    def observe(request):
        row = request.db.execute("SELECT cents FROM refunds WHERE key = ?", (request.idempotency_key,)).fetchone()
        return row and {"cents": row[0]}

    with closing(sqlite3.connect(path)) as database:
        database.executescript(TABLES)
    return tallystick.Action(
        "refund",
        database=lambda: sqlite3.connect(path, timeout=30),
        commit=commit,
        observe=observe,
        expect=whole_cents,
        # At the commit these three run inside its transaction, so nothing can change between check and change.
        owner=lambda request: order(request, "shop"),
        revision=lambda request: order(request, "revision"),
        policy=lambda request: 0 < request.proposal["cents"] <= order(request, "paid - refunded"),
    )
