"""A process's lease: renewed from its own thread, listing the claims that it holds."""

import time
from collections.abc import Callable
from secrets import token_hex
from threading import Lock, Thread

from sagas.runtime.logs import log_error
from sagas.store.database import UNAVAILABLE
from sagas.store.liveness import Liveness, Offers

RENEWALS_PER_LEASE = 5


class Lease:
    def __init__(self, liveness: Liveness, seconds: float) -> None:
        self.id = token_hex(8)
        self.offers: Callable[[], Offers] | None = None
        self._liveness, self._seconds = liveness, seconds
        self._claims: set[str] = set()
        self._reached: dict[str, float] = {}
        self._lock = Lock()
        Thread(target=self._keep, name="sagas-lease", daemon=True).start()

    def hold(self, token: str | None = None) -> str:
        """A claim's token is held from before its commit until after its report's."""
        token = token or token_hex(8)
        with self._lock:
            self._claims.add(token)
        return token

    def release(self, token: str) -> None:
        with self._lock:
            self._claims.discard(token)

    def reach(self, queue: str, sent_at: float) -> None:
        """Notes how far a queue has been worked off, which shows up the messages that it lost."""
        with self._lock:
            self._reached[queue] = max(sent_at, self._reached.get(queue, 0))

    def _keep(self) -> None:
        told: dict[str, float] = {}
        while True:
            time.sleep(self._seconds / RENEWALS_PER_LEASE)
            with self._lock:
                claims, reached = list(self._claims), dict(self._reached)
            try:
                if claims or reached != told or self.offers:
                    offers = self.offers() if self.offers else None
                    self._liveness.renew(self.id, self._seconds, claims, reached, offers)
                    told = reached
            except UNAVAILABLE:
                continue  # the sweeper allows a whole lease once the database is back
            except Exception as error:
                log_error("cannot renew the lease", error)
