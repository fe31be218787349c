"""A service's client of a saga's inbox. It repeats a request until that is answered."""

import time
from contextlib import suppress
from secrets import token_hex
from time import monotonic
from typing import Any

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Producer, Queue

from sagas.core.errors import SagaError
from sagas.runtime.broker import AS_JSON, connect, hang_up
from sagas.runtime.remote.envelopes import (
    RESPONSES,
    ClaimRequest,
    Envelope,
    Malformed,
    ReplyRequest,
    ReportRequest,
    Request,
    Response,
    inbox_of,
    parse,
)

PATIENCE = 10  # seconds, for a saga's workers to answer
Body = ClaimRequest | ReportRequest | ReplyRequest


class Unanswered(SagaError):
    """No worker of the saga answered in time. It may yet act on the request."""


class RpcClient:
    """For one thread."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection: Any = None

    def ask(self, saga: str, body: Body, without_broker: float = PATIENCE) -> Response:
        """Gives up after `PATIENCE` with a broker that works, or `without_broker` if longer."""
        request_id, began, pause = token_hex(8), monotonic(), 1.0
        give_up = began + PATIENCE
        while (left := give_up - monotonic()) > 0:
            try:
                self._send(saga, request_id, body)
                if response := self._receive(request_id, min(pause, left)):
                    return response
                pause *= 2
            except SoftTimeLimitExceeded:
                break
            except Exception:
                self.close()
                time.sleep(0.2)
                give_up = max(give_up, min(monotonic() + PATIENCE, began + without_broker))
        raise Unanswered(f"no worker of the saga {saga} answered through the broker")

    def tell(self, saga: str, body: Body) -> None:
        with suppress(Exception):
            self._send(saga, token_hex(8), body)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            hang_up(connection)

    def _send(self, saga: str, request_id: str, body: Body) -> None:
        if self._connection is None:
            self._connection = connect(self._app)
            self._name = RESPONSES + token_hex(8)
            own = Queue(self._name, durable=False, exclusive=True, auto_delete=True)
            self._responses = self._connection.SimpleQueue(own, no_ack=True)
        inbox, request = inbox_of(saga), Request(id=request_id, respond_to=self._name, body=body)
        post(self._responses.producer, inbox.name, request, declare=[inbox])

    def _receive(self, request_id: str, seconds: float) -> Response | None:
        end = monotonic() + seconds
        with suppress(self._responses.Empty):
            while (left := end - monotonic()) > 0:
                with suppress(Malformed):
                    response = parse(Response, self._responses.get(timeout=left).body)
                    if response.id == request_id:
                        return response
        return None


def post(producer: Producer, queue: str, envelope: Envelope, **options: Any) -> None:
    producer.publish(envelope.model_dump_json(), queue, exchange="", **AS_JSON, **options)
