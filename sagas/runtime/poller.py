"""What a worker's main process does each sweep interval, outside a pool that may be full or stuck.

It wakes each queue whose ready work has not moved. That is all of message recovery: a message that
was lost, revoked or misrouted needs no diagnosis.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from sagas.core.errors import SagaError, SchemaError
from sagas.runtime import coordinator, journal, lifecycle, stalls, subscribing
from sagas.runtime.broker import Broker, BrokerUnavailable
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import WAKE_TASK, Wakeup
from sagas.runtime.remote import commands
from sagas.runtime.remote.inbox import Inbox
from sagas.runtime.scheduler import claimable
from sagas.store.failures import UNAVAILABLE
from sagas.store.leases import Capabilities
from sagas.store.work import Lane

IN_TRANSIT = 0.1  # seconds, in which the message of new work is likely to arrive
SHORTEST_PAUSE = 0.05


@dataclass
class _Backoff:
    """For a lane, while its first row stays the same."""

    first: str
    due_at: float
    delay: float


class Poller:
    def __init__(
        self,
        engine: Engine,
        inbox: Inbox,
        journals: Path,
        rate_limited: Callable[[], Collection[str]],
    ) -> None:
        """`rate_limited` gives the tasks that Celery itself limits."""
        self._engine, self._inbox, self._journals = engine, inbox, journals
        self._rate_limited = rate_limited
        self._backoffs: dict[tuple[str, str], _Backoff] = {}
        self._stalls: set[tuple[str, str, str]] = set()
        self._broadcaster: Broker | None = None
        self._subscribed, self._duties_at, self._checks_at = False, 0.0, 0.0
        self._said: set[str] = set()
        self._pause, self._started_at = 0.0, monotonic()

    def subscribe(self) -> None:
        if not self._subscribed:
            self._engine.check_schema()
            subscribing.register(self._engine)
            self._engine.spread_pauses()
            self._subscribed = True

    def poll(self) -> float:
        """Returns when to do so again. Raises `SchemaError` once this release is too old."""
        engine, now = self._engine, monotonic()
        self._pause = interval = engine.settings.sweep_interval
        duties: list[Callable[[], object]] = []
        if now >= self._checks_at:
            duties += (partial(engine.check_schema, again=True), self._introduce, self._log_stalls)
        duties += (partial(self._wake, queue) for queue in list(self._queues()))
        duties += (
            partial(self._send_commands, queue)
            for queue in {each.policy.queue for each in self._inbox.stubs.values()}
        )
        if now >= self._duties_at:
            self._duties_at = now + 0.9 * interval
            duties += (self._recover, self._inbox.store_kept_reports, self._sweep, self._publish)
        for duty in duties:  # each fails alone
            try:
                with suppress(BrokerUnavailable):
                    duty()
            except UNAVAILABLE:
                break
            except SchemaError:
                raise
            except Exception as error:
                self._say_once(error)
        return max(SHORTEST_PAUSE, min(self._pause, self._duties_at + 0.1 * interval - monotonic()))

    def _queues(self) -> Collection[str]:
        queues: Collection[str] = self._engine.app.amqp.queues.consume_from
        return queues

    def _introduce(self) -> None:
        self.subscribe()
        if (heartbeat := self._engine.heartbeat()).capabilities is None:
            heartbeat.capabilities = self._capabilities
            heartbeat.renew()
        self._checks_at = monotonic() + self._engine.settings.lease / 2

    def _capabilities(self) -> Capabilities:
        engine = self._engine
        known = engine.all_tasks().items()
        return Capabilities(
            list(self._queues()),
            [name for name, info in known if not info.policy.remote],
            self._inbox.served,
            [name for name, info in known if info.policy.remote],
            dict(engine.broker().problems),
            dict(self._inbox.reached),
        )

    def _wake(self, queue: str) -> None:
        engine, limited_by_celery = self._engine, self._rate_limited()
        lanes = claimable(engine, engine.store.work.lanes(queue))
        ready = [(lane, info) for lane, info in lanes if self._has_room(lane, info)]
        timeout, woken = max((info.policy.timeout for _, info in ready), default=0), set()
        for lane, info in ready:
            is_new = lane.now - lane.ready_at < IN_TRANSIT and not info.policy.rate
            name = lane.task if lane.task in limited_by_celery else WAKE_TASK
            if not is_new and self._is_due(lane, 0, engine.settings.lease) and name not in woken:
                woken.add(name)
                message = Wakeup(queue, lane.task, timeout).message(lane.now, name)
                engine.broker().send([message], wait=True)

    def _send_commands(self, queue: str) -> None:
        """A command goes again once the service has come to a later one.

        Without such news only the first goes, as a probe, since a backlog is not a loss.
        """
        engine, lease = self._engine, self._engine.settings.lease
        overtaken = max(0, self._inbox.reached.get(queue, 0) - lease / 4)
        for lane in engine.store.work.lanes(queue):
            info = engine.task(lane.task)
            if info and info.policy.remote and not lane.paused and self._has_room(lane, info):
                commands.send_waiting(engine, lane, overtaken)
                if self._is_due(lane, lease / 2, 3 * lease):
                    commands.send_waiting(engine, lane, lane.now - lease / 2, most=1)

    def _has_room(self, lane: Lane, info: TaskInfo) -> bool:
        if info.lookup or not info.policy.limited:
            return True
        room = self._engine.store.limits.room(lane.task, info.policy)
        # No message tells of a limit that opens, so the next poll comes then.
        self._pause = min(self._pause, room.opens_in if room.opens_in < inf else 0.25)
        return room.claims > 0

    def _is_due(self, lane: Lane, first_delay: float, longest: float) -> bool:
        now, key = monotonic(), (lane.queue, lane.task)
        backoff = self._backoffs.get(key)
        if backoff is None or backoff.first != lane.first:
            delay = first_delay or self._engine.settings.sweep_interval
            backoff = self._backoffs[key] = _Backoff(lane.first, now + first_delay, delay)
        if now < backoff.due_at:
            return False
        backoff.due_at, backoff.delay = now + backoff.delay, min(2 * backoff.delay, longest)
        return True

    def _recover(self) -> None:
        journal.recover(self._engine, self._journals)

    def _sweep(self) -> None:
        engine = self._engine
        age, by = engine.store.leases.last_sweep()
        # Whoever stood in last goes on at the full rate, until the coordinator is back.
        own = engine.heartbeat().id
        if by == own or age > coordinator.STALE_SWEEPS * engine.settings.sweep_interval:
            coordinator.sweep(engine, by=own)

    def _publish(self) -> None:
        self._broadcaster = self._broadcaster or Broker(self._engine.app, confirms=True)
        out_of_time = monotonic() + 1
        while lifecycle.publish_some(self._engine, self._broadcaster) == lifecycle.BATCH:
            if monotonic() > out_of_time:
                break

    def _log_stalls(self) -> None:
        found = stalls.find(self._engine, self._engine.database.execute)
        if monotonic() - self._started_at < stalls.BUSY_LEASES * self._engine.settings.lease:
            # This worker has had no time yet to take the work that was waiting for it.
            found = [each for each in found if each.cause != "not_taken"]
        current = {(each.queue, each.task, each.cause): each for each in found}
        for key in current.keys() - self._stalls:
            logger.warning("%s", current[key])
        self._stalls = set(current)

    def _say_once(self, error: Exception) -> None:
        if (kind := repr(type(error))) not in self._said:
            self._said.add(kind)
            if isinstance(error, SagaError):
                logger.error("%s", error)
            else:
                log_error("a worker's poll failed, and will go on being tried", error)
