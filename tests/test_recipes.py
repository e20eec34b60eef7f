import asyncio
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tallystick import AwaitingApproval, Mismatch, Refused, Unknown

import cedar_policy
import http_refunds
import sql_refunds
from payments import ORDER, WHO, assert_sound, attempt


class Shop:
    def __init__(self, path):
        self.path, self.action = path, sql_refunds.refund_action(path)
        self.query("INSERT INTO orders VALUES ('order-1', 'shop-1', 3000, 0, 1)")

    def query(self, statement):
        with closing(sqlite3.connect(self.path)) as database, database:
            return database.execute(statement).fetchall()


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "shop.db")


def test_a_sql_table_changes_once_and_its_own_checks_hold(recorder, own_log, shop):
    run, done = attempt(recorder, shop.action, revision=1)
    assert (done.result, assert_sound(own_log, run).accepted) == ({"left": 1001}, True)
    assert attempt(recorder, shop.action, revision=1)[1].repeated
    for given, stop_reason in (
        ({"key": "second", "proposal": {"cents": 1002}}, "policy_denied"),
        ({"key": "second", "proposal": {"cents": 1}, "revision": 1}, "stale_source_revision"),
        ({"who": WHO | {"tenant": "shop-2"}}, "tenant_mismatch"),
        ({"key": "second", "proposal": {"cents": 19.99}}, "validation_failed"),
        ({"resource": "no such order"}, "validation_failed"),
    ):
        assert attempt(recorder, shop.action, **given)[1].stop_reason == stop_reason
    assert shop.query("SELECT refunded FROM orders") == [(1999,)]


def test_a_failure_half_way_undoes_the_change_and_the_claim_together(recorder, shop):
    def failing(request):
        shop.action.commit(request)
        raise OSError

    assert attempt(recorder, replace(shop.action, commit=failing))[0].stop_reason == "internal_error"
    assert (shop.query("SELECT * FROM refunds"), shop.query("SELECT state FROM tallystick_claims")) == (
        [],
        [("prepared",)],
    )
    assert not attempt(recorder, shop.action)[1].repeated
    assert shop.query("SELECT refunded FROM orders") == [(1999,)]


def test_callbacks_that_commit_the_connection_do_not_let_a_race_pay_twice(recorder, shop):
    def policy(request):
        with request.db:
            return True

    def commit(request):
        request.db.execute("INSERT INTO refunds VALUES (NULL, ?, 1)", (request.idempotency_key,))

    def observe(request):
        return (
            request.db.execute("SELECT 1 FROM refunds WHERE order_id = ?", (request.idempotency_key,)).fetchone()
            and request.proposal
        )

    action = replace(shop.action, policy=policy, commit=commit, observe=observe)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: attempt(recorder, action, key=number // 4), range(64)))
    assert shop.query("SELECT count(*), count(DISTINCT order_id) FROM refunds") == [(16, 16)]


def test_an_async_callback_can_use_the_connection(recorder, shop):
    async def commit(request):
        return shop.action.commit(request)

    async def main():
        async with recorder.run("refunds", **WHO) as run:
            return await run.effect(replace(shop.action, commit=commit), **ORDER)

    assert asyncio.run(main()).result == {"left": 1001}


class Api(BaseHTTPRequestHandler):
    """Refunds that are pending at first, a list that can lag, and idempotency keys that expire."""

    def do_POST(self):
        api, key = self.server, self.headers["Idempotency-Key"]
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = api.faults.pop(0) if api.faults else None
        if fault in (400, 500):
            return self.reply(fault, {})
        if key not in api.keys or time.monotonic() > api.keys[key][0] + api.key_lifetime:
            api.refunds.append(asked | {"id": len(api.refunds), "status": api.status})
            api.keys[key] = time.monotonic(), api.refunds[-1]
        return None if fault == "hang up" else self.reply(200, api.keys[key][1])

    def do_GET(self):
        self.reply(200, [] if self.server.lagging else self.server.refunds)

    def reply(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        vars(server).update(refunds=[], keys={}, faults=[], key_lifetime=3600, status="succeeded", lagging=False)
        server.action = http_refunds.refund_action(
            f"http://127.0.0.1:{server.server_port}", key_lifetime=3000, settle=0.1
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("faults", [["hang up"], [500], [500, "hang up"]])
def test_an_http_refund_is_made_once_however_the_request_fails(recorder, own_log, api, faults):
    api.faults += faults
    run, _ = attempt(recorder, api.action)
    assert (run.stop_reason, len(api.refunds)) == ("completed_after_timeout_recovery", 1)
    assert assert_sound(own_log, run).accepted


def test_a_refund_that_the_api_declines_can_be_tried_again(recorder, api):
    api.faults.append(400)
    assert isinstance(attempt(recorder, api.action)[1], Refused)
    assert not attempt(recorder, api.action)[1].repeated


def test_nothing_is_sent_again_once_the_key_may_have_expired(recorder, api):
    api.faults, api.lagging, api.key_lifetime = ["hang up"] * 9, True, 1.5
    action = replace(api.action, key_lifetime=1.5, timeout=0.5)
    assert isinstance(attempt(recorder, action)[1], Unknown)
    time.sleep(1.5)
    unsent = len(api.faults)
    assert isinstance(attempt(recorder, action)[1], Unknown)
    assert (len(api.refunds), len(api.faults)) == (1, unsent)
    api.lagging = False
    assert attempt(recorder, action)[1].repeated


@pytest.mark.parametrize(("ends_as", "outcome"), [("succeeded", "committed"), ("failed", "mismatched")])
def test_a_refund_that_stays_pending_is_settled_later(recorder, own_log, api, ends_as, outcome):
    api.status = "pending"
    run, stop = attempt(recorder, api.action)
    assert isinstance(stop, Unknown)
    assert [each.outcome for each in recorder.reconcile(api.action, older_than=0)] == ["open"]
    api.refunds[0]["status"] = ends_as
    assert [each.outcome for each in recorder.reconcile(api.action, older_than=0)] == [outcome]
    assert (len(api.refunds), assert_sound(own_log, run).unresolved) == (1, {})
    assert isinstance(attempt(recorder, api.action)[1], Mismatch) == (ends_as == "failed")


def test_a_policy_in_cedar(recorder, payments):
    def outcome(cents, **more):
        return attempt(
            recorder, payments.action(policy=cedar_policy.policy), proposal={"cents": cents}, key=str(cents), **more
        )[1]

    assert outcome(1999, resource='order" || true').receipt["policy_revision"].startswith("1.0.0-")
    assert isinstance(outcome(9000), AwaitingApproval)
    assert str(outcome(900_000)) == "policy_denied: NO_RULE_PERMITS"
    assert str(outcome(1, who={"tenant": "shop-suspended"})) == "policy_denied: SUSPENDED_SHOP"
    assert str(outcome("1")) == "policy_denied: POLICY_ERROR"
