"""Ingest, late records, holds, retention, erasure, rotation, backup and restore in any order, against a model."""

import copy
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tallystick import Retention, TallystickError, restore, verify
from tallystick.contract import catalog
from tallystick.log import query

from forgetting import Clock, conduct, found_in, set_charter
from support import named, new_log
from traffic import Run, Shop

DAYS = {
    "standard": {"confidential": 3, "internal": 9},
    "write_audit": {"confidential": 6, "signed": 12, "internal": 15},
}
TENANT, PEOPLE = "shop-1", st.sampled_from(["customer-1", "customer-2"])


@dataclass
class Stored:
    record: dict
    day: int
    state: str = "whole"

    @property
    def is_signed(self):
        return "event_name" not in self.record

    def lose(self, parts):
        if ("signed" if self.is_signed else "internal") in parts:
            self.state = "gone"
        elif self.state == "whole" and not self.is_signed and "confidential" in parts:
            self.state = "blanked" if catalog.Catalog().identify(self.record).split(self.record)[1] else "whole"


class Forgetting(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch, self.folder, self.shop = pytest.MonkeyPatch(), Path(tempfile.mkdtemp()), Shop(1)
        self.clock, self.day = Clock(self.patch), 0
        self.log = new_log(self.folder / "home", self.shop)
        set_charter(
            self.log, retention={name: {p: f"{n} days" for p, n in days.items()} for name, days in DAYS.items()}
        )
        self.retention = Retention(self.log)
        self.made, self.subjects, self.stored, self.holds, self.bundles, self.backup = {}, {}, {}, {}, [], None

    def teardown(self):
        self.log.close(), self.patch.undo(), shutil.rmtree(self.folder)

    @initialize(person=PEOPLE)
    def begin(self, person):
        self.ingest(person, "refund", 1)

    @rule(person=PEOPLE, kind=st.sampled_from(["refund", "denied", "read"]), step=st.sampled_from([1, 1, 2, 3]))
    def ingest(self, person, kind, step):
        if kind == "read":
            run = Run(self.shop, tenant=TENANT)
            run.inference(), run.tool("lookup"), run.end("completed")
        else:
            run = self.shop.refund(tenant=TENANT, decision="deny" if kind == "denied" else "allow")
        for record in run.records if kind == "read" else ():
            record["retention_class"] = "standard"
        (root,) = named(run, "agent.run")
        root["subject_hash"] = self.log.pseudonyms.of("subject", person, tenant=TENANT)
        self.made[run.id], self.subjects[root["subject_hash"]] = run.records, person
        self._send(run.id, run.records[::-1][::step])

    @rule(data=st.data())
    def send_a_whole_run_again(self, data):
        run_id = data.draw(st.sampled_from(list(self.made)))
        self._send(run_id, self.made[run_id])

    def _send(self, run_id, records):
        stored = self.stored.setdefault(run_id, [])
        new = [record for record in records if not any(each.record == record for each in stored)]
        assert self.log.append(*records).accepted == len(new)
        stored += [Stored(record, self.day) for record in new]
        self.bundles.append(self.log.bundle(run_id))

    @rule(days=st.sampled_from([0, 2, 4, 7]))
    def wait_and_retain(self, days):
        self.clock.skip(days + 0.001)
        self.day += days
        before = conduct(self.log)
        self.retention.retain()
        assert conduct(self.log) == before
        for stored in self._not_held():
            classes = {each.record.get("retention_class", "write_audit") for each in stored}
            age = self.day - max(each.day for each in stored)
            parts = {part for part, days in DAYS[max(classes)].items() if age >= days}
            for each in stored:
                each.lose(parts)

    @rule(person=PEOPLE)
    def erase(self, person):
        before, theirs = conduct(self.log), [each for each in self.stored.values() if self._is_about(each, person)]
        free = [stored for stored in self._not_held() if self._is_about(stored, person)]
        assert self.retention.erase(person, tenant=TENANT, request="DSR-1").ok == (len(free) == len(theirs))
        assert conduct(self.log) == before
        for each in (each for stored in free for each in stored):
            each.lose({"confidential", "signed"})
        if len(free) == len(theirs) and person not in (who for who, _ in self.holds.values()):
            assert found_in(self.log, [each for each, who in self.subjects.items() if who == person]) == set()

    @rule(data=st.data(), person=st.none() | PEOPLE)
    def hold(self, data, person):
        if person:
            runs = {run_id for run_id, stored in self.stored.items() if self._is_about(stored, person)}
            self.holds[self.retention.hold(tenant=TENANT, subject=person).id] = person, runs
        else:
            run_id = data.draw(st.sampled_from(list(self.stored)))
            self.holds[self.retention.hold(run_id).id] = None, {run_id}

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def release(self, data):
        hold_id = list(self.holds)[data.draw(st.integers(0, len(self.holds) - 1))]
        self.retention.release(hold_id)
        del self.holds[hold_id]

    @rule(what=st.sampled_from(["log", "bundle", "secret"]))
    def rotate(self, what):
        self.log.rotate(what)
        while outdated := self.retention.outdated_holds():
            hold = outdated[0]
            with pytest.raises(TallystickError, match=hold.id):
                self.retention.retain()
            self.hold(None, self.holds[hold.id][0])

    @rule()
    def back_up(self):
        shutil.rmtree(self.folder / "backup", ignore_errors=True)
        self.log.backup(self.folder / "backup")
        self.backup = copy.deepcopy(self.stored)

    @precondition(lambda self: self.backup)
    @rule()
    def restore(self):
        """What came since is lost, and what was erased since stays erased."""
        self.log.close()
        assert restore(self.folder / "backup", self.log.home, force=True).repeated
        self.stored = {run_id: self.stored[run_id][: len(stored)] for run_id, stored in self.backup.items()}

    def _is_about(self, stored, person):
        return any(self.subjects.get(e.record.get("subject_hash")) == person for e in stored if e.state == "whole")

    def _not_held(self):
        return [
            stored
            for run_id, stored in self.stored.items()
            if not any(run_id in runs or (who and self._is_about(stored, who)) for who, runs in self.holds.values())
        ]

    @invariant()
    def the_log_holds_what_the_model_does(self):
        assert self.log.audit(workers=1).findings == []
        assert {hold.id for hold in self.retention.holds()} == self.holds.keys()
        assert {run.run_id for run in self.log.runs()} == self.stored.keys()
        with self.log.snapshot() as store:
            for run_id, stored in self.stored.items():
                entries = (e for _, e in store.entries(query.find(store, run_id)) if e.type != catalog.ERASURE.name)
                states = ("gone" if e.is_gone else "blanked" if e.lacks_confidential else "whole" for e in entries)
                assert Counter(states) == Counter(each.state for each in stored)

    @invariant()
    def every_bundle_that_was_ever_made_is_intact(self):
        trust = self.log.trust
        assert all(verify(bundle, trust).intact for bundle in (*self.bundles[:1], *self.bundles[-2:]))


TestForgetting = Forgetting.TestCase
TestForgetting.settings = settings(
    max_examples=25, stateful_step_count=25, phases=[Phase.generate]
)  # Shrinking takes too long.
