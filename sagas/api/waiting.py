"""When a caller of `wait` looks at its run again."""

from contextlib import ExitStack
from time import monotonic

from sagas.runtime.engine import Engine
from sagas.runtime.notifier import POLLING_SPELL, Notifier, Wake, notifier_of

MAX_POLL_PAUSE = 0.25
LONGEST_PAUSE = 3600


class Wait(ExitStack):
    """`wake` is called when a pause should end early."""

    def __init__(self, engine: Engine, run_id: str, limit: float, wake: Wake) -> None:
        super().__init__()
        self._store, self._run_id, self._limit, self._wake = engine.store, run_id, limit, wake
        # A test database cannot be dropped while a connection listens.
        self._can_listen = engine.database.dialect.chains_writes and not engine.framework.under_test
        self._notifier: Notifier | None = None
        self._began = monotonic()

    @property
    def should_look(self) -> bool:
        """The last look is never left out, since a notification may have been lost."""
        return not self._is_covered or monotonic() - self._began >= self._limit

    @property
    def _is_covered(self) -> bool:
        return self._notifier is not None and self._notifier.covers(self._run_id)

    def next_pause(self) -> float:
        if (waited := monotonic() - self._began) >= self._limit:
            raise TimeoutError(
                f"run {self._run_id} has not ended or parked after {self._limit:g} s"
            )
        if self._can_listen and not self._notifier:
            # A lone waiter hears soonest by itself. Several share the notifier's statements.
            if (notifier := notifier_of(self._store)).has_waiters or waited > POLLING_SPELL:
                self._notifier = notifier
                self.enter_context(notifier.waking(self._run_id, self._wake))
        pause = LONGEST_PAUSE if self._is_covered else min(0.0003 + waited / 10, MAX_POLL_PAUSE)
        return min(pause, self._limit - waited)
