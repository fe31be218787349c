"""What a process keeps for itself, and a thread for work that its callers must not wait for."""

import atexit
import heapq
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from threading import Condition, Event, RLock, Thread
from time import monotonic
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from sagas.runtime.logs import log_error

T = TypeVar("T")

FLUSH_SECONDS = 2


class PerProcess(Generic[T]):
    """Made when it is first needed, and again in a forked child, which inherits no threads."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, RLock()
        self.made: T | None = None
        _kept.add(self)

    def __call__(self) -> T:
        if self.made is None:
            with self._lock:
                self.made = self.made or self._make()
        return self.made

    def forget(self) -> None:
        self.made, self._lock = None, RLock()


class Background:
    """Calls what it is given on one thread, in order of time."""

    def __init__(self, name: str) -> None:
        self._calls: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers, self._changed = count(), Condition()
        Thread(target=self._serve, name=name, daemon=True).start()
        _backgrounds.append(self)

    def call_later(self, seconds: float, call: Callable[[], object]) -> None:
        with self._changed:
            heapq.heappush(self._calls, (monotonic() + seconds, next(self._numbers), call))
            self._changed.notify()

    def flush(self) -> None:
        """Waits for what has been given so far."""
        done = Event()
        with self._changed:
            last = max((each[0] for each in self._calls), default=0)
        self.call_later(max(0, last - monotonic()), done.set)
        done.wait(FLUSH_SECONDS)

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._calls or self._calls[0][0] > monotonic():
                    self._changed.wait(self._calls[0][0] - monotonic() if self._calls else None)
                call = heapq.heappop(self._calls)[2]
            try:
                call()
            except Exception as error:
                log_error(
                    "could not send the work that follows a commit; workers will find it", error
                )


def flush_all() -> None:
    """Before a process ends. What it left behind would wait for a worker to notice."""
    for _ in range(2):  # one thread may give the other more
        for each in list(_backgrounds):
            with suppress(Exception):
                each.flush()


def _after_fork() -> None:
    _backgrounds.clear()
    for each in _kept:
        each.forget()


_kept: WeakSet[PerProcess[Any]] = WeakSet()
_backgrounds: list[Background] = []
os.register_at_fork(after_in_child=_after_fork)
atexit.register(flush_all)
