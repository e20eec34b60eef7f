"""Repeats in a restored log the erasures that the backup lacks. Each must be as lawful as a new one."""

from collections.abc import Iterable
from functools import partial

from tallystick.evidence.retention import Order, allows
from tallystick.log import ageing, erasing
from tallystick.retention.eraser import Eraser, Step


class Repeater:
    def __init__(self, eraser: Eraser) -> None:
        self._eraser = eraser
        self.waiting: list[Order] = []
        """For a charter that allows them."""
        self.erased: set[str] = set()
        """The runs whose openings must be gone."""

    def repeat(self, orders: Iterable[Order] = ()) -> None:
        """Those that wait, and these."""
        due, self.waiting = [*self.waiting, *orders], []
        self._eraser.in_steps(due, self._repeat)

    def _repeat(self, step: Step, order: Order) -> None:
        is_done = True  # Also if the run was lost, since a claim that is newer than the log may have its opening.
        for run, leaves in ageing.left_for(step.store, order):
            summary = partial(erasing.summary_of, step.store, leaves)
            if not allows(step.policy, order.run_id, order.reason, order.cut(leaves), leaves, summary, step.now):
                self.waiting.append(order)
                return
            is_done &= step.carry_out(run, leaves, [order], repeated=True)
        if is_done and order.parts != {"signed"}:
            self.erased.add(order.run_id)
