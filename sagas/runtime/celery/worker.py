"""The engine's part in a worker's main process."""

import gc
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from threading import Event, Thread
from typing import Any

from celery import bootsteps, signals

from sagas.core.errors import SchemaError
from sagas.runtime import journal, threads
from sagas.runtime.broker import SOFT_LIMIT_MARGIN, serializer_of
from sagas.runtime.celery import internals, tasks
from sagas.runtime.celery.host import Host
from sagas.runtime.celery.turn import pass_on
from sagas.runtime.engine import Engine
from sagas.runtime.logs import fatal, logger
from sagas.runtime.messages import QUEUE, SENT_AT, Wakeup
from sagas.runtime.poller import Poller
from sagas.runtime.remote import envelopes
from sagas.runtime.remote.inbox import Inbox
from sagas.store.failures import UNAVAILABLE

OBJECTS_PER_ATTEMPT, MAX_YOUNG = 200, 200_000


class WorkerBootstep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)
    engine: Engine

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        engine, self._stopped = self.engine, Event()
        with fatal():
            serializer_of(engine.app)
            self._journals = journal.folder_for(str(engine.database))
        folder = Path(tempfile.gettempdir(), f"sagas-{token_hex(12)}")
        self._host = Host(
            folder,
            self._journals,
            internals.has_time_limits(worker.pool_cls),
            internals.is_prefork(worker.pool_cls),
            internals.slots_per_process(worker),
        )
        self._inbox = Inbox(engine, self._stopped)
        limited = lambda: internals.rate_limited(worker.consumer)  # noqa: E731
        self._poller = Poller(engine, self._inbox, self._journals, limited)
        try:
            with fatal():
                self._poller.subscribe()
        except UNAVAILABLE:
            logger.warning("cannot reach the saga database yet; runs wait until it is there")
        # Or each full collection would walk all that has been imported, and hold up every slot.
        gc.collect()
        gc.freeze()
        # Or the collector would keep walking the objects of attempts that are only waiting.
        young, *older = gc.get_threshold()
        waiting = OBJECTS_PER_ATTEMPT * self._host.slots * engine.settings.async_concurrency
        gc.set_threshold(young and max(young, min(waiting, MAX_YOUNG)), *older)
        signals.task_received.connect(self._stamp)
        signals.task_unknown.connect(self._pass_on)
        signals.worker_shutting_down.connect(self._begin_stopping)
        signals.worker_shutdown.connect(self._clean_up)
        signals.worker_process_shutdown.connect(self._flush)  # a pool process skips `atexit`

    def start(self, worker: Any) -> None:
        if internals.shares_a_process(worker.pool_cls):
            tasks.use_pool(self.engine, worker.pool)
        if self._inbox.queues:
            envelopes.build_models()
            Thread(target=self._inbox.serve, name="sagas-inbox", daemon=True).start()
        Thread(target=self._poll, name="sagas-poller", daemon=True).start()

    def close(self, worker: Any) -> None:
        self._begin_stopping()

    def _poll(self) -> None:
        pause = 0.0
        try:
            while not self._stopped.wait(pause):
                if internals.is_terminating():  # which Celery tells only once its pool has ended
                    self._begin_stopping()
                pause = self._poller.poll()
        except SchemaError as error:
            logger.critical("%s", error)
            os.kill(os.getpid(), signal.SIGTERM)  # a warm shutdown

    def _begin_stopping(self, **_: Any) -> None:
        if not self._stopped.is_set():
            self._host.begin_stopping(cold=internals.is_terminating())

    def _clean_up(self, **_: Any) -> None:
        self._begin_stopping()
        tasks.finish_async(self.engine, self._host)
        self._stopped.set()
        with suppress(*UNAVAILABLE, SchemaError):
            journal.recover(self.engine, self._journals)
        self._flush()
        shutil.rmtree(self._host.folder, ignore_errors=True)

    def _flush(self, **_: Any) -> None:
        tasks.finish_async(self.engine, self._host)
        threads.flush_all()
        if heartbeat := self.engine.heartbeat.made:
            heartbeat.store_counts()

    def _stamp(self, sender: Any, request: Any, **_: Any) -> None:
        # Flower switches events on, and `celery control` sets rate limits, in this process only.
        if request.task.name.startswith("sagas."):
            events, limited = internals.sends_task_events(sender), internals.rate_limited(sender)
            internals.stamp(request, replace(self._host, sends_events=events, rate_limited=limited))

    def _pass_on(self, name: object, message: Any, **_: Any) -> None:
        """Celery drops a task that this worker's code lacks."""
        with suppress(KeyError, TypeError, ValueError):
            headers = message.headers
            if str(name).startswith("sagas."):
                timeout = float(headers["timelimit"][1]) - SOFT_LIMIT_MARGIN
                wakeup = Wakeup(headers[QUEUE], str(name), timeout)
                pass_on(self.engine, wakeup, float(headers[SENT_AT]))
