"""A service's part in a worker's main process."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

from celery import bootsteps, signals

from sagas.runtime import journal, threads
from sagas.runtime.celery import internals, service
from sagas.runtime.logs import log_error
from sagas.runtime.remote import envelopes, worklist
from sagas.runtime.remote.client import RpcClient

LOOK_EVERY = 0.5  # seconds, for the journals of processes that have ended


class ServiceBootstep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._client, self._stopped = RpcClient(worker.app), Event()
        self._journals: Path | None = None
        with suppress(OSError):  # a service needs no place to write
            self._journals = journal.folder_for(str(worker.app.conf.broker_write_url))
        envelopes.build_models()
        signals.task_received.connect(self._stamp)
        signals.worker_shutdown.connect(self._stop)
        signals.worker_process_shutdown.connect(self._flush)  # a pool process skips `atexit`

    def start(self, worker: Any) -> None:
        if self._journals:
            recover = partial(self._recover, self._journals)
            Thread(target=recover, name="sagas-journals", daemon=True).start()

    def _recover(self, journals: Path) -> None:
        has_failed = False
        while not self._stopped.wait(LOOK_EVERY):
            try:
                worklist.recover(self._client, journals)
            except Exception as error:
                if not has_failed:
                    log_error("cannot read a journal, and will go on trying", error)
                has_failed = True

    def _stop(self, **_: Any) -> None:
        self._stopped.set()

    def _flush(self, **_: Any) -> None:
        threads.flush_all()

    def _stamp(self, sender: Any, request: Any, **_: Any) -> None:
        # Flower switches events on, and `celery control` sets rate limits, in this process only.
        if (name := request.task.name) in service.served:
            events = internals.sends_task_events(sender)
            limited = internals.is_rate_limited(sender, name)
            internals.stamp(request, service.ServiceHost(self._journals, events, limited))
