"""Celery processes that do not outlive the demo."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Processes:
    def __init__(self, folder: Path) -> None:
        self.log = folder / "celery.log"
        self._running: list[subprocess.Popen[bytes]] = []

    def celery(self, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "celery", "-A", "workers", *arguments]
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._running.append(process)
        return process

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """With its pool, and with no warning."""
        self._running.remove(process)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        for process in list(self._running):
            self.kill(process)
