"""A verifier written from docs/formats.md, which imports nothing of Tallystick: python second_verifier.py DIR TRUST

It checks every signature, hash and opening of a proof, and prints the effects and the operator overrides. It does not
judge conduct, derive the Weaver part, or apply a key's period of validity.
"""

import json
import struct
import sys
from base64 import b64decode, urlsafe_b64decode
from hashlib import sha256
from pathlib import Path
from uuid import UUID

from nacl.signing import VerifyKey
from rfc8785 import dumps as canonical

RETENTION = ["standard", "write_audit", "security_incident", "legal_hold"]
READ = ["run_id", "readback_request_id", "requested_at", "source", "verified_at"]
READ += ["expected_postcondition_digest", "observed_postcondition_digest"]
TERMS = ["approval_id", "operation_id", "action", "tenant_hash", "resource_hash", "proposal_digest"]


def require(holds, what):
    if not holds:
        raise ValueError(what)


def digest(data):
    return "sha256:" + sha256(data).hexdigest()


def without(document, name):
    return {key: value for key, value in document.items() if key != name}


def unpadded(text):
    return urlsafe_b64decode(text + "==")


def public_keys(trust, purpose, **named):
    for key in trust["keys"]:
        if purpose in key.get("purposes", ["bundle"]) and not key.get("revoked") and named.items() <= key.items():
            yield VerifyKey(unpadded(key["public_key_b64url"]))


def check_signature(document, trust):
    (key,) = public_keys(trust, "bundle", kid=document["signature"]["kid"])
    key.verify(canonical(without(document, "signature")), unpadded(document["signature"]["sig"]))


def check_attestation(block, subject, trust, purpose):
    (key,) = public_keys(trust, purpose, kid=block["key_id"], issuer=block["issuer"])
    require(block["subject_digest"] == digest(canonical(subject)), "subject digest")
    key.verify(canonical(subject), unpadded(block["signature"]))


def open_checkpoint(note, trust):
    text, signatures = note.split("\n\n")
    origin, size, root = text.split("\n")[:3]
    for key in public_keys(trust, "log", issuer=origin):
        for _, name, encoded in map(str.split, signatures.splitlines()):
            signature = b64decode(encoded)
            if name == origin and signature[:4] == sha256(origin.encode() + b"\n\x01" + bytes(key)).digest()[:4]:
                key.verify(text.encode() + b"\n", signature[4:])
                return int(size), b64decode(root)
    raise ValueError("checkpoint")


def commitment(part):
    if "commitment" in part:
        return b64decode(part["commitment"])
    return sha256(b64decode(part["salt"]) + canonical(part["fields"])).digest()


def root_from(logged, size):
    leaf = struct.pack(">BQB", 1, logged["received_ms"], RETENTION.index(logged["retention_class"]))
    leaf += UUID(logged["run_id"]).bytes + b64decode(logged["fingerprint"])
    leaf += commitment(logged["body"]) + commitment(logged["confidential"]) + logged["type"].encode()

    def subtree(index, size, path):
        if size == 1:
            require(index == 0 and not path, "inclusion")
            return sha256(b"\x00" + leaf).digest()
        left, sibling = 1 << (size - 1).bit_length() - 1, b64decode(path[-1])
        if index < left:
            return sha256(b"\x01" + subtree(index, left, path[:-1]) + sibling).digest()
        return sha256(b"\x01" + sibling + subtree(index - left, size - left, path[:-1])).digest()

    return subtree(logged["index"], size, logged["proof"])


def pseudonym(opening):
    if "salt" not in opening:
        return digest(canonical(opening["value"]))
    salt = b64decode(opening["salt"])
    require(len(salt) == 32, "salt")
    return digest(salt + canonical({key: opening[key] for key in ("kind", "tenant", "value") if key in opening}))


def effects(folder, trust):
    manifest = json.loads((folder / "proof.json").read_bytes())
    check_signature(manifest, trust)
    size, root = open_checkpoint(manifest["checkpoint"], trust)
    documents = {}
    for listed in manifest["bundles"]:
        bundle = json.loads((folder / f"proof-run-{listed['run_id']}.json").read_bytes())
        require(digest(canonical(bundle)) == listed["digest"], "bundle digest")
        check_signature(bundle, trust)
        for logged in bundle["metadata"]["tallystick"]["records"]:
            require(root_from(logged, size) == root, "inclusion")
            documents.setdefault(logged["type"], {})[logged["index"]] = logged["confidential"].get("fields")
    opened = {each["pseudonym"]: each["value"] for each in manifest["openings"]}
    require(all(pseudonym(each) == each["pseudonym"] for each in manifest["openings"]), "opening")

    for listed in manifest["effects"]:
        receipts = documents["effect_receipt"].values()
        receipt = next(
            each for each in receipts if each["service_receipt"]["subject_digest"] == listed["subject_digest"]
        )
        subject, readback = receipt["service_receipt"]["subject"], receipt["readback"]
        require({key: subject[key] for key in ("tenant_hash", "resource_hash")} in manifest["names"], "resource")
        check_attestation(receipt["service_receipt"], subject, trust, "commit")
        read = {key: readback[key] for key in READ} | {"source_revision": readback["revision"]}
        read |= {key: subject[key] for key in ("effect_id", "operation_id", "resource_hash")}
        check_attestation(readback["attestation"], read, trust, "readback")
        approvers = []
        for approval in documents.get("approval", {}).values():
            is_a_persons_yes = approval["decision"] == "approved" and not approval["automatic"]
            if is_a_persons_yes and all(approval[key] == subject[key] for key in TERMS):
                check_attestation(approval["attestation"], without(approval, "attestation"), trust, "approve")
                approvers.append(opened.get(approval["approver_hash"]))
        yield {
            "resource": opened.get(subject["resource_hash"]),
            "proposal": opened.get(subject["proposal_digest"]),
            "approvers": approvers,
            "confirmed": readback["observed_postcondition_digest"] == subject["expected_postcondition_digest"],
        }

    for override in documents.get("operator_override", {}).values():
        if {key: override[key] for key in ("tenant_hash", "resource_hash")} in manifest["names"]:
            check_attestation(override["attestation"], without(override, "attestation"), trust, "commit")
            yield {
                "resource": opened.get(override["resource_hash"]),
                "operator": opened.get(override["operator_hash"]),
                **{key: override[key] for key in ("resolution", "reason_code", "occurred_at")},
            }


if __name__ == "__main__":
    print(json.dumps(list(effects(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes())))))
