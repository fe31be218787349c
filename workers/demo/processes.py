"""Celery processes that do not outlive the demo."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


class Processes:
    def __init__(self, folder: Path) -> None:
        self.log = folder / "celery.log"
        self.workers = 0
        self._running: list[subprocess.Popen[bytes]] = []

    def celery(self, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "celery", *arguments]
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._running.append(process)
        return process

    def worker(self, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
        self.workers += 1
        return self.celery(*arguments, "-c", "1", "-n", f"shop{self.workers}", "-l", "info")

    @property
    def ready(self) -> bool:
        return self.log.read_text().count(" ready.") == self.workers

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """With its pool, and with no warning."""
        self._running.remove(process)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        for process in list(self._running):
            self.kill(process)
