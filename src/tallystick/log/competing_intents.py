"""Finds the intents that compete with a new one: on any spelling of its operation, or open on its resource."""

from tallystick.contract import catalog
from tallystick.crypto.trust import Trust
from tallystick.evidence.effects import CompetingIntent
from tallystick.log import query
from tallystick.log.store import Store, mention
from tallystick.log.tenancy import Tenant


def list_competing_intents(
    store: Store, folded_key_hash: str, folded_resource_hash: str, tenant: Tenant | None, trust: Trust, now: int
) -> list[CompetingIntent]:
    """It reads the summary of every run with an intent on the resource, and the records of those that can compete."""
    found: dict[str, CompetingIntent] = {}
    unsent_ids: set[str] = set()
    names = mention(folded_key_hash), mention(folded_resource_hash)
    rows = store.database.rows_in("SELECT run FROM mentions WHERE name IN ({})", names)
    for run, summary in store.summaries({number for (number,) in rows}).values():
        if tenant and not tenant.is_in(summary.named_tenants()):
            continue
        refused_ids = {intent.intent_id for intent in summary.intents if intent.refused_at}
        committed_ids = {claim.intent_id for claim in summary.claims}
        open_ids = {
            intent.intent_id
            for intent in summary.intents
            if intent.intent_id not in refused_ids
            and intent.intent_id not in committed_ids
            and not query.history(store, intent.operation, trust, now).is_committed
        }
        for index, entry in store.entries(run) if open_ids or folded_key_hash in summary.folded_hashes else ():
            if entry.type != catalog.EFFECT.name or entry.is_gone:
                continue
            event = entry.record()
            intent_id, has_same_key = event["intent_id"].lower(), event.get("folded_key_hash") == folded_key_hash
            is_open = intent_id in open_ids
            is_on_resource = event.get("folded_resource_hash") == folded_resource_hash
            if (has_same_key and intent_id not in refused_ids) or (is_on_resource and is_open):
                intent = CompetingIntent(
                    index, intent_id, event["operation_id"], has_same_key, "open" if is_open else "committed"
                )
                found.setdefault(intent_id, intent)
            if event.get("error_code") == "FOUND_AT_TARGET":  # It was not sent, and now never will be.
                unsent_ids.add(intent_id)
            elif is_open and intent_id in found and event["phase"] == "unknown":
                found[intent_id].state = "doubt"
    return [intent for intent in found.values() if intent.intent_id not in unsent_ids]
