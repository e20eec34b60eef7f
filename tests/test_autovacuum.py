"""`erase` on PostgreSQL, for a role that cannot see what kind of process another backend is."""

from contextlib import closing

import psycopg
import pytest

from tallystick import Log

from browsing import wait_until
from databases import Cluster
from forgetting import a_run, erase

AUTOVACUUM_WITH_SNAPSHOT = """SELECT 1 FROM pg_stat_activity
    WHERE backend_type = 'autovacuum worker' AND backend_xmin IS NOT NULL AND query LIKE '%public.slow_table'"""


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster("fsync = off", "autovacuum_naptime = 1")) as cluster:
        cluster.sql("CREATE ROLE collector LOGIN; GRANT CREATE ON DATABASE postgres TO collector")
        yield cluster


@pytest.fixture
def unprivileged_log(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TALLYSTICK_DATABASE_URL", cluster.new_url().replace("tests@", "collector@"))
    with Log.init(tmp_path / "home") as log:
        a_run(log.home, "order-1")
        yield log


def test_erase_reports_another_roles_open_snapshot(cluster, unprivileged_log):
    with psycopg.connect(cluster.url) as reader:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert erase(unprivileged_log).lingering


def test_erase_finishes_during_an_autovacuum(cluster, unprivileged_log):
    cluster.sql("""CREATE TABLE public.slow_table (id int) WITH (autovacuum_vacuum_cost_delay = 100,
            autovacuum_vacuum_cost_limit = 1);
        INSERT INTO public.slow_table SELECT generate_series(1, 300000)""")
    wait_until(lambda: cluster.sql(AUTOVACUUM_WITH_SNAPSHOT))
    report = erase(unprivileged_log)
    assert (report.runs, report.lingering) == (1, [])
    assert cluster.sql(AUTOVACUUM_WITH_SNAPSHOT)
