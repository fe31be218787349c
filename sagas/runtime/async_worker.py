"""With `saga_async_concurrency`, a process's async handlers run on one thread beside the pool.

In a slot, one long handler would keep out sync steps and the project's tasks, or else all new work.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from threading import Condition, Thread
from time import monotonic

from sagas.runtime.engine import Engine
from sagas.runtime.executor import TURN, Executor, Slot
from sagas.runtime.logs import log_error
from sagas.runtime.scheduler import Scheduler


class AsyncWorker:
    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine, self._scheduler = engine, scheduler
        self._queues: list[str] = []
        self._changed, self._is_woken, self._closes_at = Condition(), False, inf
        self._slot: Slot | None = None
        self._executor: Executor | None = None

    def wake(self, slot: Slot) -> bool:
        """Has it look at the slot's queues from now on. Returns whether it has room."""
        with self._changed:
            if self._slot is None:
                Thread(target=self._serve, name="sagas-async", daemon=True).start()
            self._queues += (each for each in slot.queues if each not in self._queues)
            self._slot, self._is_woken = slot, True
            self._changed.notify_all()
            return self._executor is None or self._executor.has_room

    def close(self, gives_up: Callable[[], bool]) -> None:
        """Waits for its handlers. It claims a little longer, as this may be its only turn."""
        with self._changed:
            self._closes_at = monotonic() + TURN
            while (self._is_woken or self._executor) and not gives_up():
                self._changed.wait(0.1)

    def _serve(self) -> None:
        while True:
            try:
                self._next_executor().run()
            except Exception as error:
                log_error("the async handlers' turn was cut short", error)
            with self._changed:
                self._executor = None
                self._changed.notify_all()

    def _next_executor(self) -> Executor:
        with self._changed:
            self._changed.wait_for(lambda: self._is_woken)
            self._is_woken = False
            # The latest slot knows whether Flower's events are on, and Celery's rate limits.
            own = replace(
                self._latest(),
                queues=self._queues,
                takes=lambda task, info: self._latest().takes(task, info),
                stopping=lambda: self._latest().stopping() or monotonic() > self._closes_at,
                as_task=lambda job, body: self._latest().as_task(job, body),
            )
            self._executor = Executor(self._engine, self._scheduler, own)
            return self._executor

    def _latest(self) -> Slot:
        assert self._slot
        return self._slot
