"""A real PgBouncer on loopback, in front of a `databases.Cluster`."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from browsing import wait_until
from databases import free_port

PROGRAM = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def run_pgbouncer(cluster, pool_mode, *, port=None, **settings):
    """Yield the URL of the database of `cluster` through a pooler with `pool_mode` and other `settings`."""
    if not PROGRAM:
        pytest.skip("PgBouncer is not installed")
    port = port or free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    settings |= {"auth_type": "any", "pool_mode": pool_mode}
    lines = ["[databases]", f"postgres = host=127.0.0.1 port={cluster.port} user=tests", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="tallystick-pgbouncer-") as directory:
        configuration_file = Path(directory) / "pgbouncer.ini"
        configuration_file.write_text("\n".join(lines) + "\n")
        if user:
            shutil.chown(directory, "postgres"), shutil.chown(configuration_file, "postgres")
        with subprocess.Popen([PROGRAM, "--quiet", configuration_file], cwd=directory, **user) as process:
            try:
                wait_until(lambda: _is_listening(port))
                yield f"postgresql://tests@127.0.0.1:{port}/postgres"
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
