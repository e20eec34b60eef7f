"""Binds a retired log key to the trees that the log had when the key was retired.

A retirement time alone does not bind the holder of the old key, who chooses the times in what it signs.
"""

from collections.abc import Iterator

from tallystick.contract.findings import Json
from tallystick.crypto.checkpoint import parse_checkpoint
from tallystick.crypto.encoding import to_base64
from tallystick.crypto.trust import FinalTree
from tallystick.home import Secrets
from tallystick.log.epochs import read_origin
from tallystick.log.settings import EPOCHS, TRUSTS
from tallystick.log.store import Run, Store
from tallystick.log.tree import Tree


def list_unbound_entries(document: Json) -> list[Json]:
    """Return the log keys of the trust `document` that have `not_after` and lack `final_trees`."""
    log_keys = (entry for entry in document["keys"] if "log" in entry.get("purposes", ()))
    return [entry for entry in log_keys if "not_after" in entry and "final_trees" not in entry]


def add_final_trees(store: Store, secrets: Secrets, document: Json) -> Json:
    """Return the trust `document` with `final_trees` on each of this log's own retired keys.

    The trees are derived from the log, so this also binds a key that was retired without them.
    """
    former_keys = {entry["public_key_b64url"] for entry in secrets.former_keys}
    unbound_keys = former_keys & {entry["public_key_b64url"] for entry in list_unbound_entries(document)}
    trees = {key: _list_final_trees(store, secrets.origin, _find_retirement_index(store, key)) for key in unbound_keys}
    entries = [
        entry | {"final_trees": trees[key]} if (key := entry["public_key_b64url"]) in trees else entry
        for entry in document["keys"]
    ]
    return document | {"keys": entries}


def _find_retirement_index(store: Store, public_key: str) -> int:
    """Return the index of the first trust record that retires `public_key`, or the next index if none does."""
    for index, record in store.entries(Run.stream(TRUSTS)):
        entries = record.record()["document"]["keys"]
        if any(entry["public_key_b64url"] == public_key and "not_after" in entry for entry in entries):
            return index
    return store.size()


def _list_final_trees(store: Store, log_name: str, size: int) -> list[FinalTree]:
    root = Tree(store.database, size).frontier().root
    current_tree = FinalTree(origin=read_origin(store, log_name, size), size=size, root=to_base64(root))
    return [*_list_replaced_trees(store, size), current_tree]


def _list_replaced_trees(store: Store, size: int) -> Iterator[FinalTree]:
    """Yield the last tree of each epoch that a restore among the first `size` leaves ended, where it is known."""
    for index, entry in store.entries(Run.stream(EPOCHS)):
        if index < size and (record := entry.record())["last"]:
            last, backup = parse_checkpoint(record["last"]), parse_checkpoint(record["backup"])
            # Otherwise `last` is from a stale or a sibling home, and the backup's epoch has an unknown end.
            if last.epoch != backup.epoch or (last.origin == backup.origin and last.size >= backup.size):
                yield FinalTree(origin=last.origin, size=last.size, root=to_base64(last.root))
