"""What a slot knows and the database does not yet, in a file that outlives its process.

When many runs are claimed at once, the file says which handlers were entered and what they
answered. So a crash makes only the attempt that was running unknown. The file also keeps the
reports of a process that reaches its time limit while the database is away.

A service has no database, and files its claims under each command's address in place of a run's id.
"""

import fcntl
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

from sagas.core.decide import ending, held
from sagas.core.errors import NotFound
from sagas.core.events import Answer, Outcome, ReconcileResult, Report
from sagas.runtime.engine import Committed, Engine, Proposal
from sagas.runtime.logs import log_damage
from sagas.store.failures import UNAVAILABLE
from sagas.store.records import Format

Ending = ReconcileResult | Report
_ENDING: Format[Ending] = Format(Ending)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass
class Unstored:
    """Of one run: reports, and the tokens of claims that it may hold and that were not entered."""

    endings: list[Ending] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)

    def store(self, engine: Engine, run_id: str) -> Committed:
        known = engine.load(run_id)
        claims = filter(None, (held(known.run, token) for token in self.tokens))
        returned = [ending(*each, Answer(Outcome.HANDED_BACK)) for each in claims]
        proposals = [Proposal(each) for each in (*self.endings, *returned)]
        return engine.commit(run_id, proposals, known, patient=False)


class Journal:
    """A file is locked for as long as its writer lives."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._path = folder, Path()
        self._file: int | None = None
        self._unwritten = ""
        self.in_use = False

    def restart(self, claimed: Iterable[tuple[str, str]]) -> None:
        """With the runs and tokens of a new list of claims, or with none."""
        if self.in_use and self._file is not None:
            os.ftruncate(self._file, 0)
        self.in_use, self._unwritten = False, ""
        self._write("".join(f"claimed {run_id} {token}\n" for run_id, token in claimed))

    def entered(self, run_id: str, token: str) -> None:
        if self.in_use:
            self._write(f"entered {run_id} {token}\n")

    def ended(self, run_id: str, end: Ending) -> None:
        """Written with the next line. Until then the attempt counts as the one that is running."""
        self._unwritten += f"ended {run_id} {_ENDING.dump(end)}\n"

    def close(self, unstored: Mapping[str, Unstored]) -> None:
        """Leaves the file to a worker's main process, if there is anything in it to store."""
        self.restart((run_id, token) for run_id, each in unstored.items() for token in each.tokens)
        for run_id, each in unstored.items():
            for end in each.endings:
                self.ended(run_id, end)
        self._write("")
        if self._file is not None:
            if not self.in_use:
                self._path.unlink(missing_ok=True)
            os.close(self._file)

    def _write(self, lines: str) -> None:
        lines, self._unwritten = self._unwritten + lines, ""
        if not (lines and self._folder):
            return
        try:
            if self._file is None:
                self._file = self._open(self._folder)
            if os.write(self._file, data := lines.encode()) < len(data):
                raise OSError
            self.in_use = True
        except OSError:  # a file that may lack an "entered" line must not be believed
            self._folder, self.in_use = None, False
            if self._file is not None:
                self._path.unlink(missing_ok=True)

    def _open(self, folder: Path) -> int:
        self._path = folder / f"{token_hex(8)}.journal"
        draft = self._path.with_suffix(".new")
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(self._path)
        return file


def folder_for(server: str) -> Path:
    """Shared by this user's workers until the machine restarts, when unsynced lines may be lost."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else token_hex()
    name = sha256(f"{os.getuid()} {boot} {server}".encode()).hexdigest()[:24]
    folder = Path(tempfile.gettempdir(), f"celery-sagas-{name}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    is_private = found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if is_private else Path(tempfile.mkdtemp(prefix="celery-sagas-"))


def recover(engine: Engine, folder: Path) -> None:
    """Stores what is in the files whose writers have ended."""

    def store(found: Mapping[str, Unstored]) -> None:
        for run_id, unstored in found.items():
            try:
                engine.announce([unstored.store(engine, run_id)], wait=False)
            except UNAVAILABLE:
                raise
            except Exception as error:
                if not isinstance(error, NotFound):
                    log_damage(run_id, error)

    drain(folder, store)


def drain(folder: Path, take: Callable[[Mapping[str, Unstored]], None]) -> None:
    """Gives `take` each file whose writer has ended, and deletes it unless that raises."""
    folder.mkdir(mode=0o700, exist_ok=True)  # in case old temporary files were cleaned up
    for path in folder.glob("*.journal"):
        with suppress(BlockingIOError, FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:  # or its writer has given it up meanwhile
                take(_read(file))
                path.unlink()


def _read(lines: Iterable[str]) -> dict[str, Unstored]:
    found: dict[str, Unstored] = defaultdict(Unstored)
    for line in lines:
        if line.endswith("\n"):  # a line that was cut short is one whose handler did not go on
            kind, run_id, rest = line[:-1].split(" ", 2)
            if kind == "claimed":
                found[run_id].tokens.append(rest)
            elif kind == "ended":
                found[run_id].endings.append(_ENDING.load(rest))
            elif rest in found[run_id].tokens:
                found[run_id].tokens.remove(rest)
    return found
