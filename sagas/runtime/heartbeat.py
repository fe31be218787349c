"""A worker process's lease, renewed from a thread and a connection of its own."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from secrets import randbits, token_hex
from threading import Event, Lock, Thread
from time import monotonic

from sagas.core import keys
from sagas.core.events import Effects
from sagas.core.run import RunState
from sagas.runtime.logs import log_error
from sagas.store.counters import BUCKETS, SECONDS
from sagas.store.failures import UNAVAILABLE
from sagas.store.leases import Capabilities
from sagas.store.store import Store

RENEWALS_PER_LEASE = 5
PROGRESS_EVERY = 0.25  # seconds, at the least, between renewals that tell of progress
_OUTCOMES = {"done", "again", "rejected", "try_again", "unknown", "accepted", "revoked"}


class Heartbeat:
    def __init__(self, store: Store) -> None:
        self.id = token_hex(8)
        self.capabilities: Callable[[], Capabilities] | None = None
        self._store, self._lock = store, Lock()
        self._counts: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._tokens = count(randbits(63))
        self._claims: set[str] = set()
        self._progress: dict[str, tuple[float, float]] = {}  # by claim
        self._has_news = Event()
        self._working: dict[object, dict[tuple[str, ...], float]] = {}  # until when

    def start(self) -> "Heartbeat":
        Thread(target=self._beat, name="sagas-heartbeat", daemon=True).start()
        return self

    def hold(self) -> str:
        """A claim's token is held from before its commit until after its report's."""
        self._claims.add(token := f"{next(self._tokens):016x}")
        return token

    def release(self, *tokens: str) -> None:
        self._claims.difference_update(tokens)

    def note_progress(self, token: str, progress: tuple[float, float]) -> None:
        """It goes out with the lease, so it neither changes the run nor holds up the handler."""
        self._progress[token] = progress
        if not self._has_news.is_set():
            self._has_news.set()

    def work_on(self, who: object, lane: tuple[str, ...], seconds: float) -> None:
        """Says for how long a task, and perhaps its queue, are not to be taken for stalled."""
        with self._lock:
            self._working.setdefault(who, {})[lane] = monotonic() + seconds

    def stop_working(self, who: object) -> None:
        with self._lock:
            lanes = self._working.pop(who, ())
        for lane in lanes:
            self.work_on(None, lane, self._store.database.lease)

    def count(self, run: RunState, effects: Effects) -> None:
        """Counts the attempts that a commit ended. They are stored with the next renewal."""
        for entry in effects.history:
            if entry.event in _OUTCOMES and entry.operation and entry.attempt:
                task = keys.task_name(run.plan.saga, entry.operation)
                with self._lock:
                    self._counts[task, str(entry.event)] += 1
                    for each in run.operations[entry.operation].attempts:
                        if each.number == entry.attempt and each.reported and each.stopped_at:
                            # Either time may be an estimate of the database's clock.
                            took = max(0, each.stopped_at - each.claimed_at)
                            self._counts[task, SECONDS] += took
                            self._counts[task, str(BUCKETS[bisect_left(BUCKETS, took)])] += 1

    def store_counts(self) -> None:
        with self._lock:
            counts, self._counts = self._counts, defaultdict(float)
        if counts:
            with suppress(*UNAVAILABLE):
                self._store.counters.add(counts)

    def _beat(self) -> None:
        interval = self._store.database.lease / RENEWALS_PER_LEASE
        while True:
            time.sleep(pause := min(interval, PROGRESS_EVERY))
            self._has_news.wait(interval - pause)
            self._has_news.clear()
            try:
                self.renew()
                self.store_counts()
            except UNAVAILABLE:
                continue  # the sweeper allows a whole lease once the database is back
            except Exception as error:
                log_error("cannot renew the lease", error)

    def renew(self) -> None:
        now = monotonic()
        with self._lock:
            self._working = {
                who: current
                for who, lanes in self._working.items()
                if (current := {lane: until for lane, until in lanes.items() if until > now})
            }
            names = {name for lanes in self._working.values() for lane in lanes for name in lane}
        claims, capabilities = self._claims.copy(), self.capabilities and self.capabilities()
        for token in self._progress.copy().keys() - self._claims:
            self._progress.pop(token, None)
        if claims or names or capabilities:
            self._store.leases.renew(self.id, claims, names, capabilities, self._progress.copy())
