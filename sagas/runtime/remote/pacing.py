"""When commands wait for others to share a list, and how long that list may be."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from threading import Lock
from time import monotonic

from sagas.core.events import Work
from sagas.runtime.broker import BURST, LINGER, Bursts
from sagas.runtime.remote.envelopes import MAX_LIST
from sagas.runtime.threads import Background, PerProcess

# Fewer than for wake-ups, since a caller that sends each command alone may never reach that rate.
COMMAND_BURST = 3
LONGEST_LINGER = 0.25  # seconds
BACKLOG_SHARE = 0.25  # of the time that a command would wait in its queue anyway


class Pacer:
    """Only a process that reads an inbox hears from services. Any other knows only of bursts."""

    def __init__(self) -> None:
        self._lock, self._bursts = Lock(), Bursts(COMMAND_BURST)
        self._thread = PerProcess(partial(Background, "sagas-commands"))
        self._held: dict[str, list[Work]] = {}  # by task
        self._came_at: dict[str, float] = {}  # by task: its latest command
        self._room: dict[str, int] = {}  # by participant
        self._waits: dict[str, tuple[float, float]] = {}  # by queue: how long, and as of when

    def note_room(self, participant: str, room: int) -> None:
        self._room[participant] = room

    def note_wait(self, queue: str, seconds: float) -> None:
        """From the sending of a command to its claim."""
        self._waits[queue] = seconds, monotonic()

    def room_for(self, participant: str, count: int) -> int:
        """Until its service has said how quick it is, a few commands each go alone."""
        return self._room.get(participant, MAX_LIST if count > BURST else 1)

    def hold_back(self, ready: Sequence[Work], send: Callable[[list[Work]], None]) -> list[Work]:
        """Returns those that are to go now. The others are given to `send` soon."""
        due: list[Work] = []
        by_task: dict[str, list[Work]] = defaultdict(list)
        for work in ready:
            by_task[work.task].append(work)
        with self._lock:
            for task, some in by_task.items():
                if not (seconds := self._linger(some[0], len(some))):
                    due += some
                    continue
                if task not in self._held:
                    self._thread().call_later(seconds, partial(self._release, task, send))
                self._held.setdefault(task, []).extend(some)
                if len(self._held[task]) >= MAX_LIST:
                    due, self._held[task] = due + self._held[task], []
        return due

    def _linger(self, work: Work, count: int) -> float:
        now, came_at = monotonic(), self._came_at.get(work.task, -inf)
        in_burst, self._came_at[work.task] = self._bursts.add(work.task, count), now
        if self._room.get(work.remote) == 1:
            return 0
        # A service that is kept busy by lone commands never reports fast enough for a burst.
        waited, as_of = self._waits.get(work.queue, (0, -inf))
        seconds = min(BACKLOG_SHARE * waited, LONGEST_LINGER)
        if seconds > LINGER and now - min(as_of, came_at) < LONGEST_LINGER:
            return seconds
        return LINGER if (in_burst or work.task in self._held) and count <= BURST else 0

    def _release(self, task: str, send: Callable[[list[Work]], None]) -> None:
        with self._lock:
            held = self._held.pop(task)
        send(held)


pacer = PerProcess(Pacer)
