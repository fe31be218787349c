"""A run's operations as tables: one of its steps, and one of the items of each fan-out."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from sagas.api.operation_status import OperationStatus
from sagas.api.status import Basis, Status
from sagas.console.paging import ITEMS_PAGE, STEPS_PAGE, Paging, Window, page_of
from sagas.console.wording import utc
from sagas.core.errors import SagaError
from sagas.core.plan import action_of, handler_of, item_of
from sagas.core.state import Phase
from sagas.definition.arguments import Arguments
from sagas.definition.secrets import masked

MAX_VALUE = 200  # characters; the payloads have the rest
# What needs a person comes first, then what still moves. An item's fallback has done it otherwise.
_ORDER = (
    *("parked", "not undone", "unknown", "failed"),
    *("accepted", "running", "undoing", "waiting", "done by"),
)
_ORDER_OF_ENDED = ("done", "compensated", "skipped")


@dataclass(frozen=True)
class Row:
    name: str
    state: str
    attempts: int
    idempotency_key: str | None  # only one that a provider may have seen
    child: str | None
    note: str
    value: str = ""  # of an item, as JSON with secrets masked; only with the payloads


@dataclass(frozen=True)
class Listing:
    step: str | None  # whose items these are
    counts: dict[str, int]  # of all its items, begun or not, by what has become of them
    summary: str
    rows: list[Row]
    paging: Paging


def operations(status: Status, window: Window, fan_outs: Sequence[Listing]) -> Listing:
    entries = [*status.steps.values(), *status.hooks.values()]
    parked = {each.operation for each in status.parked}
    if len(entries) > STEPS_PAGE:
        entries.sort(key=lambda each: min(_rank(_fate([each], parked)), len(_ORDER)))
    shown, paging = page_of(entries, window.steps_page, None if window.whole else STEPS_PAGE)
    summaries = {each.step: each.summary for each in fan_outs}
    rows = [row for each in shown for row in _rows(each, parked, summaries.get(each.name, ""))]
    return Listing(None, {}, "", rows, paging)


def fan_outs(status: Status, window: Window, values: bool) -> list[Listing]:
    return [
        _items(status, step, window, values)
        for step in status.steps.values()
        if step.items and not step.fallback_for
    ]


def state_of(operation: OperationStatus, parked: Collection[str]) -> str:
    """What an operator would call it. A parked child is not running."""
    if operation.name in parked and operation.state in ("waiting", "running"):
        return "parked"
    return operation.state


def advance_of(operation: OperationStatus) -> str:
    """How far a step with rounds or progress has come."""
    parts = (
        operation.rounds and f"round {operation.round:,} of {operation.rounds:,}",
        operation.progress and "progress {:,} of {:,}".format(*operation.progress),
    )
    return ", ".join(part for part in parts if part)


def _items(status: Status, step: OperationStatus, window: Window, values: bool) -> Listing:
    basis = status._basis()
    tried: defaultdict[int | None, list[OperationStatus]] = defaultdict(list)
    for name in basis.run.plan.alternatives(step.name):
        for item in status.steps[name].items:
            tried[item_of(item.name)].append(item)
    parked = {each.operation for each in status.parked}
    fates = {index: _fate(alternatives, parked) for index, alternatives in tried.items()}
    counts = Counter(fates.values())
    is_open = basis.run.operations[step.name].phase is Phase.OPEN and not basis.run.is_stopping
    not_begun = int(step.progress.total) - len(tried) if step.progress else 0
    counts["waiting" if is_open else "skipped"] += not_begun
    ordered = {fate: counts[fate] for fate in sorted(counts, key=_rank) if counts[fate]}

    urgent = set(map(action_of, parked))
    indexes = sorted(
        tried, key=lambda n: (urgent.isdisjoint(each.name for each in tried[n]), _rank(fates[n]))
    )
    shown, paging = page_of(indexes, window.items_page, None if window.whole else ITEMS_PAGE)
    rows: list[Row] = []
    for first, *fallbacks in (tried[index] for index in shown):
        rows += _rows(first, parked, value=_value(basis, first.name) if values else "")
        rows += (row for each in fallbacks for row in _rows(each, parked))
    summary = ", ".join(f"{count:,} {fate}" for fate, count in ordered.items())
    return Listing(step.name, ordered, summary, rows, paging)


def _fate(tried: Sequence[OperationStatus], parked: set[str]) -> str:
    """What has become of an item, given its own operation and those of its fallbacks."""
    standing = next((each for each in tried if each.state in ("done", "compensated")), tried[-1])
    if standing.state == "done" and standing.compensation:
        return "not undone" if standing.compensation.state in ("failed", "unknown") else "undoing"
    if standing.state == "done" and standing is not tried[0]:
        return f"done by {handler_of(standing.name)}"
    return state_of(standing, parked)


def _rank(fate: str) -> int:
    return next(n for n, each in enumerate((*_ORDER, *_ORDER_OF_ENDED)) if fate.startswith(each))


def _rows(
    action: OperationStatus, parked: set[str], summary: str = "", value: str = ""
) -> Iterator[Row]:
    for each in filter(None, (action, action.void, action.compensation)):
        key = each.idempotency_key if each.attempts and not each.child else None
        note, own_value = (summary, value) if each is action else ("", "")
        note = note or _note(each)
        state = state_of(each, parked)
        yield Row(each.name, state, each.attempts, key, each.child, note, own_value)


def _note(each: OperationStatus) -> str:
    parts = (
        each.fallback_for and f"fallback for {each.fallback_for}",
        each.items and f"tried for {len(each.items):,} of its items",
        advance_of(each),
        each.reason + ("" if f"{each.code})" in each.reason else each.code and f" [{each.code}]"),
        each.until and f"until {utc(each.until)}",
    )
    return ", ".join(str(part) for part in parts if part)


def _value(basis: Basis, item: str) -> str:
    """Empty where this process lacks the code that says which list the item is from."""
    saga = basis.engine.sagas.get(basis.run.plan.saga)
    if not (saga and (placed := saga.operations.get(handler_of(item)))):
        return ""
    try:
        given = Arguments(saga, basis.run, basis.input, item, lookup=False).json()
    except (SagaError, LookupError):  # the code has changed since the run began
        return ""
    own = masked(to_json({name: given.get(name) for name in placed.each}).decode())
    text = ", ".join(f"{name}={json.dumps(each, ensure_ascii=False)}" for name, each in own.items())
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}…"
