"""A process's lease: renewed from its own thread, listing the claims that it holds."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from secrets import randbits, token_hex
from threading import Lock, Thread

from sagas.core import keys
from sagas.core.events import Effects
from sagas.core.state import RunState
from sagas.runtime.logs import log_error
from sagas.store.database import UNAVAILABLE
from sagas.store.liveness import Liveness, Offers
from sagas.store.tallies import BUCKETS, SECONDS, Tallies

RENEWALS_PER_LEASE = 5
_OUTCOMES = ("done", "rejected", "try_again", "unknown", "accepted", "revoked")


class Lease:
    def __init__(self, liveness: Liveness, tallies: Tallies, seconds: float) -> None:
        self.id = token_hex(8)
        self.offers: Callable[[], Offers] | None = None
        self._liveness, self._seconds = liveness, seconds
        self._tallies = tallies
        self._counts: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._tokens = count(randbits(63))
        self._claims: set[str] = set()
        self._reached: dict[str, float] = {}
        self._lock = Lock()
        Thread(target=self._keep, name="sagas-lease", daemon=True).start()

    def hold(self) -> str:
        """A claim's token is held from before its commit until after its report's."""
        token = f"{next(self._tokens):016x}"
        with self._lock:
            self._claims.add(token)
        return token

    def release(self, *tokens: str) -> None:
        with self._lock:
            self._claims.difference_update(tokens)

    def reach(self, queue: str, sent_at: float) -> None:
        """Notes how far a queue has been worked off, which shows up the messages that it lost."""
        with self._lock:
            self._reached[queue] = max(sent_at, self._reached.get(queue, 0))

    def tally(self, run: RunState, effects: Effects) -> None:
        """Counts the attempts that a commit ended. They are stored with the next renewal."""
        for entry in effects.history:
            if entry.event in _OUTCOMES and entry.operation and entry.attempt:
                attempt = run.operations[entry.operation].attempts[entry.attempt - 1]
                task = keys.task_name(run.plan.saga, entry.operation)
                with self._lock:
                    self._counts[task, str(entry.event)] += 1
                    if attempt.reported and attempt.stopped_at:
                        took = attempt.stopped_at - attempt.claimed_at
                        self._counts[task, SECONDS] += took
                        self._counts[task, str(BUCKETS[bisect_left(BUCKETS, took)])] += 1

    def _keep(self) -> None:
        told: dict[str, float] = {}
        while True:
            time.sleep(self._seconds / RENEWALS_PER_LEASE)
            with self._lock:
                claims, reached = list(self._claims), dict(self._reached)
                counts, self._counts = self._counts, defaultdict(float)
            try:
                if claims or reached != told or self.offers:
                    offers = self.offers() if self.offers else None
                    self._liveness.renew(self.id, self._seconds, claims, reached, offers)
                    told = reached
                if counts:
                    self._tallies.add(counts)
            except UNAVAILABLE:
                continue  # the sweeper allows a whole lease once the database is back
            except Exception as error:
                log_error("cannot renew the lease", error)
