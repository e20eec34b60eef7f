"""Detects a connection pooler that moves a client between server sessions.

The log and the claims use session locks, settings and prepared statements, which such a pooler would hand to other
clients. The check itself changes no session state: it only reads the backend's process id.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import psycopg

# Which of two clients sends each query. Repeats expose a round-robin pool, and alternations a last-in, first-out one.
# In a busy pool any query can land on any backend, so the sequence is long enough that not all land right by chance.
_CLIENT_SEQUENCE = (0, 1, 0, 1, 1, 0, 0, 1) * 8


def is_session_shared(connection: psycopg.Connection[Any], connect: Callable[[], psycopg.Connection[Any]]) -> bool:
    """Return whether `connection`, which is in autocommit mode, lacks a server session of its own.

    `connect` opens a second connection to the same address. It is called only behind a pooler.
    """
    backend_pid = _query_backend_pid(connection)
    if backend_pid == connection.info.backend_pid:  # A pooler makes up the id that it sends at login.
        return False
    with closing(connect()) as second_connection:
        clients = connection, second_connection
        expected_pids = backend_pid, _query_backend_pid(second_connection)
        return expected_pids[0] == expected_pids[1] or any(
            _query_backend_pid(clients[index]) != expected_pids[index] for index in _CLIENT_SEQUENCE
        )


def _query_backend_pid(connection: psycopg.Connection[Any]) -> int:
    ((backend_pid,),) = connection.execute("SELECT pg_catalog.pg_backend_pid()", prepare=False).fetchall()
    return int(backend_pid)
