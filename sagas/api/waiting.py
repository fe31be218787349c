"""When a caller of `wait` looks at its run again."""

from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from typing import Self

from sagas.core.state import RESTING
from sagas.runtime.engine import Engine
from sagas.runtime.notifier import notifier_of
from sagas.store.reads import Snapshot

ALONE_FOR = 0.03  # seconds, for which a lone waiter polls by itself, and so hears soonest
MAX_POLL_PAUSE = 0.25
LONGEST_PAUSE = 3600


class Wait(ExitStack):
    """`wake` is called when a pause should end early."""

    def __init__(
        self, engine: Engine, run_id: str, limit: float, wake: Callable[[], object]
    ) -> None:
        super().__init__()
        self._run_id, self._limit, self._wake = run_id, limit, wake
        # A test database cannot be dropped while a connection listens.
        can_listen = engine.database.dialect.chains_writes and not engine.framework.under_test
        self._notifier = notifier_of(engine.store) if can_listen else None
        self._has_joined, self._began = False, monotonic()
        self.found: Snapshot | None = None  # the run at rest, if the notifier has read it
        self.outage: Exception | None = None  # which kept the last look from the database

    def __enter__(self) -> Self:
        if self._notifier:
            self._notifier.callers.add(self)
            self.callback(self._notifier.callers.discard, self)
        self._join_others(waited=0)
        return self

    @property
    def should_look(self) -> bool:
        """The last look is never left out, since a notification may have been lost."""
        return not self._is_covered or monotonic() - self._began >= self._limit

    @property
    def _is_covered(self) -> bool:
        return bool(self._has_joined and self._notifier and self._notifier.covers(self._run_id))

    def next_pause(self) -> float:
        if (waited := monotonic() - self._began) >= self._limit:
            state = "cannot be read after" if self.outage else "has not ended or parked after"
            message = f"run {self._run_id} {state} {self._limit:g} s"
            raise TimeoutError(message) from self.outage
        self._join_others(waited)
        pause = LONGEST_PAUSE if self._is_covered else min(0.0003 + waited / 10, MAX_POLL_PAUSE)
        return min(pause, self._limit - waited)

    def _join_others(self, waited: float) -> None:
        notifier = self._notifier
        if notifier and not self._has_joined and (len(notifier.callers) > 1 or waited > ALONE_FOR):
            self._has_joined = True
            self.enter_context(notifier.waking(self._run_id, self._hear))

    def _hear(self, found: Snapshot | None) -> None:
        # One that was read earlier may be from before the caller's own repair.
        if found and found.run.state in RESTING and found.read_at >= self._began:
            self.found = found
        self._wake()
