"""Which ready work a process takes next, and the statements that its slots share."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from math import inf

from sagas.core.run import RunState
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.group_commit import GroupCommit
from sagas.runtime.logs import log_damage
from sagas.store.changes import Change
from sagas.store.failures import describe_error
from sagas.store.reads import Snapshot
from sagas.store.work import RESERVED_FOR, Lane, Ready

FRESH_FOR = 0.1  # seconds, for which a list of lanes is used again
GIVE_WAY_EVERY = 0.05
PREFETCH_SECONDS = 0.05  # a process reserves as many rows ahead as it has taken in this time
MAX_PREFETCHED = 32


class _Prefetched:
    """Of one lane, for slots that claim one run at a time. Other workers soon see it again."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._rows: deque[tuple[float, Ready]] = deque()  # each with when its reservation lapses
        self._taken_at: deque[float] = deque(maxlen=MAX_PREFETCHED)

    def wanted(self, now: float) -> int:
        times = list(self._taken_at)
        return len(times) - bisect(times, now - PREFETCH_SECONDS)

    def keep(self, rows: Iterable[Ready], now: float) -> None:
        self._rows += [(now + RESERVED_FOR, each) for each in rows]

    def take(self, now: float) -> list[Ready]:
        with suppress(IndexError):
            while (row := self._rows.popleft())[0] <= now:
                pass
            self.note_taken(now)
            return [row[1]]
        return []

    def note_taken(self, now: float) -> None:
        self._taken_at.append(now)

    def __bool__(self) -> bool:
        return bool(self._rows)


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._timer = engine, engine.database.timer
        self._durations: dict[str, float] = {}
        self._lanes: dict[str, tuple[float, list[Lane]]] = {}
        self._prefetched: dict[str, dict[str, _Prefetched]] = defaultdict(dict)  # by queue and task
        self._served: dict[str, int] = {}  # when each saga and each task last was
        self._claims = count(1)
        self._gave_way_at = -inf
        self._clock = 0.0  # the database's, less ours
        self._list = GroupCommit(self._list_together)
        self._reserve = GroupCommit(self._reserve_together)
        self.save = GroupCommit(self._save_together)
        self.load = GroupCommit(self._load_together)

    def now(self) -> float:
        """The database's time, once this process has seen some work."""
        return self._clock + self._timer()

    def note_duration(self, task: str, seconds: float) -> None:
        self._durations[task] = 0.8 * self._durations.get(task, seconds) + 0.2 * seconds

    def duration(self, task: str) -> float:
        """A task that has not run in this process may be slow."""
        return self._durations.get(task, inf)

    def listed_at(self, queue: str) -> float:
        return self._lanes.get(queue, (-inf, []))[0]

    def lanes(self, queue: str, since: float = -inf) -> list[tuple[Lane, TaskInfo]]:
        """Those that this process can work on, best first, as listed after `since`.

        Compensations, voids and reconcilers go first, and then priority counts. Sagas take turns,
        each with its oldest run or, where tenants take turns, with each of its steps.
        """
        listed_at = self.listed_at(queue)
        is_old = (age := self._timer() - listed_at) > FRESH_FOR
        # While one thread lists them again, the others need not wait for that.
        if listed_at < since or (is_old and (age > 3 * FRESH_FOR or not self._list.is_busy)):
            self._list(queue)
        return sorted(
            self._known(queue),
            key=lambda each: (
                not each[1].urgent,
                each[0].priority,
                self._served.get(each[1].saga, 0),
                self._served.get(each[0].task, 0) if each[0].has_tenants else 0,
                each[0].first,
            ),
        )

    def reserve(self, queue: str, room_for: Callable[[str, TaskInfo], int]) -> list[Ready]:
        """From the best lane that has work, as many as there is room for."""
        began = self._timer()
        for fresh in (False, True):
            if fresh and self.listed_at(queue) >= began:
                break
            lanes = self.lanes(queue, began if fresh else -inf)
            for lane, info in lanes:
                most = room_for(lane.task, info)
                if lane.number > 1 and not info.can_share_a_loop:
                    most = min(most, 1)
                if most and info.policy.limited and not info.lookup:
                    most = min(1, self._engine.store.limits.room(lane.task, info.policy).claims)
                if not most:
                    continue
                self._served[info.saga] = self._served[lane.task] = next(self._claims)
                if len(found := self._take(lane, info, most)) < most:
                    listed_at, listed = self._lanes[queue]
                    self._lanes[queue] = listed_at, [each for each in listed if each != lane]
                if found:
                    return found
        return []

    def has_more(self, queue: str, takes: Callable[[str, TaskInfo], bool]) -> bool:
        """As far as the last claims have shown."""
        return any(takes(lane.task, info) for lane, info in self._known(queue))

    def others_wait(
        self, queue: str, run: RunState, takes: Callable[[str, TaskInfo], bool]
    ) -> bool:
        """Whether ready work has as good a right to a slot as a run that has had one for long."""

        def has_a_right(lane: Lane, info: TaskInfo) -> bool:
            if info.urgent or lane.priority != run.progress.priority:
                return info.urgent or lane.priority < run.progress.priority
            return info.saga != run.plan.saga or lane.has_tenants

        return any(
            has_a_right(lane, info) and takes(lane.task, info)
            for lane, info in self.lanes(queue)
            if not info.policy.limited  # which may have no room
        )

    def may_give_way(self, is_awaited: bool) -> bool:
        """A process's slots end their turns one by one, since each that does costs a message.

        They do so less often while no task is known to wait for a slot.
        """
        now = self._timer()
        if is_time := now - self._gave_way_at >= GIVE_WAY_EVERY * (1 if is_awaited else 10):
            self._gave_way_at = now
        return is_time

    def set_aside(self, run_id: str, error: Exception) -> None:
        log_damage(run_id, error)
        self._engine.store.work.set_aside(
            run_id, f"its first run cannot be read or changed ({describe_error(error)})"
        )

    def _known(self, queue: str) -> Iterator[tuple[Lane, TaskInfo]]:
        lanes = {
            each.lane.task: each.lane for each in list(self._prefetched[queue].values()) if each
        }
        lanes |= {each.task: each for each in self._lanes.get(queue, (0, []))[1]}
        return claimable(self._engine, lanes.values())

    def _take(self, lane: Lane, info: TaskInfo, most: int) -> list[Ready]:
        prefetched = self._prefetched[lane.queue].setdefault(lane.task, _Prefetched(lane))
        prefetched.lane, now = lane, self._timer()
        found = prefetched.take(now)
        while len(found) < most and prefetched:
            found += prefetched.take(now)
        if len(found) < most:
            ahead = prefetched.wanted(now) if most == 1 and not info.policy.limited else 0
            found += self._reserve((lane, most - len(found), ahead))
            if found:
                prefetched.note_taken(now)
        return found

    def _list_together(self, queues: list[str]) -> list[list[Lane]]:
        found = {}
        for queue in dict.fromkeys(queues):
            listed_at = self._timer()
            found[queue] = self._engine.store.work.lanes(queue)
            for lane in found[queue][:1]:
                self._clock = lane.now - listed_at
            self._lanes[queue] = listed_at, found[queue]
        return [found[queue] for queue in queues]

    def _reserve_together(self, asked: list[tuple[Lane, int, int]]) -> list[list[Ready]]:
        """Each asks for so many rows of a lane, and so many more to prefetch."""
        now, lanes = self._timer(), {lane[:2]: lane for lane, _, _ in asked}
        totals = {lane[:2]: ahead for lane, _, ahead in asked}
        for lane, most, _ in asked:
            totals[lane[:2]] += most
        reserve = self._engine.store.work.reserve
        found = {key: iter(reserve(lanes[key], totals[key], self.set_aside)) for key in lanes}
        shares = [list(islice(found[lane[:2]], most)) for lane, most, _ in asked]
        for (queue, task), rest in found.items():
            self._prefetched[queue][task].keep(rest, now)
        return shares

    def _save_together(self, asked: list[list[Change]]) -> list[list[float | None]]:
        commits, changes = self._engine.store.commits, [each for some in asked for each in some]
        if len(changes) == 1:
            return [[commits.save(each, patient=False) for each in some] for some in asked]
        times = iter(commits.save_together(changes))
        return [list(islice(times, len(some))) for some in asked]

    def _load_together(self, ids: list[str]) -> list[Snapshot | None]:
        found = self._engine.store.reads.load(set(ids), on_damage=self.set_aside)
        for each in found.values():
            self._clock = each.now - each.read_at
        return [found.get(run_id) for run_id in ids]


def claimable(engine: Engine, lanes: Iterable[Lane]) -> Iterator[tuple[Lane, TaskInfo]]:
    for lane in lanes:
        if not lane.paused and (info := engine.task(lane.task)) and not info.policy.remote:
            yield lane, info
