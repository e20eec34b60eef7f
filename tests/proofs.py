"""A deployment whose service and approvers have keys of their own, and the ways in which tests alter its proofs."""

import json
from functools import partial

from tallystick import Action, Agent, Approver, Charter, EffectService, Log, Recorder, Trust, verify_folder
from tallystick.crypto.canonical import canonical, digest
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import key_entry
from tallystick.evidence.bundle import sign_bundle

from payments import Payments, attempt

WHO = {"tenant": "shop-1", "caller": "clerk-7", "subject": "customer-5"}
ANSWER = "order-123: refund of 1999, approved by lead-2, committed once, confirmed by payments"


class Deployment:
    def __init__(self, folder, **action_options):
        self.folder, self.state, self.trust = folder, folder / "state", folder / "trust.json"
        self.log = Log.init(folder / "home", charter=Charter({"workflows": {"refunds": {"verifiers": ["payments"]}}}))
        key, agent, self.payments = PrivateKey(), Agent("agent", "t" * 16), Payments()
        finance = Trust({"keys": [key_entry(key, "finance", ["approve"])]})
        served = self.payments.action(
            policy=lambda request: request.proposal["cents"] <= 5000, approval=True, **action_options
        )
        self.service_key = PrivateKey()
        parties = {"signer": self.service_key, "issuer": "payments", "agents": [agent], "approvers": finance}
        service = EffectService([served], state=self.state, home=self.log.home, **parties)
        for trust in (finance, Trust(service.trust)):
            self.log.add_trust(trust)
        self.trust.write_text(json.dumps(self.log.trust.document))
        self.action = Action("refund", url="http://127.0.0.1", port=partial(service.office.handle, agent))
        self.service = service
        self.approver, self.recorder = Approver(key, "finance", home=self.log.home), Recorder(self.log.home)
        self._made = 0

    def refund(self, resource="order-123", cents=1999, *, by="lead-2", who=WHO, **given):
        given = {"approval": partial(self.approver.approve, by=by), "proposal": {"cents": cents}} | given
        return attempt(self.recorder, self.action, who=who, resource=resource, **given)[0]

    def prove(self, resource="order-123", **given):
        self._made += 1
        usual = {"tenant": "shop-1", "disclose": True, "openings": [self.state]}
        return self.log.prove(resource, out=self.folder / f"proof-{self._made}", **usual | given).path

    def verify(self, folder):
        return verify_folder(folder, self.trust)

    def sign_again(self, folder, edit):
        """As an operator who holds the bundle key could: edits the manifest, and lists the bundles as they now are."""
        manifest, key = read(folder / "proof.json"), self.log.secrets.signers["bundle"]
        manifest["bundles"] = []
        for file in bundles_in(folder):
            file.write_text(json.dumps(bundle := sign_bundle(read(file), key)))
            manifest["bundles"].append({"run_id": file.stem[-36:], "digest": digest(canonical(bundle))})
        edit(manifest)
        (folder / "proof.json").write_text(json.dumps(sign_bundle(manifest, key)))

    def close(self):
        self.recorder.close()
        self.log.close()


def read(file):
    return json.loads(file.read_bytes())


def bundles_in(folder):
    return sorted(folder.glob("proof-run-*.json"))


def bundle_of(folder, run):
    return folder / f"proof-run-{run.id}.json"


def text_of(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).decode("latin-1")


def runs_of(verdict):
    return [attempt.verdict.run_id for attempt in verdict.account.attempts]
