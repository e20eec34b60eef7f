"""From a raw id to what the log knows by it. The id goes no further than the request that brought it."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

import msgspec

from tallystick.collector.refusals import Refusal
from tallystick.contract.findings import NoMatch
from tallystick.evidence.summary import Summary
from tallystick.log.api import Log
from tallystick.log.query import Loaded
from tallystick.log.resources import runs_touching
from tallystick.log.store import Store
from tallystick.log.tenancy import Tenant


class Found(msgspec.Struct, array_like=True, frozen=True):
    """Pseudonyms alone: those of one tenant, or of one resource with its tenant."""

    tenants: tuple[str, ...] = ()
    targets: tuple[tuple[str, str], ...] = ()

    @property
    def tenant(self) -> Tenant | None:
        return Tenant(self.tenants[0], self.tenants) if self.tenants else None

    def sealed(self, log: Log) -> str:
        """For a URL. Even a pseudonym does not go there bare, since one in the plain form falls to guessing."""
        return (
            urlsafe_b64encode(log.secrets.create_cipher("console").encrypt(msgspec.json.encode(self)))
            .decode()
            .rstrip("=")
        )

    @classmethod
    def opened(cls, log: Log, sealed: str | None) -> "Found":
        if not sealed:
            return cls()
        try:
            plaintext = log.secrets.create_cipher("console").decrypt(urlsafe_b64decode(sealed + "=="))
            return msgspec.json.decode(plaintext or b"", type=cls)
        except ValueError:
            raise Refusal(400, "this link is damaged, or is another log's; search again") from None


def look_up(log: Log, text: str, tenant: str, only: str | None) -> Found | str | None:
    """A resource, else a run's id, else what the text would be as a tenant. The log may have no run of that tenant."""
    if text and (whose := tenant or only):
        with log.snapshot() as store:
            touching = runs_touching(store, log.pseudonyms, text, whose)
        if any(may_see(log, summary, only) for _, summary in touching.runs.values()):
            return Found(targets=tuple((target.tenant, target.resource) for target in touching.names))
    if re.fullmatch("[0-9a-fA-F]{8}[0-9a-fA-F-]{0,28}", text):
        with suppress(NoMatch):
            return log.show(text, only=only).verdict.run_id
    if bool(text) == bool(tenant):
        return None
    named = log.tenant(text or tenant).pseudonyms
    return Found(named) if only is None or log.tenant(only).is_in(named) else None


def runs_of(log: Log, store: Store, found: Found, only: str | None) -> Loaded:
    """Those that touched a resource."""
    each = (runs_touching(store, log.pseudonyms, resource, tenant).runs for tenant, resource in found.targets)
    return {run_id: pair for runs in each for run_id, pair in runs.items() if may_see(log, pair[1], only)}


def may_see(log: Log, summary: Summary, only: str | None) -> bool:
    return only is None or log.tenant(only).is_alone_in(summary.named_tenants())
