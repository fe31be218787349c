"""What every interface shows. As JSON, these are the API's and `--json`'s formats."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from sagas.api.operation_status import OperationStatus
from sagas.api.status import AttemptError, HistoryEntry, Status
from sagas.console import listings
from sagas.console.explain import Explanation, explanations
from sagas.console.listings import Listing
from sagas.console.offers import Offer, offers
from sagas.console.paging import HISTORY_PAGE, Paging, Window, page_of
from sagas.console.waits import Wait, waits
from sagas.console.wording import utc
from sagas.core import keys
from sagas.core.run import DEFAULT_PRIORITY
from sagas.core.state import Failure, State
from sagas.definition.context import Event
from sagas.runtime.stalls import Stall
from sagas.store.limits import Pause
from sagas.store.queries import Summary

MAX_ERRORS = MAX_INTERVENTIONS = 20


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
    """One run, worded and selected once. An interface only lays it out."""

    id: str
    saga: str
    key: str
    state: State
    created_at: datetime
    updated_at: datetime
    pruned: bool
    erased: bool  # pruned on request
    parent: str | None
    failure: Failure | None
    notes: list[str]  # what holds for the run as a whole
    parked: list[Explanation]
    waiting: list[Wait]
    waits: list[str]  # the text of each of those
    repairs: list[Offer]  # of the run, and of the items on this page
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
    operations: Listing  # the steps, what undoes them, and the hooks
    fan_outs: list[Listing]
    events: list[Event]
    attempts: list[Attempt]  # that began within `history`
    history: list[HistoryEntry]
    history_paging: Paging  # its first page is the newest
    interventions: list[HistoryEntry]  # the latest of what people did, on whichever page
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


def run_view(
    status: Status,
    command: Callable[[str], str],
    payloads: bool = False,
    window: Window | None = None,
) -> RunView:
    """Without a window, `history`, `parked` and each step's `items` are whole."""
    same = ["id", "saga", "key", "state", "created_at", "updated_at", "pruned", "parent"]
    same += ["awaits", "can_cancel", "needs", "events"]
    same += ["can_finish", "can_wake", "finished_early", "priority", "deadline"]
    shown = window or Window()
    fan_outs = listings.fan_outs(status, shown, payloads or shown.item_values)
    operations = listings.operations(status, shown, fan_outs)
    steps, parked = list(status.steps.values()), explanations(status, command)
    listed = _listed(parked, fan_outs)
    if window:
        steps, parked = [replace(step, items=()) for step in steps], listed
    size = HISTORY_PAGE if window and not window.whole else None
    history, paging = page_of(status.history, shown.history_page, size, from_the_end=True)
    erasure = next((each for each in status.history if each.event == "erased"), None)
    waiting = waits(status)
    return RunView(
        **{name: getattr(status, name) for name in same},
        erased=erasure is not None,
        failure=status.failure and replace(status.failure, data=None),  # which is a payload
        notes=list(_notes(status, erasure, len(status.parked) - len(parked))),
        parked=parked,
        waiting=waiting,
        waits=[each.text for each in waiting],
        repairs=offers(status, listed),
        steps=steps,
        hooks=list(status.hooks.values()),
        operations=operations,
        fan_outs=fan_outs,
        attempts=_attempts(status, paging),
        history=history,
        history_paging=paging,
        interventions=[each for each in status.history if each.by][-MAX_INTERVENTIONS:],
        payloads=status.payloads() if payloads else None,
        errors=status.errors[-MAX_ERRORS:] if payloads else None,
    )


def _listed(parked: list[Explanation], fan_outs: list[Listing]) -> list[Explanation]:
    """A parked item is explained on the page that lists it. The first cause is on every page."""
    rows = {row.name for each in fan_outs for row in each.rows}
    elsewhere = {each.operation for each in parked[1:] if "[" in each.operation} - rows
    return [each for each in parked if not (fan_outs and each.operation in elsewhere)]


def _notes(status: Status, erasure: HistoryEntry | None, parked_elsewhere: int) -> Iterator[str]:
    if erasure:
        by, why = erasure.by and f" by {erasure.by}", erasure.detail and f" ({erasure.detail})"
        yield f"Erased{by} at {utc(erasure.at)}{why}. Its input, results and history are gone."
    elif status.pruned:
        yield "Pruned. Its input, results and history are gone."
    if status.finished_early:
        yield "Finished early: the steps that had not begun are skipped."
    if status.priority != DEFAULT_PRIORITY:
        yield f"Priority {status.priority}."
    if status.failure and not any(each.reason == status.failure.reason for each in status.parked):
        yield f"Cause: {status.failure}"
    if parked_elsewhere:
        yield f"It is parked at {parked_elsewhere:,} more, on other pages of its items."


def _attempts(status: Status, within: Paging) -> list[Attempt]:
    attempts: list[Attempt] = []
    latest: dict[tuple[str, int | None], Attempt] = {}  # a lookup has no number here
    lookups: Counter[str] = Counter()
    for position, entry in enumerate(status.history, 1):
        name, event = entry.operation or "", entry.event
        lookup = event == "asked" or event.startswith("found_")
        place = name, None if lookup else entry.attempt
        if event in ("claimed", "asked"):
            lookups[name] += lookup
            number = lookups[name] if lookup else entry.attempt or 0
            task_id = keys.command_key(status.id, name, number, lookup)
            latest[place] = Attempt(name, number, lookup, task_id, entry.at)
            if within.first <= position <= within.last:
                attempts.append(latest[place])
        elif place in latest and (lookup or entry.attempt) and event not in ("parked", "gave_up"):
            if not event.startswith("resolved_"):
                latest[place].ended, latest[place].outcome = (
                    entry.at,
                    re.sub("^(found|late|replied)_", "", event),
                )
    return attempts
