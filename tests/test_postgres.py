"""What only PostgreSQL has. `pytest --postgres` runs the store's and the service's own tests on it."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from tallystick import (
    Agent,
    Damaged,
    Done,
    EffectService,
    Log,
    Recorder,
    Refused,
    Retention,
    TallystickError,
    Trust,
    migrate,
    moving,
    restore,
    verify,
)
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.secret import Secret
from tallystick.home import Home
from tallystick.log import query
from tallystick.log.openings import find_openings
from tallystick.log.postgres import upkeep
from tallystick.log.postgres.session import Session
from tallystick.log.server import Server
from tallystick.log.tokens import Tokens
from tallystick.service.claim_store import Claims
from tallystick.testing import MemoryRecorder

from databases import Cluster, free_port, sql_on
from forgetting import THEIRS, a_run, assert_lawful, erase, found_in, stored_blobs, their_pseudonym
from payments import attempt
from support import ROOT, charter, checks, examples, records_of, sql, tallystick

SECRET = "sixteen or more characters"
MASTER_KEY = "another sixteen or more characters"


def create_log(home, shop):
    """The shop's keys list no action, or an in-process `refund` would be refused."""
    keys = [{name: value for name, value in key.items() if name != "actions"} for key in shop.trust["keys"]]
    return Log.init(home, charter=charter(), trust=Trust({"keys": keys}))


@pytest.fixture
def use(postgres, monkeypatch):
    """Sets the variable, by default to a schema that is empty."""

    def using(url=None):
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", url := url or postgres.new_url())
        return url

    return using


@pytest.fixture
def shared(use, monkeypatch, tmp_path, shop):
    use(), monkeypatch.setenv("TALLYSTICK_SECRET", SECRET), monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
    with create_log(tmp_path / "home", shop) as log:
        yield log


class TestTheAddress:
    def test_no_password_is_kept_or_printed(self, use, postgres, tmp_path):
        use(postgres.new_url().replace("tests@", "tests:CANARY@") + "&sslpassword=CANARY")
        said = [tallystick(command, "--json", "--home", tmp_path / "home") for command in ("init", "audit")]
        for url, cause in (
            (f"postgresql://u:CANARY@127.0.0.1:{free_port()}/x", "refused"),
            ("postgresql://u:CAN/ARY@127.0.0.1/x", "%2F"),
            ("postgresql://u:CAN@ARY@127.0.0.1/x", "%40"),
            ("postgresql://u:CANARY%@127.0.0.1/x", "%25"),
            ("postgresql://127.0.0.1:1?password=CAN@ARY", "%40"),
            ("host=127.0.0.1 password=CANARY", "must be like"),
            (postgres.url + '?schema=a";CANARY', "small letters"),
            (postgres.url.replace("tests@", "nobody:CANARY@"), "does not exist"),
        ):
            use(url)
            said.append(tallystick("runs", "--home", tmp_path / "other", code=2))
            assert cause in said[-1].err
        kept = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
        assert not [text for text in (*kept, *(each.out + each.err for each in said)) if "CAN" in text or "ARY" in text]

    def test_a_home_never_gets_a_second_log(self, use, postgres, own_log, tmp_path, monkeypatch, payments):
        a_run(own_log.home, 1)
        first = use()
        with pytest.raises(TallystickError, match="is in SQLite"):
            Log.init(own_log.home)
        with pytest.raises(TallystickError, match="has no log"):
            Log(tmp_path / "shared")
        Log.init(tmp_path / "shared").close()
        a_run(tmp_path / "shared", 1, payments=payments)
        monkeypatch.delenv("TALLYSTICK_DATABASE_URL")
        assert a_run(tmp_path / "shared", 1, payments=payments)[1].repeated
        assert not list((tmp_path / "shared").rglob("*.db"))

        use()
        with pytest.raises(Damaged, match="the log is missing"):
            Log.init(tmp_path / "shared")
        Log.init(tmp_path / "another").close()
        for url, home in ((os.environ["TALLYSTICK_DATABASE_URL"], "shared"), (first, "another")):
            use(url)
            with pytest.raises(TallystickError, match="holds the master key of its log"):
                Log(tmp_path / home)

    def test_with_no_database_named_each_user_has_their_own(self, use):
        use("postgresql://collector:secret@127.0.0.1")
        assert Server.at("postgresql://payments@127.0.0.1", "url").url == "postgresql://payments@127.0.0.1"
        given = use("postgresql://auditor:secret@127.0.0.1/agents")
        assert Server.at("postgresql://collector@127.0.0.1/agents", "url").url == given

    def test_the_demo_keeps_out_of_it(self, shared, tmp_path):
        tallystick("demo", "--home", tmp_path / "demo")
        assert (shared.size, (tmp_path / "demo/log.db").exists()) == (2, True)

    def test_a_container_must_be_given_the_master_key(self, use, monkeypatch):
        use(), monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        for making in (Recorder, Log.init):
            with pytest.raises(TallystickError, match="TALLYSTICK_MASTER_KEY"):
                making()
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        Recorder().close()
        assert "would be lost with the container" in tallystick("keys", "rotate", "master", code=2).err


class TestHomes:
    def test_an_auditor_needs_a_role_that_reads_and_no_secret(self, shared, shop, use, postgres, tmp_path, monkeypatch):
        shared.append(*shop.refund().records)
        (tmp_path / "held").write_text(shared.checkpoint())
        trust, server = shared.trust, Server.from_environment()
        monkeypatch.delenv("TALLYSTICK_SECRET"), monkeypatch.delenv("TALLYSTICK_MASTER_KEY")
        postgres.sql(f"CREATE ROLE {server.schema} LOGIN")
        use(server.address.replace("tests@", f"{server.schema}@"))
        with pytest.raises(TallystickError, match="permission denied"):
            Log(tmp_path / "auditor")
        grants = examples("docs/deployment.md", "sql")[0].partition("\n")[2]
        postgres.sql(grants.replace("tallystick", server.schema).replace("auditor", server.schema))
        log = Log(tmp_path / "auditor")
        report = log.audit(since=tmp_path / "held", trust=trust)
        assert (report.findings, sorted(report.anchors), log.sli()["runs"]) == ([], ["server", "since"], 1)
        with pytest.raises(TallystickError, match="TALLYSTICK_MASTER_KEY"):
            log.secrets  # noqa: B018
        seeds = [key.seed for key in shared._home.secrets.keys]
        assert not [seed for seed in seeds for (kept,) in sql(shared, "SELECT content FROM shared") if seed in kept]

    def test_a_new_one_does_not_sign_for_a_history_that_was_changed(self, shared, shop, tmp_path):
        shared.append(*shop.refund().records), shared.close()
        sql(shared, "DELETE FROM chunks WHERE leaf >= 2")
        with pytest.raises(Damaged, match="shorter than its checkpoint"):
            Log(tmp_path / "new").checkpoint()
        sql(shared, "DELETE FROM shared WHERE name = 'checkpoint'")
        with pytest.raises(Damaged, match="its checkpoint"):
            Log(tmp_path / "newer")

    def test_after_the_server_has_gone_back_nothing_is_added_until_the_loss_is_declared(
        self, use, shop, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("tallystick.log.writer._ANCHOR_SECONDS", 3600)
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        with closing(Cluster("fsync = off")) as postgres:
            use(postgres.url)
            log, other = create_log(tmp_path / "home", shop), Log(tmp_path / "other")
            _, done = a_run(log.home, 1)
            log.close()
            size, stolen = log.size, log.secrets.signers["log"].key_id
            with postgres.put_back_afterwards():
                erase(log), log.rotate("log", revoke=True), log.backup(tmp_path / "newer")
                log.append(*shop.refund().records)  # No checkpoint covers these yet.
                lost = f"lost: leaves {size} to {log.size - 1}"
            for attempted in (lambda: log.append(*shop.refund().records), log.close, log.checkpoint):
                with pytest.raises(Damaged, match="rolled back"):
                    attempted()
            log.close()
            assert not log.audit()

            with Log(tmp_path / "empty") as fresh:
                assert list(fresh.audit().anchors) == ["server"]
                fresh.backup(tmp_path / "survivor")
            assert restore(tmp_path / "survivor", log.home).loss == lost
            stored_openings = find_openings(log._home, [], [done.receipt["operation_id"]])
            assert (found_in(log, their_pseudonym(log)), stored_openings) == (set(), [])
            for each in (other, log):
                with each:
                    each.append(*shop.refund().records)
                    assert each.audit().anchors["home"].epoch == 2
                    assert {key.standing for key in each.list_keys() if key.key_id == stolen} == {"revoked"}

    def test_keys_that_were_put_back_are_taken_up_by_none_and_a_newer_backup_mends_them(self, shared, tmp_path):
        old, behind = sql(shared, "SELECT content, name FROM shared"), Log(tmp_path / "behind")
        shared.rotate("log", revoke=True), shared.backup(tmp_path / "backup"), shared.close()
        for row in old:
            sql(shared, "UPDATE shared SET content = ? WHERE name = ?", *row)
        for home in (shared.home, tmp_path / "new"):
            with pytest.raises(Damaged, match=r"older keys|put back"), Log(home) as log:
                log.checkpoint()
        assert not shared.audit()
        restore(tmp_path / "backup", behind.home)
        assert (shared.audit().findings, behind.secrets) == ([], shared.secrets)
        sql(shared, "DELETE FROM shared WHERE name = 'keys'")
        assert not shared.audit(trust=shared.trust)

    def test_a_restore_that_is_refused_changes_nothing_and_one_onto_a_new_server_serves_every_home(
        self, shared, use, payments, tmp_path, monkeypatch
    ):
        a_run(tmp_path / "agent", 1, payments=payments)
        shared.backup(tmp_path / "backup"), shared.backup(tmp_path / "drill"), shared.close()
        with Log(Home(tmp_path / "drill", is_a_copy=True)) as drill:
            drill.rotate("log")
        a_run(shared.home, 2)
        with pytest.raises(TallystickError, match="--force"):
            restore(tmp_path / "drill", shared.home)
        assert shared.audit()
        with monkeypatch.context() as elsewhere:
            elsewhere.delenv("TALLYSTICK_DATABASE_URL"), elsewhere.delenv("TALLYSTICK_SECRET")
            with Log.init(tmp_path / "another") as another:
                another.backup(tmp_path / "anothers")
        use(), monkeypatch.delenv("TALLYSTICK_SECRET")
        with pytest.raises(TallystickError, match="another log"):
            restore(tmp_path / "anothers", shared.home)
        restore(tmp_path / "backup", shared.home)
        assert (a_run(tmp_path / "agent", 1, payments=payments)[1].repeated, len(payments.paid)) == (True, 1)

    def test_a_repeat_is_acknowledged_only_by_a_commit_that_waits_for_the_standby(self, shared, shop):
        shared.append(*(records := shop.refund().records))
        before = sql(shared, "SELECT xmin FROM format")
        assert shared.append(*records).accepted == 0
        assert sql(shared, "SELECT xmin FROM format") != before

    def test_an_erasure_from_one_finds_runs_under_a_secret_from_another_and_a_third_repeats_it(self, shared, tmp_path):
        with Log(tmp_path / "eraser") as eraser:
            shared.rotate("secret")
            a_run(shared.home, 1)
            shared.backup(tmp_path / "backup"), shared.close()
            assert (erase(eraser).runs, found_in(shared, their_pseudonym(shared))) == (1, set())
        assert restore(tmp_path / "backup", tmp_path / "third").repeated.runs == 1
        assert found_in(shared, their_pseudonym(shared)) == set()

    def test_a_server_that_does_not_wait_for_its_disk_is_made_to(self, use, postgres, tmp_path):
        for given in ("off", "on"):  # The session's own setting outlasts a reload of the server's.
            use(postgres.new_url() + f"&options=-csynchronous_commit%3D{given}")
            with Log.init(tmp_path / given) as log, log.snapshot() as store:
                asked = "SELECT setting, source FROM pg_settings WHERE name = 'synchronous_commit'"
                assert store.database.row(asked) == ("on", "session")

    def test_many_readers_share_few_connections(self, shared, shop):
        shared.append(*shop.refund().records)
        for _ in range(50):
            next(shared.runs())  # Left for the garbage collector.
        with ThreadPoolExecutor(64) as pool:
            assert set(pool.map(lambda _: shared.sli()["runs"], range(200))) == {1}
        assert sql(shared, "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tallystick'") <= [(20,)]


@pytest.mark.parametrize(
    ("tampering", "place"),
    [
        ("CREATE RULE hide AS ON INSERT TO mentions DO INSTEAD NOTHING", "rule hide"),
        (
            "CREATE TRIGGER hide BEFORE UPDATE ON runs FOR EACH ROW EXECUTE FUNCTION tsvector_update_trigger()",
            "trigger hide",
        ),
        ("ALTER TABLE runs ENABLE ROW LEVEL SECURITY", "table runs"),
        ("ALTER TABLE chunks SET UNLOGGED", "table chunks"),
        ("ALTER TABLE fingerprints DROP CONSTRAINT fingerprints_pkey", "table fingerprints"),
        ("CREATE TABLE public.more_{0} () INHERITS (runs)", "table runs"),
        ("ALTER TABLE runs RENAME TO old; CREATE VIEW runs AS SELECT * FROM old", "table runs"),
        (
            "DROP INDEX runs_by_start; CREATE INDEX runs_by_start ON runs (started_us, id) WHERE id != 2;"
            "UPDATE pg_index SET indpred = NULL WHERE indexrelid = 'runs_by_start'::regclass",
            "runs on (started_us, id)",
        ),
    ],
)
def test_a_schema_that_was_altered_or_an_index_that_hides_a_run_fails_the_audit(shared, shop, tampering, place):
    shared.append(*records_of(*(shop.refund() for _ in range(3))))
    assert shared.audit()
    sql(shared, tampering.format(Server.from_environment().schema))
    findings = shared.audit().findings
    assert (checks(findings), place in str(findings)) == (["storage"], True)


def test_no_query_reads_a_whole_table_whatever_the_planner_has_learnt(shared, shop, tmp_path):
    shop.names = shared.pseudonyms
    for _ in range(3):  # Plans are made while the tables are small.
        shared.append(*shop.refund().records), shared.show(next(shared.runs()).run_id)
    long_run = shop.refund()
    for _ in range(600):
        shared.append(long_run.inference())
    shared.append(*records_of(run := shop.refund(tenant="x", order="a"), *(shop.refund() for _ in range(100))))
    sql(shared, "ANALYZE chunks, runs, summaries, mentions, fingerprints, nodes")
    read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = current_schema()::regnamespace"""
    with shared.snapshot() as store:
        (before,) = store.database.row(read)
        query.trace(store, query.find(store, run.id), 0)
        assert 0 < store.database.row(read)[0] - before < 60


class TestErasure:
    def test_the_manuals_statements_get_the_bytes_out_of_the_tables_files(self, shared, postgres):
        a_run(shared.home, 1)
        schema = Server.from_environment().schema
        sql(shared, "ANALYZE")
        before = stored_blobs(shared) | {sql(shared, f"SELECT sealed FROM {schema}_claims.tallystick_openings")[0][0]}
        said = tallystick(
            "erase", "--subject", "customer-1", "--tenant", "shop-1", "--request", "R-1", "--home", shared.home
        )
        gone = before - stored_blobs(shared)

        def in_the_files():
            postgres.sql("CHECKPOINT")
            (since,) = sql(shared, "SELECT 'chunks'::regclass::oid")[0]
            files = [path for path in postgres.data.glob("base/*/[0-9]*") if path.name.isdigit()]
            wanted = [
                path for path in files if int(path.name) >= since or int(path.name) in (2619, 2840)
            ]  # Statistics.
            return {blob for path in wanted for held in [path.read_bytes()] for blob in gone if blob in held}

        assert ("VACUUM FULL" in said.out, len(gone) > 2, bool(in_the_files())) == (True, True, True)
        sql(
            shared,
            examples("docs/deployment.md", "sql")[1]
            .replace("tallystick.", f"{schema}.")
            .replace("tallystick_claims.", f"{schema}_claims."),
        )
        assert not in_the_files()

    def test_an_older_snapshot_is_not_taken_for_success(self, shared, monkeypatch):
        monkeypatch.setattr(upkeep, "_TRIES", 1)
        a_run(shared.home, 1)
        with shared.snapshot() as reader:
            reader.size()
            assert Server.from_environment().address in erase(shared).lingering
        assert erase(shared).ok


class TestClaims:
    def service(self, payments, state, home):
        parties = {"signer": PrivateKey(), "issuer": "payments", "agents": [Agent("agent", "a" * 16)]}
        return EffectService([payments.action()], state=state, home=home, **parties)

    def test_homes_that_race_on_one_operation_pay_once(self, shared, payments, tmp_path):
        together = threading.Barrier(8)

        def race(number):
            with Recorder(tmp_path / str(number)) as recorder:
                together.wait()
                done = attempt(recorder, payments.action())[1]
                assert isinstance(done, Done), done
                return done.receipt["effect_id"]

        with ThreadPoolExecutor(8) as pool:
            assert (len(set(pool.map(race, range(8)))), len(payments.paid)) == (1, 1)
        assert shared.audit()

    def test_claims_that_are_elsewhere_or_anothers_commit_nothing(self, shared, use, payments, tmp_path):
        for folder, url, cause in (
            (shared.home / "effects", None, "lacks the claims"),
            (tmp_path / "state", Server.noted_in(shared.home).address, "another secret"),
        ):
            use(url)
            with pytest.raises(TallystickError, match=cause), Claims(folder, MemoryRecorder().log).session(None):
                pass
        with Claims(tmp_path / "moved", shared).session(None):
            use(), Log.init(tmp_path / "another").close()
        with (
            pytest.raises(Damaged, match="has others in their place"),
            Claims(tmp_path / "moved", shared).session(None),
        ):
            pass
        (tmp_path / "old").mkdir(), (tmp_path / "old/claims.db").touch()
        with pytest.raises(TallystickError, match="is in SQLite"):
            self.service(payments, tmp_path / "old", tmp_path / "another")

    @pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
    def test_an_action_that_changes_postgresql_claims_in_the_same_transaction(
        self, isolation, own_log, postgres, payments, caplog
    ):
        books = Server.parse(postgres.new_url(), "url")
        sql_on(books, f"CREATE SCHEMA {books.schema}; CREATE TABLE refunds (key text, cents int)")
        options = f"-c search_path=before_{books.schema},{books.schema} -c default_transaction_isolation={isolation}"

        def commit(request):
            request.db.execute(
                "INSERT INTO refunds VALUES (%s, %s)", (request.idempotency_key, request.proposal["cents"])
            )
            if request.resource == "rolls back":
                request.db.rollback()
                request.db.execute("INSERT INTO refunds VALUES (%s, 1999)", [request.idempotency_key])
            if request.resource == "fails":
                request.db.execute("SELECT 1 / 0")

        def observe(request):
            return request.db.execute("SELECT cents FROM refunds WHERE key = %s", [request.idempotency_key]).fetchone()

        def connect():
            return psycopg.connect(books.url, options=options, row_factory=psycopg.rows.dict_row)

        action = payments.action(commit=commit, observe=observe, database=connect)
        with Recorder(own_log.home) as recorder, ThreadPoolExecutor(6) as pool:
            done = list(pool.map(lambda _: attempt(recorder, action, who=THEIRS)[1], range(6)))
            assert sorted(each.repeated for each in done) == [False] + [True] * 5
            for order in ("fails", "rolls back"):
                assert type(attempt(recorder, action, resource=order)[1]) is Refused
            failing = replace(action, policy=lambda request: request.db.execute("SELECT 1 / 0"))
            assert attempt(recorder, failing, resource="bad policy")[1].stop_reason == "policy_denied"
            assert "cannot take" not in caplog.text
            sql_on(books, f"CREATE SCHEMA before_{books.schema}")
            assert attempt(recorder, action, who=THEIRS)[1].repeated
        counts = "SELECT (SELECT count(*) FROM refunds), count(*) FROM tallystick_claims WHERE state != 'prepared'"
        assert sql_on(books, counts) == [(1, 1)]
        assert (
            Retention(own_log, openings=[books.address]).erase("customer-1", tenant="shop-1", request="R").openings == 1
        )


class TestMigrate:
    def test_everything_moves_and_every_checkpoint_holds(self, own_log, use, payments, tmp_path):
        run, _ = a_run(own_log.home, 1, {"tenant": "shop-2"}, payments)
        a_run(own_log.home, 2, payments=payments)
        own_log.backup(tmp_path / "backup"), erase(own_log), own_log.rotate("log")
        with closing(Tokens(Home(own_log.home))) as tokens:
            token, grant = tokens.create(["read"])
        (tmp_path / "held").write_text(own_log.checkpoint())
        slis, bundle, size, home = own_log.sli(), own_log.bundle(run.id), own_log.size, ("--home", own_log.home)
        assert "set $TALLYSTICK_DATABASE_URL" in tallystick("migrate", *home, code=2).err
        use()
        assert "is in use" in tallystick("migrate", *home, code=2).err
        own_log.close()
        assert json.loads(tallystick("migrate", "--json", *home).out)["records"] == size
        assert "Nothing is left" in tallystick("migrate", *home).out
        assert not list(own_log.home.rglob("*.db*"))

        with Log(own_log.home) as log, closing(Tokens(Home(log.home))) as tokens:
            assert (log.sli(), tokens.find(token), log.checkpoint()) == (slis, grant, (tmp_path / "held").read_text())
            assert (a_run(log.home, 1, {"tenant": "shop-2"}, payments)[1].repeated, len(payments.paid)) == (True, 2)
            assert log.audit(since=tmp_path / "held")
            assert verify(bundle, log.trust)
            assert_lawful(log)
        (own_log.home / "erasures").unlink()
        assert restore(tmp_path / "backup", own_log.home, force=True).repeated.runs == 1

    @pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests/formats").glob("[0-9]*")))
    def test_a_log_of_each_format(self, version, use, tmp_path):
        home = shutil.copytree(next((ROOT / "tests/formats" / version).rglob("log.db")).parent, tmp_path / "home")
        runs = [run.to_json() for run in Log(home).runs()]
        use(), migrate(home)
        assert ([run.to_json() for run in Log(home).runs()], Log(home).audit().findings) == (runs, [])

    @pytest.mark.parametrize(
        "dump", sorted((ROOT / "tests/formats").glob("postgres-*.sql")), ids=lambda path: path.stem
    )
    def test_what_a_release_stored_on_a_server_still_opens(self, dump, use, postgres, tmp_path, payments, monkeypatch):
        """Each is a SQLite fixture's home, moved by the release that made it. The keys in it protect nothing."""
        stored, url = ROOT / "tests/formats" / {"postgres-1": "4", "postgres-2": "5"}[dump.stem], use()
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", "the master key of the fixture")
        with psycopg.connect(postgres.url) as connection:
            connection.execute(dump.read_text().replace("fixture", Server.parse(url, "url").schema))
        monkeypatch.setenv("TALLYSTICK_SECRET", Home(stored / "home").stored_secrets().shared.to_text())
        with Log(tmp_path / "home") as log, Recorder(log.home) as recorder:
            assert log.audit(since=stored / "home/checkpoint", trust=stored / "trust.json").findings == []
            _, done = attempt(recorder, payments.action(observe=lambda request: request.proposal))
            assert (done.repeated, done.result, payments.paid) == (True, {"refund": 1}, [])
            assert log.audit()

    @pytest.mark.parametrize(
        ("owner", "step", "noted"),
        [
            (moving, "copy_tables", "."),
            (Session, "commit", "."),
            (moving, "remove", "."),
            (Session, "commit", "effects"),
        ],
    )
    def test_one_that_is_cut_short_forks_nothing_and_is_finished_by_the_next(
        self, owner, step, noted, own_log, use, payments, monkeypatch
    ):
        a_run(own_log.home, 1, payments=payments), own_log.close()
        url, real = use(), getattr(owner, step)

        def interrupted(*arguments):
            if (own_log.home / noted / "postgres").exists():
                raise KeyboardInterrupt
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, step, interrupted)
            with pytest.raises(KeyboardInterrupt):
                migrate(own_log.home)
        monkeypatch.delenv("TALLYSTICK_DATABASE_URL")
        with pytest.raises(TallystickError, match="is not finished"):
            Log(own_log.home) if noted == "." else Claims(own_log.home / noted, MemoryRecorder().log).server
        assert noted == "." or sql_on(Server.parse(url, "url"), "SELECT name FROM shared") == [("reserved",)]
        if step != "remove":
            use(url)
            with pytest.raises(TallystickError, match="is being moved there"):
                Log.init(own_log.home.with_name("hasty"))
        use()
        with pytest.raises(TallystickError, match="was being moved to"):
            migrate(own_log.home)
        use(url), migrate(own_log.home)
        assert (a_run(own_log.home, 1, payments=payments)[1].repeated, own_log.audit().findings) == (True, [])

    def test_a_home_with_no_claims_yet_keeps_them_on_the_server_and_its_backup_is_not_moved(
        self, own_log, use, tmp_path, monkeypatch
    ):
        own_log.backup(tmp_path / "backup"), own_log.close()
        use(), migrate(own_log.home)
        with pytest.raises(TallystickError, match="already has a log"):
            migrate(tmp_path / "backup")
        monkeypatch.delenv("TALLYSTICK_DATABASE_URL")
        a_run(own_log.home, 1)
        assert ([*own_log.home.rglob("*.db")], Log(tmp_path / "backup").audit().ok) == ([], True)

    def test_a_schema_with_anothers_claims_is_refused_and_stays_that_logs(self, own_log, use, tmp_path, monkeypatch):
        a_run(own_log.home, 1), erase(own_log), own_log.backup(tmp_path / "backup"), own_log.close()
        use(), monkeypatch.setenv("TALLYSTICK_SECRET", SECRET)
        with Claims(tmp_path / "state", SimpleNamespace(secrets=Secret.from_text(SECRET))).session(None):
            monkeypatch.delenv("TALLYSTICK_SECRET")
        for attempted in (lambda: migrate(own_log.home), lambda: restore(tmp_path / "backup", tmp_path / "theirs")):
            with pytest.raises(TallystickError, match="another secret"):
                attempted()
        monkeypatch.setenv("TALLYSTICK_SECRET", SECRET)
        with Log.init(tmp_path / "theirs") as theirs:
            assert (theirs.size, Home(theirs.home).erasures.exists()) == (2, False)

    def test_a_database_that_is_taken_or_down_leaves_the_log_as_it_was(self, log, use, tmp_path, monkeypatch):
        log.close()
        monkeypatch.setenv("TALLYSTICK_SECRET", log.secrets.shared.to_text())
        use(), Log.init(tmp_path / "other", trust=Trust()).close()
        with pytest.raises(TallystickError, match="already has a log"):
            migrate(log.home)
        use(f"postgresql://127.0.0.1:{free_port()}/x")
        with pytest.raises(TallystickError, match="refused"):
            migrate(log.home)
        monkeypatch.delenv("TALLYSTICK_DATABASE_URL")
        assert log.audit()

    def test_a_services_claims_join_others_unless_they_contradict(self, use, tmp_path, payments, monkeypatch):
        monkeypatch.setenv("TALLYSTICK_SECRET", SECRET)
        for name, order in (("first", 1), ("second", 2), ("clashing", 1)):
            a_run(tmp_path / name, order, payments=payments)
        use()
        monkeypatch.setenv("TALLYSTICK_HOME", str(tmp_path / "clashing"))
        assert migrate(states=[tmp_path / "first/effects", tmp_path / "second/effects"]).records is None
        with pytest.raises(TallystickError, match="different claims on one operation"):
            migrate(tmp_path / "none", states=[tmp_path / "clashing/effects"])
        assert (tmp_path / "first/effects/postgres-claims").exists()
        assert [path.name for path in Path(tmp_path / "clashing/effects").glob("[cp]*")] == ["claims.db"]
        assert [a_run(tmp_path / "new", order, payments=payments)[1].repeated for order in (1, 2)] == [True, True]
