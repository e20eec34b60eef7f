"""What a sender or a reader that is bound to one tenant may touch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from tallystick.contract.findings import Json
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.run_ids import RunIdKey
from tallystick.log.names import from_uuid

ADD_OWNER = "INSERT INTO owners (run, tenant) VALUES (?, ?) ON CONFLICT DO NOTHING"


@dataclass(frozen=True, repr=False)
class Tenant:
    name: str
    pseudonyms: tuple[str, ...]
    """Ours, and then the plain one that other implementations use."""
    run_id_key: RunIdKey | None = None
    """None for a tenant that only filters a query."""

    @classmethod
    def from_name(cls, name: str, pseudonyms: Pseudonyms) -> Self:
        """`name` is the tenant's raw id or its pseudonym."""
        key = RunIdKey.from_pseudonyms(pseudonyms)
        if name.startswith("sha256:"):
            return cls(name, (name,), key)
        return cls(name, tuple(each.of("tenant", name) for each in (pseudonyms, Pseudonyms(None))), key)

    def is_in(self, named: Collection[str | None]) -> bool:
        return any(each in named for each in self.pseudonyms)

    def is_alone_in(self, named: Collection[str | None]) -> bool:
        return bool(named) and all(each in self.pseudonyms for each in named)

    def may_send(self, record: Json) -> bool:
        """A receipt is filed under its readback's run, but also counts in the run that its subject names."""
        subject = record.get("service_receipt", {}).get("subject")
        if subject and not self.may_use_run_id(from_uuid(subject["run_id"])):
            return False
        return all(each in self.pseudonyms for each in tenants_of(record))

    def may_use_run_id(self, run_id: bytes) -> bool:
        return not (self.run_id_key and self.run_id_key.is_for_other_tenant(run_id, self.pseudonyms[0]))

    def may_add_to(self, named: Collection[str], owner: bytes | None) -> bool:
        """Most records name no tenant, so a run that names none yet is that of `owner`, the sender who began it."""
        return self.is_alone_in(named) if named else owner == self.as_owner

    @property
    def as_owner(self) -> bytes:
        return encode_owner(self.pseudonyms[0])


def encode_owner(tenant_hash: str) -> bytes:
    """Return a tenant's pseudonym as the `owners` table stores it."""
    return bytes.fromhex(tenant_hash.removeprefix("sha256:"))


def tenants_of(record: Json) -> set[str]:
    """Those that a valid record names."""
    subject, telemetry = record.get("service_receipt", {}).get("subject", {}), record.get("telemetry", {})
    return {
        each
        for each in (record.get("tenant_hash"), subject.get("tenant_hash"), telemetry.get("agent.tenant.hash"))
        if each
    }
