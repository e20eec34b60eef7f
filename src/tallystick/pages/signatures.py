"""A run's signed documents, each with what `verify` finds of it under today's trust."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tallystick.contract import catalog
from tallystick.contract.findings import Finding, Json
from tallystick.crypto.trust import Trust, TrustedKey
from tallystick.evidence.verify import verify_document
from tallystick.pages.timeline import described

CHECKS = {
    "schema": "It fits the closed schema",
    "key": "Its keys are trusted for this",
    "signature": "Its signatures hold",
    "binding": "It says what was signed",
    "time": "Commit, then readback",
    "postcondition": "The readback saw what was expected",
}
_OF_A_COMMIT_ALONE = ("schema", "key", "signature")


class Check(NamedTuple):
    name: str
    meaning: str
    state: Literal["holds", "fails", "open"]
    findings: list[Finding]


@dataclass(frozen=True)
class Receipt:
    subject: Json
    readback: Json | None
    checks: list[Check]
    is_complete: bool
    signers: list[TrustedKey]
    """Of the commit and then the readback, and only if every key and signature holds."""

    @property
    def is_self_attested(self) -> bool:
        return any(key.self_attested for key in self.signers)


class Statement(NamedTuple):
    title: str
    words: tuple[str, ...]
    findings: list[Finding]
    signer: TrustedKey | None


def receipts(whole: Sequence[Json], statements: Sequence[Json], trust: Trust, now: int) -> list[Receipt]:
    """A service's own record of a commit is shown only if no receipt repeats it."""
    repeated = [each["service_receipt"] for each in whole]
    halves = (each for each in statements if _is_a_commit(each) and each["service_receipt"] not in repeated)
    return [_receipt(each, trust, now) for each in (*whole, *halves)]


def statements(signed: Sequence[Json], trust: Trust, now: int) -> list[Statement]:
    """Decisions, approvals and operator overrides."""
    found = []
    for each in (each for each in signed if "attestation" in each):
        findings = verify_document(each, trust, now).findings
        signer = None if findings else trust.keys[each["attestation"]["key_id"]]
        found.append(Statement(*described(each["record_type"], each), findings, signer))
    return found


def _is_a_commit(statement: Json) -> bool:
    return bool(statement["record_type"] == catalog.SERVICE_COMMIT.name)


def _receipt(document: Json, trust: Trust, now: int) -> Receipt:
    findings, readback = verify_document(document, trust, now).findings, document.get("readback")
    checks = list(_checks(findings, has_readback=readback is not None))
    blocks = [document["service_receipt"], *([readback["attestation"]] if readback else [])]
    is_signed = all(check.state == "holds" for check in checks if check.name in _OF_A_COMMIT_ALONE)
    signers = [trust.keys[block["key_id"]] for block in blocks] if is_signed else []
    return Receipt(document["service_receipt"]["subject"], readback, checks, not findings, signers)


def _checks(findings: list[Finding], *, has_readback: bool) -> Iterator[Check]:
    """No finding is not enough for a check to hold: under an unknown key, no signature is even tried."""
    may_hold = all(finding.check in CHECKS for finding in findings)
    for name, meaning in CHECKS.items():
        failed = [finding for finding in findings if finding.check == name]
        may_hold = may_hold and not failed and (has_readback or name in _OF_A_COMMIT_ALONE)
        yield Check(name, meaning, "fails" if failed else "holds" if may_hold else "open", failed)
