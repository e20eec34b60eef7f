"""A retired log key vouches only for the tree that the log had when the key was retired."""

import json
import shutil
from contextlib import closing

import pytest

from tallystick import Log, Recorder, TallystickError, Trust, Watcher, restore, verify, verify_folder
from tallystick.contract.findings import Invalid
from tallystick.crypto.checkpoint import open_checkpoint, parse_checkpoint, sign_checkpoint
from tallystick.log import keyring

from databases import copy_of
from forgetting import Clock, a_run
from serving import Collector
from support import checks, tallystick


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def fork(own_log, clock, tmp_path):
    """A copy of the home from a day before the current time, with the log key that the tests then retire."""
    clock.skip(-1)
    a_run(own_log.home, "order-1")
    own_log.close()
    with closing(Log(copy_of(own_log.home, tmp_path / "fork"))) as copy:
        clock.skip(1)
        yield copy


def remove_final_trees(trust):
    """Return `trust` as the first release exported it."""
    return Trust({"keys": [{k: v for k, v in key.items() if k != "final_trees"} for key in trust.document["keys"]]})


def append_records(log, run_count=1):
    with Recorder(log.home) as recorder:
        for _ in range(run_count):
            with recorder.run("refunds"):
                pass


@pytest.mark.parametrize("days", [0.5, -0.5], ids=["later clock", "clock set back"])
def test_longer_fork_fails_audits_bundles_and_proofs(own_log, fork, clock, tmp_path, days):
    (earlier := tmp_path / "earlier").write_text(own_log.checkpoint())
    own_log.rotate("log")
    trust = own_log.trust
    clock.skip(days)
    run, _ = a_run(fork.home, "order-2")
    bundle, proof = fork.bundle(run.id), fork.prove("order-2", tenant="shop-1", out=tmp_path / "proof").path
    (forked := tmp_path / "forked").write_text(fork.checkpoint())
    results = [
        fork.audit(trust=trust, workers=1),
        fork.audit(trust=trust, since=earlier, workers=1),
        own_log.audit(since=forked, workers=1),
        verify(bundle, trust),
        verify_folder(proof, trust),
    ]
    assert ["was retired" in str(result.findings) for result in results] == [True] * 5


def test_evidence_from_before_the_rotation_verifies(own_log, fork, tmp_path):
    run, _ = a_run(own_log.home, "order-2")
    bundle, proof = own_log.bundle(run.id), own_log.prove("order-2", tenant="shop-1", out=tmp_path / "proof").path
    (since := tmp_path / "since").write_text(own_log.checkpoint())
    for _ in range(2):
        own_log.rotate("log")
    assert verify(bundle, own_log.trust).intact
    assert verify_folder(proof, own_log.trust).intact
    current, copy = (
        own_log.audit(trust=own_log.trust, since=since, workers=1),
        fork.audit(trust=own_log.trust, workers=1),
    )
    assert (current.ok, current.notes, copy.ok) == (True, [], True)
    assert "earlier copy" in copy.notes[0].message


def test_shorter_fork_with_later_records_fails_the_audit(own_log, fork, clock):
    append_records(own_log, 5)
    own_log.rotate("log")
    clock.skip(0.001)
    append_records(fork)
    assert fork.size < own_log.size - 2
    assert "was received later" in str(fork.audit(trust=own_log.trust, workers=1).findings)


@pytest.mark.sqlite
def test_fork_under_an_earlier_checkpoint_fails_the_audit(own_log, fork, clock):
    earlier = fork.checkpoint()
    own_log.rotate("log")
    clock.skip(-0.5)
    append_records(fork)
    fork.close()
    (fork.home / "checkpoint").write_text(earlier)
    assert "has another root" in str(fork.audit(trust=own_log.trust, workers=1).findings)


def test_retired_key_signs_no_other_root_or_origin_under_any_key_id(own_log):
    old_key = own_log.secrets.signers["log"]
    own_log.rotate("log")
    entry = own_log.trust.entry(old_key.key_id)
    ((origin, size),) = [(tree["origin"], tree["size"]) for tree in entry["final_trees"]]
    alias = {name: entry[name] for name in ("alg", "public_key_b64url", "issuer", "purposes")} | {"kid": "alias"}
    for forged in ((origin, size), (origin, size + 1), (f"{origin}/epoch-2", 1), (f"{origin}/epoch-1", 1)):
        with pytest.raises(Invalid, match="was retired"):
            open_checkpoint(sign_checkpoint(*forged, bytes(32), old_key).note, Trust({"keys": [alias, entry]}))


def test_later_trust_file_does_not_change_the_final_trees(own_log):
    earlier_trust, old_key_id = own_log.trust, own_log.secrets.signers["log"].key_id
    own_log.rotate("log")
    entry = own_log.trust.entry(old_key_id)
    longer = [entry["final_trees"][0] | {"size": 1000}]
    for trust in (earlier_trust, Trust({"keys": [entry | {"final_trees": longer}]}), Trust()):
        Log.init(own_log.home, trust=trust)
        assert own_log.trust.entry(old_key_id) == entry
    current_entry = own_log.trust.entry(own_log.secrets.signers["log"].key_id)
    with pytest.raises(TallystickError, match="own log key"):
        own_log.add_trust(Trust({"keys": [current_entry | {"final_trees": longer}]}))


def test_trust_file_without_final_trees_fails_a_fork_by_its_times(own_log, fork, clock):
    own_log.rotate("log")
    trust = remove_final_trees(own_log.trust)
    assert fork.audit(trust=trust, workers=1).ok
    clock.skip(0.001)
    append_records(fork)
    assert checks(fork.audit(trust=trust, workers=1).findings) == ["checkpoint"]


def test_export_binds_a_key_that_was_retired_without_final_trees(own_log, fork, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(keyring, "add_final_trees", lambda store, secrets, document: document)
        own_log.rotate("log")
    append_records(own_log, 5)
    clock.skip(-0.5)
    append_records(fork)
    trust = Trust(json.loads(tallystick("keys", "export", "--home", own_log.home).out))
    assert "history is forked" in str(fork.audit(trust=trust, workers=1).findings)


@pytest.mark.sqlite
@pytest.mark.parametrize("is_home_lost", [False, True])
def test_evidence_of_an_earlier_epoch_verifies_after_a_rotation(own_log, tmp_path, is_home_lost):
    own_log.backup(tmp_path / "backup")
    run, _ = a_run(own_log.home, "order-1")
    bundle, old_key, last = own_log.bundle(run.id), own_log.secrets.signers["log"], own_log.checkpoint()
    own_log.close()
    if is_home_lost:
        shutil.rmtree(own_log.home)
    restore(tmp_path / "backup", own_log.home, force=True)
    with Log(own_log.home) as restored:
        restored.rotate("log")
        trust = restored.trust
    assert verify(bundle, trust).intact
    if not is_home_lost:
        last = parse_checkpoint(last)
        with pytest.raises(Invalid, match="history is forked"):
            open_checkpoint(sign_checkpoint(last.origin, last.size + 1, last.root, old_key).note, trust)


def test_watch_fails_a_retired_key_when_the_watchers_clock_is_behind(tmp_path, clock):
    collector = Collector(tmp_path)
    with closing(Log(copy_of(collector.home, tmp_path / "rotated"))) as rotated:
        rotated.rotate("log")
        trust = rotated.trust
    with collector.running():
        watcher = Watcher(collector.url, trust=trust, state=tmp_path / "state", token=collector.read)
        clock.skip(-1)
        assert "is retired" in watcher.check().finding.message
        append_records(collector.log)
        assert "history is forked" in watcher.check().finding.message
    assert not watcher.latest.exists()
