"""A service in a process of its own, as `tallystick service` starts it."""

import http.client
import json
import os
import sqlite3
import ssl
import subprocess
import sys
import uuid
from contextlib import closing
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import msgspec
import pytest
from served import Served

from tallystick import (
    Action,
    Agent,
    Approver,
    EffectService,
    Log,
    PublicKey,
    Recorder,
    Refused,
    TallystickError,
    Trust,
    Unknown,
    verify,
)
from tallystick.crypto.keys import PrivateKey
from tallystick.delivery import endpoint
from tallystick.service.approval import taken_apart
from tallystick.service.client import Client
from tallystick.service.messages import CAUSES, Ask, Commit, Decide, Rejected

from payments import ORDER, WHO, assert_sound, attempt, raising, shift_clock
from proofs import text_of
from support import ROOT, fractions, tallystick, tls_options


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served")).running() as served:
        yield served


@pytest.fixture
def served(running):
    (running.folder / "books.jsonl").write_text("")
    return running


@pytest.fixture
def recorder(served):
    with Recorder(served.home) as opened:
        yield opened


@pytest.fixture
def order():
    return str(uuid.uuid4())


def ask(order, cents, **more):
    raw = {"action": "refund", "tenant": "shop-1", "account": "shop-1", "agent": "agent", "caller": "clerk-1"}
    raw |= {"subject": None, "resource": order, "key": order, "proposal": {"cents": cents}, "revision": None}
    return Ask(**raw | {"run_id": str(uuid.uuid4()), "release_digest": "sha256:" + "0" * 64} | more)


def test_a_served_effect_is_vouched_for_by_a_key_that_the_agent_never_holds(served, recorder, order):
    run, done = attempt(recorder, served.action, resource=order)
    assert (done.result, assert_sound(served.log, run).accepted) == ("paid", True)
    verdict = verify(served.log.bundle(run.id), served.log.trust)
    assert any("was allowed by policy, signed by payments" in said for said in verdict.proven)
    assert not any("itself" in said or "not signed" in said for said in (*verdict.proven, *verdict.asserted))
    assert {path.stat().st_mode & 0o077 for path in served.state.iterdir() if path.name != "trust.json"} == {0}
    assert order.encode() not in b"".join(path.read_bytes() for path in served.state.iterdir())


def test_a_real_timeout_is_recovered(served, recorder, order):
    impatient = replace(served.action, timeout=0.5)
    run, _ = attempt(recorder, impatient, resource=order, proposal={"cents": 1, "takes": 1})
    assert (run.stop_reason, served.payments()) == ("completed_after_timeout_recovery", 1)


@pytest.mark.parametrize(
    ("authorization", "body", "status"),
    [
        (None, b'{"type": "sweep"}', 401),
        ("Bearer wrong", b'{"type": "sweep"}', 401),
        ("Basic {}", b'{"type": "sweep"}', 401),
        ("Bearer {}", b'{"type": "sweep"}', 200),
        ("Bearer {}", b'{"type": "commit", "ask": "CANARY"}', 400),
        ("Bearer {}", b"[" * 5000, 400),
        ("Bearer {}", b" " * (2**21 + 1), 413),
    ],
    ids=range(7),
)
def test_who_and_what_is_turned_away(served, authorization, body, status):
    with closing(http.client.HTTPConnection(urlsplit(served.url).netloc)) as connection:
        headers = {"Authorization": authorization.format(served.token)} if authorization else {}
        connection.request("POST", "/v1/effects", body, headers)
        with connection.getresponse() as response:
            assert (response.status, b"CANARY" in response.read()) == (status, False)


def test_a_token_is_for_one_agent_and_may_be_for_one_tenant(served, recorder, order):
    bound = replace(served.action, token=(served.state / "bound.token").read_text())
    assert "not that of the Recorder" in str(attempt(recorder, bound, resource=order)[1])
    with Recorder(served.home, agent="bound") as theirs:
        assert attempt(theirs, bound, who=WHO | {"tenant": "shop-2"})[1].stop_reason == "tenant_mismatch"
        assert attempt(theirs, bound, resource=order)[1].result == "paid"


@pytest.mark.parametrize(
    ("replayed_on", "stop_reason"),
    [
        ({"resource": "another", "key": "another"}, "approval_digest_mismatch"),
        ({"resource": "another"}, "approval_digest_mismatch"),
        ({"key": "a second refund"}, "approval_digest_mismatch"),
        ({"proposal": {"cents": 9001}}, "approval_digest_mismatch"),
        ({"tenant": "shop-2"}, "approval_digest_mismatch"),
        ({"account": "payroll"}, "approval_digest_mismatch"),
        ({"caller": "clerk-2"}, "approval_digest_mismatch"),
        ("after expiry", "approval_expired"),
        ("self-signed", "approval_identity_invalid"),
        ("automatic", "approval_identity_invalid"),
        ({}, None),
    ],
)
def test_the_service_itself_refuses_a_replayed_approval(served, recorder, order, monkeypatch, replayed_on, stop_reason):
    """The messages come from an agent that skips its own guard."""
    service = Client(served.url, served.token, 30)
    with monkeypatch.context() as patch:
        shift_clock(patch, -3601 if replayed_on == "after expiry" else 0)
        request = attempt(recorder, served.action, resource=order, proposal={"cents": 9000})[1].request
        approval = (Approver(home=served.home) if replayed_on == "self-signed" else served.approver).approve(
            request, by="lead"
        )
    if replayed_on == "automatic":
        approval = service(Decide(ask(order, 1))).approval
    asked = ask(order, 9000, **replayed_on if isinstance(replayed_on, dict) else {})
    reply = service(Commit(asked, str(uuid.uuid4()), service(Decide(asked)).decision, *taken_apart(approval)))
    assert (reply.stop_reason, served.payments()) == (stop_reason, 0 if stop_reason else 1)


def test_the_approvers_id_reaches_the_service_and_is_disclosed_from_its_state(served, recorder, order, tmp_path):
    approve = partial(served.approver.approve, by="lead-2")
    attempt(recorder, served.action, resource=order, proposal={"cents": 9000}, approval=approve)
    proof = served.log.prove(order, tenant="shop-1", out=tmp_path / "proof", disclose=True, openings=[served.state])
    assert proof.verdict.account.summary[0].endswith("9000, approved by lead-2, committed once, confirmed by payments")
    assert "lead-2" not in text_of(served.home) + text_of(served.state)


def test_an_agent_can_neither_vouch_for_itself_nor_hide_an_effect(served, recorder, order):
    service, small = Client(served.url, served.token, 30), ask(order, 1)
    allowed = service(Decide(small))
    large = msgspec.structs.replace(small, proposal={"cents": 999_999})
    for decision in (allowed.decision, service(Decide(large)).decision | {"decision": "allow"}, {}):
        reply = service(Commit(large, str(uuid.uuid4()), decision, allowed.approval))
        assert (reply.state, reply.stop_reason) == ("refused", "policy_denied_at_commit")

    assert service(Commit(small, str(uuid.uuid4()), allowed.decision, allowed.approval)).state == "committed"
    hidden = served.log.show(small.run_id).verdict  # The agent has logged nothing.
    assert ([effect.authority for effect in hidden.effects], len(hidden.unresolved)) == (["allowed"], 1)
    assert verify(served.log.bundle(small.run_id), served.log.trust).intact
    settled = recorder.reconcile(served.action, older_than=0, since=hidden.started_at)
    assert [(each.run_id, each.outcome) for each in settled] == [(small.run_id, "committed")]


def test_a_compensation_cannot_be_called_on_an_effect_that_matches(served, recorder, order):
    run, done = attempt(recorder, served.action, resource=order)
    operation, service = done.receipt["operation_id"], Client(served.url, served.token, 30)
    for more in ({}, {"compensates": operation, "key": operation, "run_id": run.id}):
        assert (
            service(Decide(ask(order, 1999, action="refund_compensation", **more))).stop_reason == "validation_failed"
        )
    with pytest.raises(Rejected, match="no such action"):
        service(Decide(ask(order, 1, action="donate")))


def test_what_would_spoil_the_receipt_is_found_before_the_commit(served, tmp_path, order):
    with Recorder(tmp_path / "stranger") as stranger:
        assert "another pseudonym secret" in str(attempt(stranger, served.action, resource=order)[1])
    (entry,) = json.loads((served.state / "trust.json").read_text())["keys"]
    with Recorder(served.home) as recorder:
        for narrowed in ({"not_before": "2999-01-01T00:00:00Z"}, {"purposes": ["commit"]}, {"self_attested": True}):
            (tmp_path / "narrowed.json").write_text(json.dumps({"keys": [entry | narrowed]}))
            tallystick("keys", "trust", tmp_path / "narrowed.json", "--home", served.home)
            outcome = attempt(recorder, served.action, resource=order)[1]
            served.log.add_trust(served.state / "trust.json")
            assert (type(outcome), outcome.stop_reason, served.payments()) == (Refused, "service_receipt_invalid", 0)


@pytest.mark.parametrize("in_doubt", [False, True])
def test_moving_an_action_out_neither_pays_again_nor_loses_a_doubt(
    served, recorder, payments, order, in_doubt, monkeypatch
):
    with monkeypatch.context() as patch:  # As before the log trusted the service.
        patch.setattr("tallystick.agent.guard._is_served_elsewhere", lambda *_: False)
        run, _ = attempt(
            recorder, payments.action(**{"commit": raising(TimeoutError)} if in_doubt else {}), resource=order
        )
    outcome = attempt(recorder, served.action, resource=order)[1]
    assert (type(outcome), outcome.stop_reason, served.payments()) == (Unknown, "idempotency_conflict", 0)
    settled = recorder.reconcile(served.action, older_than=0, since=served.log.show(run.id).verdict.started_at)
    assert [(each.outcome, each.detail) for each in settled] == [("open", CAUSES["claims_lost"])] * in_doubt


def test_raw_values_do_not_cross_a_network_in_the_clear():
    with pytest.raises(TallystickError, match="unencrypted"):
        Client("http://ledger.invalid", "token", 1)


def test_a_service_that_dies_after_paying_and_reconcile(tmp_path):
    served = Served(tmp_path)
    with served.running(), Recorder(served.home) as recorder:
        run, outcome = attempt(recorder, served.action, proposal={"cents": 1, "crash": True})
        assert isinstance(outcome, Unknown)
        assert attempt(recorder, served.action, resource=2)[1].stop_reason == "timeout_exhausted"
    assert "no service was given" in tallystick("reconcile", "--home", served.home, code=1).out
    with served.running():
        environment = os.environ | {"TALLYSTICK_SERVICE_TOKEN_FILE": str(served.state / "agent.token")}
        words = ("reconcile", "--url", served.url, "--older-than", "0", "--home", served.home)
        assert json.loads(tallystick(*words, "--json", env=environment).out)["outcome"] == "committed"
        assert tallystick(*words, env=environment).out == "Nothing is in doubt.\n"
    assert (served.payments(), assert_sound(served.log, run).unresolved) == (1, {})


def test_over_tls_with_a_certificate_that_must_be_trusted(tmp_path, monkeypatch):
    served = Served(tmp_path)
    with (
        served.running(*tls_options(tmp_path)),
        Recorder(served.home) as recorder,
    ):
        assert "SSLCertVerificationError" in str(attempt(recorder, served.action)[1])
        monkeypatch.setattr(endpoint, "_tls", lambda: ssl.create_default_context(cafile=tmp_path / "cert.pem"))
        assert attempt(recorder, served.action)[1].result == "paid"


def test_an_operator_frees_a_served_operation_that_never_happened(served, recorder, order):
    run, _ = attempt(recorder, served.action, resource=order, proposal={"cents": 1, "unreachable": True})
    (operation,) = served.log.show(run.id).verdict.unresolved.values()
    assert attempt(recorder, served.action, resource=order)[1].stop_reason == "idempotency_conflict"
    words = ("service", f"{served.folder}/target.py:refund", "--issuer", "payments", "--state", served.state)
    tallystick(*words, "--not-committed", operation, "--home", served.home)
    assert not attempt(recorder, served.action, resource=order)[1].repeated
    assert "not in doubt" in tallystick(*words, "--not-committed", operation, "--home", served.home, code=2).err


def test_a_signer_that_fails_after_the_commit_loses_nothing(served, tmp_path, payments, order):
    class Kms:
        key = PrivateKey()
        key_id, public_key, failures = "kms-1", PublicKey("ed25519", key.public_key.raw), 1

        def sign(self, message):
            if payments.paid and self.failures:
                self.failures -= 1
                raise ConnectionError
            return self.key.sign(message)

    agent = Agent("agent", "a token of enough length")
    service = EffectService(
        [payments.action()], signer=Kms(), issuer="kms", state=tmp_path, agents=[agent], home=served.home
    )
    served.log.add_trust(Trust(service.trust))
    with Recorder(served.home) as recorder:
        run, _ = attempt(recorder, Action("refund", port=partial(service.office.handle, agent)), resource=order)
    assert (assert_sound(served.log, run).stop_reason, len(payments.paid)) == ("completed_after_timeout_recovery", 1)


RACER = """
import multiprocessing, sys, tallystick
home, kind, *where = sys.argv[1:]
if kind == "sql":
    import sql_refunds
    refund = sql_refunds.refund_action(where[0])
elif kind == "served":
    refund = tallystick.Action("refund", url=where[0], token=where[1])
else:
    from target import refund
forking = multiprocessing.get_context("fork")
start = forking.Barrier(32)

def race():
    recorder = tallystick.Recorder(home)
    start.wait()
    with recorder.run("races", tenant="shop-1") as run:
        done = run.effect(refund, resource="order-raced", proposal={"cents": 1999})
    sys.exit(10 + done.repeated)

tallystick.Recorder, tallystick.Log
racers = [forking.Process(target=race) for _ in range(32)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
print(sorted(racer.exitcode for racer in racers))
"""


@pytest.mark.parametrize("kind", ["in process", "served", "sql"])
def test_32_processes_racing_on_one_operation_commit_once(served, tmp_path, kind):
    home, where = (
        (served.home, [served.url, served.token]) if kind == "served" else (tmp_path / "home", [tmp_path / "shop.db"])
    )
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.executescript(
            "CREATE TABLE orders (id, shop, paid, refunded, revision);"
            "INSERT INTO orders VALUES ('order-raced', 'shop-1', 1e6, 0, 1)"
        )
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "examples"), str(served.folder), *sys.path])
        }
        raced = subprocess.run(
            [sys.executable, "-c", RACER, home, kind, *where], env=environment, capture_output=True, text=True
        )
        assert raced.stdout == f"{[10] + [11] * 31}\n", raced.stderr
        assert (shop.execute("SELECT refunded FROM orders").fetchone()[0], served.payments()) == (
            (1999, 0) if kind == "sql" else (0, 1)
        )
    log = Log(home)
    measured = fractions(log.sli(workflow="races"))
    assert (measured["duplicate_effect_rate"], measured["trace_completeness"]) == ((0, 1), (32, 32))
    assert all(run.ok and not run.unresolved for run in log.runs(workflow="races"))
    assert log.audit()


def test_an_agent_that_dies_in_an_in_process_commit_and_reconcile(served, tmp_path):
    script = f"""
import sys, tallystick, target
with tallystick.Recorder(sys.argv[1]).run("refunds") as run:
    run.effect(target.refund, **{ORDER!r} | {{"proposal": {{"cents": 1, "crash": True}}}})
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "home"], cwd=served.folder).returncode == 1
    assert Log(tmp_path / "home").sli()["unresolved_effects"] == 1
    words = ("reconcile", "target:refund", "--home", tmp_path / "home")
    assert "too recent" in tallystick(*words, cwd=served.folder, code=1).out
    assert tallystick(*words, "--older-than", "0", cwd=served.folder).out.startswith("committed")
    measured = Log(tmp_path / "home").sli()
    assert (measured["unresolved_effects"], fractions(measured)["unauthorized_effect_rate"]) == (0, (0, 1))


@pytest.mark.parametrize("url", ["https://a..b", "http://127.0.0.1/caf\u00e9", "http://127.0.0.1:port"])
def test_a_url_that_no_request_could_be_sent_to_is_refused_at_once(url):
    with pytest.raises(TallystickError, match="url is malformed"):
        Client(url, "token", 1)
