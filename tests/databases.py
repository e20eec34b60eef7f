"""A PostgreSQL server for the tests, and what lets the same tests run on it and on SQLite."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

from tallystick.home import ADDRESS_FILE, Home
from tallystick.log import claim_locations, homes, sharing
from tallystick.log.database import copy_tables, open_database
from tallystick.log.postgres.connections import pool
from tallystick.log.server import Server
from tallystick.service.claim_store import Claims

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name), default=None)
if not PROGRAMS and (found := shutil.which("initdb")):
    PROGRAMS = Path(found).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    """On loopback, in a folder of its own. It refuses to run as root, so for root it runs as `postgres`."""

    def __init__(self, *settings):
        if not PROGRAMS:
            pytest.skip("PostgreSQL is not installed")
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="tallystick-postgres-")), free_port()
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}
        if self._user:
            shutil.chown(self.folder, "postgres")
        self.data, self.url = self.folder / "data", f"postgresql://tests@127.0.0.1:{self.port}/postgres"
        self.run("initdb", "--auth=trust", "--username=tests", "--no-sync", "--encoding=UTF8", "--no-locale", self.data)
        lines = [f"port = {self.port}", "listen_addresses = '127.0.0.1'", "unix_socket_directories = ''", *settings]
        with (self.data / "postgresql.conf").open("a") as file:
            file.write("\n".join(lines) + "\n")
        self.start()

    def run(self, program, *words, check=True):
        command = [PROGRAMS / program, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, stdin=subprocess.DEVNULL, **self._user)
        assert not (check and done.returncode), done.stderr

    def start(self):
        self.run("pg_ctl", "start", "--wait", "--pgdata", self.data, "--log", self.folder / "log")

    def stop(self, mode="immediate"):
        """By default as a crash does, so that the next start has to recover."""
        self.run("pg_ctl", "stop", "--wait", "--pgdata", self.data, "--mode", mode, check=False)

    def close(self):
        pool.close()
        self.stop()
        shutil.rmtree(self.folder)

    @contextmanager
    def put_back_afterwards(self):
        """To how it is now, as a point-in-time recovery does, or a failover to a standby that lags."""
        pool.close(), self.stop("fast")
        subprocess.run(["cp", "-a", self.data, self.folder / "earlier"], check=True)
        self.start()
        yield
        self.stop(), shutil.rmtree(self.data), (self.folder / "earlier").rename(self.data), self.start()

    def new_url(self):
        return f"{self.url}?schema=s{uuid.uuid4().hex}"

    def sql(self, statement, *values):
        return sql_on(Server.parse(self.url, "url"), statement, *values)

    def place(self, folder):
        """Gives a new home or state folder a schema of its own, as if it had been made with the variable set."""
        server = Server.parse(self.new_url(), "url")
        claim_locations.on_a_server(server.for_claims).prepare()
        server.note_in(folder)
        return server


def sql_on(server, statement, *values):
    with psycopg.connect(server.url, autocommit=True, options=f"-c search_path={server.schema}") as connection:
        spelt = re.sub(r"x'(\w*)'", r"'\\x\1'::bytea", statement).replace("?", "%s")
        cursor = connection.execute(spelt, values or None)
        return cursor.fetchall() if cursor.description else []


_clusters = []


def place_if_new(folder):
    """For a folder that is about to be made. It does nothing unless the tests run on PostgreSQL."""
    is_new = not any((folder / name).exists() for name in (ADDRESS_FILE, "log.db", "secrets.json", "claims.db"))
    return _clusters[0].place(folder) if _clusters and is_new else None


def put_new_folders_on(cluster, monkeypatch):
    """Each log and each store of claims that this process makes from now on is in PostgreSQL."""
    found, begin = homes.found, Claims.__init__

    def found_there(home):
        if server := place_if_new(home.path):
            server.note_in(home.effects)
        found(home)

    def begin_there(claims, folder, *arguments):
        if folder and not (folder.parent / "log.db").exists():
            place_if_new(folder)
        begin(claims, folder, *arguments)

    monkeypatch.setattr(homes, "found", found_there)
    monkeypatch.setattr(Claims, "__init__", begin_there)
    _clusters.append(cluster)


def copy_of(home, folder):
    """Another home with a copy of the log, as it is now."""
    shutil.copytree(home, folder)
    if server := Server.noted_in(Path(home)):
        new = Server.parse(f"{server.url}?schema=s{uuid.uuid4().hex}", "url")
        with closing(open_database(server)) as source, closing(open_database(new, "create")) as target:
            with source.transaction(), target.transaction(write=True):
                copy_tables(source, target)
                target.insert({"INSERT INTO shared VALUES (?, ?)": list(source.rows("SELECT * FROM shared"))})
                sharing.share_erasures(target, sharing.shared_erasures(source).splitlines())
            (claims := claim_locations.on_a_server(new.for_claims)).prepare()
            claim_locations.copy_claims(claim_locations.on_a_server(server.for_claims), claims)
        for place in (Path(folder), Home(folder).effects):
            (place / ADDRESS_FILE).write_text(new.address)
            (place / claim_locations.STORE_FILE).unlink(missing_ok=True)
    return folder


def put_back(copy, home):
    """The database of a copy in the place of the home's own, which keeps its checkpoint."""
    if server := Server.noted_in(home):
        sql_on(server, f"DROP SCHEMA {server.schema} CASCADE")
        sql_on(server, f"ALTER SCHEMA {Server.noted_in(copy).schema} RENAME TO {server.schema}")
    else:
        shutil.copy(copy / "log.db", home)


def ruin(home, how):
    """It is "removed", "emptied" or "overwritten"."""
    if not (server := Server.noted_in(home)):
        file = home / "log.db"
        file.unlink() if how == "removed" else file.write_bytes(b"not a database" * 999 * (how == "overwritten"))
    elif how == "removed":
        sql_on(server, f"DROP SCHEMA {server.schema} CASCADE")
    else:
        tables = "chunks, runs, nodes, summaries, fingerprints, mentions, tokens, shared, erasures"
        garbling = "UPDATE dictionaries SET content = x'00'; UPDATE shared SET content = x'00'"
        sql_on(server, f"TRUNCATE {tables}" if how == "emptied" else garbling)


@contextmanager
def out_of_reach(home):
    """Gives what takes the log away. It is back afterwards."""
    server, is_away = Server.noted_in(home), []

    def move(source, target):
        if server:
            sql_on(server, f"ALTER SCHEMA {server.schema}{source} RENAME TO {server.schema}{target}")
        else:
            (home / f"log.db{source}").rename(home / f"log.db{target}")

    yield lambda: is_away or is_away.append(move("", "_aside"))
    move("_aside", "")


def rows_of(home):
    """Every value that a server shows of a home's log and claims."""
    if not (server := Server.noted_in(home)):
        return []
    listing = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE starts_with(schemaname, ?)"
    with psycopg.connect(server.url) as connection:
        tables = connection.execute(listing.replace("?", "%s"), [server.schema]).fetchall()
        rows = [row for (table,) in tables for row in connection.execute(f"SELECT * FROM {table}")]
    return [value if isinstance(value, bytes) else str(value).encode() for row in rows for value in row]
