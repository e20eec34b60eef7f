"""A token that is bound to one tenant cannot claim another tenant's run id by sending it first."""

import json
import uuid

import pytest

from tallystick import EffectService, Log, Recorder
from tallystick.contract.findings import Forbidden
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.run_ids import RunIdKey
from tallystick.delivery import courier
from tallystick.otel import dialects
from tallystick.otel.projection import Projector
from tallystick.otel.requests import shares_of
from tallystick.service.messages import Ask, Decide, ReadBack, Rejected
from tallystick.service.office import Agent
from tallystick.testing import MemoryRecorder

from payments import ORDER, WHO, assert_sound
from serving import Collector
from spans import AGENT, Trace, chat
from support import at


@pytest.fixture
def log(tmp_path):
    with Log.init(tmp_path / "home") as opened:
        yield opened


def create_record(log, run_id, tenant=None):
    """Return a valid record for `run_id`, which names `tenant` if one is given."""
    recorder = MemoryRecorder()
    with recorder.run("refunds") as run, run.inference("model"):
        pass
    event_name = "agent.run" if tenant else "gen_ai.inference"
    record = next(each for each in recorder.records if each["event_name"] == event_name) | {"run_id": run_id}
    return record | ({"tenant_hash": log.pseudonyms.of("tenant", tenant)} if tenant else {})


def generate_run_id(log, tenant):
    return RunIdKey.from_pseudonyms(log.pseudonyms).generate_id(log.pseudonyms.of("tenant", tenant))


def has_run(log, run_id):
    return run_id in [run.run_id for run in log.runs()]


def export_trace(log, trace, tenant):
    return log.offer(shares_of(trace.body(), in_protobuf=True), tenant)


@pytest.mark.parametrize("named_tenant", [None, "shop-2"])
def test_recorder_run_is_unaffected_when_other_tenant_sends_its_id_first(log, payments, named_tenant):
    with Recorder(log.home) as recorder:
        run = recorder.run("refunds", **WHO)
        for run_id in (run.id, run.id.upper()):
            assert log.append(create_record(log, run_id, named_tenant), tenant="shop-2").accepted == 1
        with run:
            run.effect(payments.action(), **ORDER)
    assert_sound(log, run)
    assert log.show(run.id, only="shop-1").verdict.model_calls == 0
    (separate_run,) = (each for each in log.runs() if each.run_id != run.id)
    assert len(log.show(separate_run.run_id).events) == 2
    assert log.audit(workers=1).ok


def test_joined_span_cannot_begin_run_of_other_tenant(log):
    trace, run_id = Trace(), generate_run_id(log, "shop-1")
    trace.add(chat() | {dialects.RUN: run_id})
    export_trace(log, trace, "shop-2")
    assert not has_run(log, run_id)
    export_trace(log, trace, "shop-1")
    assert has_run(log, run_id)


def test_run_id_stays_bound_after_secret_rotation(log):
    run_id = generate_run_id(log, "shop-1")
    log.rotate("secret")
    log.append(create_record(log, run_id), tenant="shop-2")
    assert not has_run(log, run_id)
    log.append(create_record(log, run_id), tenant="shop-1")
    assert has_run(log, run_id)


def test_ordinary_uuid_and_id_of_other_log_are_accepted(log):
    for run_id in (str(uuid.uuid4()), RunIdKey(b"other key").generate_id(log.pseudonyms.of("tenant", "shop-1"))):
        log.append(create_record(log, run_id), tenant="shop-2")
        assert has_run(log, run_id)


@pytest.mark.parametrize("path", [("service_receipt", "subject"), ("readback",)])
def test_receipt_cannot_name_run_of_other_tenant(log, payments, path):
    with Recorder(log.home) as recorder, recorder.run("refunds", tenant="shop-2") as run:
        receipt = json.loads(json.dumps(run.effect(payments.action(), **ORDER).receipt))
    assert log.append(receipt, tenant="shop-2").duplicate == 1
    at(receipt, path)["run_id"] = generate_run_id(log, "shop-1")
    with pytest.raises(Forbidden):
        log.append(receipt, tenant="shop-2")


@pytest.mark.parametrize("named_tenant", [None, "shop-2"])
@pytest.mark.parametrize("sender", [None, "shop-1"])
def test_trace_gets_separate_run_when_other_tenant_sent_its_run_id_first(log, sender, named_tenant):
    trace = Trace()
    root = trace.add(AGENT)
    (share,) = shares_of(trace.body(), in_protobuf=True)
    run_id = next(share.records(Projector(log.pseudonyms, sender)))["run_id"]
    log.append(create_record(log, run_id, named_tenant), tenant="shop-2")
    log.close()  # So that the run's owner is read from the database.

    assert export_trace(log, trace, sender).to_json() == {"accepted": 1, "duplicate": 0, "rejected": 0}
    trace.add(chat(), root)
    log.close()
    assert export_trace(log, trace, sender).to_json() == {"accepted": 1, "duplicate": 1, "rejected": 0}

    assert len(log.show(run_id).events) == 1
    (run,) = (each for each in log.runs(only=sender) if each.trace_id == trace.id.hex())
    assert (run.model_calls, len(log.show(run.run_id).events)) == (1, 2)
    assert run.run_id not in [each.run_id for each in log.runs(only="shop-2")]
    assert log.audit(workers=1).ok


def test_bound_service_token_cannot_name_run_of_other_tenant(log, payments, tmp_path):
    agent = Agent("agent", "t" * 16, "shop-2")
    options = {"signer": PrivateKey(), "issuer": "payments", "state": tmp_path / "state", "home": log.home}
    office = EffectService([payments.action()], agents=[agent], **options).office
    digest = "sha256:" + "0" * 64

    def create_decide(run_id):
        return Decide(Ask("refund", "shop-2", "a", "agent", None, None, "r", "k", {"cents": 1}, None, run_id, digest))

    assert office.handle(agent, create_decide(generate_run_id(log, "shop-2"))).state == "allowed"
    run_id = generate_run_id(log, "shop-1")
    for message in (create_decide(run_id), ReadBack("refund", digest, run_id, run_id, "2026-01-01T00:00:00Z")):
        with pytest.raises(Rejected, match="run_id belongs to another tenant"):
            office.handle(agent, message)


@pytest.mark.parametrize("starts_during_outage", [False, True])
def test_shared_spool_keeps_steps_of_other_tenant_for_its_own_token(tmp_path, monkeypatch, starts_during_outage):
    monkeypatch.setattr(courier, "_LINGER_SECONDS", 600)
    collector = Collector(tmp_path)
    other_token = collector.token("ingest", tenant="shop-2")
    with collector.running():
        pass
    other_recorder = collector.recorder(token=other_token) if starts_during_outage else None
    with collector.recorder() as recorder, recorder.run("refunds", tenant="shop-1") as run:
        for _ in range(3):
            with run.inference("model"):
                recorder.flush()
    with collector.running(), collector.log:
        (other_recorder or collector.recorder(token=other_token)).close()
        assert list(collector.log.runs(tenant="shop-2")) == []
        collector.recorder().close()
        assert [(each.run_id, each.model_calls, each.complete) for each in collector.log.runs()] == [(run.id, 3, True)]
