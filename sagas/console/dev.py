"""`sagas dev`: a worker with beat and the dashboard inside it, printing each transition."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

import click
from celery import signals

from sagas.console.web.server import Server
from sagas.runtime.celery import in_place
from sagas.runtime.engine import Engine
from sagas.runtime.logs import logger


def serve(engine: Engine, concurrency: int, ports: Sequence[int]) -> int:
    engine.migrate()
    server = Server(engine, "127.0.0.1", ports)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    in_place.logs_tracebacks = True

    def greet(**_: Any) -> None:
        Thread(target=server.run, name="sagas-dashboard", daemon=True).start()
        click.echo(f"Dashboard: {server.address}")
        click.echo(f"Ready: {', '.join(engine.sagas) or 'no sagas'} on {engine.database}")
        click.echo(f"Start a run with `{engine.command('start SAGA JSON')}`. Ctrl-C stops.")

    def leave(**_: Any) -> None:
        interrupted.set()

    interrupted = Event()
    signals.worker_ready.connect(greet)
    signals.worker_shutting_down.connect(leave)
    with TemporaryDirectory() as folder:
        worker = engine.app.Worker(
            hostname=f"dev-{os.getpid()}@localhost",
            concurrency=concurrency,
            beat=True,
            schedule_filename=str(Path(folder, "beat")),
            loglevel=logging.WARNING,
            quiet=True,
            redirect_stdouts=False,
            without_mingle=True,
            without_gossip=True,
        )
        worker.start()
    return 0 if interrupted.is_set() else int(worker.exitcode or 0)
