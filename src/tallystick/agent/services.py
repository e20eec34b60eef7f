"""Connects an agent to the service of each action, in this process or at the action's URL."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial

from tallystick.agent.reconcile import Reconciled, reconcile
from tallystick.contract.findings import TallystickError
from tallystick.delivery.destination import Destination
from tallystick.home import SELF
from tallystick.service.action import Action
from tallystick.service.claim_store import Claims
from tallystick.service.messages import Port
from tallystick.service.notary import Notary
from tallystick.service.office import Agent, Office
from tallystick.service.override import Operator, parse_operation_ids


class Services:
    def __init__(self, log: Destination, agent_name: str) -> None:
        self._log, self._agent = log, Agent(agent_name)
        self._claims = Claims(log.home and log.home / "effects", log)

    def get_port(self, action: Action) -> Port:
        if action.port:
            return action.port
        if action.url:
            return _create_client(action.url, action.token, action.timeout)
        return partial(self._create_office(action).handle, self._agent)

    def reconcile(
        self,
        actions: Sequence[Action],
        url: str | None,
        older_than: float,
        since: datetime | None,
        not_committed: Iterable[str],
        by: str | None,
        reason: str | None,
    ) -> list[Reconciled]:
        served: dict[str | None, tuple[Port, bool]] = {
            each.name: (self.get_port(action), not action.url)
            for action in actions
            for each in (action, action.compensation())
            if each
        }
        remote = [served[action.name] for action in actions if action.url]
        if url or remote:  # A remote action's compensation is known only to its service.
            served[None] = (_create_client(url, None, 30), False) if url else remote[0]
        for operation in parse_operation_ids(not_committed):
            offices = (self._create_office(action) for action in actions if not action.url)
            operator = Operator.from_options(by, reason)
            if not any(office.declare_not_committed(operation, operator) for office in offices):
                raise TallystickError(f"{operation} is not in doubt in any in-process action that was given")
        return list(reconcile(self._log, served, older_than, since))

    def close(self) -> None:
        self._claims.close()

    def _create_office(self, action: Action) -> Office:
        notary = Notary(self._log.secrets.own_key("commit"), SELF)
        return Office([action], notary, self._claims, self._log, lambda: self._log.settings().trust)


def _create_client(url: str, token: str | None, timeout: float) -> Port:
    from tallystick.service.client import Client  # With HTTP and TLS, which an in-process action never needs.

    return Client(url, token, timeout)
