"""The engine's part in a worker's main process."""

import shutil
import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from threading import Event, Thread
from typing import Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as Prefork
from celery.concurrency.thread import TaskPool as Threads

from sagas.core.errors import NotFound, SagaError
from sagas.runtime import coordinator, subscribing
from sagas.runtime.engine import Engine
from sagas.runtime.execution import store_leftover
from sagas.runtime.host import STAMP, Host
from sagas.runtime.logs import fatal, log_error, logger
from sagas.runtime.remote.inbox import Inbox
from sagas.store.database import UNAVAILABLE
from sagas.store.liveness import Offers


class Watch(bootsteps.StartStopStep):  # type: ignore[misc]
    """Keeps runs moving from a thread outside the pool, which may be full or stuck."""

    requires = ("celery.worker.components:Pool",)
    engine: Engine

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._subscribed = False
        try:
            with fatal():
                self._subscribe()
        except UNAVAILABLE:
            logger.warning("cannot reach the saga database yet; runs wait until it is there")
        folder = Path(tempfile.gettempdir(), f"sagas-{token_hex(12)}")
        self._host = Host(folder, kills_at_time_limit=issubclass(worker.pool_cls, Prefork))
        self._bounced: deque[str] = deque(maxlen=10_000)
        self._stopped = Event()
        self._inbox = Inbox(self.engine, self._stopped)
        signals.task_received.connect(self._stamp)
        signals.task_unknown.connect(self._bounce)
        signals.worker_shutting_down.connect(self._begin_stopping)
        signals.worker_shutdown.connect(self._clean_up)

    def start(self, worker: Any) -> None:
        Thread(target=self._watch, name="sagas-watch", daemon=True).start()
        if self._inbox.queues:
            Thread(target=self._inbox.serve, name="sagas-inbox", daemon=True).start()

    def close(self, worker: Any) -> None:
        self._begin_stopping()

    def _subscribe(self) -> None:
        if not self._subscribed:
            self.engine.check_schema()
            subscribing.register(self.engine)
            self._subscribed = True

    def _begin_stopping(self, **_: Any) -> None:
        if not self._stopped.is_set():
            self._host.begin_stopping()

    def _clean_up(self, **_: Any) -> None:
        self._stopped.set()
        with suppress(*UNAVAILABLE):
            self._store_leftovers()
        shutil.rmtree(self._host.folder, ignore_errors=True)

    def _stamp(self, sender: Any, request: Any, **_: Any) -> None:
        # Flower switches events on, and `celery control` sets rate limits, in this process only.
        if request.task.name.startswith("sagas."):
            events, pool = sender.event_dispatcher, sender.pool
            request.request_dict[STAMP] = replace(
                self._host,
                sends_events=bool(
                    events and events.enabled and "task" in (events.groups or ["task"])
                ),
                rate_limited=frozenset(
                    name for name, limit in sender.task_buckets.items() if limit
                ),
                threads=pool.executor if isinstance(pool, Threads) else None,
                slots=pool.limit if isinstance(pool, Threads) else 1,
            )

    def _bounce(self, name: object, id: object, **_: Any) -> None:
        """Celery drops a task that this worker's code lacks. Another worker may have it."""
        if str(name).startswith("sagas.") and isinstance(id, str) and id.isprintable():
            self._bounced.append(id)

    def _watch(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            pause = self.engine.settings.sweep_interval
            try:
                self._look()
            except UNAVAILABLE:
                continue
            except SagaError as error:
                logger.error("%s", error)
            except Exception as error:
                log_error("the worker's own sweep failed", error)

    def _look(self) -> None:
        engine, lease = self.engine, self.engine.lease
        lease.offers = self._offers
        self._subscribe()
        self._store_leftovers()
        if bounced := [self._bounced.popleft() for _ in range(len(self._bounced))]:
            engine.store.outbox.mark_unsent(bounced)
        age, by = engine.store.liveness.last_sweep()
        # Whoever stood in last goes on at the full rate, until the coordinator is back.
        if by == lease.id or age > coordinator.STALE_SWEEPS * engine.settings.sweep_interval:
            coordinator.sweep(engine, by=lease.id)
        coordinator.send_own_commands(engine)

    def _store_leftovers(self) -> None:
        for path, leftover in self._host.leftovers():
            with suppress(NotFound):
                store_leftover(self.engine, leftover)
            path.unlink(missing_ok=True)

    def _offers(self) -> Offers:
        app = self.engine.app
        tasks = [name for name in list(app.tasks) if name.startswith("sagas.")]
        remote = self._inbox.served
        queues = [*app.amqp.queues.consume_from, *{queue for queue, _ in remote}]
        return Offers(queues, tasks + [task for _, task in remote])
