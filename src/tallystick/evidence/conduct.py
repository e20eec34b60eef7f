"""How the runs of intact bundles behaved: the log's own judgement, from their records and the reader's keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tallystick.contract.findings import Finding
from tallystick.contract.text import plural
from tallystick.crypto.trust import Trust
from tallystick.evidence.bundle import Opened
from tallystick.evidence.effects import Effects
from tallystick.evidence.erasure import in_words
from tallystick.evidence.run import RunVerdict, judge
from tallystick.evidence.summary import Summary
from tallystick.evidence.withheld import NOT_CHECKED, Proven, at_their_best


class Conduct:
    """Bundles that are judged together are under one checkpoint, so a leaf's index names one record."""

    def __init__(self, bundles: Sequence[Opened], trust: Trust, now: int, *, is_one_bundle: bool = False) -> None:
        self._is_one_bundle = is_one_bundle
        self._bundles = {opened.run_id: opened for opened in bundles}
        shown = sorted((each for opened in bundles for each in opened.records), key=lambda e: (e.leaf, e.is_whole))
        self.records: list[Proven] = list({each.leaf: each for each in shown}.values())
        hidden = {leaf for opened in bundles for leaf in opened.hidden}
        self.withheld = len(hidden | {each.leaf for each in self.records if not each.is_whole})
        self.is_judged = not hidden
        """A record that is hidden whole could be any receipt, denial or rejection, so then nothing is concluded."""

        summaries: defaultdict[str, Summary] = defaultdict(Summary)
        if self.is_judged:
            for each, record in zip(self.records, at_their_best(self.records), strict=True):
                summaries[each.run_id].add(each.type, record, trust, each.received)
        self.effects = Effects(summaries, trust, now)
        self.runs: dict[str, RunVerdict] = {
            run_id: judge(run_id, summaries[run_id], self.effects, opened.charter, trust, now)
            for run_id, opened in self._bundles.items()
            if self.is_judged
        }

    def findings(self, run_id: str) -> Iterator[Finding]:
        opened, found = self._bundles[run_id], self.runs[run_id].findings if self.is_judged else []
        yield from found
        # A lawful erasure fails nothing by itself. But a proof is asked what happened, and can no longer tell.
        if unseen := set(opened.hidden) - (opened.erased if self._is_one_bundle else set()):
            message = f"nothing is shown of {plural(len(unseen), 'record')}, so it cannot be judged"
            yield Finding("withheld", message, "run")
        for check in sorted(set(opened.admitted) - {finding.check for finding in found}):
            yield Finding(check, "the bundle's signer says that what is not shown fails this check", "run")

    def admits(self, run_id: str, check: str) -> bool:
        return run_id in self._bundles and check in self._bundles[run_id].admitted

    def notes(self, run_id: str) -> Iterator[Finding]:
        if self.is_judged:
            yield from self.runs[run_id].notes
        for erasure in self._bundles[run_id].erasures:
            yield Finding(
                "erased", in_words(erasure), "run" if erasure["run_id"] == run_id else f"run {erasure['run_id']}"
            )

    def reservations(self) -> Iterator[Finding]:
        """What must be said of any verdict that is reached without all the fields."""
        if self.withheld and self.is_judged:
            message = f"the confidential part of {plural(self.withheld, 'event')} is not shown. Not checked: "
            yield Finding("withheld", message + NOT_CHECKED, "the records")
