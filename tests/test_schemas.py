import json
import random

import jsonschema
import jsonschema_rs
import pytest

from tallystick import schemas
from tallystick.contract import catalog
from tallystick.contract.vocabulary import STOP_REASONS

from spans import a_span_record
from support import at, changed, nudged, paths, read_lines

ODD_VALUES = [
    *(..., None, True, 0, 1, -1, 1.0, 1.5, 1e300, [], {}, [{}], {"code": "AB"}, ["AB", "AB"]),
    *("", "a", "ab", "Ab", "AB", "a b", "ab\n", "é", "1.2.3", "1.2", "١.٢.٣", "x" * 43, "x" * 128, "x" * 129),  # noqa: RUF001
    *("sha256:" + "a" * 64, "sha256:" + "A" * 64, "sha256:" + "a" * 63, "a" * 16, "a" * 32),
    *("2026-08-07T17:00:00Z", "2026-02-30T17:00:00Z", "2026-08-07", "2026-08-07T17:00:00"),
    *("33CE5E6C-000A-443D-9F63-5750A87A6990", "unattended_workload", "mixed", "irreversible", "legal_hold", "none"),
]


def mutations(document, chance):
    every = list(paths(document))
    for path in every:
        value = at(document, path)
        yield from (changed(document, path, other) for other in [nudged(value), *ODD_VALUES])
        if isinstance(value, dict):
            yield changed(document, (*path, "extra"), 1)
        if isinstance(value, list) and value:
            for count in (2, 32, 33):
                yield changed(document, path, [value[0]] * count)
                key = next(iter(value[0])) if isinstance(value[0], dict) else None
                if key:
                    yield changed(document, path, [value[0] | {key: f"id_{n}"} for n in range(count)])
    yield changed(document, ("extra",), 1)
    for _ in range(300):
        twice = changed(document, chance.choice(every), chance.choice(ODD_VALUES))
        yield changed(twice, chance.choice(list(paths(twice))), chance.choice(ODD_VALUES))


def assert_agree(kind, oracle, documents):
    verdicts = []
    for document in documents:
        for mutant in mutations(document, random.Random(0)):
            verdicts.append(oracle.is_valid(mutant))
            assert (not kind.schema.findings(mutant)) == verdicts[-1], mutant
    assert 100 < sum(verdicts) < len(verdicts) - 100


def oracle(path):
    return jsonschema_rs.validator_for(json.loads(path.read_text()), validate_formats=True)


def test_transitions_are_accepted_and_rejected_as_by_version_1_2_0(conformance):
    events = read_lines(conformance / "invoice-runs/events.jsonl")
    shapes = list({(*event["details"], "stop_reason" in event): event for event in events}.values())
    unattended = changed(events[0], ("telemetry", "agent.caller.id_hash"), ...) | {"actor_mode": "unattended_workload"}
    coded = changed(events[0], ("details", "error"), {"code": "INVALID", "validation_codes": ["TOO_HIGH"]})
    theirs = oracle(conformance / "telemetry-schemas/trace-event.schema.json")
    assert_agree(catalog.TRANSITION, theirs, [*shapes, unattended, coded, events[0] | {"stop_reason": "completed"}])


def test_receipts_are_accepted_and_rejected_as_by_version_1_2_0(conformance):
    theirs = oracle(conformance / "telemetry-schemas/effect-receipt.schema.json")
    assert_agree(catalog.RECEIPT, theirs, read_lines(conformance / "invoice-runs/receipts.jsonl")[:1])


def test_bundles_are_accepted_and_rejected_as_by_weaver(conformance, weaver_schema):
    names = ("trace_bundle.json", "trace_bundle_signed_valid.json")
    bundles = [json.loads((conformance / "weaver/valid" / name).read_text()) for name in names]
    assert_agree(catalog.BUNDLE, weaver_schema, bundles)


def test_the_published_schemas_work_in_another_validator(shop):
    every, run = schemas(), shop.refund(approver="someone")
    run.verification("accepted")
    for schema in every.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    run.records.append(a_span_record())
    names = [record.get("event_name", "effect_receipt") for record in run.records]
    assert set(names) == {kind.name for kind in (*catalog.EVENTS, catalog.RECEIPT)}
    for name, record in zip(names, run.records, strict=True):
        jsonschema.validate(record, every[name])


@pytest.mark.parametrize("kind", [*catalog.EVENTS, catalog.RECEIPT], ids=lambda kind: kind.name)
def test_no_record_has_room_for_free_text(kind, shop):
    run = shop.refund(approver="someone")
    run.verification("accepted")
    record = next(record for record in (*run.records, a_span_record()) if catalog.Catalog().identify(record) is kind)
    for path in [("note",), *paths(record)]:
        found = kind.schema.findings(changed(record, path, "CANARY in words"))
        assert found, path
        assert "CANARY" not in repr(found)


def test_splitting_loses_nothing_and_leaves_no_pseudonym_of_a_party_in_the_body(shop):
    run = shop.refund(approver="someone")
    for record in run.records:
        before = json.dumps(record)
        body, confidential = catalog.Catalog().identify(record).split(record)
        assert catalog.join(body, confidential) == record
        assert json.dumps(record) == before
        assert not any(secret in json.dumps(body) for secret in (*run.who.values(), run.resource, "cost"))


def test_there_are_25_stop_reasons():
    assert len(set(STOP_REASONS)) == 25
