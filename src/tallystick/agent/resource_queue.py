"""Does for agents that share a collector, and may keep their claims apart, what `service.conflicts` does in one store.

An intent yields to the competing intents of the same action that the log received before it. The log's order is total,
so of two intents exactly one yields.
"""

import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from tallystick.agent.stops import Refused
from tallystick.contract.findings import Json, TallystickError
from tallystick.crypto.pseudonyms import Pseudonyms
from tallystick.evidence.effects import CompetingIntent
from tallystick.service.action import Action
from tallystick.service.identity import fold_identifier
from tallystick.service.messages import Ask

POLL_SECONDS = 0.05


@runtime_checkable
class SharedLog(Protocol):
    def list_competing_intents(self, folded_key_hash: str, folded_resource_hash: str) -> list[CompetingIntent]: ...


class ResourceQueue:
    def __init__(self, log: SharedLog, names: Pseudonyms, action: Action, ask: Ask) -> None:
        self._log, self._timeout = log, action.timeout
        self._operation_id = names.operation(ask.tenant, ask.action, ask.key)
        raw_ids = ask.tenant, ask.key, ask.resource
        tenant, key, resource = raw_ids if action.exact_keys else map(fold_identifier, raw_ids)
        # Under the operation key, which never rotates. No action's name has a space, so these are no operation's id.
        scope = f"{ask.action} {'exact' if action.exact_keys else 'folded'}"
        self._key_hash = names.operation(tenant, f"{scope} key", key)
        self._resource_hash = names.operation(tenant, f"{scope} resource", resource)

    @property
    def intent_fields(self) -> Json:
        """What the logged intent must have for other agents to find it."""
        return {
            "schema_version": "1.1.0",
            "folded_key_hash": self._key_hash,
            "folded_resource_hash": self._resource_hash,
        }

    def wait_for_turn(self, intent_id: str, is_cancelled: Callable[[], bool]) -> None:
        """Return when no earlier intent of another operation is open. The log must have the intent `intent_id`.

        Raises:
            Refused: An earlier one has another spelling of the operation, is in doubt, or stays open for the action's
                timeout; the log cannot be read; or the task is cancelled.
        """
        deadline = time.monotonic() + self._timeout
        while earlier := self._list_earlier_intents(intent_id):
            if any(each.has_same_key and each.state != "open" for each in earlier):
                raise Refused("idempotency_conflict", cause="ambiguous_id")
            if any(each.state == "doubt" for each in earlier):
                raise Refused("idempotency_conflict", cause="resource_in_doubt")
            if is_cancelled():
                raise Refused("cancelled")
            if time.monotonic() >= deadline:
                raise Refused("timeout_exhausted", cause="resource_busy")
            time.sleep(POLL_SECONDS)

    def _list_earlier_intents(self, intent_id: str) -> list[CompetingIntent]:
        try:
            intents = self._log.list_competing_intents(self._key_hash, self._resource_hash)
        except TallystickError as error:
            raise Refused("internal_error", f"nothing was committed: {error}") from None
        own_index = next((each.index for each in intents if each.intent_id == intent_id), None)
        if own_index is None:
            raise Refused("internal_error", "nothing was committed: the log no longer has the intent")
        return [each for each in intents if each.index < own_index and each.operation_id != self._operation_id]
