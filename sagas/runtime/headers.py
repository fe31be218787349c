"""The task headers of a run: taken from its start, and given to each of its attempts.

Projects carry a tenant or a request id in them. Our own messages have none, since a message wakes
a worker for any run.
"""

from typing import Any

from celery import Celery, signals
from kombu.utils import json

from sagas.core.errors import InvalidInput
from sagas.core.run import RunState
from sagas.definition.limits import MAX_DEPTH, check_shape

MAX_BYTES = 16 * 1024  # each commit of the run writes them again


def capture(app: Celery, task: str, task_id: str, queue: str, given: dict[str, Any]) -> str:
    """`given`, and what the project's signal handlers would add if that task were published now."""
    if signals.before_task_publish.receivers:
        headers, properties, body, _ = app.amqp.as_task_v2(task_id, task)
        celerys, route = set(headers), {"exchange": "", "routing_key": queue}
        message = {"sender": task, "body": body, "headers": headers, **route}
        headers.update(given)
        signals.before_task_publish.send(
            **message, properties=properties, declare=[], retry_policy={}
        )
        signals.after_task_publish.send(**message)
        given = {name: value for name, value in headers.items() if name not in celerys}
    if not given:
        return ""
    try:
        check_shape(given, MAX_BYTES, "a header")
    except InvalidInput:  # whose message is for a value, and names another setting
        raise InvalidInput(
            f"the task headers must be JSON within the limit of {MAX_BYTES:,} bytes and "
            f"{MAX_DEPTH} levels"
        ) from None
    try:
        text: str = json.dumps(given)
    except (TypeError, ValueError):
        raise InvalidInput(f"the task headers {', '.join(given)} must hold only JSON") from None
    if len(text) > MAX_BYTES:
        raise InvalidInput(f"the task headers are larger than the limit of {MAX_BYTES:,} bytes")
    return text


def stored_in(run: RunState) -> str:
    trace = run.progress.trace
    return run.progress.headers or (trace and json.dumps({"traceparent": trace}))


def decoded(stored: str) -> dict[str, Any]:
    return json.loads(stored) if stored else {}
