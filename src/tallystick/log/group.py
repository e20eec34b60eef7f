"""Group commit: threads that arrive while one is writing share the next write."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tallystick.contract.findings import TallystickError

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Ticket:
    __slots__ = ("bell", "error", "item", "leads", "result")

    def __init__(self, item: Any) -> None:
        self.item, self.leads = item, False
        self.result: Any = None
        self.error: BaseException | None = None
        self.bell = threading.Lock()  # Rung by releasing it.
        self.bell.acquire()


class Group(Generic[Item, Result]):
    """One caller at a time leads: it works for all who are waiting, and then hands the lead on.

    `work` draws items until there is none left, so that those which arrive meanwhile still join.
    """

    def __init__(self, work: Callable[[Iterator[Item]], list[Result]]) -> None:
        self._work = work
        self._guard = threading.Lock()
        self._waiting: list[_Ticket] = []
        self._led = False

    def submit(self, item: Item) -> Result:
        ticket = _Ticket(item)
        try:
            with self._guard:
                self._waiting.append(ticket)
                ticket.leads, self._led = not self._led, True
            if not ticket.leads:
                ticket.bell.acquire()
            if ticket.leads:
                self._lead()
        finally:  # Also on Ctrl-C, so that no thread is left waiting for a leader that has gone.
            with self._guard:
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                if ticket.leads:
                    self._led = bool(self._waiting)
                    if self._waiting:
                        self._waiting[0].leads = True
                        self._waiting[0].bell.release()
        if ticket.error:
            raise ticket.error
        result: Result = ticket.result
        return result

    def _lead(self) -> None:
        group: list[_Ticket] = []
        try:
            results = self._work(self._draw(group))
            for ticket, result in zip(group, results, strict=True):
                ticket.result = result
        except BaseException as error:
            for ticket in group:
                ticket.error = error if isinstance(error, Exception) else TallystickError("the commit was interrupted")
            raise
        finally:
            for ticket in group:
                if not ticket.leads:
                    ticket.bell.release()

    def _draw(self, group: list[_Ticket]) -> Iterator[Item]:
        while self._waiting:
            with self._guard:
                taken, self._waiting = self._waiting, []
                group += taken
            for ticket in taken:
                yield ticket.item
