"""Holds. Placing one and releasing one are records of the log, which is their only home."""

from collections.abc import Iterable
from dataclasses import replace
from secrets import token_hex

from tallystick.contract import catalog, instants
from tallystick.contract.findings import Json
from tallystick.crypto.canonical import canonical
from tallystick.evidence.retention import Hold
from tallystick.log.appender import Appender
from tallystick.log.erasing import repack
from tallystick.log.prepare import Intake
from tallystick.log.settings import HOLDS
from tallystick.log.store import Run, Store

_known: dict[bytes, list[Hold]] = {}


def holds_of(store: Store) -> list[Hold]:
    """Released ones too. A tenant's can list very many runs, so the last answer is kept."""
    last = store.database.row("SELECT hashes FROM chunks WHERE run = ? ORDER BY leaf DESC LIMIT 1", HOLDS)
    if not last:
        return []
    if (holds := _known.get(last[0])) is None:
        holds = read_holds(store)
        _known.clear()
        _known[last[0]] = holds
    return holds


def read_holds(store: Store) -> list[Hold]:
    holds: dict[str, Hold] = {}
    for leaf, entry in store.entries(Run.stream(HOLDS)):
        said = entry.record()
        if said["change"] == "release":
            holds[said["hold"]] = replace(holds[said["hold"]], released=leaf)
        else:
            at = instants.to_text(entry.received_ms * instants.MILLISECOND)
            covered = frozenset(said["runs"]), tuple(said.get("pseudonyms", ())), said["secrets"]
            holds[said["hold"]] = Hold(said["hold"], said["kind"], said.get("reference"), at, *covered, leaf)
    return list(holds.values())


def standing(store: Store) -> list[Hold]:
    return [hold for hold in holds_of(store) if hold.released is None]


def place(
    appender: Appender,
    intake: Intake,
    now: int,
    kind: str,
    runs: Iterable[str],
    pseudonyms: Iterable[str],
    secrets: int,
    reference: str | None,
    hold_id: str | None = None,
) -> Hold:
    body: Json = {
        "change": "add",
        "hold": hold_id or f"hold-{token_hex(4)}",
        "kind": kind,
        "runs": sorted(runs),
        "secrets": secrets,
    }
    body |= {"reference": reference} if reference else {}
    _add(appender, intake, now, body, {"pseudonyms": named} if (named := sorted(pseudonyms)) else {})
    return read_holds(appender.store)[-1]


def release(appender: Appender, intake: Intake, now: int, hold: Hold) -> None:
    """Its pseudonyms go with it, or they would outlast the erasure that it held back."""
    stream = Run.stream(HOLDS)
    entries = dict(appender.store.entries(stream))
    if entries[hold.placed].has_confidential:
        repack(appender.store, stream, {hold.placed: entries[hold.placed].erased(whole=False)}, stream.names)
    _add(appender, intake, now, {"change": "release", "hold": hold.id}, {})


def _add(appender: Appender, intake: Intake, now: int, body: Json, confidential: Json) -> None:
    entry = intake.own_entry(catalog.HOLD_CHANGE, body, confidential, canonical(body), now // instants.MILLISECOND)
    appender.add_own(HOLDS, entry)
