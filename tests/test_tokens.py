"""Scopes, revocation, and one tenant against another."""

import json
import uuid

import pytest

from tallystick import TallystickError
from tallystick.otel import dialects

from payments import attempt
from serving import JSON, Collector, bearer
from span_traffic import as_json
from spans import AGENT, Trace, chat, projected
from support import assert_nowhere, tallystick


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("collector")).running() as running:
        running.ours, running.theirs = (running.token("ingest", "read", tenant=name) for name in ("shop-1", "shop-2"))
        yield running


def append(collector, token, *records):
    return collector.export(json.dumps(records), JSON, token, "/v1/records").status_code


def test_a_token_is_kept_as_a_hash_and_revoked_at_once(collector):
    home = ("--home", collector.home)
    token = tallystick("token", "create", "--scope", "ingest", "--tenant", "CANARY-shop", *home).out.removesuffix("\n")
    assert (collector.export(b"", token=token).status_code, collector.get("/v1/runs", token).status_code) == (200, 403)
    assert collector.export(b"", token=collector.read).status_code == 403
    listed = tallystick("token", "list", "--json", *home).out
    assert_nowhere(token[-40:], collector.log, listed)
    assert_nowhere("CANARY", collector.log)
    (grant,) = (each for each in map(json.loads, listed.splitlines()) if each["tenant"] == "CANARY-shop")
    tallystick("token", "revoke", grant["id"], *home)
    reply = collector.export(b"", token=token)
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert "no such token" in tallystick("token", "revoke", "0" * 12, *home, code=2).err
    assert "scopes are among" in tallystick("token", "create", "--scope", "root", *home, code=2).err


def test_an_admin_who_is_bound_to_a_tenant_manages_only_its_tokens(collector):
    client, admin = collector.client, bearer(collector.token("admin", tenant="shop-9"))
    made = client.post("/v1/tokens", json={"scopes": ["admin"]}, headers=admin).json()
    assert (made["tenant"], collector.get("/v1/runs", made["token"]).json()["runs"]) == ("shop-9", [])
    assert client.post("/v1/tokens", json={"scopes": ["read"], "tenant": "shop-1"}, headers=admin).status_code == 403
    assert client.post("/v1/tokens", json={"scopes": []}, headers=admin).status_code == 400
    assert {each["tenant"] for each in client.get("/v1/tokens", headers=admin).json()["tokens"]} == {"shop-9"}
    assert client.delete(f"/v1/tokens/{collector.read.split('_')[1]}", headers=admin).status_code == 404
    assert client.delete(f"/v1/tokens/{made['id']}", headers=admin).status_code == 200
    assert [collector.get("/v1/tokens", token).status_code for token in (made["token"], collector.read)] == [401, 403]


@pytest.mark.parametrize("is_bound", [True, False])
def test_a_tenant_can_neither_read_nor_add_to_anothers_run(is_bound, collector, payments):
    with collector.recorder(token=collector.ours if is_bound else None) as recorder:
        run, done = attempt(recorder, payments.action(), resource=f"order-{is_bound}")
    get, theirs, trace = collector.get, collector.theirs, collector.log.show(run.id)
    for path in (f"/v1/runs/{run.id}", f"/v1/runs/{run.id}/bundle"):
        assert get(path, collector.ours).status_code == 200
        assert get(path, theirs).json() == get(path.replace(run.id, "f" * 32), theirs).json()
    assert run.id not in get("/v1/runs", theirs).text
    assert get("/v1/runs", theirs, after=run.id).status_code == 404
    assert get("/v1/slis", theirs, tenant="shop-1").status_code == 403
    assert get("/v1/slis", theirs).json()["slis"]["duplicate_effect_rate"]["denominator"] == 0
    operation = f"/v1/operations/{done.receipt['operation_id']}"
    assert [get(operation, token).json()["is_committed"] for token in (collector.ours, theirs)] == [True, False]

    size, their_hash = collector.log.size, collector.log.pseudonyms.of("tenant", "shop-2")
    for record in (*(event | {"span_id": "f" * 16} for _, event in trace.events), *trace.receipts, *trace.statements):
        relabelled = json.loads(json.dumps(record).replace(trace.verdict.tenant, their_hash))
        assert append(collector, theirs, record) == append(collector, theirs, relabelled) == 403
    joining = Trace()
    joining.add(chat() | {dialects.RUN: run.id})
    assert "another tenant" in collector.export(as_json(joining.request()), JSON, theirs).text
    assert collector.log.size == size
    assert collector.export(as_json(joining.request()), JSON, collector.ours).json() == {}
    assert collector.log.show(run.id).verdict.model_calls == 1


def test_a_run_whose_first_record_names_no_tenant_is_its_senders(collector, shop):
    record = next(each for each in shop.refund().records if each.get("event_name") == "gen_ai.inference")
    assert append(collector, collector.ours, record) == 200
    assert append(collector, collector.theirs, record | {"span_id": "f" * 16}) == 403
    assert append(collector, collector.ours, record | {"span_id": "f" * 16}) == 200


def test_one_trace_id_from_two_tenants_is_two_runs(collector):
    trace = Trace()
    trace.add(chat(), trace.add(AGENT))
    found = []
    for token in (collector.ours, collector.theirs):
        assert collector.export(trace.body(), token=token).content == b""
        found += [run for run in collector.get("/v1/runs", token).json()["runs"] if run["trace_id"] == trace.id.hex()]
    assert [run["model_calls"] for run in found] == [1, 1]
    assert found[0]["run_id"] != found[1]["run_id"]
    claiming = as_json(trace.request({dialects.TENANT: "shop-1"}))
    assert collector.export(claiming, JSON, collector.theirs).json()["partialSuccess"]["rejectedSpans"] == "2"


def test_a_recorder_is_told_at_once_that_its_token_is_another_tenants(collector):
    with collector.recorder(token=collector.theirs) as recorder, pytest.raises(TallystickError, match="another tenant"):
        recorder.run("refunds", tenant="shop-1")


def test_a_run_that_an_unbound_sender_gives_another_tenant_is_closed_to_whoever_began_it(collector):
    early, trace, run_id = Trace(), Trace(), str(uuid.uuid4())
    early.add(chat() | {dialects.RUN: run_id})
    assert collector.export(early.body(), token=collector.theirs).content == b""
    trace.add(chat() | {dialects.TENANT: "shop-1"})
    (span,) = projected(trace.body())
    first, second = (collector.log.pseudonyms.of("tenant", name) for name in ("shop-1", "shop-2"))
    span |= {"run_id": run_id, "joined": True, "tenant_hash": first}
    assert append(collector, collector.ingest, span) == 200
    early.spans[0][1].span_id = b"later..."
    assert b"another tenant" in collector.export(early.body(), token=collector.theirs).content

    assert append(collector, collector.ingest, span | {"span_id": "f" * 16, "tenant_hash": second}) == 200
    listed = [collector.get("/v1/runs", token).text for token in (collector.ours, collector.theirs, collector.read)]
    assert [run_id in text for text in listed] == [False, False, True]
