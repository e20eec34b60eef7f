"""An agent and a service that reach the log through a collector."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tallystick import (
    Action,
    Approver,
    AwaitingApproval,
    Charter,
    Log,
    Recorder,
    Refused,
    TallystickError,
    Unknown,
    Verifier,
    load_key,
)
from tallystick.delivery import courier, remote

from payments import ORDER, Payments, assert_sound, attempt, raising
from serving import Collector, bearer
from support import assert_nowhere, tallystick

AGENT = """
import tallystick
with tallystick.Recorder().run("refunds", tenant="CANARY", caller="CANARY") as run, run.tool("lookup"):
    print(run.id)
"""
TARGET = """
import tallystick
paid = {}
refund = tallystick.Action(
    "refund",
    commit=lambda request: paid.setdefault(request.idempotency_key, request.proposal),
    observe=lambda request: paid.get(request.idempotency_key),
    policy=lambda request: True,
)
"""


@pytest.fixture
def collector(tmp_path):
    made = Collector(tmp_path, charter=Charter({"workflows": {"refunds": {"verifiers": ["self", "review"]}}}))
    yield made
    made.log.close()


def settings_of(collector, name="agent"):
    (file := collector.folder / "secret").write_text(collector.secret + "\r\n")
    named = {"URL": collector.url, "TOKEN": collector.ingest, "SECRET_FILE": file, "HOME": collector.folder / name}
    return {f"TALLYSTICK_{key}": str(value) for key, value in named.items()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_effect_with_an_approval_and_a_verifier_from_the_environment_alone(collector, payments, monkeypatch):
    action, key = payments.action(approval=True), collector.folder / "review.key"
    with collector.running():
        trust = tallystick("keys", "new", key, "--issuer", "review", "--purpose", "verify").out
        (collector.folder / "review.json").write_text(trust)
        collector.log.add_trust(collector.folder / "review.json")
        for name, value in settings_of(collector).items():
            monkeypatch.setenv(name, value)
        with Recorder() as recorder:
            run, waiting = attempt(recorder, action)
        assert isinstance(waiting, AwaitingApproval)
        approval = Approver().approve(waiting.request, by="lead-2")
        with Recorder() as recorder:
            with recorder.resume(waiting.request, approval) as resumed:
                resumed.effect(action, **ORDER)
            assert attempt(recorder, action)[1].repeated
        Verifier(load_key(key), "review").accept(run.id)
    assert (resumed.id, len(payments.paid)) == (run.id, 1)
    assert assert_sound(collector.log, run).confirmed_by[0].startswith("review")
    assert {path.name for path in (collector.folder / "agent").iterdir()} == {"effects", "collectors"}


def test_an_ingest_token_reads_only_with_the_secret_and_never_lists(collector):
    with collector.running(), collector.recorder() as recorder:
        with recorder.run("refunds") as run:
            pass
        proof = bearer(collector.ingest) | {remote.SECRET_HEADER: collector.log.secrets.shared.proof}
        assert collector.get(f"/v1/runs/{run.id}", collector.ingest).status_code == 403
        paths = (f"/v1/runs/{run.id}", "/v1/runs", f"/v1/runs/{run.id}/bundle")
        assert [collector.client.get(path, headers=proof).status_code for path in paths] == [200, 403, 403]


def test_the_spool_outlives_an_outage_and_a_restart(collector):
    def agent():
        environment = os.environ | settings_of(collector)
        return subprocess.run(
            [sys.executable, "-c", AGENT], env=environment, capture_output=True, text=True, check=True
        )

    with collector.running():
        pass
    during = [agent() for _ in range(2)]
    assert all("wait in the spool" in done.stderr for done in during)
    spooled = [path.read_text() for path in (collector.folder / "agent").rglob("*.json")]
    assert (len(spooled), list(collector.log.runs())) == (2, [])
    collector.port = 0
    with collector.running():
        after = agent()
    assert {run.run_id for run in collector.log.runs() if run.complete} == {d.stdout.strip() for d in (*during, after)}
    assert not list((collector.folder / "agent").rglob("*.json"))
    assert_nowhere("CANARY", collector.log, *spooled)


def test_in_an_outage_an_effect_is_refused_and_the_rest_is_delivered_unasked(collector, payments):
    with collector.running():
        recorder = collector.recorder()
        assert not attempt(recorder, payments.action(), resource="before")[1].repeated
    run, refused = attempt(recorder, payments.action())
    assert (type(refused), len(payments.paid)) == (Refused, 1)
    with collector.running(), recorder:
        eventually(lambda: any(each.run_id == run.id and each.complete for each in collector.log.runs()))
        assert not attempt(recorder, payments.action())[1].repeated


def test_a_collector_that_hangs_holds_up_only_the_first_run(collector, monkeypatch):
    monkeypatch.setattr(remote, "_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        collector.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        recorder, asked = collector.recorder(), []
        request = recorder._log._endpoint.request
        monkeypatch.setattr(recorder._log._endpoint, "request", lambda *a, **k: asked.append(1) or request(*a, **k))
        for _ in range(30):
            with recorder.run("refunds"):
                pass
        assert len(asked) < 10
        recorder.close()
    with collector.running():
        collector.recorder().close()
    assert sum(run.complete for run in collector.log.runs()) == 30


def test_records_that_a_token_may_not_add_wait_for_one_that_may(collector, monkeypatch):
    monkeypatch.setattr(courier, "_LINGER_SECONDS", 600)  # Or the first recorder's retry could deliver both.
    with collector.running():
        pass
    with collector.recorder() as recorder:
        for tenant in ("shop-1", "shop-2"):
            with recorder.run("refunds", tenant=tenant):
                pass
    with collector.running():
        collector.recorder(token=collector.token("ingest", tenant="shop-2")).close()
        assert [len(list(collector.log.runs(tenant=name))) for name in ("shop-1", "shop-2")] == [0, 1]
        collector.recorder().close()
    assert [run.complete for run in collector.log.runs()] == [True, True]


def test_a_missing_or_wrong_secret_or_token_is_an_error_and_nothing_is_made(collector, tmp_path):
    with collector.running():
        for given, cause in (
            ({"secret": None}, "TALLYSTICK_SECRET"),
            ({"secret": "another secret, long enough"}, "not this log's"),
            ({"secret": collector.secret[:-2]}, "cut short"),
            ({"token": "tst_unknown"}, "401"),
            ({"url": collector.url + "/v1/traces"}, "404"),
            ({"url": "http://collector.invalid"}, "unencrypted"),
        ):
            right = {"url": collector.url, "token": collector.ingest, "secret": collector.secret}
            with pytest.raises(TallystickError, match=cause):
                Recorder(tmp_path / "agent", **right | given)
    assert not (tmp_path / "agent").exists()


def test_a_log_takes_its_secret_from_the_environment_and_then_holds_to_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLYSTICK_SECRET", "any long random string")
    with (
        Collector(tmp_path).running() as collector,
        Recorder(tmp_path / "a", url=collector.url, token=collector.ingest) as r,
    ):
        assert attempt(r, Payments().action())[0].stop_reason == "completed"
    monkeypatch.setenv("TALLYSTICK_SECRET", "another long random string")
    with pytest.raises(TallystickError, match="is not the secret of the log"):
        Recorder(collector.home)


@pytest.mark.parametrize("variable", ["KUBERNETES_SERVICE_HOST", "AWS_LAMBDA_FUNCTION_NAME"])
def test_no_log_is_made_on_a_disk_that_is_about_to_vanish(variable, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "set")
    with pytest.raises(TallystickError, match="TALLYSTICK_URL"):
        Recorder()
    assert not (tmp_path / ".tallystick").exists()
    Recorder(tmp_path / "volume").close()
    assert Log(tmp_path / "volume").size == 2


def test_a_pinned_trust_takes_the_place_of_the_collectors(collector, payments, monkeypatch):
    (collector.folder / "target.py").write_text(TARGET)
    words = ["service", f"{collector.folder}/target.py:refund", "--issuer", "payments", "--port", "0"]
    command = [sys.executable, "-m", "tallystick", *words, "--state", (state := collector.folder / "state")]
    with (
        collector.running(),
        subprocess.Popen(
            command, env=os.environ | settings_of(collector, "service"), stdout=subprocess.PIPE
        ) as service,
    ):
        try:
            url = service.stdout.readline().decode().split()[-1]
            action = Action("refund", url=url, token=(state / "agent.token").read_text())
            collector.log.add_trust(state / "trust.json")
            with collector.recorder(token=collector.token("ingest", tenant="shop-1")) as recorder:
                run, done = attempt(recorder, action)
            monkeypatch.setenv("TALLYSTICK_TRUST", json.dumps({"keys": []}))
            with collector.recorder() as recorder:
                assert attempt(recorder, action, resource=2)[1].stop_reason == "service_receipt_invalid"
                assert attempt(recorder, payments.action(), resource=3)[0].stop_reason == "completed"
        finally:
            service.terminate()
    assert (done.receipt["service_receipt"]["issuer"], assert_sound(collector.log, run).unresolved) == ("payments", {})
    assert "service_commit" in [each["record_type"] for each in collector.log.show(run.id).statements]


def test_agents_that_share_a_collector_and_no_claims_never_pay_twice(collector, payments):
    with collector.running():
        with collector.recorder("image") as first:
            attempt(first, Payments().action(), resource="before the copies")
        homes = [shutil.copytree(collector.folder / "image", collector.folder / f"pod-{number}") for number in range(4)]
        recorders = [collector.recorder(home.name) for home in homes]
        for order in range(15):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda each, order=order: attempt(each, payments.action(), resource=order), recorders))
            for recorder in recorders:  # All may have stood back for one another.
                attempt(recorder, payments.action(), resource=order)
            assert len(payments.paid) == order + 1
        for recorder in recorders:
            recorder.close()


def test_only_the_agent_that_holds_a_claim_can_settle_it(collector, payments):
    def pay_and_time_out(request):
        payments.commit(request)
        raise TimeoutError

    lost = payments.action(commit=pay_and_time_out, observe=payments.observe_after_payment(raising(ConnectionError())))
    with collector.running():
        token = collector.token("ingest", "read")
        with collector.recorder("one", token) as one, collector.recorder("other", token) as other:
            run, outcome = attempt(one, lost)
            assert type(outcome) is type(attempt(other, payments.action())[1]) is Unknown
            assert [each.outcome for each in other.reconcile(payments.action(), older_than=0)] == ["open"]
            assert [each.outcome for each in one.reconcile(payments.action(), older_than=0)] == ["committed"]
            assert attempt(one, payments.action())[1].repeated
    assert (len(payments.paid), assert_sound(collector.log, run).unresolved) == (1, {})


def test_a_retry_in_an_outage_is_not_told_that_nothing_happened(collector, payments):
    with collector.running():
        recorder = collector.recorder()
        attempt(recorder, payments.action())
    with recorder:
        assert [type(attempt(recorder, payments.action(), resource=o)[1]) for o in ("order-1", 2)] == [Unknown, Refused]


@pytest.mark.parametrize("has_seen_it", [True, False])
def test_a_run_that_begins_in_an_outage_keeps_to_the_charter(has_seen_it, tmp_path, payments):
    collector = Collector(tmp_path, charter=Charter({"workflows": {"refunds": {"budgets": {"steps": 1}}}}))
    with collector.running():
        collector.recorder("agent" if has_seen_it else "another").close()
    with collector.recorder() as recorder, suppress(Refused), recorder.run("refunds") as run:
        assert run._allowance.budgets == ({"steps": 1} if has_seen_it else {})
        with collector.running():
            for order in range(3):
                run.effect(payments.action(), resource=order, proposal=1)
    assert (len(payments.paid), run.stop_reason) == (1, "budget_exhausted")
