import json
import os
import time
from contextlib import closing

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, settings

from tallystick import Approver, Charter, Log, Recorder

import databases
from payments import Payments
from proofs import Deployment
from support import CONFORMANCE, new_log
from traffic import Shop
from watching import Clock

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# The suites of the store and the service, which `--postgres` runs again with every log and claim in PostgreSQL.
ON_BOTH = """approvals audit backups bundles cluster collector console crashes erasure export forgetting_model guard
    invoice_runs log monitor otlp proofs recorder restoring retention rotation runs secret_rotation service slis tokens
    watch withholding conflicts resend operator_commands run_ids overrides open_effects sequence_gaps
    erasure_coverage clock_jumps key_retirement restore_origins resource_queue"""


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="run the store's and the service's tests on PostgreSQL")


def pytest_ignore_collect(collection_path, config):
    is_a_test = collection_path.name.startswith("test_")
    return (config.getoption("postgres") and is_a_test and collection_path.stem[5:] not in ON_BOTH.split()) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("postgres"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sqlite")])
        items[:] = [item for item in items if not item.get_closest_marker("sqlite")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"nothing may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _away_from_the_users_own_log(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TALLYSTICK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="session")
def postgres():
    with closing(databases.Cluster("fsync = off", "autovacuum = off")) as cluster:
        yield cluster


@pytest.fixture(scope="session", autouse=True)
def _database(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("postgres"):
            databases.put_new_folders_on(request.getfixturevalue("postgres"), patch)
        yield


@pytest.fixture(scope="session")
def conformance():
    if not CONFORMANCE.is_dir():
        pytest.skip("other implementations' test data is not in ../shared/conformance")
    return CONFORMANCE


@pytest.fixture
def shop():
    return Shop(seed=7)


@pytest.fixture
def clock(monkeypatch):
    """Ask for it before `log`, so that the log is made by it too."""
    monkeypatch.setattr(time, "time_ns", Clock())
    return time.time_ns


@pytest.fixture
def log(tmp_path, shop):
    with new_log(tmp_path / "home", shop) as opened:
        yield opened


@pytest.fixture(scope="session")
def weaver_schema(conformance):
    """Weaver's own TraceBundle schema."""
    every = [json.loads(path.read_text()) for path in (conformance / "weaver/schemas").rglob("*.json")]
    registry = jsonschema_rs.Registry([(schema["$id"], schema) for schema in every])
    bundle = next(schema for schema in every if schema["title"] == "TraceBundle")
    return jsonschema_rs.validator_for(bundle, registry=registry, validate_formats=True)


@pytest.fixture
def own_log(tmp_path):
    """A log whose charter takes the agent's own word, as it must for an in-process action's to count."""
    with Log.init(tmp_path / "home", charter=Charter({"workflows": {"refunds": {"verifiers": ["self"]}}})) as opened:
        yield opened


@pytest.fixture
def recorder(own_log):
    with Recorder(own_log.home) as opened:
        yield opened


@pytest.fixture
def deployment(tmp_path):
    with closing(Deployment(tmp_path / "deployment")) as made:
        yield made


@pytest.fixture
def approver(own_log):
    return Approver(home=own_log.home)


@pytest.fixture
def payments():
    return Payments()
