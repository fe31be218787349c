"""What a task needs to know of the worker around it, which may be another process."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from sagas.core.events import Finding, Report
from sagas.store.records import Format

STAMP = "sagas_host"


@dataclass(frozen=True)
class Leftover:
    """What a pool process could not store before its time limit: a report, and a claim's token."""

    run_id: str
    token: str  # to hand back, if its commit went through
    report: Report | None = None
    finding: Finding | None = None


_LEFTOVER: Format[Leftover] = Format(Leftover)


@dataclass(frozen=True)
class Host:
    """The worker's main process stamps this on each request."""

    folder: Path  # shared by the worker's processes, and made only when there is something to say
    sends_events: bool = False
    rate_limited: frozenset[str] = frozenset()
    kills_at_time_limit: bool = False
    threads: Executor | None = None  # of a threads pool
    slots: int = 1  # that can work on one message

    @property
    def stopping(self) -> bool:
        return os.access(f"{self.folder}/stopping", os.F_OK)  # Path.exists is 4 times slower

    def begin_stopping(self) -> None:
        self._file("stopping").touch()

    def leave(self, leftover: Leftover) -> None:
        draft = self._file(f"{leftover.token}.draft")
        draft.write_text(_LEFTOVER.dump(leftover))
        draft.rename(draft.with_suffix(".json"))

    def leftovers(self) -> Iterator[tuple[Path, Leftover]]:
        return ((path, _LEFTOVER.load(path.read_text())) for path in self.folder.glob("*.json"))

    def _file(self, name: str) -> Path:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.folder / name
