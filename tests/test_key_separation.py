"""The agents' secret decrypts nothing that is stored, also after an upgrade from release 0.1.0."""

import shutil
import sqlite3
from contextlib import closing
from functools import partial

import msgspec
import psycopg
import pytest
from deployments import MixedDeployment
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from tallystick import Damaged, Log, Recorder, Refused, Retention, TallystickError, migrate, restore
from tallystick.crypto.encryption import HEADER
from tallystick.home import Home
from tallystick.log import key_upgrade, reencryption
from tallystick.log.claim_locations import existing
from tallystick.log.openings import create_cipher_for_stores, stores_of
from tallystick.log.server import Server
from tallystick.log.tokens import UNREADABLE_TENANT, Tokens, digest_of
from tallystick.service.state import open_service, rotate_key

from databases import sql_on
from payments import ORDER, WHO, Payments
from support import ROOT, sql, tallystick

ACTION_NAMES = ("local", "local_sql", "served", "served_sql")
RELEASED_HOME = ROOT / "tests/formats/4/home"
RELEASED_SECRETS = Home(RELEASED_HOME).stored_secrets()
MASTER_KEY = "a master key for the tests"


@pytest.fixture
def server(postgres, monkeypatch):
    monkeypatch.setenv("TALLYSTICK_DATABASE_URL", url := postgres.new_url())
    return Server.parse(url, "url")


@pytest.fixture
def released_server(server, monkeypatch):
    with psycopg.connect(server.url) as connection:
        connection.execute((ROOT / "tests/formats/postgres-1.sql").read_text().replace("fixture", server.schema))
    monkeypatch.setenv("TALLYSTICK_SECRET", RELEASED_SECRETS.shared.to_text())
    return server


@pytest.fixture(params=["sqlite", "postgres"])
def mixed(request, tmp_path):
    """It has run one effect of each kind. `locations` names its stores."""
    connect_to_target, target = None, tmp_path / "target.db"
    if request.param == "postgres":
        target = Server.parse(request.getfixturevalue("server").address + "_target", "url")
        sql_on(target, f"CREATE SCHEMA {target.schema}")
        connect_to_target = partial(psycopg.connect, target.url, options=f"-c search_path={target.schema}")
    with closing(MixedDeployment(tmp_path, connect_to_target)) as created:
        created.results = [created.run_effect(name, name).result for name in ACTION_NAMES]
        created.locations = [created.state, target]
        yield created


def read_ciphertexts(home, locations=()):
    ciphertexts = []
    for store in stores_of(Home(home), list(locations)):
        with existing(store, "ro") as tables:
            ciphertexts += [bytes(row[0]) for row in tables.rows("SELECT sealed FROM tallystick_openings")]
    return ciphertexts


def count_decryptable_by_secret(ciphertexts, pseudonyms):
    count = 0
    for ciphertext in ciphertexts:
        for purpose in ("openings", "tokens"):
            try:
                count += bool(SecretBox(pseudonyms.derived_key(purpose)).decrypt(ciphertext.removeprefix(HEADER)))
            except CryptoError:
                continue
    return count


def revert_to_legacy_openings(mixed):
    """Leave the service's and the target's openings as release 0.1.0 stored them, with no index and no request key."""
    cipher = create_cipher_for_stores(mixed.log._home, mixed.locations)
    legacy_box = SecretBox(mixed.log.pseudonyms.derived_key("openings"))
    for store in stores_of(mixed.log._home, mixed.locations):
        with existing(store, "rw") as tables:
            for row_id, stored in tables.rows("SELECT rowid, sealed FROM tallystick_openings"):
                legacy = bytes(legacy_box.encrypt(cipher.decrypt(bytes(stored))))
                tables.rows("UPDATE tallystick_openings SET sealed = ? WHERE rowid = ?", legacy, row_id)
            for (claim_json,) in tables.rows("SELECT claim FROM tallystick_claims"):
                unindexed = msgspec.json.encode(msgspec.json.decode(claim_json) | {"identity": None}).decode()
                tables.rows(
                    "UPDATE tallystick_claims SET claim = ?, folded_key = NULL WHERE claim = ?", unindexed, claim_json
                )
            tables.rows("DELETE FROM tallystick_settings")
    mixed.close(), (mixed.state / "request.key").unlink()
    return read_ciphertexts(mixed.log.home, mixed.locations)


def insert_legacy_token(execute):
    tenant = bytes(SecretBox(RELEASED_SECRETS.pseudonyms.derived_key("tokens")).encrypt(b"shop-1"))
    execute("INSERT INTO tokens VALUES ('abc', ?, '', 'read', ?, 1, NULL)", digest_of("tst_abc"), tenant)
    return tenant


def copy_released_home(directory):
    """Return the legacy ciphertexts in the copy, which gains a token that is bound to a tenant."""
    shutil.copytree(RELEASED_HOME, directory)
    with closing(sqlite3.connect(directory / "log.db", isolation_level=None)) as database:
        tenant = insert_legacy_token(lambda statement, *values: database.execute(statement, values))
    return [tenant, *read_ciphertexts(directory)]


def assert_upgraded(home, tmp_path):
    with Log(home) as log, closing(Tokens(Home(home))) as tokens:
        ciphertexts = [*read_ciphertexts(home), *sql(log, "SELECT tenant FROM tokens WHERE id = 'abc'")[0]]
        assert len(ciphertexts) > 1
        assert count_decryptable_by_secret(map(bytes, ciphertexts), log.pseudonyms) == 0
        assert (tokens.find("tst_abc").tenant, log.secrets.needs_reencryption) == ("shop-1", False)
        proof = log.prove(ORDER["resource"], tenant=WHO["tenant"], out=tmp_path / "proof", disclose=True)
        assert ("proposal" in proof.undisclosed, log.audit(workers=1).findings) == (False, [])
    shutil.rmtree(tmp_path / "proof")


def find_in_files(ciphertexts, paths):
    contents = [path.read_bytes() for path in paths if path.is_file()]
    return [ciphertext for ciphertext in ciphertexts if any(ciphertext[-32:] in content for content in contents)]


class TestRequestKeys:
    def test_secret_decrypts_no_opening_and_no_tenant_of_a_token(self, mixed):
        with closing(Tokens(mixed.log._home)) as tokens:
            tokens.create(["read"], tenant="shop-1")
        ciphertexts = [
            *read_ciphertexts(mixed.log.home, mixed.locations),
            *sql(mixed.log, "SELECT tenant FROM tokens")[0],
        ]
        assert (len(ciphertexts), count_decryptable_by_secret(ciphertexts, mixed.log.pseudonyms)) == (5, 0)

    def test_disclosure_of_a_served_request_needs_the_key_of_the_service(self, mixed):
        prove = partial(mixed.log.prove, "served_sql", tenant="shop-1", out=mixed.directory / "proof", disclose=True)
        with pytest.raises(TallystickError, match=r"no held key decrypts .* --openings"):
            prove(openings=mixed.locations[1:])
        assert prove(openings=mixed.locations).undisclosed == []

    def test_stored_results_outlive_every_rotation(self, mixed):
        mixed.log.rotate("secret"), mixed.log.rotate("log"), rotate_key(mixed.state)
        mixed.start_service(mixed.state), mixed.run_effect("served", "new"), mixed.start_service(mixed.state)
        assert [mixed.run_effect(name, name).result for name in ACTION_NAMES] == mixed.results

    def test_replica_with_the_same_signing_key_reads_stored_results(self, server, tmp_path):
        with closing(MixedDeployment(tmp_path)) as mixed:
            first = mixed.run_effect("served")
            (tmp_path / "replica").mkdir(), shutil.copy(mixed.state / "key.json", tmp_path / "replica")
            mixed.start_service(tmp_path / "replica")
            assert (mixed.run_effect("served").result, len(mixed.payments.paid)) == (first.result, 1)


class TestMasterKey:
    def test_secret_and_database_yield_no_signing_key(self, server, tmp_path, monkeypatch):
        with Log.init(tmp_path / "home") as log:
            monkeypatch.setenv("TALLYSTICK_SECRET", log.secrets.shared.to_text())
        for use_keys in (Recorder, lambda home: Log(home).checkpoint()):
            with pytest.raises(TallystickError, match="TALLYSTICK_MASTER_KEY"):
                use_keys(tmp_path / "agent")
        assert not (tmp_path / "agent/secrets.json").exists()

    def test_service_without_the_keys_of_its_log_does_not_start(self, server, tmp_path, monkeypatch):
        with Log.init(tmp_path / "home") as log:
            monkeypatch.setenv("TALLYSTICK_SECRET", log.secrets.shared.to_text())
        with pytest.raises(TallystickError, match="TALLYSTICK_MASTER_KEY"):
            open_service([Payments().action()], "payments", tmp_path / "state", ["agent"], None, tmp_path / "empty")

    def test_generated_master_key_alone_opens_the_log_from_an_empty_home(self, server, tmp_path, monkeypatch):
        with Log.init(tmp_path / "home") as log:
            (tmp_path / "key").write_text(tallystick("keys", "master", "--home", log.home).out)
        assert (log.home / "master.key").stat().st_mode & 0o777 == 0o600
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY_FILE", str(tmp_path / "key"))
        assert Log(tmp_path / "second").secrets == log.secrets
        assert not (tmp_path / "second/master.key").exists()

    @pytest.mark.parametrize(
        ("key", "message"), [("short", "at least 16"), ("the secret of every agent", "must differ from the secret")]
    )
    def test_weak_master_key_is_refused(self, key, message, server, tmp_path, monkeypatch):
        monkeypatch.setenv("TALLYSTICK_SECRET", "the secret of every agent")
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", key)
        with pytest.raises(TallystickError, match=message):
            Log.init(tmp_path / "home")
        assert not (tmp_path / "home/secrets.json").exists()

    def test_home_without_the_master_key_works_until_the_keys_change(self, server, tmp_path, monkeypatch):
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        Log.init(tmp_path / "first").close(), Log(tmp_path / "second").close()
        monkeypatch.delenv("TALLYSTICK_MASTER_KEY")
        with Log(tmp_path / "first") as log:
            log.checkpoint()
            with pytest.raises(TallystickError, match="has none; set"):
                log.rotate("bundle")
            log._writer.rotate_master_key(), log.rotate("bundle")
        with pytest.raises(TallystickError, match="has none; set"):
            Log(tmp_path / "second")

    def test_rotation_locks_out_the_old_master_key(self, server, tmp_path, monkeypatch):
        monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        with closing(MixedDeployment(tmp_path)) as mixed:
            first, old_secrets = mixed.run_effect("local"), mixed.log.secrets
            tallystick("keys", "rotate", "master", "--home", mixed.log.home)
            with pytest.raises(TallystickError, match="holds the master key"):
                Log(tmp_path / "second")
            monkeypatch.setenv("TALLYSTICK_MASTER_KEY", (mixed.log.home / "master.key").read_text())
            assert mixed.run_effect("local", home=tmp_path / "second").result == first.result
            mixed.run_effect("local", "order-2")
            old_cipher = old_secrets.create_cipher("requests")
            assert sorted(bool(old_cipher.decrypt(each)) for each in read_ciphertexts(mixed.log.home)) == [False, True]

    def test_backup_carries_a_generated_master_key_to_a_new_home(self, server, tmp_path):
        with Log.init(tmp_path / "home") as log:
            log.backup(tmp_path / "backup")
        restore(tmp_path / "backup", tmp_path / "new")
        assert Log(log.home).audit(workers=1).anchors["home"].epoch == 2


class TestUpgrade:
    def test_sqlite_home_is_reencrypted_and_scrubbed(self, tmp_path):
        legacy = copy_released_home(tmp_path / "home")
        assert count_decryptable_by_secret(legacy, RELEASED_SECRETS.pseudonyms) == len(legacy)
        assert_upgraded(tmp_path / "home", tmp_path)
        assert find_in_files(legacy, (tmp_path / "home").rglob("*")) == []

    def test_postgres_log_is_reencrypted_and_scrubbed(self, released_server, postgres, tmp_path, caplog):
        legacy = [insert_legacy_token(partial(sql_on, released_server)), *read_ciphertexts(tmp_path / "home")]
        listing = (
            "SELECT pg_relation_filepath(oid) FROM pg_class WHERE starts_with(relnamespace::regnamespace::text, ?)"
        )

        def find_in_tables():
            postgres.sql("CHECKPOINT")
            paths = [postgres.data / path for (path,) in postgres.sql(listing, released_server.schema) if path]
            return find_in_files(legacy, paths)

        file_query = "SELECT pg_relation_filenode('shared'), pg_relation_filenode('tokens')"
        assert find_in_tables() == legacy
        (old_files,) = sql_on(released_server, file_query)
        assert_upgraded(tmp_path / "home", tmp_path)
        assert (find_in_tables(), "keys rotate bundle" in caplog.text) == ([], True)
        assert set(old_files).isdisjoint(sql_on(released_server, file_query)[0])  # Free space went with the old files.
        with pytest.raises(TallystickError, match="TALLYSTICK_MASTER_KEY"):
            Log(tmp_path / "agent").checkpoint()

    @pytest.mark.parametrize("is_on_postgres", [False, True])
    @pytest.mark.parametrize(
        ("owner", "step"),
        [(Home, "keep_secrets"), (Tokens, "reencrypt_tenants"), (reencryption, "_scrub_openings")],
        ids=["keys", "tokens", "scrub"],
    )
    def test_interrupted_upgrade_is_finished_by_the_next_open(
        self, owner, step, is_on_postgres, request, tmp_path, monkeypatch
    ):
        if is_on_postgres:
            insert_legacy_token(partial(sql_on, request.getfixturevalue("released_server")))
        else:
            copy_released_home(tmp_path / "home")
        original, calls = getattr(owner, step), []

        def interrupt_once(*arguments):
            if step != "keep_secrets" or arguments[1].data_keys:
                calls.append(step)
                if len(calls) == 1:
                    raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(owner, step, interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            Log(tmp_path / "home")
        assert_upgraded(tmp_path / "home", tmp_path)
        assert len(calls) > 1

    def test_each_party_reencrypts_its_own_openings_and_reads_its_results(self, mixed):
        legacy = revert_to_legacy_openings(mixed)
        assert count_decryptable_by_secret(legacy, mixed.log.pseudonyms) == 4
        mixed.start_service(mixed.state)
        assert [mixed.run_effect(name, name).result for name in ACTION_NAMES] == mixed.results
        assert count_decryptable_by_secret(read_ciphertexts(mixed.log.home, mixed.locations), mixed.log.pseudonyms) == 0
        assert (find_in_files(legacy, mixed.directory.rglob("*")), len(mixed.payments.paid)) == ([], 4)

    def test_other_spelling_is_refused_after_a_party_without_the_key_indexed_the_claim(self, server, tmp_path):
        with closing(MixedDeployment(tmp_path)) as mixed:
            mixed.locations = [mixed.state]
            mixed.run_effect("local"), mixed.run_effect("served"), revert_to_legacy_openings(mixed)
            key_upgrade._reencrypt_own_openings(mixed.log._home, mixed.log.history)
            mixed.start_service(mixed.state), mixed.run_effect("served")
            refusal = mixed.run_effect("local", "ORDER-1")
            assert (type(refusal), len(mixed.payments.paid)) == (Refused, 2)

    def test_service_that_is_not_upgraded_yet_can_be_erased_from(self, mixed):
        revert_to_legacy_openings(mixed)
        report = Retention(mixed.log, openings=mixed.locations).erase("customer-1", tenant="shop-1", request="DSR-1")
        assert (report.ok, report.openings) == (True, 4)

    @pytest.mark.parametrize("is_on_postgres", [False, True])
    def test_released_backup_is_reencrypted_by_a_restore(self, is_on_postgres, request, tmp_path):
        copy_released_home(tmp_path / "backup")
        if is_on_postgres:
            request.getfixturevalue("server")
        for _ in ("into a new home", "into an upgraded home"):
            restore(tmp_path / "backup", tmp_path / "home")
            assert not Home(tmp_path / "home").secrets.needs_reencryption
            assert_upgraded(tmp_path / "home", tmp_path)

    def test_released_home_is_reencrypted_by_a_move(self, server, tmp_path, monkeypatch):
        with monkeypatch.context() as patch:
            patch.delenv("TALLYSTICK_DATABASE_URL")
            copy_released_home(tmp_path / "home")
        migrate(tmp_path / "home")
        assert count_decryptable_by_secret(read_ciphertexts(tmp_path / "home"), RELEASED_SECRETS.pseudonyms) == 0
        assert_upgraded(tmp_path / "home", tmp_path)

    @pytest.mark.parametrize("home", ["upgraded", "empty, generated key", "empty, no secret", "empty, marker left"])
    def test_legacy_keys_that_are_put_back_are_refused(self, home, released_server, tmp_path, monkeypatch):
        ((legacy_keys,),) = sql_on(released_server, "SELECT content FROM shared WHERE name = 'keys'")
        if home != "empty, generated key":
            monkeypatch.setenv("TALLYSTICK_MASTER_KEY", MASTER_KEY)
        Log(tmp_path / "upgraded").close()
        sql_on(released_server, "UPDATE shared SET content = ? WHERE name = 'keys'", legacy_keys)
        if home != "empty, marker left":
            sql_on(released_server, "DELETE FROM shared WHERE name = 'upgraded'")
        if home == "empty, generated key":
            monkeypatch.setenv("TALLYSTICK_MASTER_KEY_FILE", str(tmp_path / "upgraded/master.key"))
        if home == "empty, no secret":
            monkeypatch.delenv("TALLYSTICK_SECRET")
        with pytest.raises(TallystickError, match="rolled back"), Log(tmp_path / home) as log:
            log.rotate("bundle")
        assert sql_on(released_server, "SELECT content FROM shared WHERE name = 'keys'") == [(legacy_keys,)]

    def test_master_key_that_was_lost_with_the_upgrading_home_is_replaced(self, released_server, tmp_path):
        insert_legacy_token(partial(sql_on, released_server))
        (home := tmp_path / "home").mkdir(), shutil.copy(RELEASED_HOME / "secrets.json", home)
        Log(tmp_path / "temporary").close(), shutil.rmtree(tmp_path / "temporary")
        with pytest.raises(TallystickError, match="rotate master --lost"):
            Log(home)
        tallystick("keys", "rotate", "master", "--lost", "--home", home)
        with Log(home) as log, closing(Tokens(log._home)) as tokens:
            log.rotate("bundle")
            assert log.prove(ORDER["resource"], tenant=WHO["tenant"], out=tmp_path / "proof")
            assert (log.audit(workers=1).findings, tokens.all()[0].tenant) == ([], UNREADABLE_TENANT)

    def test_master_key_is_not_declared_lost_by_a_home_that_has_it_or_lacks_signing_keys(
        self, released_server, tmp_path
    ):
        (tmp_path / "stale").mkdir(), shutil.copy(RELEASED_HOME / "secrets.json", tmp_path / "stale")
        with Log(tmp_path / "home") as log:
            log.rotate("bundle")
        stored = sql_on(released_server, "SELECT content FROM shared WHERE name = 'keys'")
        for name, message in (("home", "without --lost"), ("stale", "lacks the log's current signing keys")):
            assert message in tallystick("keys", "rotate", "master", "--lost", "--home", tmp_path / name, code=2).err
        assert sql_on(released_server, "SELECT content FROM shared WHERE name = 'keys'") == stored

    def test_role_that_only_reads_is_told_who_must_upgrade(self, released_server, tmp_path, monkeypatch):
        role = schema = released_server.schema
        grants = f"GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}"
        sql_on(released_server, f"CREATE ROLE {role} LOGIN; {grants}")
        monkeypatch.setenv("TALLYSTICK_DATABASE_URL", released_server.address.replace("tests@", f"{role}@"))
        with pytest.raises(TallystickError, match="role that owns it"):
            Log(tmp_path / "auditor").audit(workers=1)

    def test_legacy_tenant_of_a_token_is_refused_after_the_upgrade(self, tmp_path):
        with Log(shutil.copytree(RELEASED_HOME, tmp_path / "home")) as log, closing(Tokens(log._home)) as tokens:
            insert_legacy_token(partial(sql, log))
            with pytest.raises(Damaged, match="token abc"):
                tokens.find("tst_abc")
