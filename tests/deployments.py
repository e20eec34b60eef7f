"""A log, a service and an action database with one action of each kind, for the tests of keys and erasure."""

import sqlite3
from functools import partial

from tallystick import Action, Agent, Approver, Log, Recorder
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import Trust, key_entry
from tallystick.service.state import open_service

from forgetting import THEIRS
from payments import Payments, attempt

PRINCIPALS = THEIRS | {"caller": "clerk-1"}


class MixedDeployment:
    """Its actions are `local`, `local_sql`, `served`, `served_sql` and `served_approved`."""

    def __init__(self, directory, connect_to_target=None):
        self.directory, self.state, self.target = directory, directory / "state", directory / "target.db"
        self.payments, self.log = Payments(), Log.init(directory / "home")
        self.database = connect_to_target or partial(sqlite3.connect, self.target)
        self._approver_key = PrivateKey()
        self.start_service(self.state)

    def create_action(self, name):
        options = {"database": self.database if name.endswith("_sql") else None, "approval": name.endswith("_approved")}
        callbacks = {"commit": self.payments.commit, "observe": self.payments.observe, "policy": lambda _: True}
        return Action(name, **callbacks, **options)

    def start_service(self, state):
        approvers = Trust({"keys": [key_entry(self._approver_key, "finance", ["approve"])]})
        actions = map(self.create_action, ("served", "served_sql", "served_approved"))
        self.service = open_service(actions, "payments", state, ["agent"], approvers, self.log.home)
        self.log.add_trust(approvers), self.log.add_trust(state / "trust.json")

    def run_effect(self, name, resource="order-1", principals=PRINCIPALS, home=None):
        action, approver = self.create_action(name), Approver(self._approver_key, "finance", home=self.log.home)
        if name.startswith("served"):
            action = Action(name, url="http://127.0.0.1", port=partial(self.service.office.handle, Agent("agent")))
        approval = partial(approver.approve, by="lead-2") if name.endswith("_approved") else None
        with Recorder(home or self.log.home) as recorder:
            return attempt(recorder, action, who=principals, resource=resource, approval=approval)[1]

    def close(self):
        self.service.office._claims.close()
        self.log.close()
