"""The log behind a collector."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Raw, Struct

from tallystick.contract import limits
from tallystick.contract.findings import ANOTHERS, Finding, Forbidden, Invalid, Json, TallystickError, Unavailable
from tallystick.contract.schema import NOT_JSON
from tallystick.crypto.canonical import canonical
from tallystick.crypto.secret import Secret
from tallystick.crypto.trust import Trust
from tallystick.delivery.endpoint import FAULTS, Endpoint, cause_of
from tallystick.delivery.spool import spool_name
from tallystick.evidence.effects import CompetingIntent, History
from tallystick.home import SELF_ATTESTED, make_folder, replace, self_attested_key
from tallystick.log.names import from_uuid
from tallystick.log.settings import Settings, settings_of
from tallystick.log.tenancy import Tenant

T = TypeVar("T")

SECRET_HEADER = "Tallystick-Secret-Proof"

_TIMEOUT_SECONDS = 10
_SETTINGS_SECONDS = 30
_RECORDS_IN_A_REQUEST = 500


class _Standing(Struct, kw_only=True):
    run_id: str
    status: str
    tenant: str | None
    model_calls: int
    tool_calls: int
    unresolved: dict[str, str]
    open_mismatches: dict[str, str] = {}


class _Nested(Struct):
    depth: int
    event: Json


class _Shown(_Standing):
    events: list[_Nested]
    receipts: list[Json]
    statements: list[Json]


@dataclass(frozen=True)
class _Recorded:
    verdict: _Standing
    events: list[tuple[int, Json]]
    receipts: list[Json]
    statements: list[Json]


class _Page(Struct):
    runs: list[_Standing]
    next: str | None


class _CompetingIntents(Struct):
    intents: list[CompetingIntent]


class _Settings(Struct):
    charter: Raw
    trust: Json
    tenant: str | None


class _Stored(Struct):
    accepted: int
    duplicate: int


class _Error(Struct):
    error: str
    findings: list[Finding] = []


class Remote:
    is_remote = True

    def __init__(self, url: str, token: str | None, secret: Secret, trust: Trust | None, home: Path) -> None:
        """A `trust` takes the place of the collector's. A collector that is down is no error."""
        self._endpoint = Endpoint("collector", url, token, _TIMEOUT_SECONDS)
        self._headers = {SECRET_HEADER: secret.proof, "Content-Type": "application/json"}
        self.secrets, self.home, self._trust = secret, home, trust
        self.only_tenant: str | None = None
        """The token's, once the collector has said."""
        self._settings: Settings | None = None
        self._fetched_at = -math.inf
        self.is_silent = False
        name = spool_name(secret.pseudonyms)
        self.spool, self._kept = home / "spool" / name, home / "collectors" / name
        try:
            self.settings()
        except Unavailable:  # The charter as it last was, for the budgets and event types of runs in the outage.
            with suppress(OSError, ValueError):
                self._adopt(msgspec.json.decode(self._kept.read_bytes(), type=_Settings))

    def append(self, *records: Any) -> None:
        """Many go in several requests, of which the last is the fullest, since it has what must be stored together."""
        try:
            lines = [record if isinstance(record, bytes) else msgspec.json.encode(record) for record in records]
        except (TypeError, UnicodeError):
            raise Invalid(NOT_JSON) from None
        self._require_own_runs(records)
        for end in reversed(range(len(lines), 0, -_RECORDS_IN_A_REQUEST)):
            some = lines[max(0, end - _RECORDS_IN_A_REQUEST) : end]
            stored = self._ask("/v1/records", _Stored, b"\n".join(some))
            if stored.accepted + stored.duplicate != len(some):
                raise TallystickError("the collector did not account for every record")
        if time.monotonic() > self._fetched_at + _SETTINGS_SECONDS:
            with suppress(TallystickError):
                self.settings()

    def settings(self, *, fresh: bool = True) -> Settings:
        if fresh:
            said = self._ask("/v1/settings", _Settings)
            before = self._settings
            self._adopt(said)
            if self._settings is not before:
                with suppress(TallystickError):  # It is only for an outage, and the home may be read-only.
                    make_folder(self._kept.parent)
                    replace(self._kept, msgspec.json.encode(_Settings(said.charter, said.trust, None)))
            self._fetched_at, self.only_tenant = time.monotonic(), said.tenant
        if not self._settings:
            raise Unavailable("the collector has not been reached yet")
        return self._settings

    def show(self, run: str) -> _Recorded:
        shown = self._ask(f"/v1/runs/{quote(run, safe='')}", _Shown)
        return _Recorded(shown, [(each.depth, each.event) for each in shown.events], shown.receipts, shown.statements)

    def history(self, operation: str) -> History:
        return self._ask(f"/v1/operations/{quote(operation, safe='')}", History)

    def list_competing_intents(self, folded_key_hash: str, folded_resource_hash: str) -> list[CompetingIntent]:
        query = urlencode({"folded_key_hash": folded_key_hash, "folded_resource_hash": folded_resource_hash})
        return self._ask(f"/v1/competing-intents?{query}", _CompetingIntents).intents

    def runs(self, *, since: datetime | None = None) -> Iterator[_Standing]:
        query = {"limit": "1000"} | ({"since": since.isoformat()} if since else {})
        while True:
            page = self._ask(f"/v1/runs?{urlencode(query)}", _Page)
            yield from page.runs
            if not page.next:
                return
            query["after"] = page.next

    def close(self) -> None:
        self._endpoint.close()

    def _require_own_runs(self, records: Iterable[Any]) -> None:
        """Raises `Forbidden` if a record's run id commits to a tenant other than the token's.

        A shared spool can hold such records. The collector would store them in a new run of the token's tenant.
        """
        if self._fetched_at == -math.inf:  # The token's tenant is not known yet.
            self.settings()
        if self.only_tenant:
            tenant = Tenant.from_name(self.only_tenant, self.secrets.pseudonyms)
            run_ids = {record["run_id"] for record in records if isinstance(record, dict) and "run_id" in record}
            if not all(tenant.may_use_run_id(from_uuid(run_id)) for run_id in run_ids):
                raise Forbidden(ANOTHERS)

    def _adopt(self, said: _Settings) -> None:
        trust = said.trust
        if self._trust:
            own = [self_attested_key(role, v.own_key(role)) for v in self.secrets.versions for role in SELF_ATTESTED]
            trust = {"keys": list({key["kid"]: key for key in (*own, *self._trust.document["keys"])}.values())}
        self._settings = settings_of(b'{"document":%b}' % bytes(said.charter), canonical({"document": trust}))

    def _ask(self, path: str, kind: type[T], body: bytes | None = None) -> T:
        try:
            method = "GET" if body is None else "POST"
            status, reply = self._endpoint.request(method, path, body, self._headers, limits.BUNDLE_BYTES, reuse=True)
            self.is_silent = False
        except FAULTS as error:
            self.is_silent = isinstance(error, TimeoutError)
            raise Unavailable(f"the collector cannot be reached ({cause_of(error)})") from None
        try:
            if status == 200:
                return msgspec.json.decode(reply, type=kind)
            said = msgspec.json.decode(reply, type=_Error)
        except ValueError:
            said = _Error("the reply is not a Tallystick collector's")
        if said.findings and status in (403, 422):
            raise (Forbidden if status == 403 else Invalid)(*said.findings)
        may_pass = status >= 500 or status in (408, 429)
        raise (Unavailable if may_pass else TallystickError)(f"the collector answered {status}: {said.error}")
