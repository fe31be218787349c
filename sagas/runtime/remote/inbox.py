"""Answers other services from a thread outside the pool, which they must never wait behind."""

from collections import defaultdict
from contextlib import suppress
from threading import Event
from time import monotonic
from typing import Any

from kombu import Connection, Consumer, Producer, Queue

from sagas.core.cached import cached_property
from sagas.runtime.broker_connections import connect, hang_up, is_left_behind
from sagas.runtime.engine import Engine, TaskInfo
from sagas.runtime.logs import logger
from sagas.runtime.remote import envelopes
from sagas.runtime.remote.batch import Batch
from sagas.runtime.remote.client import post
from sagas.runtime.remote.envelopes import (
    RESPONSES,
    ClaimRequest,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
)
from sagas.runtime.remote.pacing import pacer
from sagas.store.failures import UNAVAILABLE
from sagas.store.outbox import REPORT

# A service has no lease. It counts as alive for this long after it last asked for a claim.
HEARD_FOR = 600
MAX_MESSAGES = 32  # that are decided together
MAX_REQUESTS = 200  # then no further message is taken; a decision soon grows too old to store
# A message that comes this soon had been waiting, so there may be more behind it.
WAS_WAITING = 0.003
NEXT_MESSAGE = 0.001  # seconds for the broker to hand over one that it has


class Inbox:
    def __init__(self, engine: Engine, stopped: Event) -> None:
        self._engine, self._stopped = engine, stopped
        self._seen: dict[tuple[str, str], float] = {}
        self.reached: dict[str, float] = {}  # by queue: when its latest claimed command was sent

    @cached_property
    def stubs(self) -> dict[str, TaskInfo]:
        known = self._engine.all_tasks().items()
        return {name: info for name, info in known if info.policy.remote}

    @property
    def queues(self) -> list[Queue]:
        return [envelopes.inbox_of(saga) for saga in {each.saga for each in self.stubs.values()}]

    @property
    def served(self) -> list[tuple[str, str]]:
        """The queues and tasks that services have lately taken."""
        return [pair for pair, at in list(self._seen.items()) if monotonic() - at < HEARD_FOR]

    def serve(self) -> None:
        while not self._stopped.is_set():
            connection = connect(self._engine.app)
            try:
                self._consume(connection)
            except Exception as error:
                logger.debug("the inbox reconnects (%s)", type(error).__name__)
                self._stopped.wait(0.5)
            finally:
                hang_up(connection)

    def store_kept_reports(self) -> None:
        """Those that have reached a worker without the stub."""
        outbox = self._engine.store.outbox
        if not (kept := outbox.take(REPORT, 100, self.stubs) if self.stubs else {}):
            return
        reports = {id: envelopes.parse(ReportRequest, body) for id, body in kept.items()}
        requests = [
            Request(id=each.token, respond_to=RESPONSES + each.token, body=each)
            for each in reports.values()
        ]
        batch = Batch(self._engine, requests)
        try:
            batch.decide()
        finally:
            batch.follow()
        outbox.drop([id for id, each in reports.items() if each.token in batch.responses])

    def _consume(self, connection: Connection) -> None:
        producer = Producer(connection.default_channel, auto_declare=False)
        heard: list[tuple[Any, list[Request]]] = []

        def hear(message: Any) -> None:
            requests, malformed = envelopes.parse_list(Request, message.body)
            if malformed:
                logger.warning("dropped a malformed message from a service")
            heard.append((message, requests))

        def has_room() -> bool:
            return len(heard) < MAX_MESSAGES and sum(len(e) for _, e in heard) < MAX_REQUESTS

        with Consumer(connection, self.queues, on_message=hear, prefetch_count=MAX_MESSAGES):
            while not (self._stopped.is_set() or is_left_behind(self._engine.app, connection)):
                with suppress(TimeoutError):
                    began = monotonic()
                    if not heard:
                        connection.drain_events(timeout=1)
                    is_busy = monotonic() - began < WAS_WAITING
                    while is_busy and has_room():
                        connection.drain_events(timeout=NEXT_MESSAGE)
                # On RabbitMQ, more may be heard while the responses are published.
                taken, heard[:] = heard[:], []
                if requests := [each for _, some in taken for each in some]:
                    self._answer(requests, producer)
                for message, _ in taken:
                    message.ack()

    def _answer(self, requests: list[Request], producer: Producer) -> None:
        for request in requests:
            self._note(request)
        batch = Batch(self._engine, requests)
        try:
            self._outlast_the_database(batch)
            responses: dict[str, dict[str, Response]] = defaultdict(dict)
            for request in requests:
                if response := batch.responses.get(request.id):
                    responses[request.respond_to][request.id] = response
            for queue, some in responses.items():
                post(producer, queue, some.values(), delivery_mode=1)
        finally:
            batch.follow()  # only now, since a handler waits for its grant

    def _outlast_the_database(self, batch: Batch) -> None:
        while True:
            try:
                return batch.decide()
            except UNAVAILABLE:
                if self._stopped.wait(0.5):
                    raise

    def _note(self, request: Request) -> None:
        """What it shows of its service."""
        body = request.body
        if isinstance(body, ReplyRequest) or not (
            info := self.stubs.get(task := body.address.task)
        ):
            return
        policy = info.policy
        if request.room:
            pacer().note_room(policy.remote_lookup if info.lookup else policy.remote, request.room)
        if isinstance(body, ClaimRequest):
            queue = policy.queue
            self.reached[queue] = max(body.sent_at, self.reached.get(queue, 0))
            self._seen[queue, task] = monotonic()
