"""Opens sessions on a service's claims: in its own store, or in the database that an action changes."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tallystick.crypto.encryption import Cipher
from tallystick.delivery.destination import Destination, Keys
from tallystick.home import CLAIMS_FILE
from tallystick.log import claim_locations
from tallystick.log.claim_tables import Tables
from tallystick.log.connections import connect, disconnect, look_after
from tallystick.log.openings import Openings
from tallystick.log.reencryption import SOLE_OWNER, Owner, reencrypt_openings
from tallystick.log.request_keys import create_request_cipher, derive_legacy_key, ensure_request_key
from tallystick.log.server import Server, server_of
from tallystick.service.claims import Session
from tallystick.service.threads import on_this_thread


class _InATarget(Session):
    def __init__(self, database: Callable[[], Any], create_openings: Callable[[Tables], Openings]) -> None:
        self._database, self._create_openings = database, create_openings
        self._connect()

    def start_afresh(self) -> None:
        try:
            self._rows("SELECT 1")
        except Exception:
            self.close()
            self._connect()

    def close(self) -> None:
        self.connection.close()

    def _connect(self) -> None:
        with ExitStack() as on_failure:
            tables = claim_locations.in_a_target(on_failure.enter_context(closing(self._database())))
            tables.prepare()
            stored_openings = self._create_openings(tables)
            on_failure.pop_all()
        super().__init__(tables, stored_openings)


class Claims:
    """Hands out sessions: on the service's own database, or on the one that an action changes."""

    def __init__(self, folder: Path | None, log: Destination, service: Owner | None = None) -> None:
        """With no folder the claims are in memory, which is only for tests. In-process actions have no `service`."""
        self._folder, self._log, self._service = folder, log, service
        self._cached_cipher: tuple[Keys, Cipher] | None = None
        self._is_reencrypted = False
        self._idle: list[Session] = []
        self._guard = threading.RLock()
        self._memory = Path(f"/tallystick-{os.urandom(16).hex()}")
        self._keeps_memory_alive = None if folder else connect(self._memory, memory=True)
        self._prepared: Server | None = None
        look_after(self)

    @property
    def server(self) -> Server | None:
        """Raises if the folder's claims are not where the environment says."""
        return server_of(self._folder / CLAIMS_FILE) if self._folder else None

    @contextmanager
    def session(self, database: Callable[[], Any] | None) -> Iterator[Session]:
        if database:
            with (
                closing(_InATarget(database, self._create_target_openings)) as own,
                on_this_thread(),
            ):  # The connection is tied to it.
                yield own
            return
        with self._guard:
            idle = self._idle.pop() if self._idle else None
        if not idle and self._folder and (server := self.server):
            if self._prepared != server:
                claim_locations.adopt(server, self._folder, derive_legacy_key(self._log.secrets.pseudonyms))
                self._prepared = server
            yield self._create_session(claim_locations.on_a_server(server.for_claims))
            return
        session = idle or self._create_session(self._open())
        try:
            yield session
        except BaseException:
            disconnect(session.connection)
            raise
        with self._guard:
            self._idle.append(session)

    def close(self) -> None:
        with self._guard:
            self._close_idle()

    def before_fork(self) -> None:
        self._guard.acquire()
        self._close_idle()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._guard = threading.RLock()
        else:
            self._guard.release()

    def _create_session(self, tables: Tables) -> Session:
        if self._folder and not self._is_reencrypted:
            is_private_store = self._service and not isinstance(tables.name, Server)
            self._reencrypt_store(tables, SOLE_OWNER if is_private_store else self._service)
            self._is_reencrypted = True
        return Session(tables, Openings(tables, self._get_cipher))

    def _create_target_openings(self, tables: Tables) -> Openings:
        if self._folder:
            self._reencrypt_store(tables, self._service)
        return Openings(tables, self._get_cipher)

    def _reencrypt_store(self, tables: Tables, owner: Owner | None) -> None:
        owner = owner or Owner.for_in_process_actions(lambda operation: self._log.history(operation))
        reencrypt_openings(tables, self._get_cipher(), owner, self._log.secrets.pseudonyms, is_session=True)

    def _get_cipher(self) -> Cipher:
        """Return the cipher for openings. It is rebuilt when the log's keys change, as by a new data key."""
        log_keys, cached = self._log.secrets, self._cached_cipher
        if cached and cached[0] is log_keys:
            return cached[1]
        if self._folder:
            ensure_request_key(self._folder)
            cipher = create_request_cipher([self._folder], log_keys.pseudonyms)
        else:
            cipher = Cipher("requests", [self._memory.name.encode()])
        self._cached_cipher = log_keys, cipher
        return cipher

    def _close_idle(self) -> None:
        while self._idle:
            disconnect(self._idle.pop().connection)

    def _open(self) -> Tables:
        if self._folder:
            return claim_locations.in_a_folder(self._folder)
        tables = Tables(connect(self._memory, memory=True))
        tables.prepare()
        return tables
