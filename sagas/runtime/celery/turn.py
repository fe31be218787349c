"""What a slot does with a message: whichever it is, it takes a turn on that message's queue."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from threading import current_thread, main_thread
from time import monotonic
from typing import Any
from uuid import UUID

from celery import Task
from celery.exceptions import Ignore

from sagas.core import keys
from sagas.core.decide import is_queued
from sagas.core.events import Answer, Work
from sagas.runtime.async_worker import AsyncWorker
from sagas.runtime.attempts import Job
from sagas.runtime.celery import events, in_place, internals, time_limits
from sagas.runtime.celery.host import Host
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.executor import Executor, Slot
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import (
    QUEUE,
    SENT_AT,
    WAKE_TASK,
    Wakeup,
)
from sagas.runtime.scheduler import Scheduler
from sagas.store.failures import UNAVAILABLE
from sagas.store.work import Ready

PROMPT = 0.25  # a message that arrives within this time has found an idle slot
STALE = 0.5
JUST_NOW = 0.2
MAX_HOPS = 10
MAX_SPREAD = 4


class Process:
    """What the slots of one pool process share."""

    def __init__(self, engine: Engine) -> None:
        self.scheduler = Scheduler(engine)
        self.async_worker = AsyncWorker(engine, self.scheduler)
        self.tasks: Mapping[str, Task] = engine.app.tasks  # which takes a lock at each use
        # By queue: when a turn last ran out and sent a wake-up, on the database's clock.
        self.handed_on_at: dict[str, float] = {}
        self.turns: set[Turn] = set()
        self.pool: Any = None  # the worker's, if its slots are threads or greenlets of this process
        self.invited: set[Turn] = set()  # which wait for one of those
        self._spread_at: deque[float] = deque(maxlen=MAX_SPREAD)

    def may_spread(self) -> bool:
        """A few wake-ups reach the other workers, each of which sends more."""
        now, times = monotonic(), self._spread_at
        if is_allowed := not self.pool or len(times) < MAX_SPREAD or now - times[0] > PROMPT:
            times.append(now)
        return is_allowed


class Turn:
    def __init__(self, engine: Engine, process: Process, task: Task, request: Any) -> None:
        self._engine, self._task, self._request = engine, task, request
        args, kwargs = request.args, request.kwargs
        self._process = process
        self._scheduler = self._process.scheduler
        self._host: Host = internals.stamp_of(request)
        self._sent_at = float(request.get(SENT_AT) or 0)
        self._named: Work | None = None
        self._ended: in_place.Ended | None = None  # the attempt that the message names
        if len(args) == len(Wakeup._fields):
            queue, wanted, timeout, spreads, hops = args
            self._wakeup = Wakeup(queue + "", wanted + "", float(timeout), bool(spreads), int(hops))
            if not (0 <= self._wakeup.timeout < inf and self._wakeup.hops >= 0):
                raise ValueError
        else:
            run_id, operation, number = args
            saga, lookup = keys.saga_of(task.name), keys.is_lookup(task.name)
            fits = keys.task_name(saga, operation, lookup) == task.name and type(number) is int
            if not (fits and str(UUID(run_id)) == run_id and (info := engine.task(task.name))):
                raise ValueError
            queue, timeout = request.get(QUEUE) or info.policy.queue, info.policy.timeout
            self._named = Work(run_id, saga, operation, lookup, number, queue + "", timeout)
            self._wakeup = Wakeup(queue, task.name, timeout)
        if kwargs or not isinstance(self._host, Host):
            raise ValueError
        self._queue = self._wakeup.queue
        hard, soft = request.timelimit or (None, None)
        self._hard_limit: float | None = hard
        self._ends_at = monotonic() + (soft or hard or inf) if self._host.has_time_limits else inf
        self._spreads = self._wakeup.spreads
        self._has_async = engine.settings.async_concurrency > 1
        self._excluded = self._host.rate_limited - {task.name}

    def take(self) -> str:
        self._process.turns.add(self)
        self._process.invited.discard(self)
        try:
            if self._engine.task(self._wakeup.task) is None:
                pass_on(self._engine, self._wakeup, self._sent_at)
            self._wake_async()
            if not self._is_redundant():
                self._work()
        except UNAVAILABLE:
            pass  # the worker's poll wakes the queue again
        except Exception as error:
            log_error(f"a turn on the queue {self._queue} was cut short", error)
        finally:
            self._process.turns.discard(self)
        if self._ended:
            return self._ended.shown()
        if self._named:
            logger.info("the message %s is skipped; its attempt runs under another", self._named.id)
            if self._host.sends_events:
                raise Ignore  # or Flower would show this in place of that attempt's own outcome
        return "skipped" if self._named else "done"

    def _takes(self, task: str, info: TaskInfo) -> bool:
        return task not in self._excluded and not self._is_for_async(task, info)

    def _is_for_async(self, task: str, info: TaskInfo) -> bool:
        return self._engine.runs_beside_the_pool(info) and task not in self._host.rate_limited

    def _wake_async(self) -> None:
        concurrency = self._engine.settings.async_concurrency
        if concurrency == 1:
            return
        self._scheduler.lanes(self._queue, since=monotonic())
        if self._scheduler.has_more(self._queue, self._is_for_async):
            slot = Slot(
                [self._queue],
                concurrency=concurrency * self._host.slots,
                takes=self._is_for_async,
                stopping=lambda: self._host.stopping,
                as_task=self._as_task,
                wrap=internals.with_current_task,
                on_backlog=self._spread,
                journals=self._host.journals,
            )
            if not self._process.async_worker.wake(slot):  # another process may have room
                pass_on(self._engine, self._wakeup, self._sent_at)

    def _is_redundant(self) -> bool:
        """Old messages would each take a turn, one after another, ahead of the project's tasks.

        The wake-up that the last turn sent stands for them.
        """
        handed_on_at, now = self._process.handed_on_at.get(self._queue, 0), self._scheduler.now()
        is_old = self._sent_at < min(handed_on_at, now - STALE)
        return is_old and now - handed_on_at < JUST_NOW and not self._is_limited_by_celery

    @property
    def _is_limited_by_celery(self) -> bool:
        return self._task.name in self._host.rate_limited

    def _work(self) -> None:
        named, first = self._named, None
        if named and (seen := self._scheduler.load(named.run_id)):
            is_waiting = seen.run.plan.saga == named.saga and self._engine.store.reads.with_items(
                seen.run, lambda: is_queued(seen.run, named)
            )
            # After a wait, or in a backlog, other work may have a better right to the slot.
            in_backlog = seen.now - self._process.handed_on_at.get(self._queue, 0) < STALE
            if is_waiting and seen.now - self._sent_at < PROMPT and not in_backlog:
                info = self._engine.task(named.task)
                if info and self._takes(named.task, info) and not info.policy.limited:
                    first = Ready(seen, named.task, named.operation, named.number)
        slot = Slot(
            [self._queue],
            self._ends_at,
            takes=self._takes if self._excluded or self._has_async else lambda task, info: True,
            is_awaited=internals.has_waiting_tasks,
            stopping=lambda: self._host.stopping,
            as_task=self._as_task,
            on_backlog=self._spread,
            journals=self._host.journals,
            single=self._task.name if self._is_limited_by_celery else None,
        )
        executor = Executor(self._engine, self._scheduler, slot)
        executor.run(first)
        if executor.is_over() or self._is_limited_by_celery:
            self._hand_on()

    def _spread(self) -> None:
        """Each of these that finds an idle slot sends more, until all slots are busy."""
        if self._spreads and self._scheduler.now() - self._sent_at < PROMPT:
            self._invite_idle_slots()
            if self._process.may_spread():
                self._wake(2, spreads=True)
        self._spreads = False

    def _invite_idle_slots(self) -> None:
        """A message for each would cost as much as a run."""
        process, now = self._process, repr(self._scheduler.now())
        idle = self._host.slots - len(process.turns) - len(process.invited)
        for _ in range(min(idle, MAX_SPREAD) if process.pool else 0):
            request = internals.copy_of(self._request, args=self._wakeup, **{SENT_AT: now})
            turn = Turn(self._engine, process, process.tasks[WAKE_TASK], request)
            process.invited.add(turn)
            if not internals.give_to_a_slot(process.pool, turn.take, self._hard_limit):
                process.invited.discard(turn)

    def _hand_on(self) -> None:
        """To the back of the queue, so that the tasks which have come meanwhile go first."""
        if self._wake(1, spreads=False):
            self._process.handed_on_at[self._queue] = self._scheduler.now()

    def _wake(self, count: int, spreads: bool) -> bool:
        lanes = self._scheduler.lanes(self._queue)
        lanes = [each for each in lanes if each[0].task not in self._excluded]
        if lanes:
            timeout, task = max(info.policy.timeout for _, info in lanes), lanes[0][0].task
            name = task if task in self._host.rate_limited else WAKE_TASK
            wakeup, now = Wakeup(self._queue, task, timeout, spreads), self._scheduler.now()
            self._engine.broker().send([wakeup.message(now, name) for _ in range(count)])
        return bool(lanes)

    def _as_task(self, job: Job, perform: Callable[[], Answer]) -> None:
        if self._host.can_interrupt and (info := self._engine.task(job.task)) and info.existing:
            if current_thread() is main_thread():
                perform = partial(time_limits.enforced, info.existing, perform)
        task, hostname = self._process.tasks[job.task], self._request.hostname
        is_named = self._named and not self._ended and job.id == self._named.id
        parent_id = None if is_named else self._request.id
        run = partial(in_place.run_job, task, job, perform, hostname=hostname, parent_id=parent_id)
        if is_named:  # the worker sends its events
            self._ended = run()
        elif self._host.sends_events:
            args = repr((job.run.id, job.operation, job.claim.number))
            fields = {"name": job.task, "args": args, "root_id": job.run.id, "parent_id": parent_id}
            events.telling(self._engine.broker(), run, hostname, job.id, **fields)
        else:
            run()


def pass_on(engine: Engine, wakeup: Wakeup, sent_at: float) -> None:
    """From a worker that lacks the task, or room for it. Another on the same queue may not."""
    if wakeup.hops < MAX_HOPS:
        engine.broker().send([wakeup._replace(hops=wakeup.hops + 1).message(sent_at)])
