"""Checks a whole log against its checkpoints, believing nothing that is stored.

1. The database is in its format, and each index agrees with its table.
2. The leaves have no gap, and give the stored tree and the root of each checkpoint. If a retired key signed the latest
   checkpoint, they also agree with that key's retirement.
3. Every leaf belongs to a run whose records give those same leaves, and its summary and indexes (`recheck`).
4. An erasure record covers whatever is missing, and the charter and the holds allowed it (`erasure_check`).
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from tallystick import files
from tallystick.contract import instants
from tallystick.contract.findings import Damaged, Finding, Json, TallystickError
from tallystick.contract.retention import Period
from tallystick.crypto.canonical import canonical, digest
from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.encoding import to_base64
from tallystick.crypto.merkle import Frontier
from tallystick.crypto.trust import Trust
from tallystick.home import Home
from tallystick.log import homes, sharing
from tallystick.log.anchor import own_trust, read_anchor, read_checkpoint
from tallystick.log.chunk import cut
from tallystick.log.database import place_of
from tallystick.log.erasure_check import Erasures
from tallystick.log.parallel import in_order
from tallystick.log.recheck import FINDINGS_KEPT, chunk_mark, recheck
from tallystick.log.server import Server
from tallystick.log.settings import CHARTERS, EPOCHS, HOLDS, STREAMS, TRUSTS
from tallystick.log.store import Run, Store, Unreadable, leaves, snapshot
from tallystick.log.tree import STORED_FROM, Tree, node_id

_RUNS_IN_A_TASK = 400


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    """At most the first hundred."""
    size: int = 0
    runs: int = 0
    anchors: dict[str, Checkpoint] = field(default_factory=dict)
    """The checkpoints that the log was held against: "home", "since" for the auditor's own, and a "server"'s."""
    changes: list[Json] = field(default_factory=list)
    """Of the charter, the trust and the holds, and each restore."""
    erasures: Erasures = field(default_factory=Erasures)
    key_notes: list[Finding] = field(default_factory=list)
    """What the retirement of a checkpoint's key leaves unproven."""

    @property
    def notes(self) -> list[Finding]:
        return [*self.key_notes, *self.erasures.notes()]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    @property
    def unanchored(self) -> int:
        """Leaves that are newer than every checkpoint."""
        return max(0, self.size - max((anchor.size for anchor in self.anchors.values()), default=0))

    def to_json(self) -> Json:
        return {
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "size": self.size,
            "runs": self.runs,
            "anchors": {name: {"origin": each.origin, "size": each.size} for name, each in self.anchors.items()},
            "unanchored": self.unanchored,
            "changes": self.changes,
            "erasures": self.erasures.to_json(),
            "notes": [note.to_json() for note in self.notes],
        }


def audit(
    home: Home,
    since: files.PathLike | None,
    trust: Trust | None,
    minimum: Period | None,
    workers: Executor | int | None,
    progress: files.Progress | None,
) -> Audit:
    report = Audit()
    try:
        homes.keep_up(home)
    except Damaged as error:
        report.findings.append(Finding("storage", str(error), "the log"))
    if trust is None and not home.secrets_file.exists():
        raise TallystickError(f"{home.path}: has no keys of its own, so the audit needs --trust")
    keys = trust or own_trust(home)
    is_shared = isinstance(place_of(home), Server)
    # Before the snapshot, so that a writer cannot put a checkpoint ahead of it.
    if home.exists() or not is_shared:
        _add_anchor(report, "home", partial(read_anchor, home, keys))
        if is_shared and getattr(report.anchors.get("home"), "note", None) == home.borrowed_checkpoint:
            del report.anchors["home"]
    if since:
        _add_anchor(report, "since", partial(read_checkpoint, since, keys))
    try:
        with snapshot(home) as store:
            if is_shared:
                _add_anchor(report, "server", partial(_servers_checkpoint, home, store, trust))
            if altered := store.database.altered():
                report.findings += (Finding("storage", "is not as the format defines it", name) for name in altered)
            elif corruption := store.database.corruption():
                report.findings += (Finding("storage", message, "the database") for message in corruption)
            else:
                _check_contents(report, store, minimum, workers, progress)
                _check_retirement(report, store, keys)
    except Unreadable as error:
        report.findings.append(Finding("record", error.problem, error.place))
    except Damaged as error:
        report.findings.append(Finding("storage", str(error), "the log"))
    report.findings = list(dict.fromkeys(report.findings))[:FINDINGS_KEPT]
    return report


def _servers_checkpoint(home: Home, store: Store, trust: Trust | None) -> Checkpoint:
    """Under the keys of the same snapshot, since they can be rotated at any time."""
    secrets = None if trust else sharing.shared_keys(home, store.database, of_a_snapshot=True)
    keys = trust or Trust({"keys": (secrets or home.secrets).public_keys()})
    return sharing.shared_checkpoint(store.database, keys)


def _add_anchor(report: Audit, name: str, read: Callable[[], Checkpoint]) -> None:
    try:
        anchor = read()
    except Damaged as error:
        report.findings.append(Finding("checkpoint", str(error), f"the {name} checkpoint"))
        return
    if any(anchor.log != each.log for each in report.anchors.values()):
        report.findings.append(Finding("checkpoint", "is of another log", f"the {name} checkpoint"))
    report.anchors[name] = anchor


def _check_contents(
    report: Audit,
    store: Store,
    minimum: Period | None,
    workers: Executor | int | None,
    progress: files.Progress | None,
) -> None:
    report.size = store.size()
    if not any(anchor.size for anchor in report.anchors.values()) and not report.findings:
        report.findings.append(Finding("checkpoint", "covers no leaf, so it proves nothing", "the home checkpoint"))

    marks, address = 0, str(store.database.place)
    tasks = ((address, low, high, report.size, minimum) for low, high in _ranges(store))
    for _, checked in in_order(recheck, tasks, workers):
        report.findings += checked.findings[: max(0, FINDINGS_KEPT - len(report.findings))]
        report.runs += checked.runs
        marks += checked.marks
        report.erasures.merge(checked.erasures)
        if progress:
            progress(checked.leaves)
    report.findings += _check_dictionaries(store)
    # The runs were read on other connections, so the sums show that those saw exactly these leaves.
    if _check_tree(report, store) != marks and not report.findings:
        report.findings.append(Finding("record", "changed while it was being audited", "the log"))
    report.changes = sorted(_changes(store), key=lambda change: change["leaf"])
    if (since := report.anchors.get("since")) and not report.ok:
        for change in (each for each in report.changes if each.get("epoch", 0) > since.epoch):
            message = f"epoch {change['epoch']} began with a restore, and declares: {change['loss']}"
            report.findings.append(Finding("checkpoint", message, f"leaf {change['leaf']}"))
    store.settings()


def _check_retirement(report: Audit, store: Store, trust: Trust) -> None:
    """Check the log against the retirement of the key that signed its latest checkpoint, if that key has one.

    An earlier checkpoint needs no such check, because the latest covers the same leaves.
    """

    def get_rank(name: str) -> tuple[int, int, bool]:
        anchor = report.anchors[name]
        return anchor.epoch, anchor.size, _is_unlimited(trust, anchor.key_id)

    name = max(report.anchors, key=get_rank, default=None)
    if name is None or _is_unlimited(trust, (anchor := report.anchors[name]).key_id):
        return
    location, not_after = f"the {name} checkpoint", trust.keys[anchor.key_id].not_after
    final_tree = next((tree for tree in trust.get_final_trees(anchor.key_id) if tree["origin"] == anchor.origin), None)
    if final_tree and (size := int(final_tree["size"])) <= report.size:
        if to_base64(Tree(store.database, size).frontier().root) != final_tree["root"]:
            message = f"is signed by a key that was retired at tree size {size}, where the log has another root"
            report.findings.append(Finding("checkpoint", message, location))
        return
    if not_after is None:
        return
    retired_at = instants.to_text(not_after)
    query = "SELECT min(leaf) FROM chunks WHERE received_ms > ?"
    if (index := store.database.row(query, not_after // instants.MILLISECOND)[0]) is not None:
        message = f"is signed by a key that was retired at {retired_at}, and leaf {index} was received later"
        report.findings.append(Finding("checkpoint", message, location))
    elif final_tree or not_after <= time.time_ns():
        message = (
            f"is signed by a key that was retired at {retired_at}; this is an earlier copy of the log or a backdated "
            "fork, and only an audit of the current log with this checkpoint as --since shows which"
        )
        report.key_notes.append(Finding("checkpoint", message, location))


def _is_unlimited(trust: Trust, key_id: str) -> bool:
    """A key that `trust` lacks is the server's next, from a rotation during the audit."""
    return key_id not in trust.keys or (trust.keys[key_id].not_after is None and not trust.get_final_trees(key_id))


def _ranges(store: Store) -> Iterator[tuple[int, int]]:
    """Closed ranges that cover every possible run number, so that no stray row is outside them all."""
    low = -(2**63)
    for (number,) in islice(
        store.database.stream("SELECT id FROM runs ORDER BY id"), _RUNS_IN_A_TASK, None, _RUNS_IN_A_TASK
    ):
        yield low, number - 1
        low = number
    yield low, 2**63 - 1


def _check_tree(report: Audit, store: Store) -> int:
    """Rebuilds the tree from the leaves, and returns the sum of the chunks' marks."""
    head, marks, intact = Frontier(), 0, True
    roots = {0: head.root}
    stops = sorted({anchor.size for anchor in report.anchors.values()})
    stored = store.database.stream("SELECT id, hash FROM nodes ORDER BY id")
    for leaf, hashes in store.database.stream("SELECT leaf, hashes FROM chunks ORDER BY leaf"):
        if leaf != head.size:
            problem = "missing from the log" if leaf > head.size else "claimed twice"
            report.findings.append(Finding("gap", problem, leaves(min(leaf, head.size), max(leaf, head.size))))
            return marks
        marks += chunk_mark(leaf, hashes)
        pending, nodes = cut(hashes, 32), []
        for stop in stops:
            if head.size < stop <= head.size + len(pending):
                now, pending = pending[: stop - head.size], pending[stop - head.size :]
                nodes += head.extend(now, STORED_FROM)
                roots[stop] = head.root
        for level, index, node in nodes + head.extend(pending, STORED_FROM):
            if intact and next(stored, None) != (node_id(level, index), node):
                intact = False  # Every node above would differ too, and say less about where.
                message = "do not give the tree's node over them: they or it were changed or reordered"
                report.findings.append(Finding("tree", message, leaves(index << level, index + 1 << level)))
    if intact and next(stored, None):
        report.findings.append(
            Finding("tree", "has nodes over leaves that are not there", f"after leaf {head.size - 1}")
        )

    for name, anchor in report.anchors.items():
        if anchor.size > head.size:
            message = f"under the {name} checkpoint, but gone: the log was cut, emptied or rolled back"
            report.findings.append(Finding("checkpoint", message, leaves(head.size, anchor.size)))
        elif roots[anchor.size] != anchor.root:
            message = f"do not give the root of the {name} checkpoint: the history was changed"
            report.findings.append(Finding("checkpoint", message, leaves(0, anchor.size)))
    return marks


def _check_dictionaries(store: Store) -> Iterator[Finding]:
    for (number,) in store.database.rows("SELECT id FROM dictionaries"):
        try:
            store.dictionaries.text(number)
        except Unreadable as error:
            yield Finding("record", error.problem, error.place)


def _changes(store: Store) -> Iterator[Json]:
    for stream in (CHARTERS, TRUSTS):
        for leaf, entry in store.entries(Run.stream(stream)):
            record = {} if entry.is_gone else entry.record()
            yield {
                "leaf": leaf,
                "received_at": instants.to_text(entry.received_ms * instants.MILLISECOND),
                "changed": STREAMS[stream],
                "revision": record.get("revision"),
                "digest": digest(canonical(record.get("document"))),
                "document": record.get("document"),
            }
    for stream in (HOLDS, EPOCHS):
        for leaf, entry in store.entries(Run.stream(stream)):
            record = {} if entry.is_gone else entry.record()
            told = {name: value for name, value in record.items() if name != "pseudonyms"}
            told |= {"runs": len(told["runs"])} if "runs" in told else {}
            received_at = instants.to_text(entry.received_ms * instants.MILLISECOND)
            yield {"leaf": leaf, "received_at": received_at, "changed": STREAMS[stream]} | told
