"""What a release stored must open in every later one. A folder under formats/ is never changed, only joined by another.

The keys in these homes were made for this test, and protect nothing.
"""

import shutil
from pathlib import Path

import pytest

from tallystick import Log, Recorder, TallystickError, verify, verify_file, verify_folder

from payments import ORDER, WHO, attempt
from support import fractions

FORMATS = sorted((Path(__file__).parent / "formats").glob("[0-9]*"))

pytestmark = pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)


def test_its_bundles_verify(stored):
    assert [verdict.ok for _, verdict in verify_file(stored / "bundles.jsonl", stored / "trust.json")] == [True, True]


def test_its_log_is_whole_and_its_claims_still_stop_a_second_payment(stored, tmp_path, payments):
    with Log(shutil.copytree(stored / "home", tmp_path / "home")) as log:
        assert log.audit(since=stored / "home/checkpoint", trust=stored / "trust.json").findings == []
        measured = fractions(log.sli())
        assert (measured["accepted_outcome_rate"], measured["unauthorized_effect_rate"]) == ((4, 4), (1, 3))
        for run in list(log.runs()):
            assert verify(log.bundle(run.run_id), log.trust).intact
            if not (trace := log.show(run.run_id)).erasures:
                assert log.append(*(event for _, event in trace.events)).accepted == 0

        with Recorder(log.home) as recorder:
            _, done = attempt(recorder, payments.action(observe=lambda request: request.proposal))
        assert (done.repeated, done.result, payments.paid) == (True, {"refund": 1}, [])
        assert log.audit()


def test_read_only_copy_of_format_4_or_later_is_audited_without_a_migration(stored, tmp_path, monkeypatch):
    home = shutil.copytree(stored / "home", tmp_path / "home")
    monkeypatch.setattr("os.access", lambda *_: False)  # Root may write to any directory.
    if int(stored.name) >= 4:
        assert Log(home).audit(trust=stored / "trust.json", workers=1).findings == []
    else:
        with pytest.raises(TallystickError, match="readonly"):
            Log(home).sli()
    assert (home / "log.db").read_bytes() == (stored / "home/log.db").read_bytes()


def test_its_resources_can_be_proven(stored, tmp_path):
    with Log(shutil.copytree(stored / "home", tmp_path / "home")) as log:
        log.prove(ORDER["resource"], tenant=WHO["tenant"], out=tmp_path / "proof", disclose=True)
    verdict = verify_folder(tmp_path / "proof", stored / "trust.json")
    assert verdict.ok
    assert verdict.account.summary[0].startswith("order-1: refund of 1999, ")


def test_its_proofs_verify(stored):
    proofs = list(stored.glob("proof"))
    assert [verify_folder(each, stored / "trust.json").ok for each in proofs] == [True] * (int(stored.name) >= 4)
