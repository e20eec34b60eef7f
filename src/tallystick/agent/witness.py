"""What the agent makes of a service's word: whether a commit is the one that it asked for, and is complete.

The guard and `reconcile` both go through here.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from tallystick.agent.stops import Unknown
from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json, TallystickError
from tallystick.contract.receipt import BOUND_FIELDS
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.crypto.trust import Trust
from tallystick.evidence import receipt
from tallystick.service.identity import ClaimKeyScheme, derive_idempotency_key, derive_keyed_idempotency_key
from tallystick.service.messages import (
    SAME_OPERATION,
    Ask,
    Port,
    ReadBack,
    Rejected,
    Reply,
    Unreachable,
)

SAME_ATTEMPT = ("release_digest", "source_revision", "policy_decision_id", "policy_revision", "approval_id")
ATTEMPTS = 3

_LONGEST_SETTLING = 3600


def pauses() -> Iterable[float]:
    """Seconds between tries: short at first, since most faults pass at once."""
    pause = 0.02
    while True:
        yield pause
        pause = min(2 * pause, 1)


def invalid(detail: str) -> Unknown:
    return Unknown("service_receipt_invalid", detail)


@dataclass
class Witness:
    port: Port
    trust: Trust
    names: Pseudonyms
    run_id: str
    in_process: bool
    read_trust: Callable[[], Trust] | None = None
    ask: Ask | None = None
    """The effect's raw values. `reconcile` has none."""

    def list_idempotency_keys(self, reply: Reply, operation_id: str) -> list[str]:
        """Return the keys that the operation can have at the reply's generation. The `keyed` one is the first."""
        if not self.ask:
            keyed = derive_keyed_idempotency_key(operation_id, reply.generation)
            return [keyed, *filter(None, [reply.idempotency_key])]
        schemes = get_args(ClaimKeyScheme)
        return [derive_idempotency_key(self.ask, operation_id, scheme, reply.generation) for scheme in schemes]

    def learn_of(self, attestation: Mapping[str, str]) -> None:
        """A service may have taken up a new key since the trust was read."""
        if self.read_trust and attestation["key_id"] not in self.trust.keys:
            with suppress(TallystickError):  # The key then stays unknown.
                self.trust = self.read_trust()

    def may_be_the_signer(self, attestation: Mapping[str, str]) -> bool:
        """The agent's own key is trusted too, but must not stand in for a service that has its own."""
        key = self.trust.keys.get(attestation["key_id"])
        return self.in_process or not (key and key.self_attested)

    def accept(self, reply: Reply, terms: Mapping[str, str], intents: Callable[[], Iterable[Json]]) -> Json:
        """The signed subject. `intents` gives the run's own, in case the receipt bears this run's id."""
        record = {"schema_version": "1.0.0", "record_type": "service_commit", "service_receipt": reply.service_receipt}
        if reply.service_receipt is None or catalog.SERVICE_COMMIT.schema.findings(record):
            raise invalid("the receipt is malformed")
        self.learn_of(reply.service_receipt)
        now, subject = time.time_ns(), reply.service_receipt["subject"]
        for finding in receipt.check(receipt.examine(record, self.trust, now), self.trust, now):
            if finding.check != "postcondition":
                raise invalid(finding.message)
        if not self.may_be_the_signer(reply.service_receipt):
            raise invalid("it is signed by the agent's own key")
        keys = self.list_idempotency_keys(reply, terms["operation_id"])
        key_hashes = (names.of("idempotency_key", key) for names in self.names.versions for key in keys)
        differs = any(subject[name] != terms[name] for name in SAME_OPERATION if name in terms)
        if differs or subject["idempotency_key_hash"] not in key_hashes:
            raise invalid("it is the receipt of another effect")
        if subject["run_id"] == self.run_id and not any(
            all(subject[name] == intent.get(name) for name in SAME_ATTEMPT) for intent in intents()
        ):
            raise invalid("it bears this run's id, and matches none of its intents")
        return dict(subject)

    def read_back(self, service_receipt: Json, asked: Callable[[str, str], object]) -> tuple[Json, Reply]:
        """The whole receipt, with checks 1 to 5 passed. A difference stands only after the action's settling time.

        `asked` is told the last request's id and status, however it ends.
        """
        subject, status, failures, deadline = service_receipt["subject"], "unknown", 0, None
        request = self._request(subject)
        try:
            for pause in pauses():
                try:
                    reply = self.port(request)
                except Unreachable:
                    reply = Reply("unknown")
                except Rejected:
                    reply = Reply("refused")
                if reply.state == "refused":
                    status = "denied"
                    raise Unknown("readback_denied", "it was committed, and the target would not say what it holds")
                if reply.state in ("read", "pending"):
                    deadline = deadline or time.monotonic() + min(reply.settle, _LONGEST_SETTLING)
                    has_settled = time.monotonic() >= deadline
                    if reply.state == "read":
                        whole = self._whole(service_receipt, reply, request)
                        if has_settled or whole["readback"]["status"] == "matched":
                            status = whole["readback"]["status"]
                            return whole, reply
                    elif has_settled:
                        break
                elif (failures := failures + 1) >= ATTEMPTS:
                    break
                time.sleep(pause)
                request = self._request(subject)
            raise Unknown("timeout_exhausted", "it was committed, and its result is not known yet")
        finally:
            asked(request.request_id, status)

    def _request(self, subject: Json) -> ReadBack:
        now = instants.to_text(time.time_ns())
        return ReadBack(subject["action"], subject["operation_id"], self.run_id, str(uuid.uuid4()), now, self.ask)

    def _whole(self, service_receipt: Json, reply: Reply, request: ReadBack) -> Json:
        readback, undo = reply.readback or {}, reply.compensation
        whole = {name: service_receipt["subject"][name] for name in BOUND_FIELDS} | {
            "schema_version": "1.2.0",
            "service_receipt": service_receipt,
            "readback": readback,
            "compensation": {"status": "available" if undo else "none", "reference": undo},
        }
        if catalog.RECEIPT.schema.findings(whole):
            raise invalid("the readback is malformed")
        self.learn_of(readback["attestation"])
        now = time.time_ns()
        facts = receipt.examine(whole, self.trust, now)
        for finding in receipt.check(facts, self.trust, now):
            # The status is unsigned. One that contradicts the signed digests is neither a match nor a mismatch.
            if finding.check != "postcondition" or readback["status"] != "mismatched" or not facts.differs:
                raise invalid(f"in its readback, {finding.message}")
        answers = (readback["run_id"], readback["readback_request_id"], readback["requested_at"])
        if answers != (request.run_id, request.request_id, request.requested_at):
            raise invalid("the readback answers another request")
        return whole
