"""Talks to the broker from a thread of its own, so that a frozen broker holds nobody for long.

Sending is best effort. The work is in the database, where workers also look by themselves.
"""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Lock
from time import monotonic
from typing import Any, TypeVar

from celery import Celery
from celery.events import Event, get_exchange
from celery.utils.time import utcoffset
from kombu import Exchange, Producer
from kombu.serialization import prepare_accept_content

from sagas.core.errors import ConfigurationError
from sagas.core.events import Work
from sagas.runtime.broker_connections import connect, hang_up, is_left_behind
from sagas.runtime.logs import logger
from sagas.runtime.messages import QUEUE, SENT_AT, TaskMessage, Wakeup, message_for
from sagas.runtime.threads import Background

T = TypeVar("T")

PATIENCE = 1.0  # the longest that a caller waits
CHUNK = 100
# Above the timeout, so that an attempt can finish late and say so before its process is ended.
SOFT_LIMIT_MARGIN = 5
HARD_LIMIT_MARGIN = 8
# Past BURST messages for a queue within LINGER, work shares one wake-up every WAKE_EVERY.
BURST = 8
LINGER = 0.04
WAKE_EVERY = 0.015
MAX_EVENTS = 10_000  # then the oldest are dropped
EVENTS_PER_MESSAGE = 500
AS_JSON = {"content_type": "application/json", "content_encoding": "utf-8"}
UNREACHABLE = "the broker cannot be reached"


class BrokerUnavailable(Exception):
    pass


class Bursts:
    """Tells when there is too much for a queue to send each its own message."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._recent: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=size))

    def add(self, queue: str, count: int) -> bool:
        """Returns whether the queue was in a burst before these."""
        recent, now = self._recent[queue], monotonic()
        in_burst = len(recent) == self._size and now - recent[0] < LINGER
        recent.extend([now] * min(count, self._size))
        return in_burst


class Broker:
    def __init__(self, app: Celery, confirms: bool = False) -> None:
        """With `confirms`, RabbitMQ acknowledges each message."""
        self._app, self._confirms = app, confirms
        self.problems: dict[str, str] = {}  # why the last message did not go, by queue
        self._thread, self._lock = Background("sagas-broker"), Lock()
        self._producer: Producer | None = None
        self._declared: set[str] = set()
        self._busy_since: float | None = None
        self._failing = False
        self._bursts = Bursts(BURST)
        self._lingering: dict[str, Wakeup] = {}
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        self._events_due = False

    def announce(self, ready: Sequence[Work], at: float, wait: bool, named: bool = True) -> None:
        """At a low rate each has a message of its own. In a burst they share a wake-up."""
        by_queue: dict[str, list[Work]] = defaultdict(list)
        for work in ready:
            by_queue[work.queue].append(work)
        messages = []
        with self._lock:
            for queue, some in by_queue.items():
                wakeup = Wakeup(queue, some[0].task, max(each.timeout for each in some))
                if self._bursts.add(queue, len(some)):
                    self._linger(wakeup, at)
                elif len(some) > BURST or not named:
                    messages.append(wakeup.message(at))
                else:
                    messages += (message_for(each, at) for each in some)
        self.send(messages, wait)

    def send(self, messages: Sequence[TaskMessage], wait: bool = False) -> list[TaskMessage]:
        """With `wait`, returns those that may not have gone."""
        failed: list[TaskMessage] = []
        for start in range(0, len(messages), CHUNK):
            publish = partial(self._publish, messages[start : start + CHUNK])
            try:
                future = self._submit(publish)
                failed += self._result(future) if wait else []
            except BrokerUnavailable:
                self.problems |= {each.queue: UNREACHABLE for each in messages[start:]}
                return [*failed, *messages[start:]]
        return failed

    def backlog(self, queue: str) -> int:
        def count(producer: Producer) -> int:
            self._declare(queue, producer)
            with suppress(*producer.connection.channel_errors):  # Redis has no empty queues
                return int(producer.channel.queue_declare(queue, passive=True).message_count)
            return 0

        return self._result(self._submit(count))

    def send_event(self, hostname: str, kind: str, **fields: Any) -> None:
        """Tells Flower. Events go in lists, so they are never much to wait behind."""
        own = {"hostname": hostname, "utcoffset": utcoffset(), "pid": os.getpid()}
        self._events.append(Event(kind, clock=self._app.clock.forward(), **own, **fields))
        if not self._events_due:
            self._events_due = True
            self._thread.call_later(LINGER, self._send_events)

    def broadcast(self, name: str, events: Callable[[], Sequence[tuple[str, str, str]]]) -> None:
        """Takes each event's routing key, id and JSON. Raises unless the broker has them all."""
        topic = Exchange(name, "topic")

        def publish(producer: Producer) -> None:
            bindings = getattr(producer.channel, "get_table", None)
            if bindings and not bindings(name):  # as on Redis, where the sender does the routing
                return
            for key, event_id, body in events():
                options = {"exchange": topic, "declare": [topic], "message_id": event_id}
                producer.publish(body, key, **AS_JSON, **options)

        self._result(self._submit(publish))

    def _linger(self, wakeup: Wakeup, at: float) -> None:
        def send() -> None:
            with self._lock:
                due = self._lingering.pop(wakeup.queue)
            self.send([due.message(at + WAKE_EVERY)])

        if (earlier := self._lingering.get(wakeup.queue)) is None:
            self._thread.call_later(WAKE_EVERY, send)
        self._lingering[wakeup.queue] = max(earlier or wakeup, wakeup, key=lambda w: w.timeout)

    def _send_events(self) -> None:
        def publish(producer: Producer) -> None:
            conf = self._app.conf
            exchange = get_exchange(producer.connection, name=conf.event_exchange)
            options = {"serializer": conf.event_serializer, "delivery_mode": 1}
            producer.publish(
                events, "task.multi", exchange=exchange.name, declare=[exchange], **options
            )

        self._events_due = False
        events = [self._events.popleft() for _ in range(min(len(self._events), EVENTS_PER_MESSAGE))]
        if events:
            self._serve(publish, Future())
        if self._events and not self._events_due:
            self._events_due = True
            self._thread.call_later(0, self._send_events)

    def _publish(self, messages: Sequence[TaskMessage], producer: Producer) -> list[TaskMessage]:
        """Returns those whose queue has refused them, so that each queue fails alone."""
        app, refused = self._app, []
        for each in messages:
            # No `expires`: an expired id is dropped as revoked when it is sent again.
            task = app.amqp.as_task_v2(
                each.id,
                each.name,
                each.args,
                root_id=each.root_id,
                soft_time_limit=each.timeout + SOFT_LIMIT_MARGIN,
                time_limit=each.timeout + HARD_LIMIT_MARGIN,
                ignore_result=True,
                argsrepr=repr(each.args),
                kwargsrepr="{}",
            )
            task.headers.update({SENT_AT: repr(each.sent_at), QUEUE: each.queue})
            task.body[2].update(each.hidden)
            try:
                queue = self._declare(each.queue, producer)
                # Without Celery's signals, whose handlers would add one run's headers.
                producer.publish(
                    task.body,
                    exchange="",
                    routing_key=queue.name,
                    serializer=serializer_of(app),
                    compression=app.conf.task_compression,
                    delivery_mode=app.conf.task_default_delivery_mode,
                    headers=task.headers,
                    **task.properties,
                )
                self.problems.pop(each.queue, None)
            except producer.connection.channel_errors as error:
                problem = f"the broker refuses the queue ({type(error).__name__})"
                if self.problems.get(each.queue) != problem:
                    logger.warning("cannot send to %s: %s", each.queue, problem)
                self.problems[each.queue] = problem
                refused.append(each)
        return refused

    def _declare(self, name: str, producer: Producer) -> Any:
        """A queue that exists is left as it is, whatever arguments its owner gave it."""
        # Not added to the app's own, or its workers would read another service's queue.
        queues, connection = self._app.amqp.queues, producer.connection
        queue = queues.get(name) or queues.new_missing(name)
        if name not in self._declared:
            try:
                with connection.channel() as channel:  # which an error closes
                    channel.queue_declare(name, passive=True)
            except connection.channel_errors:
                with connection.channel() as channel:
                    queue(channel).declare()
            self._declared.add(name)
        return queue

    def _submit(self, job: Callable[[Producer], T]) -> "Future[T]":
        busy_since = self._busy_since
        if busy_since is not None and monotonic() - busy_since > PATIENCE:
            raise BrokerUnavailable
        future: Future[T] = Future()
        self._thread.call_later(0, partial(self._serve, job, future))
        return future

    def _result(self, future: "Future[T]") -> T:
        try:
            return future.result(PATIENCE)
        except TimeoutError:
            raise BrokerUnavailable from None

    def _serve(self, job: Callable[[Producer], T], future: "Future[T]") -> None:
        self._busy_since = monotonic()
        try:
            result = self._attempt(job)
        except Exception as error:
            if not self._failing:
                message = "cannot reach the broker (%s); work waits in the database"
                logger.warning(message, type(error).__name__)
            self._failing, self._busy_since = True, None
            future.set_exception(BrokerUnavailable())
        else:
            self._failing, self._busy_since = False, None
            future.set_result(result)

    def _attempt(self, job: Callable[[Producer], T]) -> T:
        reused = self._producer is not None
        try:
            if self._producer is None:
                connection = connect(self._app, confirm_publish=self._confirms)
                self._producer = Producer(connection.default_channel, auto_declare=False)
                self._declared.clear()
            elif is_left_behind(self._app, self._producer.connection):
                raise BrokerUnavailable
            return job(self._producer)
        except Exception:
            broken, self._producer = self._producer, None
            if broken:
                hang_up(broken.connection)
            if not reused:
                raise
        return self._attempt(job)  # the connection was from before a restart or a failover


def serializer_of(app: Celery) -> str:
    """Our messages hold only text and numbers, so whichever the workers accept will do."""
    accepted = prepare_accept_content(app.conf.accept_content)
    for name in ("json", app.conf.task_serializer):
        if accepted is None or prepare_accept_content([name]) <= accepted:
            return str(name)
    raise ConfigurationError("accept_content must include json or the task_serializer")
