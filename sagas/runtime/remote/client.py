"""A service's client of a saga's inbox. It repeats a request until that is answered."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from time import monotonic
from typing import Any

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Consumer, Producer, Queue

from sagas.core.errors import SagaError
from sagas.runtime.broker_connections import connect, hang_up, is_left_behind
from sagas.runtime.remote.envelopes import (
    MAX_LIST,
    RESPONSES,
    ClaimRequest,
    Envelope,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
    in_lists,
    inbox_of,
    parse_list,
)

PATIENCE = 10  # seconds, for a saga's workers to answer
_AS_LINES = {"content_type": "application/jsonl", "content_encoding": "utf-8"}
Body = ClaimRequest | ReportRequest | ReplyRequest


class Unanswered(SagaError):
    """No worker of the saga answered in time. It may yet act on the request."""


class RpcClient:
    """For one thread at a time."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection: Any = None
        self._responses: dict[str, Response] = {}  # by id

    def ask(self, saga: str, body: Body) -> Response:
        [response] = self.ask_all(saga, [body])
        if response is None:
            raise Unanswered(f"no worker of the saga {saga} answered through the broker")
        return response

    def ask_all(
        self,
        saga: str,
        bodies: Sequence[Body],
        riders: Sequence[Body] = (),
        room: int = 0,
        without_broker: float = PATIENCE,
    ) -> list[Response | None]:
        """The responses to `riders`, which go first and are not waited for, and to `bodies`.

        Gives up after `PATIENCE` with a broker that works, or `without_broker` if longer.
        """
        asked = {token_hex(8): body for body in (*riders, *bodies)}
        awaited, responses = set(list(asked)[len(riders) :]), self._responses
        responses.clear()
        began, pause = monotonic(), 1.0
        give_up = began + PATIENCE
        while awaited and (left := give_up - monotonic()) > 0:
            try:
                self._send(saga, {id: asked[id] for id in asked if id not in responses}, room)
                until = monotonic() + min(pause, left)
                while (awaited := awaited - responses.keys()) and (left := until - monotonic()) > 0:
                    with suppress(TimeoutError):
                        self._connection.drain_events(timeout=left)
                pause *= 2
            except SoftTimeLimitExceeded:
                break
            except Exception:
                self.close()
                time.sleep(0.2)
                give_up = max(give_up, min(monotonic() + PATIENCE, began + without_broker))
        return [responses.get(id) for id in asked]

    def tell(self, saga: str, bodies: Sequence[Body]) -> None:
        with suppress(Exception):
            self._send(saga, {token_hex(8): body for body in bodies}, room=0)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            hang_up(connection)

    def _send(self, saga: str, bodies: Mapping[str, Body], room: int) -> None:
        if self._connection and is_left_behind(self._app, self._connection):
            self.close()
        if self._connection is None:
            self._connection = connect(self._app)
            self._name = RESPONSES + token_hex(8)
            own = Queue(self._name, durable=False, exclusive=True, auto_delete=True)
            channel = self._connection.default_channel
            self._producer = Producer(channel, auto_declare=False)
            Consumer(channel, [own], no_ack=True, on_message=self._hear).consume()
        inbox, name = inbox_of(saga), self._name
        requests = (Request(id=id, respond_to=name, body=bodies[id], room=room) for id in bodies)
        post(self._producer, inbox.name, requests, declare=[inbox])

    def _hear(self, message: Any) -> None:
        self._responses |= {each.id: each for each in parse_list(Response, message.body)[0]}


def post(producer: Producer, queue: str, envelopes: Iterable[Envelope], **options: Any) -> None:
    # Twice a list of commands, since their reports ride with the next claims.
    for lines in in_lists((each.model_dump_json() for each in envelopes), 2 * MAX_LIST):
        producer.publish("\n".join(lines), queue, exchange="", **_AS_LINES, **options)
