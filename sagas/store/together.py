"""One statement for what several threads ask at the same time. A lone thread waits for nobody."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from typing import Generic, TypeVar

A = TypeVar("A")
R = TypeVar("R")

MAX_GROUP = 100
PATIENCE = 1  # behind a statement that is stuck, a thread then sends its own


@dataclass(eq=False)
class _Request(Generic[A, R]):
    asked: A
    woken: Lock = field(default_factory=Lock)
    answer: R | None = None
    leads: bool = False


class Together(Generic[A, R]):
    """Those that ask while a statement is on its way share the next, which one of them sends."""

    def __init__(self, work: Callable[[list[A]], list[R | None]]) -> None:
        self._work = work
        self._lock, self._busy = Lock(), False
        self._waiting: list[_Request[A, R]] = []

    def __call__(self, asked: A) -> R | None:
        """None if it did not come off. The caller then tries alone, and gets any error itself."""
        mine: _Request[A, R] | None = None
        with self._lock:
            if self._busy:
                mine = _Request(asked)
                mine.woken.acquire()
                self._waiting.append(mine)
            self._busy = True
        if mine and not self._wait(mine):
            return mine.answer
        group: list[_Request[A, R]] = []
        try:
            with self._lock:
                group, self._waiting = self._waiting[:MAX_GROUP], self._waiting[MAX_GROUP:]
            own, *answers = self._work([asked, *(each.asked for each in group)])
            for each, answer in zip(group, answers, strict=True):
                each.answer = answer
            return own
        finally:
            self._hand_over()
            for each in group:
                each.woken.release()

    def _wait(self, mine: _Request[A, R]) -> bool:
        """Whether this thread is to send the next statement."""
        if not mine.woken.acquire(timeout=PATIENCE):
            with self._lock:
                if mine in self._waiting:
                    self._waiting.remove(mine)
                    return False
            mine.woken.acquire()
        return mine.leads

    def _hand_over(self) -> None:
        with self._lock:
            if self._waiting:
                following = self._waiting.pop(0)
                following.leads = True
                following.woken.release()
            else:
                self._busy = False
