"""What the tests of the monitor share: a clock that they set, and ways to make runs at a time."""

import tomllib
from datetime import UTC, datetime, timedelta

from tallystick import Charter, Log
from tallystick.contract import instants

from support import records_of
from traffic import CHARTER, WORKFLOW, Run


class Clock:
    """Stands in for `time.time_ns`, for the log and the monitor alike."""

    def __init__(self):
        self.now = datetime(2026, 9, 10, tzinfo=UTC)

    def __call__(self):
        return instants.from_datetime(self.now)

    def advance(self, **span):
        self.now += timedelta(**span)

    def ago(self, **span):
        return self.now - timedelta(**span)


def hold_to(log, *, overall=None, declared=None, **objectives):
    document = tomllib.loads(CHARTER) | {"objectives": overall or {}}
    document["workflows"][WORKFLOW] |= {"objectives": objectives} | (declared or {})
    Log.init(log.home, charter=Charter(document))


def settle(monitor, limit=250):
    while not monitor.refresh(limit):
        pass
    return monitor


def firing(monitor):
    return sorted(alert.name for alert in settle(monitor).alerts().firing)


def play(log, shop, at, *, good=0, bad=0):
    """Runs that all start at one time. The bad ones end without an outcome."""
    runs = []
    for is_good in [True] * good + [False] * bad:
        shop.clock = at
        runs.append(shop.refund() if is_good else Run(shop).end("internal_error"))
    log.append(*records_of(*runs))
    return runs


def in_workflow(run, name):
    for record in run.records:
        if "workflow_id" in record:
            record["workflow_id"] = name
        if "telemetry" in record:
            record["telemetry"]["agent.workflow.id"] = name
        if components := record.get("component_versions"):
            record["component_versions"] = components | {"workflow": components["workflow"] | {"id": name}}
    return run


def take(run, event_name):
    """Removes a run's first such record, and returns it."""
    record = next(record for record in run.records if record.get("event_name") == event_name)
    run.records.remove(record)
    return record


def revoked(trust, key_id):
    return {"keys": [key | {"revoked": key["kid"] == key_id} for key in trust["keys"]]}
