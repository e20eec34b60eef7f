"""What may be erased. `retain` and `erase` ask before they act, and `audit` asks again of what they did.

A run is kept as one: its class is the highest of its records', and its age that of the last to reach the log.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

from tallystick.contract import catalog, instants, limits
from tallystick.contract.erasures import Reason
from tallystick.contract.findings import Finding, Json
from tallystick.contract.retention import Part, Period, Policy
from tallystick.contract.vocabulary import RetentionClass, is_completed
from tallystick.crypto.leaf import RETENTION_CLASSES, Entry
from tallystick.evidence.erasure import Leaves
from tallystick.evidence.spans import stop_reason_of
from tallystick.evidence.summary import Summary
from tallystick.evidence.topology import Role

_OWN = (catalog.ERASURE.name, catalog.INCIDENT.name)
_EVENTFUL = {Role.WRITE, Role.FAILED_TOOL, Role.DENIED_TOOL, Role.DENY, Role.EFFECT, Role.READBACK, Role.HUMAN}
_ROLLBACK = re.compile("roll(ed|ing)?_?back|compensat|revert|denied|fail")

MIN_CLOCK_GAP = 25 * instants.HOUR
"""A gap up to this length always counts as elapsed time, so that a daily `retain` needs no confirmation."""
MAX_CLOCK_GAP = 8 * 24 * instants.HOUR
"""A longer gap never counts as elapsed time, and suspends the ageing of earlier records for this long."""


class ClockGap(NamedTuple):
    """An interval in which the log was not in use: either it was idle, or the clock jumped."""

    start: int
    end: int

    def describe(self) -> str:
        return (
            f"the clock advanced from {instants.to_words(self.start)} to {instants.to_words(self.end)} while the log "
            "was not in use; correct the clock, or confirm it with `tallystick retain --confirm-date YYYY-MM-DD`"
        )


class Age(NamedTuple):
    retention: RetentionClass
    since: int
    clock_gaps: tuple[ClockGap, ...] = ()
    """Empty when an erasure that was already made is judged or repeated."""

    def has_reached(self, period: Period, now: int) -> bool:
        return period.has_passed(self.since, now) and not self.find_deferring_gap(period, now)

    def find_deferring_gap(self, period: Period, now: int) -> ClockGap | None:
        """Return the longest uncounted gap, if `period` has passed by the clock and not by the time that counts."""
        if not self.clock_gaps or not period.has_passed(self.since, now):
            return None
        tolerance = min(max((period.after(self.since) - self.since) // 2, MIN_CLOCK_GAP), MAX_CLOCK_GAP)
        lengths = {gap: gap.end - max(gap.start, self.since) for gap in self.clock_gaps}
        uncounted = {gap: length for gap, length in lengths.items() if length > tolerance}
        # An erasure that is due anyway waits too, so that its record does not get a wrong date.
        is_suspended = any(length > MAX_CLOCK_GAP > now - gap.end for gap, length in uncounted.items())
        if is_suspended or not period.has_passed(self.since, now - sum(uncounted.values())):
            return max(uncounted, key=uncounted.__getitem__)
        return None

    @classmethod
    def of(cls, leaves: Leaves) -> "Age":
        entries = [entry for _, entry in leaves if entry.type != catalog.ERASURE.name]
        newest = max(entry.received_ms for entry in entries) * instants.MILLISECOND
        return cls(RETENTION_CLASSES[max(entry.retention for entry in entries)], newest)


@dataclass(frozen=True)
class Hold:
    id: str
    kind: str
    """`run`, `tenant` or `subject`."""
    reference: str | None
    placed_at: str
    runs: frozenset[str]
    """Those that it covered when it was placed, so that an audit can tell once their pseudonyms have gone."""
    pseudonyms: tuple[str, ...]
    secrets: int
    """How many versions of the secret there were to make those with."""
    placed: int
    released: int | None = None
    """These two are indexes of leaves."""

    def covers(self, run_id: str, leaves: Leaves) -> bool:
        return run_id in self.runs or any(naming(leaves, self.pseudonyms))

    def stood_at(self, leaf: int) -> bool:
        return self.placed < leaf and (self.released is None or leaf < self.released)


def outdated(standing: list[Hold], secrets: int) -> list[Hold]:
    """Holds on a person that cannot know their runs under the newest secret, and were not placed again.

    A hold keeps pseudonyms and no id, so it cannot work out the new ones. A tenant's pseudonym never changes.
    """
    on_people = [hold for hold in standing if hold.kind == "subject"]
    current = [set(hold.pseudonyms) for hold in on_people if hold.secrets >= secrets]
    return [hold for hold in on_people if not any(each.issuperset(hold.pseudonyms) for each in current)]


def naming(leaves: Iterable[tuple[int, Entry]], pseudonyms: Iterable[str]) -> Iterator[Entry]:
    texts = [pseudonym.encode() for pseudonym in pseudonyms]
    return (entry for _, entry in leaves if any(text in entry.confidential for text in texts)) if texts else iter(())


class Order(Struct, frozen=True, omit_defaults=True):
    """To erase something of one run. It names no leaf, so that it can be repeated on a log that was restored."""

    run_id: str
    reason: Reason
    parts: frozenset[Part]
    until_ms: int
    """Records that reached the log later are left."""
    request: str | None = None
    only: frozenset[bytes] | None = None
    """The fingerprints of the records, if it is not for all."""

    def cut(self, leaves: Leaves) -> "Cut":
        cut = Cut([], [])
        for leaf, entry in leaves:
            is_meant = entry.received_ms <= self.until_ms and (self.only is None or entry.fingerprint in self.only)
            if entry.is_gone or not (is_meant or _is_a_repeated_sampling(entry)):
                continue
            if entry.type not in _OWN and entry.type != catalog.FOREIGN_BUNDLE and _as_a_whole(entry) in self.parts:
                cut.whole.append(leaf)
            elif not entry.is_signed and entry.has_confidential and _its_confidential_part(entry) & self.parts:
                # A sampled run's summary is the one thing that sampling must not take.
                cut.confidential.extend([leaf] * (self.reason != "sampling"))
        return cut


class Cut(NamedTuple):
    confidential: list[int]
    whole: list[int]

    @property
    def size(self) -> int:
        return len(self.confidential) + len(self.whole)


def _is_a_repeated_sampling(entry: Entry) -> bool:
    """It stands in for a record that a later order may have been meant for, under another time and fingerprint."""
    return entry.type == catalog.ERASURE.name and entry.has_confidential and "repeated" in entry.record()


def _as_a_whole(entry: Entry) -> Part:
    return "signed" if entry.is_signed else "internal"


def _its_confidential_part(entry: Entry) -> set[Part]:
    """Any of which takes it. A foreign bundle's is the document itself."""
    return {"signed"} if entry.type == catalog.FOREIGN_BUNDLE else {"confidential", "internal"}


def expired(policy: Policy, age: Age, now: int) -> frozenset[Part]:
    periods = policy.periods.items()
    return frozenset(part for (name, part), each in periods if name == age.retention and age.has_reached(each, now))


def kept_from_a_request(policy: Policy, age: Age, now: int) -> str | None:
    """Why a person's request cannot erase this run yet, apart from a hold."""
    if (minimum := policy.minimums.get(age.retention)) and not minimum.has_passed(age.since, now):
        until = instants.to_text(minimum.after(age.since))[:10]
        return f"the minimum of {minimum.text} for {age.retention}, until {until}"
    if minimum and (gap := age.find_deferring_gap(minimum, now)):
        return f"the minimum of {minimum.text} for {age.retention}, because {gap.describe()}"
    if age.retention == "legal_hold" and not minimum:
        return "its class, legal_hold"
    return None


def is_in_the_sample(run_id: str, keep: float) -> bool:
    """From the id alone, so that nobody chooses, and a run in a smaller sample is in every larger one."""
    return int.from_bytes(sha256(run_id.encode()).digest()[:6]) < keep * 2**48


def may_sample(policy: Policy, run_id: str, age: Age, summary: Callable[[], Summary], now: int) -> bool:
    if not (sampling := policy.sampling) or age.retention != "standard" or is_in_the_sample(run_id, sampling.keep):
        return False
    return age.has_reached(sampling.after, now) and _is_routine(summary(), sampling.read_only_tools)


def _is_routine(summary: Summary, read_only_tools: Collection[str]) -> bool:
    """It succeeded, it is known to have changed nothing, and its root has come."""
    roles, spans = {link[0] for link in summary.links}, summary.spans
    if roles & _EVENTFUL or summary.claims or summary.receipts or summary.statements or summary.unknown_operations:
        return False
    if any(map(_ROLLBACK.search, summary.states)) or not all(each.accepted for each in summary.verifications):
        return False
    # A span does not say whether its tool wrote.
    if any(each.status != "ok" or (each.kind == "tool" and each.name not in read_only_tools) for each in spans):
        return False
    if summary.links:
        return Role.ROOT in roles and all(ending.stop_reason == "completed" for ending in summary.endings)
    return any(not each.parent for each in spans) and is_completed(stop_reason_of(summary.spans_by_id()) or "")


def allows(
    policy: Policy, run_id: str, reason: Reason, cut: Cut, leaves: Leaves, summary: Callable[[], Summary], now: int
) -> bool:
    age = Age.of(leaves)
    if reason == "sampling":
        return may_sample(policy, run_id, age, summary, now)
    if reason == "request":
        return not kept_from_a_request(policy, age, now)
    parts, entries = expired(policy, age, now), dict(leaves)
    return all(_as_a_whole(entries[each]) in parts for each in cut.whole) and all(
        _its_confidential_part(entries[each]) & parts for each in cut.confidential
    )


@dataclass(frozen=True)
class Grounds:
    """What an audit holds erasures against."""

    policy_at: Callable[[int], Policy]
    """The one in force at a leaf."""
    today: Policy
    holds: list[Hold]
    minimum: Period | None
    """The auditor's own."""
    now: int


class Judged(NamedTuple):
    record: Json
    objections: list[str]
    is_within_todays_charter: bool
    is_dated_in_the_future: bool


def judge_erasure(run_id: str, leaves: Leaves, summary: Callable[[], Summary], grounds: Grounds) -> Judged:
    """The erasure that is the last of these leaves, as of its own time. `summary` gives the facts of them all.

    One that is dated in the future is judged as of `grounds.now`, so that a wrong or forged date permits nothing.
    """
    (leaf, entry), before = leaves[-1], leaves[:-1]
    record, age, at = entry.record(), Age.of(before), entry.received_ms * instants.MILLISECOND
    if is_dated_in_the_future := at > grounds.now + limits.CLOCK_SKEW_SECONDS * instants.SECOND:
        at = grounds.now

    def is_within(policy: Policy) -> bool:
        return allows(
            policy, run_id, record["reason"], Cut(record["confidential"], record["whole"]), before, summary, at
        )

    standing = (hold for hold in grounds.holds if hold.stood_at(leaf))
    objections = [f"was made under the hold {hold.id}" for hold in standing if hold.covers(run_id, before)]
    if not is_within(grounds.policy_at(leaf)):
        objections += ["is dated in the future"] * is_dated_in_the_future
        objections.append(f"was for {record['reason']}, which the charter then in force did not allow")
    if record["reason"] == "request" and "request" not in record:
        objections.append("names no request")
    if grounds.minimum and not grounds.minimum.has_passed(age.since, at):
        objections.append(f"came before the minimum of {grounds.minimum.text} that you asked for")
    return Judged(record, objections, is_within(grounds.today), is_dated_in_the_future)


def uncovered(leaves: Leaves) -> Iterator[Finding]:
    """Where what is missing from a run and what its erasures say that they took are not the same."""
    lacking = {leaf for leaf, entry in leaves if entry.lacks_confidential and not entry.is_gone}
    gone = {leaf for leaf, entry in leaves if entry.is_gone}
    blanked: set[int] = set()
    removed: set[int] = set()
    for leaf, entry in leaves:
        if entry.type == catalog.ERASURE.name and not entry.is_gone:
            record = entry.record()
            blanked.update(each for each in record["confidential"] if each < leaf)
            removed.update(each for each in record["whole"] if each < leaf)
    for leaf in sorted((lacking - blanked) | (gone - removed)):
        yield Finding("gap", "has been blanked, and no erasure record covers that", f"leaf {leaf}")
    for leaf in sorted((blanked - lacking - gone) | (removed - gone)):
        yield Finding("erasure", "is said to be erased, and is not", f"leaf {leaf}")
