"""The pseudonyms under which the log may know a tenant or a person."""

from collections.abc import Iterable
from dataclasses import dataclass

from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.retention import naming

_DEFAULT_TENANT = "default"


def of_a_tenant(secrets: Iterable[Pseudonyms], tenant: str) -> list[str]:
    return [names.of("tenant", tenant) for names in (*secrets, Pseudonyms(None))]


@dataclass(frozen=True, repr=False)
class Person:
    tenant: list[str]
    as_subject: list[str]
    as_party: list[str]
    """As a caller, an approver or a reviewer."""
    loosely_as_subject: list[str]
    loosely_as_party: list[str]
    """These say nothing of the tenant: the plain form, and that of a span which did not name its tenant itself."""

    @classmethod
    def of(cls, secrets: list[Pseudonyms], subject: str, tenant: str) -> "Person":
        def keyed(kind: str, within: str) -> list[str]:
            return [names.of(kind, subject, tenant=within) for names in secrets]

        plain = Pseudonyms(None).of("principal", subject)
        certain = keyed("subject", tenant), keyed("principal", tenant)
        return cls(of_a_tenant(secrets, tenant), *certain, keyed("subject", _DEFAULT_TENANT), [plain])

    @property
    def pseudonyms(self) -> list[str]:
        return [*self.as_subject, *self.as_party, *self.loosely_as_subject, *self.loosely_as_party]

    def found_in(self, leaves: Leaves) -> tuple[bool, frozenset[bytes]]:
        """Whether the run is about the person, and the fingerprints of the records that name them as a party."""
        is_their_tenants = any(naming(leaves, self.tenant))
        subjects = self.as_subject + self.loosely_as_subject * is_their_tenants
        parties = self.as_party + self.loosely_as_party * is_their_tenants
        return any(naming(leaves, subjects)), frozenset(entry.fingerprint for entry in naming(leaves, parties))
