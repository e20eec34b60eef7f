"""A run's summary when some of its records have been erased.

What survives is summarised as ever. The facts of what went whole are in the erasure's record. An erased value is blank,
and agrees with any other; so each disagreement that there was is noted at the erasure, and stands from then on.
"""

from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.contract.text import plural
from tallystick.crypto.leaf import Entry
from tallystick.crypto.trust import Trust
from tallystick.evidence.effects import targets
from tallystick.evidence.statement import StatementFacts
from tallystick.evidence.summary import Summary
from tallystick.evidence.topology import Role, Topology
from tallystick.evidence.withheld import with_blanks

Leaves = Sequence[tuple[int, Entry]]
"""Records with their indexes, in the log's order."""

_SUMMARY = msgspec.json.Decoder(Summary)
_NO_TRUST = Trust()


def summary_of(leaves: Iterable[tuple[int, Entry]], trust_at: Callable[[int], Trust]) -> Summary:
    summary = Summary()
    for leaf, entry in leaves:
        fold(summary, entry, trust_at(leaf) if entry.is_signed else _NO_TRUST)
    return summary


def fold(summary: Summary, entry: Entry, trust: Trust) -> Json | None:
    """`Summary.add`, for any record that the log can hold. Returns what is left of the record."""
    if entry.is_gone:
        return None
    record, received = entry.record(), entry.received_ms * instants.MILLISECOND
    if entry.type == catalog.ERASURE.name:
        summary.merge(_decode_facts(record))
        summary.records += 1
    elif entry.type == catalog.INCIDENT.name:
        summary.merge(Summary(records=1, retention={"security_incident"}))
    elif entry.lacks_confidential:
        alone = Summary()
        alone.add(entry.type, with_blanks(entry.type, record), trust, received)
        summary.merge(blinded(alone))
    else:
        summary.add(entry.type, record, trust, received)
    return record


def _decode_facts(erasure: Json) -> Summary:
    """Return the summary in `erasure`. One from before summaries kept sequence numbers only counts its events."""
    facts = _SUMMARY.decode(erasure.get("all_facts") or erasure["facts"])
    if not facts.sequence_numbers.bounds:
        topology = Topology(facts.links)
        facts.sequence_numbers.unknown_count = len(topology.roles) - topology.counts[Role.VERIFICATION]
    return facts


def under(summary: Summary, trust: Trust) -> Summary:
    """With today's keys tried on the signatures that no key has held yet. It is their last chance."""
    return replace(
        summary,
        receipts=[each.under(trust) for each in summary.receipts],
        statements=[each.under(trust) for each in summary.statements],
        verifications=[each.under(trust) for each in summary.verifications],
    )


def blinded(summary: Summary) -> Summary:
    """Without anything that is confidential."""
    erased = summary.erased | ({"cost"} if summary.endings or summary.calls or summary.spans else set())
    return replace(
        summary,
        erased=erased | ({"tenant"} if summary.tenants else set()),
        tenants=set(),
        subjects=set(),
        aims=set(),
        folded_hashes=set(),
        spent=(0, 0.0),
        endings={replace(each, cost=None) for each in summary.endings},
        calls=[replace(each, cost=None) for each in summary.calls],
        spans=[replace(each, cost=-1) for each in summary.spans],
        decisions={replace(each, tenant="", resource="") for each in summary.decisions},
        intents={replace(each, terms="") for each in summary.intents},
        receipts=[replace(each, tenant="", resource="", terms="", document=None) for each in summary.receipts],
        statements=list(map(_blind_statement, summary.statements)),
        verifications=[replace(each, tenant="", document=None) for each in summary.verifications],
    )


def _blind_statement(facts: StatementFacts) -> StatementFacts:
    override = facts.override and replace(facts.override, operator="", reason_code="")
    return replace(facts, tenant="", resource="", terms="", document=None, override=override)


def unfindable(before: Summary, after: Summary) -> set[str]:
    """What a reader must still be told, once an erasure has taken the values that would show it."""
    affected = before.aims | {(each.tenant, each.resource) for each in before.receipts if each.resource}
    lost = {"tenants": len(before.named_tenants()) > 1, "resource": bool(affected - targets(after))}
    return {name for name, is_lost in lost.items() if is_lost}


def as_text(summary: Summary) -> str:
    return msgspec.json.encode(summary).decode()


def in_words(erasure: Json) -> str:
    whole, confidential = len(erasure["whole"]), len(erasure["confidential"])
    taken = [plural(whole, "whole record")] * bool(whole)
    taken += [f"the confidential fields of {plural(confidential, 'record')}"] * bool(confidential)
    why = {"retention": "under the charter's retention", "sampling": "by sampling"}.get(erasure["reason"])
    why = why or f"on request {erasure.get('request')}"
    return f"{' and '.join(taken)} erased on {erasure['occurred_at'][:10]}, {why}"
