"""The task messages that we send."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from sagas.core.events import Work

WAKE_TASK = "sagas.wake"
SENT_AT, QUEUE = "sagas_sent_at", "sagas_queue"  # headers
# In the third part of a task message's body, which neither Flower nor Celery's logs show.
COMMAND = "sagas_command"
# Seconds for the commands before it in its list, for its grant, and for the receipt of its report.
REMOTE_MARGIN = 22


@dataclass(frozen=True)
class TaskMessage:
    name: str
    id: str
    root_id: str
    args: tuple[Any, ...]
    queue: str
    timeout: float  # of the longest attempt that may be claimed under it
    sent_at: float  # on the database's clock
    hidden: Mapping[str, str] = field(default_factory=dict)


class Wakeup(NamedTuple):
    """Tells a worker that a queue has ready work."""

    queue: str
    task: str  # some of it is this task's
    timeout: float
    spreads: bool = True  # if it finds much work, it sends more, for other idle slots
    hops: int = 0  # workers that have passed it on, lacking the task

    def message(self, at: float, name: str = WAKE_TASK) -> TaskMessage:
        """Under a new id, since a worker drops one that was ever revoked."""
        task_id = str(uuid4())
        return TaskMessage(name, task_id, task_id, tuple(self), self.queue, self.timeout, at)


def message_for(work: Work, at: float, command: str = "", resent: bool = False) -> TaskMessage:
    """Named and keyed as the attempt's own task. `command` is a list that begins with its own."""
    args, task_id = (work.run_id, work.operation, work.number), work.id
    if resent:
        task_id += f":{uuid4().hex[:8]}"
    timeout, hidden = work.timeout + REMOTE_MARGIN * bool(command), {COMMAND: command}
    name = work.remote or work.task
    return TaskMessage(
        name, task_id, work.run_id, args, work.queue, timeout, at, hidden if command else {}
    )
