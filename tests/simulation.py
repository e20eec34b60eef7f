"""A seeded simulation of agents, a service and a target, with the real guard, service and judgements.

Only one actor runs at a time, and hands over at every step: a message, a call to the target, a write to the claims
or to the log. At each step the seed may crash the agent or the service. It also drops, delays and repeats messages
and the target's requests, declines payments, and moves the clock. `simulate_state_loss` also deletes and rolls back the
claims, the log and the whole home. Run many of both kinds with: python tests/simulation.py 10000
"""

import logging
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from unittest.mock import patch

import msgspec
from greenlet import getcurrent, greenlet

import tallystick
from tallystick.agent.reconcile import reconcile
from tallystick.crypto.keys import PrivateKey
from tallystick.crypto.trust import key_entry
from tallystick.delivery import courier
from tallystick.delivery.courier import Courier
from tallystick.log.claim_schema import TABLES
from tallystick.log.claim_tables import Tables
from tallystick.service import resend
from tallystick.service.claim_store import Claims
from tallystick.service.claims import Session
from tallystick.service.messages import Commit, Message, Rejected, Reply, Unreachable
from tallystick.service.notary import Notary
from tallystick.service.office import Office
from tallystick.testing import MemoryRecorder

KEY = PrivateKey(seed=bytes(32))
TRUST = tallystick.Trust({"keys": [key_entry(KEY, "payments", ["commit", "readback"])]})
TIMEOUT, KEY_LIFETIME = 5, 60


class Crash(BaseException):
    pass


class NeverBusy(nullcontext):
    """The actors share one thread, and each has a courier of its own."""

    depth = 0


class Process:
    """Once it has crashed, nothing more that it does reaches the outside."""

    def __init__(self, kind):
        self.kind, self.is_dead = kind, False


class World:
    def __init__(self, seed, home=None):
        self.chance = chance = random.Random(seed)
        self.crash_rate, self.loss_rate = chance.choice([0, 0.01, 0.04]), chance.choice([0, 0.1, 0.3])
        self.honours_keys, self.can_void, self.lags = (chance.random() < 0.5 for _ in range(3))
        self.now = time.time_ns()
        self.main, self.actors, self.is_calm, self.seen = getcurrent(), [], False, Counter()
        self.payments, self.voided, self.dones, self.refused_runs = [], set(), [], {}

        self.denies_paid_orders = self.lose_state_during_send = False
        self.decline_rate, self.target_fault_rate = chance.choice([0, 0, 0.4]), chance.choice([0, 0.3, 0.6])
        self.sends_despite_effect, self.invalid_records = [], []
        self.runs_by_intent, self.runs_refused_before_shown, self.accepted_runs = {}, set(), set()
        self.service, self.reconciled = Process("service"), []
        self.action = tallystick.Action(
            "refund",
            commit=self.send_to_target,
            observe=self.observe,
            policy=self.evaluate_policy,
            void=self.void if self.can_void else None,
            key_lifetime=KEY_LIFETIME * self.honours_keys,
            timeout=TIMEOUT,
        )
        self.open_home(tallystick.Recorder(tallystick.Log.init(home, trust=TRUST).home) if home else None)

    def open_home(self, recorder=None):
        self.base = recorder or MemoryRecorder(trust=TRUST)
        self.log, self.snapshot = self.base._log, ({}, [])
        self.claims = Claims(None, self.log)
        self.office = Office([self.action], Notary(KEY, "payments"), self.claims, self.log, tallystick.Trust)

    # Loss of state.

    def take_snapshot(self):
        with self.claims.session(None) as session:
            rows = {table: session.connection.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}
        self.snapshot = rows, [record for _, record in self.log.records.values()]

    def lose_state(self, part=None, how=None):
        """Agents outlive the loss, unless they are in the home that is replaced. A service outlives a failover."""
        part = part or self.chance.choice(["claims", "log", "home"])
        how = how or self.chance.choice(["deleted", "rolled back"])
        rows, records = self.snapshot if how == "rolled back" else ({}, [])
        self.seen[f"{part} {how}"] += 1
        if part == "claims" and self.chance.random() < 0.5:
            self.seen["failover"] += 1
        else:
            self.service.is_dead = True
        if (part, how) == ("home", "deleted"):
            for actor in self.actors:
                if actor and actor.process:  # It has started.
                    actor.process.is_dead = True
            self.claims.close(), self.base.close(), self.open_home()
            return
        if part != "log":
            with self.claims.session(None) as session:
                for table in TABLES:
                    session.connection.execute(f"DELETE FROM {table}")
                    for row in rows.get(table, ()):
                        session.connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        if part != "claims":
            self.log.records.clear(), self.log._summaries.clear()
            self.append_directly(self.log, *records)

    # Scheduling.

    def spawn(self, work, process, after=0):
        def run():
            with suppress(Crash):
                work()

        actor = greenlet(run, self.main)
        actor.process, actor.wakes, actor.holds = process, self.now + int(after * 10**9), 0
        self.actors.append(actor)
        return actor

    def run(self):
        while living := [actor for actor in self.actors if not actor.dead]:
            self.now = max(self.now + 10**6, min(actor.wakes for actor in living))
            self.chance.choice([actor for actor in living if actor.wakes <= self.now]).switch()

    def step(self, name):
        if (actor := getcurrent()) is self.main:
            return
        if not actor.holds:  # Another actor would only wait for the lock that this one holds.
            self.main.switch()
        process = actor.process
        if process and not process.is_dead and self.chance.random() < self.crash_rate:
            process.is_dead = True
            self.seen[f"{process.kind} crashed {name}"] += 1
        if process and process.is_dead:
            raise Crash

    def sleep(self, seconds):
        if (actor := getcurrent()) is self.main:
            self.now += int(seconds * 10**9)
        else:
            actor.wakes = self.now + int(seconds * 10**9)
            self.main.switch()

    def fault(self, name, kinds, rate=None):
        if self.is_calm or self.chance.random() >= (self.loss_rate if rate is None else rate):
            return None
        kind = self.chance.choice(kinds)
        self.seen[f"{name} {kind}"] += 1
        return kind

    # The target, which pays each time that it is asked unless it still remembers the key.

    def pay(self, request):
        if request.idempotency_key in self.voided:
            raise ConnectionError
        self.accepted_runs.add(request.run_id)
        if not self.is_honoured(request):
            self.payments.append((request, self.now))

    def is_honoured(self, request):
        first = next((at for paid, at in self.payments if paid.idempotency_key == request.idempotency_key), None)
        return bool(self.honours_keys and first and self.now < first + KEY_LIFETIME * 10**9)

    def list_shown_payments(self, instant):
        lag = 3 * 10**9 * (self.lags and not self.is_calm)
        return [paid for paid, at in self.payments if at + lag <= instant]

    def find_shown_payment(self, request, instant):
        return next((paid for paid in self.list_shown_payments(instant) if paid.resource == request.resource), None)

    def evaluate_policy(self, request):
        if self.denies_paid_orders and self.find_shown_payment(request, self.now):
            return False
        return self.is_calm or self.chance.random() > 0.03

    def pay_late(self, request):
        with suppress(ConnectionError):
            self.pay(request)

    def send_to_target(self, request):
        # The deadline starts when the claim is checked. Every step here takes a millisecond at most.
        self.step("before the target")
        # A resend under a key that the target still honours is the same send.
        if self.find_shown_payment(request, getcurrent().received_at) and not self.is_honoured(request):
            self.sends_despite_effect.append(request)
        if not self.is_calm and self.chance.random() < self.decline_rate:
            self.seen["declined"] += 1
            raise tallystick.Declined
        fault = self.fault("target request", ["lost", "late", "reply lost"], self.target_fault_rate)
        if fault == "late":  # An honoured key presumes a bound on lateness. Without one, any lateness must be safe.
            self.spawn(lambda: self.pay_late(request), None, self.chance.uniform(0, 4 if self.honours_keys else 200))
        elif fault != "lost":
            self.pay(request)
        if self.lose_state_during_send:
            self.lose_state_during_send = False
            self.spawn(lambda: self.lose_state(self.chance.choice(["claims", "home"]), "rolled back"), None)
        self.step("after the target")
        if fault:
            raise TimeoutError

    def observe(self, request):
        self.step("observing")
        if self.lose_state_during_send:  # The latest snapshot is then from just before the claim.
            self.take_snapshot()
        if self.fault("observation", ["lost"], self.loss_rate / 3):
            raise TimeoutError
        shown = self.list_shown_payments(self.now)
        seen = next((paid.proposal for paid in shown if paid.idempotency_key == request.idempotency_key), None)
        self.step("after observing")
        return seen

    def void(self, request):
        self.step("voiding")
        if any(paid.idempotency_key == request.idempotency_key for paid, _ in self.payments):
            return False
        self.voided.add(request.idempotency_key)
        self.seen["voided"] += 1
        self.step("after voiding")
        return True

    # The network between an agent and the service.

    def deliver(self, wire, replies, after=0):
        def handle():
            if self.service.is_dead:
                self.service = Process("service")
            getcurrent().process, getcurrent().received_at = self.service, self.now
            with suppress(Unreachable, Rejected):
                reply = self.office.handle(tallystick.Agent("agent"), msgspec.json.decode(wire, type=Message))
                self.step("replying")
                replies.append(msgspec.json.decode(msgspec.json.encode(reply), type=Reply))

        return self.spawn(handle, None, after)

    def port(self, message):
        name, wire, replies = type(message).__name__, msgspec.json.encode(message), []
        if isinstance(message, Commit):
            self.runs_by_intent[message.intent_id] = message.ask.run_id
        self.step(f"sending {name}")
        fault = self.fault(name, ["lost", "reply lost", "late", "repeated", "abandoned"])
        if fault in ("late", "repeated"):
            self.deliver(wire, [], self.chance.choice([0, 0.01, 1, 10, 100]))
        if fault not in ("lost", "late"):
            handler = self.deliver(wire, replies)
            while not handler.dead and fault != "abandoned":
                self.main.switch()
        self.step(f"awaiting {name}")
        if not replies or fault == "reply lost":
            raise Unreachable("no reply")
        return replies[0]

    def agent(self, order, cents):
        recorder = object.__new__(type(self.base))
        vars(recorder).update(vars(self.base), _courier=Courier(self.log))  # Its buffer dies with it.
        refund = tallystick.Action("refund", port=self.port, timeout=TIMEOUT)
        run = recorder.run("refunds", tenant="shop")
        try:
            with run:
                done = run.effect(refund, resource=order, proposal={"cents": cents})
                # Not by operation id: a replaced home has another id for the same idempotency key.
                paid_keys = (paid.idempotency_key for paid, _ in self.payments if paid.proposal == {"cents": cents})
                key_hashes = {recorder._names.of("idempotency_key", key) for key in paid_keys}
                is_paid = done.receipt["service_receipt"]["subject"]["idempotency_key_hash"] in key_hashes
                self.dones.append((run.id, done, is_paid))
            self.seen["done"] += 1
        except tallystick.Stopped as stop:
            self.seen[type(stop).__name__] += 1
            self.seen[f"cause {stop.cause}"] += 1
            if isinstance(stop, tallystick.Refused):
                self.refused_runs[run.id] = stop.cause
        finally:
            recorder._courier._buffer.clear()

    @contextmanager
    def in_charge(self):
        """Puts the clock, and a step around each durable write, in the simulation's hands."""
        world, transaction, self.append_directly = self, Tables.transaction, type(self.log).append

        @contextmanager
        def stepping_transaction(session):
            actor = getcurrent()
            world.step("before a transaction")
            actor.holds = getattr(actor, "holds", 0) + 1
            try:
                with transaction(session):
                    yield
                    world.step("inside a transaction")
            finally:
                actor.holds -= 1
            world.step("after a transaction")

        def record_refusal(session, intent_id, stop_reason, bury=Session.bury):
            run_id = world.runs_by_intent.get(intent_id)
            shown_runs = {paid.run_id for paid in world.list_shown_payments(getcurrent().received_at)}
            if run_id not in shown_runs:
                world.runs_refused_before_shown.add(run_id)
            return bury(session, intent_id, stop_reason)

        def stepping_append(log, *records):
            world.step("before logging")
            try:
                world.append_directly(log, *records)
            except tallystick.Invalid as error:
                world.invalid_records.append(error)
                raise
            world.step("after logging")

        with ExitStack() as stack:
            for owner, name, value in (
                (time, "time_ns", lambda: self.now),
                (time, "monotonic", lambda: self.now / 10**9),
                (time, "sleep", self.sleep),
                (Tables, "transaction", stepping_transaction),
                (Session, "bury", record_refusal),
                (Courier, "_flush_soon", lambda _: None),
                (courier, "busy", NeverBusy()),
                (type(self.log), "append", stepping_append),
                (resend, "read_uptime", lambda: ("boot", self.now)),
            ):
                stack.enter_context(patch.object(owner, name, value))
            yield
        self.claims.close()
        self.base.close()

    def reconcile(self):
        served = {"refund": (self.port, False)}
        return self.spawn(
            lambda: self.reconciled.extend(reconcile(self.log, served, 0, None)),
            Process("reconciler"),
            self.chance.choice([0, 0.05, 8]),
        )


def simulate(seed, home=None):
    """Raises AssertionError if an invariant breaks, and otherwise says what happened."""
    world = World(seed, home)
    chance = world.chance
    with world.in_charge():
        for _ in range(chance.randint(2, 4)):
            order, cents = chance.choice(["a", "a", "a", "b"]), chance.choice([1999] * 9 + [2000])
            after = chance.choice([0, 0, 0, 0.02, 2, 7, 58, 120])
            world.spawn(lambda order=order, cents=cents: world.agent(order, cents), Process("agent"), after)
        if chance.random() < 0.3:
            world.reconcile()  # One that races the agents, and can itself crash.
        world.run()
        world.is_calm, world.crash_rate = True, 0
        world.sleep(TIMEOUT + 1)
        world.reconcile()
        world.run()
        check(world)
    return world.seen


def simulate_state_loss(seed):
    """A payment that the target does not show yet may be repeated after a loss. One that it shows must not be."""
    world = World(seed)
    world.denies_paid_orders, world.lose_state_during_send = (world.chance.random() < 0.4 for _ in range(2))
    chance, times = world.chance, [0, 0.01, 0.02, 0.03, 0.04, 0.05, 0.1, 1, 4, 8, 30, 70, 130]
    with world.in_charge():
        for index in range(chance.randint(3, 5)):
            after = chance.choice(times) if index else 0
            world.spawn(lambda: world.agent("a", chance.choice([1999] * 9 + [2000])), Process("agent"), after)
        for _ in range(chance.randint(1, 2)):
            start = chance.choice(times) + chance.choice([0, chance.uniform(0, 0.06)])
            world.spawn(world.take_snapshot, None, start)
            world.spawn(world.lose_state, None, start + chance.choice(times))
        world.run()
        world.is_calm, world.crash_rate = True, 0
        world.sleep(TIMEOUT + 1)
        world.reconcile()
        world.run()
        # A last loss and retry, within the bound that the threat model states.
        generations = [int(paid.idempotency_key.rpartition("-")[2]) for paid, _ in world.payments]
        if generations and min(generations) <= 3:
            world.seen[f"retried after a payment in generation {min(generations)}"] += 1
            world.denies_paid_orders = world.lose_state_during_send = False
            world.lose_state("home")
            world.spawn(lambda: world.agent("a", 1999), Process("agent"))
            world.run()
    assert not world.sends_despite_effect, "sent again, though the target showed the effect"
    assert not world.invalid_records, "the service signed an invalid record"
    check_receipts(world)
    # Once its claim is lost, nothing can reveal a request that the target does not show yet.
    paid_runs = {paid.run_id for paid, _ in world.payments} - world.runs_refused_before_shown
    refused_runs = {run_id for run_id, cause in world.refused_runs.items() if cause != "already_committed"}
    assert not paid_runs & refused_runs, "refused, though the target showed this attempt's effect"
    if len(world.accepted_runs) == 1:  # Otherwise the receipt is that of the run whose claim was not lost.
        denied_runs = {each.run_id for each in world.reconciled if each.outcome == "not committed"}
        assert not paid_runs & denied_runs, "reconciled as not committed, yet it happened"
    world.seen["repeated before the target showed it"] += len(world.payments) > 1
    return world.seen


def check_receipts(world):
    for run_id, done, is_paid in world.dones:
        assert tallystick.verify(done.receipt, TRUST), "complete without both signatures"
        assert done.receipt["readback"]["run_id"] == run_id
        assert is_paid, "complete, unpaid"


def check(world):
    paid = Counter(request.resource for request, _ in world.payments)
    assert max(paid.values(), default=0) <= 1, "a second effect"
    check_receipts(world)
    assert not world.refused_runs.keys() & {request.run_id for request, _ in world.payments}, "refused, yet it happened"

    runs = list(world.log.runs())
    logged = {effect.facts.effect_id: effect for run in runs for effect in run.effects}
    operations = sorted(effect.facts.operation for effect in logged.values())
    assert operations == sorted(request.operation_id for request, _ in world.payments), "the log and the target differ"
    assert all(effect.authority == "allowed" and not effect.duplicate for effect in logged.values())
    for run in runs:
        assert run.complete or run.status != "ended", run.notes
        assert run.ok, run.findings
        # All that may stay open is a send that never arrived, to a target that cannot promise that it never will.
        assert not run.unresolved or not (world.can_void or set(run.unresolved.values()) & set(operations)), (
            "left unresolved"
        )
    world.seen["paid"] += len(world.payments)
    world.seen["left open"] += any(run.unresolved for run in runs)


if __name__ == "__main__":
    logging.disable()
    total, first = Counter(), int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + int(sys.argv[1])):
        try:
            with tempfile.TemporaryDirectory() as home:
                total += simulate(seed, None if seed % 50 else home)
            total.update({f"with state loss: {what}": count for what, count in simulate_state_loss(seed).items()})
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    print("\n".join(f"{count:7} {what}" for what, count in sorted(total.items())))
