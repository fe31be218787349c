"""Runs as text. Lines are never wrapped or cut, so that ids survive a pipe."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice

import click

from sagas.api.operation_status import OperationStatus
from sagas.console.views import RunView
from sagas.core.plan import StepPlan, Subscription
from sagas.core.state import DEFAULT_PRIORITY
from sagas.store.queries import Group, Summary

MAX_ITEMS = 20

_COLOURS = {
    **dict.fromkeys(("completed", "done"), "green"),
    **dict.fromkeys(("compensating", "compensated", "unknown"), "yellow"),
    **dict.fromkeys(("failed", "rejected", "manual_intervention", "parked"), "red"),
}


def printable(text: str) -> str:
    """Users' text must not move the cursor or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(runs: Sequence[Summary]) -> None:
    rows = [
        (run.id, run.saga, run.state, ",".join(run.steps), moment(run.created_at), run.key)
        for run in runs
    ]
    _columns([("RUN", "SAGA", "STATE", "AT", "STARTED (UTC)", "KEY"), *rows])


def groups(found: Sequence[Group]) -> None:
    rows = [
        (
            f"{each.count:,}",
            each.saga,
            each.state,
            ",".join(each.steps),
            moment(each.since),
            each.error,
        )
        for each in found
    ]
    _columns([("RUNS", "SAGA", "STATE", "AT", "SINCE (UTC)", "ERROR"), *rows])


def subscribers(subscriptions: Sequence[Subscription]) -> None:
    rows = [
        (each.name, each.policies[each.name].queue, step.on, ", ".join(step.emits), step.failure)
        for each in subscriptions
        for step in [each.step or StepPlan(each.name)]
    ]
    _columns([("SUBSCRIBER", "QUEUE", "TAKES", "EMITS", "ON FAILURE"), *rows])


def show(run: RunView) -> None:
    _columns([(run.saga, run.key, run.state, f"run {run.id}")])
    lines = [f"A step of run {run.parent}."] if run.parent else []
    lines += ["Its data has been pruned or erased."] if run.pruned else []
    lines += ["Finished early: the steps that had not begun are skipped."] * run.finished_early
    lines += [f"Priority {run.priority}."] * (run.priority != DEFAULT_PRIORITY)
    if run.failure and not any(each.reason == run.failure.reason for each in run.parked):
        lines.append(f"Cause: {run.failure}")
    for line in (*lines, *run.waits, ""):
        click.echo(printable(line))
    _columns(map(_step_row, listed_operations(run)), indent="  ")
    if run.events:
        click.echo("\nEvents:")
        names = {each.id: f"after {each.name}" for each in run.events}
        _columns(
            ((each.name, each.id, names.get(each.causation_id or "", "")) for each in run.events),
            indent="  ",
        )
    click.echo(f"\nTimeline, from {moment(run.created_at)} UTC:")
    timeline = (
        (
            f"+{max(0, (entry.at - run.created_at).total_seconds()):.2f}s",
            (entry.operation or "") + (f" #{entry.attempt}" if entry.attempt else ""),
            entry.event,
            f"{entry.detail} (by {entry.by})".lstrip() if entry.by else entry.detail,
        )
        for entry in run.history
    )
    _columns(timeline, indent="  ")
    ways_out(run)


def errors(run: RunView) -> None:
    for each in run.errors or ():
        click.echo(f"\n{each.operation} #{each.attempt}, at {moment(each.at)} UTC:")
        for line in each.traceback.split("\n"):
            click.echo("  " + printable(line))


def ways_out(run: RunView) -> None:
    for parked in run.parked:
        click.echo("\n" + printable(f"Parked at {parked.operation}: {parked.reason}."))
        click.echo(f"{parked.known} {parked.not_known}")
        _columns(((f"{way.when}:", way.command) for way in parked.ways_out), indent="  ")
        if parked.advice:
            click.echo(parked.advice)


def listed_operations(run: RunView) -> Iterator[OperationStatus]:
    """Of a long list, only the items that have not ended well."""
    for step in run.steps:
        items = list(step.items)
        if len(items) > MAX_ITEMS:
            unwell = (
                each
                for each in items
                if each.state not in ("done", "compensated")
                or (each.compensation and each.compensation.state != "done")
            )
            items = list(islice(unwell, MAX_ITEMS))
        for action in (step, *items):
            yield from filter(None, (action, action.void, action.compensation))
    yield from run.hooks


def remark(each: OperationStatus) -> str:
    if each.items:
        return ", ".join(
            f"{count:,} {state}"
            for state, count in Counter(item.state for item in each.items).items()
        )
    parts = (
        each.fallback_for and f"fallback for {each.fallback_for}",
        each.rounds and f"round {each.round:,} of {each.rounds:,}",
        each.progress and "progress {:,} of {:,}".format(*each.progress),
        each.reason + (each.code and f" [{each.code}]"),
    )
    said = ", ".join(str(part) for part in parts if part)
    return f"{said} until {moment(each.until)} UTC".lstrip() if each.until else said


def counted(runs: int) -> str:
    return f"{runs:,} run{'' if runs == 1 else 's'}"


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def _step_row(each: OperationStatus) -> tuple[str, ...]:
    attempts = f"{each.attempts} attempt{'' if each.attempts == 1 else 's'}"
    begun = (attempts, f"key {each.idempotency_key}") if each.attempts else ("", "")
    return (
        each.name,
        each.state,
        *(("", f"run {each.child}") if each.child else begun),
        remark(each),
    )


def aligned(rows: Iterable[Sequence[str]], styled: bool = False) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            (click.style(cell, _COLOURS[cell]) if styled and cell in _COLOURS else cell)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def _columns(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    for line in aligned(rows, styled=True):
        click.echo(indent + line)
