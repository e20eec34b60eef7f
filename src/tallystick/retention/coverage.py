"""Finds the effects whose openings may name a person, and reports those whose store an erasure did not open.

The log names the issuer of each effect, and a store proves that it is the right one by holding the effect's claim.
After an erasure or retention, the log no longer shows whom a run named. Such a run may name anyone, unless the home's
cache says otherwise, so losing the cache can only cause a report, never a false success. After a restore that lost
records, any trusted service may hold effects that the log does not show.
"""

import hmac
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import msgspec

from tallystick.contract.text import plural
from tallystick.evidence.summary import Summary
from tallystick.home import SELF, explained, replace
from tallystick.log import ageing, epochs
from tallystick.log.api import Log
from tallystick.log.chunk import ERASURE_HEAD
from tallystick.log.locks import locked
from tallystick.log.names import from_uuid
from tallystick.log.openings import Kept, Shelf
from tallystick.log.store import Run, Store
from tallystick.retention.people import Person
from tallystick.retention.report import Report

CACHE_FILE = "openings-cache.json"

_PSEUDONYM = re.compile(rb"sha256:[0-9a-f]{64}")
_CUSTODIAN_SUFFIX = re.compile(r"/[0-9a-f]{16}$")
_BATCH_SIZE = 500
_LOST_RUNS_REASON = (
    "a restore may have lost runs that name the person, and no store that was searched has a commit of this service; "
    "pass --openings with its state directory, and with each action's `database`, or --lost-store if it has no other"
)


@dataclass(frozen=True)
class _Effect:
    run_id: str
    issuer: str
    operation: str
    intent_ids: tuple[str, ...]

    @property
    def cache_key(self) -> str:
        return f"{self.run_id} {self.issuer} {self.operation}"


class Coverage:
    """Create it before the log's records are erased.

    Args:
        named_run_numbers: The runs that name `person`.
    """

    def __init__(self, log: Log, person: Person, named_run_numbers: Collection[int]) -> None:
        self._log, self._person, self._cache_file = log, person, log.home / CACHE_FILE
        self._fingerprint_key = log.secrets.fingerprint_key
        self._person_tags = {self._compute_tag(pseudonym.encode()) for pseudonym in person.pseudonyms}
        self._cache = self._read_cache()
        """For an effect, the tags of the pseudonyms that its opening may still give."""
        self._effects: dict[_Effect, set[str] | None] = {}
        """Those that may name the person, with their tags if they are known."""
        with log.snapshot() as store:
            self._collect_effects(store, set(named_run_numbers))
            self._services_with_lost_runs = _list_services(store) if epochs.may_have_lost_records(store) else set()
        self._operations = {effect.operation for effect in self._effects}

    def may_name_person(self, store: Store, kept: Kept) -> bool:
        """Judge an opening that cannot be decrypted by what the log shows of its effect."""
        if not (run := store.run(from_uuid(kept.terms["run_id"]))):
            return True  # It may be another log's, whose pseudonyms cannot be compared.
        if kept.terms["tenant_hash"] not in self._person.tenant:
            return False
        operation, intents = kept.terms["operation_id"], store.summaries([run.id])[run.run_id][1].intents
        return operation in self._operations or all(intent.operation != operation for intent in intents)

    def check_stores(
        self, shelves: list[Shelf], kept_operations: Collection[str], lost_issuers: Collection[str], report: Report
    ) -> None:
        """Add to `report` each issuer with a store that is not among `shelves`. Call it after erasing from those.

        Args:
            kept_operations: Those whose openings still name the person.
            lost_issuers: Those whose other stores, on the operator's word, no longer exist.
        """
        unreached: defaultdict[str, list[_Effect]] = defaultdict(list)
        updates: dict[str, set[str]] = {}
        for effect, tags in self._effects.items():
            holders = [each for each in shelves if each.has_handled(effect.issuer, effect.operation, effect.intent_ids)]
            if not holders and effect.issuer not in lost_issuers:
                unreached[effect.issuer].append(effect)
            elif not any(each.has_opening(effect.operation) for each in holders):
                tags = set()
            elif tags and effect.operation not in kept_operations:
                tags = tags - self._person_tags
            if tags is not None:
                updates[effect.cache_key] = tags
        for issuer, effects in sorted(unreached.items()):
            report.unreached_issuers.append(issuer)
            report.keep(*_describe_unreached(issuer, effects))
        for issuer in sorted(self._services_with_lost_runs - unreached.keys() - set(lost_issuers)):
            if not any(each.has_commit_by(issuer) for each in shelves):
                report.unreached_issuers.append(issuer)
                report.keep(f"the openings of the service {issuer}", _LOST_RUNS_REASON)
        if updates and not report.dry_run:
            with locked(self._log._home.lock):
                replace(self._cache_file, msgspec.json.encode(self._read_cache() | updates))

    def _collect_effects(self, store: Store, named_run_numbers: set[int]) -> None:
        query = "SELECT DISTINCT run FROM chunks WHERE run > 0 AND substr(heads, 1, 1) = ?"
        erased_run_numbers = {number for (number,) in store.database.rows(query, ERASURE_HEAD)}
        for run, summary in _iter_summaries(store, sorted(named_run_numbers | erased_run_numbers)):
            effects, is_named = list(_list_effects(run.run_id, summary)), run.id in named_run_numbers
            run_tags = self._compute_run_tags(store, run.id) if effects and is_named else set()
            for effect in effects:
                erased_tags = self._cache.get(effect.cache_key) if run.id in erased_run_numbers else set()
                if erased_tags is None:
                    self._effects[effect] = None
                elif is_named or erased_tags & self._person_tags:
                    self._effects[effect] = erased_tags | run_tags

    def _compute_run_tags(self, store: Store, run_number: int) -> set[str]:
        texts = (entry.confidential for _, entry in ageing.whole_run(store, run_number)[1])
        return {self._compute_tag(pseudonym) for text in texts for pseudonym in _PSEUDONYM.findall(text)}

    def _compute_tag(self, pseudonym: bytes) -> str:
        """Return a short keyed digest, which only a holder of the log's keys can compare with a pseudonym."""
        return hmac.digest(self._fingerprint_key, b"erasure " + pseudonym, "sha256")[:4].hex()

    def _read_cache(self) -> dict[str, set[str]]:
        with explained(self._cache_file):
            try:
                return msgspec.json.decode(self._cache_file.read_bytes(), type=dict[str, set[str]])
            except (FileNotFoundError, msgspec.DecodeError):
                return {}


def _list_services(store: Store) -> set[str]:
    """Return the trusted issuers of commits, except other implementations, which keep no openings.

    The log shows such an issuer by receipts, and never by an effect that went through the guard.
    """
    entries = (entry for entry in store.settings().trust.document["keys"] if not entry.get("self_attested"))
    issuers = {entry["issuer"] for entry in entries if "issuer" in entry and "commit" in entry.get("purposes", ())}
    with_receipts, with_effects = set[str](), set[str]()
    for run, summary in _iter_summaries(store, [number for (number,) in store.database.rows("SELECT id FROM runs")]):
        with_receipts.update(facts.commit.issuer for facts in summary.receipts)
        with_effects.update(effect.issuer for effect in _list_effects(run.run_id, summary))
        if issuers <= with_effects:
            break
    return issuers - (with_receipts - with_effects)


def _iter_summaries(store: Store, run_numbers: list[int]) -> Iterator[tuple[Run, Summary]]:
    for start in range(0, len(run_numbers), _BATCH_SIZE):
        yield from store.summaries(run_numbers[start : start + _BATCH_SIZE]).values()


def _list_effects(run_id: str, summary: Summary) -> Iterator[_Effect]:
    """Yield the run's intents, and the commits that a service logged without one."""
    intent_ids: dict[tuple[str, str], list[str]] = {
        (facts.commit.issuer, facts.operation): [] for facts in summary.receipts if facts.readback is None
    }
    for intent in summary.intents:
        if intent.issuer:
            key = _CUSTODIAN_SUFFIX.sub("", intent.issuer), intent.operation
            intent_ids.setdefault(key, []).append(intent.intent_id)
    return (_Effect(run_id, issuer, operation, tuple(ids)) for (issuer, operation), ids in intent_ids.items())


def _describe_unreached(issuer: str, effects: list[_Effect]) -> tuple[str, str]:
    holder, location = f"the service {issuer}", "its state directory"
    if issuer == SELF:
        holder, location = f"in-process actions (issuer {SELF})", "the home that ran them"
    return (
        f"the openings of {holder}",
        f"no store that was searched has the claims of {plural(len(effects), 'effect')} that may name the person, "
        f"such as in run {effects[0].run_id}; pass --openings with {location}, and with each action's `database`",
    )
