"""What every interface shows. As JSON, these are the API's and `--json`'s formats."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from sagas.api.operation_status import OperationStatus
from sagas.api.status import AttemptError, HistoryEntry, Status
from sagas.console.explain import Explanation, explanations, waits
from sagas.core import keys
from sagas.core.state import Failure, State
from sagas.definition.context import Event
from sagas.runtime.stalls import Stall
from sagas.store.limits import Pause
from sagas.store.queries import Summary

MAX_ERRORS = 20


@dataclass
class Attempt:
    """Of a handler, or with `lookup` of its reconciler."""

    operation: str
    number: int
    lookup: bool
    task_id: str
    began: datetime
    ended: datetime | None = None
    outcome: str = "running"


@dataclass(frozen=True)
class RunView:
    id: str
    saga: str
    key: str
    state: State
    created_at: datetime
    updated_at: datetime
    pruned: bool
    parent: str | None
    failure: Failure | None
    parked: list[Explanation]
    waits: list[str]
    awaits: list[str]
    can_cancel: bool
    can_finish: bool
    can_wake: bool
    finished_early: bool
    priority: int
    deadline: datetime | None
    steps: list[OperationStatus]
    needs: dict[str, list[str]]
    hooks: list[OperationStatus]
    events: list[Event]
    attempts: list[Attempt]
    history: list[HistoryEntry]
    payloads: dict[str, Any] | None
    errors: list[AttemptError] | None  # the latest; only with the payloads


@dataclass(frozen=True)
class Page:
    runs: list[Summary]
    next: str | None  # give it as `before`
    total: int = 0  # of all pages
    total_is_capped: bool = False  # whether there are more than that


@dataclass(frozen=True)
class Health:
    ok: bool
    last_sweep_age: float | None
    sweeping: bool = False
    stalls: list[Stall] = field(default_factory=list)


@dataclass(frozen=True)
class Overview:
    now: datetime
    counts: dict[State, int]
    oldest_parked_age: float | None
    ready: dict[str, int]  # work, by queue
    outbox_lag: dict[str, float]  # the age of the oldest of it
    paused: dict[str, Pause]  # by task
    health: Health
    estimated: list[State]  # the states whose count is not exact
    workers: dict[str, int]  # live ones, by queue; not for the queues of other services
    held_back: dict[str, int]  # runs, by paused task


@dataclass(frozen=True)
class Changed:
    """What a verb did to one run. In a dry run, what it would do."""

    id: str
    changed: bool
    state: State | None = None
    refused: str | None = None
    saga: str | None = None  # these two, in a repair of many
    key: str | None = None


def run_view(status: Status, command: Callable[[str], str], payloads: bool = False) -> RunView:
    same = ["id", "saga", "key", "state", "created_at", "updated_at", "pruned", "parent"]
    same += ["awaits", "can_cancel", "needs", "events", "history"]
    same += ["can_finish", "can_wake", "finished_early", "priority", "deadline"]
    return RunView(
        **{name: getattr(status, name) for name in same},
        failure=status.failure and replace(status.failure, data=None),  # which is a payload
        parked=explanations(status, command),
        waits=waits(status),
        steps=list(status.steps.values()),
        hooks=list(status.hooks.values()),
        attempts=_attempts(status),
        payloads=status.payloads() if payloads else None,
        errors=status.errors[-MAX_ERRORS:] if payloads else None,
    )


def _attempts(status: Status) -> list[Attempt]:
    attempts: list[Attempt] = []
    latest: dict[tuple[str, int | None], Attempt] = {}  # a lookup has no number here
    lookups: Counter[str] = Counter()
    for entry in status.history:
        name, event = entry.operation or "", entry.event
        lookup = event == "asked" or event.startswith("found_")
        place = name, None if lookup else entry.attempt
        if event in ("claimed", "asked"):
            lookups[name] += lookup
            number = lookups[name] if lookup else entry.attempt or 0
            task_id = keys.command_key(status.id, name, number, lookup)
            attempts.append(Attempt(name, number, lookup, task_id, entry.at))
            latest[place] = attempts[-1]
        elif place in latest and (lookup or entry.attempt) and event not in ("parked", "gave_up"):
            if not event.startswith("resolved_"):
                latest[place].ended, latest[place].outcome = (
                    entry.at,
                    re.sub("^(found|late|replied)_", "", event),
                )
    return attempts
